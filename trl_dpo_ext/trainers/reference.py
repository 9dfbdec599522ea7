"""When the reference runs, is checked, and leaves memory."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import trl
from datasets import Dataset
from torch import Tensor
from transformers import TrainerCallback

from ..compat.patch import attributes, evaluating
from ..data.collate import pack_of
from ..engine.pairs import PairLogps
from ..engine.rounding import Dice
from ..reference.models import SeparateModel
from ..reference.precompute import with_reference_columns
from ..reference.scores import disagreement
from ..types import Group, Pack
from .data import named


class ReferenceHooks(trl.DPOTrainer):
    _at_start: bool  # No update has been made, and the reference was taken from the policy.

    @property
    def ref_model(self) -> Any:
        """The second model, which comes back into memory if it has left; or None if the reference is an adapter's."""
        source = self._reference.source if "_reference" in vars(self) else None
        if not isinstance(source, SeparateModel):
            return None
        if source.parked:
            source.bring_back()
        return source.wrapped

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

    @contextmanager
    def _in_evaluation_precision(self) -> Iterator[None]:
        """fp32 for policy and reference alike."""
        reference, models = self._reference, (self.model, self._reference.source.module)
        rounds = any(self._scorer.coarsest_dtype(model) != torch.float32 for model in models)
        if rounds:
            reference = reference.in_fp32(self.model)
        with attributes(self, _reference=reference, _scorer=reference.scorer):
            yield

    def _precision_for(self, dataset_name: str) -> Any:
        return nullcontext() if dataset_name == "train" else self._in_evaluation_precision()

    def _precomputed(self, dataset: Any, name: str) -> Any:
        with self._precision_for(name):
            return with_reference_columns(dataset, name, self._plans, self._reference, self.model)

    def _has_scores(self, dataset: Dataset, name: str) -> bool:
        with self._precision_for(name):
            self._reference.prove_store(self._groups(dataset), self.model)
            return all(self._ranks.gather(self._reference.knows(self._groups(dataset))))

    def _groups(self, dataset: Dataset) -> Iterator[Group]:
        for batch in self._row_loader(dataset):
            yield from batch["pack"].groups

    def _settle_reference(self) -> None:
        """Score up front if asked to, and free the second model once no row is left for it to score."""
        if self.args.precompute_ref_log_probs:
            self._map_datasets(self._precomputed)
        source = self._reference.source
        datasets = [] if self.train_dataset is None else [(self.train_dataset, "train")]
        if self.args.eval_strategy != "no" or not datasets:
            datasets += [(dataset, "eval") for _, dataset in named(self.eval_dataset)]
        parkable = isinstance(source, SeparateModel) and source.owned and not (source.parked or self._batch_hooks)
        tables = bool(datasets) and all(isinstance(dataset, Dataset) for dataset, _ in datasets)
        if parkable and tables and all(self._has_scores(dataset, name) for dataset, name in datasets):
            source.park(self.args.output_dir)

    def _check_start(self, pack: Pack, policy: PairLogps, reference: PairLogps) -> None:
        """Before the first update, a reference that was taken from the policy must agree with it."""
        if not self._at_start:
            return
        self._at_start = False
        noise = self._scorer.token_noise(self.model)
        if any(self._ranks.gather(disagreement(policy, reference, noise))):
            with torch.no_grad(), evaluating(self.model):  # Dropout and noise are allowed to differ.
                policy = self._forward(self.model, pack.as_batch())
            if gap := max(self._ranks.gather(disagreement(policy, reference, noise))):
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
            self.source.follow(model, args.ref_model_mixup_alpha, Dice(state.global_step, args.seed, 0))
