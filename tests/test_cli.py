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
        (["train", *COMMON, "--rpo_alpha", "1"], "older TRL"),
        (["train", *COMMON, "--eval_strategy", "epoch"], "no held-out split"),
        (["train", "--config"], "needs the path"),
        (["train", "--dataset_name", "pairs.jsonl"], "--model_name_or_path"),
    ],
)
def test_a_mistake_gives_one_line(arguments, message):
    with pytest.raises(SystemExit, match=message) as stop:
        main(arguments)
    assert stop.value.code.startswith("trl-dpo-ext: error:") and "\n" not in stop.value.code
