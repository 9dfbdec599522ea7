"""Spreads groups over the ranks, and cuts each rank's share into packs."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..types import Group, distinct_tokens, shared_length

# A pack may end only where the prefix that the next one has to repeat is at most this share of its tokens.
MAX_REPEATED = 0.04
# What a pass costs before its first token, as a share of the pack size at which the device is busy.
PASS_COST = 0.1
# Around this length, attention costs as much as the rest of a layer in models of a few billion parameters.
ATTENTION_PARITY = 32_768


@dataclass(frozen=True)
class Budget:
    """Pack sizes, in tokens."""

    target: int  # Larger packs are no faster.
    limit: int  # Larger packs may not fit. One group can exceed this, and then recomputes more layers.
    capacities: tuple[int, ...] = ()  # What fits when no layer is recomputed, one layer, and so on up to all but one.
    tree: bool = True
    most: int = 32_768  # What fits with every layer recomputed. A larger group runs in parts.
    shares: bool = True  # False if the tree holds every sequence whole.
    per_sequence: int = 0  # The tokens that scans run twice, or pad.
    multiple: int = 1  # Of a padded pack's width.
    sharded: bool = False  # Then each call of a module is a call among all ranks.
    key_cost: float = 0.0  # What each key adds to a token's memory, as a share, if attention keeps its scores.

    def recomputed(self, tokens: int) -> int:
        """The fewest layers that a pack of this size has to recompute."""
        return next((count for count, fits in enumerate(self.capacities) if tokens <= fits), len(self.capacities))

    def at_length(self, longest: int) -> "Budget":
        growth = 1 + self.key_cost * longest
        capacities = tuple(int(fits / growth) for fits in self.capacities)
        return replace(self, capacities=capacities, most=int(self.most / growth))._at_most(int(self.limit / growth))

    def capped(self, tokens: int | None) -> "Budget":
        return self if tokens is None else replace(self._at_most(tokens), most=min(self.most, tokens))

    def _at_most(self, tokens: int) -> "Budget":
        return replace(self, target=min(self.target, tokens), limit=min(self.limit, tokens))


def cost(groups: Sequence[Group]) -> float:
    """The time that they take as one tree, in tokens."""
    tokens = groups[0].distinct if len(groups) == 1 else distinct_tokens([s for g in groups for s in g.sequences])
    return tokens * (1 + max(group.longest for group in groups) / ATTENTION_PARITY)


def size(groups: Sequence[Group], budget: Budget) -> int:
    """The memory that a pack takes, in tokens."""
    sequences = [tokens for group in groups for tokens in group.contents]
    if not budget.tree:
        return rectangle(groups)
    nodes = distinct_tokens(sequences) if budget.shares else sum(map(len, sequences))
    return nodes + _gathered(groups) + budget.per_sequence * len(sequences)


def rectangle(groups: Sequence[Group]) -> int:
    """The tokens of a padded batch."""
    return sum(len(group.sequences) for group in groups) * max(group.longest for group in groups)


def _gathered(groups: Sequence[Group]) -> int:
    """Each answer holds a copy of its prompt's keys and values, a small part of a token's activations."""
    return sum(len(tokens) for group in groups for tokens in group.sequences) // 10


def _kin(groups: Sequence[Group], most: float) -> list[list[Group]]:
    """Groups with one prompt, which cost less on one rank, in sets that cost at most so much."""
    by_prompt: dict[int, list[list[Group]]] = {}
    for group in groups:
        sets = by_prompt.setdefault(group.prompt_id or id(group), [[]])
        if sets[-1] and cost([*sets[-1], group]) > most:
            sets.append([])
        sets[-1].append(group)
    return [each for sets in by_prompt.values() for each in sets]


def _dealt(sets: Sequence[list[Group]], ranks: int) -> list[list[Group]]:
    """Costliest first, each to the rank with the least work so far."""
    shares: list[list[Group]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for groups in sorted(sets, key=cost, reverse=True):
        load, rank = loads[0]
        shares[rank] += groups
        heapq.heapreplace(loads, (load + cost(groups), rank))
    return shares


def spread(groups: Sequence[Group], ranks: int) -> list[list[Group]]:
    """Row by row, or prompt by prompt if that leaves the busiest rank less to do."""
    by_row = _dealt([[group] for group in groups], ranks)
    if ranks == 1 or len({group.prompt_id for group in groups}) == len(groups):
        return by_row
    by_prompt = _dealt(_kin(groups, cost(groups) / ranks), ranks)
    return min(by_row, by_prompt, key=lambda shares: max(cost(share) for share in shares if share))


def cut_trees(groups: Sequence[Group], budget: Budget) -> list[list[Group]]:
    """Sorted by their tokens, groups with a common opening are neighbours, and stay together."""
    packs: list[list[Group]] = []
    tokens = 0
    for group in sorted(groups, key=lambda group: group.contents[0].tobytes()):
        alone = size([group], budget)
        shared = shared_length(packs[-1][-1].contents[0], group.contents[0]) if packs and budget.shares else 0
        grown = tokens + alone - shared
        if not packs or grown > budget.limit or (grown > budget.target and shared <= MAX_REPEATED * tokens):
            packs.append([])
            grown = alone
        packs[-1].append(group)
        tokens = grown
    return packs


def cut_rectangles(groups: Sequence[Group], budget: Budget) -> list[list[Group]]:
    """Sorted by length, and cut wherever the padding saved outweighs the cost of one more pass."""
    ordered = sorted(groups, key=lambda group: group.longest)
    lines = np.cumsum([0, *(len(group.sequences) for group in ordered)])
    least, starts = np.zeros(len(lines)), [0]  # For each first so many groups: their cost, and their last pack's start.
    for end, widest in enumerate(ordered, 1):
        tokens = (lines[end] - lines[:end]) * widest.longest
        costs = least[:end] + tokens + PASS_COST * budget.target
        costs[:-1][tokens[:-1] > budget.limit] = np.inf
        least[end] = costs.min()
        starts.append(int(costs.argmin()))
    packs, end = [], len(ordered)
    while end:
        packs.append(ordered[starts[end] : end])
        end = starts[end]
    return packs


def _split_up_to(packs: list[list[Group]], count: int) -> list[list[Group]]:
    """Ranks must make the same number of passes, and smaller packs are better than idle ones."""
    packs = sorted(packs, key=lambda pack: sum(cost([group]) for group in pack), reverse=True)
    divisible = next((pack for pack in packs if len(pack) > 1), None)
    if len(packs) >= count or divisible is None:
        return packs
    packs.remove(divisible)
    middle = len(divisible) // 2
    return _split_up_to([*packs, divisible[:middle], divisible[middle:]], count)


def regroup(shares: Sequence[Sequence[Group]], budget: Budget) -> list[list[list[Group]]]:
    """For each rank's share of the groups, its packs."""
    cut = cut_trees if budget.tree else cut_rectangles
    plans = [cut(share, budget) for share in shares]
    return [_split_up_to(plan, max(map(len, plans))) for plan in plans]
