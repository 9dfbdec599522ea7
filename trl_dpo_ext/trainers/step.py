"""The bookkeeping of one optimizer step."""

import math
from dataclasses import dataclass, field

import torch
from accelerate import Accelerator
from torch import Tensor

from ..engine.pairs import PairLogps
from ..engine.reading import as_micro_batch
from ..metrics.records import Records
from ..parallel.ranks import Ranks
from ..types import Batch, Pack


@dataclass
class Step:
    """The micro-batches, records and losses of the step in progress."""

    micro_batches: list[Pack] = field(default_factory=list)
    complete: bool = False  # All micro-batches are in, so the next one opens a new step.
    number: int = 0
    records: Records = field(default_factory=Records)
    losses: list[tuple[Pack, Tensor]] = field(default_factory=list)

    def collect(self, batch: Batch, accelerator: Accelerator) -> bool:
        """Adds a micro-batch, and tells whether it was the step's last."""
        self.micro_batches = [*([] if self.complete else self.micro_batches), as_micro_batch(batch)]
        self.complete = accelerator.sync_gradients
        if self.complete:
            _mark_padding_rows(self.micro_batches[-1], accelerator)
        return self.complete

    def start(self, number: int) -> None:
        """Also after a try that ran out of memory, whose results do not count."""
        self.number, self.records, self.losses = number, Records(), []

    def add(self, pack: Pack, policy: PairLogps, reference: PairLogps, pair_losses: Tensor) -> None:
        self.records.add(pack, policy, reference)
        self.losses.append((pack, pair_losses.detach()))

    def require_finite_losses(self, ranks: Ranks) -> None:
        """The step's one wait for the device."""
        rows = [group.row for pack, _ in self.losses for group in pack.groups for _ in group.pairs]
        finite = torch.cat([losses for _, losses in self.losses]).isfinite().tolist()
        own = [row for row, good in zip(rows, finite, strict=True) if not good]
        if bad := sorted({row for rows in ranks.gather(own) for row in rows}):
            raise self._not_finite("loss", bad, updated=False)

    def require_finite_gradient(self, norm: float, updated: bool) -> None:
        if not 0 <= norm < math.inf:  # DeepSpeed may report an overflow as -1.
            rows = sorted(group.row for pack, _ in self.losses for group in pack.groups if not group.filler)
            raise self._not_finite("gradient", rows, updated)

    def _not_finite(self, what: str, rows: list[int], updated: bool) -> FloatingPointError:
        state = "DeepSpeed has made its update, so go back to a checkpoint" if updated else "No update was made from it"
        return FloatingPointError(
            f"The {what} is not finite at step {self.number}, on rows {rows[:50]} of the training set. {state}. Check "
            "these rows, lower the learning rate, or use bf16 in place of fp16."
        )


def _mark_padding_rows(pack: Pack, accelerator: Accelerator) -> None:
    """Accelerate fills the last batch of an epoch with rows from its start, so that every rank has one."""
    state = accelerator.gradient_state
    if accelerator.num_processes > 1 and state.end_of_dataloader and state.remainder > 0 and accelerator.even_batches:
        full = state.active_dataloader.total_batch_size // accelerator.num_processes
        for group in pack.groups[max(state.remainder - accelerator.process_index * full, 0) :]:
            group.filler = True
