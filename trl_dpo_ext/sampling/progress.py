"""Keeps the finished rows of a sampling job on disk, so that an interrupted one goes on where it stopped."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from ..types import Options

PROMPT_ROW = "prompt_row"


def _lines(rows: Iterable[Options]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


class Progress:
    """Until the job is done, its rows are in a file beside `output`, after a line with the job's `key`."""

    def __init__(self, output: Path, key: str) -> None:
        self.output, self.file = output, self.file_of(output)
        # A line without its end was torn.
        lines = self.file.read_bytes().split(b"\n")[:-1] if self.file.exists() else []
        header, *rows = [json.loads(line) for line in lines] or [{}]
        if rows and header != {"job": key}:
            raise FileExistsError(
                f"{self.file} holds the unfinished work of another model, judge, prompts or settings. Give the same "
                "again, or choose another output, or delete that file."
            )
        self.rows = {row[PROMPT_ROW]: row for row in rows}
        self._replace(self.file, [{"job": key}, *rows])

    @staticmethod
    def file_of(output: Path) -> Path:
        return output.with_name(f"{output.name}.unfinished")

    def _replace(self, file: Path, rows: list[Options]) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        new = file.with_name(f".{file.name}.{os.getpid()}")
        new.write_text(_lines(rows), encoding="utf-8")
        new.replace(file)

    def add(self, rows: list[Options]) -> None:
        with self.file.open("a", encoding="utf-8") as file:
            file.write(_lines(rows))
        self.rows |= {row[PROMPT_ROW]: row for row in rows}

    def finish(self) -> None:
        self._replace(self.output, [self.rows[number] for number in sorted(self.rows)])
        self.file.unlink()
