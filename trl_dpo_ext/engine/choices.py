"""Chooses the layout, the precision and the kernels for a policy and its reference."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn import Module

from ..compat.attention import attention_of
from ..compat.wrappers import language_model
from ..models import families
from ..models.rewards import is_reward_model
from ..notices import notify
from ..tree.mixers import make_tree_aware
from .head import LanguageHead, RewardHead
from .kernels import settle
from .precision import Precision
from .rounding import HALF_DTYPES
from .scorer import Scorer


def why_shape_matters(models: Sequence[Module], max_length: int | None) -> str | None:
    """Why a sequence's score depends on the rest of its micro-batch, which must then stay as TRL builds it."""
    return next(filter(None, (families.why_batch_matters(families.text_config(m), max_length) for m in models)), None)


def use_tree(models: Sequence[Module], max_length: int | None, reason: str | None = None) -> bool:
    """`reason` is the caller's own cause for padding, if it has one."""
    reasons = [reason, *map(families.why_no_tree, models), why_shape_matters(models, max_length)]
    if reason := next(filter(None, reasons), None):
        notify(f"using the padded layout, because {reason}.")
    return not reason


def build_scorer(
    models: Sequence[Module],
    device: torch.device,
    tree: bool,
    pad_token_id: int,
    ld_alpha: float | None,
    mixed_precision: str = "no",
    engine_casts: bool = False,
) -> Scorer:
    """`mixed_precision` is accelerate's. Autocast applies it, unless DeepSpeed's engine casts the weights."""
    asked, own = HALF_DTYPES.get(mixed_precision), [language_model(model).dtype for model in models]
    hybrids = [model for model in models if tree and families.family_of(model).mixers]
    mixers = tuple(dict.fromkeys(each for model in hybrids for each in make_tree_aware(families.decoder(model))))
    attention = attention_of(families.text_config(models[0])) or ""
    width, chosen_flash = families.head_width(models[0]) if tree else None, attention if "flash" in attention else None
    kernels = settle(device, asked or own[0], width, mixers, chosen_flash)
    precision = Precision(device, None if engine_casts else asked, False, kernels.split_products, kernels.onednn)
    if device.type == "cpu" and not (kernels.bf16 or engine_casts or mixed_precision == "fp16"):
        half_weights = any(dtype.itemsize == 2 for dtype in own)
        if asked or half_weights:
            notify("this CPU has no bf16 instructions, so it computes in fp32: more precise, and many times faster.")
        precision = replace(precision, autocast=None, wide=half_weights)
    triton_on = device.type if kernels.triton_head else None
    head = RewardHead() if is_reward_model(models[0]) else LanguageHead(ld_alpha, triton_on)
    return Scorer(precision, tree, pad_token_id, head, kernels.tree)
