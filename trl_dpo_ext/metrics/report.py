"""`write_report`: a score table as one offline HTML page."""

import html
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd
from datasets import Dataset

from ..data.rows import read_row
from ..data.turns import Cell, DataError, Row
from . import plots
from .table import COMMON_COLUMNS, SAMPLES_FILE, score_columns, table_metrics, tied_margins

MAX_GROUPS, DISPUTED, MAX_TEXT = 20, 25, 1500


@dataclass
class Report:
    """The page. It shows inline as the last value of a notebook cell."""

    html: str
    path: Path | None

    def _repr_html_(self) -> str:
        return f'<iframe sandbox srcdoc="{html.escape(self.html)}" style="width:100%;height:900px;border:0"></iframe>'

    def __repr__(self) -> str:
        return f"Report({self.path})"


def _as_text(value: Cell, keep_end: bool = False) -> str:
    if isinstance(value, list):
        value = "\n\n".join(
            (f"{turn['role']}: " if len(value) > 1 else "") + str(turn.get("content") or turn.get("tool_calls") or "")
            for turn in value
        )
    if len(value) <= MAX_TEXT:
        return value
    return "… " + value[-MAX_TEXT:] if keep_end else value[:MAX_TEXT] + " …"


def _disputed_pair(row: dict[str, Cell]) -> dict[str, Cell]:
    try:
        texts = read_row(row).as_row()
    except DataError:  # The table has tokens only.
        return {"scores": row}
    if "completions" in texts:
        texts |= {side: texts["completions"][int(row[f"{side}_index"])] for side in ("chosen", "rejected")}
    return {
        "scores": row,
        **{name: _as_text(texts[name], name == "prompt") for name in ("prompt", "chosen", "rejected")},
    }


def _breakdown(table: Dataset, name: str, columns: Mapping[str, np.ndarray]) -> list[dict[str, Cell]]:
    """By value for the most frequent values, or by quintile for numbers with many values."""
    values = table[name].to_pandas()
    if not isinstance(next(iter(values.dropna()), ""), str | int | float | bool | np.generic):
        values = pd.Series(map(str, table[name].to_pylist()))
    if pd.api.types.is_numeric_dtype(values) and values.nunique() > MAX_GROUPS:
        values = pd.qcut(values, 5, duplicates="drop")
    codes, labels = pd.factorize(values, sort=True, use_na_sentinel=False)
    frequent = np.sort(np.argsort(-np.bincount(codes), kind="stable")[:MAX_GROUPS])
    groups = [("(missing)" if pd.isna(labels[code]) else str(labels[code])[:120], codes == code) for code in frequent]
    if len(labels) > MAX_GROUPS:
        groups.append((f"({len(labels) - MAX_GROUPS:,} other values)", ~np.isin(codes, frequent)))
    return [
        {"label": label, "pairs": rows.sum(), "margin": columns["margin"][rows].mean()}
        | table_metrics({name: values[rows] for name, values in columns.items()})
        for label, rows in groups
    ]


Log = str | Path | Sequence[Row]  # A folder, its trainer_state.json, or the log history.


def _read_log(log: Log | None) -> list[Row]:
    if isinstance(log, str | Path):
        path = Path(log, "trainer_state.json") if Path(log).is_dir() else Path(log)
        if Path(log).is_dir() and not path.exists():  # `save_model` alone writes none.
            return []
        return json.loads(path.read_text(encoding="utf-8"))["log_history"]
    return list(log or [])


def _numbers(values: np.ndarray, name: str) -> np.ndarray:
    """From a CSV file they come as text."""
    whole = name in ("row", "prompt_id") or name.endswith("_tokens")
    try:
        return values.astype(np.int64 if whole else np.float64) if values.dtype == object else values
    except (TypeError, ValueError) as error:
        raise ValueError(f"The table's column `{name}` must hold numbers ({error}). Score the data again.") from None


def _latest_samples(log: Log | None) -> list[dict[str, Cell]]:
    """The answers that `SampleAnswersCallback` left in a run's folder: each prompt's first, and its last."""
    file = Path(log, SAMPLES_FILE) if isinstance(log, str | Path) else None
    lines = file.read_text(encoding="utf-8").split("\n") if file and file.exists() else []
    by_prompt: dict[str, list[dict[str, Cell]]] = {}
    for row in map(json.loads, filter(None, lines)):
        by_prompt.setdefault(_as_text(row["prompt"], True), []).append(row)
    return [{"prompt": text, "rows": rows[:1] + rows[1:][-1:]} for text, rows in by_prompt.items()][:DISPUTED]


def write_report(
    table: Dataset, path: str | Path | None = None, log: Log | None = None, by: str | Sequence[str] | None = None
) -> Report:
    """Turn a score table into one HTML page that needs no network.

    Args:
        table: From `DPOTrainer.score` or `score_pairs`.
        path: Where to save the page. Without it, the page is only returned.
        log: `trainer.state.log_history`, or a run's folder, for the rewards over training. From a folder, its
            sampled answers are shown too.
        by: Columns to break the results down by.
    """
    names = [by] if isinstance(by, str) else list(by or [])
    if missing := [name for name in (*COMMON_COLUMNS, *names) if name not in table.column_names]:
        raise ValueError(f"The table lacks the columns {missing}; it has {table.column_names}. Pass a score table.")
    own = score_columns(table.column_names)
    numbers = table.select_columns(list(dict.fromkeys([*own, *names]))).with_format("arrow")[:]
    columns = {name: _numbers(numbers[name].to_numpy(), name) for name in own}
    metrics, margins = table_metrics(columns), tied_margins(columns)
    charts = {
        "Reliability": plots.render(plots.reliability_diagram, margins),
        "Margins": plots.render(plots.margin_histogram, margins),
        "Margin against length": plots.render(
            plots.margin_by_length, margins, columns["chosen_tokens"] - columns["rejected_tokens"]
        ),
    }
    history = _read_log(log)
    if any(name.endswith("rewards/chosen") for entry in history for name in entry):
        charts["Rewards over training"] = plots.render(plots.reward_curves, history)
    worst = np.argsort(margins, kind="stable")[: min(DISPUTED, (margins < 0).sum())]
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    page = templates.get_template("page.html").render(
        pairs=len(table),
        prompts=len(np.unique(columns["prompt_id"])),
        m=metrics,
        charts=charts,
        breakdowns={name: _breakdown(numbers, name, columns) for name in names},
        disputed=[
            _disputed_pair(table.with_format(None)[int(at)] | {n: v[at] for n, v in columns.items()}) for at in worst
        ],
        samples=_latest_samples(log),
        against=int((margins < 0).sum()),
    )
    if path is not None:
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    return Report(page, path)
