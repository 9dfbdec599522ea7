"""`DPOTrainer`: DPO's loss and reference on the `PackedTrainer`, whose file shows a whole step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
import torch
import trl
from datasets import Dataset
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import BitsAndBytesConfig, EvalPrediction, TrainerCallback

from .. import losses
from ..compat.patch import attributes
from ..compat.trl import without_data_or_reference
from ..config import DPOConfig, option
from ..data.collate import pack_of
from ..engine.pairs import PairLogps
from ..engine.plans import Plan
from ..legacy import overrides, refuse_old_hooks, refuse_unknown_arguments
from ..metrics.records import Scored, Table
from ..models.rewards import holds_a_classifier, is_reward_model
from ..reference.models import SeparateModel
from ..reference.precompute import score_repeated_prompts, with_reference_columns
from ..types import AdapterConfig, Batch, Collator, Model, Processor, Rows
from .packed import PackedTrainer
from .parts import assemble
from .policy import PolicyArguments, prepare_policy
from .rows import named, sample_for_trl
from .settings import note_idle_dpo_options, note_idle_options, validate_dpo


class DPOTrainer(PackedTrainer, trl.DPOTrainer):
    """`trl.DPOTrainer` on a prefix tree, with the same constructor. `train_dataset` is needed only to train.

    Override `dpo_loss` for a loss of your own, and `concatenated_forward` for log-probabilities of your own.
    """

    def __init__(
        self,
        model: str | Path | Model,
        ref_model: str | Path | Model | None = None,
        args: trl.DPOConfig | None = None,
        data_collator: Collator | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        processing_class: Processor | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, LambdaLR | None] = (None, None),
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: AdapterConfig | None = None,
        **unknown: object,
    ) -> None:
        refuse_unknown_arguments(unknown, args, DPOConfig, trl.DPOConfig)
        refuse_old_hooks(self, DPOTrainer)
        if args is None:
            args = DPOConfig(f"{Path(str(getattr(model, 'name_or_path', model))).name}-DPO")
        validate_dpo(args, own_loss=self._overrides("dpo_loss", "compute_loss"))
        sample, padding = sample_for_trl(train_dataset, eval_dataset), args.pad_to_multiple_of
        given = PolicyArguments.of(model, processing_class, quantization_config, peft_config, args)
        if is_reward_model(given.model) if isinstance(given.model, Module) else holds_a_classifier(given.model):
            raise ValueError("The model is a classifier. DPO needs a causal language model; or use `RewardTrainer`.")
        with without_data_or_reference(self, args), attributes(args, model_init_kwargs=given.loading):
            super().__init__(
                given.model, torch.nn.Identity(), args, data_collator, sample, eval_dataset, given.processor,
                compute_metrics, callbacks, optimizers, given.quantization, peft_config,
            )  # fmt: skip
        prepare_policy(self.model, args, given.use_cache, trains=train_dataset is not None)
        self._own_reward = losses.own_reward(self.loss_types)
        self._set_up(assemble(self, ref_model, peft_config, padding, self._overrides, self._own_reward is None))
        if self._overrides("concatenated_forward"):
            self._reference.forward = self._logps_of_pack
        note_idle_options(args, self._scorer.tree, padding)
        note_idle_dpo_options(args, ref_model is not None)
        self.precompute_ref_logps, self.train_dataset = args.precompute_ref_log_probs, train_dataset
        self._parts.preparer.check_order(train_dataset)
        self._map_datasets(self._prepared)
        # An adapter's reference runs on the policy, which cannot run sharded before training has set it up.
        if not self._scorer.sharded or isinstance(self._reference.source, SeparateModel):
            self._settle_reference()

    # The loss

    def concatenated_forward(self, model: Module, batch: Batch) -> PairLogps:
        """Summed log-probabilities and lengths of the chosen and rejected answers of a batch.

        `batch` comes from one of the trainer's data loaders, or from TRL's collator.
        """
        return super()._policy_logps(model, batch)

    def dpo_loss(self, policy: PairLogps, reference: PairLogps) -> Tensor:
        """One loss for each pair. It must depend on that pair alone, since pairs are regrouped freely."""
        comparison = losses.Comparison(
            policy,
            reference,
            beta=self.beta,
            label_smoothing=self.label_smoothing,
            divergence=self.f_divergence_type,
            alpha=self.f_alpha_divergence_coef,
            tau=self.args.discopop_tau,
            gamma=option(self.args, "simpo_gamma"),
            penalty=option(self.args, "dpop_lambda"),
        )
        # By default this is `losses.sigmoid(comparison)`, the DPO paper's equation 7.
        return losses.mixed_loss(comparison, self.loss_types, self.loss_weights, self.use_weighting)

    def _pair_losses(self, policy: PairLogps, reference: PairLogps) -> Tensor:
        pair_losses = self.dpo_loss(policy, reference)
        if not isinstance(pair_losses, Tensor) or pair_losses.shape != policy.chosen_logps.shape:
            raise ValueError("`dpo_loss` must return one tensor with a loss for each pair. The trainer takes the mean.")
        if self.aux_loss_enabled:
            return pair_losses + self.router_aux_loss_coef * losses.router_balance(policy)
        return pair_losses

    def _policy_logps(self, model: Module, batch: Batch) -> PairLogps:
        result = self.concatenated_forward(model, batch)
        if not (isinstance(result, PairLogps) and result.details):
            raise TypeError("`concatenated_forward` must return the result of `super()`, with the fields you changed.")
        return result

    def _loss_couples_pairs(self) -> bool:
        return self.aux_loss_enabled or losses.couples_pairs(self.loss_types, self.use_weighting)

    def _table_of(self, scored: Scored) -> Table:
        return scored.table(self.beta, self._scorer.precision.token_noise(self.model), self._own_reward)

    # The reference

    @property
    def ref_model(self) -> Module | None:
        """The second model, which comes back into memory if it has left; or None if there is no second one."""
        source = self._reference.source if "_reference" in vars(self) else None
        if not isinstance(source, SeparateModel):
            return None
        source.bring_back()
        return source.wrapped

    @ref_model.setter
    def ref_model(self, model: Module | None) -> None:
        if "_reference" in vars(self):
            raise AttributeError("The reference is fixed when the trainer is built. Pass `ref_model` to a new trainer.")

    def compute_ref_log_probs(self, model: Module, inputs: Batch) -> tuple[Tensor, Tensor]:
        """As in TRL: the reference's log-probabilities of the chosen and of the rejected answers."""
        if not self._reference.exists:
            raise ValueError(f"A run with the losses {self.loss_types} has no reference.")
        pack = pack_of(inputs)
        self._reference.fill([pack], self.model)
        logps = torch.from_numpy(np.concatenate([group.reference for group in pack.groups])).to(self.args.device)
        return logps[:, 0], logps[:, 1]

    def _before_epoch(self) -> None:
        regroups = not (self._parts.rules.keep_micro_batches or self.args.precompute_ref_log_probs)
        if regroups and self._parts.preparer.gains_from_scoring_ahead(self.train_dataset, self.state):
            score_repeated_prompts(self.train_dataset, self._plans_of, self._reference, self.model)
        self._settle_reference()
        super()._before_epoch()

    def _settle_reference(self) -> None:
        """Score up front if asked to, and free the second model once no row is left for it to score."""
        if self.args.precompute_ref_log_probs and self._reference.exists:
            self._map_datasets(self._precomputed)
        source = self._reference.source
        if not (isinstance(source, SeparateModel) and source.can_park) or self._parts.rules.subclass_sees_batches:
            return
        if self._parts.preparer.has_images:  # To find out, every image would have to be processed.
            return
        datasets = [] if self.train_dataset is None else [(self.train_dataset, "train")]
        if self.args.eval_strategy != "no" or not datasets:
            datasets += [(dataset, "eval") for _, dataset in named(self.eval_dataset)]
        finite = bool(datasets) and all(isinstance(dataset, Dataset) for dataset, _ in datasets)
        if finite and all(self._has_scores(dataset, name) for dataset, name in datasets):
            source.park(str(self.args.output_dir))

    def _precomputed(self, dataset: Rows, name: str) -> Rows:
        with self._precision_for(name):
            return with_reference_columns(dataset, name, self._plans_of, self._reference, self.model)

    def _plans_of(self, dataset: Rows) -> Iterator[Plan]:
        return self._plans(self._row_loader(dataset))

    def _has_scores(self, dataset: Dataset, name: str) -> bool:
        with self._precision_for(name):
            return self._reference.has_scores_for(self._row_loader(dataset).groups, self.model)

    def _precision_for(self, dataset_name: str) -> AbstractContextManager[None]:
        return nullcontext() if dataset_name == "train" else self._in_fp32()

    def _overrides(self, *names: str) -> bool:
        return any(overrides(self, DPOTrainer, name) for name in names)
