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
def layers_on_the_grid(model: torch.nn.Module, dtype: torch.dtype) -> list[Any]:
    """The trainable linear layers whose fp32 weights came from half precision. Any others round at random already."""

    def on_the_grid(weight: Any) -> bool:
        trained = weight.requires_grad and weight.dtype == torch.float32 and not weight.is_meta and bool(weight.any())
        return trained and any(torch.equal(weight, weight.to(half).float()) for half in {dtype, torch.bfloat16})

    return [
        layer for layer in model.modules() if type(layer) in (torch.nn.Linear, Conv1D) and on_the_grid(layer.weight)
    ]


def rounded_weights(layers: Sequence[Any], dtype: torch.dtype | None, dice: Dice) -> dict[Any, Tensor]:
    """Copies like autocast's, but rounded at random. A weight that has not moved keeps its value."""
    copies = {layer: torch.empty_like(layer.weight, dtype=dtype) for layer in layers}
    for layer, copy in copies.items():
        round_into(copy, layer.weight.detach(), dice)
    return copies


class _StandsFor(torch.autograd.Function):
    """Has the copy's values, and hands its gradient to the weight."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.float(), None


@contextmanager
def computing_with(copies: Mapping[Any, Tensor]) -> Iterator[None]:
    """For one forward and backward pass."""
    with ExitStack() as stack:
        for layer, copy in copies.items():
            stack.enter_context(attributes(layer, weight=_StandsFor.apply(layer.weight, copy)))
        yield
