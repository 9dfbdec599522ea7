"""Runs the benchmark on small random models of today's kinds, each against TRL's fastest settings.

    python scripts/benchmarks/families.py pairs.jsonl [more.jsonl ...]

All have 8 layers of width 512. Their tokenizer is cut to 4,096 tokens, so that the head, which is slow in TRL on a CPU,
is as small a part as in a real model. For LLaVA, each row gets a random image of 256 tokens.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import transformers
from benchmark import launch

from trl_dpo_ext import load_preferences

VOCABULARY = 4096
TEXT = {
    "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "num_attention_heads": 4, "head_dim": 128,
    "num_key_value_heads": 2, "vocab_size": VOCABULARY, "tie_word_embeddings": True,
}  # fmt: skip
TOWER = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6, "num_attention_heads": 4}
# Prints the text parts of a message, and a mark for each image.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def configs(image_token: int) -> dict[str, transformers.PreTrainedConfig]:
    gemma = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 64, "global_head_dim": 256}
    gemma |= {"layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * 2, "final_logit_softcapping": 30.0}
    tower = transformers.CLIPVisionConfig(image_size=224, patch_size=14, **TOWER)
    return {
        "llama": transformers.LlamaConfig(**TEXT),
        "qwen3.5": transformers.Qwen3_5TextConfig(linear_num_key_heads=2, linear_num_value_heads=4, **TEXT),
        "gemma4": transformers.Gemma4TextConfig(**TEXT, **gemma),
        "llava": transformers.LlavaConfig(
            vision_config=tower, text_config=transformers.LlamaConfig(**TEXT), image_token_id=image_token
        ),
    }


def write_models(folder: Path, files: list[str]) -> None:
    rows = (row for file in files for row in load_preferences(file).select_columns(["prompt", "chosen", "rejected"]))
    texts = (turn["content"] for row in rows for chat in row.values() for turn in chat)
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = tokenizer.train_new_from_iterator(texts, VOCABULARY, new_special_tokens=["<image>"])
    tokenizer.chat_template = TEMPLATE
    images = transformers.CLIPImageProcessorPil()
    processor = transformers.LlavaProcessor(images, tokenizer, 14, "default", TEMPLATE, num_additional_image_tokens=1)
    for name, config in configs(tokenizer.convert_tokens_to_ids("<image>")).items():
        config.save_pretrained(folder / name)
        (processor if name == "llava" else tokenizer).save_pretrained(folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+", help="JSON Lines files of chats")
    parser.add_argument("--models", nargs="+", choices=configs(0), default=list(configs(0)))
    parser.add_argument("--pairs", type=int, default=32)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_models(Path(folder), options.data)
        for name in options.models:
            ratios = []
            for file in options.data:
                arguments = [f"{folder}/{name}", file, "--from-config", "float32", "--pairs", str(options.pairs)]
                arguments += ["--images", "--max-length", "4096"] if name == "llava" else []
                with tempfile.TemporaryDirectory() as scratch:
                    stock, ours = (launch(arguments, file, row, scratch) for row in ("trl-fast", "ours"))
                stock_seconds, ours_seconds = (run["set_up"] + run["seconds"] for run in (stock, ours))
                ratios.append(stock_seconds / ours_seconds)
                gap = max(abs(a - b) for a, b in zip(stock["losses"], ours["losses"], strict=True))
                times = f"{stock_seconds:.1f} s in TRL, {ours_seconds:.1f} s here"
                print(f"{name}, {Path(file).name}: {times}, {ratios[-1]:.2f}x; loss gap {gap:.0e}", flush=True)
            print(f"{name}: geometric mean {statistics.geometric_mean(ratios):.2f}x", flush=True)


if __name__ == "__main__":
    main()
