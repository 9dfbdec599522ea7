"""Times every interface against its counterpart in TRL, each as a whole process, with Python's start and imports.

The model is tiny and the data synthetic, so that everything but arithmetic shows, as it would on a fast GPU.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
from benchmark import launch
from harness import process_seconds
from synthetic import LENGTHS, write_model, write_pairs
from transformers import AutoModelForCausalLM

# Pairs, tokens of prompt and answer, and `max_length`.
CASES = {
    "few": (8, LENGTHS["dialogue"], 1024),
    "many": (2000, LENGTHS["dialogue"], 1024),
    "long": (8, (8000, 100), 8192),
}


def command_seconds(program: str, *arguments: object) -> float:
    """From cold caches."""
    with tempfile.TemporaryDirectory() as home:
        command = [Path(sys.executable).with_name(program), *arguments]
        return process_seconds(command, cwd=home, env=os.environ | {"HF_HOME": home})


def show(name: str, trl: float, ours: float) -> None:
    print(f"{name:32}{trl:10.1f}{ours:10.1f}{trl / ours:9.2f}x", flush=True)


def run_case(name: str, model: Path, data: Path) -> None:
    pairs, lengths, max_length = CASES[name]
    file = data / "train.jsonl"
    write_pairs(file, pairs, *lengths, exact=name == "long")

    def seconds(row: str, task: str) -> float:
        arguments = [model, file, "--task", task, "--pairs", pairs, "--max-length", max_length]
        with tempfile.TemporaryDirectory() as scratch:
            return launch(list(map(str, arguments)), str(file), row, scratch)["whole"]

    cuda = torch.cuda.is_available()
    trl = {task: seconds("trl" if cuda else "trl-fp32", task) for task in ("prepare", "train", "evaluate")}
    for task in ("prepare", "train", "evaluate", "score"):
        show(f"{name}: {task}", trl.get(task, trl["evaluate"]), seconds("ours", task))
    common = ["--model_name_or_path", model, "--dataset_name", data, "--max_length", max_length]
    training = [*common, "--output_dir", "out", "--num_train_epochs", 1, "--bf16", cuda, "--use_cpu", not cuda]
    commands = {
        "check": (trl["prepare"], common),
        "train": (command_seconds("trl", "dpo", *training), training),
        "score": (trl["evaluate"], [*common, "--ref_model", model]),
    }
    for command, (counterpart, arguments) in commands.items():
        show(f"{name}: trl-dpo-ext {command}", counterpart, command_seconds("trl-dpo-ext", command, *arguments))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        AutoModelForCausalLM.from_config(write_model(model, "tiny")).save_pretrained(model)
        print(f"{'seconds':32}{'TRL':>10}{'here':>10}")
        show("--help", command_seconds("trl", "--help"), command_seconds("trl-dpo-ext", "--help"))
        for name in options.cases:
            run_case(name, model, Path(folder, name))


if __name__ == "__main__":
    main()
