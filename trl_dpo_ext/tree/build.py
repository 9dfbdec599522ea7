"""Folds sequences into a prefix tree, laid out in one row.

Sharing the prompt between the answers of a pair is due to Wang and Hegde (arXiv 2410.20305).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..types import shared_length


@dataclass
class Tree:
    """Nodes are numbered by their place in the row. The row is a series of runs, each a sequence's unshared end."""

    tokens: np.ndarray
    positions: np.ndarray
    paths: list[np.ndarray]  # For each input sequence, the node of each of its tokens.
    runs: list[tuple[int, np.ndarray]]  # For each run, its length and the path that ends with it.


def build_tree(sequences: Sequence[np.ndarray], share: bool = True) -> Tree:
    """Without `share`, each sequence is a run of its own."""
    previous = path = np.zeros(0, np.int64)
    paths = [path] * len(sequences)
    tokens, positions, runs, nodes = [], [], [], 0
    # In sorted order, no earlier sequence shares more with this one than the one just before it.
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()):
        sequence = sequences[index]
        shared = shared_length(previous, sequence) if share else 0
        new = len(sequence) - shared
        path = np.concatenate([path[:shared], np.arange(nodes, nodes + new)])
        paths[index], previous, nodes = path, sequence, nodes + new
        if new:
            tokens.append(sequence[shared:])
            positions.append(np.arange(shared, len(sequence)))
            runs.append((new, path))
    return Tree(np.concatenate(tokens).astype(np.int64), np.concatenate(positions), paths, runs)


@dataclass
class Targets:
    """What the head has to compute: each distinct (node, next token) once."""

    nodes: np.ndarray
    tokens: np.ndarray
    slots: np.ndarray  # Shape (sequences, longest answer): which target each scored token is, or -1.


def find_targets(sequences: Sequence[np.ndarray], scored: Sequence[np.ndarray], paths: Sequence[np.ndarray]) -> Targets:
    edges = [path[at - 1] << 32 | tokens[at] for tokens, at, path in zip(sequences, scored, paths, strict=True)]
    lengths = np.array([len(at) for at in scored])
    # With nothing to score the head must still run, or the backward pass would skip weights that other ranks reach.
    distinct, inverse = np.unique(np.concatenate(edges) if lengths.any() else [0], return_inverse=True)
    slots = np.full((len(sequences), max(lengths.max(), 1)), -1)
    slots[np.arange(slots.shape[1]) < lengths[:, None]] = inverse[: lengths.sum()]
    return Targets(distinct >> 32, distinct & 0xFFFFFFFF, slots)
