"""Saving and resuming, and the optimizer that is set up around them."""

from pathlib import Path
from typing import Any

import transformers.trainer
import trl
from accelerate.utils import is_peft_model
from transformers.trainer_utils import rotate_checkpoints

from ..compat.patch import attributes
from ..compat.restore import keeping_trainable_weights
from ..notices import notify
from ..parallel.shards import gathered_state_dict, is_partitioned
from ..reference import checkpoints, runs
from .resuming import marked_unfinished
from .updates import LOSES_UPDATES, dither_zero_masters, keep_small_updates


def _later(**_: Any) -> None:
    """Stands in for the removal of old checkpoints."""


class CheckpointHooks(trl.DPOTrainer):
    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        synced, tokens = self.args.sync_ref_model, self._total_train_tokens
        # Old checkpoints go only once the new one is whole on every rank.
        with marked_unfinished(folder, self._ranks), attributes(transformers.trainer, rotate_checkpoints=_later):
            checkpoints.save_reference(folder, self._reference, synced, tokens, self.args.should_save)
            super()._save_checkpoint(model, trial)
        if self.args.should_save:
            keep, best = self.args.save_total_limit, self.state.best_model_checkpoint
            rotate_checkpoints(str(folder.parent), save_total_limit=keep, best_model_checkpoint=best, use_mtime=True)

    def _resume(self, folder: Path) -> None:
        self._at_start = False
        runs.check_resumed_settings(folder, self._run)
        self._record = checkpoints.read_record(folder, self._ranks)
        checkpoints.check_zero_layout(folder, self._record, self._ranks, self.accelerator.state.deepspeed_plugin)
        if self._record is not None:
            checkpoints.restore_reference(folder, self._record, self._reference, self.args.sync_ref_model)
            self._total_train_tokens = self._record["num_tokens"]

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        if resume_from_checkpoint is None:
            self._keep_small_updates(resuming=False)
        if resume_from_checkpoint is not None and self._record is None:
            synced = self.args.sync_ref_model and self.state.global_step >= self.args.ref_model_sync_steps
            folder = Path(resume_from_checkpoint)
            checkpoints.check_unrecorded(folder, self._reference, self.model, self._implicit_reference, synced)
        return prepared

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._keep_small_updates(resuming=True)  # First, or loading would round the optimizer's state.
        super()._load_optimizer_and_scheduler(checkpoint)

    def _keep_small_updates(self, resuming: bool) -> None:
        seed = self.args.seed
        if self.is_deepspeed_enabled:
            if not resuming:
                dither_zero_masters(self.model, seed)
        elif self._updates_in_backward:
            if any(weight.requires_grad and weight.element_size() == 2 for weight in self.model.parameters()):
                notify(LOSES_UPDATES)
        elif way := keep_small_updates(self.optimizer, self._ranks, seed, lambda: self.state.global_step):
            self._update_note = f" Half-precision weights learn through {way}."

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        with keeping_trainable_weights(self.model):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        with keeping_trainable_weights(self.model):
            super()._load_best_model()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # Without its gather flag, ZeRO-3 saves no loadable weights; and before training there is no engine to ask.
        unreachable = self.deepspeed is None or any(map(is_partitioned, self.model.parameters()))
        folder, gathers = (
            output_dir or self.args.output_dir,
            self.is_deepspeed_enabled and unreachable and not _internal_call,
        )
        if self.args.should_save:  # First, so that a push to the Hub has it.
            Path(folder).mkdir(parents=True, exist_ok=True)
            runs.save_run(self._run, Path(folder))
            # Loaders would take an earlier run's adapter for the model.
            if not is_peft_model(self.model) and (stale := Path(folder, "adapter_config.json")).exists():
                stale.replace(stale.with_suffix(".json.replaced"))
        if not gathers:
            super().save_model(output_dir, _internal_call)
            return
        state = gathered_state_dict(self.model, keep=self.args.should_save)
        if self.args.should_save:
            self._save(folder, state_dict=state)
        if self.args.push_to_hub:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
