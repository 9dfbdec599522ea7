"""Rounding to half precision that loses nothing on average.

An update of 1e-6 is a hundredth of the gap between two bf16 values near 0.02, so rounding to the nearest undoes it.
Rounding up or down at random, each with its share of the distance, keeps it (Zamirai et al., arXiv 2010.06192).
"""

import torch
from torch import Tensor

HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}  # By the names that accelerate gives them.
# How many fp32 values lie between two neighbours of each dtype. Counting through the bits of fp32 visits them in order.
GAP = {torch.bfloat16: 1 << 16, torch.float16: 1 << 13}


class Dice:
    """Random numbers from a seed alone: ranks that hold the same weights round them alike, and so does a rerun."""

    def __init__(self, *seed: int) -> None:
        self._seed = hash(seed) % 2**63
        self._generators: dict[torch.device, torch.Generator] = {}

    def roll(self, like: Tensor, sides: int) -> Tensor:
        """An integer below `sides`, a power of two, for each element. Any two of them are independent."""
        if like.device not in self._generators:
            self._generators[like.device] = torch.Generator(like.device).manual_seed(self._seed)
        # One number for each row and each column, since drawing one for each weight would cost more than its update.
        rows, columns = (
            torch.randint(sides, shape, generator=self._generators[like.device], device=like.device, dtype=torch.int32)
            for shape in ((*like.shape[:-1], 1), like.shape[-1:])
        )
        return (rows ^ columns).view(like.shape)


def round_into(half: Tensor, exact: Tensor, dice: Dice) -> None:
    """Stochastic rounding of fp32 values."""
    gap = GAP[half.dtype]
    half.copy_(dice.roll(exact, gap).add_(exact.view(torch.int32)).bitwise_and_(-gap).view(torch.float32))


def dither(half: Tensor, dice: Dice) -> Tensor:
    """For each weight, a random fp32 offset that is too small to change how it rounds.

    A master weight that starts at its half-precision value must move half a gap before the model sees anything. From a
    random place in the gap, any move shows with its share of the chance, so the model follows its masters on average.
    """
    gap = GAP[half.dtype]
    steps = dice.roll(half, gap).clamp_(min=1).sub_(gap // 2)
    moved = steps.add_(half.float().view(torch.int32)).view(torch.float32)
    return moved.sub_(half).masked_fill_(half == 0, 0)
