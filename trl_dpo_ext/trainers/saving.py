"""What a saved model or a checkpoint holds beside Trainer's own files, and resuming from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import trl
from accelerate import DeepSpeedPlugin
from accelerate.utils import is_peft_model
from torch.nn import Module

from ..compat.sharded import is_partitioned
from ..config import option
from ..reference import checkpoints, runs
from ..reference.scores import Reference
from .monitor import Monitor
from .resuming import checkpoint_to_resume, marked_unfinished


class Saving:
    """All ranks must call its methods together."""

    def __init__(self, args: trl.DPOConfig, run: runs.Run, reference: Reference, zero: DeepSpeedPlugin | None) -> None:
        self.args, self.run, self.reference, self.zero = args, run, reference, zero
        self._taken_from_policy, self._synced = reference.equals_policy, option(args, "sync_ref_model")
        self._recorded = False  # Whether the checkpoint that is being resumed tells its reference.

    def record_run(self, folder: Path, policy: Module) -> None:
        if not self.args.should_save:
            return
        folder.mkdir(parents=True, exist_ok=True)
        runs.save_run(self.run, folder)
        # Loaders would take an earlier run's adapter for the model.
        if not is_peft_model(policy) and (stale := folder / "adapter_config.json").exists():
            stale.replace(stale.with_suffix(".json.replaced"))

    def must_gather(self, policy: Module, engine: Module | None) -> bool:
        """Without its gather flag, ZeRO-3 saves no loadable weights; and before training there is no engine to ask."""
        return self.zero is not None and (engine is None or any(map(is_partitioned, policy.parameters())))

    @contextmanager
    def checkpoint(self, folder: Path, monitor: Monitor) -> Iterator[None]:
        """Around Trainer's part of it."""
        with marked_unfinished(folder, self.reference.ranks):
            checkpoints.save_reference(folder, self.reference, self._synced, monitor.tokens, self.args.should_save)
            yield

    def resume(self, request: bool | str | Path | None, monitor: Monitor) -> str | None:
        """Finds the checkpoint for Trainer to load, and restores or checks what Trainer does not know of."""
        ranks = self.reference.ranks
        folder = checkpoint_to_resume(request, str(self.args.output_dir), ranks)
        if folder is None:
            return None
        self.reference.equals_policy = False
        runs.check_resumed_settings(folder, self.run)
        record = checkpoints.read_record(folder, ranks)
        checkpoints.check_zero_layout(folder, record, ranks, self.zero)
        self._recorded = record is not None
        if record is not None:
            checkpoints.restore_reference(folder, record, self.reference, self._synced)
            monitor.tokens = record["num_tokens"]
        return str(folder)

    def check_loaded(self, folder: Path, policy: Module, step: int) -> None:
        if not self._recorded:
            synced = self._synced and step >= self.args.ref_model_sync_steps
            checkpoints.check_unrecorded(folder, self.reference, policy, self._taken_from_policy, synced)
