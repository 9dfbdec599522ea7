"""Cuts a tree into stretches that a recurrent layer can scan in a few batches, each from its parent's last state.

States are handed on only at whole chunks. A run therefore scans the few ancestors since the last whole chunk again. In
return, a short shared opening makes no stretch of its own, and a stretch that hands on its state needs no padding.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

CHUNK = 32
NO_PARENT = -1


@dataclass
class Stretch:
    nodes: np.ndarray
    parent: int  # The node whose state it starts from.
    new: int  # How many of its last nodes are its run's own.
    hands_on: bool


@dataclass
class ScanBatch:
    """Stretches of one padded length, whose parents are all in earlier batches."""

    length: int
    parents: list[int]  # Empty if they start from nothing.
    ends: list[int]  # The last node of each.


@dataclass
class ScanPlan:
    batches: list[ScanBatch]
    nodes: np.ndarray  # Of every line of every batch, end to end.
    places: np.ndarray  # For each node of the tree, where in `nodes` its result is.


def _stretches(runs: Sequence[tuple[int, np.ndarray]]) -> list[Stretch]:
    starts = [(len(path) - length) // CHUNK * CHUNK for length, path in runs]
    wanted = {int(path[start - 1]) for (_, path), start in zip(runs, starts, strict=True) if start}
    stretches = []
    for (length, path), start in zip(runs, starts, strict=True):
        cuts = [end for end in range(start + CHUNK, len(path), CHUNK) if int(path[end - 1]) in wanted]
        for low, high in zip([start, *cuts], [*cuts, len(path)], strict=True):
            parent, new = int(path[low - 1]) if low else NO_PARENT, high - max(low, len(path) - length)
            stretches.append(Stretch(path[low:high], parent, new, int(path[high - 1]) in wanted))
    return stretches


def plan_scans(runs: Sequence[tuple[int, np.ndarray]]) -> ScanPlan:
    """`runs` are a `Tree`'s."""
    depths = {NO_PARENT: 0}
    alike: dict[tuple[float, int], list[Stretch]] = defaultdict(list)
    for stretch in _stretches(runs):
        depth = depths[stretch.parent]
        depths[int(stretch.nodes[-1])] = depth + 1
        # Nothing waits for the others, so they can all run last, together.
        turn = depth if stretch.hands_on or not depth else np.inf
        alike[turn, -(-len(stretch.nodes) // CHUNK) * CHUNK].append(stretch)
    batches, lines, offset = [], [], 0
    places = np.zeros(sum(length for length, _ in runs), np.int64)
    for (turn, length), stretches in sorted(alike.items()):
        parents = [stretch.parent for stretch in stretches] if turn else []
        batches.append(ScanBatch(length, parents, [int(stretch.nodes[-1]) for stretch in stretches]))
        for stretch in stretches:
            size = len(stretch.nodes)
            lines.append(np.pad(stretch.nodes, (0, length - size), "edge"))  # No earlier result depends on padding.
            places[stretch.nodes[size - stretch.new :]] = offset + np.arange(size - stretch.new, size)
            offset += length
    return ScanPlan(batches, np.concatenate(lines), places)
