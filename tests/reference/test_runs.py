"""One set of numbers, however a run is scored, continued or resumed."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from datasets import Dataset
from tiny import assert_same_scores

from trl_dpo_ext import DPOTrainer, load_preferences, score_pairs, write_report
from trl_dpo_ext.data.groups import group_from_row
from trl_dpo_ext.metrics.export import write_table
from trl_dpo_ext.parallel.ranks import Ranks
from trl_dpo_ext.reference.store import ScoreStore
from trl_dpo_ext.trainers.resuming import checkpoint_to_resume

LN2 = pytest.approx(math.log(2), abs=1e-6)
HELD_OUT = tiny.pairs(3, 7)
Q = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]}


@pytest.fixture(autouse=True)
def base(isolated):
    tiny.model(attention_bias=True).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")


def load(name="base"):
    return transformers.AutoModelForCausalLM.from_pretrained(name)


def trained(policy="base", reference=None, **options):
    trainer = tiny.build(policy, reference, max_steps=2, **options)
    trainer.train()
    trainer.save_model()
    return trainer


def first_loss(trainer):
    return trainer.state.log_history[0]["loss"]


@pytest.mark.parametrize("options", [{"beta": 0.5}, {"max_length": 24, "truncation_mode": "keep_end", "ld_alpha": 0.5}])
def test_a_saved_run_remembers_its_reference_and_settings(monkeypatch, tmp_path, options):
    trainer = trained(**options, save_strategy="steps", save_steps=2)
    expected = trainer.score(HELD_OUT)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    for model in (tmp_path / "out", tmp_path / "out/checkpoint-2", trainer.model, load(tmp_path / "out")):
        assert_same_scores(score_pairs(model, None, HELD_OUT, processing_class=tiny.tokenizer()), expected)
    given = score_pairs(tmp_path / "out", None, HELD_OUT, 1.0)["margin"][:]
    assert given == pytest.approx([margin / trainer.args.beta for margin in expected["margin"]], abs=1e-4)


@pytest.mark.parametrize("adapter", [False, True])
def test_a_reference_that_has_changed_or_gone_is_asked_for(adapter):
    expected = trained(trainer={"peft_config": tiny.lora() if adapter else None}).score(HELD_OUT)
    shutil.copytree("base", "kept")
    tiny.nudged(load("kept"), 1e-4).save_pretrained("base")
    with pytest.raises(ValueError, match="base (is|are) not .*`ref_model`"):
        score_pairs("out", None, HELD_OUT)
    if not adapter:
        shutil.rmtree("base")
        with pytest.raises(ValueError, match="cannot be found.*`ref_model`"):
            score_pairs("out", None, HELD_OUT)
        assert_same_scores(score_pairs("out", "kept", HELD_OUT), expected)


def sft_adapter(added=0):
    model, tokenizer = load(), tiny.tokenizer()
    if added:
        tokenizer.add_tokens(["Q0", "Q1"])
        model.resize_token_embeddings(len(tokenizer))
    tiny.nudged(peft.get_peft_model(model, tiny.lora()), 0.1).save_pretrained("sft")
    tokenizer.save_pretrained("sft")


@pytest.mark.parametrize("added", [0, 2])
def test_an_adapters_folder_trains_on_with_that_adapter_as_the_reference(added):
    sft_adapter(added)
    trainer = trained("sft", trainer={"processing_class": None})
    assert first_loss(trainer) == LN2 and len(trainer.processing_class) == tiny.VOCABULARY + added
    expected = trainer.score(HELD_OUT)
    for model, reference in (("out", None), ("out", "sft"), (trainer.model, None)):
        assert_same_scores(score_pairs(model, reference, HELD_OUT), expected)
    shutil.rmtree("out/reference")
    with pytest.raises(ValueError, match="started from an adapter.*`ref_model`"):
        score_pairs("out", None, HELD_OUT)


@pytest.mark.parametrize("changes", [{}, {"bias": "all"}, {"init_lora_weights": "pissa"}], ids=str)
def test_an_adapter_without_a_record_is_set_against_the_untouched_base(changes):
    expected = trained(trainer={"peft_config": tiny.lora(**changes)}).score(HELD_OUT)
    Path("out/dpo_run.json").unlink()
    assert score_pairs("out", None, HELD_OUT)["margin"][:] == pytest.approx(expected["margin"][:], abs=2e-4)


@pytest.mark.parametrize("changes", [{"target_modules": ["lm_head"]}, {"trainable_token_indices": [70], **Q}], ids=str)
def test_an_adapter_on_the_head_is_refused_everywhere(changes):
    def adapted():
        return peft.get_peft_model(tiny.model(tie_word_embeddings=True), tiny.lora(**changes))

    for attempt in (tiny.build, lambda m: score_pairs(m, None, HELD_OUT, processing_class=tiny.tokenizer())):
        with pytest.raises(ValueError, match="`lm_head`"):
            attempt(adapted())


def test_prefix_tuning_with_little_memory(monkeypatch):
    monkeypatch.setattr("trl_dpo_ext.engine.memory.free_bytes", lambda _: 0)
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    assert trained(trainer={"peft_config": prefix}).state.global_step == 2
    with pytest.raises(ValueError, match="Prefix tuning cannot recompute"):
        trained(trainer={"peft_config": prefix}, activation_checkpointing=True)


def test_a_cut_is_said(caplog):
    score_pairs("base", "base", [{"prompt": "Q", "chosen": "a" * 9 + "b", "rejected": "a" * 10}], max_length=8)
    assert "1 rows are cut at `max_length`" in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_score_tables_columns_are_never_the_reference(caplog, stream):
    table = trained(tiny.model(seed=1)).score(tiny.pairs()).filter(lambda row: row["row"] > 1)
    assert first_loss(trained(data=table.to_iterable_dataset() if stream else table)) == LN2
    assert "they are a score table's" in caplog.text


def test_nor_are_those_of_an_earlier_trainer_or_any_beside_a_ref_model():
    precomputed = tiny.build(tiny.model(seed=1), precompute_ref_log_probs=True).train_dataset
    assert first_loss(trained(data=precomputed)) == LN2
    own = Dataset.from_list([row | {"ref_chosen_logps": -1.0, "ref_rejected_logps": -9.0} for row in tiny.rows()])
    assert first_loss(trained("base", "base", data=own)) == LN2


def patch_function(patch, model):
    module = transformers.models.llama.modeling_llama
    patch.setattr(module, "rotate_half", torch.neg)


def patch_forward(patch, model):
    kind = type(model.model.layers[0].mlp)
    patch.setattr(kind, "forward", lambda self, x, own=kind.forward: 1.1 * own(self, x))


def patch_attribute(patch, model):
    model.model.layers[0].input_layernorm.variance_epsilon = 0.01


@pytest.mark.slow
@pytest.mark.parametrize("change", [patch_function, patch_forward, patch_attribute])
@pytest.mark.parametrize("adapter", [False, True])
def test_stored_scores_are_proved_against_the_model_as_it_is(monkeypatch, caplog, change, adapter):
    def start(model):
        return first_loss(trained(model, trainer={"peft_config": tiny.lora() if adapter else None}))

    assert start(load()) == LN2
    with monkeypatch.context() as patch:
        change(patch, model := load())
        assert start(model) == LN2
    assert "not what the model computes now" in caplog.text
    assert start(load()) == LN2
    assert len(list(Path("hf").rglob("*.scores"))) == 2


def test_kernels_that_are_swapped_in_when_training_starts_leave_no_stale_scores(monkeypatch):
    """As `use_liger_kernel` does, after the reference has its key."""
    with monkeypatch.context() as patch:
        patch.setattr("transformers.trainer.apply_liger_kernel", lambda model, _: patch_function(patch, model))
        trainer = tiny.build("base")
        trainer.args.use_liger_kernel = True
        trainer.train()
    assert first_loss(trainer) == LN2 == first_loss(trained())


def test_a_callback_finds_the_reference_after_it_has_left_memory():
    trainer = trained()
    assert trainer._reference.source.parked
    assert tiny.row_logps(trainer.ref_model, tiny.rows()[0]) == tiny.row_logps(load(), tiny.rows()[0])


def test_a_subclass_gets_trls_keys_for_precomputed_scores():
    seen = []

    class Reads(DPOTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            seen.extend(inputs["ref_chosen_logps"].tolist())
            return super().compute_loss(model, inputs, **kwargs)

    trainer = trained(cls=Reads, precompute_ref_log_probs=True)
    assert sorted(seen[:8]) == pytest.approx(sorted(trainer.train_dataset["ref_chosen_logps"]))


def test_image_rows_that_are_filtered_after_preparation_get_their_own_scores():
    model, processor = tiny.vision_model()
    trainer = tiny.build(model, data=tiny.vision_pairs(), trainer={"processing_class": processor})
    whole, part = (trainer.score(data) for data in (tiny.vision_pairs(), trainer.train_dataset.select([5, 2])))
    assert part["chosen"][:] == [whole[row]["chosen"] for row in (5, 2)]
    assert part["chosen_logps"][:] == pytest.approx([whole[row]["chosen_logps"] for row in (5, 2)], abs=1e-4)


def test_a_failed_backward_pass_leaves_the_model_ordinary():
    trainer = tiny.build()
    model, expected = trainer.model, tiny.row_logps(trainer.model, tiny.rows()[0])
    model.model.embed_tokens.weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.concatenated_forward(
            model, trainer.data_collator(list(trainer.train_dataset))
        ).chosen_logps.sum().backward()
    assert tiny.row_logps(model, tiny.rows()[0]) == expected


def test_a_table_in_csv_gives_the_same_report():
    table = trained().score(tiny.pairs(20, 3))
    write_table(table, Path("scores.csv"))
    pages = (write_report(each).html for each in (load_preferences("scores.csv"), table))
    assert len({page[page.index("<h2>Disputed") :] for page in pages}) == 1


SAVING = {"max_steps": 6, "per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 2}


@pytest.mark.parametrize("request_", [True, "true", "out"])
def test_a_finished_run_resumes_to_no_further_step(request_):
    first = tiny.build(**SAVING)
    first.train(), first.save_model(), first.save_state()
    again = tiny.build(**SAVING)
    assert again.train(request_).global_step == 6
    assert torch.equal(tiny.weights(again.model), tiny.weights(first.model))


def test_a_torn_checkpoint_is_passed_over_and_a_changed_beta_is_said(caplog):
    tiny.build(**SAVING).train()
    Path("out/checkpoint-6/trainer_state.json").unlink()
    Path("out/.unfinished-checkpoint-4").touch()
    with pytest.raises(ValueError, match="no whole checkpoint"):
        tiny.build(**SAVING).train("out/checkpoint-4")
    tiny.build(**SAVING, beta=0.3).train(True)
    assert "goes on with `beta` 0.3, where out/checkpoint-2 had 0.1" in caplog.text
    assert not list(Path("out").glob(".unfinished*"))


def test_a_folder_that_held_another_run():
    tiny.build("base", **SAVING, trainer={"peft_config": tiny.lora()}).train()
    trained(trainer={"peft_config": tiny.lora()})
    expected = trained(save_strategy="steps", save_steps=2).score(HELD_OUT)
    for folder in ("out", "out/checkpoint-2"):
        assert_same_scores(score_pairs(folder, None, HELD_OUT), expected)
    assert checkpoint_to_resume(True, "out", Ranks()).name == "checkpoint-2"
    with pytest.raises(ValueError, match="has no adapter, and this trainer has an adapter .LORA, rank 4"):
        tiny.build("base", **SAVING, trainer={"peft_config": tiny.lora()}).train(True)


def test_what_release_0_2_stored_opens():
    """The folder holds what that release wrote, unchanged: see its README."""
    shutil.copytree(Path(__file__).with_name("release_0_2"), ".", dirs_exist_ok=True)
    table, data = Dataset.from_parquet("scores.parquet"), tiny.pairs()
    assert_same_scores(score_pairs("run/checkpoint-2", "start", data, processing_class=tiny.tokenizer()), table)
    assert "Disputed" in write_report(table).html
    assert torch.load("run/checkpoint-2/training_args.bin", weights_only=False).max_steps == 4
    options = {"max_steps": 4, "optim": "adamw_torch", "learning_rate": 1e-2, "ref_store": "store", "use_cpu": True}
    files = list(Path("store").rglob("*.scores"))
    trainer = tiny.build("start", **options)
    trainer.train("run/checkpoint-2")
    losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    assert losses == pytest.approx(json.loads(Path("losses.json").read_text()), abs=1e-5)
    # A store is keyed by the versions of torch and transformers, and by the bits of buffers that they compute.
    if files[0].parent.name == trainer._reference._store_key:
        assert list(Path("store").rglob("*.scores")) == files
    stored = ScoreStore(Path("store"), files[0].parent.name)
    groups = [group_from_row(row, 1024) for row in trainer.train_dataset]
    logps = np.stack([table["ref_chosen_logps"][:], table["ref_rejected_logps"][:]], axis=1)[:, None]
    assert stored.prove([(groups[0].digest, logps[0], np.array([1e-4]))])
    np.testing.assert_allclose([stored.get(group.digest, 1) for group in groups], logps, atol=1e-4)
