"""Runs the parity tests and then the benchmark on one GPU. Models come from configs, so nothing is downloaded."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

ROOT = Path(__file__).parents[1]
# Hidden size, MLP size, layers, heads, vocabulary, and the benchmark's flags.
SHAPES = {
    "llama-1b": (2048, 8192, 16, 32, 128_256, ["--from-config", "float32"]),
    "llama-8b-lora": (4096, 14_336, 32, 32, 128_256, ["--from-config", "bfloat16", "--lora"]),
    "tiny": (64, 128, 2, 8, 1024, ["--from-config", "float32"]),
}
# Mean tokens of prompt and answer, as in the three data sets of docs/performance.md.
LENGTHS = {"dialogue": (153, 48), "long_answers": (177, 266), "long_prompts": (698, 87)}
WORDS = ["<end>", *(f"w{i}" for i in range(999))]


def write_model(folder: Path, shape: str) -> None:
    hidden, inner, layers, heads, vocabulary, _ = SHAPES[shape]
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    config = LlamaConfig(num_attention_heads=heads, num_key_value_heads=8, tie_word_embeddings=hidden < 4096, **sizes)
    config.save_pretrained(folder)
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>").save_pretrained(folder)


def write_pairs(path: Path, count: int, prompt: int, answer: int) -> None:
    rng = np.random.default_rng(0)

    def text(mean: int) -> str:
        return " " + " ".join(rng.choice(WORDS[1:], min(1 + int(rng.gamma(3, mean / 3)), 960)))

    rows = ({"prompt": text(prompt), "chosen": text(answer), "rejected": text(answer)} for _ in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=["llama-1b", "llama-8b-lora"])
    parser.add_argument("--data", nargs="*", choices=LENGTHS, default=list(LENGTHS))
    parser.add_argument("--pairs", type=int, default=256)
    parser.add_argument("--skip-tests", action="store_true")
    options = parser.parse_args()
    if not options.skip_tests:
        subprocess.run([sys.executable, "-m", "pytest", "tests/logprobs", "tests/test_losses.py"], cwd=ROOT, check=True)
    for shape in options.shapes:
        folder = Path("outputs/gpu_check", shape)
        write_model(folder, shape)
        for name in options.data:
            write_pairs(folder / "pairs.jsonl", options.pairs, *LENGTHS[name])
            print(f"\n{shape}, synthetic {name}", flush=True)
            flags = [*SHAPES[shape][-1], "--pairs", str(options.pairs), "--rows", "trl", "trl-fast", "ours"]
            benchmark = [sys.executable, ROOT / "scripts/benchmark.py", folder, folder / "pairs.jsonl"]
            subprocess.run([*benchmark, *flags], check=True)


if __name__ == "__main__":
    main()
