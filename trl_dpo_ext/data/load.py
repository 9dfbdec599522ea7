"""`load_preferences`: files, folders and Hub datasets to a dataset in TRL's layout."""

import functools
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import xxhash
from datasets import Dataset, config
from datasets.fingerprint import Hasher
from tqdm.auto import tqdm

from .. import __version__
from ..compat.datasets import fingerprint_of
from ..notices import notify
from .files import file_rows, sources_of
from .layouts import is_tokenized, layout_of, plain_name, plain_row, transcript
from .prompts import PROMPT_NAMES
from .rows import other_columns, read_numbered, survey
from .store import write_rows
from .turns import Cell, DataError, Row
from .verdicts import checked, unknown_layout, with_verdict


def _renamed(raw: Cell, index: int, columns: Mapping[str, str], verdicts: Mapping[str, str]) -> dict[str, Cell]:
    if not isinstance(raw, Mapping):
        raise DataError(f"Row {index} is {raw!r:.60}. Each row must be an object with named columns.")
    spelled = {plain_name(name): name for name in raw}
    own = {ours: theirs if theirs in raw else spelled.get(plain_name(theirs)) for ours, theirs in columns.items()}
    if missing := [columns[ours] for ours, theirs in own.items() if theirs is None]:
        raise DataError(f"Row {index} has no column {missing}; it has {list(raw)}. Correct `columns`.")
    row = {name: value for name, value in raw.items() if name not in own.values() and plain_name(name) not in own}
    row.update({ours: raw[theirs] for ours, theirs in own.items()})
    if set(map(plain_name, row)).isdisjoint(PROMPT_NAMES):
        row.update({name: transcript(row[name]) for name in row if plain_name(name) in ("chosen", "rejected")})
    try:
        return with_verdict(row, verdicts) if verdicts else row
    except DataError as error:
        raise DataError(f"Row {index}: {error}") from None


def _needs_no_reading(row: Row) -> bool:
    return is_tokenized(row) or not row.keys().isdisjoint(("image", "images"))  # TRL's vision collator reads those.


def _converted(rows: Callable[[], Iterator[Row]], chat: bool, source: str, notes: Path) -> Iterator[dict[str, Cell]]:
    """What the user should know goes to the file `notes`, to be said whenever the rows are read from the cache."""
    first = next(rows(), None)
    if first is None:
        raise DataError("The data has no rows. Check the file and the split.")
    if not (_needs_no_reading(first) or layout_of(plain_row(first))):
        raise unknown_layout(rows(), repr(source))
    reading, index, ties, joined = survey(rows(), chat), 0, [], Counter[str]()
    kinds: dict[tuple[bool, type, bool], int] = {}
    for index, row in enumerate(tqdm(rows(), desc="Reading", unit=" rows", delay=2)):
        if _needs_no_reading(row):
            yield dict(row)
            continue
        read = read_numbered(row, index, reading)
        kinds.setdefault((set(map(plain_name, row)).isdisjoint(PROMPT_NAMES), type(read.prompt), read.ranked), index)
        if len(kinds) > 1:
            raise DataError(
                f"Rows {min(kinds.values())} and {index} differ in layout: only one has a prompt, is a chat, or is "
                "ranked. Fill in what is missing, keep each layout in a file of its own, or use `chat=True`."
            )
        joined.update(read.joined)
        if read.tied and not read.ranked:
            ties.append(index)
        else:
            yield read.as_row() | other_columns(row)
    if len(ties) > index:
        raise DataError(f"All {len(ties):,} rows are ties, so none is left. Check the verdicts.")
    lines = [f"the column `{name}` is added to the prompt in {count:,} rows." for name, count in joined.items()]
    if ties:
        lines += [
            f"{len(ties):,} ties are dropped, the first in rows {ties[:10]}. Later row numbers do not count them."
        ]
    notes.write_text(json.dumps(lines))


def _raw_rows(sources: Sequence[Path | Dataset], columns: Mapping[str, str], sheet: str | None) -> Iterator[Cell]:
    each = (file_rows(s, list(columns.values()), sheet) if isinstance(s, Path) else s for s in sources)
    return itertools.chain.from_iterable(each)


def _rows(
    sources: Sequence[Path | Dataset], columns: Mapping[str, str], verdicts: Mapping[str, str], sheet: str | None
) -> Iterator[Row]:
    return (_renamed(row, index, columns, verdicts) for index, row in enumerate(_raw_rows(sources, columns, sheet)))


def as_prompt_row(given: Cell) -> Row:
    """A string or a chat may stand for its row."""
    return given if isinstance(given, Mapping) else {"prompt": given}


def read_prompts(
    path_or_hub_id: str | Path, columns: Mapping[str, str] | None = None, split: str = "train", name: str | None = None
) -> Iterator[Row]:
    """Rows as they are written, for those that need no answers. The arguments are those of `load_preferences`."""
    sheet = name if Path(path_or_hub_id).is_file() else None
    rows = _raw_rows(sources_of(str(path_or_hub_id), split, name), columns or {}, sheet)
    return (_renamed(as_prompt_row(row), index, columns or {}, {}) for index, row in enumerate(rows))


def load_preferences(
    path_or_hub_id: str | Path,
    columns: Mapping[str, str] | None = None,
    split: str = "train",
    name: str | None = None,
    *,
    chat: bool = False,
    verdicts: Mapping[Cell, str] | None = None,
) -> Dataset:
    """Read preference data in any known layout, and return it in TRL's.

    Args:
        path_or_hub_id: A JSON, JSON Lines, CSV, Excel or Parquet file, a folder, or a dataset on the Hub.
        columns: Your names for the expected columns, as in `{"prompt": "question", "chosen": "best"}`.
        split: The split of a folder or of a Hub dataset.
        name: The configuration of a Hub dataset, or the sheet of a workbook.
        chat: Make plain strings a user's turn and the assistant's, so that the model's chat template is applied.
        verdicts: What each value of the column "verdict" means: the answer in the column "first" is better, the one
            in "second" is, or it is a "tie". Ties are dropped.
    """
    renaming = dict(columns or {}), checked(verdicts or {}, columns or {})
    sources = sources_of(str(path_or_hub_id), split, name)
    sheet = name if Path(path_or_hub_id).is_file() else None

    rows = functools.partial(_rows, sources, *renaming, sheet)
    stamps = [
        (str(s), s.stat().st_size, s.stat().st_ctime_ns) if isinstance(s, Path) else fingerprint_of(s) for s in sources
    ]
    # Backed by a file, the dataset has its tokens cached beside it. The folder is private, so each user has their own.
    key = Hasher.hash((__version__, stamps, renaming, chat, sheet, str(Path.home())))
    folder = Path(config.HF_DATASETS_CACHE, "trl_dpo_ext", key)
    if not all((folder / file).exists() for file in ("rows.arrow", "notes.json")):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_rows(_converted(rows, chat, str(path_or_hub_id), folder / "notes.json"), folder / "rows.arrow")
    for line in json.loads((folder / "notes.json").read_text()):
        notify(line)
    return Dataset.from_file(str(folder / "rows.arrow"))


def hold_out(dataset: Dataset, fraction: float) -> tuple[Dataset, Dataset]:
    """Rows to train on and about `fraction` to evaluate on, with no prompt on both sides. It is the same every time."""
    if not 0 < fraction < 1:
        raise DataError(f"--eval_fraction is {fraction}, but must be above 0 and below 1, such as 0.1.")
    name = next((name for name in ("prompt", "prompt_ids") if name in dataset.column_names), None)
    if name is None:
        raise DataError("--eval_fraction splits by prompt, and the data has no `prompt` column. Add one.")
    texts = (json.dumps(row[name], sort_keys=True) for row in dataset.select_columns(name))
    hashes = np.fromiter((xxhash.xxh3_64_intdigest(text.encode()) for text in texts), np.uint64)
    distinct, counts = np.unique(hashes, return_counts=True)
    if len(distinct) < 2:
        raise DataError("All rows have the same prompt, so none can be held out. Give --eval_dataset_name.")
    held = hashes <= distinct[np.abs(counts.cumsum()[:-1] - fraction * len(hashes)).argmin()]
    return dataset.select(np.flatnonzero(~held)), dataset.select(np.flatnonzero(held))
