"""Rows to tokens. A row that TRL reads correctly gives exactly TRL's tokens."""

import itertools
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from trl.data_utils import prepare_multimodal_messages

from ..compat.templates import is_stock, plain_renderer, sanitizes
from ..types import Processor, shared_length
from .templates import Rendered, render_row
from .turns import Cell, DataError, Message, Preference, as_chat, speaker_of

SHIFTED = "_shifted"  # Whether the prompt alone has other tokens than it has before an answer.
CUT_OFF = "cut_off"  # The column of a ranked row that marks answers which were not sampled to their end.
PART = 100  # Rows.


def tokenizer_of(processor: Processor) -> PreTrainedTokenizerBase:
    return processor.tokenizer if isinstance(processor, ProcessorMixin) else processor


def _encode_texts(tokenizer: PreTrainedTokenizerBase, texts: list[str], add_special_tokens: bool) -> list[np.ndarray]:
    # The usual call also turns the backend's padding and truncation off. The rest skip the offsets that it computes.
    usual = 1 if is_stock(tokenizer) else len(texts)
    options = {"add_special_tokens": add_special_tokens}
    encoded = tokenizer(texts[:usual], return_attention_mask=False, verbose=False, **options)["input_ids"]
    if texts[usual:]:
        encoded += [each.ids for each in tokenizer.backend_tokenizer.encode_batch_fast(texts[usual:], **options)]
    return [np.array(ids, np.int32) for ids in encoded]


def _last_marker(row: Rendered, markers: re.Pattern[str]) -> int:
    """Where the last special token of the prompt begins, if all sequences have the same text up to its end."""
    found = list(markers.finditer(row.prompt))
    shared = found and all(sequence.startswith(row.prompt[: found[-1].end()]) for sequence in row.sequences)
    return found[-1].start() if shared else 0


def _encode_rendered(
    tokenizer: PreTrainedTokenizerBase, rows: list[Rendered], markers: re.Pattern[str]
) -> list[np.ndarray]:
    """Each row's prompt, then its sequences.

    Text is cut at special tokens before anything else, so what comes before the prompt's last one is encoded once.
    """
    starts = [_last_marker(row, markers) for row in rows]
    texts = [
        text for row, at in zip(rows, starts, strict=True) for text in (row.prompt, *(s[at:] for s in row.sequences))
    ]
    encoded, results = iter(_encode_texts(tokenizer, texts, add_special_tokens=False)), []
    for row, start in zip(rows, starts, strict=True):
        prompt, *tails = itertools.islice(encoded, 1 + len(row.sequences))
        head = prompt[: np.flatnonzero(prompt == tails[0][0])[-1] if start else 0]
        results += [prompt, *(np.concatenate([head, tail]) for tail in tails)]
    return results


def _markers(tokenizer: PreTrainedTokenizerBase, sample: str) -> re.Pattern[str]:
    """The special tokens in a rendered prompt that are always a token of their own. With none, it matches nothing."""
    added = [] if tokenizer.split_special_tokens else list(tokenizer.added_tokens_decoder.values())
    used = [each for each in added if each.special and each.content in sample]
    plain = [each.content for each in used if not (each.normalized or each.single_word)]
    # One that lies inside a longer added token is not always cut out.
    alone = [text for text in plain if sum(text in each.content for each in added) == 1]
    return re.compile("|".join(map(re.escape, alone)) or "(?!)")


def _encode_chats(processor: Processor, rows: list[Preference]) -> tuple[list[Preference], list[np.ndarray]]:
    """The rows in the form that the template took, and the tokens that `apply_chat_template` gives for them."""
    tokenizer, plain = tokenizer_of(processor), plain_renderer(processor)
    if not is_stock(processor) or sanitizes(tokenizer, rows[0].template_options):
        rows = [render_row(processor, row, plain).row for row in rows]
        calls = [(row, chats, one) for row in rows for chats, one in (([row.prompt], True), (_sequences(row), False))]
        return rows, [ids for row, chats, one in calls for ids in encode(processor, chats, one, **_options(row))]
    markers, rendered, jobs = _markers(tokenizer, render_row(processor, rows[0], plain).prompt), [], []
    # The tokenizer works outside Python, so it encodes one part while the next is rendered.
    with ThreadPoolExecutor(1) as pool:
        for start in range(0, len(rows), PART):
            rendered += [render_row(processor, row, plain) for row in rows[start : start + PART]]
            jobs.append(pool.submit(_encode_rendered, tokenizer, rendered[start:], markers))
    return [each.row for each in rendered], [ids for job in jobs for ids in job.result()]


def _options(row: Preference) -> dict[str, Cell]:
    return {"tools": row.tools or None, **row.template_options}


def _sequences(row: Preference) -> list[list[Message]]:
    """The whole chats of a row of chats."""
    return [as_chat(row.prompt, "user") + as_chat(answer, "assistant") for answer in row.answers]


def encode(processor: Processor, texts: list[Cell], as_prompt: bool = False, **options: Cell) -> list[np.ndarray]:
    """Tokens of several strings, or of several chats. One call for many lets the tokenizer use every core."""
    tokenizer = tokenizer_of(processor)
    if isinstance(texts[0], str):
        has_bos = itertools.groupby(
            texts, lambda text: bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        )
        return [ids for bos, run in has_bos for ids in _encode_texts(tokenizer, list(run), not bos)]
    options["add_generation_prompt"] = as_prompt
    batch: Iterable[object]
    if processor is tokenizer:
        batch = tokenizer.apply_chat_template(texts, return_dict=False, tokenizer_kwargs={"verbose": False}, **options)
    else:
        chats = map(prepare_multimodal_messages, texts)
        batch = [processor.apply_chat_template(chat, tokenize=True, **options)[0] for chat in chats]
    return [np.array(ids, np.int32) for ids in batch]


def assistant_mask(
    processor: Processor, chat: list[Message], first: int, tokens: np.ndarray, **options: Cell
) -> np.ndarray:
    """Which of a chat's tokens the assistant wrote, in the turns from `first` on."""
    mask = np.zeros(len(tokens), np.int8)
    tokenizer = tokenizer_of(processor)
    special = [token for token, added in tokenizer.added_tokens_decoder.items() if added.special]
    for turn in (turn for turn in range(first, len(chat)) if chat[turn]["role"] == speaker_of(chat[first:])):
        (opening,) = encode(processor, [chat[:turn]], as_prompt=True, **options)
        before, through = encode(processor, [chat[:turn], chat[: turn + 1]], **options)
        start, end = shared_length(opening, tokens), shared_length(through, tokens)
        if end < len(through) - 1:
            # Some templates write a turn differently while it is the last. Its closing token still marks its end.
            closers = np.flatnonzero(np.isin(tokens[start:], through[np.isin(through, special)][-1:]))
            if not len(closers) or start < len(before) - 1:
                raise DataError(
                    "the chat template rewrites earlier turns, so the assistant's tokens in this answer cannot be "
                    "told from the others. Use a prefix-preserving template, or one assistant turn per answer."
                )
            end = start + closers[0] + 1
        mask[start:end] = 1
    return mask


def _with_end(answer: Cell, eos: str | None) -> str:
    return answer if not eos or answer.rstrip().endswith(eos.rstrip()) else answer + eos


def _encode_plain(processor: Processor, rows: list[Cell]) -> list[np.ndarray]:
    eos = tokenizer_of(processor).eos_token
    texts = [row.prompt + end for row in rows for end in ("", *(_with_end(answer, eos) for answer in row.answers))]
    return encode(processor, texts)


def _columns(
    processor: Processor, row: Preference, prompt: np.ndarray, sequences: list[np.ndarray], masked: bool
) -> dict[str, Cell]:
    # Tokens can merge across the end of the prompt, so the answers start where the encodings part.
    cut = min(shared_length(prompt, tokens) for tokens in sequences)
    masks = [
        assistant_mask(processor, as_chat(row.prompt, "user") + answer, len(row.prompt), tokens, **_options(row))[cut:]
        if masked and isinstance(answer, list) and len({turn["role"] for turn in answer}) > 1
        else np.zeros(0, np.int8)
        for answer, tokens in zip(row.answers, sequences, strict=True)
    ]
    ids = [tokens[cut:] for tokens in sequences]
    if row.ranked:
        result = {"completions_ids": ids, "completions_mask": masks, "scores": row.scores}
    else:
        result = {"chosen_ids": ids[0], "rejected_ids": ids[1], "chosen_mask": masks[0], "rejected_mask": masks[1]}
    return {"prompt_ids": prompt[:cut], SHIFTED: cut < len(prompt), **result}


def without_added_ends(ids: dict[str, Cell], cut_off: Cell, processor: Processor) -> dict[str, Cell]:
    """Sampled answers that were cut off never ended, so the end token that the template gave them is not trained."""
    answers = ids.get("completions_ids", [])
    if not (isinstance(cut_off, list) and len(cut_off) == len(answers) and any(flag is True for flag in cut_off)):
        return ids
    special = [token for token, added in tokenizer_of(processor).added_tokens_decoder.items() if added.special]

    def end_of(tokens: np.ndarray) -> int | None:
        """Sampled text has no special token, and a template may have some before it as well as after."""
        is_special = np.isin(tokens, special)
        after_text = np.flatnonzero(is_special[1:] & ~is_special[:-1])
        return after_text[-1] + 1 if len(after_text) else None

    ends = [end_of(tokens) if flag else None for tokens, flag in zip(answers, cut_off, strict=True)]
    names = "completions_ids", "completions_mask"
    return ids | {name: [each[:end] for each, end in zip(ids[name], ends, strict=True)] for name in names}


def _tokenize_alike(rows: list[Preference], processor: Processor, masked: bool) -> list[dict[str, Cell]]:
    rows, tokens = (
        (rows, _encode_plain(processor, rows)) if isinstance(rows[0].prompt, str) else _encode_chats(processor, rows)
    )
    encoded = iter(tokens)
    return [_columns(processor, row, next(encoded), [next(encoded) for _ in row.answers], masked) for row in rows]


def tokenize_rows(
    rows: Sequence[Preference], indices: Sequence[int], processor: Processor, masked: bool = True
) -> list[dict[str, Cell]]:
    """`prompt_ids`, and ids and a mask for each answer. An empty mask means that every token is scored.

    A reward model scores no single token, and needs nothing `masked`.
    """
    try:
        runs = itertools.groupby(rows, lambda row: (type(row.prompt), row.template_options))
        return [result for _, run in runs for result in _tokenize_alike(list(run), processor, masked)]
    except (DataError, TemplateError) as error:
        if len(rows) > 1:  # Find the row at fault.
            for row, index in zip(rows, indices, strict=True):
                tokenize_rows([row], [index], processor, masked)
        cause = error if isinstance(error, DataError) else f"the chat template refuses it ({error}). Fix or remove it."
        raise DataError(f"Row {indices[0]}: {cause}") from error
