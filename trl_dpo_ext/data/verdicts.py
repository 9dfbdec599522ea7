"""Two answers and a column that says which is better, in a layout whose meaning only the user knows."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from .layouts import VERDICTS, plain_name, spelling
from .prompts import PROMPT_NAMES
from .turns import Cell, DataError, Row, strings

SAMPLE_ROWS = 1000
MOST_VALUES = 12
_SIDE = re.compile(r"(.*?)[ _-]?([ab012])")
_VERDICT_NAME = re.compile("winner|verdict|label|prefer|better|best|choice|chosen|vote|judg")


def checked(verdicts: Mapping[Cell, str], columns: Mapping[str, str]) -> dict[str, str]:
    if "verdict" in columns and not verdicts:
        raise DataError(
            "`columns` names a verdict column. Say what its values mean, as in verdicts={'A': 'first', ...}."
        )
    if wrong := {value: meaning for value, meaning in verdicts.items() if meaning not in VERDICTS}:
        raise DataError(f"`verdicts` has {wrong}. Each value must mean 'first', 'second' or 'tie'.")
    return {spelling(value): meaning for value, meaning in verdicts.items()}


def with_verdict(row: dict[str, Cell], verdicts: Mapping[str, str]) -> dict[str, Cell]:
    if missing := [name for name in ("first", "second", "verdict") if name not in row]:
        raise DataError(
            f"`verdicts` needs the columns {missing}. Give yours in `columns`, as in {{'first': 'a', ...}}."
        )
    if spelling(row["verdict"]) not in verdicts:
        raise DataError(f"its verdict {row['verdict']!r:.60} is not among {list(verdicts)}. Add it to `verdicts`.")
    return row | {"_verdict": verdicts[spelling(row["verdict"])]}


def _two_answers(row: Row) -> list[str]:
    """Columns such as `answer_a` and `answer_b`. If there are several such couples, the one with the most text."""
    couples = defaultdict(list)
    for name in row:
        if match := _SIDE.fullmatch(plain_name(name)):
            couples[match[1]].append(name)
    found = [sorted(names) for stem, names in couples.items() if len(names) == 2 and stem != "model"]
    return max(found, key=lambda names: sum(map(len, strings([row[name] for name in names]))), default=[])


def unknown_layout(rows: Iterable[Row], source: str = "path") -> DataError:
    """The error for data in no known layout, with the call that would read it."""
    sample = list(itertools.islice(rows, SAMPLE_ROWS))
    names, answers = list(sample[0]), _two_answers(sample[0])
    values = {name: sorted({spelling(row.get(name)) for row in sample}) for name in names if name not in answers}
    verdicts = [n for n in values if _VERDICT_NAME.search(plain_name(n)) and len(values[n]) <= MOST_VALUES]
    # A column for each side, such as `winner_a` and `winner_b`, cannot tell a tie by itself.
    if answers and verdicts and not _two_answers(dict.fromkeys(verdicts)):
        seen, columns = values[verdicts[0]], {"first": answers[0], "second": answers[1], "verdict": verdicts[0]}
        if not set(map(plain_name, names)) & set(PROMPT_NAMES):
            prose = [n for n in values if n not in verdicts and isinstance(sample[0][n], str) and " " in sample[0][n]]
            columns = {"prompt": prose[0]} | columns if prose else columns
        blanks = ", ".join(f"{value!r}: ..." for value in seen)
        return DataError(
            f"`{answers[0]}` and `{answers[1]}` look like two answers, and `{verdicts[0]}` like the verdict, with the "
            f"values {seen}. What they mean is not known. Replace each ... with 'first', 'second' or 'tie' in "
            f"load_preferences({source}, columns={columns}, verdicts={{{blanks}}}). On the command line, give the same "
            "as --columns first=NAME ... --verdicts first=VALUE ..."
        )
    if "label" in map(plain_name, names) and not answers:
        return DataError(
            f"The columns {names} hold single answers with a label, not pairs. DPO needs a chosen and a rejected "
            "answer to each prompt; for unpaired data use `trl.KTOTrainer`."
        )
    return DataError(
        f"Unknown layout, with the columns {names}. Expected `chosen` and `rejected`, or `completions` and `scores`. "
        "If one of your columns always holds the better answer, give `load_preferences` (or --columns) "
        "columns={'chosen': ..., 'rejected': ...}. If a column says which is better, give columns={'first': ..., "
        "'second': ..., 'verdict': ...} and `verdicts`."
    )
