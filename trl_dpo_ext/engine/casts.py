"""Lets a forward pass under autocast see small updates to fp32 weights.

Most checkpoints are stored in bf16. Loaded in fp32, each weight then sits exactly on a bf16 value, and autocast rounds
it back there until it has moved half a gap: for hundreds of steps the loss would be that of the untrained model.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from ..compat.patch import attributes
from .rounding import Dice, round_into


@torch.no_grad()
def layers_on_the_grid(model: torch.nn.Module, dtype: torch.dtype) -> list[str]:
    """The trainable linear layers whose weights are finer than `dtype`, but came from half precision.

    In any others, some weights lie close to the next value, so autocast's own rounding shows a move on average.
    """

    def on_the_grid(weight: Any) -> bool:
        if not weight.requires_grad or weight.dtype in (dtype, torch.bfloat16) or weight.is_meta:
            return False
        rows = weight[:: max(len(weight) // 16, 1)].float()
        return bool(rows.any()) and any(torch.equal(rows, rows.to(half).float()) for half in {dtype, torch.bfloat16})

    linear = {name: layer for name, layer in model.named_modules() if type(layer) in (torch.nn.Linear, Conv1D)}
    return [name for name, layer in linear.items() if on_the_grid(layer.weight)]


def rounded_weights(model: Any, names: Sequence[str], dtype: torch.dtype | None, seed: int) -> dict[Any, Tensor]:
    """Copies like autocast's, but rounded at random. A weight that has not moved keeps its value.

    The dice are the same in every step, so that the rounded model changes only as far as the weights do.
    """
    dice, copies = Dice(seed), {}
    for layer in map(model.get_submodule, names):
        if dtype is not None and layer.weight.dtype not in (dtype, torch.bfloat16):
            copies[layer] = torch.empty_like(layer.weight, dtype=dtype)
            round_into(copies[layer], layer.weight.detach().float(), dice)
    return copies


class _StandsFor(torch.autograd.Function):
    """Has the copy's values, and hands its gradient to the weight."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None  # Autograd casts it to the weight's dtype.


@contextmanager
def computing_with(copies: Mapping[Any, Tensor]) -> Iterator[None]:
    """For one forward and backward pass."""
    with ExitStack() as stack:
        for layer, copy in copies.items():
            stack.enter_context(attributes(layer, weight=_StandsFor.apply(layer.weight, copy)))
        yield
