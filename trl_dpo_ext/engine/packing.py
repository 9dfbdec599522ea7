"""Regroups the rows of an optimizer step into packs, and spreads them over the ranks."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
from accelerate.utils import send_to_device

from ..data.collate import filler_pack, pad_groups
from ..data.images import part_of
from ..parallel.ranks import Ranks
from ..types import Group, Pack, distinct_tokens, shared_length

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


class Plan(NamedTuple):
    packs: list[Pack]  # This rank's. Every rank has as many.
    rows: int  # Over all ranks, like `tokens`.
    tokens: int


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


def _separated(batch: Pack, budget: Budget) -> list[Pack]:
    """Images are too large to send, so a batch with them is sorted by length on its own rank."""
    # Some models call a module once for each image, so sharded ranks must have as many images.
    if budget.sharded or not batch.separable:
        return [batch]
    counted = [group for group in batch.groups if not group.filler] or batch.groups[:1]
    return [part_of(batch, groups, budget.multiple) for groups in cut_rectangles(counted, budget)]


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


def _without_pixels(group: Group) -> Group:
    """Images are too large to send, so other ranks learn only where they stand."""
    return replace(group, pictures=[replace(each, tensors={}) for each in group.pictures]) if group.pictures else group


def _run_the_tower_in_all(packs: list[Pack], ranks: Ranks, own: Sequence[Group]) -> None:
    """Ranks must call the same modules, so a pack without an image gets a filler with one."""
    example = min((group for group in own if group.pictures), key=lambda group: group.longest, default=None)
    lacking = [pack for pack in packs if not (pack.as_collated or any(group.pictures for group in pack.groups))]
    if any(ranks.gather(bool(lacking) and example is None)):
        sent = _shared(Pack([example]) if example else None, ranks)
        example = example or sent.groups[0]
    for pack in lacking if example else []:
        pack.groups, pack.tensors = [*pack.groups, replace(cast(Group, example), filler=True)], {}


def _filler(like: Pack | None) -> Pack:
    """Repeats a pack that runs as collated, since its images run modules that plain tokens would skip."""
    if like is not None:
        return replace(like, groups=[replace(group, filler=True) for group in like.groups])
    return filler_pack()


def _shared(pack: Pack | None, ranks: Ranks) -> Pack:
    """The pack of the first rank that has one. It goes by the host, or every rank would open the sender's GPU."""
    sender = ranks.gather(pack is not None).index(True)
    own = replace(pack, tensors=send_to_device(pack.tensors, "cpu")) if pack and ranks.index == sender else None
    return next(filter(None, ranks.gather(own)))


def plan(batches: Sequence[Pack], ranks: Ranks, budget: Budget, keep_batches: bool) -> Plan:
    """Packs for the micro-batches of all ranks, which must call this together."""
    if not keep_batches:
        batches = [part for batch in batches for part in _separated(batch, budget)]
    of_ranks = ranks.gather([(list(map(_without_pixels, batch.groups)), batch.as_collated) for batch in batches])
    of_ranks[ranks.index] = [(batch.groups, batch.as_collated) for batch in batches]
    everyone = [[groups for groups, _ in own] for own in of_ranks]
    counted = [group for own in everyone for groups in own for group in groups if not group.filler]
    if not counted:
        return Plan([], 0, 0)
    budget = budget.at_length(max(group.longest for group in counted))
    has_pictures = any(group.pictures for group in counted)
    as_collated = any(flag for own in of_ranks for _, flag in own)
    example = next((batch for batch in reversed(batches) if batch.as_collated), None)
    if as_collated and not all(any(flag for _, flag in own) for own in of_ranks):
        example = _shared(example, ranks)
    if keep_batches or as_collated:
        kept = [batch for batch in batches if batch.rows]  # `_filler` knows what an idle rank has to run.
        packs = [b if b.as_collated or b.rows == len(b.groups) else _counted_only(b) for b in kept]
        everyone = [[groups for groups in own if not all(group.filler for group in groups)] for own in everyone]
    else:
        # What a tower or another architecture takes beside its activations is unknown, but TRL's batch fits.
        if has_pictures or not budget.tree:
            largest = max(max(rectangle(groups), size(groups, budget)) for own in everyone for groups in own)
            budget = replace(budget, limit=min(budget.limit, largest))
        kept_home = [[group for groups in own for group in groups if not group.filler] for own in everyone]
        everyone = regroup(kept_home if has_pictures else spread(counted, ranks.size), budget)
        packs = [Pack(groups) for groups in everyone[ranks.index]]
    packs += [_filler(example) for _ in range(max(map(len, everyone)) - len(packs))]
    if has_pictures and (ranks.size > 1 or budget.sharded):
        _run_the_tower_in_all(packs, ranks, [group for batch in batches for group in batch.groups])
    mean_chosen_length = sum(group.mean_chosen_length for group in counted) / len(counted)
    for slot, pack in enumerate(packs):
        pack.mean_chosen_length, pack.most = mean_chosen_length, budget.most
        # Recomputation gathers sharded weights again, so all ranks recompute the same layers.
        sizes = [size(own[slot], budget) for own in everyone if slot < len(own)]
        pack.recomputed = budget.recomputed(max(sizes))
    return Plan(packs, len(counted), sum(len(tokens) for group in counted for tokens in group.sequences))


def _counted_only(batch: Pack) -> Pack:
    """A micro-batch without the rows that only pad it, which would otherwise take part in sorting and routing."""
    groups = [group for group in batch.groups if not group.filler]
    return Pack(groups, pad_groups(groups, pad_token_id=0))
