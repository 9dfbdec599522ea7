"""Evens out the end of a stream over several ranks, without counting any row twice."""

from collections.abc import Iterator
from typing import Any

from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import IterableDataset

from ..parallel.ranks import Ranks
from .collate import filler_pack
from .groups import FILLER_ROW, ROW


class _Filled(IterableDataset):
    """A stream whose last batch is filled with marked rows."""

    def __init__(self, rows: Any, multiple: int) -> None:
        self.rows, self.multiple = rows, multiple

    def set_epoch(self, epoch: int) -> None:
        self.rows.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        count = 0
        for row in self.rows:
            count += 1
            yield row
        for _ in range(-count % self.multiple):
            yield {**row, ROW: FILLER_ROW}


def mark_repeats(loader: Any) -> None:
    """Where all ranks read one stream, accelerate would fill its last batch with rows that look like any other."""
    shard = loader.dataset
    if isinstance(shard, IterableDatasetShard) and not shard.drop_last:
        shard.dataset = _Filled(shard.dataset, shard.batch_size * (1 if shard.split_batches else shard.num_processes))


def as_many_on_every_rank(batches: list[dict[str, Any]], ranks: Ranks) -> list[dict[str, Any]]:
    """Where each rank reads files of its own, one runs out first, and would start the next epoch alone."""
    missing = max(ranks.gather(len(batches))) - len(batches)
    return batches + [filler_pack().as_batch() for _ in range(missing)]
