"""`DPOTrainer`: connects the package's parts to TRL's hooks. The one module that touches TRL's private names."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trl
from datasets import Dataset
from torch import Tensor
from tqdm.auto import tqdm
from transformers import EvalPrediction, Trainer, TrainerCallback
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize, get_last_checkpoint

from . import assembly, checkpoints, losses
from .config import DPOConfig, note_idle_options, option, recompute_setting, validate
from .data.check import DataCheck
from .data.collate import OWN_COLUMNS, PackCollator, pack_of
from .data.groups import ROW, Pack
from .data.prepare import first_row, prepare
from .distributed import Ranks, check_launch, gathered_state_dict, is_partitioned
from .dropout import dropout_rates, zeroed
from .evaluation import Prediction, RowLoader, as_micro_batch, model_inputs, read_plans, stack_logits, unsplit
from .legacy import overrides, refuse_old_hooks, refuse_old_options
from .logprobs.pairs import PairLogps
from .logprobs.scorer import Scorer, autocast_dtype, evaluating
from .memory import without_recomputation
from .notices import notify
from .ordinary import left_as_found, remove_fused_head
from .packing import Budget, Plan, plan
from .records import Records, Scored, logged_metrics
from .reference.models import SeparateModel
from .reference.precompute import with_reference_columns
from .reference.scores import Reference, disagreement, reference_logps
from .reference.store import store_folder
from .scoring import as_table, note_unscored, score_plans, score_table
from .step import Step, attributes, mark_padding_rows, not_finite


class DPOTrainer(trl.DPOTrainer):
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
            args = DPOConfig(f"{Path(model if isinstance(model, str) else model.name_or_path).name}-DPO")
        validate(args, own_loss=self._overrides("dpo_loss", "compute_loss"))
        given = [] if train_dataset is None else [("train", train_dataset)]
        samples = [first_row(dataset, name) for name, dataset in given + _named(eval_dataset)]
        # TRL looks at one row, to tell text from images.
        sample = train_dataset if given else Dataset.from_list([dict.fromkeys(samples[0] if samples else ["prompt"])])
        use_cache = getattr(getattr(model, "config", None), "use_cache", None)

        # TRL sets up the model, tokenizer and collator. The data and the reference are hidden from it: any non-None
        # `ref_model` keeps it from loading one, and our `ref_model` property stays None until ours exists.
        with (
            attributes(args, precompute_ref_log_probs=False, sync_ref_model=False, padding_free=False),
            attributes(self, _prepare_dataset=lambda dataset, *_: dataset),
        ):
            padding = args.pad_to_multiple_of
            super().__init__(
                model, torch.nn.Identity(), args, data_collator, sample, eval_dataset, processing_class,
                compute_metrics, callbacks, optimizers, quantization_config, peft_config,
            )  # fmt: skip
        remove_fused_head(self.model)
        if use_cache:
            self.model.config.use_cache = use_cache
        check_launch(self.accelerator, args)
        self.precompute_ref_logps = args.precompute_ref_log_probs
        self._ranks = Ranks(args.process_index, args.world_size, self.accelerator.is_local_main_process)
        self._records, self._step = Records(), Step()
        self._train_check: DataCheck | None = None
        self._budget: Budget | None = None
        self._runnable = False
        if given:
            assembly.unfreeze_if_frozen(self.model)
        self._set_up_models(ref_model, base_only=assembly.starts_at_random(peft_config))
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
        if self._step.losses:
            self._step = Step()
        self._step.batches.append(as_micro_batch(inputs))
        total = torch.zeros((), device=self.args.device)
        if not self.accelerator.sync_gradients:
            return total
        mark_padding_rows(self._step.batches[-1], self.accelerator)
        self._budget = self._budget or self._pack_budget(training=True)
        coupled = self.aux_loss_enabled or losses.couples_pairs(self.loss_types, self.use_weighting)
        step = plan(self._step.batches, self._ranks, self._budget, keep_batches=self._whole_batches or coupled)
        self._total_train_tokens += step.tokens
        self._reference.fill(step.packs, self.model)
        for pack in step.packs:
            # Trainer divides a micro-batch's mean loss by this. Ranks average their gradients.
            divisor = step.rows / (pack.rows * self._ranks.size) if pack.rows else math.inf
            with self._accumulating(model, pack, pack is step.packs[-1], divisor):
                total += super().training_step(model, pack.as_batch())
        return total

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The mean loss over the rows of one pack."""
        pack = pack_of(inputs, reread=self._batch_hooks)
        if any(group.reference is None for group in pack.groups):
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
    def _accumulating(self, model: Any, pack: Pack, last: bool, divisor: float) -> Iterator[None]:
        state = self.accelerator.gradient_state
        state._set_sync_gradients(last)
        syncs = last or self.is_deepspeed_enabled or state.plugin_kwargs.get("sync_each_batch")
        keeps_activations = recompute_setting(self.args) is None and not pack.recompute
        with (
            nullcontext() if syncs else self.accelerator.no_sync(model),
            without_recomputation(self.model) if keeps_activations else nullcontext(),
            zeroed(self._dropout),
            attributes(self, current_gradient_accumulation_steps=divisor),
        ):
            yield

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        grad_norm = super()._get_grad_norm(model, grad_norm)
        # fp16 overflows by design and skips those steps; so does DeepSpeed.
        if not (self.args.fp16 or self.is_deepspeed_enabled or math.isfinite(grad_norm)):
            raise not_finite("gradient", self.state.global_step + 1, self._step.rows())
        return grad_norm

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._records, self._step, self._budget = Records(), Step(), None
        if resume_from_checkpoint is True:
            resume_from_checkpoint = get_last_checkpoint(self.args.output_dir) or True
        if isinstance(resume_from_checkpoint, str | Path):
            resume_from_checkpoint = str(resume_from_checkpoint)
            self._resume(Path(resume_from_checkpoint))
        try:
            with left_as_found(self.model):
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._step, self.is_in_train = Step(), False

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        self._settle_reference()
        super()._run_epoch(*args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if ("loss" in logs or "train_loss" in logs) and (scored := self._records.drain(self._ranks)):
            logs.update({name: value for name, value in self._metrics_of(scored).items() if not math.isnan(value)})
        super().log(logs, start_time)

    def _metrics_of(self, scored: Scored) -> dict[str, float]:
        metrics = logged_metrics(scored, self.beta, self._scorer.coarsest_dtype(self.model))
        if self.aux_loss_enabled:
            metrics["aux_loss"] = losses.router_balance(scored.policy).item()
        return metrics | {"num_tokens": self._total_train_tokens}

    # Set-up

    def _overrides(self, *names: str) -> bool:
        return any(overrides(self, DPOTrainer, name) for name in names)

    def _set_up_models(self, ref_model: Any, base_only: bool) -> None:
        args, accelerator = self.args, self.accelerator
        source = assembly.reference_source(self.model, ref_model, args, self._tokenizer, base_only)
        models = [self.model, source.module]
        self._limits = assembly.limits_of(models, args.max_length, args.truncation_mode == "keep_end")
        self._dropout = dropout_rates(self.model) if args.disable_dropout else []
        reason = assembly.why_padded_in_training(self.model, args, self._is_vision_dataset)
        self._scorer = Scorer(
            accelerator.device,
            assembly.use_tree(models, args.max_length, reason),
            self._tokenizer.pad_token_id,
            autocast_dtype(accelerator.mixed_precision, accelerator.device) if accelerator.native_amp else None,
            self.ld_alpha,
            args.pad_to_multiple_of,
            self.aux_loss_enabled,
        )
        # These hooks are written for TRL's micro-batches and their tensors, so they get those.
        self._batch_hooks = self._overrides("concatenated_forward", "compute_loss", "prediction_step")
        fixed_shape = assembly.why_shape_matters(models, args.max_length) is not None
        self._whole_batches = self._batch_hooks or fixed_shape or args.neftune_noise_alpha is not None
        own_forward = self._overrides("concatenated_forward")
        reusable = not (args.sync_ref_model or fixed_shape or own_forward)
        folder = store_folder(option(args, "ref_store"))
        precision = accelerator.mixed_precision if not accelerator.native_amp else "no"
        self._reference = Reference(source, self._scorer, self._ranks, folder, reusable, precision)
        if own_forward:
            self._reference.forward = lambda model, pack: self._forward(model, pack.as_batch())
        self._implicit_reference = self._at_start = ref_model is None and not base_only
        if isinstance(source, SeparateModel):
            assembly.place_reference(source, accelerator, args)
        if args.sync_ref_model:
            self.add_callback(_SyncReference(source))

    def _pack_budget(self, training: bool = False) -> Budget:
        plugin = self.accelerator.state.deepspeed_plugin
        stage = plugin.zero_stage if plugin else 3 * self.is_fsdp_enabled
        recompute = recompute_setting(self.args) if training else True
        return assembly.pack_budget(self.model, self._scorer, self._ranks, training, recompute, stage)

    # The reference

    @property
    def ref_model(self) -> Any:
        """The second model, or None while there is none in memory."""
        source = self._reference.source if "_reference" in vars(self) else None
        return source.wrapped if isinstance(source, SeparateModel) and not source.parked else None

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

    def _settle_reference(self) -> None:
        """Score up front if asked to, and free the second model once no row is left for it to score."""
        if self.args.precompute_ref_log_probs:
            self._map_datasets(
                lambda d, name: with_reference_columns(d, name, self._plans, self._reference, self.model)
            )
        source = self._reference.source
        evaluated = self.args.eval_strategy != "no" or self.train_dataset is None
        datasets = [self.train_dataset, *(dataset for _, dataset in _named(self.eval_dataset) if evaluated)]
        datasets = [dataset for dataset in datasets if dataset is not None]
        if any("ref_chosen_logps" in first_row(dataset, "") for dataset in datasets):
            self._at_start = False
            if self.args.sync_ref_model:
                raise ValueError("`sync_ref_model` would make the `ref_*_logps` columns stale. Remove them.")
        if self.ref_model is not None and source.owned and datasets and all(isinstance(d, Dataset) for d in datasets):
            groups = (group for d in datasets for batch in self._row_loader(d) for group in batch["pack"].groups)
            if all(self._ranks.gather(self._reference.knows(groups))):
                source.park(self.args.output_dir)

    def _check_start(self, pack: Pack, policy: PairLogps, reference: PairLogps) -> None:
        """Before the first update, a reference that was taken from the policy must agree with it."""
        if not self._at_start:
            return
        self._at_start = False
        dtype = self._scorer.coarsest_dtype(self.model)
        if any(self._ranks.gather(disagreement(policy, reference, dtype))):
            with torch.no_grad(), evaluating(self.model):  # Dropout and noise are allowed to differ.
                policy = self._forward(self.model, pack.as_batch())
            if gap := max(self._ranks.gather(disagreement(policy, reference, dtype))):
                raise RuntimeError(
                    f"Before any update, the policy's log-probabilities differ from its reference's by up to {gap:.3g}. "
                    "The model has changed since the trainer was built, or differs between ranks. Build the trainer "
                    "after the change, or pass the reference that you mean as `ref_model`."
                )

    # Checkpoints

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
        if resume_from_checkpoint is not None and self._record is None:
            synced = self.args.sync_ref_model and self.state.global_step >= self.args.ref_model_sync_steps
            folder = Path(resume_from_checkpoint)
            checkpoints.check_unrecorded(folder, self._reference, self.model, self._implicit_reference, synced)
        return prepared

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

    # Data

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        with trl.trainer.utils.global_then_local_main_first():
            dataset, check = prepare(dataset, processing_class, self._limits, dataset_name, args.dataset_num_proc)
        if dataset_name == "score":
            note_unscored(check)
        elif check is not None:
            self.accelerator.print(check.text(None if dataset_name == "train" else self._train_check))
        if dataset_name == "train":
            self._train_check = check
        return dataset

    def _prepared(self, dataset: Any, name: str) -> Any:
        row = first_row(dataset, name)
        if {"ref_chosen_logps", "ref_rejected_logps"} <= row.keys():
            notify(f"the {name} dataset's own `ref_*_logps` columns are used as its reference scores.")
        if not self._is_vision_dataset:
            return self._prepare_dataset(dataset, self.processing_class, self.args, name)
        numbered = ROW in row or not isinstance(dataset, Dataset)
        return dataset if numbered else dataset.add_column(ROW, np.arange(len(dataset)))

    def _map_datasets(self, function: Any) -> None:
        if self.train_dataset is not None:
            self.train_dataset = function(self.train_dataset, "train")
        mapped = {
            name: function(dataset, f"eval {name}".removesuffix(" eval")) for name, dataset in _named(self.eval_dataset)
        }
        self.eval_dataset = mapped if isinstance(self.eval_dataset, dict) else mapped.get("eval")

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns = list(dict.fromkeys([*self._signature_columns, *OWN_COLUMNS]))
        if not self._is_vision_dataset and "completions_ids" not in self._signature_columns:
            self._signature_columns += ["completions_ids", "scores"]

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
            return super()._get_dataloader(dataset, description, batch_size, sampler_fn, is_training)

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
        return read_plans(loader, self._ranks, self._pack_budget(), self._whole_batches)

    # Evaluation and scoring

    @contextmanager
    def _ready_to_run(self) -> Iterator[None]:
        """The policy in evaluation mode, able to run even if training has not set up its engine yet."""
        with ExitStack() as stack:
            if not (self.is_in_train or self._runnable):
                stack.enter_context(attributes(self, _runnable=True))
                if self.is_deepspeed_enabled and self.deepspeed is None:
                    stack.enter_context(assembly.before_the_engine(self.model, self.accelerator, self._scorer))
                elif self.is_fsdp_enabled or self.args.bf16_full_eval or self.args.fp16_full_eval:
                    with left_as_found(self.model):  # With no batches, this only shards or casts the model.
                        Trainer.evaluation_loop(self, [], "Evaluation")
            self.model.eval()
            if callable(getattr(self.optimizer, "eval", None)):
                self.optimizer.eval()
            yield

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        if not (eval_dataset is None or isinstance(eval_dataset, str | dict)):
            eval_dataset = self._prepared(eval_dataset, metric_key_prefix)
        with self._ready_to_run():
            return Trainer.evaluate(self, eval_dataset, ignore_keys, metric_key_prefix)

    def predict(self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test") -> Any:
        with self._ready_to_run():
            return super().predict(self._prepared(test_dataset, metric_key_prefix), ignore_keys, metric_key_prefix)

    def score(self, dataset: Any) -> Dataset:
        """The score table of a dataset: one row for each pair, in input order, with the dataset's own columns."""
        dataset = as_table(dataset)
        loader = self._row_loader(self._prepared(dataset, "score"))
        hidden = self.args.disable_tqdm or self._ranks.index > 0
        bar = tqdm(total=len(loader.dataset), desc="Scoring", unit="row", disable=hidden)
        with self._ready_to_run():
            forward = lambda model, pack: self._forward(model, pack.as_batch())  # noqa: E731
            scored = score_plans(self._plans(loader), self.model, forward, self._reference, bar)
            return score_table(scored.table(self.beta, self._scorer.coarsest_dtype(self.model)), dataset)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Every figure comes from the records of the whole set, so none depends on how it was batched."""
        self.callback_handler.eval_dataloader = dataloader
        total, rows, reported = torch.zeros((), device=self.args.device), 0, 0
        with attributes(self, _records=Records()):
            for pack in (pack for planned in self._plans(dataloader) for pack in planned.packs):
                self._reference.fill([pack], self.model)
                total += pack.rows * self.prediction_step(self.model, pack.as_batch(), prediction_loss_only=True)[0]
                rows += pack.rows
                while reported * self.args.eval_batch_size < rows:
                    reported += 1
                    self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
            scored = self._records.drain(self._ranks)
        if scored is None:
            raise ValueError("No row of the evaluation set is left. Raise `max_length`, or give shorter prompts.")
        policy, reference = scored.as_one_batch(self.args.device)
        with torch.no_grad():
            pair_losses = self._pair_losses(policy, reference)
        sums, counts = zip(*self._ranks.gather((total.item(), rows)), strict=True)
        loss = sum(sums) / sum(counts) if self._batch_hooks else losses.mean_over_rows(pair_losses, policy).item()
        metrics = {"loss": loss, **self._metrics_of(scored)}

        logits = labels = None
        if not (self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only):
            table = Dataset.from_dict(scored.table(self.beta, self._scorer.coarsest_dtype(self.model)))
            loader, extras = unsplit(dataloader), self.args.include_for_metrics
            prediction = Prediction(
                lambda: stack_logits(loader, self._logits), table, pair_losses.cpu().numpy(), extras
            )
            metrics |= denumpify_detensorize(self._user_metrics(prediction, loader))
            if description == "Prediction":
                logits, labels = prediction.predictions, prediction.label_ids
        prefix = f"{metric_key_prefix}_"
        metrics = {prefix + name.removeprefix(prefix): value for name, value in metrics.items()}
        return EvalLoopOutput(logits, labels, metrics, sum(counts))

    def _user_metrics(self, prediction: Prediction, loader: Any) -> dict[str, float]:
        if self.compute_metrics is None:
            return {}
        if not self.args.batch_eval_metrics:
            return self.compute_metrics(prediction)
        batches = list(loader)
        for batch in batches:
            logits, inputs = self._logits(batch), batch if "inputs" in self.args.include_for_metrics else None
            of_batch = EvalPrediction(logits, batch["input_ids"].to(logits.device), inputs, prediction.losses)
            metrics = self.compute_metrics(of_batch, compute_result=batch is batches[-1])
        return metrics

    @torch.no_grad()
    def _outputs(self, batch: dict[str, Any]) -> Any:
        with self._scorer.precision():
            return self.model(**self._prepare_inputs(model_inputs(batch)), use_cache=False)

    def _logits(self, batch: dict[str, Any]) -> Tensor:
        logits, reduce = self._outputs(batch).logits.float(), self.preprocess_logits_for_metrics
        return logits if reduce is None else reduce(logits, batch["input_ids"].to(logits.device))


class _SyncReference(TrainerCallback):
    def __init__(self, source: Any) -> None:
        self.source = source

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        if state.global_step % args.ref_model_sync_steps == 0:
            self.source.follow(model, args.ref_model_mixup_alpha)


def _named(datasets: Any) -> list[tuple[str, Any]]:
    if isinstance(datasets, dict):
        return list(datasets.items())
    return [] if datasets is None else [("eval", datasets)]


@contextmanager
def _explaining_cut_images(max_length: int | None) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if max_length is None or "Image features and image tokens do not match" not in str(error):
            raise
        raise ValueError(f"`max_length` ({max_length}) cuts into an image's tokens. Raise it, or set None.") from error
