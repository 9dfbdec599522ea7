"""The state that the policy is in while a pack runs forward and backward. It is the user's model again afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

from accelerate import Accelerator
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ..compat.attention import attending_with, text_configs
from ..compat.trainer import accumulating
from ..compat.wrappers import language_model
from ..engine.casts import RandomCasts, computing_with
from ..engine.precision import Precision
from ..models.dropout import Rate, zeroed
from .updates import switch_mode


@dataclass
class Passes:
    policy: Module
    accelerator: Accelerator
    precision: Precision
    dropout: list[Rate]  # The rates to turn off.
    casts: RandomCasts
    subclass_sees_batches: bool  # A subclass may call parts of it outside autocast.
    _copies: dict[Module, Tensor] = field(default_factory=dict)

    @contextmanager
    def step(self, wrapped: Module, optimizer: Optimizer | None) -> Iterator[None]:
        """Around all packs of a step. `wrapped` is the policy inside DDP or DeepSpeed."""
        wrapped.train()
        switch_mode(optimizer, "train")
        self._copies = self.casts.copies(self.policy)
        try:
            with self.casts.on_shards(self.policy):
                yield
        finally:
            self._copies = {}

    @contextmanager
    def pack(self, wrapped: Module, last: bool) -> Iterator[None]:
        with accumulating(self.accelerator, wrapped, last), self.as_in_training(), computing_with(self._copies):
            yield

    @contextmanager
    def as_in_training(self) -> Iterator[None]:
        with (
            zeroed(self.dropout),
            nullcontext() if self.subclass_sees_batches else self.precision.without_adapter_casts(self.policy),
            # A backward pass that fails would leave the tree's attention on for as long as its error is held.
            attending_with(None, text_configs(language_model(self.policy))),
        ):
            yield
