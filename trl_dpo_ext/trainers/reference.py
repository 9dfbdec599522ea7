"""When the reference runs, is checked, and leaves memory."""

from typing import Any

import numpy as np
import torch
import trl
from datasets import Dataset
from torch import Tensor
from transformers import TrainerCallback

from ..data.collate import pack_of
from ..data.groups import Pack
from ..engine.pairs import PairLogps
from ..engine.scorer import evaluating
from ..reference.models import SeparateModel
from ..reference.precompute import with_reference_columns
from ..reference.scores import disagreement
from .data import named


class ReferenceHooks(trl.DPOTrainer):
    _at_start: bool  # No update has been made, and the reference was taken from the policy.

    @property
    def ref_model(self) -> Any:
        """The second model, or None while there is none in memory."""
        source = self._reference.source if "_reference" in vars(self) else None
        return source.wrapped if isinstance(source, SeparateModel) and not source.parked else None

    @ref_model.setter
    def ref_model(self, model: Any) -> None:
        if "_reference" in vars(self):
            raise AttributeError("The reference is fixed when the trainer is built. Pass `ref_model` to a new trainer.")

    def compute_ref_log_probs(self, model: Any, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """As in TRL: the reference's log-probabilities of the chosen and of the rejected answers."""
        pack = pack_of(inputs)
        self._reference.fill([pack], self.model)
        logps = torch.from_numpy(np.concatenate([group.reference for group in pack.groups])).to(self.args.device)
        return logps[:, 0], logps[:, 1]

    def _settle_reference(self) -> None:
        """Score up front if asked to, and free the second model once no row is left for it to score."""
        if self.args.precompute_ref_log_probs:
            self._map_datasets(
                lambda d, name: with_reference_columns(d, name, self._plans, self._reference, self.model)
            )
        source = self._reference.source
        evaluated = self.args.eval_strategy != "no" or self.train_dataset is None
        datasets = [self.train_dataset, *(dataset for _, dataset in named(self.eval_dataset) if evaluated)]
        datasets = [dataset for dataset in datasets if dataset is not None]
        parkable = isinstance(source, SeparateModel) and source.owned and not (source.parked or self._batch_hooks)
        if parkable and datasets and all(isinstance(dataset, Dataset) for dataset in datasets):
            groups = (group for d in datasets for batch in self._row_loader(d) for group in batch["pack"].groups)
            if all(self._ranks.gather(self._reference.knows(groups))):
                source.park(self.args.output_dir)

    def _check_start(self, pack: Pack, policy: PairLogps, reference: PairLogps) -> None:
        """Before the first update, a reference that was taken from the policy must agree with it."""
        if not self._at_start:
            return
        self._at_start = False
        dtype = self._scorer.coarsest_dtype(self.model)
        if any(self._ranks.gather(disagreement(policy, reference, dtype))):
            with torch.no_grad(), evaluating(self.model):  # Dropout and noise are allowed to differ.
                policy = self._forward(self.model, pack.as_batch())
            if gap := max(self._ranks.gather(disagreement(policy, reference, dtype))):
                raise RuntimeError(
                    f"Before any update, the log-probabilities of policy and reference differ by up to {gap:.3g}. "
                    "The model has changed since the trainer was built, or differs between ranks. Build the trainer "
                    "after the change, or pass the reference that you mean as `ref_model`."
                )


class SyncReference(TrainerCallback):
    def __init__(self, source: Any) -> None:
        self.source = source

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        if state.global_step % args.ref_model_sync_steps == 0:
            self.source.follow(model, args.ref_model_mixup_alpha)
