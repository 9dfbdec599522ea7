"""The logits that TRL hands to `compute_metrics`."""

from collections.abc import Callable, Collection
from functools import cached_property

import numpy as np
import psutil
import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import EvalPrediction

from ..data.collate import pack_of, padded_order
from ..metrics.records import Table
from ..types import Batch


def stack_logits(loader: DataLoader, logits_of: Callable[[Batch], torch.Tensor]) -> tuple[np.ndarray, np.ndarray]:
    """Logits and token ids of every chosen sequence in order, then of every rejected one, padded with -100."""
    batches = list(loader)
    width = max(batch["input_ids"].size(1) for batch in batches)
    answers = np.array([answer for batch in batches for _, answer in padded_order(pack_of(batch).groups)])
    places = np.argsort(np.argsort(answers, kind="stable"))
    logits, labels = np.zeros(0, np.float32), np.full((len(places), width), -100)
    for batch in batches:
        lines, length = batch["input_ids"].shape
        own, places = places[:lines], places[lines:]
        values = logits_of(batch).cpu().numpy()
        if not logits.size:
            shape = (len(labels), width, *values.shape[2:])
            if (needed := np.prod(shape, dtype=float) * values.itemsize) > psutil.virtual_memory().available:
                raise MemoryError(
                    f"The logits of this dataset would take {needed / 1e9:,.0f} GB. Use `trainer.score(dataset)`, or "
                    "`prediction.scores` in `compute_metrics`, for one row of numbers per pair."
                )
            logits = np.full(shape, -100, values.dtype)
        logits[own, :length] = values[:, -length:]
        labels[own, :length] = batch["input_ids"].cpu().numpy()
    return logits, labels


def stack_rewards(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """A reward model's logits in the same order, and for labels 1 where an answer is the chosen one."""
    rewards = np.concatenate([table["chosen_reward"], table["rejected_reward"]])
    return rewards[:, None].astype(np.float32), np.repeat([1, 0], len(rewards) // 2)


class Prediction(EvalPrediction):
    """What `compute_metrics` gets: TRL's logits and token ids, computed only if they are read, and the score table."""

    def __init__(
        self,
        logits: Callable[[], tuple[np.ndarray, np.ndarray]],
        scores: Dataset,
        losses: np.ndarray,
        extras: Collection[str],
    ) -> None:
        self.scores, self._compute, self._extras = scores, logits, extras
        self.losses = losses if "loss" in extras else None

    @cached_property
    def elements(self) -> tuple[np.ndarray | None, ...]:
        logits, ids = self._compute()
        return (
            logits,
            ids,
            *([ids] if "inputs" in self._extras else []),
            *([self.losses] if "loss" in self._extras else []),
        )

    predictions = property(lambda self: self.elements[0])
    label_ids = property(lambda self: self.elements[1])
    inputs = property(lambda self: self.elements[1] if "inputs" in self._extras else None)
