"""Puts a row's prompt together from all the columns that hold a part of it."""

import os
from collections.abc import Mapping
from typing import Any

from .turns import DataError, Message, Row, Text, as_chat, content_of, from_json, is_missing, read_text, strings

# The first that a row has is its prompt.
PROMPT_NAMES = ("prompt", "conversations", "instruction", "question", "query", "input", "messages", "conversation")
SYSTEM_NAMES = ("system", "system_prompt", "system_message", "system_instruction")
HISTORY_NAMES = ("history", "chat_history")
CONTEXT_NAMES = (*SYSTEM_NAMES, *HISTORY_NAMES, "context", "input")


def split_implicit_prompt(answers: list[Any]) -> tuple[Any, list[Any]]:
    """The opening that all answers share is the prompt. Each answer keeps something, and a space before it."""
    shortest = min(map(len, answers))
    if isinstance(answers[0], str):
        cut = len(os.path.commonprefix(answers))
        if cut and (cut == shortest or answers[0][cut - 1] == " "):
            cut -= 1
    else:
        differing = (i for i in range(shortest) if any(answer[i] != answers[0][i] for answer in answers))
        cut = next(differing, shortest - 1)
    return answers[0][:cut], [answer[cut:] for answer in answers]


def are_whole_dialogues(answers: list[Text]) -> bool:
    return all(isinstance(a, list) and len(a) > 1 and a[0]["role"] != "assistant" for a in answers)


def quotes(answers: list[Any], question: Any) -> bool:
    """Whether the opening that all answers share has the question in it."""
    plain = all(isinstance(value, str) for value in (question, *answers))
    return plain and bool(question.strip()) and question.strip() in os.path.commonprefix(answers)


def is_sentence(text: str) -> bool:
    """Answers that open with "2+2" or "Paris" may be answering. Those that open with a whole question repeat it."""
    return text.rstrip().endswith(tuple("?.!:？。")) or len(text.split()) > 3


def prompt_name(row: Row) -> str | None:
    """In a mixture of sources, a row may leave a column empty that other rows use."""
    names = [name for name in PROMPT_NAMES if name in row]
    return next((name for name in names if name == "prompt" or _is_filled(row[name])), names[0] if names else None)


def _is_filled(value: Any) -> bool:
    return not is_missing(value) and value not in ("", [], {})


def _holds(whole: Any, part: Any) -> bool:
    text = "".join("".join(strings(whole)).split())
    return all("".join(piece.split()) in text for piece in strings(part))


def context_of(row: Row, name: str | None, prompt: Text) -> dict[str, Any]:
    """The columns beside the prompt's own, `name`, that add something to it."""
    filled = {other: row[other] for other in CONTEXT_NAMES if other in row and other != name and _is_filled(row[other])}
    # Alpaca's input is often a word of its instruction, and is meant all the same.
    return {
        other: value
        for other, value in filled.items()
        if (name, other) == ("instruction", "input") or not _holds(prompt, value if any(strings(value)) else str(value))
    }


def refuse_second_prompt(row: Row, name: str, prompt: Text, answers: list[Text]) -> None:
    for other in PROMPT_NAMES:
        texts = [] if other not in row or other == name or other in CONTEXT_NAMES else strings(row[other])
        # Beside a column named `prompt`, a single word is more likely a label or an id.
        if any(" " in text or name != "prompt" for text in texts) and not _holds([prompt, answers], texts):
            raise DataError(
                f"both `{name}` and `{other}` could be the prompt, and they differ. Put all of it in a `prompt` "
                "column, and remove the other."
            )


def _history(value: Any, name: str) -> list[Message]:
    """Messages, or pairs of a question and its answer."""
    value = from_json(value)
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        value = [
            {"role": r, "content": said} for pair in value for r, said in zip(("user", "assistant"), pair, strict=True)
        ]
    return as_chat(read_text(value, name), "user")


def _passage(value: Any, name: str) -> str:
    text = content_of([value], name) if isinstance(value, Mapping) and "text" in value else value
    return "\n\n".join(strings(text)) if isinstance(text, list | dict) else str(text)


def with_context(prompt: Text, context: Row) -> Text:
    """Context comes before the question and input after it. A system prompt or a history makes it a chat."""
    before: list[Message] = []
    for name, value in context.items():
        if name in SYSTEM_NAMES:
            before.append({"role": "system", "content": _passage(value, name)})
        elif name in HISTORY_NAMES or _is_chat(value):
            before += _history(value, name)
        else:
            turns = as_chat(prompt, "user")
            last = max((place for place, turn in enumerate(turns) if turn["role"] == "user"), default=None)
            if last is None or not isinstance(turns[last]["content"], str):
                raise DataError(
                    f"`{name}` belongs to the prompt, which has no user's text to join it to. Put it there."
                )
            parts = [turns[last]["content"], _passage(value, name)]
            joined = "\n\n".join(filter(None, parts if name == "input" else reversed(parts)))
            prompt = (
                joined
                if isinstance(prompt, str)
                else [*turns[:last], turns[last] | {"content": joined}, *turns[last + 1 :]]
            )
    if not before:
        return prompt
    turns = before + as_chat(prompt, "user")
    opening = len(before) + (turns[len(before)]["role"] == "system")
    if len(system := [turn for turn in turns[:opening] if turn["role"] == "system"]) > 1:
        raise DataError("it has two system prompts that differ. Keep one, in the `system` column or in the chat.")
    return system + [turn for turn in turns[:opening] if turn["role"] != "system"] + turns[opening:]


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, Mapping) and ("role" in turn or "from" in turn) for turn in value
    )
