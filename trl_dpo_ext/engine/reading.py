"""Reads a dataset as packs, for evaluation and scoring."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from datasets import Dataset
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

from ..data.collate import pack_of
from ..parallel.ranks import Ranks
from ..types import Batch, Collator, Group, Pack, Rows
from .packing import Budget
from .plans import Plan, plan

WINDOW = 256  # Rows that each rank reads before they are packed.


class RowLoader(DataLoader):
    """Each row once, on one rank. Accelerate's loaders repeat rows to even the ranks out."""

    def __init__(self, dataset: Rows, ranks: Ranks, collate: Collator, batch_size: int, workers: int = 0) -> None:
        self.all_rows, self.options = dataset, (collate, batch_size, workers)
        if ranks.size > 1 and isinstance(dataset, Dataset):
            dataset = dataset.select(range(ranks.index, len(dataset), ranks.size) or [])
        elif ranks.size > 1:
            dataset = split_dataset_by_node(dataset, ranks.index, ranks.size)
        self.own_rows = dataset
        # With a generator of its own, reading leaves the random state of training alone.
        super().__init__(dataset, batch_size, num_workers=workers, collate_fn=collate, generator=torch.Generator())

    def groups(self) -> Iterator[Group]:
        for batch in self:
            yield from batch["pack"].groups


def unsplit(loader: DataLoader) -> DataLoader:
    return RowLoader(loader.all_rows, Ranks(), *loader.options) if isinstance(loader, RowLoader) else loader


def as_micro_batch(batch: Batch) -> Pack:
    return replace(pack_of(batch), tensors={key: value for key, value in batch.items() if key != "pack"})


def read_plans(loader: Iterable[Batch], ranks: Ranks, budget: Budget, keep_batches: bool) -> Iterator[Plan]:
    """All ranks must read together. It ends when every rank's loader has."""
    batches = map(as_micro_batch, loader)
    while True:
        window: list[Pack] = []
        for batch in batches:
            window.append(batch)
            if batch.as_collated or sum(pack.rows for pack in window) >= WINDOW:
                break
        if not any(ranks.gather(bool(window))):
            return
        yield plan(window, ranks, budget, keep_batches)
