import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from datasets import Dataset

from trl_dpo_ext.cli import main

FORMULA = '=HYPERLINK("x")'
COMMON = ["--model_name_or_path", "model", "--dataset_name", "pairs.jsonl"]


@pytest.fixture(autouse=True)
def files(isolated):
    tiny.model().save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    tiny.pairs().add_column("note", [FORMULA] * 8).to_json("pairs.jsonl")


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "trl_dpo_ext", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "score" in done.stdout
    assert "torch" not in done.stderr and "numpy" not in done.stderr


def test_train_from_yaml_then_score_in_every_format(capsys):
    Path("run.yaml").write_text(json.dumps({k: v for k, v in tiny.settings(max_steps=2).items() if k != "use_cpu"}))
    main(["train", "--config", "run.yaml", *COMMON, "--beta", "0.2", "--eval_dataset_name", "pairs.jsonl"])
    trained = type(tiny.model()).from_pretrained("out")
    assert tiny.error(tiny.weights(trained) - tiny.weights(tiny.model()), tiny.run(max_steps=2, beta=0.2)[0]) < 1e-5

    for name in ("a.parquet", "b.jsonl", "c.csv"):
        main(
            [
                "score",
                "--model",
                "out",
                "--ref_model",
                "model",
                "--data",
                "pairs.jsonl",
                "--output",
                name,
                "--by",
                "note",
            ]
        )
    table = Dataset.from_parquet("a.parquet")
    assert table[0]["chosen_logps"] == pytest.approx(tiny.row_logps(trained, table[0])[0], abs=1e-4)
    assert [json.loads(line) for line in Path("b.jsonl").read_text().splitlines()] == table.to_list()
    cells = list(csv.DictReader(Path("c.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [(float(row["margin"]), row["note"]) for row in cells] == [
        (margin, "'" + FORMULA) for margin in table["margin"]
    ]
    assert "Rewards over training" in Path("c.html").read_text()
    assert "8 pairs, accuracy" in capsys.readouterr().out


def test_check_needs_only_a_tokenizer(capsys):
    Path("model/model.safetensors").unlink()
    main(["check", *COMMON, "--eval_dataset_name", "pairs.jsonl"])
    output, row = capsys.readouterr().out, tiny.rows()[0]
    assert "8 with a prompt that is also in the training data: rows 0, 1, 2" in output
    assert f"{row['prompt']}[[{row['chosen']}</s>]]" in output
    assert "Layout: the prefix tree" in output and "Sharing prefixes saves" in output


def test_a_padded_model_is_told_why_and_promised_no_saving(capsys):
    tiny.config("bloom").save_pretrained("model")
    main(["check", *COMMON])
    tiny.build(tiny.model("bloom"))
    output = capsys.readouterr().out
    assert "Layout: padded, because the model is of the type bloom" in output
    assert output.count("8 of 8 rows kept") == 2 and "Sharing" not in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "--model", "model", "--data", "gone.jsonl"], "does not exist"),
        (["check", *COMMON, "--columns", "chosen"], "OURS=YOURS"),
        (["check", *COMMON, "--columns", "chosen=best"], "no column"),
        (["score", *COMMON], "Only an adapter"),
        (["score", *COMMON, "--output", "pairs.jsonl"], "exists"),
        (["score", *COMMON, "--output", "x.txt"], "must end in"),
        (["train", *COMMON, "--loss_type", "sigmod"], "Did you mean"),
        (["train", *COMMON, "--beta", "high"], "invalid float"),
        (["train", *COMMON, "--bogus", "1"], "Unknown arguments"),
        (["train", *COMMON, "--eval_strategy", "epoch"], "no held-out split"),
        (["train", "--config"], "needs the path"),
        (["train", "--dataset_name", "pairs.jsonl"], "--model_name_or_path"),
    ],
)
def test_a_mistake_gives_one_line(arguments, message):
    with pytest.raises(SystemExit, match=message) as stop:
        main(arguments)
    assert stop.value.code.startswith("trl-dpo-ext: error:") and "\n" not in stop.value.code


def test_one_spreadsheet_gives_chats_verdicts_and_held_out_rows(capsys):
    tiny.model().save_pretrained("tuned")
    tiny.tokenizer().save_pretrained("tuned")
    lines = [f"Q{i // 2},yes {i},no {i},{'AB='[i % 3]}" for i in range(24)]
    Path("judged.csv").write_text("\n".join(["ask,one,two,better", *lines]))
    data = "--dataset_name judged.csv --columns prompt=ask first=one second=two verdict=better --chat"
    flags = f"--model_name_or_path tuned {data} --verdicts first=A second=B tie== --eval_fraction 0.25".split()
    main(["check", *flags])
    printed = capsys.readouterr().out
    assert "train data: 12 of 12 rows" in printed and "eval data: 4 of 4 rows" in printed
    assert "also in the training data" not in printed and "would keep 99%" in printed and "<s>user" in printed
    main(["train", *flags, *"--output_dir next --max_steps 1 --report_to none --bf16 false".split()])  # noqa: SIM905
    printed = capsys.readouterr().out
    assert "eval data: 4 of 4 rows" in printed and "eval_bt/accuracy" in printed
    main(["score", *flags, "--ref_model", "next"])
    assert "4 pairs" in capsys.readouterr().out


def test_a_run_is_not_overwritten_and_scores_itself():
    tiny.model().save_pretrained("start")
    tiny.tokenizer().save_pretrained("start")
    tiny.pairs().to_json("rows.jsonl")
    train = "train --model_name_or_path start --dataset_name rows.jsonl --report_to none --bf16 false --beta 0.5"
    train += " --learning_rate 1e-3 --save_steps 1 --output_dir"
    main(f"{train} run --max_steps 3 --ref_model start --sample_prompts 2".split())
    for folder, message in (("run", "holds a model or a run"), ("start", "holds the model to start from")):
        with pytest.raises(SystemExit, match=f"{message}.*--overwrite_output_dir"):
            main(f"{train} {folder}".split())
    main(f"{train} run --max_steps 4 --resume_from_checkpoint true --sample_prompts 2".split())
    steps = [json.loads(line)["step"] for line in Path("run/samples.jsonl").read_text().splitlines()]
    assert steps == sorted([0, 1, 2, 3, 4] * 2)
    main(["score", "--model", "run", "--data", "rows.jsonl", "--output", "own.jsonl"])
    row = json.loads(Path("own.jsonl").read_text().splitlines()[0])
    assert row["chosen_reward"] == pytest.approx(0.5 * (row["chosen_logps"] - row["ref_chosen_logps"])) != 0
    assert "Sampled answers" in Path("own.html").read_text()
    Path("run/model.safetensors.bak").touch()
    kept = sorted(Path("run").iterdir())
    for mistake in ("--resume_from_checkpoint nosuch/checkpoint-2", "--model_name_or_path run/checkpoint-2"):
        with pytest.raises(SystemExit):
            main(f"{train} run --overwrite_output_dir {mistake}".split())
    assert sorted(Path("run").iterdir()) == kept
    main(f"{train} run --max_steps 1 --use_peft --overwrite_output_dir".split())
    assert Path("run/model.safetensors.bak").exists() and not Path("run/samples.jsonl").exists()
    main(f"{train} start --max_steps 1 --model_name_or_path run --overwrite_output_dir".split())
    assert Path("start/model.safetensors").exists()
    assert [path.name for path in Path("run").glob("checkpoint-*")] == ["checkpoint-1"]
    assert not Path("run/model.safetensors").exists()


@pytest.mark.parametrize("adapter", [[], ["--use_peft"]])
def test_the_whole_loop(adapter):
    main(["reward", *COMMON, "--output_dir", "judge", "--max_steps", "2", "--report_to", "none", *adapter])
    main(["score", "--model", "judge", "--data", "pairs.jsonl"])
    assert Path("scores.html").exists() and "chosen_logps" not in Dataset.from_parquet("scores.parquet").column_names
    main(["sample", *COMMON, "--judge", "judge", "--max_new_tokens", "4", "-n", "3", "--chat"])
    main(["score", "--model", "judge", "--data", "ranked.jsonl", "--output", "again.jsonl"])
    for row in Dataset.from_json("again.jsonl"):
        assert row["chosen_reward"] == pytest.approx(row["scores"][row["chosen_index"]], abs=1e-5)
    main(["train", "--model_name_or_path", "model", "--dataset_name", "ranked.jsonl", "--output_dir", "next"])
    assert json.loads(Path("next/trainer_state.json").read_text())["global_step"] == 3


def test_sample_takes_a_function_from_a_file(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("neighbour.py").write_text("def short(prompts, answers):\n    return [-len(answer) for answer in answers]\n")
    Path("judges.py").write_text("from neighbour import short\n")
    Path("broken.py").write_text("def short(")
    main(["sample", *COMMON, "--judge", "judges.py:short", "--max_new_tokens", "4"])
    row = json.loads(Path("ranked.jsonl").read_text(encoding="utf-8").split("\n")[0])
    assert row["scores"] == [-len(answer) for answer in row["completions"]]
    mistakes = {"judges.py:long": "has no function `long`", "broken.py:short": "SyntaxError", "judges:short": "FILE.py"}
    for judge, message in mistakes.items():
        with pytest.raises(SystemExit, match=message):
            main(["sample", *COMMON, "--judge", judge, "--output", "other.jsonl"])


def test_an_older_recipe_stops_once():
    old = {"torch_dtype": "bfloat16", "evaluation_strategy": "steps", "dataset_mixer": {"a": 1.0}, "warmup_ratio": 0.1}
    Path("old.yaml").write_text(json.dumps(old | {"load_best_model_at_end": True, "bta": 0.1}))
    with pytest.raises(SystemExit) as stop:
        main(["train", "--config", "old.yaml", *COMMON, "--max_prompt_length=5", "--nproc_per_node", "1"])
    listed = dict(line.strip().split(": ", 1) for line in str(stop.value).splitlines()[1:])
    assert set(listed) == {f"`{name}`" for name in (*old, "bta", "max_prompt_length")}
    assert "`dtype`" in listed["`torch_dtype`"] and "`beta`" in listed["`bta`"]


@pytest.mark.slow
def test_the_qlora_config_with_a_tiny_model():
    tiny.model("qwen3", hidden_size=64, intermediate_size=64, head_dim=16).save_pretrained("model")
    tiny.pairs(70).to_json("pairs.jsonl")
    main(["train", "--config", str(Path(__file__).parents[2] / "scripts/configs/qlora.yaml"), *COMMON])
    logs = json.loads(Path("outputs/qlora/trainer_state.json").read_text())["log_history"]
    assert json.loads(Path("outputs/qlora/dpo_run.json").read_text())["policy"]["quantization"]["load_in_4bit"]
    assert 0 < abs([log for log in logs if "eval_loss" in log][-1]["eval_rewards/margins"]) < 0.1


def test_a_model_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for step in (9, 10):
        Path(f"outputs/run/checkpoint-{step}").mkdir(parents=True)
    for folder, message in {"outputs/run": "Give outputs/run/checkpoint-10", "outputs/rnu": "rnu is no folder"}.items():
        with pytest.raises(SystemExit, match=message):
            main(["score", "--model", folder, "--data", "pairs.jsonl"])
