"""Runs the parity tests and then the benchmark on one GPU. Models come from configs, so nothing is downloaded."""

import argparse
import subprocess
import sys
from pathlib import Path

from synthetic import LENGTHS, SHAPES, write_model, write_pairs

ROOT = Path(__file__).parents[1]
TESTS = ["tests/tree", "tests/engine", "tests/models", "tests/test_losses.py", "tests/data/test_images.py"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=["llama-1b", "llama-8b-lora"])
    parser.add_argument("--data", nargs="*", choices=LENGTHS, default=list(LENGTHS))
    parser.add_argument("--pairs", type=int, default=256)
    parser.add_argument("--skip-tests", action="store_true")
    options = parser.parse_args()
    if not options.skip_tests:
        subprocess.run([sys.executable, "-m", "pytest", *TESTS], cwd=ROOT, check=True)
    codes = []
    for shape in options.shapes:
        folder = Path("outputs/gpu_check", shape)
        write_model(folder, shape)
        files = [folder / f"{name}.jsonl" for name in options.data]
        for file in files:
            write_pairs(file, options.pairs, *LENGTHS[file.stem])
        # Without checkpointing, TRL cannot hold a whole step of the 8B shape in 80 GB.
        weights = ["bfloat16", "--lora", "--fast-batch-size", "2"] if shape == "llama-8b-lora" else ["float32"]
        flags = ["--from-config", *weights, "--pairs", str(options.pairs), "--rows", "trl", "trl-fast", "ours"]
        print(f"\n{shape}, on synthetic data", flush=True)
        codes.append(subprocess.call([sys.executable, ROOT / "scripts/benchmark.py", folder, *files, *flags]))
    sys.exit(any(codes))


if __name__ == "__main__":
    main()
