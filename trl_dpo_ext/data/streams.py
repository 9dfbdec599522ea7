"""Evens out the end of a stream over several ranks, without counting any row twice."""

from collections.abc import Iterator
from dataclasses import dataclass

from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import DataLoader, IterableDataset

from ..parallel.ranks import Ranks
from ..types import Batch, Rows
from .collate import filler_pack
from .groups import FILLER_ROW, ROW
from .turns import Cell


class _Filled(IterableDataset):
    """A stream whose last batch is filled with marked rows."""

    def __init__(self, rows: Rows, multiple: int) -> None:
        self.rows, self.multiple = rows, multiple

    def set_epoch(self, epoch: int) -> None:
        self.rows.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Cell]]:
        count = 0
        for row in self.rows:
            count += 1
            yield row
        for _ in range(-count % self.multiple):
            yield {**row, ROW: FILLER_ROW}


def mark_repeats(loader: DataLoader) -> None:
    """Where all ranks read one stream, accelerate would fill its last batch with rows that look like any other."""
    shard = loader.dataset
    if isinstance(shard, IterableDatasetShard) and not shard.drop_last:
        shard.dataset = _Filled(shard.dataset, shard.batch_size * (1 if shard.split_batches else shard.num_processes))


@dataclass
class StreamEnds:
    """Where each rank reads files of its own, one runs out first, and would start the next epoch alone."""

    ranks: Ranks
    _ended: object = None  # Trainer goes on asking a finished epoch for batches, up to `max_steps` times.

    def evened(self, batches: list[Batch], epoch: object) -> list[Batch]:
        """A step's micro-batches, with fillers up to the number that any rank has."""
        if epoch is self._ended:
            return batches
        most = max(self.ranks.gather(len(batches)))
        self._ended = None if most else epoch
        return batches + [filler_pack().as_batch() for _ in range(most - len(batches))]
