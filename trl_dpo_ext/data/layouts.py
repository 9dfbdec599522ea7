"""The known layouts. Each says where a row's answers are, and which is better, as its owner documents it."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from .turns import Cell, DataError, Message, Row, as_chat, content_of, read_text

VERDICTS = {"first": (1, 0), "second": (0, 1), "tie": (0, 0)}
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


class Found(NamedTuple):
    """A row's cells, still as they were written. Without a `prompt`, it is looked for in the usual columns."""

    answers: list[Cell]
    scores: Cell = (1, 0)
    prompt: Cell = None


class RowLayout(NamedTuple):
    columns: tuple[str, ...]  # In lower case. They tell the layout, and are used up by reading it.
    read: Callable[[Row], Found]
    ranked: bool = False


def number(value: Cell, name: str) -> float:
    try:
        if math.isfinite(parsed := float(value)):
            return parsed
    except (TypeError, ValueError):
        pass
    raise DataError(f"`{name}` is {value!r:.60}. Give a finite number, or remove the row.")


def spelling(value: Cell) -> str:
    """Of a verdict: 1, 1.0 and "1" are one value, as are "A" and "a"."""
    return str(value).strip().lower().removesuffix(".0")


def _meaning(row: Row, name: str, meanings: Mapping[str, str]) -> tuple[int, int]:
    if spelling(row[name]) not in meanings:
        raise DataError(
            f"`{name}` is {row[name]!r:.60}, and must be one of {list(meanings)}. Correct or remove the row."
        )
    return VERDICTS[meanings[spelling(row[name])]]


def transcript(text: Cell) -> Cell:
    """A transcript in the style of HH-RLHF as a chat. Anything else comes back as it is."""
    if not (isinstance(text, str) and text.startswith("\n\nHuman:")):
        return text
    parts = _SPEAKER.split(text)[1:]
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": "user" if speaker == "Human" else "assistant", "content": said} for speaker, said in turns]


def _asked(row: Row, name: str) -> list[Message]:
    return as_chat(read_text(row[name], name), "user")


def _arena(row: Row) -> Found:
    meanings = {"model_a": "first", "model_b": "second"} | dict.fromkeys(("tie", "tie (bothbad)", "both_bad"), "tie")
    return Found([row["conversation_a"], row["conversation_b"]], _meaning(row, "winner", meanings))


def _shp(row: Row) -> Found:
    scores = _meaning(row, "labels", {"1": "first", "0": "second"})
    return Found([row["human_ref_a"], row["human_ref_b"]], scores, _asked(row, "history"))


def _summaries(row: Row) -> Found:
    parts = [row["info"].get(name) for name in ("title", "post", "article")]
    scores = _meaning(row, "choice", {"0": "first", "1": "second"})
    return Found(
        [summary["text"] for summary in row["summaries"]], scores, "\n\n".join([*filter(None, parts), "TL;DR:"])
    )


def _helpsteer2(row: Row) -> Found:
    """Above 0, the second response is the better. Earlier turns are marked inside the prompt."""
    parts = ["User", *re.split(r"\n?<extra_id_1>(User|Assistant)\n", row["prompt"])]
    turns = [{"role": role, "content": said} for role, said in zip(parts[::2], parts[1::2], strict=True)]
    strength = number(row["preference_strength"], "preference_strength")
    return Found([row["response_1"], row["response_2"]], (0, strength), turns)


def _helpsteer3(row: Row) -> Found:
    strength = number(row["overall_preference"], "overall_preference")
    return Found([row["response1"], row["response2"]], (0, strength), _asked(row, "context"))


def _ranked(row: Row) -> Found:
    if not isinstance(row["completions"], list):
        raise DataError("`completions` must be a list of answers. Fill it in or remove the row.")
    # An UltraFeedback set that has been tokenized has a `scores` column too.
    if "scores" in row and not any(isinstance(each, Mapping) and "response" in each for each in row["completions"]):
        return Found(row["completions"], row["scores"])
    answers, scores = ([each[key] for each in row["completions"]] for key in ("response", "overall_score"))
    return Found(answers, scores, _asked(row, "instruction"))


def _nectar(row: Row) -> Found:
    """Rank 1 is the best. The prompt ends with an empty turn for the answer."""
    turns = as_chat(transcript(row["prompt"]), "user")
    prompt = turns if turns[-1]["content"].strip() else turns[:-1]
    return Found(
        [each["answer"] for each in row["answers"]], [-number(e["rank"], "rank") for e in row["answers"]], prompt
    )


def _swift(row: Row) -> Found:
    """The chosen answer is all that follows the user's last turn."""
    turns = _asked(row, "messages")
    end = max(place for place, turn in enumerate(turns) if turn["role"] == "user") + 1
    rejected = row["rejected_response"]
    end = max(end, len(turns) - 1) if isinstance(rejected, str) else end  # A string stands for the last turn alone.
    return Found([turns[end:], rejected], prompt=turns[:end])


def _vertex(row: Row) -> Found:
    answers, scores = ([each[key] for each in row["completions"]] for key in ("completion", "score"))
    return Found(answers, scores, row["contents"])


def _nova(row: Row) -> Found:
    *prompt, last = row["messages"]
    answers = [content_of(each["content"], "candidates") for each in last["candidates"]]
    meanings = {"preferred": "first", "non-preferred": "second"}
    return Found(answers, [_meaning(each, "preferenceLabel", meanings)[0] for each in last["candidates"]], prompt)


def _pair(better: str, worse: str) -> RowLayout:
    return RowLayout((better, worse), lambda row: Found([row[better], row[worse]]))


NOVA = RowLayout(("messages",), _nova)
# The first whose columns are all there is the one.
LAYOUTS = {
    "the user's own verdicts": RowLayout(
        ("first", "second", "_verdict"), lambda row: Found([row["first"], row["second"]], VERDICTS[row["_verdict"]])
    ),
    "TRL": _pair("chosen", "rejected"),
    "OpenAI": _pair("preferred_output", "non_preferred_output"),
    "Vertex AI": RowLayout(("contents", "completions"), _vertex),
    "ranked": RowLayout(("completions", "scores"), _ranked, ranked=True),
    "UltraFeedback": RowLayout(("completions", "instruction"), _ranked, ranked=True),
    "Nectar": RowLayout(("prompt", "answers"), _nectar, ranked=True),
    "Chatbot Arena": RowLayout(("conversation_a", "conversation_b", "winner"), _arena),
    "SHP": RowLayout(("history", "human_ref_a", "human_ref_b", "labels"), _shp),
    "OpenAI's summaries": RowLayout(("info", "summaries", "choice"), _summaries),
    "HelpSteer 2": RowLayout(("prompt", "response_1", "response_2", "preference_strength"), _helpsteer2),
    "HelpSteer 3": RowLayout(("context", "response1", "response2", "overall_preference"), _helpsteer3),
    "ms-swift": RowLayout(("messages", "rejected_response"), _swift),
    "ms-swift, with two dialogues": _pair("messages", "rejected_messages"),
    "ms-swift, with a query": _pair("response", "rejected_response"),
    "Amazon Nova": NOVA,
}


def plain_name(column: str) -> str:
    return column.strip().lower()


def plain_row(raw: Row) -> dict[str, Cell]:
    return {plain_name(name): value for name, value in raw.items()}


def layout_of(row: Row) -> tuple[str, RowLayout] | None:
    """`row` has plain names."""
    for name, layout in LAYOUTS.items():
        if all(column in row for column in layout.columns) and (layout is not NOVA or _has_candidates(row)):
            return name, layout
    return None


def _has_candidates(row: Row) -> bool:
    turns = row["messages"]
    return isinstance(turns, list) and any(isinstance(turn, Mapping) and turn.get("candidates") for turn in turns)


def is_tokenized(columns: Iterable[str]) -> bool:
    """Whether token ids are all there is. Beside text they are left from an earlier run, and the text counts."""
    names = set(columns)
    ids = names >= {"prompt_ids", "chosen_ids", "rejected_ids"} or names >= {"prompt_ids", "completions_ids", "scores"}
    plain = set(map(plain_name, names))
    return ids and not any(plain >= set(each.columns) for each in LAYOUTS.values() if each is not NOVA)
