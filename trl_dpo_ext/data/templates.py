"""Renders a chat, and makes sure that the template kept all of it."""

import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, cast

from jinja2 import TemplateError
from transformers import ProcessorMixin
from trl.data_utils import prepare_multimodal_messages

from ..compat.templates import Renderer
from ..types import Options, Processor
from .turns import Cell, DataError, Message, Preference, strings, tool_names

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Templates act on these, and may move or remove them.
_SWITCHES = re.compile(r"</?think>|/no_think|/nothink|/think|/system_override|</?tool_response>")
_REMEDY = (
    "Use a template that has a place for it (`trl.chat_template_utils.get_training_chat_template(tokenizer)` keeps "
    "reasoning), or take it out of the row."
)


class Rendered(NamedTuple):
    row: Preference  # In the form that the template took.
    prompt: str
    sequences: list[str]  # The prompt with each answer.


def render(processor: Processor, chat: list[Message], as_prompt: bool, tools: list[Cell], options: Options) -> str:
    if not (processor.chat_template or options.get("chat_template")):
        raise DataError(
            "it is a chat, and the tokenizer has no chat template. Set `tokenizer.chat_template`, or give `prompt`, "
            "`chosen` and `rejected` as strings."
        )
    chat = prepare_multimodal_messages(chat) if isinstance(processor, ProcessorMixin) else chat
    options = {"tools": tools or None, **options, "add_generation_prompt": as_prompt}
    return cast(str, processor.apply_chat_template(chat, tokenize=False, **options))


# Templates disagree on how a chat is written. Each of these says the same in another way.


def _each_turn(change: Callable[[Message], Message]) -> Callable[[Preference], Preference]:
    def changed(row: Preference) -> Preference:
        prompt, *answers = ([change(turn) for turn in chat] for chat in (row.prompt, *row.answers))  # type: ignore[arg-type]
        return replace(row, prompt=prompt, answers=list(answers))

    return changed


def _nested(entry: Cell) -> Cell:
    if not isinstance(entry, dict):
        return entry
    if "function" in entry:
        return {"type": "function", **entry}
    return {"type": "function", "function": entry} | {key: entry[key] for key in ("id",) if key in entry}


def _nested_tools(row: Preference) -> Preference:
    def nest(turn: Message) -> Message:
        return turn | {"tool_calls": list(map(_nested, turn["tool_calls"]))} if "tool_calls" in turn else turn

    return replace(_each_turn(nest)(row), tools=list(map(_nested, row.tools)))


def _arguments_as_text(turn: Message) -> Message:
    def written(call: dict[str, Cell]) -> dict[str, Cell]:
        if "function" in call:
            return call | {"function": written(call["function"])}
        text = call["arguments"]
        return call | {"arguments": text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)}

    return turn | {"tool_calls": list(map(written, turn["tool_calls"]))} if "tool_calls" in turn else turn


def _no_content_beside_calls(turn: Message) -> Message:
    return turn | {"content": None} if "tool_calls" in turn and not turn["content"] else turn


def _content_in_parts(turn: Message) -> Message:
    return turn | {"content": [{"type": "text", "text": turn["content"]}]} if isinstance(turn["content"], str) else turn


OTHER_FORMS = [_nested_tools, *map(_each_turn, (_arguments_as_text, _no_content_beside_calls, _content_in_parts))]


def _forms(row: Preference) -> Iterator[Preference]:
    """The row as it is, then with ever more changes."""
    yield row
    changes = [change for change in OTHER_FORMS if change(row) != row]
    for count in range(1, len(changes) + 1):
        for chosen in itertools.combinations(changes, count):
            yield functools.reduce(lambda form, change: change(form), chosen, row)


def _pieces(turn: Message, in_prompt: bool) -> Iterator[tuple[str, str]]:
    """What a turn says, in pieces that a template keeps together, and what each is.

    Reasoning in the prompt's turns is left out: templates drop it on purpose, also when the model is in use.
    """
    texts = [("text", text) for text in strings(turn["content"])]
    if in_prompt and turn["role"] == "assistant":
        texts = [(kind, text.rpartition("</think>")[2]) for kind, text in texts]
    elif len(turn) > 2:
        texts += [("reasoning", text) for key in REASONING_KEYS for text in strings(turn.get(key))]
    for call in turn.get("tool_calls", ()):
        function = call.get("function", call)
        texts += [("tool call", text) for text in strings([function["name"], function["arguments"]])]
    for kind, text in texts:
        for piece in filter(None, map(str.strip, _SWITCHES.split(text))):
            yield f"{turn['role']} turn's {kind}", piece


def _is_in(piece: str, text: str) -> bool:
    """As it is, or escaped as JSON, or with other white space."""
    if piece in text:
        return True
    squeezed = "".join(text.split())
    spellings = piece, *(json.dumps(piece, ensure_ascii=only)[1:-1] for only in (False, True)), repr(piece)[1:-1]
    return any("".join(spelling.split()) in squeezed for spelling in spellings)


def _check(row: Preference, answer: list[Message], prompt: str, whole: str) -> None:
    cut = len(prompt) if whole.startswith(prompt) else len(os.path.commonprefix([prompt, whole]))
    asked: list[Message] = row.prompt  # type: ignore[assignment]
    before = [("tool", name) for name in tool_names(row.tools)] + [p for turn in asked for p in _pieces(turn, True)]
    for what, piece in before:
        if not _is_in(piece, whole[:cut]):
            fate = "writes differently, once an answer follows," if _is_in(piece, prompt) else "drops"
            raise DataError(f"the chat template {fate} the {what} {piece!r:.50} in the prompt. {_REMEDY}")
    for what, piece in (piece for turn in answer for piece in _pieces(turn, False)):
        # The prompt's rendering may end with the answer's first character by chance, as in "<think>" and "<b>".
        if not _is_in(piece, whole[cut if cut == len(prompt) else max(cut - len(piece), 0) :]):
            raise DataError(f"the chat template drops the {what} {piece!r:.50} from an answer. {_REMEDY}")
    for turn in (*asked, *answer):
        parts = turn["content"]
        if isinstance(parts, list) and turn["role"] != "tool" and (repr(parts) in whole or json.dumps(parts) in whole):
            raise DataError("the chat template writes a list of parts as code. Give each turn's `content` as a string.")


def _renderer(processor: Processor, row: Preference, chats: list[Cell], plain: Renderer | None) -> Renderer:
    simple = all(len(turn) == 2 and isinstance(turn["content"], str) for chat in chats for turn in chat)
    if plain and simple and not (row.tools or row.template_options):
        return plain
    return lambda chat, as_prompt: render(processor, chat, as_prompt, row.tools, row.template_options)


def render_row(processor: Processor, row: Preference, plain: Renderer | None = None) -> Rendered:
    """In the first form of the row that the template renders whole."""
    losses: list[DataError] = []
    refusals: list[DataError] = []
    for form in _forms(row):
        try:
            chats: list[Cell] = [form.prompt, *form.answers]
            write = _renderer(processor, form, chats, plain)
            prompt, sequences = write(chats[0], True), [write(chats[0] + answer, False) for answer in chats[1:]]
            for answer, whole in zip(chats[1:], sequences, strict=True):
                _check(form, answer, prompt, whole)
            return Rendered(form, prompt, sequences)
        except DataError as error:
            losses.append(error)
        except (TemplateError, TypeError, ValueError, KeyError, AttributeError) as error:
            refusals.append(DataError(f"the chat template refuses it ({error}). Fix or remove it."))
    raise [*losses, *refusals][0]


def user_turn_end(processor: Processor) -> str | None:
    """What the template writes after a user's turn. Text that lacks it is not in the model's chat format."""
    try:
        text = render(processor, [{"role": "user", "content": "\0"}], True, [], {})
    except (TemplateError, TypeError, ValueError):
        return None
    return next(iter(re.findall(r"\S+?[>\]:]|\S+", text.partition("\0")[2])), None)
