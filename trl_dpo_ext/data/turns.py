"""The one form that every row is read into, and the reading of its turns."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Cell = Any  # What a user's file holds, until it is checked: text, a number, None, or lists and objects of those.
Message = dict[str, Cell]
Text = str | list[Message]
Row = Mapping[str, Cell]

ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatbot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
    "system": "system",
}
# Any other role in an answer is a part that the model plays.
NOT_THE_MODEL = frozenset({"user", "system", "developer", "tool", "ipython", "environment"})


class DataError(ValueError):
    """A fault in the user's data. The message gives the cause and the remedy."""


@dataclass
class Preference:
    """A prompt, with any system turn first, and its answers. Either all of them are text, or all are chats."""

    prompt: Text
    answers: list[Text]
    scores: list[float]  # Higher is better. A pair has its chosen answer first.
    ranked: bool = False
    tools: list[Cell] = field(default_factory=list)
    template_options: dict[str, Cell] = field(default_factory=dict)
    joined: list[str] = field(default_factory=list)  # The columns that were added to the prompt.

    @property
    def tied(self) -> bool:
        return len(set(self.scores)) < 2

    def as_row(self) -> dict[str, Cell]:
        """In TRL's layout."""
        answers = [self.answers, self.scores] if self.ranked else self.answers
        names = ("completions", "scores") if self.ranked else ("chosen", "rejected")
        options = {"tools": self.tools and json.dumps(self.tools), "chat_template_kwargs": self.template_options}
        row = {"prompt": self.prompt, **dict(zip(names, answers, strict=True))}
        return row | {name: value for name, value in options.items() if value}


def is_missing(value: Cell) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def from_json(value: Cell) -> Cell:
    """A list or an object that is written as JSON text. Anything else comes back as it is."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        return value
    return parsed if isinstance(parsed, list | dict) else value


def strings(value: Cell) -> list[str]:
    """Every text inside a value, without the labels of turns and parts."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "from", "type")]
    texts: list[str] = []
    for item in value if isinstance(value, list) else ():
        texts += [item] if isinstance(item, str) else strings(item)
    return texts


def content_of(content: Cell, name: str) -> Cell:
    """Parts that are all text become one string, which is what most templates expect."""
    if not isinstance(content, list):
        return content if content is None or isinstance(content, str | dict) else str(content)
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    if not all(isinstance(part, Mapping) for part in parts):
        return content
    if all(isinstance(part.get("text"), str) and str(part.get("type") or "text").endswith("text") for part in parts):
        return "".join(part["text"] for part in parts)
    kinds = {str(part.get("type") or "/".join(part)) for part in parts}
    if media := [kind for kind in kinds if any(word in kind.lower() for word in ("image", "audio", "video", "data"))]:
        raise DataError(f"`{name}` has a part of the kind {media[0]!r}. Images go in an `images` column, as in TRL.")
    return content


def _tool_call(call: Cell, name: str) -> dict[str, Cell]:
    """Arguments become an object: as JSON text, many templates would quote them a second time."""
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise DataError(f"a tool call in `{name}` is {call!r:.60}. Give it a `name` and `arguments`.")
    read = {**function, "arguments": from_json(function.get("arguments") or {})}
    return read if function is call else {**call, "function": read}


def _message(raw: Cell, name: str) -> Message:
    if isinstance(raw, dict) and raw.get("from") is not None:
        others = {key: value for key, value in raw.items() if key not in ("from", "value")}
        raw = others | {"role": raw["from"], "content": raw.get("value")}
    if not isinstance(raw, dict) or not isinstance(raw.get("role"), str) or not raw["role"]:
        raise DataError(f"`{name}` holds {raw!r:.60}, which is no message. Give each turn a `role` and a `content`.")
    # Arrow fills each message with the keys of all others, and templates ask whether a key is there.
    turn = {key: value for key, value in raw.items() if value is not None and (key, value) != ("tool_calls", [])}
    role = turn["role"].strip().lower()
    turn["role"] = ROLES.get(role, turn["role"])
    content = content_of(turn.pop("parts", turn.get("content")), name)
    if role == "function_call" and isinstance(call := from_json(content), list | dict):
        content, turn["function_call"] = "", call
    if calls := turn.pop("function_call", None):
        turn["tool_calls"] = [
            {"type": "function", "function": c} for c in (calls if isinstance(calls, list) else [calls])
        ]
    if calls := from_json(turn.get("tool_calls")):
        turn["tool_calls"] = [_tool_call(call, name) for call in (calls if isinstance(calls, list) else [calls])]
    elif content is None:
        raise DataError(f"a message in `{name}` has no content. Fill it in or remove the row.")
    return turn | {"content": "" if content is None else content}


def read_text(value: Cell, name: str) -> Text:
    if is_missing(value):
        raise DataError(f"`{name}` is missing. Fill it in or remove the row.")
    if isinstance(value, dict):
        value = value.get("messages", [value])
    if isinstance(value, list):
        return [_message(turn, name) for turn in value]
    return str(value)


def as_chat(text: Text, role: str) -> list[Message]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def speaker_of(answer: list[Message]) -> str:
    """The role whose turns are scored."""
    roles = [turn["role"] for turn in answer]
    if own := [role for role in roles if role.lower() not in NOT_THE_MODEL]:
        return "assistant" if "assistant" in own else own[-1]
    raise DataError(
        f"an answer has only the roles {roles}, so none of it is the model's. Give the turn to learn from the role "
        "`assistant`, or remove the row."
    )


def is_empty(answer: Text) -> bool:
    return not any(text.strip() for text in strings(answer))


def tool_names(tools: list[Cell]) -> list[str]:
    schemas = [tool.get("function") or tool for tool in tools if isinstance(tool, Mapping)]
    return [schema["name"] for schema in schemas if isinstance(schema, Mapping) and schema.get("name")]
