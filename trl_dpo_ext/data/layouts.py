"""The one normalising step: a row in any known layout becomes a row in TRL's layout."""

import itertools
import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

MAX_ROW_CHARACTERS = 2_000_000
SAMPLE_ROWS = 100
PROMPT_NAMES = ("prompt", "conversations", "instruction", "question", "query", "input")
ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
ANSWER_NAMES = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"), ("completions", "scores"))

Message = dict[str, Any]
Text = str | list[Message]


class DataError(ValueError):
    """A fault in the user's data. The message gives the cause and the remedy."""


def is_tokenized(columns: Iterable[str]) -> bool:
    names = set(columns)
    return names >= {"prompt_ids", "chosen_ids", "rejected_ids"} or names >= {"prompt_ids", "completions_ids", "scores"}


def plain_name(column: str) -> str:
    return column.strip().lower()


def answer_columns(columns: Iterable[str]) -> tuple[str, str]:
    found = list(columns)
    names = set(map(plain_name, found))
    for pair in ANSWER_NAMES:
        if names >= set(pair):
            return pair
    if "label" in names:
        raise DataError(
            f"The columns {found} hold single answers with a label, not pairs. DPO needs a chosen and a rejected "
            "answer to each prompt; for unpaired data use `trl.KTOTrainer`."
        )
    raise DataError(
        f"Unknown layout, with the columns {found}. Expected `chosen` and `rejected`, or `completions` and `scores`. "
        "Map other names with `load_preferences(..., columns={'chosen': 'your_column', ...})` or `--columns`."
    )


def _message(turn: Any, name: str) -> Message:
    if isinstance(turn, Mapping) and turn.get("from") is not None:
        turn = {"role": ROLES.get(turn["from"], turn["from"]), "content": turn.get("value")}
    if not isinstance(turn, Mapping) or not turn.get("role"):
        raise DataError(f"`{name}` holds {turn!r:.60}, which is no message. Give each turn a `role` and a `content`.")
    if turn.get("content") is None and not turn.get("tool_calls"):
        raise DataError(f"a message in `{name}` has no content. Fill it in or remove the row.")
    return dict(turn)


def _text(value: Any, name: str) -> Text:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise DataError(f"`{name}` is missing. Fill it in or remove the row.")
    if isinstance(value, Mapping):
        value = value.get("messages", [value])
    if isinstance(value, list):
        return [_message(turn, name) for turn in value]
    return str(value)


def _as_chat(text: Text, role: str) -> list[Message]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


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


def _whole_dialogues(answers: list[Any]) -> bool:
    return all(isinstance(a, list) and len(a) > 1 and a[0]["role"] != "assistant" for a in answers)


def _quoted(text: Any, answers: Any) -> bool:
    plain = isinstance(answers, list) and all(isinstance(value, str) for value in (text, *answers))
    return plain and bool(text.strip()) and text.strip() in os.path.commonprefix(answers)


def answers_hold_the_prompt(rows: Iterable[Mapping[str, Any]]) -> bool:
    """Whether text answers open with what a column such as `question` holds.

    One row cannot tell, since both answers to "2+2" may begin "2+2 =". So most of the first rows decide for all.
    """
    votes = []
    for raw in itertools.islice(rows, SAMPLE_ROWS):
        row = {plain_name(name): value for name, value in raw.items()}
        name = next((name for name in PROMPT_NAMES if name in row), "prompt")
        if name == "prompt":
            return False
        pair = next((pair for pair in ANSWER_NAMES if row.keys() >= set(pair)), ())
        if row[name]:
            votes.append(_quoted(row[name], row["completions"] if "scores" in pair else [row[key] for key in pair]))
    return 2 * sum(votes) > len(votes)


def _prompt(row: Mapping[str, Any], answers: list[Text], held: bool) -> Text | None:
    """None if the row has no prompt column, or one under another name whose text the answers hold anyway."""
    names = [name for name in PROMPT_NAMES if name in row]
    if not names:
        return None
    name = names[0]
    if name != "prompt" and (_whole_dialogues(answers) or (held and _quoted(row[name], answers))):
        return None
    prompt = _text(row[name], name)
    if name == "prompt":
        return prompt
    for other in names[1:]:
        if row[other] and (name, other) != ("instruction", "input") and str(row[other]) not in str(prompt):
            raise DataError(f"both `{name}` and `{other}` could be the prompt. Put all of it in a `prompt` column.")
    if name == "instruction" and isinstance(prompt, str):
        history = [
            {"role": role, "content": content}
            for exchange in row.get("history") or []
            for role, content in zip(("user", "assistant"), exchange, strict=True)
        ]
        prompt = history + _as_chat(f"{prompt}\n\n{row['input']}" if row.get("input") else prompt, "user")
    if "system" in row:
        prompt = (_as_chat(row["system"], "system") if row["system"] else []) + _as_chat(prompt, "user")
    return prompt


def _chat_row(prompt: Text, answers: list[Text]) -> tuple[Text, list[Text]]:
    """Bring both sides to messages. Answers that hold the whole dialogue lose the copy of the prompt."""
    chats = [_as_chat(answer, "assistant") for answer in answers]
    if isinstance(prompt, str) and _whole_dialogues(chats):
        return split_implicit_prompt(chats)
    turns = _as_chat(prompt, "user")
    return turns, [
        chat[len(turns) :] if len(chat) > len(turns) and chat[: len(turns)] == turns else chat for chat in chats
    ]


def _scores(scores: Any, count: int) -> list[float]:
    if not isinstance(scores, list) or len(scores) != count:
        raise DataError(f"`scores` must be a list with one number for each of the {count} `completions`.")
    if not all(isinstance(score, int | float) and math.isfinite(score) for score in scores):
        raise DataError(f"`scores` is {scores!r:.60}. Give every answer a finite number.")
    return [float(score) for score in scores]


def _characters(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_characters, value.values()))
    return sum(map(_characters, value)) if isinstance(value, list) else 0


def normalize(raw: Mapping[str, Any], held: bool = False) -> dict[str, Any]:
    """`prompt`, with `chosen` and `rejected` or `completions` and `scores`; and any template arguments.

    `held` is the verdict of `answers_hold_the_prompt` on the dataset.
    """
    row = {plain_name(name): value for name, value in raw.items()}
    first, second = answer_columns(raw)
    ranked = first == "completions"
    if ranked and not (isinstance(row[first], list) and row[first]):
        raise DataError("`completions` must be a list of answers. Fill it in or remove the row.")
    cells = [(value, first) for value in row[first]] if ranked else [(row[first], first), (row[second], second)]
    answers = [_text(value, name) for value, name in cells]
    if [] in answers:
        raise DataError("an answer is an empty list of messages. Fill it in or remove the row.")
    prompt = _prompt(row, answers, held)
    if _characters([prompt, answers]) > MAX_ROW_CHARACTERS:
        raise DataError(f"it is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it.")

    plain = all(isinstance(answer, str) for answer in answers)
    if prompt is None:
        prompt, answers = split_implicit_prompt(answers if plain else [_as_chat(a, "assistant") for a in answers])
        prose = [n for n, value in row.items() if n not in (first, second) and isinstance(value, str) and " " in value]
        if prose and not prompt:
            raise DataError(
                f"it has no prompt, and the answers share none. If it is in one of {prose}, rename that column to "
                "`prompt`. To train without a prompt, add an empty `prompt` column."
            )
    elif not (plain and isinstance(prompt, str)):
        prompt, answers = _chat_row(prompt, answers)
    if prompt == []:
        raise DataError("the chat has no prompt, and the answers share no opening turn. Add a `prompt`.")

    result: dict[str, Any] = {"prompt": prompt}
    if ranked:
        result.update(completions=answers, scores=_scores(row["scores"], len(answers)))
    else:
        result.update(chosen=answers[0], rejected=answers[1])
    tools = row["input"].get("tools") if isinstance(row.get("input"), Mapping) else row.get("tools")
    if tools:
        try:
            result["tools"] = json.loads(tools) if isinstance(tools, str) else tools
        except json.JSONDecodeError as error:
            raise DataError(f"`tools` is not valid JSON ({error}). Give a list of tool schemas.") from None
    if row.get("chat_template_kwargs"):
        result["chat_template_kwargs"] = row["chat_template_kwargs"]
    return result


def has_empty_answer(row: Mapping[str, Any]) -> bool:
    def empty(answer: Text) -> bool:
        if isinstance(answer, str):
            return not answer.strip()
        return not any(str(turn.get("content") or "").strip() or turn.get("tool_calls") for turn in answer)

    return any(map(empty, row.get("completions") or [row["chosen"], row["rejected"]]))


def normalize_row(raw: Mapping[str, Any], index: int, held: bool) -> dict[str, Any]:
    """`normalize`, with the row's number in its errors."""
    try:
        return normalize(raw, held)
    except DataError as error:
        raise DataError(f"Row {index}: {error}") from None
