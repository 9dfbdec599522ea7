"""Puts a row's prompt together from all the columns that hold a part of it."""

import json
import os
from collections.abc import Mapping

from .turns import Cell, DataError, Message, Row, Text, as_chat, from_json, is_missing, read_text, strings

# The first that a row has is its prompt.
PROMPT_NAMES = ("prompt", "conversations", "instruction", "question", "query", "input", "messages", "conversation")
SYSTEM_NAMES = ("system", "system_prompt", "system_message", "system_instruction")
HISTORY_NAMES = ("history", "chat_history")
CONTEXT_NAMES = (*SYSTEM_NAMES, *HISTORY_NAMES, "context", "input")
CHANCE_LENGTH = 20  # Characters.


def _said(turn: Message) -> list[Cell]:
    """Without what chat logs add to a turn, such as its id or time."""
    return [turn.get(key) for key in ("role", "content", "tool_calls", "reasoning_content", "thinking", "reasoning")]


def split_implicit_prompt(answers: list[Cell]) -> tuple[Cell, list[Cell]]:
    """The opening that all answers share is the prompt. Each answer keeps something, and a space before it."""
    shortest = min(map(len, answers))
    if isinstance(answers[0], str):
        cut = len(os.path.commonprefix(answers))
        if cut and (cut == shortest or answers[0][cut - 1] == " "):
            cut -= 1
    else:
        differing = (i for i in range(shortest) if any(_said(a[i]) != _said(answers[0][i]) for a in answers))
        cut = next(differing, shortest - 1)
    return answers[0][:cut], [answer[cut:] for answer in answers]


def are_whole_dialogues(answers: list[Text]) -> bool:
    return all(isinstance(a, list) and len(a) > 1 and a[0]["role"] != "assistant" for a in answers)


def quotes(answers: list[Cell], question: Cell) -> bool:
    """Whether the opening that all answers share has the question in it."""
    plain = all(isinstance(value, str) for value in (question, *answers))
    return plain and bool(question.strip()) and question.strip() in os.path.commonprefix(answers)


def repeat_a_sentence(answers: list[Cell], question: str) -> bool:
    """Answers that open with "2+2" or "Paris" may be answering. Those that open with a whole question repeat it."""
    is_sentence = question.rstrip().endswith(tuple("?.!:？。")) or len(question.split()) > 3
    return is_sentence and all(answer.lstrip().startswith(question.strip()) for answer in answers)


def prompt_name(row: Row) -> str | None:
    """In a mixture of sources, a row may leave a column empty that other rows use."""
    names = [name for name in PROMPT_NAMES if name in row]
    return next((name for name in names if name == "prompt" or _is_filled(row[name])), names[0] if names else None)


def _is_filled(value: Cell) -> bool:
    return not is_missing(value) and value not in ("", "[]", "{}", [], {})


def holds(whole: Cell, part: Cell) -> bool:
    text = "".join("".join(strings(whole)).split())
    return all("".join(piece.split()) in text for piece in strings(part))


def _is_there_already(name: str, value: Cell, prompt: Text) -> bool:
    turns = name in (*SYSTEM_NAMES, *HISTORY_NAMES) or _is_chat(value)
    pieces = (strings(value) if turns else None) or [_passage(value)]
    if name in SYSTEM_NAMES or sum(map(len, pieces)) >= CHANCE_LENGTH:
        return holds(prompt, pieces)
    # A word or two may be in the prompt by chance, unless they stand apart.
    lines = [line.strip() for piece in strings(prompt) for line in piece.splitlines()]
    return all(piece.strip() in lines for piece in pieces)


def context_of(row: Row, name: str | None, prompt: Text) -> dict[str, Cell]:
    """The columns beside the prompt's own, `name`, that add something to it."""
    filled = {other: row[other] for other in CONTEXT_NAMES if other in row and other != name and _is_filled(row[other])}
    if name == "instruction":  # Alpaca's input often repeats words of its instruction, and is meant all the same.
        return {o: value for o, value in filled.items() if o == "input" or not _is_there_already(o, value, prompt)}
    if "input" in filled and any(strings(prompt)) and holds(filled["input"], prompt):
        del filled["input"]  # The prompt once more, as some other model was given it.
    return {other: value for other, value in filled.items() if not _is_there_already(other, value, prompt)}


def refuse_second_prompt(row: Row, name: str, prompt: Text, answers: list[Text]) -> None:
    """Beside a column named `prompt`, a `question` is taken for its source, and a chat for an SFT copy."""
    others = ["instruction"] if name == "prompt" else [n for n in PROMPT_NAMES if n not in (name, *CONTEXT_NAMES)]
    for other in others:
        if other in row and not holds([prompt, answers], row[other]):
            raise DataError(
                f"both `{name}` and `{other}` could be the prompt, and they differ. Put all of it in a `prompt` "
                "column, and remove the other."
            )


def _history(value: Cell, name: str) -> list[Message]:
    """Messages, or pairs of a question and its answer."""
    value = from_json(value)
    if isinstance(value, str) and value.startswith(("[[", "[{", "[(")):
        raise DataError(f"`{name}` is {value!r:.60}, which is not JSON. Write it with `json.dumps`.")
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        value = [
            {"role": r, "content": said} for pair in value for r, said in zip(("user", "assistant"), pair, strict=True)
        ]
    return as_chat(read_text(value, name), "user")


def _passage(value: Cell) -> str:
    """Texts are joined, and any other structure is written as JSON."""
    parts = value.get("parts", [value]) if isinstance(value, dict) else value
    if isinstance(parts, list):
        texts = [
            part["text"] if isinstance(part, dict) and part.keys() - {"type"} == {"text"} else part for part in parts
        ]
        return (
            "\n\n".join(texts)
            if all(isinstance(t, str) for t in texts)
            else json.dumps(value, ensure_ascii=False, default=str)
        )
    return str(value)


def with_context(prompt: Text, context: Row) -> Text:
    """Context comes before the question and input after it. A system prompt or a history makes it a chat."""
    before: list[Message] = []
    for name, value in context.items():
        if name in SYSTEM_NAMES:
            before.append({"role": "system", "content": _passage(value)})
        elif name in HISTORY_NAMES or _is_chat(value):
            before += _history(value, name)
        else:
            turns = as_chat(prompt, "user")
            last = max((place for place, turn in enumerate(turns) if turn["role"] == "user"), default=None)
            if last is None or not isinstance(turns[last]["content"], str):
                raise DataError(
                    f"`{name}` belongs to the prompt, which has no user's text to join it to. Put it there."
                )
            parts = [turns[last]["content"], _passage(value)]
            joined = "\n\n".join(filter(None, parts if name == "input" else reversed(parts)))
            prompt = (
                joined
                if isinstance(prompt, str)
                else [*turns[:last], turns[last] | {"content": joined}, *turns[last + 1 :]]
            )
    if not before:
        return prompt
    if before[-1:] == as_chat(prompt, "user")[:1]:  # The history ends with the question itself.
        before = before[:-1]
    turns = before + as_chat(prompt, "user")
    opening = len(before) + (turns[len(before)]["role"] == "system")
    if len(system := [turn for turn in turns[:opening] if turn["role"] == "system"]) > 1:
        raise DataError("it has two system prompts that differ. Keep one, in the `system` column or in the chat.")
    return system + [turn for turn in turns[:opening] if turn["role"] != "system"] + turns[opening:]


def _is_chat(value: Cell) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, Mapping) and ("role" in turn or "from" in turn) for turn in value
    )
