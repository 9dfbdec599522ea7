"""Lets a forward pass under autocast see small updates to fp32 weights.

Most checkpoints are stored in bf16. Loaded in fp32, each weight then sits exactly on a bf16 value, and autocast rounds
it back there until it has moved half a gap: for hundreds of steps the loss would be that of the untrained model.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.pytorch_utils import Conv1D

from ..compat.patch import attributes
from ..parallel.shards import local_part, reshard
from .rounding import Dice, round_into

WRAPPER = "_checkpoint_wrapped_module."  # What FSDP's activation checkpointing adds to a name.


@torch.no_grad()
def _on_the_grid(weight: Any, dtype: torch.dtype) -> bool:
    """Whether a trainable weight is finer than `dtype`, but came from half precision.

    In any other, some values lie close to the next one, so rounding to the nearest shows a move on average.
    """
    if not weight.requires_grad or weight.dtype in (dtype, torch.bfloat16) or weight.is_meta:
        return False
    rows = weight[:: max(len(weight) // 16, 1)].float()
    return bool(rows.any()) and any(torch.equal(rows, rows.to(half).float()) for half in {dtype, torch.bfloat16})


def layers_on_the_grid(model: torch.nn.Module, dtype: torch.dtype) -> list[str]:
    linear = {name: layer for name, layer in model.named_modules() if type(layer) in (torch.nn.Linear, Conv1D)}
    return [name for name, layer in linear.items() if _on_the_grid(layer.weight, dtype)]


def shards_on_the_grid(model: torch.nn.Module, dtype: torch.dtype) -> set[str]:
    """Before FSDP shards the model. It then makes half-precision weights fp32, so those count too."""
    weights = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad and weight.ndim)
    return {name for name, weight in weights if weight.dtype == dtype or _on_the_grid(weight, dtype)}


@contextmanager
def rounded_shards(model: torch.nn.Module, names: Set[str], dtype: torch.dtype | None, seed: int) -> Iterator[None]:
    """FSDP rounds its fp32 shards to the nearest as it gathers them. For a while, they are rounded at random first."""
    if not names:
        yield
        return
    reshard(model)
    named = model.named_parameters()
    shards = [
        local_part(w).detach() for name, w in named if name.replace(WRAPPER, "") in names and isinstance(w, DTensor)
    ]
    exact, dice = [shard.clone() for shard in shards], Dice(seed)
    try:
        for shard in shards:
            half = torch.empty_like(shard, dtype=dtype)
            round_into(half, shard.float(), dice)
            shard.copy_(half)
        yield
    finally:
        for shard, values in zip(shards, exact, strict=True):
            shard.copy_(values)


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
