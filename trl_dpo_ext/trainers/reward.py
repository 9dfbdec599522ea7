"""`RewardTrainer`: the Bradley-Terry loss of a reward model on the `PackedTrainer`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import trl
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import BitsAndBytesConfig, EvalPrediction, TrainerCallback

from ..compat.patch import attributes
from ..compat.trainer import batch_on_device
from ..compat.trl import without_data
from ..config import RewardConfig
from ..data.collate import with_completion_mask
from ..engine.pairs import PairLogps
from ..legacy import overrides, refuse_unknown_arguments
from ..losses import reward_model_loss
from ..metrics.records import Scored, Table
from ..types import AdapterConfig, Batch, Collator, Model, Options, Processor, Rows
from .packed import PackedTrainer
from .parts import assemble
from .policy import PolicyArguments, prepare_policy
from .reward_head import note_padding_token, require_a_head_that_is_saved, with_new_layers
from .rows import sample_for_trl
from .settings import note_idle_options, refuse_reference_metric, validate


class RewardTrainer(PackedTrainer, trl.RewardTrainer):
    """`trl.RewardTrainer` on a prefix tree, with the same constructor. `train_dataset` is needed only to train."""

    def __init__(
        self,
        model: str | Path | Model,
        args: trl.RewardConfig | None = None,
        data_collator: Collator | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        processing_class: Processor | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, LambdaLR | None] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[Optimizer], Options] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: AdapterConfig | None = None,
        **unknown: object,
    ) -> None:
        refuse_unknown_arguments(unknown, args, RewardConfig, trl.RewardConfig)
        if args is None:
            args = RewardConfig(f"{Path(str(getattr(model, 'name_or_path', model))).name}-Reward")
        validate(args)
        refuse_reference_metric(args)
        peft_config = with_new_layers(peft_config, model, args.model_init_kwargs or {})
        sample, padding = sample_for_trl(train_dataset, eval_dataset), args.pad_to_multiple_of
        given = PolicyArguments.of(model, processing_class, quantization_config, peft_config, args)
        if isinstance(given.model, Module):
            require_a_head_that_is_saved(given.model)
        with without_data(self), attributes(args, model_init_kwargs=given.loading):
            super().__init__(
                given.model, args, data_collator, sample, eval_dataset, given.processor, compute_metrics, callbacks,
                optimizers, optimizer_cls_and_kwargs, preprocess_logits_for_metrics, given.quantization, peft_config,
            )  # fmt: skip
        prepare_policy(self.model, args, given.use_cache, trains=train_dataset is not None)
        self._set_up(assemble(self, None, peft_config, padding, self._overrides, needs_reference=False))
        note_idle_options(args, self._scorer.tree, padding)
        note_padding_token(self.model)
        self.train_dataset = train_dataset
        self._parts.preparer.check_order(train_dataset)
        self._map_datasets(self._prepared)

    def _pair_losses(self, policy: PairLogps, reference: PairLogps) -> Tensor:
        chosen_reward, rejected_reward = policy.chosen_logps, policy.rejected_logps
        centering = self.args.center_rewards_coefficient or 0.0
        return reward_model_loss(chosen_reward, rejected_reward, policy.details["wanted_margin"], centering)

    def _table_of(self, scored: Scored) -> Table:
        return scored.reward_table(self._scorer.precision.token_noise(self.model))

    def compute_loss(
        self, model: Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: object = None
    ) -> Any:
        """`inputs` come from one of the trainer's data loaders, or from TRL's collator."""
        return super().compute_loss(model, with_completion_mask(inputs), return_outputs, num_items_in_batch)

    def prediction_step(
        self, model: Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if not prediction_loss_only:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        with torch.no_grad(), self.compute_loss_context_manager():  # Trainer's own would also ask for the logits.
            return self.compute_loss(model, batch_on_device(self, inputs)), None, None

    def _overrides(self, *names: str) -> bool:
        return any(overrides(self, RewardTrainer, name) for name in names)
