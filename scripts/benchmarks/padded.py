"""Times the models that cannot share a prefix, a hybrid and one that reads images, against TRL in fp32.

    python scripts/benchmarks/padded.py pairs.jsonl [more.jsonl ...]

Both have random weights and 8 layers of width 256. Their tokenizer is cut to 4,096 tokens, so that the head, which is
slow in TRL on a CPU, is as small a part as in a real model. Each row of the data gets one random image of 64 tokens.
TRL has its defaults, except that on a CPU it does not round widths up to 128, which would only slow it down.
"""

import argparse
import copy
import time
from typing import Any

import datasets
import numpy as np
import torch
import transformers
import trl
from PIL import Image

import trl_dpo_ext

TEXT = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_hidden_layers": 8}
# Prints the text parts of a message, and a mark for each image.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def hybrid(tokenizer: Any, rows: datasets.Dataset) -> tuple[Any, Any, datasets.Dataset]:
    layers = ["conv", "conv", "conv", "full_attention"] * 2
    config = transformers.Lfm2Config(vocab_size=len(tokenizer), num_key_value_heads=2, layer_types=layers, **TEXT)
    return transformers.Lfm2ForCausalLM(config), tokenizer, rows


def vision(tokenizer: Any, rows: datasets.Dataset) -> tuple[Any, Any, datasets.Dataset]:
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=128, patch_size=16, **TEXT | {"num_hidden_layers": 4}),
        text_config=transformers.LlamaConfig(vocab_size=len(tokenizer), **TEXT),
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 128}, crop_size={"height": 128, "width": 128})
    processor = transformers.LlavaProcessor(images, tokenizer, 16, "default", TEMPLATE, num_additional_image_tokens=1)
    pixels = np.random.default_rng(0).integers(255, size=(len(rows), 128, 128, 3), dtype=np.uint8)
    data = [row | {"images": [Image.fromarray(image)]} for row, image in zip(rows, pixels, strict=True)]
    return transformers.LlavaForConditionalGeneration(config), processor, datasets.Dataset.from_list(data)


def train(package: Any, model: Any, processor: Any, data: datasets.Dataset) -> tuple[float, int, float]:
    """Seconds, tokens through the policy, and the loss."""
    own = {"ref_store": "off"} if package is trl_dpo_ext else {}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": not torch.cuda.is_available()}
    own |= {"pad_to_multiple_of": None} if quiet["use_cpu"] else {}
    args = package.DPOConfig("outputs", bf16=False, num_train_epochs=1, max_length=None, **quiet, **own)
    policy, reference, seen, start = copy.deepcopy(model), copy.deepcopy(model), [], time.perf_counter()
    policy.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    loss = package.DPOTrainer(policy, reference, args, None, data, processing_class=processor).train().training_loss
    return time.perf_counter() - start, sum(seen), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+", help="files of chats")
    parser.add_argument("--pairs", type=int, default=16)
    options = parser.parse_args()
    lines = []
    for file in options.data:
        rows = trl_dpo_ext.load_preferences(file).select_columns(["prompt", "chosen", "rejected"])
        texts = (turn["content"] for row in rows for chat in row.values() for turn in chat)
        tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        tokenizer = tokenizer.train_new_from_iterator(texts, 4096, new_special_tokens=["<image>"])
        tokenizer.chat_template = TEMPLATE
        for build in (hybrid, vision):
            parts = build(tokenizer, rows.take(options.pairs))
            ours, stock = train(trl_dpo_ext, *parts), train(trl, *parts)
            lines.append(
                f"{file}, {build.__name__}: {stock[0]:.1f} s in TRL and {ours[0]:.1f} s here, "
                f"{stock[0] / ours[0]:.2f}x; {stock[1] / ours[1]:.2f}x fewer tokens; loss gap {ours[2] - stock[2]:.0e}"
            )
    print("\n".join(lines))


if __name__ == "__main__":
    main()
