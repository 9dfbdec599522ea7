"""A user's dataset to a tokenized one: validated, cached by `datasets`, and checked."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers
from datasets import Dataset, Features, IterableDataset, List, Value
from datasets.fingerprint import Hasher
from transformers import TokenizersBackend

from .. import __version__
from .check import DataCheck, Facts, facts_of
from .groups import ROW, answers_of, group_from_row
from .layouts import (
    MAX_ROW_CHARACTERS,
    DataError,
    answer_columns,
    answers_hold_the_prompt,
    has_empty_answer,
    is_tokenized,
    normalize_row,
)
from .tokenize import SHIFTED, tokenize_rows, tokenizer_of

FACTS = "_facts"
IDS, MASK = List(Value("int32")), List(Value("int8"))
PAIR_FEATURES = {"chosen_ids": IDS, "rejected_ids": IDS, "chosen_mask": MASK, "rejected_mask": MASK}
RANKED_FEATURES = {"completions_ids": List(IDS), "completions_mask": List(MASK), "scores": List(Value("float64"))}


@dataclass(frozen=True)
class Limits:
    """Where sequences are cut, and what the model can take."""

    max_length: int | None
    keep_end: bool = False
    positions: int | None = None
    vocabulary: int | None = None
    version: str = __version__  # Part of the cache key, since `datasets` does not see changes to this code.


def _validate(row: dict[str, Any], index: int) -> None:
    if any(ids is None for ids in [row["prompt_ids"], *answers_of(row)]):
        raise DataError(f"Row {index}: a column of token ids is missing. Fill it in or remove the row.")
    if sum(map(len, [row["prompt_ids"], *answers_of(row)])) > MAX_ROW_CHARACTERS:
        raise DataError(f"Row {index}: it is longer than the limit of {MAX_ROW_CHARACTERS:,} tokens. Shorten it.")
    for name in ("ref_chosen_logps", "ref_rejected_logps"):
        if name in row and not (isinstance(row[name], int | float) and -np.inf < row[name] <= 0):
            raise DataError(
                f"Row {index}: `{name}` is {row[name]!r}, which is no log-probability. Correct it, or remove both "
                "reference columns to have them computed."
            )


def _facts(row: dict[str, Any], index: int, limits: Limits) -> Facts:
    group = group_from_row(row, limits.max_length, limits.keep_end)
    lengths = [len(answer) for answer in answers_of(row)]
    facts = facts_of(group, len(row["prompt_ids"]), lengths, limits.max_length, limits.keep_end)
    if limits.positions and group.longest > limits.positions and not facts.no_room:
        raise DataError(
            f"Row {index}: it has {group.longest:,} tokens with max_length={limits.max_length}, and the model has "
            f"{limits.positions:,} positions. Set `max_length` to {limits.positions} or less."
        )
    tokens = np.concatenate(group.sequences)
    if limits.vocabulary and not 0 <= tokens.min() <= tokens.max() < limits.vocabulary:
        raise DataError(
            f"Row {index}: it has token ids outside the model's vocabulary of {limits.vocabulary:,}. Use the model's "
            "own tokenizer, or call `model.resize_token_embeddings(len(tokenizer))`."
        )
    return facts


def _prepare_batch(
    batch: dict[str, list[Any]], indices: list[int], processor: Any, limits: Limits, wanted: list[str], held: bool
) -> dict[str, list[Any]]:
    rows = [dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True)]
    if is_tokenized(batch):
        empty = [not all(answers_of(row)) for row in rows]
    else:
        normal = [normalize_row(row, index, held) for row, index in zip(rows, indices, strict=True)]
        empty = [has_empty_answer(row) for row in normal]
        rows = [row | ids for row, ids in zip(rows, tokenize_rows(normal, indices, processor), strict=True)]
    tokenizer = tokenizer_of(processor)
    for row, index, blank in zip(rows, indices, empty, strict=True):
        _validate(row, index)
        noticed = {"empty": blank, "shifted": row.get(SHIFTED, False), "no_prompt": not len(row["prompt_ids"])}
        if noticed["no_prompt"]:  # The first token of an answer can only be scored after some other token.
            start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
            row["prompt_ids"] = np.array([start], np.int32)
        row[ROW] = index
        row[FACTS] = np.array(_facts(row, index, limits)._replace(**noticed), np.int64)
    return {name: [row.get(name, []) if name.endswith("_mask") else row[name] for row in rows] for name in wanted}


def _as_lists(batch: dict[str, list[Any]], indices: list[int], **options: Any) -> dict[str, list[Any]]:
    """A stream hands on what `map` returns, and collators expect lists."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(item) for item in value]
        return value.tolist() if isinstance(value, np.ndarray) else value

    return {name: plain(cells) for name, cells in _prepare_batch(batch, indices, **options).items()}


def _usable(facts: list[int]) -> bool:
    known = Facts(*facts)
    return not (known.no_room or known.undecided)


def _fingerprint(dataset: Dataset, processor: Any, limits: Limits) -> str | None:
    """Left to `datasets`, hashing a tokenizer's vocabulary entry by entry takes longer than many a dataset does."""
    if not isinstance(processor, TokenizersBackend):
        return None
    skipped = ("_tokenizer", "_vocab", "_merges", "deprecation_warnings")
    settings = {name: value for name, value in vars(processor).items() if name not in skipped}
    own = type(processor), processor.backend_tokenizer.to_str(), settings
    return Hasher.hash((dataset._fingerprint, own, limits, transformers.__version__))


def first_row(dataset: Any, name: str) -> dict[str, Any]:
    if not isinstance(dataset, Dataset | IterableDataset):
        raise TypeError(
            f"The {name} dataset must be a `datasets.Dataset` or `IterableDataset`, not {type(dataset).__name__}. "
            "Pick one split of a `DatasetDict`, or use `Dataset.from_list` or `load_preferences`."
        )
    row = next(iter(dataset), None)
    if row is None:
        raise DataError(f"The {name} dataset has no rows. Check its file, split and filters.")
    return row


def prepare(
    dataset: Any, processor: Any, limits: Limits, name: str, num_proc: int | None = None
) -> tuple[Any, DataCheck | None]:
    """The usable rows with their token columns added, and the check of them. A stream is not read, so has no check."""
    columns = list(first_row(dataset, name))
    ranked = "completions_ids" in columns if is_tokenized(columns) else "scores" in answer_columns(columns)
    added = {"prompt_ids": IDS, **(RANKED_FEATURES if ranked else PAIR_FEATURES)}
    added.update({ROW: Value("int64"), FACTS: List(Value("int64"))})
    held = answers_hold_the_prompt(dataset)
    options = {"processor": processor, "limits": limits, "wanted": list(added), "held": held}
    if isinstance(dataset, IterableDataset):
        stream = dataset.with_format(None).map(
            _as_lists, with_indices=True, batched=True, batch_size=64, fn_kwargs=options
        )
        return stream.filter(_usable, input_columns=FACTS).remove_columns(FACTS), None

    if dataset.format["type"] != "custom":
        dataset = dataset.with_format(None)
    dataset = dataset.map(
        _prepare_batch,
        with_indices=True,
        batched=True,
        fn_kwargs=options,
        features=Features({**dataset.features, **added}),
        num_proc=num_proc,
        new_fingerprint=_fingerprint(dataset, processor, limits),
        desc=f"Tokenizing {name} dataset",
    ).with_format(None)
    numbers = dataset.data.column(FACTS).combine_chunks().flatten().to_numpy()
    check = DataCheck(name, numbers.view([(field, np.int64) for field in Facts._fields]))
    if not check.kept.any():
        causes = " and ".join(f"{len(rows):,} {finding}" for finding, rows in check.findings().items() if len(rows))
        raise DataError(
            f"No row of the {name} dataset is left, from row 0 on: {causes}. Raise `max_length` (now "
            f"{limits.max_length}), or give rows with shorter prompts and a preferred answer."
        )
    dataset = dataset.remove_columns(FACTS)
    return (dataset if check.kept.all() else dataset.select(np.flatnonzero(check.kept))), check
