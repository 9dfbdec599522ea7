"""Token groups and packs: the units that everything after tokenization works on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

ROW = "_row"  # The column that carries a row's place in the user's dataset.
FILLER_ROW = -2  # Its value in a row that only fills a batch.


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """The length of the common prefix."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def distinct_tokens(sequences: Sequence[np.ndarray]) -> int:
    """The size of the prefix tree. In sorted order, a sequence shares most with the one before it."""
    ordered = sorted(sequences, key=np.ndarray.tobytes)
    return sum(map(len, ordered)) - sum(map(shared_length, ordered, ordered[1:]))


def hash_tokens(*arrays: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(b"\xff\xff\xff\xff".join(array.tobytes() for array in arrays)) >> 1


@dataclass(eq=False)
class Group:
    """One prompt, its answers and the pairs among them."""

    sequences: list[np.ndarray]  # Prompt and answer, as cut, in int32.
    scored: list[np.ndarray]  # For each sequence, the positions whose tokens count towards its log-probability.
    pairs: list[tuple[int, int]]  # (chosen, rejected) indices of sequences. Pairs of one winner are adjacent.
    row: int = -1
    prompt_id: int = 0
    reference: np.ndarray | None = None  # The reference's log-probabilities, shape (pairs, 2).
    storable: bool = True  # False if anything but these tokens affects the scores.
    filler: bool = False  # Runs only so that ranks make the same calls, and counts for nothing.

    @cached_property
    def digest(self) -> bytes:
        sizes = np.array([len(self.sequences), *map(len, self.sequences), *map(len, self.scored)], np.int64)
        parts = sizes, *self.sequences, *self.scored, np.array(self.pairs, np.int64)
        return xxhash.xxh3_128_digest(b"".join(part.tobytes() for part in parts))

    @cached_property
    def distinct(self) -> int:
        return distinct_tokens(self.sequences)

    @property
    def longest(self) -> int:
        return max(map(len, self.sequences))

    @property
    def mean_chosen_length(self) -> float:
        return sum(len(self.scored[chosen]) for chosen, _ in self.pairs) / len(self.pairs)


@dataclass(eq=False)
class Pack:
    """The groups of one forward pass."""

    groups: list[Group]
    tensors: dict[str, Any] = field(default_factory=dict)  # The collator's output, if this is a whole micro-batch.
    verbatim: bool = False  # The model must get `tensors` as they are: they hold more than the groups do.
    separable: bool = False  # Verbatim, but each line of `tensors` has one image, so lines can be taken apart.
    mean_chosen_length: float | None = None  # Over the optimizer step, so that "sft" is a token mean of the step.
    recomputed: int = 0  # How many layers run again in the backward pass, to save memory.

    @property
    def rows(self) -> int:
        return sum(not group.filler for group in self.groups)

    def as_batch(self) -> dict[str, Any]:
        return {**self.tensors, "pack": self}


def filler_group() -> Group:
    tokens = np.zeros(2, np.int32)
    return Group([tokens] * 2, [np.array([1])] * 2, [(0, 1)], reference=np.zeros((1, 2), np.float32), filler=True)


def ranked_pairs(scores: Sequence[float]) -> list[tuple[int, int]]:
    return [(i, j) for i, high in enumerate(scores) for j, low in enumerate(scores) if high > low]


def answers_of(row: Mapping[str, Any], suffix: str = "_ids") -> list[Any]:
    """A tokenized row's answers (or, with the suffix "_mask", their masks), whether it is ranked or a pair."""
    if "completions_ids" in row:
        return row.get("completions" + suffix) or [None] * len(row["completions_ids"])
    return [row.get("chosen" + suffix), row.get("rejected" + suffix)]


def group_from_row(row: Mapping[str, Any], max_length: int | None, keep_end: bool = False) -> Group:
    """Join a tokenized row's prompt to each answer, and cut as TRL does."""
    prompt = np.asarray(row["prompt_ids"], np.int32)
    sequences, scored = [], []
    for answer, mask in zip(answers_of(row), answers_of(row, "_mask"), strict=True):
        tokens = np.concatenate([prompt, np.asarray(answer, np.int32)])
        positions = len(prompt) + (np.flatnonzero(mask) if mask is not None and len(mask) else np.arange(len(answer)))
        if max_length is not None and len(tokens) > max_length:
            start = len(tokens) - max_length if keep_end else 0
            tokens, positions = tokens[start : start + max_length], positions - start
            positions = positions[(positions > 0) & (positions < max_length)]
        sequences.append(tokens)
        scored.append(positions)
    if "completions_ids" in row:
        return Group(sequences, scored, ranked_pairs(row["scores"]), row.get(ROW, -1), hash_tokens(prompt))
    given = [row.get("ref_chosen_logps"), row.get("ref_rejected_logps")]
    reference = None if None in given else np.array([given], np.float32)
    return Group(sequences, scored, [(0, 1)], int(row.get(ROW, -1)), hash_tokens(prompt), reference)
