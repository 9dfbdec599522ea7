"""Tiny models that read images, with their real processors, and pairs for them."""

import numpy as np
import tiny
import transformers
import twins
from datasets import Dataset
from PIL import Image

QWENS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
TYPES = [*QWENS, "gemma3", "llava"]
IMAGE = 3  # The tokenizer's "<image>".


class QwenProcessor(transformers.Qwen2VLProcessor):
    """Without the part for videos, which needs torchvision."""

    def __init__(self, image_processor=None, tokenizer=None, chat_template=None):
        self.image_token, self.image_token_id = "<image>", IMAGE
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def model_and_processor(name):
    if name == "llava":
        return tiny.vision_model()
    words = tiny.tokenizer()
    words.add_tokens(["<image>"], special_tokens=True)
    if name == "gemma3":
        words.add_tokens(["[", "]"], special_tokens=True)
        marks = {"image_token": "<image>", "boi_token": "[", "eoi_token": "]"}
        words = type(words)(
            tokenizer_object=words.backend_tokenizer, extra_special_tokens=marks, **words.special_tokens_map
        )
        # More tokens in an image than the window has.
        tower = {"vision_config": {"image_size": 12, "patch_size": 4}, "mm_tokens_per_image": 9}
        images = transformers.Gemma3ImageProcessorPil(size={"height": 12, "width": 12})
        return twins.twin(name, image_token_index=IMAGE, **tower), transformers.Gemma3Processor(images, words, None, 9)
    tower = {"patch_size": 2} | ({"deepstack_visual_indexes": [0]} if "qwen3_vl" in name else {})
    images = transformers.Qwen2VLImageProcessorPil(patch_size=2, size={"shortest_edge": 16, "longest_edge": 1024})
    return twins.twin(name, image_token_id=IMAGE, vision_config=tower), QwenProcessor(images, words)


def pairs(name, seed=0):
    """Three images, in six rows. Each row is a case that the tree has to tell from the first."""
    rng, mark = np.random.default_rng(seed), "[" if name == "gemma3" else "<image>"
    a, b, c = (Image.fromarray(rng.integers(255, size=(8, width, 3), dtype=np.uint8)) for width in (12, 12, 8))
    prompts = [
        (f"Look: {mark} What is it?", [a]),
        (f"Look: {mark} What is it?", [b]),  # The same tokens, and another image.
        (f"Look: {mark} Where is it?", [a]),  # The same image, and another question.
        (f"Here, after other words: {mark} Well?", [a]),  # The same image in another place.
        (f"Look: {mark} and {mark} Which?", [a, c]),
        ("Look: there is no image.", []),
    ]
    rows = zip(tiny.rows(len(prompts)), prompts, strict=True)
    return Dataset.from_list([row | {"prompt": prompt, "images": images} for row, (prompt, images) in rows])
