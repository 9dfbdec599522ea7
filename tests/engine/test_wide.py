"""Evaluation and scoring give fp32's verdict, whatever the precision of training."""

import copy

import numpy as np
import pytest
import tiny
import torch
import transformers

from trl_dpo_ext import score_pairs
from trl_dpo_ext.engine import kernels
from trl_dpo_ext.engine.wide import Split, Wide


@pytest.fixture(params=["gpu", "cpu_bf16"])
def either_device(request):
    request.getfixturevalue(request.param)


def test_split_products_keep_16_bits():
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape, device=tiny.DEVICE) for shape in [(2, 9, 64), (40, 64), (40,)])
    for w in (weight, weight.bfloat16()):
        expected = x.double() @ w.double().T + bias
        marked = x.as_subclass(Split)
        assert tiny.error(torch.nn.functional.linear(marked, w, bias), expected) < 2**-16
        assert tiny.error(torch.addmm(bias, marked[0], w.T), expected[0]) < 2**-16


def test_what_meets_a_marked_tensor_stays_in_fp32():
    x, half = torch.tensor([1.001]).as_subclass(Wide), torch.ones(1, dtype=torch.bfloat16)
    for result in (x.to(half.dtype), x.type_as(half), x.bfloat16(), half * x, torch.cat([x, half])[:1]):
        assert (type(result), result.item()) == (Wide, x.item())
    with pytest.raises(RuntimeError, match="writes into a half-precision tensor"):
        half.add_(x)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_margins_far_below_the_rounding_of_bf16_are_not_ties(either_device, dtype):
    reference = tiny.model().to(dtype)
    policy = tiny.nudged(reference, 0.003)
    exact = score_pairs(
        *(copy.deepcopy(m).float() for m in (policy, reference)), tiny.pairs(200), processing_class=tiny.tokenizer()
    )
    rows = [
        {"prompt": row["prompt"], "chosen": row[winner], "rejected": row[loser]}
        for row in exact
        for winner, loser in [("chosen", "rejected") if row["margin"] > 0 else ("rejected", "chosen")]
        if abs(row["margin"]) > 1e-3
    ][:100]
    margins = np.abs([margin for margin in exact["margin"] if abs(margin) > 1e-3][:100])
    assert len(rows) == 100 and margins.max() < 0.06
    trainer = tiny.build(policy, reference, bf16=True)
    assert trainer.evaluate(tiny.Dataset.from_list(rows))["eval_bt/accuracy"] == 1
    for table in (trainer.score(rows), score_pairs(policy, reference, rows, processing_class=tiny.tokenizer())):
        assert table["margin"][:] == pytest.approx(margins, abs=5e-5)
    assert {weight.dtype for weight in trainer.model.parameters()} == {dtype}


def test_an_adapter_on_a_bf16_base(either_device):
    import peft

    policy = tiny.nudged(peft.get_peft_model(tiny.model().bfloat16(), tiny.lora()))
    widened = copy.deepcopy(policy).float()
    for row in score_pairs(policy, None, tiny.pairs(3), processing_class=tiny.tokenizer()):
        assert [row["chosen_logps"], row["rejected_logps"]] == pytest.approx(tiny.row_logps(widened, row), abs=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precompute", [False, True])
def test_reference_scores_from_training_are_not_set_against_fp32(either_device, precompute):
    options = {"precompute_ref_log_probs": precompute, "learning_rate": 0.0, "trainer": {"eval_dataset": tiny.pairs()}}
    trainer = tiny.build(bf16=True, **options)
    trainer.train()
    assert trainer.evaluate()["eval_bt/tie_rate"] == trainer.evaluate(trainer.train_dataset)["eval_bt/tie_rate"] == 1


def test_the_reference_leaves_memory_once_both_precisions_are_stored(gpu):
    options = {"max_steps": 3, "eval_strategy": "epoch", "trainer": {"eval_dataset": tiny.pairs(4, 1)}}
    trainer = tiny.build(bf16=True, **options)
    trainer.train()
    assert trainer._reference.source.parked


def test_bf16_full_eval_does_not_cast_the_training_away(gpu):
    trainer = tiny.build(bf16=True, bf16_full_eval=True, learning_rate=1e-3)
    trainer.train()
    before = tiny.weights(trainer.model)
    assert trainer.evaluate(tiny.pairs())["eval_bt/accuracy"] > 0.5
    assert torch.equal(tiny.weights(trainer.model), before)


def half_only(module, query, *args, **kwargs):
    if query.dtype == torch.float32:
        raise RuntimeError("only fp16 and bf16")
    return transformers.AttentionInterface()["sdpa"](module, query, *args, **kwargs)


@pytest.mark.parametrize(("name", "widens"), [("flash_stand_in", True), ("own_kernel", False)])
def test_attention_that_has_no_fp32(monkeypatch, cpu_bf16, caplog, name, widens):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, half_only)
    model = tiny.model("phi").bfloat16()
    model.config._attn_implementation_internal = name
    (row,) = tiny.build(model, bf16=True).score(tiny.pairs(1))
    assert (row["tie_tolerance"] < 1e-3) == widens == ("cannot run in fp32 (only fp16" not in caplog.text)
    assert model.config._attn_implementation == name


def test_images_are_scored_as_in_fp32(either_device):
    (model, processor), data = tiny.vision_model(), tiny.vision_pairs()
    tables = [
        tiny.build(each, data=data, bf16=bf16, trainer={"processing_class": processor}).score(data)
        for each, bf16 in ((model.bfloat16(), True), (copy.deepcopy(model).float(), False))
    ]
    assert tables[0]["chosen_logps"][:] == pytest.approx(tables[1]["chosen_logps"][:], abs=5e-4)


@pytest.mark.slow
@pytest.mark.skipif(tiny.DEVICE != "cpu", reason="about the CPU")
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_cpu_without_bf16_trains_bf16_weights_in_fp32(monkeypatch, checkpointing):
    monkeypatch.setattr(kernels, "cpu_has_bf16", lambda: False)
    models = [each.bfloat16() for each in (tiny.model(), tiny.nudged(tiny.model()))]
    _, logs = tiny.run(*models, bf16=True, activation_checkpointing=checkpointing)
    _, expected = tiny.run(*(each.float() for each in models))
    assert logs[0]["loss"] == pytest.approx(expected[0]["loss"], abs=1e-6)
    assert logs[0]["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=2**-7)  # Gradients are stored in bf16.
