"""Draws answers from a model's own distribution."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from transformers import GenerationConfig, GenerationMixin

from ..compat.ops import through_onednn
from ..compat.patch import attributes, evaluating
from ..compat.wrappers import language_model
from ..data.tokenize import encode, tokenizer_of
from ..data.turns import DataError, Preference
from ..engine.kernels import settle
from ..parallel.shards import is_partitioned
from ..types import Model, Processor


class Answer(NamedTuple):
    tokens: list[int]  # With the end token, if there is one.
    text: str
    ended: bool


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Leaves the random state of the caller, such as a training run, as it was."""
    with torch.random.fork_rng(devices=[] if device.type == "cpu" else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield


@dataclass
class Sampler:
    """No top-k, top-p or penalty applies, whatever the model's own settings for generation are."""

    model: Model
    processor: Processor
    max_new_tokens: int
    temperature: float = 1.0

    def tokens_of(self, prompt: Preference, row: int) -> np.ndarray:
        options = {"tools": prompt.tools or None, **prompt.template_options}
        if isinstance(prompt.prompt, list) and not (self.processor.chat_template or options.get("chat_template")):
            raise DataError(f"Row {row}: it is a chat, and the tokenizer has no chat template. Give plain text.")
        (tokens,) = encode(self.processor, [prompt.prompt], as_prompt=True, **options)
        if not (prompt.prompt and len(tokens)):
            raise DataError(f"Row {row}: the prompt is empty. Fill it in or remove the row.")
        return tokens

    def answers(self, prompts: Sequence[Preference], tokens: Sequence[np.ndarray]) -> list[Answer]:
        """One to each prompt, in one batch. Under ZeRO-3, all ranks must call this together."""
        own_ends = np.ravel(self.model.generation_config.eos_token_id).tolist()
        ends = [t for t in dict.fromkeys([tokenizer_of(self.processor).eos_token_id, *own_ends]) if t is not None]
        answers = []
        for prompt, before, line in zip(prompts, tokens, self._generate(tokens, ends), strict=True):
            end = next((place for place, token in enumerate(line) if token in ends), None)
            text = self._text(line[:end], before.tolist() if isinstance(prompt.prompt, str) else [])
            answers.append(Answer(line if end is None else line[: end + 1], text, end is not None))
        return answers

    def _text(self, answer: list[int], continued: list[int]) -> str:
        """Decoded alone, the continuation of a plain text may lose the space that it begins with."""
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        before, whole = tokenizer_of(self.processor).batch_decode([continued, continued + answer], **options)
        return whole[len(before) :]

    def _generate(self, prompts: Sequence[np.ndarray], ends: list[int]) -> list[list[int]]:
        model, width = self.model, max(map(len, prompts))
        padding = tokenizer_of(self.processor).pad_token_id or 0
        ids = torch.tensor([[padding] * (width - len(p)) + p.tolist() for p in prompts], device=model.device)
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=model.device)
        config = GenerationConfig(
            do_sample=True,
            top_k=0,
            temperature=self.temperature,
            max_new_tokens=self.max_new_tokens,
            pad_token_id=padding,
            eos_token_id=ends or None,
        )
        sharded = any(map(is_partitioned, model.parameters())) and torch.distributed.get_world_size() > 1
        onednn = model.device.type == "cpu" and settle(model.device, model.dtype, None).onednn
        products = through_onednn() if onednn else nullcontext()
        # The model's own config would fill the gaps in one that is passed.
        with attributes(language_model(model), generation_config=config), evaluating(model), products:
            output = cast(GenerationMixin, model).generate(
                input_ids=ids, attention_mask=mask, use_cache=True, synced_gpus=sharded or None
            )
        return output[:, width:].tolist()
