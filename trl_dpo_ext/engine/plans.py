"""Turns the micro-batches of all ranks into packs, of which every rank gets as many."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from accelerate.utils import send_to_device

from ..data.collate import filler_pack, pad_groups
from ..data.images import part_of
from ..parallel.ranks import Ranks
from ..types import Group, Pack
from .packing import Budget, cut_rectangles, rectangle, regroup, size, spread


class Plan(NamedTuple):
    packs: list[Pack]  # This rank's. Every rank has as many.
    rows: int  # Over all ranks, like `tokens`.
    tokens: int


def _separated(batch: Pack, budget: Budget) -> list[Pack]:
    """Images are too large to send, so a batch with them is sorted by length on its own rank."""
    # Some models call a module once for each image, so sharded ranks must have as many images.
    if budget.sharded or not batch.separable:
        return [batch]
    counted = [group for group in batch.groups if not group.filler] or batch.groups[:1]
    return [part_of(batch, groups, budget.multiple) for groups in cut_rectangles(counted, budget)]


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
