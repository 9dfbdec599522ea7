"""The private steps of transformers' `Trainer`, opened under names of our own."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import transformers.trainer
import trl
from accelerate import Accelerator
from accelerate.utils.memory import clear_device_cache
from datasets import Dataset
from torch import Tensor
from torch.nn import Module
from torch.utils.data import DataLoader, Sampler
from transformers import Trainer
from transformers.trainer_utils import rotate_checkpoints

from ..types import Batch, Collator, Processor, Rows
from .patch import attributes
from .releases import load_first_adapter
from .restore import keeping_trainable_weights


class OpenTrainer(Trainer):
    """Goes before a TRL trainer among the bases of a class, which fills in the first group of methods."""

    def _before_optimizer_loads(self) -> None:
        raise NotImplementedError

    def _before_first_step(self, checkpoint: Path | None) -> None:
        """The engine and the optimizer exist, and the checkpoint is in them."""
        raise NotImplementedError

    def _before_epoch(self) -> None:
        raise NotImplementedError

    def _before_update(self, gradient_norm: float) -> None:
        raise NotImplementedError

    def _writing_checkpoint(self, folder: Path) -> AbstractContextManager[None]:
        raise NotImplementedError

    def _add_token_columns(self, dataset: Rows, name: str, processor: Processor, workers: int | None) -> Rows:
        raise NotImplementedError

    def _own_columns(self) -> list[str]:
        """Those that the collator needs beside TRL's."""
        raise NotImplementedError

    def _train_sampler(self, build: Callable[[Rows | None], Sampler | None], dataset: Rows | None) -> Sampler | None:
        """`build` makes Trainer's own, for a dataset."""
        raise NotImplementedError

    def _row_loader(self, dataset: Rows) -> DataLoader:
        """For everything but training."""
        raise NotImplementedError

    def _train_loader(self, build: Callable[[], DataLoader]) -> DataLoader:
        """`build` makes Trainer's own."""
        raise NotImplementedError

    # What that class can call

    def _through_trls_preparation(self, dataset: Rows, name: str) -> Rows:
        """Users override that method. Unless they do, it comes to `_add_token_columns`."""
        return self._prepare_dataset(dataset, self.processing_class, self.args, name)

    def _with_used_columns(self, dataset: Rows, collate: Collator) -> tuple[Rows, Collator]:
        if isinstance(dataset, Dataset):
            return self._remove_unused_columns(dataset), collate
        return dataset, self._get_collator_with_removed_columns(collate)

    def _backward(self, loss: Tensor) -> None:
        """Adds to the gradients. The loss has its weight in the step already, so nothing may scale it."""
        if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
            clear_device_cache()
        options: dict[str, object] = {"scale_wrt_gas": False} if self.is_deepspeed_enabled else {}
        if self.args.optim.endswith("lomo"):  # It updates during the pass.
            options["learning_rate"] = self._get_learning_rate()
        self.accelerator.backward(loss, **options)

    def _note_tokens(self, total: int) -> None:
        self._total_train_tokens = total

    def _write_model(self, folder: str, weights: dict[str, Tensor]) -> None:
        self._save(folder, state_dict=weights)

    # Trainer's and TRL's own methods

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self._save_model(output_dir or str(self.args.output_dir), for_checkpoint=_internal_call)

    def _save_model(self, folder: str, for_checkpoint: bool) -> None:
        super().save_model(folder, for_checkpoint)

    def _prepare_dataset(
        self, dataset: Rows, processing_class: Processor, args: trl.DPOConfig, dataset_name: str
    ) -> Rows:
        return self._add_token_columns(dataset, dataset_name, processing_class, args.dataset_num_proc)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = list(dict.fromkeys([*self._signature_columns, *self._own_columns()]))

    def _get_train_sampler(self, train_dataset: Rows | None = None) -> Sampler | None:
        return self._train_sampler(super()._get_train_sampler, train_dataset)

    def _get_dataloader(
        self,
        dataset: Rows,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Rows], Sampler] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> DataLoader:
        if not is_training:
            return self._row_loader(dataset)
        return self._train_loader(partial(super()._get_dataloader, dataset, description, batch_size, sampler_fn, True))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._before_optimizer_loads()
        super()._load_optimizer_and_scheduler(checkpoint)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: DataLoader, resume_from_checkpoint: str | None
    ) -> tuple[Module, DataLoader]:
        prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        self._before_first_step(None if resume_from_checkpoint is None else Path(resume_from_checkpoint))
        return prepared

    def _run_epoch(self, *args: object, **kwargs: object) -> None:
        if self.state.global_step >= self.state.max_steps:  # Resumed from a finished run's last checkpoint.
            self.control.should_training_stop = True
            return
        self._before_epoch()
        super()._run_epoch(*args, **kwargs)

    def _get_grad_norm(self, model: Module, grad_norm: float | None = None) -> float | None:
        grad_norm = super()._get_grad_norm(model, grad_norm)
        # fp16 overflows by design, and skips those steps.
        if grad_norm is not None and not self.args.fp16:
            self._before_update(float(grad_norm))
        return grad_norm

    def _save_checkpoint(self, model: Module, trial: object) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        # Old checkpoints go only once the new one is whole on every rank.
        with self._writing_checkpoint(folder), attributes(transformers.trainer, rotate_checkpoints=lambda **_: None):
            super()._save_checkpoint(model, trial)
        if self.args.should_save:
            keep, best = self.args.save_total_limit, self.state.best_model_checkpoint
            rotate_checkpoints(str(folder.parent), save_total_limit=keep, best_model_checkpoint=best, use_mtime=True)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Module | None = None) -> None:
        with keeping_trainable_weights(self.model):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
            load_first_adapter(self.model, Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        with keeping_trainable_weights(self.model):
            super()._load_best_model()


def batch_on_device(trainer: Trainer, batch: Batch) -> Batch:
    return trainer._prepare_inputs(batch)


@contextmanager
def accumulating(accelerator: Accelerator, model: Module, last: bool) -> Iterator[None]:
    """One pass of a step. DDP averages gradients only in the `last` one, and DeepSpeed updates in it."""
    state = accelerator.gradient_state
    state._set_sync_gradients(last)
    # Without a sync, FSDP would hold whole gradients.
    sharded = accelerator.distributed_type in ("DEEPSPEED", "FSDP")
    with nullcontext() if last or sharded or state.plugin_kwargs.get("sync_each_batch") else accelerator.no_sync(model):
        yield
