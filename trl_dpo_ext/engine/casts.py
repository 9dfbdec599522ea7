"""Lets a forward pass under autocast see small updates to fp32 weights.

Most checkpoints are stored in bf16. Loaded in fp32, each weight then sits exactly on a bf16 value, and autocast rounds
it back there until it has moved half a gap: for hundreds of steps the loss would be that of the untrained model.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Module
from transformers.pytorch_utils import Conv1D

from ..compat.patch import attributes
from ..compat.wrappers import CHECKPOINT_WRAPPER
from ..parallel.ranks import Ranks
from ..parallel.shards import local_part, reshard
from .rounding import Dice, round_into


@torch.no_grad()
def _on_the_grid(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether a trainable weight is finer than `dtype`, but came from half precision.

    In weights that were trained in fp32, some values lie close to the next one, so autocast shows a move on average.
    """
    if not weight.requires_grad or weight.dtype in (dtype, torch.bfloat16) or weight.is_meta:
        return False
    rows = weight[:: max(len(weight) // 16, 1)].float()
    return bool(rows.any()) and any(torch.equal(rows, rows.to(half).float()) for half in {dtype, torch.bfloat16})


@dataclass(frozen=True)
class RandomCasts:
    """Which weights a pass gets rounded at random. A weight that has not moved keeps its value.

    The dice are the same in every step, so that the rounded model changes only as far as the weights do.
    """

    dtype: torch.dtype = torch.bfloat16
    seed: int = 0
    layers: Sequence[str] = ()  # Under autocast.
    shards: Set[str] = frozenset()  # Under FSDP, which casts its shards itself as it gathers them.

    @classmethod
    def of_layers(cls, model: Module, dtype: torch.dtype | None, seed: int) -> "RandomCasts":
        if dtype is None:
            return cls()
        linear = {name: layer for name, layer in model.named_modules() if type(layer) in (torch.nn.Linear, Conv1D)}
        return cls(dtype, seed, [name for name, each in linear.items() if _on_the_grid(_weight(each), dtype)])

    @classmethod
    def of_shards(cls, model: Module, dtype: torch.dtype | None, seed: int, ranks: Ranks) -> "RandomCasts":
        """Before FSDP shards the model. It then makes half-precision weights fp32, so those count too."""
        if dtype is None:
            return cls()
        weights = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad and weight.ndim)
        names = {name for name, weight in weights if weight.dtype == dtype or _on_the_grid(weight, dtype)}
        return cls(dtype, seed, shards=set().union(*ranks.gather(names)))  # Only the first rank may have real weights.

    def copies(self, model: Module) -> dict[Module, Tensor]:
        """Like autocast's, for `computing_with`."""
        dice, layers = Dice(self.seed), map(model.get_submodule, self.layers)
        finer = (layer for layer in layers if _weight(layer).dtype not in (self.dtype, torch.bfloat16))
        return {layer: self._rounded(_weight(layer).detach(), dice) for layer in finer}

    @contextmanager
    def on_shards(self, model: Module) -> Iterator[None]:
        """For a while, the shards themselves are rounded."""
        if not self.shards:
            yield
            return
        reshard(model)
        named = ((name.replace(CHECKPOINT_WRAPPER, ""), weight) for name, weight in model.named_parameters())
        shards = [local_part(w).detach() for name, w in named if name in self.shards and isinstance(w, DTensor)]
        exact, dice = [shard.clone() for shard in shards], Dice(self.seed)
        try:
            for shard in shards:
                shard.copy_(self._rounded(shard, dice))
            yield
        finally:
            for shard, values in zip(shards, exact, strict=True):
                shard.copy_(values)

    def _rounded(self, weight: Tensor, dice: Dice) -> Tensor:
        half = torch.empty_like(weight, dtype=self.dtype)
        round_into(half, weight.float(), dice)
        return half


def _weight(layer: Module) -> Tensor:
    return cast(Tensor, layer.weight)


class _StandsFor(torch.autograd.Function):
    """Has the copy's values, and hands its gradient to the weight."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None  # Autograd casts it to the weight's dtype.


@contextmanager
def computing_with(copies: Mapping[Module, Tensor]) -> Iterator[None]:
    """For one forward and backward pass."""
    with ExitStack() as stack:
        for layer, copy in copies.items():
            stack.enter_context(attributes(layer, weight=_StandsFor.apply(layer.weight, copy)))
        yield
