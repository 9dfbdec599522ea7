"""Trains one model in fp32 and in each kind of bf16, and sets the losses and the held-out verdict side by side.

    python scripts/benchmarks/precision.py MODEL scripts/benchmarks/data/train.jsonl scripts/benchmarks/data/test.jsonl

Every setting is the default. It fails if a run's held-out margin is more than 10% from fp32's.
"""

import argparse
import contextlib
import sys
import tempfile
from unittest import mock

import numpy as np
import torch
from accelerate.state import AcceleratorState
from harness import emulate_gpu
from transformers import AutoModelForCausalLM

from trl_dpo_ext import DPOConfig, DPOTrainer, load_preferences

# The dtype of the weights, whether autocast is on, and whether there is room for master weights.
RUNS = {
    "fp32": (torch.float32, False, True),
    "fp32 weights, bf16 autocast": (torch.float32, True, True),
    "bf16 weights, masters": (torch.bfloat16, True, True),
    "bf16 weights, stochastic rounding": (torch.bfloat16, True, False),
}


def train(name: str, options: argparse.Namespace) -> tuple[np.ndarray, dict[str, float], bool]:
    """The loss of each step, the held-out metrics, and whether FlashAttention was in use."""
    dtype, bf16, roomy = RUNS[name]
    AcceleratorState._reset_state(reset_partial_state=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("trl_dpo_ext.trainers.updates.masters_fit", lambda _: roomy),
    ):
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "ref_store": "off"}
        args = DPOConfig(folder, bf16=bf16, max_steps=options.steps, logging_steps=1, **quiet)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        trainer = DPOTrainer(model, args=args, train_dataset=load_preferences(options.train))
        trainer.train()
        metrics = trainer.evaluate(load_preferences(options.held_out))
    losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    return np.array(losses), metrics, trainer._scorer.kernels.flash


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "train", "held_out"):
        parser.add_argument(name)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--emulate", action="store_true", help="run a GPU's code paths on the CPU")
    options = parser.parse_args()
    if options.emulate:
        emulate_gpu()
    columns = ("last loss", "loss gap", "margin", "accuracy", "flash")
    print(f"{'':36}" + "".join(f"{column:>10}" for column in columns))
    results = {}
    for name in RUNS:
        with contextlib.redirect_stdout(None):
            losses, metrics, flash = results[name] = train(name, options)
        gap = np.abs(losses - results["fp32"][0]).mean()
        cells = losses[-1], gap, metrics["eval_rewards/margins"], metrics["eval_bt/accuracy"]
        print(f"{name:36}" + "".join(f"{cell:10.4f}" for cell in cells) + f"{flash!s:>10}", flush=True)
    margins = np.array([metrics["eval_rewards/margins"] for _, metrics, _ in results.values()])
    sys.exit(None if np.allclose(margins, margins[0], rtol=0.1, atol=0) else "The margins are more than 10% apart.")


if __name__ == "__main__":
    main()
