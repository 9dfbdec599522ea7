"""Rows for a reward model. As in TRL, each answer's ids hold its prompt too, and nothing is ever cut."""

from collections.abc import Collection

import numpy as np

from ..types import Group, shared_length
from .groups import ROW, answers_of, hash_tokens, ranked_pairs
from .layouts import number
from .turns import Cell, DataError, Row

MARGIN = "margin"


def has_own_ids(columns: Collection[str]) -> bool:
    """TRL's tokenized layout. Ids that this package left have a `prompt_ids` beside them."""
    return {"chosen_ids", "rejected_ids"} <= set(columns) and "prompt_ids" not in columns


def with_whole_answers(row: Row, from_text: bool) -> dict[str, Cell]:
    """Of a tokenized row, whose ids may be whole already if they are the user's own."""
    answers = [np.asarray(ids, np.int32) for ids in answers_of(row)]
    prompt = np.asarray(row["prompt_ids"] if "prompt_ids" in row else answers[0][: shared_length(*answers)], np.int32)
    if from_text or any(shared_length(prompt, ids) < len(prompt) for ids in answers):
        answers = [np.concatenate([prompt, ids]) for ids in answers]
    if "completions_ids" in row:
        return {**row, "prompt_ids": prompt, "completions_ids": answers}
    return {**row, "prompt_ids": prompt, "chosen_ids": answers[0], "rejected_ids": answers[1]}


def margin_of(row: Row) -> float:
    try:
        return number(row[MARGIN], MARGIN) if MARGIN in row else 0.0
    except DataError as error:
        raise DataError(f"Row {row.get(ROW)}: {error}") from None


def whole_group(row: Row, max_length: int | None) -> Group:
    """An answer that does not fit is in no pair, and only its first token holds its place."""
    prompt, answers = np.asarray(row.get("prompt_ids", []), np.int32), answers_of(row)
    fits = [max_length is None or len(ids) <= max_length for ids in answers]
    sequences = [np.asarray(ids if fit else ids[:1], np.int32) for ids, fit in zip(answers, fits, strict=True)]
    scored = [np.arange(len(prompt), len(tokens)) for tokens in sequences]
    pairs = ranked_pairs(row["scores"]) if "completions_ids" in row else [(0, 1)]
    pairs = [(chosen, rejected) for chosen, rejected in pairs if fits[chosen] and fits[rejected]]
    return Group(sequences, scored, pairs, int(row.get(ROW, -1)), hash_tokens(prompt), margin=margin_of(row))
