"""Normalised rows to tokens. A row that TRL reads correctly gives exactly TRL's tokens."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import ProcessorMixin, TokenizersBackend
from trl.data_utils import prepare_multimodal_messages

from .groups import shared_length
from .layouts import DataError, Message

SHIFTED = "_shifted"  # Whether the prompt alone has other tokens than it has before an answer.
_ENCODING_STEPS = ("apply_chat_template", "__call__", "_encode_plus")


def tokenizer_of(processor: Any) -> Any:
    return processor.tokenizer if isinstance(processor, ProcessorMixin) else processor


def _encode_texts(tokenizer: Any, texts: list[str], add_special_tokens: bool) -> list[np.ndarray]:
    encoded = tokenizer(texts, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False)
    return [np.array(ids, np.int32) for ids in encoded["input_ids"]]


def _encode_chats(tokenizer: Any, chats: list[Any], options: dict[str, Any]) -> list[list[int]]:
    def usual(some: list[Any]) -> list[list[int]]:
        return tokenizer.apply_chat_template(some, return_dict=False, tokenizer_kwargs={"verbose": False}, **options)

    stock = all(getattr(type(tokenizer), name, None) is getattr(TokenizersBackend, name) for name in _ENCODING_STEPS)
    if not stock or options.get("sanitize_control_tokens", tokenizer.sanitize_control_tokens):
        return usual(chats)
    # The usual call also turns the backend's padding and truncation off. The rest skip the offsets that it computes.
    first = usual(chats[:1])
    texts = tokenizer.apply_chat_template(chats[1:], tokenize=False, **options) if chats[1:] else []
    return first + [each.ids for each in tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def encode(processor: Any, texts: list[Any], as_prompt: bool = False, **options: Any) -> list[np.ndarray]:
    """Tokens of several strings, or of several chats. One call for many lets the tokenizer use every core."""
    tokenizer = tokenizer_of(processor)
    if isinstance(texts[0], str):
        has_bos = itertools.groupby(
            texts, lambda text: bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        )
        return [ids for bos, run in has_bos for ids in _encode_texts(tokenizer, list(run), not bos)]
    if not (processor.chat_template or options.get("chat_template")):
        raise DataError(
            "it is a chat, and the tokenizer has no chat template. Set `tokenizer.chat_template`, or give `prompt`, "
            "`chosen` and `rejected` as strings."
        )
    options["add_generation_prompt"] = as_prompt
    if processor is tokenizer:
        batch = _encode_chats(tokenizer, texts, options)
    else:
        chats = map(prepare_multimodal_messages, texts)
        batch = [processor.apply_chat_template(chat, tokenize=True, **options)[0] for chat in chats]
    return [np.array(ids, np.int32) for ids in batch]


def assistant_mask(processor: Any, chat: list[Message], first: int, tokens: np.ndarray, **options: Any) -> np.ndarray:
    """Which of a chat's tokens the assistant wrote, in the turns from `first` on."""
    mask = np.zeros(len(tokens), np.int8)
    tokenizer = tokenizer_of(processor)
    special = [token for token, added in tokenizer.added_tokens_decoder.items() if added.special]
    for turn in (turn for turn in range(first, len(chat)) if chat[turn]["role"] == "assistant"):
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


def _answers(row: dict[str, Any], eos: str | None) -> list[Any]:
    answers = row["completions"] if "completions" in row else [row["chosen"], row["rejected"]]
    return [a + eos if isinstance(a, str) and eos and not a.endswith(eos) else a for a in answers]


def _tokenize_alike(rows: list[dict[str, Any]], processor: Any, options: dict[str, Any]) -> list[dict[str, Any]]:
    answers = [_answers(row, tokenizer_of(processor).eos_token) for row in rows]
    prompts = encode(processor, [row["prompt"] for row in rows], as_prompt=True, **options)
    joined = [row["prompt"] + answer for row, own in zip(rows, answers, strict=True) for answer in own]
    encoded = iter(encode(processor, joined, **options))
    results = []
    for row, prompt, own in zip(rows, prompts, answers, strict=True):
        sequences = [next(encoded) for _ in own]
        # Tokens can merge across the end of the prompt, so the answers start where the encodings part.
        cut = min(shared_length(prompt, tokens) for tokens in sequences)
        masks = [
            assistant_mask(processor, row["prompt"] + answer, len(row["prompt"]), tokens, **options)[cut:]
            if isinstance(answer, list) and any(turn["role"] != "assistant" for turn in answer)
            else np.zeros(0, np.int8)
            for answer, tokens in zip(own, sequences, strict=True)
        ]
        ids = [tokens[cut:] for tokens in sequences]
        if "completions" in row:
            result = {"completions_ids": ids, "completions_mask": masks, "scores": row["scores"]}
        else:
            result = {"chosen_ids": ids[0], "rejected_ids": ids[1], "chosen_mask": masks[0], "rejected_mask": masks[1]}
        results.append({"prompt_ids": prompt[:cut], SHIFTED: cut < len(prompt), **result})
    return results


def tokenize_rows(rows: Sequence[dict[str, Any]], indices: Sequence[int], processor: Any) -> list[dict[str, Any]]:
    """`prompt_ids`, and ids and a mask for each answer. An empty mask means that every token is scored."""

    def kind(row: dict[str, Any]) -> tuple[type, dict[str, Any]]:
        return type(row["prompt"]), {"tools": row.get("tools") or None, **(row.get("chat_template_kwargs") or {})}

    try:
        runs = itertools.groupby(rows, kind)
        return [result for (_, options), run in runs for result in _tokenize_alike(list(run), processor, options)]
    except (DataError, TemplateError, TypeError) as error:
        if len(rows) > 1:  # Find the row at fault.
            for row, index in zip(rows, indices, strict=True):
                tokenize_rows([row], [index], processor)
        cause = error if isinstance(error, DataError) else f"the chat template refuses it ({error}). Fix or remove it."
        raise DataError(f"Row {indices[0]}: {cause}") from error
