"""`PackedTrainer`: transformers' training loop, with the rows of each step regrouped into packs."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from torch import Tensor
from torch.nn import Module
from torch.utils.data import DataLoader, Sampler
from tqdm.auto import tqdm
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput, TrainOutput

from ..compat.patch import attributes
from ..compat.restore import left_as_found
from ..compat.trainer import OpenTrainer, batch_on_device
from ..config import option
from ..data.collate import PackCollator, pack_of
from ..data.streams import StreamEnds, mark_repeats
from ..engine.allocator import reusing_memory
from ..engine.memory import scoring_budget
from ..engine.pairs import PairLogps
from ..engine.plans import Plan
from ..engine.reading import RowLoader, read_plans
from ..engine.scorer import Scorer
from ..losses import mean_over_rows
from ..metrics.records import Records, Scored, Table
from ..parallel.shards import gathered_state_dict
from ..reference.scores import reference_logps
from ..scoring import as_table, score_plans, score_table
from ..types import Batch, Model, Pack, Processor, Rows
from . import evaluation, updates
from .monitor import Monitor
from .parts import Parts
from .planner import explaining_lack_of_memory
from .rows import label_of, named, numbered, prompt_sampler, with_lengths
from .step import Step


class PackedTrainer(OpenTrainer):
    """Trains on pairs. A subclass fills in a pair's loss and the score table, and calls `_set_up`."""

    args: TrainingArguments
    model: Model
    train_dataset: Rows | None
    eval_dataset: Rows | dict[str, Rows] | None
    maybe_activation_offload_context: AbstractContextManager[object]  # TRL's.

    def _set_up(self, parts: Parts) -> None:
        self._parts, self._ranks, self._reference = parts, parts.ranks, parts.reference
        self._step, self._monitor, self._planner = Step(), Monitor(self._scorer.router_load), parts.new_planner()
        self._streams, self._runnable = StreamEnds(parts.ranks), False

    @property
    def _scorer(self) -> Scorer:
        """Policy and reference are always scored alike."""
        return self._reference.scorer

    def _policy_logps(self, model: Module, batch: Batch) -> PairLogps:
        return self._scorer(model, pack_of(batch, reread=self._parts.rules.subclass_sees_batches))

    def _pair_losses(self, policy: PairLogps, reference: PairLogps) -> Tensor:
        raise NotImplementedError

    def _loss_couples_pairs(self) -> bool:
        """Whether a pair's loss depends on the others in its micro-batch."""
        return False

    def _table_of(self, scored: Scored) -> Table:
        raise NotImplementedError

    # One step: plan, reference, forward, loss, backward

    def training_step(self, model: Module, inputs: Batch, num_items_in_batch: object = None) -> Tensor:
        """Collects a step's micro-batches. At the last one, learns from them all and returns the step's loss."""
        if not self._step.collect(inputs, self.accelerator):
            return torch.zeros((), device=self.args.device)
        return self._planner.within_memory(partial(self._one_step, model), self.accelerator.optimizer_step_was_skipped)

    def _one_step(self, model: Module) -> Tensor:
        self._step.start(self.state.global_step + 1)
        keep_batches = self._parts.rules.keep_micro_batches or self._loss_couples_pairs()
        plan = self._planner.plan(self._step.micro_batches, keep_batches)
        self._reference.fill(plan.packs, self.model)
        total = torch.zeros((), device=self.args.device)
        with self._parts.passes.step(model, self.optimizer):
            for pack in plan.packs:
                with self._training_pass(model, pack, last=pack is plan.packs[-1]):
                    with self.compute_loss_context_manager():
                        loss = self.compute_loss(model, batch_on_device(self, pack.as_batch()), num_items_in_batch=None)
                    share = pack.rows * self._ranks.size / plan.rows  # Ranks average their gradients.
                    self._backward(share * loss)
                total += share * loss.detach()
        self._note_tokens(self._monitor.add_step(self._step.records, plan.tokens))
        return total

    def compute_loss(
        self, model: Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: object = None
    ) -> Any:
        """The mean loss over the rows of one pack; with `return_outputs`, also the model's logits."""
        pack = self._pack_with_reference(inputs)
        policy = self._policy_logps(model, {**inputs, "pack": pack})
        reference = reference_logps(pack, policy)
        pair_losses = self._pair_losses(policy, reference)  # Equation 7: see `dpo_loss` in dpo.py.
        if self._step.micro_batches and self.model.training:
            self._step.add(pack, policy, reference, pair_losses)
            self._check(pack, policy)
        else:
            self._monitor.records.add(pack, policy, reference)
        loss = mean_over_rows(pair_losses, policy)
        return (loss, evaluation.model_outputs(self, inputs)) if return_outputs else loss

    @contextmanager
    def _training_pass(self, model: Module, pack: Pack, last: bool) -> Iterator[None]:
        with self._parts.passes.pack(model, last), self._planner.recomputing(pack):  # noqa: SIM117
            with self.maybe_activation_offload_context:
                yield

    def _pack_with_reference(self, inputs: Batch) -> Pack:
        """A subclass may have edited the batch, or made one of its own."""
        reread = self._parts.rules.subclass_sees_batches
        pack = pack_of(inputs, reread)
        if reread or any(group.reference is None for group in pack.groups):
            self._reference.fill([pack], self.model)
        return pack

    def _logps_of_pack(self, model: Module, pack: Pack) -> PairLogps:
        return self._policy_logps(model, pack.as_batch())

    def _check(self, pack: Pack, policy: PairLogps) -> None:
        """Before the backward pass, since DeepSpeed updates inside the last one."""
        self._reference.check_start(self.model, pack, policy, self._logps_of_pack)
        if self.accelerator.sync_gradients:
            self._step.require_finite_losses(self._ranks)

    def _before_update(self, gradient_norm: float) -> None:
        self._step.require_finite_gradient(gradient_norm, updated=self.is_deepspeed_enabled)

    # A run

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: object, **kwargs: object) -> TrainOutput:
        self._reference.refresh()
        checkpoint = self._parts.saving.resume(resume_from_checkpoint, self._monitor)
        try:
            with (
                left_as_found(self.model),
                self._parts.own_compiling(),
                reusing_memory(self.args.device),
                explaining_lack_of_memory(self.args),
            ):
                output = super().train(checkpoint, *args, **kwargs)
            updates.switch_mode(self.optimizer, "eval")
            return output
        finally:
            self._step, self.is_in_train = Step(), False

    def _before_optimizer_loads(self) -> None:
        updates.prepare(self, self._ranks, resuming=True)  # First, or loading would round the optimizer's state.

    def _before_first_step(self, checkpoint: Path | None) -> None:
        note = updates.prepare(self, self._ranks, resuming=checkpoint is not None)
        self._step, self._monitor.records, self._planner = Step(), Records(), self._parts.new_planner(note)
        if checkpoint is not None:
            self._parts.saving.check_loaded(checkpoint, self.model, self.state.global_step)

    def _before_epoch(self) -> None:
        self._planner.look_again()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if ("loss" in logs or "train_loss" in logs) and (scored := self._monitor.records.drain(self._ranks)):
            metrics = self._monitor.metrics(scored, self._table_of(scored), self.args, self.state, training=True)
            logs.update({name: value for name, value in metrics.items() if not math.isnan(value)})
        super().log(logs, start_time)

    def _writing_checkpoint(self, folder: Path) -> AbstractContextManager[None]:
        return self._parts.saving.checkpoint(folder, self._monitor)

    def _save_model(self, folder: str, for_checkpoint: bool) -> None:
        self._parts.saving.record_run(Path(folder), self.model)  # First, so that a push to the Hub has it.
        if for_checkpoint or not self._parts.saving.must_gather(self.model, self.deepspeed):
            super()._save_model(folder, for_checkpoint)
            return
        weights = gathered_state_dict(self.model, keep=self.args.should_save)
        if self.args.should_save:
            self._write_model(folder, weights)
        if self.args.push_to_hub:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    # Rows and loaders

    def _prepared(self, dataset: Rows, name: str) -> Rows:
        preparer = self._parts.preparer
        dataset = preparer.with_meant_columns(dataset, name)
        return numbered(dataset, name) if preparer.has_images else self._through_trls_preparation(dataset, name)

    def _map_datasets(self, function: Callable[[Rows, str], Rows]) -> None:
        if self.train_dataset is not None:
            self.train_dataset = function(self.train_dataset, "train")
        mapped = {name: function(rows, label_of(name)) for name, rows in named(self.eval_dataset)}
        self.eval_dataset = mapped if isinstance(self.eval_dataset, dict) else mapped.get("eval")

    def _add_token_columns(self, dataset: Rows, name: str, processor: Processor, workers: int | None) -> Rows:
        return self._parts.preparer.tokenized(dataset, name, processor, workers)

    def _own_columns(self) -> list[str]:
        return self._parts.preparer.own_columns

    def _train_sampler(self, build: Callable[[Rows | None], Sampler | None], dataset: Rows | None) -> Sampler | None:
        if self.args.train_sampling_strategy == "group_by_prompt":
            return prompt_sampler(self.train_dataset, self.args)
        return build(with_lengths(self.train_dataset, self.args) or dataset)

    def _collator(self, training: bool = False) -> PackCollator:
        return PackCollator(self.data_collator, self._parts.images, training, self._parts.preparer.limits)

    def _train_loader(self, build: Callable[[], DataLoader]) -> DataLoader:
        with attributes(self, data_collator=self._collator(training=True)):
            loader = build()
        mark_repeats(loader)
        return loader

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | int | None]:
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        streamed = isinstance(self.train_dataset, IterableDataset)
        return self._streams.evened(batches, epoch_iterator) if streamed else batches, count

    def _row_loader(self, dataset: Rows) -> RowLoader:
        dataset, collate = self._with_used_columns(dataset, self._collator())
        return RowLoader(dataset, self._ranks, collate, self.args.eval_batch_size, self.args.dataloader_num_workers)

    def _plans(self, loader: DataLoader) -> Iterator[Plan]:
        scorer = self._scorer
        budget = scoring_budget(scorer.device, scorer.tree, scorer.pad_to_multiple_of, scorer.sharded)
        budget = budget.capped(option(self.args, "max_pack_tokens"))
        return read_plans(loader, self._ranks, budget, self._parts.rules.keep_micro_batches)

    # Evaluation

    def evaluate(
        self, eval_dataset: Rows | None = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        if not (eval_dataset is None or isinstance(eval_dataset, str | dict)):
            eval_dataset = self._prepared(eval_dataset, metric_key_prefix)
        with self._ready_to_score():
            return Trainer.evaluate(self, eval_dataset, ignore_keys, metric_key_prefix)

    def predict(
        self, test_dataset: Rows, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        with self._ready_to_score():
            return super().predict(self._prepared(test_dataset, metric_key_prefix), ignore_keys, metric_key_prefix)

    def score(self, dataset: Rows) -> Dataset:
        """The score table of a dataset: one row for each pair, in input order, with the dataset's own columns."""
        dataset = as_table(dataset)
        loader = self._row_loader(self._prepared(dataset, "score"))
        hidden = self.args.disable_tqdm or self._ranks.index > 0
        bar = tqdm(total=len(loader.own_rows), desc="Scoring", unit="row", disable=hidden)
        with self._ready_to_score():
            return score_table(self._table_of(self._scored(loader, bar)), dataset)

    def _scored(self, loader: DataLoader, bar: tqdm) -> Scored:
        return score_plans(self._plans(loader), self.model, self._logps_of_pack, self._reference, bar)

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Every figure comes from the records of the whole set, so none depends on how it was batched."""
        self.callback_handler.eval_dataloader = dataloader
        with self._monitor.apart() as records:
            pack_loss, rows = evaluation.run_packs(self, self._plans(dataloader), self._reference)
        if not rows:
            raise ValueError("No row of the evaluation set is left. Raise `max_length`, or give shorter prompts.")
        # A subclass's own `compute_loss` leaves no records.
        scored = records.drain(self._ranks) or self._scored(dataloader, tqdm(disable=True))
        policy, reference = scored.as_one_batch(self.args.device)
        with torch.no_grad():
            pair_losses = self._pair_losses(policy, reference)
        # A subclass may have added to the loss of each batch, which the records do not show.
        loss = pack_loss if self._parts.rules.subclass_sees_batches else mean_over_rows(pair_losses, policy).item()
        table = self._table_of(scored)
        metrics = {"loss": loss, **self._monitor.metrics(scored, table, self.args, self.state)}
        logits = labels = None
        if not (self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only):
            prediction, user_metrics = evaluation.for_the_user(self, dataloader, table, pair_losses)
            metrics |= user_metrics
            if description == "Prediction":
                logits, labels = prediction.predictions, prediction.label_ids
        return EvalLoopOutput(logits, labels, evaluation.prefixed(metrics, metric_key_prefix), rows)

    @contextmanager
    def _ready_to_score(self) -> Iterator[None]:
        """The policy in evaluation mode, able to run even if training has not set up its engine yet."""
        with reusing_memory(self.args.device), ExitStack() as stack:
            if not (self.is_in_train or self._runnable):  # `evaluate` calls itself for each of several datasets.
                stack.enter_context(attributes(self, _runnable=True))
                stack.enter_context(self._parts.own_compiling())
                stack.enter_context(evaluation.outside_training(self))
                self._reference.refresh()
            stack.enter_context(self._in_fp32())
            stack.enter_context(self._parts.passes.casts.on_shards(self.model))
            self.model.eval()
            updates.switch_mode(self.optimizer, "eval")
            yield
        self._planner.look_again()  # The reference may be back in memory.

    def _in_fp32(self) -> AbstractContextManager[None]:
        """For policy and reference alike, since `_scorer` is the reference's."""
        rounds = self._scorer.precision.rounds(self.model, self._reference.source.module)
        return attributes(self, _reference=self._reference.in_fp32(self.model) if rounds else self._reference)
