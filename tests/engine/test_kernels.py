"""The code paths of a GPU: with its own kernels if there is one, and else with the stand-ins of `emulation`."""

import copy
from dataclasses import replace

import emulation
import pytest
import tiny
import torch
from transformers import modeling_flash_attention_utils

from trl_dpo_ext import DPOConfig
from trl_dpo_ext.engine import kernels
from trl_dpo_ext.tree import attention

DEVICE = torch.device(tiny.DEVICE)
on_a_cpu = pytest.mark.skipif(tiny.DEVICE != "cpu", reason="emulates another device")
WRITTEN_OUT = {"gemma2"}  # Torch's FlashAttention has no soft cap.


@pytest.fixture(autouse=True)
def unchecked():
    yield
    kernels._checked.cache_clear()


@pytest.fixture
def flash_calls(monkeypatch):
    """The dtype of each call that attends to all runs at once."""
    calls, real = [], attention.attend_at_once
    monkeypatch.setattr(attention, "attend_at_once", lambda q, *a, **k: calls.append(q.dtype) or real(q, *a, **k))
    return calls


@pytest.mark.parametrize("width", [12, 128, 512])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_kernel_on_offer_passes_its_check(monkeypatch, caplog, dtype, width):
    emulation.emulate(monkeypatch, interpret=True)
    offer = kernels.offered_by(DEVICE)
    offer = replace(offer, tree=replace(offer.tree, wide_heads=offer.tree.wide_heads and width > 256))
    assert kernels.settle(DEVICE, dtype, width) == offer, caplog.text


def test_wide_heads_take_one_call_a_layer(gpu, flash_calls):
    policy = tiny.model(head_dim=320)
    common = policy, tiny.nudged(policy), tiny.pairs(4)
    trainer = tiny.build(*copy.deepcopy(common), bf16=True)
    flash_calls.clear()
    trainer.train()
    assert flash_calls == [torch.bfloat16] * 6  # Two layers: to measure memory, for the reference, and to train.
    assert tiny.error(tiny.weights(trainer.model) - tiny.weights(policy), tiny.run(*common, stock=True)[0]) < 0.05


@on_a_cpu
@pytest.mark.parametrize("sound", [True, False])
@pytest.mark.parametrize("family", ["gemma2", "qwen3"])
def test_the_users_own_flash_kernel_runs_with_soft_caps_and_windows(gpu, monkeypatch, caplog, family, sound):
    kernel = emulation.packaged_flash if sound else missing
    monkeypatch.setattr(modeling_flash_attention_utils, "_lazy_imports", lambda *_, **__: (None, kernel, *[None] * 3))
    monkeypatch.setattr(modeling_flash_attention_utils, "_loaded_implementation", None)
    policy = tiny.model(family)
    common = policy, tiny.nudged(policy), tiny.pairs(4)
    exact = tiny.run(*common, stock=True)[0]
    policy.config._attn_implementation_internal = "flash_attention_3"
    trainer = tiny.build(*copy.deepcopy(common), bf16=True)
    emulation.calls.clear()
    trainer.train()
    assert tiny.error(tiny.weights(trainer.model) - tiny.weights(policy), exact) < 0.05
    assert emulation.calls["packaged"] == 6 * sound and ("flash_attention_3 failed" in caplog.text) != sound


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.PLAIN)
def test_a_step_in_bf16_is_as_close_to_fp32_as_trls(monkeypatch, flash_calls, family):
    emulation.emulate(monkeypatch, interpret=True)
    # With every expert on, rounding cannot send a token elsewhere.
    policy = tiny.model(family, **{"num_experts_per_tok": 4} if "num_experts_per_tok" in tiny.PLAIN[family] else {})
    common = policy, tiny.nudged(policy), tiny.pairs(4)
    ours, logs = tiny.run(*common, bf16=True)
    assert set(flash_calls) == (set() if family in WRITTEN_OUT else {torch.bfloat16})
    monkeypatch.undo()
    (exact, exact_logs), (theirs, _) = (tiny.run(*common, stock=True, bf16=bf16) for bf16 in (False, True))
    assert 1e-4 < tiny.error(ours, exact) < 2 * tiny.error(theirs, exact)
    assert logs[0]["loss"] == pytest.approx(exact_logs[0]["loss"], abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_bf16_model_is_scored_as_in_fp32(gpu, family):
    models = [each.bfloat16() for each in (tiny.model(family), tiny.nudged(tiny.model(family)))]
    widened = [copy.deepcopy(each).float().eval() for each in models]
    for row in tiny.build(*models, bf16=True).score(tiny.pairs(3)):
        for prefix, model in zip(("", "ref_"), widened, strict=True):
            logps = [row[f"{prefix}chosen_logps"], row[f"{prefix}rejected_logps"]]
            assert logps == pytest.approx(tiny.row_logps(model, row), abs=5e-4)


def wrong(q, k, v, *_, **__):
    return torch.nn.functional.pad(v, (0, 0, 0, q.size(1) - v.size(1)))[: len(q)] + q + k.sum()


def missing(*_, **__):
    raise RuntimeError("no kernel image is available\nfor this device")


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "cause"), [(wrong, "its results differ"), (missing, "no kernel image")])
def test_a_kernel_that_fails_its_check_is_passed_over(gpu, monkeypatch, caplog, flash_calls, kernel, cause):
    monkeypatch.setattr(attention.varlen, "varlen_attn", kernel)
    assert tiny.error(tiny.run(bf16=True)[0], tiny.run()[0]) < 0.03
    assert f"FlashAttention failed its check, so a slower way is used: {cause}" in caplog.text
    assert torch.bfloat16 not in flash_calls


def test_a_head_that_cannot_be_compiled_is_passed_over(gpu, monkeypatch, caplog):
    expected = tiny.run()
    kernels._checked.cache_clear()
    monkeypatch.setattr("trl.kernels.ChunkedLogProbFunction.apply", missing)
    tiny.assert_same_run(tiny.run(), expected)
    assert "the Triton head failed its check" in caplog.text


def test_flash_stays_on_when_the_first_call_is_under_inference_mode(gpu, flash_calls):
    with torch.inference_mode():
        assert kernels.settle(DEVICE, torch.bfloat16, 8).tree.flash
    trainer = tiny.build(bf16=True)
    with torch.inference_mode():
        trainer.concatenated_forward(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    flash_calls.clear()
    trainer.train()
    assert set(flash_calls) == {torch.bfloat16}


@pytest.mark.slow
def test_flash_inside_selective_checkpointing(gpu, flash_calls):
    def keep_products():
        return torch.utils.checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    options = {"use_reentrant": False, "context_fn": keep_products}
    trainer = tiny.build(bf16=True, activation_checkpointing=False)
    trainer.model.activation_checkpointing_enable(options)
    before = tiny.weights(trainer.model)
    trainer.train()
    assert set(flash_calls) == {torch.bfloat16}
    assert tiny.error(tiny.weights(trainer.model) - before, tiny.run(bf16=True)[0]) < 1e-6


@on_a_cpu
@pytest.mark.parametrize("bf16", [None, True])
def test_a_gpu_without_bf16_trains_in_fp16(monkeypatch, caplog, bf16):
    emulation.emulate(monkeypatch, emulation.TURING)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    args = DPOConfig("out", bf16=bf16)
    assert (args.bf16, args.fp16, args.mixed_precision) == (False, True, "fp16")
    assert [record.message for record in caplog.records if record.name == "trl_dpo_ext"] == [
        "trl_dpo_ext: this GPU has no bf16, so training uses fp16."
    ]


@pytest.mark.parametrize(("native", "expected"), [(True, emulation.AMPERE), (False, emulation.TURING)])
def test_the_emulated_cards_are_what_cuda_offers(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    assert kernels.offered_by(torch.device("cuda")) == expected
