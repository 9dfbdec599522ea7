"""Finds the files that a path stands for, and reads their rows."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

import fsspec
from datasets import DatasetDict, IterableDataset, load_dataset, load_from_disk

from ..notices import notify
from .layouts import layout_of, plain_row
from .prompts import PROMPT_NAMES
from .tables import csv_rows, workbook_rows
from .turns import Cell, DataError

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", *WORKBOOKS)
SPLIT_NAMES = {"training": "train", "testing": "test", "holdout": "test", "heldout": "test"}
SPLIT_NAMES |= dict.fromkeys(("val", "valid", "dev", "eval", "evaluation"), "validation")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


class _Typed(float):
    """A JSON number that remembers its spelling, in case it is an answer: 1.50 is not 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


# Arrow's JSON reader turns strings that look like dates into timestamps, so the standard parser reads these.
_DECODER = json.JSONDecoder(parse_float=_Typed)
_EXPECTED = "The file must hold one list of rows, or one row on each line."


def _is_json(line: str) -> bool:
    try:
        _DECODER.decode(line)
    except json.JSONDecodeError:
        return False
    return True


def _is_text(value: Cell) -> bool:
    """A string or a chat."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(value, str) or (isinstance(first, dict) and not first.keys().isdisjoint(("role", "from")))


def _document_rows(document: Cell, path: Path) -> list[Cell]:
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        raise DataError(f"{path} holds the single value {document!r:.60}. {_EXPECTED}")
    row = plain_row(document)
    if layout_of(row) or any(_is_text(row.get(name)) for name in PROMPT_NAMES):
        return [document]
    if sum(isinstance(value, str) for value in document.values()) > 2:
        return [document]
    lists = [key for key, value in document.items() if isinstance(value, list)]
    hint = f" If the rows are under {lists[0]!r}, save that list alone." if len(lists) == 1 else ""
    raise DataError(f"{path} holds one object, with the keys {list(document)[:20]}. {_EXPECTED}{hint}")


def _json_rows(file: IO[str], path: Path) -> Iterator[Cell]:
    filled = (line for line in file if line.strip())
    first, second = next(filled, None), next(filled, None)
    file.seek(0)
    number = 0
    try:
        if first and not (second and _is_json(first)):
            yield from _document_rows(_DECODER.decode(file.read()), path)
            return
        for number, line in enumerate(file, 1):  # noqa: B007
            if line.strip():
                yield _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {number or error.lineno}: not valid JSON ({error.msg}). {_EXPECTED}") from None


def file_rows(path: Path, names: Collection[str], sheet: str | None) -> Iterator[Cell]:
    """`names` are the columns that the user has asked for. JSON Lines and Parquet are read piece by piece."""

    def opened(mode: str, encoding: str | None = None) -> IO:
        return fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), mode, "infer", encoding)

    try:
        if _suffix(path) == ".parquet":
            yield from IterableDataset.from_parquet(str(path), batch_size=1000)
        elif _suffix(path) in WORKBOOKS:
            yield from workbook_rows(path, names, sheet)
        elif _suffix(path) in (".csv", ".tsv"):
            with opened("rb") as file:
                yield from csv_rows(file.read(), path, names)
        else:
            with opened("rb") as start, opened("rt", json.detect_encoding(start.read(4))) as file:
                yield from _json_rows(file, path)
    except EOFError:
        raise DataError(f"{path} ends too early. Copy or download it again.") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text, as JSON must be. Save it again with the encoding UTF-8.") from None


def _folder_files(folder: Path, split: str) -> list[Path]:
    files = sorted(f for f in folder.rglob("*") if _suffix(f) in SUFFIXES and not _is_hidden(f.relative_to(folder)))
    words = {file: {SPLIT_NAMES.get(w, w) for w in _words(str(file.relative_to(folder)))} for file in files}
    chosen = [file for file in files if words[file] >= {SPLIT_NAMES.get(word, word) for word in _words(split)}]
    if not chosen and split == "train":
        chosen = [file for file in files if words[file].isdisjoint(("test", "validation"))]
    names = [str(file.relative_to(folder)) for file in chosen or files]
    if len({(file.parent, _suffix(file)) for file in chosen}) != 1:
        raise DataError(f"It is not clear which of {names} in {folder} are the {split!r} split. Name a file itself.")
    notify(f"the {split} split of {folder} is {', '.join(names[:5])}{', ...' * (len(names) > 5)}")
    return chosen


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "~$")) for part in path.parts)  # Excel marks an open file with "~$".


def _words(text: str) -> list[str]:
    return re.findall("[a-z]+", text.lower())


def sources_of(source: str, split: str, name: str | None) -> list[Cell]:
    """Paths of files, or one dataset."""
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
