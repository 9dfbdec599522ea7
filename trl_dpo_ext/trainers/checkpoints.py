"""Saving and resuming, and the optimizer that is set up around them."""

from pathlib import Path
from typing import Any

import trl

from ..models.restore import keeping_trainable_weights
from ..notices import notify
from ..parallel.shards import gathered_state_dict, is_partitioned
from ..reference import checkpoints
from .updates import LOSES_UPDATES, dither_zero_masters, keep_small_updates


class CheckpointHooks(trl.DPOTrainer):
    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        synced, tokens = self.args.sync_ref_model, self._total_train_tokens
        checkpoints.save_reference(folder, self._reference, synced, tokens, self.args.should_save)
        super()._save_checkpoint(model, trial)

    def _resume(self, folder: Path) -> None:
        self._at_start = False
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
        if _internal_call or not (self.is_deepspeed_enabled and unreachable):
            super().save_model(output_dir, _internal_call)
            return
        state = gathered_state_dict(self.model, keep=self.args.should_save)
        if self.args.should_save:
            self._save(output_dir or self.args.output_dir, state_dict=state)
        if self.args.push_to_hub:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
