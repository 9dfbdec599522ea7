"""Token groups and packs: the units that everything after tokenization works on."""

from collections.abc import Sequence

import numpy as np
import xxhash

from ..types import Group
from .turns import Cell, Row

ROW = "_row"  # The column that carries a row's place in the user's dataset.
FILLER_ROW = -2  # Its value in a row that only fills a batch.


def hash_tokens(*arrays: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(b"\xff\xff\xff\xff".join(array.tobytes() for array in arrays)) >> 1


def filler_group() -> Group:
    tokens = np.zeros(2, np.int32)
    return Group([tokens] * 2, [np.array([1])] * 2, [(0, 1)], reference=np.zeros((1, 2), np.float32), filler=True)


def ranked_pairs(scores: Sequence[float]) -> list[tuple[int, int]]:
    return [(i, j) for i, high in enumerate(scores) for j, low in enumerate(scores) if high > low]


def answers_of(row: Row, suffix: str = "_ids") -> list[Cell]:
    """A tokenized row's answers (or, with the suffix "_mask", their masks), whether it is ranked or a pair."""
    if "completions_ids" in row:
        return row.get("completions" + suffix) or [None] * len(row["completions_ids"])
    return [row.get("chosen" + suffix), row.get("rejected" + suffix)]


def group_from_row(row: Row, max_length: int | None, keep_end: bool = False) -> Group:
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
