"""Chooses the layout, the precision and the kernels for a model."""

from dataclasses import replace
from typing import Any

import torch

from ..compat.wrappers import language_model
from ..models import families
from ..notices import notify
from .kernels import settle
from .scorer import Scorer

HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def why_shape_matters(models: list[Any], max_length: int | None) -> str | None:
    """Why a sequence's score depends on the rest of its micro-batch, which must then stay as TRL builds it."""
    if any(families.rope_depends_on_batch(language_model(m).config.get_text_config(), max_length) for m in models):
        return "its rotary embedding changes with the longest sequence in a batch at this `max_length`"
    return None


def use_tree(models: list[Any], max_length: int | None, reason: str | None = None) -> bool:
    reasons = [reason, *map(families.why_no_tree, models), why_shape_matters(models, max_length)]
    if reason := next(filter(None, reasons), None):
        notify(f"using the padded layout, because {reason}.")
    return not reason


def build_scorer(
    models: list[Any], device: torch.device, tree: bool, pad_token_id: int, precision: str = "no", engine: bool = False
) -> Scorer:
    """`precision` is accelerate's mixed precision. Autocast applies it, unless an `engine` casts the weights."""
    asked, own = HALF_DTYPES.get(precision), [language_model(model).dtype for model in models]
    kernels = settle(device, asked or own[0], families.head_width(models[0]) if tree else None)
    scorer = Scorer(device, tree, pad_token_id, None if engine else asked, kernels=kernels)
    if device.type != "cpu" or kernels.bf16 or engine or precision == "fp16":
        return scorer
    half_weights = any(dtype.itemsize == 2 for dtype in own)
    if asked or half_weights:
        notify("this CPU has no bf16 instructions, so it computes in fp32: more precise, and many times faster.")
    return replace(scorer, autocast=None, wide=half_weights)
