"""Models and data for benchmarks that download nothing."""

import itertools
import json
from pathlib import Path

import numpy as np
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

# Hidden size, MLP size, layers, heads and vocabulary.
SHAPES = {
    "llama-120m": (512, 1536, 30, 8, 49_152),
    "llama-1b": (2048, 8192, 16, 32, 128_256),
    "llama-8b-lora": (4096, 14_336, 32, 32, 128_256),
    "tiny": (64, 128, 2, 2, 1024),
}
# Mean tokens of prompt and answer, as in the three data sets of docs/performance.md.
LENGTHS = {"dialogue": (153, 48), "long_answers": (177, 266), "long_prompts": (698, 87)}
WORDS = np.array(["<end>", *(f"w{i}" for i in range(999))])


def write_model(folder: Path, shape: str) -> LlamaConfig:
    """A config and a tokenizer, without weights."""
    hidden, inner, layers, heads, vocabulary = SHAPES[shape]
    config = LlamaConfig(
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 4, 1),
        vocab_size=vocabulary,
        tie_word_embeddings=hidden < 4096,
        max_position_embeddings=16_384,
    )
    config.save_pretrained(folder)
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS.tolist())}))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>").save_pretrained(folder)
    return config


def with_random_images(rows: Dataset) -> Dataset:
    from PIL import Image

    pixels = np.random.default_rng(0).integers(255, size=(len(rows), 224, 224, 3), dtype=np.uint8)
    return Dataset.from_list([row | {"images": [Image.fromarray(own)]} for row, own in zip(rows, pixels, strict=True)])


def as_pairs(ranked: Dataset) -> Dataset:
    """Every comparison within each ranked row, as a row of its own."""
    return Dataset.from_list(
        [
            {"prompt": row["prompt"], "chosen": row["completions"][chosen], "rejected": row["completions"][rejected]}
            for row in ranked
            for (chosen, high), (rejected, low) in itertools.product(enumerate(row["scores"]), repeat=2)
            if high > low
        ]
    )


def write_pairs(path: Path, count: int, prompt: int, answer: int, exact: bool = False) -> None:
    """Lengths have a long tail around the given means, unless they are to be `exact`."""
    rng = np.random.default_rng(0)

    def text(mean: int) -> str:
        return " " + " ".join(rng.choice(WORDS[1:], mean if exact else min(1 + int(rng.gamma(3, mean / 3)), 960)))

    rows = ({"prompt": text(prompt), "chosen": text(answer), "rejected": text(answer)} for _ in range(count))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
