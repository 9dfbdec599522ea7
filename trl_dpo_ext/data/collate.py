"""Micro-batches: TRL's padded tensors, with the same tokens beside them as a pack."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from trl.trainer import reward_trainer
from trl.trainer.dpo_trainer import DataCollatorForPreference, DataCollatorForVisionPreference

from ..notices import notify
from ..types import Batch, Collator, Group, Pack
from .groups import FILLER_ROW, ROW, filler_group, group_from_row, hash_tokens
from .image_rows import with_image_list
from .images import has_one_image_a_line
from .pictures import ImageTokens, attach_pictures
from .prepare import Limits
from .turns import Cell
from .whole import MARGIN, whole_group

TOKEN_KEYS = ("input_ids", "attention_mask", "completion_mask")
REFERENCE_KEYS = ("ref_chosen_logps", "ref_rejected_logps")
LABEL_KEYS = (*REFERENCE_KEYS, MARGIN)
OWN_COLUMNS = (ROW, "chosen_mask", "rejected_mask", "completions_mask")


def model_inputs(batch: Batch) -> Batch:
    return {key: value for key, value in batch.items() if key not in ("pack", "completion_mask", *LABEL_KEYS)}


def padded_order(groups: Sequence[Group]) -> list[tuple[int, int]]:
    """(group, answer) for each row of a padded batch: every first answer, then every second, as in TRL."""
    most = max(len(group.sequences) for group in groups)
    return [(g, a) for a in range(most) for g, group in enumerate(groups) if a < len(group.sequences)]


def pad_groups(groups: Sequence[Group], pad_token_id: int, multiple: int | None = None) -> dict[str, torch.Tensor]:
    order = padded_order(groups)
    width = max(group.longest for group in groups)
    width += -width % (multiple or 1)
    ids = np.full((len(order), width), pad_token_id, np.int64)
    attention, completion = np.zeros_like(ids), np.zeros_like(ids)
    for line, (g, a) in enumerate(order):
        tokens = groups[g].sequences[a]
        ids[line, : len(tokens)] = tokens
        attention[line, : len(tokens)] = 1
        completion[line, groups[g].scored[a]] = 1
    return dict(zip(TOKEN_KEYS, map(torch.from_numpy, (ids, attention, completion)), strict=True))


def filler_pack() -> Pack:
    groups = [filler_group()]
    return Pack(groups, pad_groups(groups, pad_token_id=0))


def pack_from_tensors(batch: Batch) -> Pack:
    """Read the groups back from a batch in TRL's layout: chosen sequences first, then rejected."""
    if missing := [key for key in TOKEN_KEYS if key not in batch]:
        raise ValueError(
            f"The batch has the keys {list(batch)} and lacks {missing}. A data collator must return what "
            "`trl.trainer.dpo_trainer.DataCollatorForPreference` returns, and may add keys."
        )
    tensors = {key: value for key, value in batch.items() if key != "pack"}
    ids, attention, completion = (batch[key].cpu().numpy() for key in TOKEN_KEYS)
    right_padded = attention.ndim == 2 and (attention[:, :-1] >= attention[:, 1:]).all()
    as_collated = not right_padded or not set(tensors) <= {*TOKEN_KEYS, *LABEL_KEYS}
    lengths = attention.sum(1) if right_padded else np.full(len(ids), ids.shape[1])
    sequences = [line[:length].astype(np.int32) for line, length in zip(ids, lengths, strict=True)]
    scored = [np.flatnonzero(mask[1:length]) + 1 for mask, length in zip(completion, lengths, strict=True)]
    count = len(ids) // 2
    groups, margins = [], batch[MARGIN].tolist() if MARGIN in batch else [0.0] * count
    for i in range(count):
        prompt = sequences[i][: scored[i][0] if len(scored[i]) else None]
        group = Group(sequences[i::count], scored[i::count], [(0, 1)], prompt_id=hash_tokens(prompt))
        group.storable, group.margin = not as_collated, margins[i]
        if all(key in batch for key in REFERENCE_KEYS):
            group.reference = np.array([[float(batch[key][i]) for key in REFERENCE_KEYS]], np.float32)
        groups.append(group)
    return Pack(groups, tensors, as_collated)


def with_completion_mask(batch: Batch) -> Batch:
    """A reward model's collator does not say where the prompt ends."""
    return {"completion_mask": batch["attention_mask"], **batch} if "attention_mask" in batch else batch


def pack_of(batch: Batch, reread: bool = False) -> Pack:
    """The pack of a batch. With `reread`, edits that a subclass made to the tensors win over the attached pack."""
    pack: Pack | None = batch.get("pack")
    if pack is None:
        return pack_from_tensors(batch)
    if not reread or "input_ids" not in batch or any(group.pairs != [(0, 1)] for group in pack.groups):
        return pack
    fresh = pack_from_tensors(batch)
    if len(fresh.groups) == len(pack.groups):
        fresh.mean_chosen_length = pack.mean_chosen_length
        for old, new in zip(pack.groups, fresh.groups, strict=True):
            new.row, new.filler = old.row, old.filler
            if new.digest == old.digest and new.reference is None:
                new.reference = old.reference
    return fresh


@dataclass
class PackCollator:
    """Wraps the trainer's collator, and adds the key "pack". The pack stays on the host, so planning needs no sync."""

    collator: Collator
    images: ImageTokens | None = None  # If rows with images can go on the tree.
    training: bool = False
    limits: Limits = Limits(None)

    def __call__(self, rows: list[dict[str, Cell]]) -> Batch:
        batch = self._collate(rows)
        for group in batch["pack"].groups:
            group.filler = group.filler or group.row == FILLER_ROW
        return batch

    def _drop_rows_without_room(self, groups: Sequence[Group]) -> None:
        """Text rows like these go when they are tokenized. An image's tokens are known only now."""
        full = [group for group in groups if not all(map(len, group.scored))]
        if full:
            notify(f"rows {[group.row for group in full]} give no score, as images and prompt fill `max_length`.")
        for group in [] if self.training and len(full) == len(groups) else full:  # A step needs a row to run.
            group.filler = True

    def _collate(self, rows: list[dict[str, Cell]]) -> Batch:
        stock: Any = self.collator
        if stock.__class__ is DataCollatorForPreference:
            groups = [group_from_row(row, stock.max_length, stock.truncation_mode == "keep_end") for row in rows]
            given = [key for key in REFERENCE_KEYS if all(row.get(key) is not None for row in rows)]
            scores = {key: torch.tensor([row[key] for row in rows]) for key in given}
            return {**pad_groups(groups, stock.pad_token_id, stock.pad_to_multiple_of), **scores, "pack": Pack(groups)}
        if stock.__class__ is reward_trainer.DataCollatorForPreference:
            groups = [whole_group(row, self.limits.max_length) for row in rows]
            margins = {MARGIN: torch.tensor([group.margin for group in groups])} if MARGIN in rows[0] else {}
            return {**pad_groups(groups, stock.pad_token_id, stock.pad_to_multiple_of), **margins, "pack": Pack(groups)}
        if "completions_ids" in rows[0]:
            raise ValueError("A custom `data_collator` takes pairs. Remove it, or write the ranked rows out as pairs.")
        vision = stock.__class__ is DataCollatorForVisionPreference
        rows = list(map(with_image_list, rows)) if vision else rows
        batch = self.collator([{key: value for key, value in row.items() if key not in OWN_COLUMNS} for row in rows])
        batch = with_completion_mask(batch) if self.limits.whole else batch
        pack = pack_from_tensors(batch)
        if len(pack.groups) == len(rows):
            for group, row in zip(pack.groups, rows, strict=True):
                group.row = int(row.get(ROW, -1))
                if self.limits.whole and "prompt_ids" in row:
                    group.prompt_id = hash_tokens(np.asarray(row["prompt_ids"], np.int32))
        if vision:
            self._drop_rows_without_room(pack.groups)
        if vision and self.images and attach_pictures(pack.groups, rows, dict(batch), self.images):
            return {**batch, "pack": Pack(pack.groups)}
        separable = vision and has_one_image_a_line(rows, batch)
        return {**batch, "pack": Pack(pack.groups, as_collated=pack.as_collated, separable=separable)}
