"""Prepares datasets, and builds the loaders."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import trl
from datasets import Dataset, IterableDataset

from ..compat.patch import attributes
from ..config import option
from ..data.check import DataCheck
from ..data.collate import OWN_COLUMNS, PackCollator
from ..data.groups import ROW
from ..data.prepare import first_row, prepare, token_counts
from ..data.streams import as_many_on_every_rank, mark_repeats
from ..engine.memory import scoring_budget
from ..engine.packing import Plan
from ..engine.reading import RowLoader, read_plans
from ..notices import notify
from ..reference.precompute import why_not_the_reference, without_reference_columns
from ..scoring import note_unscored


class DataHooks(trl.DPOTrainer):
    train_dataset: Any
    _train_check: DataCheck | None = None
    _flops_per_token: int | None = None
    _ended_epoch: Any = None  # Trainer goes on asking a finished stream for batches, up to `max_steps` times.

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        with trl.trainer.utils.global_then_local_main_first():
            dataset, check = prepare(dataset, processing_class, self._limits, dataset_name, args.dataset_num_proc)
        if dataset_name == "score":
            note_unscored(check)
        else:
            self.accelerator.print(check.text(None if dataset_name == "train" else self._train_check))
        if dataset_name == "train":
            self._train_check = check
        return dataset

    def _prepared(self, dataset: Any, name: str) -> Any:
        row = first_row(dataset, name)
        given = {"ref_chosen_logps", "ref_rejected_logps"} <= row.keys()
        if given and (reason := why_not_the_reference(row, self._has_ref_model)):
            dataset = without_reference_columns(dataset, row)
            if name == "train":
                notify(f"the train dataset's `ref_*_logps` columns are not its reference scores, since {reason}.")
        elif given:
            if self.args.sync_ref_model:
                raise ValueError("`sync_ref_model` would make the `ref_*_logps` columns stale. Remove them.")
            if name == "train":
                self._at_start = False
            notify(f"the {name} dataset's own `ref_*_logps` columns are used as its reference scores.")
        if not self._is_vision_dataset:
            return self._prepare_dataset(dataset, self.processing_class, self.args, name)
        # Numbers from an earlier preparation are wrong once rows have been filtered.
        dataset = dataset.remove_columns(ROW) if ROW in row else dataset
        return dataset.add_column(ROW, np.arange(len(dataset))) if isinstance(dataset, Dataset) else dataset

    def _map_datasets(self, function: Any) -> None:
        if self.train_dataset is not None:
            self.train_dataset = function(self.train_dataset, "train")
        mapped = {
            name: function(dataset, f"eval {name}".removesuffix(" eval")) for name, dataset in named(self.eval_dataset)
        }
        self.eval_dataset: Any = mapped if isinstance(self.eval_dataset, dict) else mapped.get("eval")

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        ranked = [] if self._is_vision_dataset else ["completions_ids", "scores"]
        self._signature_columns: list[str] = list(dict.fromkeys([*self._signature_columns, *OWN_COLUMNS, *ranked]))

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        **_: Any,
    ) -> Any:
        if not is_training:
            return self._row_loader(dataset)
        with attributes(self, data_collator=PackCollator(self.data_collator)):
            loader = super()._get_dataloader(dataset, description, batch_size, sampler_fn, is_training)
        mark_repeats(loader)
        return loader

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        """Samplers that group by length look for a column of lengths, or else for `input_ids`."""
        dataset, name = self.train_dataset, self.args.length_column_name
        if self.args.train_sampling_strategy in ("group_by_length", "batch_rebalance") and isinstance(dataset, Dataset):
            if name in dataset.column_names:
                return super()._get_train_sampler(dataset)
            if "prompt_ids" not in dataset.column_names:
                raise ValueError(f"To sample rows with images by length, give each row's length in a `{name}` column.")
            prompts, answers, counts = token_counts(dataset)
            longest = prompts + np.maximum.reduceat(answers, counts.cumsum() - counts)
            train_dataset = Dataset.from_dict({name: longest})
        return super()._get_train_sampler(train_dataset)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> tuple[list[Any], Any]:
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if isinstance(self.train_dataset, IterableDataset) and epoch_iterator is not self._ended_epoch:
            batches = as_many_on_every_rank(batches, self._ranks)
            self._ended_epoch = None if batches else epoch_iterator
        return batches, count

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """Trainer would count the model's weights again for every micro-batch."""
        if self._flops_per_token is None:
            self._flops_per_token = super().floating_point_ops({"input_ids": torch.zeros(1)})
        return self._flops_per_token * inputs["input_ids"].numel()

    def _row_loader(self, dataset: Any) -> RowLoader:
        collate = PackCollator(self.data_collator)
        if isinstance(dataset, Dataset):
            dataset = self._remove_unused_columns(dataset)
        else:
            collate = self._get_collator_with_removed_columns(collate)
        options = {"batch_size": self.args.eval_batch_size, "num_workers": self.args.dataloader_num_workers}
        return RowLoader(dataset, self._ranks, collate_fn=collate, **options)

    def _plans(self, source: Any) -> Iterator[Plan]:
        loader = source if isinstance(source, torch.utils.data.DataLoader) else self._row_loader(source)
        scorer = self._scorer
        budget = scoring_budget(scorer.device, scorer.tree, scorer.pad_to_multiple_of, scorer.sharded)
        return read_plans(loader, self._ranks, budget.capped(option(self.args, "max_pack_tokens")), self._whole_batches)


def named(datasets: Any) -> list[tuple[str, Any]]:
    if isinstance(datasets, dict):
        return list(datasets.items())
    return [] if datasets is None else [("eval", datasets)]
