"""`DPOTrainer`: its set-up and one training step. The rest of it is in the modules beside this one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trl
from accelerate.utils.memory import clear_device_cache
from datasets import Dataset
from torch import Tensor
from transformers import TrainerCallback

from .. import losses
from ..compat.attention import attending_with, text_configs
from ..compat.patch import attributes
from ..compat.restore import left_as_found, remove_fused_head
from ..compat.wrappers import language_model
from ..config import DPOConfig, avoid_emulated_bf16, note_idle_options, validate
from ..data.collate import pack_of
from ..data.prepare import first_row
from ..engine.allocator import reusing_memory
from ..engine.casts import computing_with, rounded_weights
from ..engine.memory import is_out_of_memory
from ..engine.packing import Plan
from ..engine.pairs import PairLogps
from ..engine.reading import as_micro_batch
from ..legacy import overrides, refuse_old_hooks, refuse_old_options
from ..metrics.advice import Advisor
from ..metrics.records import Records, Scored, logged_metrics
from ..models.adapters import refuse_unknown_method, starts_at_random
from ..models.dropout import zeroed
from ..models.families import refuse_encoder_decoder
from ..models.load import is_adapter, prepare_model
from ..parallel.ranks import Ranks, check_launch
from ..reference.models import SeparateModel
from ..reference.scores import reference_logps
from .checkpoints import CheckpointHooks
from .data import DataHooks, named
from .evaluation import EvaluationHooks
from .planner import Planner, explaining_lack_of_memory
from .policy import keep_prefixes, load_adapter, unfreeze_if_frozen
from .reference import ReferenceHooks
from .resuming import checkpoint_to_resume
from .setup import SetUpHooks
from .step import Step, mark_padding_rows, not_finite


class DPOTrainer(SetUpHooks, DataHooks, ReferenceHooks, CheckpointHooks, EvaluationHooks):
    """`trl.DPOTrainer` on a prefix tree, with the same constructor. `train_dataset` is needed only to train.

    Override `dpo_loss` for a loss of your own, and `concatenated_forward` for log-probabilities of your own.
    """

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: trl.DPOConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        **unknown: Any,
    ) -> None:
        refuse_old_options(unknown)
        if unknown:
            raise TypeError(f"DPOTrainer has no argument {sorted(unknown)}. Settings go in `args=DPOConfig(...)`.")
        refuse_old_hooks(self, DPOTrainer)
        if args is None:
            args = DPOConfig(f"{Path(model if isinstance(model, str | Path) else model.name_or_path).name}-DPO")
        validate(args, own_loss=self._overrides("dpo_loss", "compute_loss"))
        if args.deepspeed_plugin is None:  # A plain `trl.DPOConfig` has not seen to it. DeepSpeed's config is final.
            avoid_emulated_bf16(args)
        refuse_encoder_decoder(getattr(model, "config", None))
        if peft_config is not None:
            refuse_unknown_method(peft_config)
        given = [] if train_dataset is None else [("train", train_dataset)]
        samples = [first_row(dataset, name) for name, dataset in given + named(eval_dataset)]
        # TRL looks at one row, to tell text from images.
        sample = train_dataset if given else Dataset.from_list([dict.fromkeys(samples[0] if samples else ["prompt"])])
        init_options = args.model_init_kwargs
        model = str(model) if isinstance(model, Path) else model
        if isinstance(model, str) and is_adapter(model):
            if peft_config is not None:
                raise ValueError(
                    f"{model} is an adapter, which trains on as it is. Leave out `peft_config` (--use_peft)."
                )
            model, processing_class = load_adapter(model, args, quantization_config, processing_class)
            init_options = quantization_config = None
        use_cache = getattr(getattr(model, "config", None), "use_cache", None)

        # TRL sets up the model, tokenizer and collator. The data and the reference are hidden from it: any non-None
        # `ref_model` keeps it from loading one, and our `ref_model` property stays None until ours exists.
        with (
            attributes(args, precompute_ref_log_probs=False, sync_ref_model=False, padding_free=False),
            attributes(args, model_init_kwargs=init_options),
            attributes(self, _prepare_dataset=lambda dataset, *_: dataset),
        ):
            padding = args.pad_to_multiple_of
            super().__init__(
                model, torch.nn.Identity(), args, data_collator, sample, eval_dataset, processing_class,
                compute_metrics, callbacks, optimizers, quantization_config, peft_config,
            )  # fmt: skip
        remove_fused_head(self.model)
        prepare_model(self.model)
        keep_prefixes(self.model, args)
        if use_cache:
            self.model.config.use_cache = use_cache
        check_launch(self.accelerator, args)
        self.precompute_ref_logps = args.precompute_ref_log_probs
        self._ranks = Ranks(args.process_index, args.world_size, self.accelerator.is_local_main_process)
        self._records, self._step = Records(), Step()
        self._planner: Planner | None = None
        self._update_note = ""
        self._advisor, self._runnable = Advisor(), False
        if given:
            unfreeze_if_frozen(self.model)
        # TRL's "auto" spares cuDNN new shapes. Anywhere else it would only add tokens.
        multiple = None if padding == "auto" and args.device.type != "cuda" else args.pad_to_multiple_of
        self._set_up_models(ref_model, starts_at_random(peft_config), multiple)
        with attributes(args, pad_to_multiple_of=padding):
            note_idle_options(args, self._scorer.tree)
        self.train_dataset = self._prepared(train_dataset, "train") if given else None
        self._map_datasets(lambda dataset, name: dataset if name == "train" else self._prepared(dataset, name))
        if not (self.is_deepspeed_enabled or self.is_fsdp_enabled) or isinstance(self._reference.source, SeparateModel):
            self._settle_reference()

    # The two hooks

    def concatenated_forward(self, model: Any, batch: dict[str, Any]) -> PairLogps:
        """Summed log-probabilities and lengths of the chosen and rejected answers of a batch.

        `batch` comes from one of the trainer's data loaders, or from TRL's collator.
        """
        return self._scorer(model, pack_of(batch, reread=self._batch_hooks))

    def dpo_loss(self, policy: PairLogps, reference: PairLogps) -> Tensor:
        """One loss for each pair. It must depend on that pair alone, since pairs are regrouped freely."""
        settings = self.label_smoothing, self.f_divergence_type, self.f_alpha_divergence_coef, self.args.discopop_tau
        comparison = losses.Comparison(policy, reference, self.beta, *settings)
        return losses.mixed_loss(comparison, self.loss_types, self.loss_weights, self.use_weighting)

    # A training step

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Collects a step's micro-batches. At the last one, runs them all as packs and returns the step's loss."""
        if self._step.started:
            self._step = Step()
        self._step.batches.append(as_micro_batch(inputs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        self._step.started = True
        mark_padding_rows(self._step.batches[-1], self.accelerator)
        planner = self._planner = self._planner or self._new_planner()
        coupled = self.aux_loss_enabled or losses.couples_pairs(self.loss_types, self.use_weighting)
        batches, keep_batches = self._step.batches, self._whole_batches or coupled
        step = planner.plan(batches, keep_batches, self.accelerator.optimizer_step_was_skipped)
        self._total_train_tokens += step.tokens
        self._reference.fill(step.packs, self.model)
        records = len(self._records.parts)
        while True:
            try:
                with self._with_rounded_shards():
                    return self._backward_through(model, step, planner)
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self._can_redo_step):
                    raise
                cause = str(error)  # The error itself would keep the activations alive.
            del self._records.parts[records:], self._step.losses[:]
            model.zero_grad()
            clear_device_cache(garbage_collection=True)
            if (smaller := planner.smaller(step, batches, keep_batches)) is None:
                raise torch.OutOfMemoryError(cause)
            step = smaller

    def _backward_through(self, model: Any, step: Plan, planner: Planner) -> Tensor:
        total = torch.zeros((), device=self.args.device)
        copies = rounded_weights(self.model, self._layers_on_the_grid, self._scorer.autocast, self.args.seed)
        for pack in step.packs:
            # Trainer divides a micro-batch's mean loss by this. Ranks average their gradients.
            divisor = step.rows / (pack.rows * self._ranks.size) if pack.rows else math.inf
            with (
                self._accumulating(model, pack is step.packs[-1], divisor),
                planner.recomputing(pack),
                computing_with(copies),
            ):
                total += super().training_step(model, pack.as_batch())
        return total

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The mean loss over the rows of one pack."""
        pack = pack_of(inputs, reread=self._batch_hooks)
        if self._batch_hooks or any(group.reference is None for group in pack.groups):
            self._reference.fill([pack], self.model)
        with _explaining_cut_images(self.args.max_length):
            policy = self._forward(model, {**inputs, "pack": pack})
        reference = reference_logps(pack, policy)
        pair_losses = self._pair_losses(policy, reference)
        self._records.add(pack, policy, reference)
        if self._step.batches and self.model.training:
            self._check_start(pack, policy, reference)
            self._step.losses.append((pack, pair_losses.detach()))
            if self.accelerator.sync_gradients:  # DeepSpeed updates inside the last backward pass.
                self._step.require_finite_losses(self.state.global_step + 1, self._ranks)
        loss = losses.mean_over_rows(pair_losses, policy)
        return (loss, self._outputs(inputs)) if return_outputs else loss

    def _forward(self, model: Any, batch: dict[str, Any]) -> PairLogps:
        result = self.concatenated_forward(model, batch)
        if not (isinstance(result, PairLogps) and result.details):
            raise TypeError("`concatenated_forward` must return the result of `super()`, with the fields you changed.")
        return result

    def _pair_losses(self, policy: PairLogps, reference: PairLogps) -> Tensor:
        pair_losses = self.dpo_loss(policy, reference)
        if not isinstance(pair_losses, Tensor) or pair_losses.shape != policy.chosen_logps.shape:
            raise ValueError("`dpo_loss` must return one tensor with a loss for each pair. The trainer takes the mean.")
        if self.aux_loss_enabled:
            return pair_losses + self.router_aux_loss_coef * losses.router_balance(policy)
        return pair_losses

    @contextmanager
    def _accumulating(self, model: Any, last: bool, divisor: float) -> Iterator[None]:
        state = self.accelerator.gradient_state
        state._set_sync_gradients(last)
        # Without a sync, FSDP would hold whole gradients.
        syncs = last or self.is_deepspeed_enabled or self.is_fsdp_enabled or state.plugin_kwargs.get("sync_each_batch")
        with (
            nullcontext() if syncs else self.accelerator.no_sync(model),
            self._as_in_training(),
            attributes(self, current_gradient_accumulation_steps=divisor),
        ):
            yield

    @contextmanager
    def _as_in_training(self) -> Iterator[None]:
        with (
            zeroed(self._dropout),
            # A subclass may call parts of the model outside autocast.
            nullcontext() if self._batch_hooks else self._scorer.without_adapter_casts(self.model),
            attending_with(None, text_configs(language_model(self.model))),
        ):
            yield

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        grad_norm = super()._get_grad_norm(model, grad_norm)
        # fp16 overflows by design, and skips those steps. DeepSpeed may report an overflow as -1.
        if not (self.args.fp16 or grad_norm is None or 0 <= float(grad_norm) < math.inf):
            raise not_finite("gradient", self.state.global_step + 1, self._step.rows(), self.is_deepspeed_enabled)
        return grad_norm

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._reference.refresh()
        checkpoint = checkpoint_to_resume(resume_from_checkpoint, self.args.output_dir, self._ranks)
        if checkpoint is not None:
            self._resume(checkpoint)
        resume_from_checkpoint = checkpoint and str(checkpoint)
        try:
            with left_as_found(self.model), reusing_memory(self.args.device), explaining_lack_of_memory(self.args):
                output = super().train(resume_from_checkpoint, *args, **kwargs)
            if callable(getattr(self.optimizer, "eval", None)):  # A schedule-free one then puts its average in place.
                self.optimizer.eval()
            return output
        finally:
            self._step, self.is_in_train = Step(), False

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        self._records, self._step, self._planner = Records(), Step(), None
        return super()._inner_training_loop(batch_size, *args, **kwargs)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self.state.global_step >= self.state.max_steps:  # Resumed from a finished run's last checkpoint.
            self.control.should_training_stop = True
            return
        self._settle_reference()
        if self._planner is not None:
            self._planner.look_again()
        super()._run_epoch(*args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if ("loss" in logs or "train_loss" in logs) and (scored := self._records.drain(self._ranks)):
            metrics = self._metrics_of(scored, training=True)
            logs.update({name: value for name, value in metrics.items() if not math.isnan(value)})
        super().log(logs, start_time)

    def _table_of(self, scored: Scored) -> dict[str, np.ndarray]:
        return scored.table(self.beta, self._scorer.token_noise(self.model))

    def _metrics_of(self, scored: Scored, training: bool = False) -> dict[str, float]:
        table, steps = self._table_of(scored), self.state.max_steps
        due = max(20, min(steps / 2, self.args.get_warmup_steps(steps) + 200))
        self._advisor.review(table, training, had_time=self.state.global_step >= due)
        metrics = logged_metrics(scored, table)
        if self.aux_loss_enabled:
            metrics["aux_loss"] = losses.router_balance(scored.policy).item()
        return metrics | {"num_tokens": self._total_train_tokens}

    def _overrides(self, *names: str) -> bool:
        return any(overrides(self, DPOTrainer, name) for name in names)


@contextmanager
def _explaining_cut_images(max_length: int | None) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if max_length is None or "Image features and image tokens do not match" not in str(error):
            raise
        raise ValueError(f"`max_length` ({max_length}) cuts into an image's tokens. Raise it, or set None.") from error
