import csv
import datetime
import gzip
import io
import json
from pathlib import Path

import openpyxl
import pytest
import tiny
from datasets import Dataset, DatasetDict

from trl_dpo_ext import load_preferences
from trl_dpo_ext.data import store
from trl_dpo_ext.data.load import hold_out
from trl_dpo_ext.data.prepare import Limits, prepare
from trl_dpo_ext.data.turns import DataError
from trl_dpo_ext.metrics.export import write_table

ROWS = [
    {"prompt": 'Größe, "genau"; wie?\nSag es', "chosen": "007", "rejected": "2024-01-02"},
    {"prompt": "Two?", "chosen": "1.50", "rejected": "2024-01-03"},
    {"prompt": "NA", "chosen": "null", "rejected": "2024-01-04"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(header=None, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header or list(ROWS[0]), *(row.values() for row in ROWS)])
    return text.getvalue()


def load(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_preferences(folder / name, **options)


FILES = {
    "plain.jsonl": LINES,
    "windows.jsonl": "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n"),
    "number.jsonl": LINES.replace('"1.50"', "1.50"),
    "lines.json": LINES,
    "array.json": "\ufeff" + json.dumps(ROWS, indent=2),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "plain.csv": as_csv(lineterminator="\n"),
    "excel.CSV": "\ufeff\r\n" + as_csv(["Prompt", "CHOSEN ", "Rejected"], delimiter=";") + ";;\r\n",
    "windows.csv": as_csv().encode("cp1252"),
    "unicode.csv": as_csv(delimiter="\t").encode("utf-16"),
    "titled.csv": "My pairs, of January; all\n\nsep=;\n" + as_csv(delimiter=";"),
    "powershell.jsonl": LINES.encode("utf-16"),
    "tabs.tsv": as_csv(delimiter="\t"),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name):
    assert load(tmp_path, name, FILES[name]).to_list() == ROWS


@pytest.mark.parametrize(("header", "chosen"), [("prompt, chosen, rejected", "a"), ("prompt,chosen,rejected", " a")])
def test_the_header_tells_whether_a_space_belongs_to_the_answer(tmp_path, header, chosen):
    assert load(tmp_path, "x.csv", f"{header}\nQ, a, b\n")[0]["chosen"] == chosen


def test_parquet_and_folders(tmp_path):
    Dataset.from_list(ROWS).to_parquet("data/train-0.parquet")
    Dataset.from_list(ROWS[:1]).to_parquet("data/test-0.parquet")
    DatasetDict(train=Dataset.from_list(ROWS), test=Dataset.from_list(ROWS[:1])).save_to_disk("saved")
    for source in ("data", "saved"):
        assert load_preferences(source).to_list() == ROWS
        assert load_preferences(source, split="test").to_list() == ROWS[:1]


@pytest.mark.parametrize(
    ("names", "read"),
    [(["training", "testing"], 1), (["data", "valid"], 1), (["train1", "test1"], 1), (["train", "train2", "dev"], 2)],
)
def test_a_folder_gives_all_training_files_and_no_others(tmp_path, names, read):
    for name in names:
        (tmp_path / f"{name}.jsonl").write_text(LINES)
    assert len(load_preferences(tmp_path)) == 3 * read
    (tmp_path / f"{names[0]}.csv").write_text(as_csv())
    with pytest.raises(DataError, match="not clear which"):
        load_preferences(tmp_path)


@pytest.mark.parametrize("chat", [False, True])
def test_a_score_table_in_csv_can_be_trained_on(tmp_path, chat):
    rows = [*ROWS, {"prompt": "=1+1", "chosen": "- two", "rejected": "'tis"}]
    if chat:
        rows = [{name: [{"role": "assistant", "content": text}] for name, text in row.items()} for row in rows]
    write_table(Dataset.from_list(rows).add_column("tie_tolerance", [0.0] * 4), tmp_path / "scores.csv")
    assert load_preferences("scores.csv").remove_columns("tie_tolerance").to_list() == rows


def test_text_beside_content_in_parts_stays_text(tmp_path):
    parts = [{"type": "thinking", "thinking": "a"}]
    answers = [[{"role": "assistant", "content": content}] for content in ("1.50", parts)]
    rows = [{"prompt": [{"role": "user", "content": "Go"}], "chosen": a, "rejected": a} for a in answers]
    assert list(load(tmp_path, "x.json", json.dumps(rows))) == rows


@pytest.mark.parametrize("batch", [1, 2, 100])
def test_values_come_back_as_they_were_however_rows_are_batched(tmp_path, monkeypatch, batch):
    monkeypatch.setattr(store, "BATCH", batch)
    said = {"role": "assistant", "content": "1.50"}
    extras = [
        {"note": None, "weight": 1, "tags": [], "meta": {"a": "007"}},
        {"note": "12", "weight": 0.5, "tags": ["1"], "meta": {"b": 2}},
        {"note": "x", "weight": 2, "tags": None, "meta": None},
    ]
    rows = [
        {"prompt": [{"role": "user", "content": "[1]"}], "chosen": [said | more], "rejected": [said]} | extra
        for extra, more in zip(extras, [{}, {}, {"reasoning_content": "null"}], strict=True)
    ]
    assert list(load(tmp_path, "x.json", json.dumps(rows))) == rows


def test_a_private_file_stays_private(tmp_path):
    data = load(tmp_path, "x.jsonl", LINES)
    tokenized, _ = prepare(data, tiny.tokenizer(), Limits(None), "train")
    for file in (data.cache_files[0]["filename"], tokenized.cache_files[0]["filename"]):
        assert Path(file).parent.stat().st_mode & 0o077 == 0
    assert Path(data.cache_files[0]["filename"]).stat().st_mode & 0o077 == 0


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


CELLS = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]


def test_a_workbook_with_a_title_a_margin_and_a_sheet_of_notes():
    pairs = [["My pairs", "January"], [], *([None, *row] for row in CELLS), []]
    assert load_preferences(workbook("x.xlsx", Notes=[["Read me"]], Pairs=pairs)).to_list() == ROWS


def test_a_workbooks_numbers_and_dates_are_read_as_they_show():
    path = workbook("x.xlsx", Pairs=[CELLS[0], ["Q", 7, 0.1 + 0.2], ["R", True, datetime.date(2024, 1, 2)]])
    assert [(row["chosen"], row["rejected"]) for row in load_preferences(path)] == [
        ("7", "0.3"),
        ("TRUE", "2024-01-02"),
    ]


def test_a_merged_prompt_belongs_to_each_of_its_rows():
    book = openpyxl.load_workbook(
        workbook("x.xlsx", Pairs=[[], [None, *CELLS[0]], [None, "Q", "a", "b"], [None, None, "c", "d"]])
    )
    book["Pairs"].merge_cells("B3:B4")
    book.save("x.xlsx")
    assert load_preferences("x.xlsx")["prompt"] == ["Q", "Q"]


def test_an_answer_that_is_json_stays_text(tmp_path):
    content = 'prompt,chosen,rejected,scores\nQ,"[{""role"": ""engineer""}]","[{""from"": ""LHR""}]",8/3\n'
    assert load(tmp_path, "x.csv", content)[0]["rejected"] == '[{"from": "LHR"}]'


def test_columns_that_join_the_prompt_are_named(tmp_path, caplog):
    load(tmp_path, "x.json", json.dumps([ROWS[1] | {"context": "Maths"}]))
    assert "the column `context` is added to the prompt in 1 rows" in caplog.text


def test_a_workbook_with_two_tables_asks_which():
    path = workbook("x.xlsx", A=CELLS, B=CELLS[:2])
    with pytest.raises(DataError, match=r"the sheets \['A', 'B'\]. Say which"):
        load_preferences(path)
    assert load_preferences(path, name="B").to_list() == ROWS[:1]


@pytest.mark.parametrize("fraction", [0.01, 0.25, 0.99])
def test_held_out_rows_share_no_prompt_with_the_rest(fraction):
    data = Dataset.from_list([{"prompt": f"Q{i % 40}", "chosen": str(i), "rejected": ""} for i in range(200)])
    train, held = hold_out(data, fraction)
    assert sorted(train["chosen"][:] + held["chosen"][:]) == sorted(data["chosen"])
    assert set(train["prompt"]).isdisjoint(held["prompt"])
    assert len(held) == {0.01: 5, 0.25: 50, 0.99: 195}[fraction]
    assert set(hold_out(data.shuffle(1), fraction)[1]["chosen"]) == set(held["chosen"])


def test_a_hub_id_goes_to_datasets(monkeypatch):
    hub = {("someone/pairs", None, "train_prefs"): Dataset.from_list(ROWS)}
    monkeypatch.setattr("trl_dpo_ext.data.files.load_dataset", lambda path, name, split: hub[path, name, split])
    assert load_preferences("someone/pairs", split="train_prefs").to_list() == ROWS


def test_columns_are_mapped_and_others_kept(tmp_path):
    content = json.dumps([{"q": "Hi", "j": "a", "k": "b", "id": 4}])
    data = load(tmp_path, "x.json", content, columns={"prompt": "q", "chosen": "j", "rejected": "k"})
    assert data.to_list() == [{"prompt": "Hi", "chosen": "a", "rejected": "b", "id": 4}]


def test_transcripts_become_chats(tmp_path):
    opening = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Well?\n\nAssistant:"
    (row,) = load(tmp_path, "x.jsonl", json.dumps({"chosen": opening + " Yes", "rejected": opening + " "}))
    assert [(turn["role"], turn["content"]) for turn in row["prompt"]] == [
        ("user", "Hi"),
        ("assistant", "Hello"),
        ("user", "Well?"),
    ]
    assert [row[side] for side in ("chosen", "rejected")] == [
        [{"role": "assistant", "content": text}] for text in ("Yes", "")
    ]


def test_tool_calls_keep_their_own_keys(tmp_path):
    def call(**arguments):
        return [
            {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        ]

    said = [{"role": "assistant", "content": "1.50"}]
    rows = [
        {"prompt": [{"role": "user", "content": "Go"}], "chosen": c, "rejected": said}
        for c in (said, call(a=1), call(b="2"))
    ]
    data = load(tmp_path, "x.json", json.dumps(rows))
    assert list(data) == rows
    tokens = prepare(data, tiny.tokenizer(), Limits(None), "train")[0][2]["chosen_ids"]
    assert tiny.tokenizer().decode(tokens) == '[{"function": {"name": "f", "arguments": {"b": "2"}}}]</s>'


def test_tokens_are_cached_until_the_file_changes(tmp_path, monkeypatch):
    def tokenized():
        return prepare(load_preferences("x.jsonl"), tiny.tokenizer(), Limits(None), "train")[0]

    (tmp_path / "x.jsonl").write_text(LINES)
    first = tokenized()
    with monkeypatch.context() as patch:
        patch.setattr("trl_dpo_ext.data.prepare.tokenize_rows", None)
        assert tokenized().to_list() == first.to_list()
    (tmp_path / "x.jsonl").write_text(LINES.replace("007", "0008"))
    assert tokenized()[0]["chosen"] == "0008"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.jsonl", LINES + '{"prompt": ', "line 4: not valid JSON"),
        ("x.jsonl", LINES + '{"prompt": "a", "chosen": "b"}', "Row 3: "),
        ("x.jsonl", LINES + '{"chosen": "b", "rejected": "c"}', "Rows 0 and 3 differ in layout"),
        ("x.jsonl", "", "no rows"),
        ("x.json", "[1]", "Row 0 is 1"),
        ("x.json", json.dumps({"data": ROWS}, indent=1), r"one object, with the keys \['data'\].*list of rows"),
        ("x.json", json.dumps({"data": ROWS}), "one object.*under 'data'"),
        ("x.json", '"pairs"', "the single value 'pairs'.*list of rows"),
        ("x.jsonl", LINES.encode("cp1252"), "not UTF-8"),
        (
            "x.csv",
            "prompt,chosen,rejected\n你好吗,很好谢谢你,我们明天再说".encode("gbk"),
            "Save it again as CSV in UTF-8",
        ),
        (
            "x.csv",
            "prompt,chosen,rejected\n日本の首都は？,東京,大阪".encode("shift_jis"),
            "Save it again as CSV in UTF-8",
        ),
        ("x.csv", "prompt,chosen,chosen\na,b,c", "a name of its own"),
        ("x.csv", as_csv() + "a,b,c,d\n", "line 6: 4 cells under 3"),
        ("x.csv", as_csv() + 'a,b,"c\n', "line 6"),
        ("x.csv", "chosen,rejected\n[{'role': 'user'}],b", "must be written as JSON"),
        ("x.jsonl.gz", gzip.compress(LINES.encode())[:-9], "ends too early"),
        ("x.xlsx", "PK", "cannot be read as a workbook"),
        ("x.docx", "PK", "unknown file type"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        load(tmp_path, name, content)


def test_a_csv_column_of_the_users_stays_text_whatever_its_name_ends_in():
    Path("pairs.csv").write_text("prompt,chosen,rejected,source_ids,ref_chosen_logps\nHi?,Yes,No,a1 b2,-1.5\n")
    row = load_preferences("pairs.csv")[0]
    assert (row["source_ids"], row["ref_chosen_logps"]) == ("a1 b2", -1.5)
