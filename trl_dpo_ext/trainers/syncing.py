"""`sync_ref_model`: the reference follows the policy, as in TR-DPO (arXiv 2404.09656)."""

import trl
from torch.nn import Module
from transformers import TrainerCallback, TrainerState

from ..engine.rounding import Dice
from ..reference.models import SeparateModel


class SyncReference(TrainerCallback):
    def __init__(self, source: SeparateModel) -> None:
        self.source = source

    def on_step_end(
        self, args: trl.DPOConfig, state: TrainerState, control: object, model: Module, **_: object
    ) -> None:
        if state.global_step % args.ref_model_sync_steps == 0:
            self.source.follow(model, args.ref_model_mixup_alpha, Dice(state.global_step, args.seed, 0))
