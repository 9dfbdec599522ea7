"""Writes a score table to a file."""

import csv
import json
from pathlib import Path

from datasets import Dataset

from ..data.cells import needs_text_mark

FORMATS = (".parquet", ".jsonl", ".csv")


def _cell(value: object) -> object:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return f"'{value}" if isinstance(value, str) and needs_text_mark(value) else value


def write_table(table: Dataset, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        table.to_parquet(path)
    elif path.suffix == ".jsonl":
        with path.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in table)
    else:
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(map(_cell, table.column_names))
            writer.writerows(map(_cell, row.values()) for row in table)
