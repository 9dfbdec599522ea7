import pytest
import tiny
from datasets import Dataset
from test_prepare import CHAT, GOOD, PLAIN, prepared, turn

from trl_dpo_ext.data.check import JOINED, UNTEMPLATED
from trl_dpo_ext.data.turns import DataError


def test_the_check_counts_everything():
    rows = [
        PLAIN,
        PLAIN,
        PLAIN | {"chosen": "No", "rejected": "Yes"},
        {"prompt": "a", "chosen": "same", "rejected": "same"},
        {"prompt": "b", "chosen": "0123456789x", "rejected": "0123456789y"},
        PLAIN | {"prompt": "p" * 10},
    ]
    data, check = prepared(rows, max_length=10)
    assert data["_row"] == [0, 1, 2, 3, 4]
    assert {finding: found.tolist() for finding, found in check.findings(prepared(rows[3:4])[1]).items()} == {
        "dropped, as the prompt fills max_length": [5],
        "dropped, as prompt and answer are longer than max_length": [],
        "without their answers that are longer than max_length": [],
        "dropped, as all scores are tied": [],
        "cut at max_length": [4],
        "with an answer that lost its end token": [4],
        "with an empty prompt": [],
        "with an empty answer": [],
        "whose prompt ends in other tokens once an answer follows": [],
        JOINED: [],
        UNTEMPLATED: [0, 1, 2, 3, 4],
        "with identical answers": [3, 4],
        "contradicted by another row": [0, 1, 2],
        "repeating an earlier row": [1],
        "with a prompt that is also in the training data": [3],
    }
    # Of 3 * 13 + 12 + 20 tokens, 3 * 10 + 6 + 10 are distinct.
    assert (
        "5 of 6 rows kept, 5 pairs. The chosen answer is the longer in 40%. Sharing prefixes saves 35%" in check.text()
    )


def test_a_prompt_that_the_template_writes_differently_alone_is_counted():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template += "{% if add_generation_prompt %}(think){% endif %}"
    assert "1 whose prompt ends in other tokens" in prepared([CHAT], tokenizer=tokenizer)[1].text()


def test_blank_cells_are_counted():
    text = prepared([PLAIN, PLAIN | {"chosen": " "}, PLAIN | {"prompt": ""}])[1].text(row_numbers=5)
    assert "1 with an empty prompt: rows 2\n  1 with an empty answer: rows 1" in text


def test_the_trainer_prints_the_check(capsys):
    tiny.build(
        data=Dataset.from_list([PLAIN | {"prompt": "p" * 40 * (i < 49) + str(i)} for i in range(100)]), max_length=40
    )
    assert "49 dropped, as the prompt fills max_length" in capsys.readouterr().out


def test_only_text_outside_the_template_is_pointed_to_chat():
    templated = PLAIN | {"prompt": "<s>user\nHi?</s><s>assistant\n"}
    assert prepared([PLAIN, templated])[1].findings()[UNTEMPLATED].tolist() == [0]
    assert "chat=True" in prepared([PLAIN])[1].text() and "chat=True" not in prepared([CHAT])[1].text()
    bare = tiny.tokenizer()
    bare.chat_template = None
    assert "chat=True" not in prepared([PLAIN], tokenizer=bare)[1].text()


def test_an_answer_whose_scored_turn_is_cut_off_is_dropped():
    late = CHAT | {"chosen": [turn("user", "x" * 40), GOOD]}
    assert prepared([CHAT, late], max_length=40)[1].kept.tolist() == [True, False]


def test_lengths_and_the_max_length_that_keeps_99_percent():
    rows = [{"prompt": "pp", "chosen": "x" * i, "rejected": "y" * (i + 50)} for i in range(50)]
    assert [line.split() for line in prepared(rows, 20)[1].lengths().splitlines()[1:]] == [
        ["prompt", "2", "2", "2", "2"],
        ["answer", "50", "90", "99", "100"],
        ["prompt", "and", "answer", "52", "92", "101", "102"],
        "max_length=101 would keep 99% of the answers whole.".split(),  # noqa: SIM905
    ]


def test_a_stream_counts_what_it_drops(monkeypatch, caplog, capsys):
    monkeypatch.setattr("trl_dpo_ext.data.prepare.STREAM_SAMPLE", 20)
    rows = [PLAIN | {"prompt": "p" * (1 if i % 10 == 0 else 40)} for i in range(80)]
    tiny.build(data=Dataset.from_list(rows).to_iterable_dataset(), max_length=30, max_steps=2).train()
    printed = capsys.readouterr().out
    assert "2 of its first 20 rows kept" in printed and "18 dropped, as the prompt fills max_length" in printed
    assert "the train stream has dropped 38 of 43 rows so far" in caplog.text
    with pytest.raises(DataError, match="No row of the train dataset is left"):
        tiny.build(data=Dataset.from_list(rows[1:10]).to_iterable_dataset(), max_length=30)
