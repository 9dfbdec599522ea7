"""A user's dataset to a tokenized one: validated, cached by `datasets`, and checked."""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc
import transformers
from datasets import Dataset, Features, IterableDataset, List, Value
from datasets.fingerprint import Hasher
from transformers import TokenizersBackend

from .. import __version__
from ..compat.datasets import fingerprint_of, tokenizer_state
from ..notices import notify
from ..types import Options, Processor, Rows
from .check import DataCheck, Facts, facts_of, facts_of_whole, length_table
from .groups import ROW, answers_of, group_from_row
from .layouts import is_tokenized, layout_of, plain_row
from .rows import MAX_ANSWERS, MAX_ROW_CHARACTERS, Reading, read_numbered, survey
from .templates import user_turn_end
from .tokenize import CUT_OFF, SHIFTED, tokenize_rows, tokenizer_of, without_added_ends
from .turns import Cell, DataError, is_empty
from .verdicts import unknown_layout
from .whole import has_own_ids, whole_group, with_whole_answers

STREAM_SAMPLE = 1000  # Rows of a stream that are checked before training. If none is usable, up to ten times as many.
FACTS = "_facts"
IDS, MASK = List(Value("int32")), List(Value("int8"))
PAIR_FEATURES = {"chosen_ids": IDS, "rejected_ids": IDS, "chosen_mask": MASK, "rejected_mask": MASK}
RANKED_FEATURES = {"completions_ids": List(IDS), "completions_mask": List(MASK), "scores": List(Value("float64"))}
TOKEN_COLUMNS = {*PAIR_FEATURES, *RANKED_FEATURES}


@dataclass(frozen=True)
class Limits:
    """Where sequences are cut, and what the model can take."""

    max_length: int | None
    keep_end: bool = False
    positions: int | None = None
    vocabulary: int | None = None
    whole: bool = False  # For a reward model: see whole.py.
    version: str = __version__  # Part of the cache key, since `datasets` does not see changes to this code.


def _validate(row: dict[str, Cell], index: int) -> None:
    prompt = row.get("prompt_ids", [])
    if any(ids is None for ids in [prompt, *answers_of(row)]):
        raise DataError(f"Row {index}: a column of token ids is missing. Fill it in or remove the row.")
    if len(answers_of(row)) > MAX_ANSWERS:
        raise DataError(
            f"Row {index}: it has more answers than the limit of {MAX_ANSWERS}. Split it into several rows."
        )
    if sum(map(len, [prompt, *answers_of(row)])) > MAX_ROW_CHARACTERS:
        raise DataError(f"Row {index}: it is longer than the limit of {MAX_ROW_CHARACTERS:,} tokens. Shorten it.")
    for name in ("ref_chosen_logps", "ref_rejected_logps"):
        if name in row and not (isinstance(row[name], int | float) and -np.inf < row[name] <= 0):
            raise DataError(
                f"Row {index}: `{name}` is {row[name]!r}, which is no log-probability. Correct it, or remove both "
                "reference columns to have them computed."
            )


def _require_scored_tokens(row: dict[str, Cell], index: int) -> None:
    for ids, mask in zip(answers_of(row), answers_of(row, "_mask"), strict=True):
        if not len(ids) or (mask is not None and len(mask) and not np.any(mask)):
            raise DataError(f"Row {index}: an answer has no token to score. Fill it in or remove the row.")


def _refuse_stale_scores(old: dict[str, Cell], new: dict[str, Cell], index: int) -> None:
    names = ("prompt_ids", "chosen_ids", "rejected_ids") if "ref_chosen_logps" in old else ()
    if any(name in old and len(new[name]) and not np.array_equal(old[name], new[name]) for name in names):
        raise DataError(
            f"Row {index}: its text or the tokenizer has changed since `ref_chosen_logps` and `ref_rejected_logps` "
            "were computed. Remove both columns."
        )


def _tokenized(
    rows: list[dict[str, Cell]], indices: list[int], processor: Processor, reading: Reading, whole: bool
) -> Iterable[tuple[dict[str, Cell], dict[str, bool]]]:
    """Each row with its tokens, and the facts that only its text shows."""
    read = [read_numbered(row, index, reading) for row, index in zip(rows, indices, strict=True)]
    marker = user_turn_end(processor) if any(isinstance(each.prompt, str) for each in read) else None
    tokens = tokenize_rows(read, indices, processor, masked=not whole)
    for row, index, text, ids in zip(rows, indices, read, tokens, strict=True):
        if not whole:
            _refuse_stale_scores(row, ids, index)
            ids = without_added_ends(ids, row.get(CUT_OFF), processor)
        bare = isinstance(text.prompt, str) and marker is not None and marker not in text.prompt
        facts = {"empty": any(map(is_empty, text.answers)), "shifted": ids[SHIFTED] and not whole, "untemplated": bare}
        yield (
            {n: v for n, v in row.items() if n not in TOKEN_COLUMNS} | ids,
            facts | {"undecided": text.tied, "joined": bool(text.joined)},
        )


def _facts(row: dict[str, Cell], index: int, limits: Limits) -> Facts:
    lengths = len(row["prompt_ids"]), [len(answer) for answer in answers_of(row)]
    if limits.whole:
        group = whole_group(row, limits.max_length)
        facts = facts_of_whole(group, *lengths, limits.max_length)
    else:
        group = group_from_row(row, limits.max_length, limits.keep_end)
        facts = facts_of(group, *lengths, limits.max_length, limits.keep_end)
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


def _has_tokens(columns: Collection[str], limits: Limits) -> bool:
    return is_tokenized(columns) or (limits.whole and has_own_ids(columns))


def _prepare_batch(
    batch: dict[str, list[Cell]],
    indices: list[int],
    processor: Processor,
    limits: Limits,
    wanted: list[str],
    reading: Reading,
) -> dict[str, list[Cell]]:
    rows = [dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True)]
    from_text = not _has_tokens(batch, limits)
    found = list(
        _tokenized(rows, indices, processor, reading, limits.whole) if from_text else ((row, {}) for row in rows)
    )
    rows, tokenizer = [row for row, _ in found], tokenizer_of(processor)
    for (row, facts), index in zip(found, indices, strict=True):
        _validate(row, index)
        if limits.whole:
            row.update(with_whole_answers(row, from_text))
        if not facts.get("undecided"):
            _require_scored_tokens(row, index)
        noticed = facts | {"no_prompt": not len(row["prompt_ids"])}
        if noticed["no_prompt"] and not limits.whole:  # An answer's first token can only be scored after another.
            start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
            row["prompt_ids"] = np.array([start], np.int32)
        row[ROW] = index
        row[FACTS] = np.array(_facts(row, index, limits)._replace(**noticed), np.int64)
    return {name: [row.get(name, []) if name.endswith("_mask") else row[name] for row in rows] for name in wanted}


def _as_lists(batch: dict[str, list[Cell]], indices: list[int], **options: Any) -> dict[str, list[Cell]]:
    """A stream hands on what `map` returns, and collators expect lists."""

    def plain(value: Cell) -> Cell:
        if isinstance(value, list):
            return [plain(item) for item in value]
        return value.tolist() if isinstance(value, np.ndarray) else value

    return {name: plain(cells) for name, cells in _prepare_batch(batch, indices, **options).items()}


class _Usable:
    """A stream's filter. Past the rows that were checked up front, it says how many it drops, at each doubling."""

    def __init__(self, name: str, checked: int) -> None:
        self.name, self.checked, self.said = name, checked, 0
        self.seen = self.dropped = 0

    def __call__(self, facts: list[int], row: int) -> bool:
        known = Facts(*facts)
        usable = not (known.no_room or known.undecided)
        self.dropped = (self.dropped if row >= self.seen else 0) + (not usable)  # Each epoch counts anew.
        self.seen = row + 1
        if not usable and row >= self.checked and self.dropped >= 2 * self.said:
            self.said = self.dropped
            notify(
                f"the {self.name} stream has dropped {self.dropped:,} of {self.seen:,} rows so far, for lack of "
                "room in `max_length` or for a tie."
            )
        return usable


def _check_of(name: str, numbers: np.ndarray, limits: Limits, partial: bool = False) -> DataCheck:
    check = DataCheck(name, numbers.reshape(-1).view([(field, np.int64) for field in Facts._fields]), partial)
    if not check.kept.any():
        causes = " and ".join(f"{len(rows):,} {finding}" for finding, rows in check.findings().items() if len(rows))
        remedy = f"Raise `max_length` (now {limits.max_length}), or give rows with shorter prompts."
        if check.facts["undecided"].all():
            remedy = "Give rows whose answers differ in score."
        raise DataError(f"No row of the {name} dataset is left, from row 0 on: {causes}. {remedy}")
    return check


def _prepare_stream(dataset: IterableDataset, name: str, options: Options) -> tuple[Rows, DataCheck]:
    stream = dataset.with_format(None).map(_as_lists, with_indices=True, batched=True, batch_size=64, fn_kwargs=options)
    rows, sample, usable = iter(stream), [], False
    for row in itertools.islice(rows, 10 * STREAM_SAMPLE):
        sample.append(Facts(*row[FACTS]))
        usable = usable or not (sample[-1].no_room or sample[-1].undecided)
        if usable and len(sample) >= STREAM_SAMPLE:
            break
    check = _check_of(name, np.array(sample, np.int64), options["limits"], partial=next(rows, None) is not None)
    return stream.filter(_Usable(name, len(sample)), input_columns=[FACTS, ROW]).remove_columns(FACTS), check


def token_counts(dataset: Dataset) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of a prepared dataset: the lengths of its prompts and of its answers, and each prompt's number of answers."""
    ranked = "completions_ids" in dataset.column_names
    names = ["prompt_ids", *(["completions_ids"] if ranked else ["chosen_ids", "rejected_ids"])]
    parts = []
    for table in dataset.select_columns(names).with_format("arrow").iter(10_000):
        prompts, *others = (pc.list_value_length(table[name]).to_numpy() for name in names)
        if ranked:
            parts.append((prompts, pc.list_value_length(pc.list_flatten(table[names[1]])).to_numpy(), others[0]))
        else:
            parts.append((prompts, np.stack(others, axis=1).ravel(), np.full(len(prompts), 2)))
    prompts, answers, counts = map(np.concatenate, zip(*parts, strict=True))
    return prompts, answers, counts


def _fingerprint(dataset: Dataset, processor: Processor, limits: Limits) -> str | None:
    """Left to `datasets`, hashing a tokenizer's vocabulary entry by entry takes longer than many a dataset does."""
    if not isinstance(processor, TokenizersBackend):
        return None
    return Hasher.hash(
        (fingerprint_of(dataset), tokenizer_state(processor), limits, transformers.__version__, Facts._fields)
    )


def first_row(dataset: Rows, name: str) -> dict[str, Cell]:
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
    dataset: Rows, processor: Processor, limits: Limits, name: str, num_proc: int | None = None
) -> tuple[Rows, DataCheck]:
    """The usable rows with their token columns added, and the check of them: for a stream, of its first rows."""
    row, streamed = first_row(dataset, name), isinstance(dataset, IterableDataset)
    if _has_tokens(row, limits):
        ranked, reading = "completions_ids" in row, Reading()
    elif known := layout_of(plain_row(row)):
        rows = dataset.with_format(None) if streamed or dataset.format["type"] != "custom" else dataset
        ranked, reading = known[1].ranked, survey(itertools.islice(rows, STREAM_SAMPLE if streamed else None))
    else:
        raise unknown_layout(dataset)
    added = {"prompt_ids": IDS, **(RANKED_FEATURES if ranked else PAIR_FEATURES)}
    added.update({ROW: Value("int64"), FACTS: List(Value("int64"))})
    options = {"processor": processor, "limits": limits, "wanted": list(added), "reading": reading}
    if streamed:
        return _prepare_stream(dataset, name, options)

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
    check = _check_of(name, np.concatenate([part.flatten() for part in dataset.data.column(FACTS).chunks]), limits)
    whole = dataset
    check.lengths = lambda: length_table(*token_counts(whole))
    dataset = dataset.remove_columns(FACTS)
    return (dataset if check.kept.all() else dataset.select(np.flatnonzero(check.kept))), check
