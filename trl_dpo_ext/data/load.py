"""`load_preferences`: files, folders and Hub datasets to a dataset in TRL's layout."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import fsspec
from datasets import (
    Dataset,
    DatasetDict,
    Features,
    Json,
    List,
    concatenate_datasets,
    config,
    load_dataset,
    load_from_disk,
)
from datasets.fingerprint import Hasher
from tqdm.auto import tqdm

from .. import __version__
from ..metrics.export import needs_text_mark
from ..notices import notify
from .layouts import (
    ANSWER_NAMES,
    PROMPT_NAMES,
    DataError,
    answers_hold_the_prompt,
    is_tokenized,
    normalize_row,
    plain_name,
)

JSON_COLUMNS = frozenset(
    {
        "prompt_ids", "chosen_ids", "rejected_ids", "completions_ids", "chosen_logps", "rejected_logps",
        "ref_chosen_logps", "ref_rejected_logps",
    }
)  # fmt: skip
SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
SPLIT_NAMES = {"training": "train", "testing": "test", "holdout": "test", "heldout": "test"}
SPLIT_NAMES |= dict.fromkeys(("val", "valid", "dev", "eval", "evaluation"), "validation")
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


class _Typed(float):
    """A JSON number that remembers its spelling, in case it is an answer: 1.50 is not 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _json_rows(file: IO[str], path: Path) -> Iterator[Any]:
    # Arrow's JSON reader turns strings that look like dates into timestamps, so the standard parser reads these.
    decode = json.JSONDecoder(parse_float=_Typed).decode
    number = 0
    try:
        if file.read(4096).lstrip().startswith("["):
            file.seek(0)
            yield from decode(file.read())
            return
        file.seek(0)
        for number, line in enumerate(file, 1):  # noqa: B007
            if line.strip():
                yield decode(line)
    except json.JSONDecodeError as error:
        raise DataError(
            f"{path}, line {number or error.lineno}: not valid JSON ({error.msg}). The file must hold one array of "
            "rows, or one row on each line."
        ) from None


def _csv_rows(file: IO[str], path: Path) -> Iterator[dict[str, Any]]:
    header = next((line for line in file if line.strip()), "")
    file.seek(0)
    csv.field_size_limit(2**31 - 1)
    separator = max(",;\t", key=header.count)
    # A space before an answer is part of it, unless the header shows that one follows every separator.
    spaced = header.count(f"{separator} ") == header.count(separator)
    reader = csv.reader(file, delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        lines = (cells for cells in reader if any(cell.strip() for cell in cells))
        names = next(lines, [])
        if len(set(filter(None, names))) < max(2, len(list(filter(None, names)))):
            raise DataError(f"{path}: the first line must give each column a name of its own, but is {names}.")
        for cells in lines:
            if len(cells) < len(names) or any(cells[len(names) :]):
                raise csv.Error(f"{len(cells)} cells under {len(names)} column names")
            yield {
                name: _csv_cell(name, cell, "tie_tolerance" in names)
                for name, cell in zip(names, cells, strict=False)
                if name
            }
    except csv.Error as error:
        raise DataError(
            f"{path}, line {reader.line_num}: {error}. Start with the column names, and put quotes around cells that "
            "hold a separator, a quote or a line break."
        ) from None


def _csv_cell(name: str, cell: str, own_table: bool) -> Any:
    """Cells are text, except chats, and in the columns that only make sense as numbers or lists."""
    chat = re.match(r"""\[\s*\{\s*["'](role|content|from|value)["']""", cell)
    if chat or name in JSON_COLUMNS or plain_name(name) in ("completions", "scores"):
        try:
            return json.loads(cell)
        except json.JSONDecodeError:
            raise csv.Error(f"`{name}` must be written as JSON, but is {cell!r:.40}") from None
    return cell[1:] if own_table and cell.startswith("'") and needs_text_mark(cell[1:]) else cell


def _file_rows(path: Path) -> Iterator[Any]:
    if _suffix(path) == ".parquet":
        yield from Dataset.from_parquet(str(path))
        return
    read = _csv_rows if _suffix(path) in (".csv", ".tsv") else _json_rows
    try:
        with fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), "rt", "infer", "utf-8-sig") as file:
            yield from read(file, path)
    except EOFError:
        raise DataError(f"{path} ends too early. Copy or download it again.") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None


def _transcript(text: Any) -> Any:
    """An HH-RLHF transcript as a chat. Anything else comes back as it is."""
    if not (isinstance(text, str) and text.startswith("\n\nHuman:")):
        return text
    parts = _SPEAKER.split(text)[1:]
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": "user" if speaker == "Human" else "assistant", "content": said} for speaker, said in turns]


def _renamed(raw: Any, index: int, columns: Mapping[str, str]) -> dict[str, Any]:
    if not isinstance(raw, Mapping):
        raise DataError(f"Row {index} is {raw!r:.60}. Each row must be an object with named columns.")
    if missing := [name for name in columns.values() if name not in raw]:
        raise DataError(f"Row {index} has no column {missing}; it has {list(raw)}. Correct `columns`.")
    row = {name: value for name, value in raw.items() if name not in columns.values()}
    row.update({ours: raw[theirs] for ours, theirs in columns.items()})
    return row


def _convert(row: dict[str, Any], index: int, held: bool) -> dict[str, Any]:
    if is_tokenized(row) or not row.keys().isdisjoint(("image", "images")):  # TRL's vision collator reads those.
        return row
    names = set(map(plain_name, row))
    if names.isdisjoint(PROMPT_NAMES):
        row.update({name: _transcript(row[name]) for name in row if plain_name(name) in ("chosen", "rejected")})
    normal = normalize_row(row, index, held)
    used = {"prompt", "tools", *next(pair for pair in ANSWER_NAMES if names >= set(pair))}
    if "prompt" not in names:
        used.update(PROMPT_NAMES, ("system", "history"))
    if "tools" in normal:
        normal["tools"] = json.dumps(normal["tools"])
    return normal | {name: value for name, value in row.items() if plain_name(name) not in used}


def _read_all(sources: list[Any], columns: Mapping[str, str]) -> Dataset:
    raw = (row for source in sources for row in (_file_rows(source) if isinstance(source, Path) else source))
    sample, renamed = itertools.tee(_renamed(row, index, columns) for index, row in enumerate(raw))
    held = answers_hold_the_prompt(sample)
    del sample  # Or it would keep every row that is read after it.
    rows, kinds = [], []
    for index, row in enumerate(tqdm(renamed, desc="Reading", unit=" rows", delay=2)):
        rows.append(_convert(row, index, held))
        implicit = set(map(plain_name, row)).isdisjoint(PROMPT_NAMES)
        kinds.append((implicit, type(rows[-1].get("prompt")), "completions" in rows[-1]))
    if not rows:
        raise DataError("The data has no rows. Check the file and the split.")
    if len(set(kinds)) > 1:
        index = next(index for index, kind in enumerate(kinds) if kind != kinds[0])
        raise DataError(
            f"Rows 0 and {index} differ in layout: only one has a prompt, is a chat, or is ranked. Fill in what is "
            "missing, or keep each layout in a file of its own."
        )
    names = dict.fromkeys(name for row in rows for name in row)
    # Messages differ in their keys, and a fixed schema would fill each with the others' keys.
    table = {name: [row.get(name) for row in rows] for name in names}
    return concatenate_datasets([_column(name, cells) for name, cells in table.items()], axis=1)


def _column(name: str, cells: list[Any]) -> Dataset:
    # Where text and lists of parts mix, `content` alone would be stored as JSON, and "1.50" would come back a number.
    chats = name in ("prompt", "chosen", "rejected") and isinstance(cells[0], list)
    if chats and any(isinstance(turn.get("content"), list) for chat in cells for turn in chat):
        return Dataset.from_dict({name: cells}, Features({name: List(Json())}))
    return Dataset.from_dict({name: cells}, on_mixed_types="use_json")


def _folder_files(folder: Path, split: str) -> list[Path]:
    files = sorted(f for f in folder.rglob("*") if _suffix(f) in SUFFIXES and "/." not in f"/{f.relative_to(folder)}")
    words = {file: {SPLIT_NAMES.get(w, w) for w in _words(str(file.relative_to(folder)))} for file in files}
    chosen = [file for file in files if words[file] >= {SPLIT_NAMES.get(word, word) for word in _words(split)}]
    if not chosen and split == "train":
        chosen = [file for file in files if words[file].isdisjoint(("test", "validation"))]
    names = [str(file.relative_to(folder)) for file in chosen or files]
    if len({(file.parent, _suffix(file)) for file in chosen}) != 1:
        raise DataError(f"It is not clear which of {names} in {folder} are the {split!r} split. Name a file itself.")
    notify(f"the {split} split of {folder} is {', '.join(names[:5])}{', ...' * (len(names) > 5)}")
    return chosen


def _words(text: str) -> list[str]:
    return re.findall("[a-z]+", text.lower())


def _sources(source: str, split: str, name: str | None) -> list[Any]:
    path = Path(source).expanduser().absolute()
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        saved = load_from_disk(str(path))
        if isinstance(saved, DatasetDict) and split not in saved:
            raise DataError(f"{path} has the splits {list(saved)}, and no {split!r}. Name one of them as `split`.")
        return [saved[split] if isinstance(saved, DatasetDict) else saved]
    if path.is_dir():
        return _folder_files(path / name if name else path, split)
    if path.exists():
        if _suffix(path) not in SUFFIXES:
            raise DataError(f"{path} has an unknown file type. Save it as one of {', '.join(SUFFIXES)}.")
        return [path]
    if _suffix(path) in SUFFIXES or source.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"{source} does not exist. Check the path.")
    return [load_dataset(source, name, split=split)]


def load_preferences(
    path_or_hub_id: str | Path, columns: Mapping[str, str] | None = None, split: str = "train", name: str | None = None
) -> Dataset:
    """Read preference data in any known layout, and return it in TRL's.

    Args:
        path_or_hub_id: A JSON, JSON Lines, CSV or Parquet file, a folder, or a dataset on the Hub.
        columns: Your names for the expected columns, as in `{"prompt": "question", "chosen": "best"}`.
        split: The split of a folder or of a Hub dataset.
        name: The configuration of a Hub dataset.
    """
    sources = _sources(str(path_or_hub_id), split, name)
    stamps = [
        (str(s), s.stat().st_size, s.stat().st_ctime_ns) if isinstance(s, Path) else s._fingerprint for s in sources
    ]
    key = Hasher.hash((__version__, stamps, dict(columns or {})))
    # Backed by a file, the dataset has its tokenization cached too.
    cached = Path(config.HF_DATASETS_CACHE, "trl_dpo_ext", key, "rows.arrow")
    if not cached.exists():
        dataset = _read_all(sources, columns or {})
        cached.parent.mkdir(parents=True, exist_ok=True)
        dataset.flatten_indices(cache_file_name=str(cached))
    return Dataset.from_file(str(cached))
