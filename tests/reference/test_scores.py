import copy
import importlib.metadata
import math
import shutil
from pathlib import Path

import peft
import pytest
import tiny
import torch
from datasets import Dataset

from trl_dpo_ext.engine.scorer import Scorer
from trl_dpo_ext.reference.scores import WITNESSES

LN2 = pytest.approx(math.log(2), abs=2e-6)


@pytest.fixture
def passes(monkeypatch):
    """The row of every group that goes through a reference."""
    rows, call = [], Scorer.__call__

    def counting(self, model, pack, details=True):
        rows.extend(group.row for group in pack.groups if not torch.is_grad_enabled() and not details)
        return call(self, model, pack, details)

    monkeypatch.setattr(Scorer, "__call__", counting)
    return rows


def losses(trainer):
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


def first_loss(policy=None, **options):
    return tiny.run(policy, **options)[1][0]["loss"]


def loaded():
    tiny.model().save_pretrained("saved")
    return type(tiny.model()).from_pretrained("saved")


def resized():
    model = loaded()
    model.resize_token_embeddings(300)
    return model


def trained_adapter(name="default", config=None):
    return tiny.nudged(peft.get_peft_model(loaded(), config or tiny.lora(), adapter_name=name), 0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        tiny.model,
        resized,
        lambda: tiny.nudged(loaded()),
        lambda: trained_adapter().merge_and_unload(),
        trained_adapter,
        lambda: trained_adapter().requires_grad_(False),
        lambda: trained_adapter("mine"),
        lambda: trained_adapter("ref"),
        lambda: trained_adapter(config=tiny.lora(bias="all", modules_to_save=["lm_head"], target_modules=["q_proj"])),
        lambda: trained_adapter(config=peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
    ],
)
def test_the_reference_is_the_model_as_handed_over(make):
    model = make()
    for round in range(2):  # The second trainer gets the trained model.
        start = copy.deepcopy(model).eval()
        trainer = tiny.build(model, max_steps=2)
        trainer.train()
        assert losses(trainer)[0] == LN2 != losses(trainer)[1]
        (row,) = trainer.score(tiny.pairs(1, seed=5 + round))
        assert abs(row["chosen_reward"]) > 1e-5
        if not getattr(model, "prompt_encoder", None):
            assert [row["ref_chosen_logps"], row["ref_rejected_logps"]] == pytest.approx(
                tiny.row_logps(start, row), abs=1e-4
            )


def test_a_quantized_model_is_its_own_reference():
    for scale in (1, 5):  # The two differ only in their packed weights.
        model = tiny.model()
        model.model.layers[0].mlp.up_proj.weight.data *= scale
        torch.ao.quantization.quantize_dynamic(model, {"model.layers.0.mlp.up_proj"}, inplace=True)
        assert tiny.build(model).evaluate(tiny.pairs())["eval_loss"] == LN2


def test_scoring_leaves_a_frozen_adapter_as_it_was_trained():
    trainer = tiny.build(trained_adapter())
    trainer.train()
    expected = tiny.row_logps(trainer.model.requires_grad_(False), tiny.rows(1, 4)[0])
    assert trainer.score(tiny.pairs(1, 4))[0]["chosen_logps"] == pytest.approx(expected[0], abs=1e-4)


def test_a_reference_that_is_overwritten_does_not_spoil_the_store():
    trainer = tiny.build(None, reference := tiny.model())
    reference.load_state_dict(tiny.model(seed=3).state_dict())
    trainer.train()
    assert first_loss() == LN2


@pytest.mark.parametrize("precompute", [False, True])
def test_a_policy_changed_after_the_trainer_was_built_is_stopped(precompute):
    trainer = tiny.build(precompute_ref_log_probs=precompute)
    trainer.model.load_state_dict(tiny.nudged(trainer.model).state_dict())
    with pytest.raises(RuntimeError, match="changed since the trainer was built"):
        trainer.train()


def test_a_reference_that_does_not_fit_is_refused():
    policy = tiny.model()
    with pytest.raises(ValueError, match="vocabulary of 200 tokens"):
        tiny.build(policy, tiny.model(vocab_size=200))
    with pytest.raises(ValueError, match="shares weights"):
        tiny.build(policy, policy)


@pytest.mark.parametrize("adapter", [False, True])
def test_each_pair_passes_once_and_a_second_run_only_proves_the_store(passes, adapter):
    def run(r=4, **options):
        extra = {"eval_dataset": tiny.pairs(4, 1), "peft_config": tiny.lora(r=r) if adapter else None}
        steps = {"max_steps": -1, "num_train_epochs": 3, "per_device_train_batch_size": 3, "eval_strategy": "epoch"}
        trainer = tiny.build(trainer=extra, **steps, **options)
        held = not adapter and not trainer._reference.source.parked
        trainer.train()
        assert trainer.ref_model is None if adapter else trainer._reference.source.parked
        return trainer, held

    cold, held = run()
    assert sorted(passes) == sorted([*range(8), *range(4)])
    assert held != adapter
    passes.clear()
    assert losses(run()[0]) == losses(cold)
    warm, held = run(beta=0.3, learning_rate=0.5, output_dir="elsewhere", seed=1, r=2)
    assert len(passes) == 2 * WITNESSES and not held
    if not adapter:
        assert sum(p.numel() for p in warm._reference.source.module.parameters()) == 0
    (row,) = warm.score(tiny.pairs(1, seed=8))
    assert row["ref_chosen_logps"] == pytest.approx(tiny.row_logps(tiny.model(), row)[0], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda: {"ld_alpha": 0.2},
        lambda: {"max_length": 30},
        lambda: {"policy": tiny.model(rms_norm_eps=0.1)},
        lambda: {"policy": tiny.model(rope_parameters={"rope_type": "default", "rope_theta": 3.0})},
        lambda: {"policy": tiny.model(seed=1)},
        lambda: {"policy": trained_adapter()},
    ],
)
@pytest.mark.parametrize("precompute", [False, True])
def test_stored_scores_never_go_stale(change, precompute):
    assert first_loss(precompute_ref_log_probs=precompute) == LN2
    assert first_loss(precompute_ref_log_probs=precompute, **change()) == LN2


def test_precision_and_hooks_are_part_of_the_key(passes):
    tiny.run()
    tiny.run(tiny.model().bfloat16())
    hooked = tiny.model()
    hooked.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert first_loss(hooked) == LN2
    assert len(passes) == 24


def test_precompute_scores_up_front_and_holds_no_model(passes):
    trainer = tiny.build(precompute_ref_log_probs=True, ref_store="off", max_steps=2)
    assert len(passes) == 8 and trainer._reference.source.parked
    assert trainer.train_dataset[0]["ref_chosen_logps"] == pytest.approx(
        tiny.row_logps(tiny.model(), tiny.rows()[0])[0]
    )
    trainer.train()
    assert len(passes) == 8


def test_the_users_own_columns_are_used(passes):
    policy, rows = tiny.model(), tiny.rows()
    for row in rows:
        chosen, rejected = tiny.row_logps(policy, row)
        row.update(ref_chosen_logps=chosen - 2, ref_rejected_logps=rejected)
    for precompute in (False, True):
        loss = first_loss(data=Dataset.from_list(rows), precompute_ref_log_probs=precompute)
        assert loss == pytest.approx(0.598139, abs=1e-5)
    assert not passes


def test_the_store_can_move_or_be_off(tmp_path, passes):
    for setting in ("off", "off", str(tmp_path / "moved"), str(tmp_path / "moved")):
        tiny.run(ref_store=setting)
    assert len(passes) == 24 + WITNESSES
    assert not (tmp_path / "hf").exists()


SAVING = {"max_steps": 4, "per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 2}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}


@pytest.mark.parametrize(("make", "options"), [(tiny.model, {}), (tiny.model, SYNCED), (trained_adapter, {})])
def test_a_resumed_run_repeats_the_losses(make, options):
    whole = tiny.build(make(), **SAVING, **options)
    whole.train()
    shutil.rmtree("hf", ignore_errors=True)
    resumed = tiny.build(make(), **SAVING, **options)
    resumed.train("out/checkpoint-2")
    assert losses(resumed) == pytest.approx(losses(whole), abs=1e-6)
    assert resumed.state.log_history[3]["num_tokens"] == whole.state.log_history[3]["num_tokens"]
    assert tiny.error(tiny.weights(resumed.model), tiny.weights(whole.model)) < 1e-6


@pytest.mark.parametrize("stock", [False, True])
def test_resuming_with_the_checkpoint_as_the_model_is_refused(stock):
    tiny.build(loaded(), stock=stock, **SAVING).train()
    with pytest.raises(ValueError, match="the model that the run started with"):
        tiny.build("out/checkpoint-2", **SAVING).train("out/checkpoint-2")


def test_resuming_with_another_config_or_without_the_sync_is_refused():
    tiny.build(**SAVING).train()
    with pytest.raises(ValueError, match="rms_norm_eps"):
        tiny.build(tiny.model(rms_norm_eps=0.1), **SAVING).train(True)
    tiny.build(**SAVING, **SYNCED).train()
    with pytest.raises(ValueError, match="sync_ref_model=True"):
        tiny.build(**SAVING).train(True)


@pytest.mark.parametrize("make", [loaded, trained_adapter])
def test_a_checkpoint_of_stock_trl_resumes(make):
    theirs = tiny.build(make(), stock=True, **SAVING)
    theirs.train()
    ours = tiny.build(make(), **SAVING)
    ours.train("out/checkpoint-2")
    assert losses(ours) == pytest.approx(losses(theirs), abs=1e-5)


def test_a_synced_checkpoint_of_stock_trl_is_refused():
    tiny.build(loaded(), stock=True, **SAVING, **SYNCED).train()
    with pytest.raises(ValueError, match="does not hold the reference"):
        tiny.build(loaded(), **SAVING, **SYNCED).train("out/checkpoint-2")


def test_scores_are_looked_for_where_release_0_1_stored_them(monkeypatch):
    versions, installed = {"torch": "2.13.0", "transformers": "5.27.1"}, importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: versions.get(name) or installed(name))
    policy = tiny.model("gpt2")
    for parameter in policy.parameters():
        torch.nn.init.constant_(parameter, 0.25)
    tiny.build(policy, ref_store="store", use_cpu=True).train()
    assert [folder.name for folder in Path("store/v1").iterdir()] == ["2cf3a3711662841e9aa302a9a60be3d3"]
