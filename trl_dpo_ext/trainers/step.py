"""The bookkeeping of one optimizer step."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..parallel.ranks import Ranks
from ..types import Pack


def mark_padding_rows(pack: Pack, accelerator: Any) -> None:
    """Accelerate fills the last batch of an epoch with rows from its start, so that every rank has one."""
    state = accelerator.gradient_state
    if accelerator.num_processes > 1 and state.end_of_dataloader and state.remainder > 0 and accelerator.even_batches:
        full = state.active_dataloader.total_batch_size // accelerator.num_processes
        for group in pack.groups[max(state.remainder - accelerator.process_index * full, 0) :]:
            group.filler = True


@dataclass
class Step:
    """The micro-batches and losses of the step in progress."""

    started: bool = False  # All micro-batches are in, so the next one opens a new step.
    batches: list[Pack] = field(default_factory=list)
    losses: list[tuple[Pack, Tensor]] = field(default_factory=list)

    def require_finite_losses(self, number: int, ranks: Ranks) -> None:
        """The step's one wait for the device."""
        rows = [group.row for pack, _ in self.losses for group in pack.groups for _ in group.pairs]
        finite = torch.cat([losses for _, losses in self.losses]).isfinite().tolist()
        own = [row for row, good in zip(rows, finite, strict=True) if not good]
        if bad := sorted({row for rows in ranks.gather(own) for row in rows}):
            raise not_finite("loss", number, bad)

    def rows(self) -> list[int]:
        return sorted(group.row for pack, _ in self.losses for group in pack.groups if not group.filler)


def not_finite(what: str, step: int, rows: list[int], updated: bool = False) -> FloatingPointError:
    state = "DeepSpeed has made its update, so go back to a checkpoint" if updated else "No update was made from it"
    return FloatingPointError(
        f"The {what} is not finite at step {step}, on rows {rows[:50]} of the training set. {state}. Check these rows, "
        "lower the learning rate, or use bf16 in place of fp16."
    )
