"""Reads a row in any known layout as a `Preference`."""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from . import prompts
from .layouts import Found, RowLayout, layout_of, number, plain_name, plain_row
from .turns import (
    Cell,
    DataError,
    Preference,
    Row,
    Text,
    as_chat,
    from_json,
    read_text,
    speaker_of,
    strings,
    tool_names,
)
from .verdicts import unknown_layout

MAX_ROW_CHARACTERS = 2_000_000
MAX_ANSWERS = 256  # The pairs of a row grow with the square of this.


class Reading(NamedTuple):
    """What one row cannot tell, and so is settled for a whole dataset."""

    chat: bool = False  # Plain strings are turns of a chat.
    quoting: bool = False  # Text answers open with a copy of the question.


def survey(rows: Iterable[Row], chat: bool = False) -> Reading:
    """Every row counts alike, so their order does not matter. Usual layouts are settled by the first."""
    quoting = count = 0
    for row in map(plain_row, rows):
        if "prompt" in row and row.keys().isdisjoint((*prompts.SYSTEM_NAMES, *prompts.HISTORY_NAMES)):
            break
        try:
            found, name = _find(row)[0], prompts.prompt_name(row)
        except DataError:  # It is raised again, with the row's number, when the row is read.
            break
        if (
            found.prompt is not None
            or name is None
            or not all(isinstance(x, str | None) for x in (row[name], *found.answers))
        ):
            break
        count += 1
        quoting += name != "prompt" and prompts.quotes(found.answers, row[name])
        # If a system prompt makes one row a chat, so are those that lack one.
        chat = chat or not prompts.context_of(row, name, row[name] or "").keys() <= {"context", "input"}
    return Reading(chat, 2 * quoting > count)


def _find(row: Row) -> tuple[Found, RowLayout]:
    if (known := layout_of(row)) is None:
        raise unknown_layout([row])
    name, layout = known
    try:
        return layout.read(row), layout
    except DataError:
        raise
    except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
        raise DataError(
            f"its columns {list(layout.columns)} are those of the layout {name!r}, but their cells are not "
            f"({error!r}). Correct the row, or write it with `prompt`, `chosen` and `rejected`."
        ) from None


def _scores(found: Found, ranked: bool) -> list[float]:
    count = len(found.answers)
    if count > MAX_ANSWERS:
        raise DataError(f"it has {count:,} answers, and the limit is {MAX_ANSWERS}. Split it into several rows.")
    if not isinstance(found.scores, list | tuple) or len(found.scores) != count:
        raise DataError(f"`scores` must be a list with one number for each of the {count} `completions`.")
    if not ranked and count != 2:
        raise DataError(f"it has {count} answers, where its layout has two. Give it as `completions` and `scores`.")
    return [number(score, "scores") for score in found.scores]


def _prompt_and_answers(
    row: Row, found: Found, answers: list[Text], reading: Reading
) -> tuple[Text, list[Text], list[str]]:
    name = None if found.prompt is not None else prompts.prompt_name(row)
    given = row[name] if name else found.prompt
    texts = all(isinstance(answer, str) for answer in answers)
    quoted = name not in (None, "prompt") and prompts.quotes(answers, given)
    quoted = quoted and (reading.quoting or (not reading.chat and prompts.repeat_a_sentence(answers, given)))
    if prompts.are_whole_dialogues(answers) and not (name == "prompt" and isinstance(given, list)):
        prompt, answers = prompts.split_implicit_prompt(answers)
        if name == "prompt" and not prompts.holds([prompt, answers], given):
            raise DataError("its `prompt` has text that its dialogues lack. Put that in them, or remove the column.")
        name = None
    elif quoted and reading.chat:
        prompt, answers = given, [str(answer).removeprefix(given).lstrip() for answer in answers]
    elif quoted or (name is None and given is None):
        if texts and reading.chat:
            raise DataError("`chat=True` needs a `prompt` column, since text does not show where the user's turn ends.")
        prompt, answers = prompts.split_implicit_prompt(
            answers if texts else [as_chat(a, "assistant") for a in answers]
        )
        _refuse_overlooked_prompt(row, prompt)
    else:
        prompt = read_text(given, name or "prompt")
        if isinstance(prompt, list) and name != "prompt" and prompt[-1:] == as_chat(answers[0], "assistant"):
            prompt = prompt[:-1]  # A column of messages that is there for supervised tuning, with the chosen answer.
        if name:
            prompts.refuse_second_prompt(row, name, prompt, answers)
    context = prompts.context_of(row, name, prompt)
    return prompts.with_context(prompt, context), answers, list(context)


def _refuse_overlooked_prompt(row: Row, prompt: Text) -> None:
    prose = [name for name, value in row.items() if isinstance(value, str) and " " in value]
    if prose and not prompt:
        raise DataError(
            f"it has no prompt, and the answers share none. If it is in one of {prose}, rename that column to "
            "`prompt`. To train without a prompt, add an empty `prompt` column."
        )


def _as_chats(prompt: Text, answers: list[Text]) -> tuple[Text, list[Text]]:
    """Answers that hold the whole dialogue lose their copy of the prompt."""
    turns, chats = as_chat(prompt, "user"), [as_chat(answer, "assistant") for answer in answers]
    if not turns:
        raise DataError("the chat has no prompt, and the answers share no opening turn. Add a `prompt`.")
    for opening in (turns, [turn for turn in turns if turn["role"] != "system"]):
        chats = [c[len(opening) :] if len(c) > len(opening) and c[: len(opening)] == opening else c for c in chats]
    for chat in chats:
        speaker_of(chat)
    return turns, list(chats)


def _tools(row: Row) -> list[Cell]:
    tools = row["input"].get("tools") if isinstance(row.get("input"), Mapping) else row.get("tools")
    try:
        tools = json.loads(tools) if isinstance(tools, str) and tools.strip() else tools
    except json.JSONDecodeError as error:
        raise DataError(f"`tools` is not valid JSON ({error}). Give a list of tool schemas.") from None
    return [tools] if tools and isinstance(tools, Mapping) else list(tools or [])


def read_row(raw: Row, reading: Reading = Reading()) -> Preference:  # noqa: B008
    row = plain_row(raw)
    found, (used, _, ranked) = _find(row)
    scores = _scores(found, ranked)
    if not scores:  # A prompt without answers says no more than a tie does.
        found, scores = found._replace(answers=[""]), [0.0]
    names = used if len(used) == 2 and not ranked and found.prompt is None else ["an answer"] * len(scores)
    answers = [read_text(value, name) for value, name in zip(found.answers, names, strict=True)]
    if [] in answers:
        raise DataError("an answer is an empty list of messages. Fill it in or remove the row.")
    rest = {name: value for name, value in row.items() if name not in used}
    prompt, answers, joined = _prompt_and_answers(rest, found, answers, reading)
    if sum(map(len, strings([prompt, answers]))) > MAX_ROW_CHARACTERS:
        raise DataError(f"it is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it.")
    tools, name = _tools(rest), prompts.prompt_name(rest)
    # Alpaca's and Orca's columns only mean something in a chat.
    chat = reading.chat or (name != "prompt" and name is not None and (name == "instruction" or "system" in rest))
    if chat or not all(isinstance(text, str) for text in (prompt, *answers)):
        prompt, answers = _as_chats(prompt, answers)
    elif not all(name in prompt for name in tool_names(tools)):
        raise DataError("it has `tools`, which only a chat can show the model. Use `chat=True`, or remove the column.")
    if not ranked and scores[1] > scores[0]:
        answers, scores = answers[::-1], scores[::-1]
    options = from_json(rest.get("chat_template_kwargs")) or {}
    return Preference(prompt, answers, scores, ranked, tools, options, joined)


def read_numbered(raw: Row, index: int, reading: Reading) -> Preference:
    try:
        return read_row(raw, reading)
    except DataError as error:
        raise DataError(f"Row {index}: {error}") from None


def prompt_of(raw: Row, index: int, chat: bool) -> Preference:
    """The prompt of a row that need not have answers. A dialogue that ends with the model's turn loses that turn."""
    row = plain_row(raw)
    if layout_of(row) is None:
        if prompts.prompt_name(row) is None:
            raise DataError(
                f"Row {index}: none of its columns {list(raw)} is a prompt. Name one `prompt` (--columns prompt=NAME)."
            )
        row |= {"chosen": "a", "rejected": "b"}
    read = read_numbered(row, index, Reading(chat))
    while isinstance(read.prompt, list) and read.prompt and read.prompt[-1]["role"] == "assistant":
        read.prompt = read.prompt[:-1]
    return read


def other_columns(raw: Row) -> dict[str, Cell]:
    """Those that `read_row` has no use for."""
    known = layout_of(plain_row(raw))
    used = {*(known[1].columns if known else ()), *prompts.CONTEXT_NAMES, "tools", "chat_template_kwargs"}
    used |= {"prompt"} if "prompt" in map(plain_name, raw) else set(prompts.PROMPT_NAMES)
    return {name: value for name, value in raw.items() if plain_name(name) not in used}
