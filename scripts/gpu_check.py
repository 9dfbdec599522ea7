"""Checks this package on one GPU, offline: bf16 parity, then the benchmark, then a profile.

Each part ends within 9 minutes. Each job writes its output to a file as it goes and adds a line to `summary.txt`, and a
job that fails does not stop the next. Models come from configs and data is synthetic, so nothing is downloaded.
Without a GPU, every part runs on tiny shapes over stand-ins for the GPU's kernels, and its times mean nothing.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from benchmarks.harness import ROOT
from benchmarks.synthetic import LENGTHS, write_model, write_pairs
from transformers import AutoModelForCausalLM

PART_SECONDS = 8.5 * 60
CUDA = torch.cuda.is_available()
EMULATE = [] if CUDA else ["--emulate"]
PAIRS = 256 if CUDA else 8
# A shape, and how it is trained. Without checkpointing, TRL cannot hold a whole step of the 8B shape in 80 GB.
SMALL = "llama-1b", ["--from-config", "float32"]
SMALL_IN_BF16 = "llama-1b", ["--from-config", "bfloat16"]
LARGE = "llama-8b-lora", ["--from-config", "bfloat16", "--lora", "--fast-batch-size", "2"]

Jobs = dict[str, list[Any]]


class Check:
    """Each part gives its jobs by name, the most valuable first."""

    def __init__(self, scratch: Path, results: Path) -> None:
        self.scratch, self.results = scratch, results

    def parity(self) -> Jobs:
        folder, data = self.scratch / "with-weights", self._data("dialogue")
        config = write_model(folder, "llama-120m" if CUDA else "tiny")
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        pytest = ["-m", "pytest", "-v", "--tb=short"]
        return {
            "kernels": [*pytest, "tests/engine/test_kernels.py", "tests/tree", "tests/engine/test_splitting.py"],
            "losses": ["scripts/benchmarks/precision.py", folder, data, data, "--steps", 16, *EMULATE],
            "evaluation": [*pytest, "tests/engine/test_wide.py"],
            "updates": [*pytest, "tests/trainers/test_updates.py", "tests/trainers/test_planner.py"],
            "fp32": [*pytest, "tests/models/test_families.py", "tests/data/test_images.py"],
            "kinds": [*pytest, "tests/models/test_table.py", "-k", "each_kind"],
        }

    def benchmark(self) -> Jobs:
        jobs = {f"1b-{data}": self._benchmark(SMALL, data, "--rows", "ours", "trl", "trl-fast") for data in LENGTHS}
        return jobs | {
            "1b-evaluation": self._benchmark(SMALL, "long_answers", "--task", "evaluate", "--rows", "ours", "trl"),
            "1b-bf16": self._benchmark(SMALL_IN_BF16, "long_answers", "--rows", "ours", "trl"),
        }

    def large(self) -> Jobs:
        rows = "--rows", "ours", "trl", "trl-fast"
        return {f"8b-{data}": self._benchmark(LARGE, data, *rows, pairs=max(PAIRS // 2, 8)) for data in LENGTHS}

    def fusion(self) -> Jobs:
        """Compiling is inside the clock, so these runs are longer. The row with Liger needs `liger-kernel`."""
        rows = "--rows", "ours", "ours-compiled", *(["trl-liger"] if CUDA else [])
        return {"1b": self._benchmark(SMALL, "long_answers", *rows, pairs=4 * PAIRS if CUDA else PAIRS)}

    def profile(self) -> Jobs:
        runs = {"1b": (SMALL, "train"), "8b": (LARGE, "train"), "evaluation": (SMALL, "evaluate")}
        return {
            name: self._benchmark(model, "long_answers", *flags, pairs=min(PAIRS, 24))
            for name, (model, task) in runs.items()
            for flags in [("--rows", "ours", "--task", task, "--profile", self.results / f"profile-{name}.txt")]
        }

    def _data(self, name: str) -> Path:
        write_pairs(self.scratch / f"{name}.jsonl", 4 * PAIRS, *LENGTHS[name])
        return self.scratch / f"{name}.jsonl"

    def _benchmark(self, model: tuple[str, list[str]], data: str, *flags: Any, pairs: int = PAIRS) -> list[Any]:
        shape, training = model
        write_model(self.scratch / shape, shape if CUDA else "tiny")
        inputs = self.scratch / shape, self._data(data)
        return [
            "scripts/benchmarks/benchmark.py",
            *inputs,
            "--pairs",
            pairs,
            "--repeats",
            1,
            *training,
            *flags,
            *EMULATE,
        ]


def run(arguments: list[Any], log: Path, seconds: float) -> str:
    """How the job ended."""
    if seconds <= 0:
        return "not run, for lack of time"
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    with log.open("w") as file:
        options: dict[str, Any] = {"cwd": ROOT, "env": environment, "stdout": file, "stderr": file}
        job = subprocess.Popen([sys.executable, *map(str, arguments)], start_new_session=True, **options)
        try:
            return "FAILED" if job.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "STOPPED, for lack of time"
        finally:
            if job.poll() is None:  # With its children, which would keep the card's memory.
                os.killpg(job.pid, signal.SIGKILL)


def main() -> None:
    parts = ["parity", "benchmark", "large", "fusion", "profile"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--results", type=Path, default=Path("outputs/gpu_check"), help="the folder for all output")
    options = parser.parse_args()
    results = options.results.resolve()
    results.mkdir(parents=True, exist_ok=True)

    def note(line: str) -> None:
        print(line, flush=True)
        with (results / "summary.txt").open("a") as summary:
            print(line, file=summary)

    note(f"{torch.cuda.get_device_name() if CUDA else 'No GPU: emulated on the CPU'}, torch {torch.__version__}")
    endings = []
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts:
            deadline = time.monotonic() + PART_SECONDS
            for name, arguments in getattr(Check(Path(scratch), results), part)().items():
                start, log = time.monotonic(), results / f"{part}-{name}.log"
                endings.append(run(arguments, log, deadline - start))
                note(f"{log.name:36}{time.monotonic() - start:5.0f} s  {endings[-1]}")
    sys.exit(set(endings) != {"passed"})


if __name__ == "__main__":
    main()
