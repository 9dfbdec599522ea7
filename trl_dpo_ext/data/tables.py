"""Rows from CSV files and workbooks, as people save them."""

import csv
import datetime
import functools
import io
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import python_calamine
from bs4 import UnicodeDammit

from ..notices import notify
from .cells import needs_text_mark
from .layouts import LAYOUTS, plain_name
from .prompts import CONTEXT_NAMES, PROMPT_NAMES
from .turns import ROLES, Cell, DataError, from_json

JSON_COLUMNS = frozenset(
    {
        "prompt_ids", "chosen_ids", "rejected_ids", "completions_ids", "chosen_logps", "rejected_logps",
        "ref_chosen_logps", "ref_rejected_logps",
    }
)  # fmt: skip
KNOWN_NAMES = {*PROMPT_NAMES, *CONTEXT_NAMES, *JSON_COLUMNS}.union(*(layout.columns for layout in LAYOUTS.values()))
HEADER_WITHIN = 30  # Rows, for a title and notes above the column names.
_ROLES = "|".join(ROLES)
_CHAT = re.compile(rf"""(?is)\[\s*\{{.*?["'](role|from)["']\s*:\s*["']({_ROLES})["']""")

Cells = Sequence[str]
_notify_once = functools.cache(notify)  # A file is read more than once.


def _header(lines: Iterable[Cells], names: Collection[str]) -> tuple[int, int, int]:
    """Of the likeliest line of column names: how many of them are known, how many there are, and minus its number."""
    wanted, found = KNOWN_NAMES | set(map(plain_name, names)), [(0, 0, 0)]
    for number, cells in enumerate(itertools.islice(lines, HEADER_WITHIN)):
        filled = [plain_name(cell) for cell in cells if cell.strip()]
        if len(filled) > 1:
            found.append((len(wanted.intersection(filled)), len(filled), -number))
        elif filled and filled[0] in (*PROMPT_NAMES, *map(plain_name, names)):  # Prompts alone, to sample from.
            found.append((2, 1, -number))
    # Without a known name, a longer line further down is more likely a row than the header.
    return max(found) if max(found)[0] > 1 else max(found[:4], key=lambda line: line[1:])


def _cell(name: str, cell: str, columns: Collection[str]) -> Cell:
    """Cells are text, except chats, and in the columns that only make sense as numbers or lists."""
    ranked = plain_name(name) in ("completions", "scores") and "completions" in columns
    if (_CHAT.match(cell) and plain_name(name) in KNOWN_NAMES) or name in JSON_COLUMNS or ranked:
        try:
            return json.loads(cell)
        except json.JSONDecodeError:
            raise csv.Error(f"`{name}` must be written as JSON, but is {cell!r:.40}") from None
    if plain_name(name) in ("history", "answers", "summaries", "info") or _CHAT.match(cell):
        return from_json(cell)
    return cell[1:] if "tie_tolerance" in columns and cell.startswith("'") and needs_text_mark(cell[1:]) else cell


def _rows(lines: Iterator[Cells], skipped: int) -> Iterator[dict[str, Cell]]:
    header = next(itertools.islice(lines, skipped, None), [])
    names = [name.strip() for name in header]
    if len(set(filter(None, names))) < max(1, len(list(filter(None, names)))):
        raise csv.Error(f"each column needs a name of its own, but the names are {names}")
    columns, named = set(map(plain_name, names)), max(place for place, name in enumerate(names) if name) + 1
    for cells in (cells for cells in lines if any(cell.strip() for cell in cells) and cells != header):
        if len(cells) < named or any(cell.strip() for cell in cells[len(names) :]):
            raise csv.Error(f"{len(cells)} cells under {len(names)} column names")
        yield {name: _cell(name, cell, columns) for name, cell in zip(names, cells, strict=False) if name}


def csv_rows(content: bytes, path: Path, names: Collection[str]) -> Iterator[dict[str, Cell]]:
    """`names` are the columns that the user has asked for."""
    if not content:
        raise DataError(f"{path} is empty. Save it again.")
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    # Almost any bytes are valid Windows-1252, but no Western word has four accented letters in a row.
    western = encoding == "windows-1252" and not re.search("[À-ÿ]{4}", text)
    if decoded.contains_replacement_characters or not (encoding.startswith("utf") or western):
        raise DataError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it again as CSV in UTF-8.")
    if western:
        _notify_once(f"{path} is read as Windows-1252. If that is not its encoding, save it as CSV in UTF-8.")
    csv.field_size_limit(2**31 - 1)
    opening = text[:100_000].splitlines()
    headers = {separator: _header(csv.reader(opening, delimiter=separator), names) for separator in ",;\t|"}
    separator = max(headers, key=headers.__getitem__)
    skipped = -headers[separator][2]
    # A space before an answer is part of it, unless the header shows that one follows every separator.
    header = next(itertools.islice(csv.reader(opening, delimiter=separator), skipped, None), [])
    if len(header) == 1:  # With one column, no comma parts a cell.
        separator = "\0"
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:] if name)
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        yield from _rows(reader, skipped)
    except csv.Error as error:
        raise DataError(
            f"{path}, line {reader.line_num}: {error}. Give a line of column names, and put quotes around cells that "
            "hold a separator, a quote or a line break."
        ) from None


def _as_typed(value: Cell) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # All that a spreadsheet shows, and 7 for 7.0.
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _cells_of(sheet: python_calamine.CalamineSheet) -> list[list[Cell]]:
    """A cell that is merged over several rows belongs to each of them."""
    rows = sheet.to_python(skip_empty_area=False)
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or []:
        for row in rows[top + 1 : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]
    return rows


def workbook_rows(path: Path, names: Collection[str], sheet: str | None) -> Iterator[dict[str, Cell]]:
    try:
        with python_calamine.CalamineWorkbook.from_path(path) as book:
            cells = {name: _cells_of(book.get_sheet_by_name(name)) for name in book.sheet_names}
    except python_calamine.CalamineError as error:
        raise DataError(f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx or CSV.") from None
    sheets = {name: [list(map(_as_typed, row)) for row in rows] for name, rows in cells.items() if rows}
    headers = {name: _header(rows, names) for name, rows in sheets.items()}
    likely = [name for name in sheets if headers[name][0] > 1] or list(sheets)
    chosen = [sheet] if sheet in sheets else [] if sheet else likely
    if len(chosen) != 1:
        raise DataError(f"{path} has the sheets {list(sheets)}. Say which to read, with `name` or --dataset_config.")
    try:
        yield from _rows(iter(sheets[chosen[0]]), -headers[chosen[0]][2])
    except csv.Error as error:
        raise DataError(f"{path}, sheet {chosen[0]!r}: {error}.") from None
