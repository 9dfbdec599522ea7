"""Token scores summed into one result for each pair."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..tree.tensors import on_device
from ..types import Pack
from .logits import TokenScores


@dataclass
class PairLogps:
    """A model's verdict on some pairs. Every tensor has one entry for each pair.

    Attributes:
        chosen_logps, rejected_logps: Summed log-probabilities of the answers, after `ld_alpha`. From a reward model,
            their rewards.
        chosen_lengths, rejected_lengths: Their numbers of scored tokens.
        details: What some losses and the metrics need besides; see `sum_pairs`. Empty for the reference.
    """

    chosen_logps: Tensor
    rejected_logps: Tensor
    chosen_lengths: Tensor
    rejected_lengths: Tensor
    details: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def combine(cls, parts: Sequence[Self], function: Callable[[list[Tensor]], Tensor]) -> Self:
        """Apply `function` to each tensor across `parts`, those that a subclass adds included."""

        def across(values: list[Any]) -> Any:
            if isinstance(values[0], dict):
                return {key: across([value[key] for value in values]) for key in values[0]}
            return function(values) if isinstance(values[0], Tensor) else values[0]

        return replace(parts[0], **{f.name: across([getattr(p, f.name) for p in parts]) for f in fields(parts[0])})

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return self.combine([self], lambda tensors: function(tensors[0]))


def row_shares(pack: Pack) -> list[float]:
    """Each pair's share of its row, so that a row's loss is the mean over its pairs."""
    return [0.0 if group.filler else 1 / len(group.pairs) for group in pack.groups for _ in group.pairs]


def pair_indices(pack: Pack) -> np.ndarray:
    """Shape (pairs, 2): the chosen and the rejected sequence, counted through the pack group by group."""
    firsts = np.cumsum([0, *(len(group.sequences) for group in pack.groups)])
    return np.concatenate([np.array(g.pairs) + first for g, first in zip(pack.groups, firsts, strict=False)])


def sum_pairs(pack: Pack, scores: TokenScores, slots: np.ndarray, ld_alpha: float | None) -> PairLogps:
    """`slots` has a line for each sequence of the pack, group by group."""
    device, pairs = scores.logps.device, pair_indices(pack)
    chosen, rejected = on_device(pairs.T.copy(), device)
    index = on_device(slots, device)
    scored = index >= 0
    lengths = scored.sum(1)
    tokens = TokenScores(*(torch.where(scored, values[index], 0) for values in scores))
    sums = TokenScores(*(values.sum(1) for values in tokens))

    def logps(side: Tensor) -> Tensor:
        if ld_alpha is None:
            return sums.logps[side]
        # LD-DPO (arXiv 2409.06411): tokens past the shorter answer's length count for less.
        shorter = torch.minimum(lengths[chosen], lengths[rejected])[:, None]
        verbose = torch.arange(index.size(1), device=device) >= shorter
        return (tokens.logps[side] * torch.where(verbose, ld_alpha, 1.0)).sum(1)

    # WPO (arXiv 2406.11827), equation 2.
    weights = torch.exp((sums.logps.detach() - sums.log_sum_sq) / lengths.clamp(min=1))
    mean_length = pack.mean_chosen_length or np.mean([group.mean_chosen_length for group in pack.groups])
    details = {
        "row_share": on_device(row_shares(pack), device),
        "new_winner": on_device(np.diff(pairs[:, 0], prepend=-1) != 0, device),
        "chosen_nll": -sums.logps[chosen],
        "mean_chosen_length": torch.full((len(pairs),), max(float(mean_length), 1e-9), device=device),
        "wpo_weight": weights[chosen] * weights[rejected],
        "entropy": sums.entropy[chosen] + sums.entropy[rejected],
        "chosen_logits": sums.mean_logits[chosen],
        "rejected_logits": sums.mean_logits[rejected],
        "chosen_correct": sums.is_top1[chosen],
    }
    return PairLogps(logps(chosen), logps(rejected), lengths[chosen], lengths[rejected], details)
