import math
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jobs
import peft
import pytest
import tiny
import torch
import twins
import vision
from datasets import Dataset
from ranks import ON_THE_CPU, free_port, launch, zero
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from trl_dpo_ext import score_pairs

pytestmark = pytest.mark.slow

SIZE = sum(parameter.numel() for parameter in tiny.model().parameters())
ALONE = {"stage": None, "size": 1}
SAVING = {
    "save_strategy": "steps",
    "save_steps": 2,
    "optim": "adamw_torch",
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-3,
}


@pytest.fixture(autouse=True)
def saved_models(isolated):
    tiny.model().save_pretrained("model")
    tiny.model(seed=1).save_pretrained("other")
    tiny.tokenizer().save_pretrained("model")
    adapted = peft.get_peft_model(tiny.model(), tiny.lora())
    adapted.save_pretrained("fresh")
    tiny.nudged(adapted, 0.1).save_pretrained("trained")


def assert_same(result, expected):
    torch.testing.assert_close(result["weights"], expected["weights"], rtol=0, atol=1e-5)
    assert len(result["logs"]) == len(expected["logs"])
    for log, expected_log in zip(result["logs"], expected["logs"], strict=True):
        # Before the first update, the strict accuracy counts rounding noise.
        skip = {"rewards/accuracies"} if log["step"] == 1 else set()
        skip |= {"epoch", "train_loss"}  # Trainer counts these in micro-batches, and from the resumed step on.
        assert log.keys() == expected_log.keys()
        for name in log.keys() - skip:
            assert log[name] == pytest.approx(expected_log[name], rel=1e-5, abs=1e-5, nan_ok=True), name


@pytest.mark.parametrize("adapter", [None, "fresh"])
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("stage", [None, 1, 2, 3])
def test_two_processes_give_the_result_of_one(stage, accumulation, adapter):
    expected = jobs.whole_life(ALONE | {"adapter": adapter, "output_dir": "alone"})
    for result in launch(jobs.whole_life, {"stage": stage, "accumulation": accumulation, "adapter": adapter}):
        assert_same(result, expected)
        assert result["first"]["eval_loss"] == pytest.approx(math.log(2), abs=1e-6)
        assert result["margins"] == pytest.approx(expected["margins"], abs=1e-5)
        assert result["engine"] == ("DeepSpeedEngine" if stage else "DistributedDataParallel")
        assert result["policy"] == expected["policy"] // (2 if stage == 3 else 1)
        if stage:
            assert (result["stage"], result["optimized"]) == (stage, len(expected["weights"]) // 2)
        if not adapter:
            assert (result["reference"], result["reference_after"]) == (SIZE // 2 if stage else SIZE, 0)

    def load(folder):
        if adapter:
            return peft.PeftModel.from_pretrained(tiny.model(), folder, is_trainable=True)
        return AutoModelForCausalLM.from_pretrained(folder)

    torch.testing.assert_close(tiny.weights(load("final-2")), expected["weights"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        (3, {"adapter": "trained", "precompute_ref_log_probs": True}),
        (3, {"adapter": "trained", "activation_checkpointing": True}),
        (2, {"adapter": "trained"}),
        (3, {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        (2, {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        (2, {"ref_sharding": "none", "loss_type": ["sigmoid", "sft"]}),
        (1, {"ref_sharding": "offload", "prefix_tree": False}),
    ],
    ids=str,
)
def test_options_give_the_result_of_one_process(stage, options):
    assert_same(launch(jobs.train, {"stage": stage} | options)[0], jobs.train(ALONE | options))


@pytest.mark.parametrize("stage", [2, 3])
def test_ranks_that_differ_in_packs_and_cache_hits_do_not_hang(stage):
    assert_same(launch(jobs.uneven, {"stage": stage})[0], jobs.train(ALONE))


@pytest.mark.parametrize(
    "options",
    [
        {"stage": 1},
        {"stage": 2, "adapter": "fresh"},
        {"stage": 3, "sync_ref_model": True, "ref_model_sync_steps": 1},
        {"stage": 3, "adapter": "trained"},
    ],
    ids=str,
)
def test_a_killed_rank_ends_the_job_and_resuming_gives_the_same_weights(options):
    expected = launch(jobs.train, options | SAVING | {"output_dir": "whole"})[0]
    with pytest.raises(RuntimeError, match=r"Exit codes \[(1|-6), -9\]"):
        launch(jobs.killed, options | SAVING)
    assert_same(launch(jobs.train, options | SAVING, True)[0], expected)


@pytest.mark.parametrize("stage", [None, 3])
def test_a_rank_that_is_killed_while_saving_costs_only_that_checkpoint(stage):
    options = {"stage": stage} | SAVING | {"save_total_limit": 1, "max_steps": 5}
    expected = launch(jobs.train, options | {"output_dir": "whole"})[0]
    with pytest.raises(RuntimeError, match=r"Exit codes \[(1|-6), -9\]"):
        launch(jobs.killed_while_saving, options)
    assert Path("out/checkpoint-4/trainer_state.json").exists()
    assert_same(launch(jobs.train, options, True)[0], expected)
    assert [path.name for path in Path("out").glob("*checkpoint*")] == ["checkpoint-5"]


def test_resuming_on_other_ranks_stops_with_a_command_that_works():
    options = {"stage": 3} | SAVING
    expected = launch(jobs.train, options)[0]
    with pytest.raises(ValueError, match="is a DeepSpeed checkpoint.*Launch with the same DeepSpeed config"):
        jobs.train(ALONE | SAVING, "out/checkpoint-2")
    with pytest.raises(RuntimeError, match="saved by 2 processes, and this launch has 4") as stop:
        launch(jobs.train, options | {"size": 4}, "out/checkpoint-2", size=4)
    command = re.search(r"^  python (-m deepspeed.*)", str(stop.value), re.MULTILINE)[1]
    subprocess.run([sys.executable, *shlex.split(command)], check=True, env=os.environ | ON_THE_CPU)
    universal = {"size": 4, "deepspeed": {"checkpoint": {"load_universal": True}}}
    assert_same(launch(jobs.train, options | universal, "out/checkpoint-2", size=4)[0], expected)


@pytest.mark.parametrize("files", [1, 3])
def test_a_stream_that_does_not_divide_among_the_ranks(files):
    assert_same(launch(jobs.streamed, {"stage": 3}, files)[0], jobs.streamed(ALONE, files))


@pytest.mark.parametrize(("stage", "files"), [(None, 0), (3, 0), (None, 3)])
def test_images(stage, files):
    for part in tiny.vision_model():
        part.save_pretrained("vision")
    steps = {"gradient_accumulation_steps": 3, "max_steps": 2} if files else {}  # An epoch in each.
    expected = jobs.with_images(steps | {"per_device_train_batch_size": 4}, files)
    options = zero(stage) | steps | {"per_device_train_batch_size": 2, "max_pack_tokens": 500}
    assert_same(launch(jobs.with_images, options, files)[0], expected)


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5_text", "lfm2", "nemotron_h", "qwen3_vl", "gemma3"])
def test_each_kind_of_family_under_zero3(name):
    model, processor = vision.model_and_processor(name) if name in vision.TYPES else (twins.twin(name), None)
    model.save_pretrained(name)
    torch.save(processor, "processor")
    expected = jobs.of_a_kind(name, {"per_device_train_batch_size": 6})
    assert tiny.error(launch(jobs.of_a_kind, name, zero(3) | {"per_device_train_batch_size": 3})[0], expected) < 1e-4


@pytest.mark.parametrize("stage", [None, 2, 3])
def test_compiled_layers_and_split_rows_on_two_ranks(stage):
    options = {"torch_compile": True, "torch_compile_backend": "aot_eager", "max_pack_tokens": 30}
    assert_same(launch(jobs.train, {"stage": stage} | options)[0], jobs.train({"stage": None, "size": 1}))


@pytest.mark.parametrize("options", [{}, {"adapter": "fresh"}, {"train_sampling_strategy": "group_by_prompt"}], ids=str)
def test_rows_that_share_prompts_under_zero3(options):
    rows = Dataset.from_list([row | {"prompt": f"Prompt {i % 3}. " * 5} for i, row in enumerate(tiny.rows(12))])
    options = options | {"data": rows}
    assert_same(launch(jobs.train, {"stage": 3} | options)[0], jobs.train({"stage": None, "size": 1} | options))


def test_precompute_under_zero3_tells_two_models_apart():
    expected = [tiny.row_logps(tiny.model(seed=1), row)[0] for row in tiny.rows(jobs.TRAIN)]
    for losses, scores in launch(jobs.two_models_in_turn, 3):
        assert losses == pytest.approx([math.log(2)] * 2, abs=1e-6)
        assert scores == pytest.approx(expected, abs=1e-4)


def test_nan_on_one_rank_stops_all_before_the_update():
    for message, unchanged in launch(jobs.poisoned, 3):
        assert "not finite at step 1" in message and unchanged


def test_sampling_under_zero3():
    answers, kl = zip(*launch(jobs.sampled, {"stage": 3})[0], strict=True)
    expected_answers, expected_kl = zip(*jobs.sampled(ALONE), strict=True)
    assert answers == expected_answers
    assert kl == pytest.approx(expected_kl, abs=1e-4)


def test_a_subclass_evaluates_when_ranks_have_unequal_numbers_of_batches():
    expected = jobs.evaluated_by_a_subclass(ALONE)
    assert launch(jobs.evaluated_by_a_subclass, {"stage": 3})[1] == pytest.approx(expected, rel=1e-5, abs=1e-5)


def test_unrelated_trainers_are_refused():
    with pytest.raises(RuntimeError, match="not connected"):
        launch(jobs.unconnected)


@pytest.mark.parametrize("adapter", [None, "trained"])
def test_fsdp2_gives_the_result_of_one_process(adapter):
    expected = jobs.train(ALONE | {"adapter": adapter, "eval_strategy": "steps", "eval_steps": 2})
    result = launch(jobs.fsdp2, {"adapter": adapter})[0]
    assert_same(result, expected)
    if not adapter:
        assert (result["policy"], result["reference"]) == (SIZE // 2, SIZE // 2)


@pytest.mark.parametrize(
    ("job", "arguments"),
    [
        (jobs.in_bf16, [{"stage": None, "bf16": True}]),
        (jobs.in_bf16, [{"stage": None, "bf16": True}, False]),
        (jobs.in_bf16, [{"stage": None, "bf16": True, "model": "widened"}]),
        (jobs.in_bf16, [{"stage": 2, "bf16": True}]),
        (jobs.in_bf16, [{"stage": 3, "bf16": True}]),
        (jobs.fsdp2_in_bf16, [{}]),
        (jobs.fsdp2_in_bf16, [{"bf16": True}]),
        (jobs.fsdp2_in_bf16, [{"bf16": True, "model": "widened"}]),
    ],
    ids=[
        "DDP",
        "DDP without masters",
        "DDP with autocast",
        "ZeRO-2",
        "ZeRO-3",
        "FSDP2",
        "FSDP2 mixed",
        "FSDP2 from fp32",
    ],
)
def test_bf16_weights_learn_alike_on_all_ranks(job, arguments):
    tiny.model().bfloat16().save_pretrained("model")
    tiny.model().bfloat16().float().save_pretrained("widened")
    trainer = jobs.build(**ALONE | jobs.SMALL_STEPS, model="widened")
    trainer.train()
    expected = trainer.evaluate(tiny.pairs(jobs.TRAIN))["eval_rewards/margins"]
    first, second = launch(job, *arguments)
    assert first["tie_rate"] == 1
    assert first["margin"] == pytest.approx(expected, rel=0.1)
    assert torch.equal(first["weights"], second["weights"])


def accelerate_train(mixed_precision, *flags):
    config = Path(__file__).parents[2] / "scripts/accelerate/zero3.yaml"
    Path("run.py").write_text("import ranks\nfrom trl_dpo_ext.cli import main\nmain()")
    command = (
        f"-m accelerate.commands.launch --config_file {config} --num_processes 2 --mixed_precision {mixed_precision}"
    )
    command += f" --main_process_ip 127.0.0.1 --main_process_port {free_port()} run.py train"
    command += " --model_name_or_path model --dataset_name pairs.jsonl --ddp_backend gloo"
    own = {"PYTHONPATH": str(Path(__file__).parent), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run(
        [sys.executable, *command.split(), *flags], check=True, env=os.environ | ON_THE_CPU | own, timeout=300
    )


def test_the_config_for_full_tuning_with_a_tiny_model():
    tiny.pairs(70).to_json("pairs.jsonl")
    recipe = Path(__file__).parents[2] / "scripts/configs/full_zero3.yaml"
    accelerate_train("bf16", "--config", str(recipe), "--learning_rate", "1e-3")
    assert list(Path("outputs/full").glob("checkpoint-*/global_step*/*zero_pp_rank_1_*"))
    saved = tiny.weights(AutoModelForCausalLM.from_pretrained("outputs/full"))
    assert 0 < tiny.error(saved, tiny.weights(tiny.model().bfloat16())) < 0.05


def test_accelerate_launch_with_a_shipped_config():
    tiny.pairs(jobs.TRAIN).to_json("pairs.jsonl")
    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    settings = tiny.settings(**jobs.STEPS, **split, save_strategy="steps", save_steps=4)
    accelerate_train("no", *(word for name, value in settings.items() for word in (f"--{name}", str(value))))
    assert len(list(Path("out/checkpoint-4").glob("global_step4/zero_pp_rank_*_model_states.pt"))) == 2
    saved = tiny.weights(AutoModelForCausalLM.from_pretrained("out"))
    torch.testing.assert_close(saved, jobs.train(ALONE | {"output_dir": "alone"})["weights"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(("stage", "adapter"), [(None, False), (2, True), (3, False), (3, True)])
def test_a_reward_model_on_two_processes_gives_the_result_of_one(stage, adapter):
    tiny.reward_model().save_pretrained("reward")
    tiny.tokenizer().save_pretrained("reward")
    base = AutoModelForSequenceClassification.from_pretrained("reward")
    peft.get_peft_model(base, tiny.lora(task_type="SEQ_CLS")).save_pretrained("reward-adapter")
    expected = jobs.reward_model(None, 1, adapter)
    for result in launch(jobs.reward_model, stage, 2, adapter):
        assert_same(result, expected)
        assert result["margins"] == pytest.approx(expected["margins"], abs=1e-5)
        assert result["policy"] == expected["policy"] // (2 if stage == 3 else 1)
    assert score_pairs("final-2", None, tiny.pairs(5, 2))["margin"][:] == pytest.approx(expected["margins"], abs=1e-5)


def test_a_loss_without_a_reference_under_zero3():
    options = {"loss_type": "orpo", "eval_strategy": "steps", "eval_steps": 2}
    expected = jobs.train(ALONE | options)
    for result in launch(jobs.train, {"stage": 3} | options):
        assert_same(result, expected)
