"""`evaluate`, `predict` and `score`."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import trl
from datasets import Dataset
from torch import Tensor
from tqdm.auto import tqdm
from transformers import EvalPrediction, Trainer
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from .. import losses
from ..compat.patch import attributes
from ..compat.restore import left_as_found
from ..data.collate import model_inputs
from ..engine.allocator import reusing_memory
from ..engine.reading import unsplit
from ..metrics.records import Records
from ..reference.placing import before_the_engine
from ..scoring import as_table, score_plans, score_table
from .prediction import Prediction, stack_logits


class EvaluationHooks(trl.DPOTrainer):
    @contextmanager
    def _ready_to_run(self) -> Iterator[None]:
        """The policy in evaluation mode, able to run even if training has not set up its engine yet."""
        with reusing_memory(self.args.device), ExitStack() as stack:
            if not (self.is_in_train or self._runnable):
                stack.enter_context(attributes(self, _runnable=True))
                if self.is_deepspeed_enabled and self.deepspeed is None:
                    stack.enter_context(before_the_engine(self.model, self.accelerator))
                elif self.is_fsdp_enabled:
                    with left_as_found(self.model):  # With no batches, this only shards the model.
                        Trainer.evaluation_loop(self, [], "Evaluation")
                self._reference.refresh()
            stack.enter_context(self._in_evaluation_precision())
            stack.enter_context(self._with_rounded_shards())
            self.model.eval()
            if callable(getattr(self.optimizer, "eval", None)):
                self.optimizer.eval()
            yield
        if self._planner is not None:  # The reference may be back in memory.
            self._planner.look_again()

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
        prepared = self._prepared(dataset, "score")
        hidden = self.args.disable_tqdm or self._ranks.index > 0
        bar = tqdm(total=math.ceil(len(prepared) / self._ranks.size), desc="Scoring", unit="row", disable=hidden)
        with self._ready_to_run():
            forward = lambda model, pack: self._forward(model, pack.as_batch())  # noqa: E731
            scored = score_plans(self._plans(prepared), self.model, forward, self._reference, bar)
            return score_table(self._table_of(scored), dataset)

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
                    self.control: Any = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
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
            table = Dataset.from_dict(self._table_of(scored))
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
        with self.accelerator.autocast():
            return self.model(**self._prepare_inputs(model_inputs(batch)), use_cache=False)

    def _logits(self, batch: dict[str, Any]) -> Tensor:
        logits, reduce = self._outputs(batch).logits.float(), self.preprocess_logits_for_metrics
        return logits if reduce is None else reduce(logits, batch["input_ids"].to(logits.device))
