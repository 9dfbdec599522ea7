"""The parts of an evaluation that need only what any `Trainer` has."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from datasets import Dataset
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import EvalPrediction, Trainer
from transformers.modeling_outputs import CausalLMOutput
from transformers.trainer_utils import denumpify_detensorize

from ..compat.restore import left_as_found
from ..compat.trainer import batch_on_device
from ..data.collate import model_inputs
from ..engine.plans import Plan
from ..engine.reading import unsplit
from ..metrics.records import Table
from ..models.rewards import is_reward_model
from ..reference.placing import before_the_engine
from ..reference.scores import Reference
from ..types import Batch
from .prediction import Prediction, stack_logits, stack_rewards


@contextmanager
def outside_training(trainer: Trainer) -> Iterator[None]:
    """Lets a policy that is to be sharded run before training has set it up."""
    if trainer.is_fsdp_enabled:
        with left_as_found(trainer.model):  # With no batches, this only shards the model.
            Trainer.evaluation_loop(trainer, [], "Evaluation")
    lacks_engine = trainer.is_deepspeed_enabled and trainer.deepspeed is None
    with before_the_engine(trainer.model, trainer.accelerator) if lacks_engine else nullcontext():
        yield


def run_packs(trainer: Trainer, plans: Iterable[Plan], reference: Reference) -> tuple[float, int]:
    """Puts every pack through `prediction_step`. Returns the mean loss and the number of rows, over all ranks."""
    total, rows, reported = torch.zeros((), device=trainer.args.device), 0, 0
    for pack in (pack for plan in plans for pack in plan.packs):
        reference.fill([pack], trainer.model)
        total += pack.rows * trainer.prediction_step(trainer.model, pack.as_batch(), prediction_loss_only=True)[0]
        rows += pack.rows
        while reported * trainer.args.eval_batch_size < rows:  # Progress bars count TRL's batches.
            reported += 1
            trainer.control = trainer.callback_handler.on_prediction_step(trainer.args, trainer.state, trainer.control)
    sums, counts = zip(*reference.ranks.gather((total.item(), rows)), strict=True)
    return sum(sums) / max(sum(counts), 1), sum(counts)


def for_the_user(
    trainer: Trainer, loader: DataLoader, table: Table, pair_losses: Tensor
) -> tuple[Prediction, dict[str, float]]:
    """What `compute_metrics` gets, and what it returns."""
    loader, extras = unsplit(loader), trainer.args.include_for_metrics
    logits = lambda: stack_logits(loader, lambda batch: _logits(trainer, batch))  # noqa: E731
    if is_reward_model(trainer.model):
        logits = lambda: stack_rewards(table)  # noqa: E731
    prediction = Prediction(logits, Dataset.from_dict(table), pair_losses.cpu().numpy(), extras)
    if trainer.compute_metrics is None:
        return prediction, {}
    if not trainer.args.batch_eval_metrics:
        return prediction, denumpify_detensorize(trainer.compute_metrics(prediction))
    if is_reward_model(trainer.model):  # Rewards take no room, so they come as one batch.
        return prediction, denumpify_detensorize(trainer.compute_metrics(prediction, compute_result=True))
    batches = list(loader)
    for batch in batches:
        own, inputs = _logits(trainer, batch), batch if "inputs" in extras else None
        of_batch = EvalPrediction(own, batch["input_ids"].to(own.device), inputs, prediction.losses)
        metrics = trainer.compute_metrics(of_batch, compute_result=batch is batches[-1])
    return prediction, denumpify_detensorize(metrics)


@torch.no_grad()
def model_outputs(trainer: Trainer, batch: Batch) -> CausalLMOutput:
    """Of the model's own forward pass, with every logit."""
    with trainer.accelerator.autocast():
        return trainer.model(**batch_on_device(trainer, model_inputs(batch)), use_cache=False)


def _logits(trainer: Trainer, batch: Batch) -> Tensor:
    logits, reduce = model_outputs(trainer, batch)["logits"].float(), trainer.preprocess_logits_for_metrics
    return logits if reduce is None else reduce(logits, batch["input_ids"].to(logits.device))


def prefixed(metrics: dict[str, float], prefix: str) -> dict[str, float]:
    return {f"{prefix}_{name.removeprefix(f'{prefix}_')}": value for name, value in metrics.items()}
