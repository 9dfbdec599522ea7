import dataclasses
import json

import pytest
import tiny
import torch
from trl.trainer.dpo_trainer import DataCollatorForPreference

from trl_dpo_ext import DPOConfig
from trl_dpo_ext.engine import memory
from trl_dpo_ext.engine.packing import Budget, rectangle, size
from trl_dpo_ext.engine.scorer import Scorer


@pytest.fixture
def packs(monkeypatch):
    """Every pack that is trained on."""
    seen, call = [], Scorer.__call__
    monkeypatch.setattr(
        Scorer, "__call__", lambda s, m, p, details=True: seen.extend([p] * details) or call(s, m, p, details)
    )
    return seen


def leave_room(monkeypatch, size):
    monkeypatch.setattr(memory, "pending_bytes", lambda *_: {})
    monkeypatch.setattr(memory, "free_bytes", lambda _: size)
    monkeypatch.setattr(memory, "ACCELERATOR_TARGET", memory.CPU_TARGET)


@pytest.mark.parametrize(
    ("setting", "room", "recomputed"),
    [(None, 1 << 34, {0}), (None, 1_600_000, {1, 2, 3}), (None, 0, {4}), (True, 1 << 34, {4}), (False, 0, {0})],
)
def test_recomputation_follows_the_setting_or_else_the_memory(monkeypatch, packs, caplog, setting, room, recomputed):
    expected = tiny.run(tiny.model(num_hidden_layers=4))
    leave_room(monkeypatch, room)
    policy, calls = tiny.model(num_hidden_layers=4), []
    trainer = tiny.build(policy, activation_checkpointing=setting)
    for layer in policy.model.layers:
        layer.input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    before = tiny.weights(policy)
    packs.clear(), caplog.clear()
    trainer.train()
    assert max(pack.recomputed for pack in packs) in recomputed
    assert len(calls) == 4 + sum(4 + pack.recomputed for pack in packs)  # One pass measures the memory.
    assert (len(packs) == 8) == (room == 0)
    assert tiny.error(tiny.weights(policy) - before, expected[0]) < 1e-5
    assert caplog.text.count("recomputed") == 1


def test_one_line_gives_the_plan_of_a_run(caplog):
    tiny.run(max_steps=5, max_pack_tokens=500)
    assert [record.message for record in caplog.records if "packs" in record.message] == [
        "trl_dpo_ext: packs of about 500 tokens, with 0 of 2 layers recomputed."
    ]


def test_memory_is_measured_again_once_the_optimizer_has_its_state(monkeypatch, packs):
    trainer = tiny.build(data=tiny.pairs(24), optim="adamw_torch", learning_rate=1e-3, max_steps=3)
    leave_room(monkeypatch, 0)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 0 if trainer.optimizer.state else 1 << 34)
    trainer.train()
    assert [len(pack.groups) for pack in packs] == [8] + [1] * 16


class AddsPositions(DataCollatorForPreference):
    def torch_call(self, examples):
        batch = super().torch_call(examples)
        return batch | {"position_ids": torch.arange(batch["input_ids"].size(1)).expand_as(batch["input_ids"])}


def test_a_collator_that_adds_a_key_gets_the_budget_of_the_padded_layout(monkeypatch, packs):
    leave_room(monkeypatch, 4_000_000)
    ours = tiny.run(trainer={"data_collator": AddsPositions(0)})
    (padded,) = packs
    tiny.assert_same_run(ours, tiny.run())
    assert [pack.recomputed for pack in packs] == [2, 0]
    assert rectangle(padded.groups) > 2 * size(padded.groups, Budget(0, 0))


def test_a_copy_of_the_config_leaves_checkpointing_to_the_memory(packs):
    args = DPOConfig(**tiny.settings())
    rebuilt = DPOConfig(
        **tiny.settings(activation_checkpointing=json.loads(args.to_json_string())["activation_checkpointing"])
    )
    for copy in (
        dataclasses.replace(args, beta=0.2),
        rebuilt,
        dataclasses.replace(args, activation_checkpointing=True),
    ):
        tiny.trl_dpo_ext.DPOTrainer(
            tiny.model(), args=copy, train_dataset=tiny.pairs(), processing_class=tiny.tokenizer()
        ).train()
    assert [pack.recomputed for pack in packs] == [0, 0, 2]


def runs_out_above(model, tokens, where):
    """As a card would that has less memory than it reports. The measuring pass has 127 tokens."""

    def check(tensor):
        if tensor.size(1) > tokens and tensor.size(1) != 127:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")

    def hook(_, inputs, output):
        if where == "forward":
            check(output)
        elif output.requires_grad:
            output.register_hook(check)

    model.model.layers[0].register_forward_hook(hook)
    return model


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_running_out_of_memory_redoes_the_step_with_the_same_gradient(caplog, where):
    options = {"max_steps": 3, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "learning_rate": 0.1}
    policy = runs_out_above(tiny.model(), 100, where)
    ours, expected = tiny.run(policy, **options), tiny.run(**options)
    tiny.assert_same_run(ours, expected, 1e-5)
    for log, expected_log in zip(ours[1], expected[1], strict=True):
        for key in ("logps/chosen", "num_tokens", "bt/accuracy_low"):
            assert log[key] == pytest.approx(expected_log[key], rel=1e-5)
    assert "memory ran out" in caplog.text


def test_evaluation_halves_a_pack_that_does_not_fit():
    tables = [
        tiny.build(model).score(tiny.pairs()) for model in (runs_out_above(tiny.model(), 100, "forward"), tiny.model())
    ]
    assert tables[0]["chosen_logps"][:] == pytest.approx(tables[1]["chosen_logps"][:], abs=1e-4)


@pytest.mark.parametrize(("setting", "remedy"), [(None, "Lower `max_length`"), (False, "`activation_checkpointing`")])
def test_if_nothing_fits_the_error_says_what_to_change(setting, remedy):
    trainer = tiny.build(runs_out_above(tiny.model(), 5, "backward"), activation_checkpointing=setting)
    before = tiny.weights(trainer.model)
    with pytest.raises(torch.OutOfMemoryError, match=f"(?s)does not fit in memory.*{remedy}.*Tried to allocate"):
        trainer.train()
    assert torch.equal(tiny.weights(trainer.model), before)
    assert trainer.model.config._attn_implementation == "sdpa"
