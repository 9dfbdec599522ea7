"""Each file in `layouts/` has two invented, model-written rows, in which "Good apple." is the better answer."""

import json
import re
from pathlib import Path

import pytest
import tiny
from datasets import Dataset

from trl_dpo_ext import load_preferences, write_report
from trl_dpo_ext.data.groups import group_from_row
from trl_dpo_ext.data.prepare import Limits, prepare
from trl_dpo_ext.data.turns import DataError

FILES = sorted(Path(__file__).with_name("layouts").glob("*.jsonl"))


def rows_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def write(rows):
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "pairs.jsonl"


def pair_of(data):
    """The first row's prompt, and the scored text of its better and its worse answer."""
    group = group_from_row(prepare(data, tiny.tokenizer(), Limits(None), "train")[0][0], None)
    decode, (pair,) = tiny.tokenizer().decode, group.pairs
    return decode(group.sequences[0][: group.scored[0][0]]), *(
        decode(group.sequences[a][group.scored[a]]) for a in pair
    )


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_layout_is_read_the_same_from_its_file_and_as_a_dataset(file):
    raw = Dataset.from_list(rows_of(file), on_mixed_types="use_json")
    prompt, better, worse = pair_of(load_preferences(file))
    call = '[{"type": "function", "function": {"name": "pick", "arguments": {"x": 1}}}]'
    assert (better, worse) == (f"{call if file.stem == 'lf_function_call' else 'Good apple.'}</s>", "Bad brick.</s>")
    assert prompt.count("Name a fruit.") == 1
    for system in re.findall("Be brief.|You are a[a-z ]+.", json.dumps(rows_of(file)[0])):
        assert prompt.startswith(f"<s>system\n{system}</s>")
    assert pair_of(raw) == (prompt, better, worse)
    assert pair_of(prepare(raw, tiny.tokenizer(), Limits(None), "train")[0]) == (prompt, better, worse)


def test_a_report_quotes_the_pairs_of_any_layout():
    table = tiny.build().score(Dataset.from_list(rows_of(FILES[0])))
    table = table.map(lambda _: {"margin": -1.0, "chosen_reward": -1.0})
    assert "Good apple." in write_report(table).html


@pytest.mark.parametrize(
    ("name", "column", "reversing", "tie"),
    [
        ("arena", "winner", "model_a", "tie (bothbad)"),
        ("shp", "labels", 1, None),
        ("summarize_from_feedback", "choice", 0, None),
        ("helpsteer2_pref", "preference_strength", -1, 0),
        ("helpsteer3", "overall_preference", -3, 0),
    ],
)
def test_the_verdict_decides_and_ties_are_counted(caplog, name, column, reversing, tie):
    row = rows_of(next(file for file in FILES if file.stem == name))[0]
    rows = [row | {column: reversing}, *([row | {column: tie}] if tie is not None else [])]
    data = load_preferences(write(rows))
    assert len(data) == 1 and pair_of(data)[1] == "Bad brick.</s>"
    assert ("1 ties are dropped, the first in rows [1]" in caplog.text) == (tie is not None)
    check = prepare(Dataset.from_list(rows), tiny.tokenizer(), Limits(None), "train")[1]
    assert check.findings()["dropped, as all scores are tied"].tolist() == [1] * (tie is not None)
    with pytest.raises(DataError, match=f"Row 0: `{column}` is 'maybe'"):
        load_preferences(write([row | {column: "maybe"}]))


def test_helpsteers_earlier_turns():
    row = rows_of(next(file for file in FILES if file.stem == "helpsteer2_pref"))[0]
    row["prompt"] = "Hi\n<extra_id_1>Assistant\nHello\n<extra_id_1>User\nName a fruit."
    turns = load_preferences(write([row]))[0]["prompt"]
    assert [tuple(turn.values()) for turn in turns] == [
        ("user", "Hi"),
        ("assistant", "Hello"),
        ("user", "Name a fruit."),
    ]


JUDGED = [{"task": "Say it", "response 1": "one", "response 2": "two", "label": label} for label in (0, 1, 2)]


def test_an_unknown_verdict_is_not_guessed_and_the_error_gives_the_call(caplog):
    with pytest.raises(DataError, match=r"the values \['0', '1', '2'\]") as stop:
        load_preferences(write(JUDGED))
    call = re.search(r"load_preferences\(.*?\}\)", str(stop.value))[0]
    with pytest.raises(DataError, match="must mean 'first', 'second' or 'tie'"):
        eval(call)
    for meaning in ("first", "second", "tie"):
        call = call.replace("...", repr(meaning), 1)
    assert [(row["prompt"], row["chosen"]) for row in eval(call)] == [("Say it", "one"), ("Say it", "two")]
    assert "1 ties are dropped" in caplog.text
    with pytest.raises(DataError, match="look like two answers"):
        tiny.build(data=Dataset.from_list(JUDGED))


def test_a_verdict_that_is_not_mapped_names_its_row():
    columns = {"prompt": "task", "first": "response 1", "second": "response 2", "verdict": "label"}
    with pytest.raises(DataError, match="Row 2: its verdict 2 is not among"):
        load_preferences(write(JUDGED), columns, verdicts={0: "first", 1: "second"})


@pytest.mark.parametrize(
    "row",
    [{"prompt": "Hi?", "chosen": "Yes", "rejected": "No"}, {"query": "Hi?", "chosen": "Hi? Yes", "rejected": "Hi? No"}],
)
def test_chat_makes_plain_strings_turns(row):
    assert pair_of(load_preferences(write([row]), chat=True)) == ("<s>user\nHi?</s><s>assistant\n", "Yes</s>", "No</s>")
