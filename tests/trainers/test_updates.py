"""Half-precision weights learn what fp32 weights learn, at the default learning rate."""

import copy
import functools
import math

import emulation
import peft
import pytest
import tiny
import torch
import transformers

from trl_dpo_ext.trainers import updates

# A step moves a typical weight by a five-hundredth of the gap to its next bf16 value.
DEFAULTS = {"optim": "adamw_torch_fused", "learning_rate": 1e-6, "max_grad_norm": 1.0, "max_steps": 40}


def preferences(seed):
    rows = [
        row | {"chosen": "yes " + row["chosen"][:3], "rejected": "no " + row["rejected"][:3]}
        for row in tiny.rows(16, seed)
    ]
    return tiny.Dataset.from_list(rows)


def stored_in_bf16(adapter=False):
    model = tiny.model(hidden_size=128, intermediate_size=256, head_dim=32, initializer_range=0.05)
    if adapter:  # One that has been trained before, since zeros would take any update.
        model = tiny.nudged(peft.get_peft_model(model, tiny.lora(r=32)), 0.05)
    return model.bfloat16()


def trained(model, resume=None, **options):
    trainer = tiny.build(model, data=preferences(0), **DEFAULTS | options)
    trainer.train(resume)
    return trainer


def outcome(trainer):
    """The held-out margin, and how far the training loss has fallen."""
    losses = [log["loss"] for log in trainer.state.log_history if "loss" in log][-10:]
    return trainer.evaluate(preferences(1))["eval_rewards/margins"], math.log(2) - sum(losses) / len(losses)


@functools.cache
def in_fp32(adapter=False, **options):
    return outcome(trained(stored_in_bf16(adapter).float(), **options))


@pytest.fixture(params=["fp32 master weights", "stochastic rounding"])
def way(request, monkeypatch, gpu):
    monkeypatch.setattr(updates, "free_bytes", lambda _: 1 << 34 if "master" in request.param else 0)
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [False, True])
def test_bf16_weights_reach_fp32s_margin(way, caplog, adapter):
    trainer = trained(stored_in_bf16(adapter), bf16=True)
    assert outcome(trainer)[0] == pytest.approx(in_fp32(adapter)[0], rel=0.1)
    assert caplog.text.count(way) == 1
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.bfloat16}


@pytest.mark.slow
def test_rounding_to_the_nearest_would_lose_it(gpu, monkeypatch):
    monkeypatch.setattr(updates, "half_weights", lambda _: [])
    assert outcome(trained(stored_in_bf16(), bf16=True))[0] < 0.1 * in_fp32()[0]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_training_loss_follows_fp32s(gpu, dtype):
    trainer = trained(stored_in_bf16().to(dtype), bf16=True)
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert outcome(trainer) == pytest.approx(in_fp32(), rel=0.1)
    assert isinstance(trainer.model.lm_head.weight, torch.nn.Parameter)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"optim": "adafactor"}, {"optim": "sgd", "learning_rate": 3e-4}], ids=str)
def test_other_optimizers(way, options):
    assert outcome(trained(stored_in_bf16(), bf16=True, **options))[0] == pytest.approx(in_fp32(**options)[0], rel=0.1)


@pytest.mark.slow
def test_the_users_own_optimizer_and_scheduler(way):
    model = stored_in_bf16()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, weight_decay=0)
    scheduler = transformers.get_constant_schedule(optimizer)
    trainer = trained(model, bf16=True, trainer={"optimizers": (optimizer, scheduler)})
    assert outcome(trainer)[0] == pytest.approx(in_fp32()[0], rel=0.1)
    assert set(optimizer.state) == set(model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_weights_under_the_loss_scaler_of_fp16(way, monkeypatch, dtype):
    """As on a T4. The scale starts too high, so the first steps overflow and are skipped."""
    emulation.emulate(monkeypatch, emulation.TURING)
    trainer = tiny.build(tiny.model().to(dtype), fp16=True, optim="adamw_torch_fused", learning_rate=1e-3, max_steps=4)
    trainer.accelerator.scaler = torch.amp.GradScaler(tiny.DEVICE, 2.0**40, backoff_factor=2.0**-15)
    trainer.accelerator.native_amp = True
    vars(trainer._scorer.precision)["autocast"] = torch.float16
    before = tiny.weights(trainer.model)
    trainer.train()
    expected, _ = tiny.run(tiny.model().to(dtype).float(), optim="adamw_torch", learning_rate=1e-3, max_steps=2)
    assert trainer.accelerator.scaler.get_scale() == 2**10
    change = tiny.weights(trainer.model) - before
    assert (change @ expected / (expected @ expected)).item() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_resuming_gives_the_same_bits_and_the_saved_model_keeps_its_dtype(way, dtype):
    options = {"bf16": True, "max_steps": 6, "save_strategy": "steps", "save_steps": 3}
    whole = trained(stored_in_bf16().to(dtype), **options)
    resumed = trained(stored_in_bf16().to(dtype), "out/checkpoint-3", **options)
    assert torch.equal(tiny.weights(resumed.model), tiny.weights(whole.model))
    resumed.save_model("saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained("saved")
    assert saved.dtype == dtype and torch.equal(tiny.weights(saved), tiny.weights(whole.model))


@pytest.mark.slow
def test_a_checkpoint_without_masters_resumes(way):
    options = {"bf16": True, "save_strategy": "steps", "save_steps": 1}
    tiny.build(
        stored_in_bf16(), stored_in_bf16(), preferences(0), stock=True, **DEFAULTS | options | {"max_steps": 1}
    ).train()
    trainer = trained(stored_in_bf16(), "out/checkpoint-1", bf16=True)
    assert outcome(trainer)[0] == pytest.approx(in_fp32()[0], rel=0.1)


def test_masters_follow_weights_that_are_changed_between_steps(gpu):
    class Resets(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 1:
                model.model.norm.weight.data.fill_(3)

    model = trained(stored_in_bf16(), bf16=True, max_steps=3, trainer={"callbacks": [Resets()]}).model
    assert model.model.norm.weight.tolist() == pytest.approx([3] * 128, abs=0.02)


def test_stochastic_rounding_holds_no_more_than_trl(gpu, monkeypatch):
    monkeypatch.setattr(updates, "free_bytes", lambda _: 0)
    held = []
    for stock in (False, True):
        trainer = tiny.build(stored_in_bf16(), stored_in_bf16(), stock=stock, bf16=True, **DEFAULTS | {"max_steps": 2})
        trainer.train()
        held.append(sum(value.nbytes for state in trainer.optimizer.state.values() for value in state.values()))
    assert held[0] == held[1]


def test_a_synced_reference_follows_small_changes(gpu):
    reference = stored_in_bf16()
    start = tiny.weights(copy.deepcopy(reference))
    sync = {"sync_ref_model": True, "ref_model_sync_steps": 10, "ref_model_mixup_alpha": 0.25, "max_steps": 10}
    trainer = trained(reference, bf16=True, **sync)
    policy_moved, moved = (tiny.weights(m.requires_grad_()) - start for m in (trainer.model, trainer.ref_model))
    assert (moved @ policy_moved / (policy_moved @ policy_moved)).item() == pytest.approx(0.25, abs=0.05)


def test_under_autocast_a_synced_reference_is_seen_to_follow(gpu):
    sync = {"sync_ref_model": True, "ref_model_sync_steps": 5, "ref_model_mixup_alpha": 1.0, "max_steps": 6}
    losses = [log["loss"] for log in trained(stored_in_bf16().float(), bf16=True, **sync).state.log_history[:6]]
    assert losses[4] < math.log(2) - 1e-3
    assert losses[5] == pytest.approx(math.log(2), abs=1e-5)


class OwnList(torch.optim.Optimizer):
    def __init__(self, weights):
        self.own = list(weights)
        super().__init__(self.own, {"lr": 1.0})

    def weights(self):
        return self.own

    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.weights():
            if weight.requires_grad:
                weight.sub_(weight.grad)


class ThroughGroups(OwnList):
    def __init__(self, weights):
        torch.optim.Optimizer.__init__(self, weights, {"lr": 1.0})

    def weights(self):
        return self.param_groups[0]["params"]


@pytest.mark.parametrize("kind", [OwnList, ThroughGroups])
def test_an_optimizer_that_is_written_by_hand_trains(gpu, caplog, kind):
    model = tiny.model().bfloat16()
    before, expected = tiny.weights(model), tiny.run(copy.deepcopy(model).float())[0]
    tiny.build(model, bf16=True, trainer={"optimizers": (kind(model.parameters()), None)}).train()
    assert ((tiny.weights(model) - before) @ expected / (expected @ expected)).item() == pytest.approx(1, abs=0.03)
    assert ("small updates round away" in caplog.text) == (kind is OwnList)


@pytest.mark.slow
def test_a_bf16_adapter_stays_in_bf16_and_trainable_through_loading(gpu):
    every = {"bf16": True, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    whole = trained(stored_in_bf16(adapter=True), **every)
    resumed = trained(stored_in_bf16(adapter=True), "out/checkpoint-2", **every)
    assert torch.equal(tiny.weights(resumed.model), tiny.weights(whole.model))
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    trainer = trained(stored_in_bf16(adapter=True), trainer={"eval_dataset": preferences(1)}, **every, **best)
    first = outcome(trainer)[0]
    trainer.train()
    assert outcome(trainer)[0] > 1.5 * first > 0
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.bfloat16}


def test_a_4_bit_layer_is_kept_from_repacking_itself_for_inference():
    model = tiny.model()
    layer = model.model.layers[0].mlp.up_proj
    layer.support_avx512bf16_for_cpu = True  # As bitsandbytes marks it.
    tiny.build(model)
    assert not layer.support_avx512bf16_for_cpu
