"""Reads a dataset as packs, for evaluation and scoring."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from datasets import Dataset
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

from ..data.collate import pack_of
from ..parallel.ranks import Ranks
from ..types import Pack
from .packing import Budget, Plan, plan

WINDOW = 256  # Rows that each rank reads before they are packed.


class RowLoader(DataLoader):
    """Each row once, on one rank. Accelerate's loaders repeat rows to even the ranks out."""

    def __init__(self, dataset: Any, ranks: Ranks, **options: Any) -> None:
        self.all_rows, self.options = dataset, options
        if ranks.size > 1 and isinstance(dataset, Dataset):
            dataset = dataset.select(range(ranks.index, len(dataset), ranks.size) or [])
        elif ranks.size > 1:
            dataset = split_dataset_by_node(dataset, ranks.index, ranks.size)
        # With a generator of its own, reading leaves the random state of training alone.
        super().__init__(dataset, generator=torch.Generator(), **options)


def unsplit(loader: Any) -> Any:
    return RowLoader(loader.all_rows, Ranks(), **loader.options) if isinstance(loader, RowLoader) else loader


def as_micro_batch(batch: dict[str, Any]) -> Pack:
    return replace(pack_of(batch), tensors={key: value for key, value in batch.items() if key != "pack"})


def read_plans(loader: Iterable[dict[str, Any]], ranks: Ranks, budget: Budget, keep_batches: bool) -> Iterator[Plan]:
    """All ranks must read together. It ends when every rank's loader has."""
    batches = map(as_micro_batch, loader)
    while True:
        window: list[Pack] = []
        for batch in batches:
            window.append(batch)
            if batch.verbatim or sum(pack.rows for pack in window) >= WINDOW:
                break
        planned = plan(window, ranks, budget, keep_batches)
        if not planned.rows:
            return
        yield planned
