import json
import math
import re
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
from datasets import Dataset, DatasetDict

from trl_dpo_ext import load_preferences, sample_ranked

PROMPTS = ["Q0: a", "Q1: bcd?", "e", "Q3: fghij"]


def length(prompts, answers):
    return [len(answer.encode()) + answer.count("e") / 10 for answer in answers]


def writer(seed=0):
    """It writes a few letters, and often ends."""
    model = tiny.model(seed=seed)
    model.lm_head.bias = torch.nn.Parameter(torch.full((tiny.VOCABULARY,), -30.0))
    model.lm_head.bias.data[tiny.tokenizer().encode("abcde</s>")] = 0
    return model


def sample(prompts=PROMPTS, judge=length, model=None, **options):
    options = {"max_new_tokens": 5, "batch_size": 4, "processing_class": tiny.tokenizer()} | options
    return sample_ranked(model or writer(), prompts, judge, **options)


def test_rows_are_in_order_and_marked_where_cut_off():
    rows = sample()
    assert rows["prompt"][:] == PROMPTS and rows["prompt_row"][:] == [0, 1, 2, 3]
    assert {flag for row in rows for flag in row["cut_off"]} == {True, False}
    for row in rows:
        assert row["scores"] == length(None, row["completions"])
        assert row["cut_off"] == [len(answer) == 5 for answer in row["completions"]]
    assert sample().to_list() == rows.to_list() != sample(seed=1).to_list()


@pytest.mark.parametrize("temperature", [1.0, 0.3])
def test_answers_follow_the_models_distribution_despite_padding_and_its_settings(temperature):
    model, encode = writer(), tiny.tokenizer().encode
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0)
    rows = sample(
        ["e"] * 8 + ["Q3: fghij"], model=model, n=256, batch_size=4096, max_new_tokens=1, temperature=temperature
    )
    counts = Counter(answer for row in rows.select(range(8)) for answer in row["completions"])
    expected = (model(torch.tensor([encode("e")])).logits[0, -1] / temperature).softmax(0)[encode("abcde")]
    assert [counts[letter] / 2048 for letter in "abcde"] == pytest.approx(expected.tolist(), abs=0.035)


@pytest.mark.parametrize("chat", [False, True])
def test_rows_train_as_they_are_and_a_cut_answer_gets_no_end(chat):
    rows, model = sample(chat=chat), writer()
    trainer = tiny.build(model, data=rows)
    for row in trainer.train_dataset:
        for answer, ids, cut in zip(row["completions"], row["completions_ids"], row["cut_off"], strict=True):
            assert tiny.tokenizer().decode(ids) == (answer[0]["content"] if chat else answer) + "</s>" * (not cut)
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize("chat", [False, True])
def test_a_reward_model_judges_as_it_does_each_sequence_alone(chat):
    judge = tiny.reward_model()
    judge.save_pretrained("judge")
    tiny.tokenizer().save_pretrained("judge")
    for row in sample(judge="judge", chat=chat, batch_size=8):
        texts = [row["prompt"] + answer for answer in row["completions"]]
        texts = [
            tiny.tokenizer().apply_chat_template(t, tokenize=False).removesuffix("</s>") if chat else t for t in texts
        ]
        assert row["scores"] == pytest.approx([tiny.one_reward(judge, text).item() for text in texts], abs=1e-5)


def test_a_judge_may_change_what_it_is_given():
    def appending(prompts, answers):
        for prompt, answer in zip(prompts, answers, strict=True):
            prompt.append({"role": "assistant", "content": answer})
        return [length(None, [prompt[1]["content"]])[0] for prompt in prompts]

    assert sample(judge=appending, chat=True).to_list() == sample(chat=True).to_list()


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("one.jsonl", '{"prompt": "a, b"}\n', ["a, b"]),
        ("chat.jsonl", '{"prompt": [{"role": "user", "content": "a"}]}', [[{"role": "user", "content": "a"}]]),
        ("strings.json", '["a, b", "c"]', ["a, b", "c"]),
        ("strings.jsonl", '"a, b"\n"c"\n', ["a, b", "c"]),
        ("column.csv", 'prompt\na, b\n"c; d"\n', ["a, b", "c; d"]),
    ],
)
def test_files_of_prompts_alone(name, text, prompts):
    Path(name).write_text(text)
    assert sample(name)["prompt"][:] == prompts


def test_prompts_come_from_any_rows():
    user = lambda text: {"role": "user", "content": text}  # noqa: E731
    dialogue = [user("hi"), {"role": "assistant", "content": "an earlier answer"}]
    Path("prompts.csv").write_text("Question,topic\nhi,a\n")
    Path("lone.csv").write_text('prompt\n"hi"\n')
    for prompts in ([[user("hi")]], [{"messages": dialogue}], "prompts.csv", "lone.csv"):
        assert sample(prompts, chat=True)["prompt"][:] == [[user("hi")]]
    assert sample(tiny.pairs(2))["prompt"][:] == tiny.pairs(2)["prompt"][:]
    with_system = sample(Dataset.from_list([{"system": "Be kind.", "prompt": "hi"}]))
    assert with_system["prompt"][0] == [{"role": "system", "content": "Be kind."}, user("hi")]


@pytest.mark.parametrize("output", ["rows.jsonl", None])
def test_an_interrupted_job_goes_on_to_the_same_rows(output, caplog):
    asked = []

    def judge(prompts, answers):
        asked.append(prompts[0])
        if len(asked) == 3:
            raise KeyboardInterrupt
        return length(prompts, answers)

    with pytest.raises(KeyboardInterrupt):
        sample(judge=judge, output=output)
    output = re.search(r"2 finished rows are kept.* output (\S+)", caplog.text)[1]
    with open(f"{output}.unfinished", "a") as file:
        file.write('{"prompt": "torn')
    with pytest.raises(FileExistsError, match="another model"):
        sample(model=writer(1), output=output)
    rows = sample(judge=judge, output=output)
    assert len(asked) == 5 and rows.to_list() == sample().to_list() == load_preferences(output).to_list()
    assert [json.loads(line)["prompt"] for line in Path(output).read_text().splitlines()] == PROMPTS
    with pytest.raises(FileExistsError, match="exists"):
        sample(output=output)


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda: math.nan, "gave nan"),
        (lambda: None, "gave nan"),
        (lambda: 1 / 0, "ZeroDivision"),
        (lambda: "good", "good"),
    ],
)
def test_a_judge_that_fails_names_the_prompts_row(score, message):
    with pytest.raises(ValueError, match=f"Row 2: .*{message}"):
        sample(judge=lambda prompts, _: [score() if prompt == "e" else 1 for prompt in prompts], batch_size=16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 1}, "from 2 to 256"),
        ({"temperature": 0}, "above 0"),
        ({"output": "rows.csv"}, "end in .jsonl"),
        ({"prompts": []}, "no prompts"),
        ({"prompts": ["a", ""]}, "Row 1: the prompt is empty"),
        ({"prompts": [{"text": "a"}]}, "Row 0: none of its columns"),
        ({"prompts": ["a", [{"role": "user", "content": "b"}]]}, "only one is a chat"),
        ({"prompts": {"prompt": ["a"]}}, "is a dict"),
        ({"prompts": DatasetDict(train=Dataset.from_dict({"prompt": ["a"]}))}, "is a DatasetDict"),
        ({"prompts": pd.DataFrame({"prompt": ["a"]})}, "is a DataFrame"),
        ({"prompts": [{"prompt": "a", "images": ["cat.png"]}]}, "Row 0 has `images`"),
        ({"judge": lambda prompts, answers: dict(enumerate(answers))}, "returned a dict"),
        ({"judge": lambda prompts, answers: [1]}, "1 scores for 4 answers"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        sample(**options)
