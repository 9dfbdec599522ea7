"""Every layout against every chat template that TRL ships: a row arrives whole, or is refused with the cause."""

import json
import random
import re
from collections import Counter
from pathlib import Path

import pytest
import tiny
import trl
from jinja2 import TemplateError
from test_layouts import FILES, rows_of

from trl_dpo_ext.compat.templates import plain_renderer
from trl_dpo_ext.data.groups import group_from_row
from trl_dpo_ext.data.rows import read_row
from trl_dpo_ext.data.templates import render
from trl_dpo_ext.data.tokenize import tokenize_rows
from trl_dpo_ext.data.turns import DataError

TEMPLATES = {path.stem: path.read_text() for path in Path(trl.__file__).with_name("chat_templates").glob("*.jinja")}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "toolname",
            "description": "Picks.",
            "parameters": {
                "type": "object",
                "properties": {"x": {"type": "string", "description": "It."}},
                "required": ["x"],
            },
        },
    }
]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(word, as_text):
    arguments = json.dumps({"x": word}) if as_text else {"x": word}
    return turn(
        "assistant",
        None,
        tool_calls=[{"id": "abcdefghi", "type": "function", "function": {"name": "toolname", "arguments": arguments}}],
    )


def random_row(rng):
    """Each text is a word of its own. Those that the model writes begin with "Own", and all others with "Given"."""
    numbers = iter(range(100, 999))
    own, given = (lambda kind=kind: f"{kind}{next(numbers)}" for kind in ("Own", "Given"))
    tools = rng.random() < 0.4

    def answer():
        result = turn("tool", given(), tool_call_id="abcdefghi", name="toolname")
        kinds = [
            lambda: [turn(rng.choice(["assistant", "model"]), own())],
            lambda: [turn("assistant", [{"type": "text", "text": own()}])],
            lambda: [turn("assistant", f"<think>\n{own()}\n</think>\n\n{own()}")],
            lambda: [turn("assistant", own(), reasoning_content=own())],
            lambda: [turn("assistant", own()), turn("user", given()), turn("assistant", own())],
        ]
        calls = [
            lambda: [call(own(), rng.random() < 0.5)],
            lambda: [call(own(), True), result, turn("assistant", own())],
        ]
        return rng.choice(calls if tools else kinds)()

    prompt = [turn("system", given())] * rng.randint(0, 1)
    prompt += [turn("user", given()), turn("assistant", given())] * rng.randint(0, 1) + [turn("user", given())]
    return {"prompt": prompt, "chosen": answer(), "rejected": [turn("assistant", own())], "tools": TOOLS * tools}


def layout_rows():
    for file in FILES:
        text = json.dumps(rows_of(file)[0]).replace("Good apple.", "Own1").replace("Bad brick.", "Own2")
        yield json.loads(re.sub("Name a fruit.", "Given1", re.sub("Be brief.|You are a[a-z ]+.", "Given2", text)))


def words(text):
    return set(re.findall(r"(?:Own|Given)\d+", text))


def read(row, template):
    """For each answer, all of its sequence as text, and the scored part."""
    tokenizer = tiny._tokenizer()
    options = {"chat_template_kwargs": {"chat_template": TEMPLATES[template]}}
    group = group_from_row(tokenize_rows([read_row(row | options)], [0], tokenizer)[0], None)
    return [(tokenizer.decode(s), tokenizer.decode(s[at])) for s, at in zip(group.sequences, group.scored, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("template", sorted(TEMPLATES))
def test_a_row_arrives_whole_or_is_refused(template):
    rng, outcomes = random.Random(template), Counter()
    for row in [*layout_rows(), *(random_row(rng) for _ in range(12))]:
        try:
            whole, scored = ("\n".join(texts) for texts in zip(*read(row, template), strict=True))
        except DataError as error:
            assert re.match(r"Row 0: the chat template (drops|refuses|rewrites|writes)", str(error))
            outcomes["refused"] += 1
            continue
        expected = words(json.dumps(row))
        assert words(whole) == expected, row
        assert words(scored) == {word for word in expected if word.startswith("Own")}, row
        assert not re.search(r"""'type': 'text'|\\"x\\"|None""", scored), scored
        outcomes["whole"] += 1
    assert outcomes["whole"] >= 8, outcomes


@pytest.mark.parametrize("template", sorted(TEMPLATES))
def test_plain_chats_are_rendered_as_apply_chat_template_does(monkeypatch, template):
    tokenizer, chat = tiny._tokenizer(), [turn("user", "A"), turn("assistant", "B"), turn("user", "C")]
    monkeypatch.setattr(tokenizer, "chat_template", TEMPLATES[template])

    def outcome(write):
        try:
            return [write(chat[:2], False), write(chat, True)]
        except TemplateError as error:
            return str(error)

    assert outcome(plain_renderer(tokenizer)) == outcome(lambda *arguments: render(tokenizer, *arguments, [], {}))


ASK = {"prompt": [turn("user", "Hi?")], "rejected": [turn("assistant", "No")]}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "toolname", "arguments": {"x": "a"}}\n</tool_call>'),
        ("llama3_1", '{"name": "toolname", "parameters": {"x": "a"}}'),
    ],
)
def test_tool_calls_are_written_as_the_template_writes_them(template, expected):
    sharegpt = {"from": "function_call", "value": '{"name": "toolname", "arguments": {"x": "a"}}'}
    for answer in ([call("a", as_text=True)], sharegpt):
        assert read(ASK | {"chosen": answer, "tools": TOOLS}, template)[0][1].startswith(expected)


@pytest.mark.parametrize(
    ("template", "changes", "message"),
    [
        ("smollm2", {"chosen": [call("a", False)]}, "drops the assistant turn's tool call 'toolname' from an answer"),
        ("smollm2", {"chosen": "Yes", "tools": TOOLS}, "drops the tool 'toolname' in the prompt"),
        ("deepseek_r1_distill", {"chosen": "<think>\nHi?</think>Yes"}, r"drops the assistant turn's text 'Hi\?'"),
    ],
)
def test_what_a_template_drops_is_named(template, changes, message):
    with pytest.raises(DataError, match=message):
        read(ASK | changes, template)


def test_the_template_that_the_error_points_to_keeps_reasoning():
    assert "Hm." in read(ASK | {"chosen": "<think>\nHm.\n</think>\n\nYes"}, "deepseek_r1_distill_training")[0][1]


def test_reasoning_in_the_prompt_may_be_dropped_as_in_use():
    earlier = [turn("user", "A"), turn("assistant", "<think>\nHm.\n</think>\n\nB"), turn("user", "C")]
    assert "Hm." not in read(ASK | {"prompt": earlier, "chosen": "<b>Yes"}, "qwen3")[0][0]
