"""The score table: one row for each pair, beside the user's own columns."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from accelerate.utils import is_peft_model
from datasets import Dataset, IterableDataset, concatenate_datasets
from torch.nn import Module
from tqdm.auto import tqdm
from trl.trainer import dpo_trainer, reward_trainer

from . import losses
from .compat.patch import evaluating
from .data.check import DataCheck
from .data.collate import LABEL_KEYS, PackCollator
from .data.image_rows import image_columns
from .data.load import load_preferences
from .data.prepare import Limits, first_row, prepare
from .data.tokenize import tokenizer_of
from .data.turns import Row
from .engine.allocator import reusing_memory
from .engine.choices import build_scorer, use_tree, why_shape_matters
from .engine.memory import scoring_budget
from .engine.pairs import PairLogps
from .engine.plans import Plan
from .engine.reading import RowLoader, read_plans
from .metrics.records import Records, Scored
from .metrics.table import SCORE_COLUMNS
from .models.limits import limits_of
from .models.load import is_adapter, load_on, load_tokenizer, prepare_model
from .models.rewards import is_reward_model, padding_token
from .notices import notify
from .parallel.ranks import Ranks
from .reference import runs
from .reference.models import EarlierAdapter, NoModel, SeparateModel, Source
from .reference.scores import Reference, check_vocabulary, reference_logps
from .reference.store import store_folder
from .types import Model, Options, Pack, Processor, Rows

DEFAULTS: Options = {"beta": 0.1, "max_length": 1024, "truncation_mode": "keep_start", "ld_alpha": None}


def as_table(dataset: Rows) -> Dataset:
    return Dataset.from_list(list(dataset)) if isinstance(dataset, IterableDataset | list) else dataset


def note_unscored(check: DataCheck) -> None:
    if not check.kept.all():
        rows = np.flatnonzero(~check.kept)
        notify(
            f"{len(rows):,} rows have no score (no room in `max_length`, or all tied), the first {rows[:10].tolist()}."
        )
    if len(rows := check.findings()["cut at max_length"]):
        notify(f"{len(rows):,} rows are cut at `max_length` and scored up to there, the first {rows[:10].tolist()}.")


@torch.no_grad()
def score_plans(
    plans: Iterable[Plan], model: Module, forward: Callable[[Module, Pack], PairLogps], reference: Reference, bar: tqdm
) -> Scored:
    records = Records()
    with evaluating(model), reusing_memory(reference.scorer.device), bar:
        for plan in plans:
            for pack in plan.packs:
                reference.fill([pack], model)
                policy = forward(model, pack)
                records.add(pack, policy, reference_logps(pack, policy))
                bar.update(pack.rows)
    if (scored := records.drain(reference.ranks)) is None:
        raise ValueError("No row has a score. Raise `max_length`, or give shorter prompts.")
    return scored


def score_table(columns: dict[str, np.ndarray], dataset: Dataset) -> Dataset:
    """A column of the user's that has one of our names keeps its values, under `input_<name>`."""
    if not {"completions", "completions_ids"} & set(dataset.column_names):
        columns = {name: values for name, values in columns.items() if not name.endswith("_index")}
    own = dataset.with_format(None).select(columns["row"])
    for name in {*columns, *SCORE_COLUMNS} & set(own.column_names):
        free = f"input_{name}"
        while free in own.column_names:
            free = f"input_{free}"
        own = own.rename_column(name, free)
    return concatenate_datasets([Dataset.from_dict(columns), own], axis=1)


def load_to_score(model: str | Path | Model, device: torch.device | None, origin: runs.Origin | None = None) -> Model:
    if isinstance(model, str | Path):
        options = origin.options(device) if origin else {"dtype": "auto", "device_map": None}
        if not origin and (device is None or device.type == "cpu"):
            options["dtype"] = "float32"  # It computes in fp32 anyway, and a CPU has the memory.
        # A relative path to the base holds only from the folder that training ran in.
        base = origin.name if origin and Path(origin.name).is_dir() else None
        model = load_on(device, model, base=base, **options)
    prepare_model(model)
    return model


def model_and_processor(
    name: str | Path | Model, processor: Processor | None, run: runs.Run | None
) -> tuple[Model, Processor]:
    """As their run had them, if it is known."""
    model = load_to_score(
        name, torch.accelerator.current_accelerator(check_available=True), run.policy if run else None
    )
    return model, processor or (run and run.processor) or load_tokenizer(name, model)


def reference_for(
    policy: Model,
    source: Source,
    limit: int | None,
    pad_token_id: int,
    ld_alpha: float | None = None,
    store: Path | None = None,
) -> Reference:
    """With the scorer that serves both models, in fp32."""
    models = [policy, source.module]
    scorer = build_scorer(models, policy.device, use_tree(models, limit), pad_token_id, ld_alpha)
    reference = Reference(source, scorer, Ranks(), store, reusable=why_shape_matters(models, limit) is None)
    # With split products, fp32 weights gain speed from it too.
    widens = scorer.precision.split_products or scorer.precision.rounds(*models)
    return reference.in_fp32(policy) if widens else reference


def _base_of(policy: Model) -> Source:
    """The reference of an adapter of which no run is known."""
    if not is_peft_model(policy):
        raise ValueError(
            f"Only an adapter holds its own reference, and this model has no record of its run. {runs.ASK}"
        )
    notify("the adapter has no record of its run, so its base model is the reference.")
    config = policy.active_peft_config
    usual_start = getattr(config, "init_lora_weights", True) in (True, False, "gaussian", "orthogonal", "eva")
    if usual_start and getattr(config, "bias", "none") == "none":
        return EarlierAdapter(policy, base_only=True)
    # Trained biases, and initializations such as PiSSA, change the base itself.
    origin = runs.Origin.of(policy)
    if not origin.name:
        raise ValueError(f"This adapter has changed its base model, which cannot be loaded again. {runs.ASK}")
    return SeparateModel(load_to_score(origin.name, policy.device, origin), owned=False)


def _reference_source(policy: Model, ref_model: str | Path | Model | None, run: runs.Run | None) -> Source:
    if is_reward_model(policy):
        if ref_model is not None:
            raise ValueError("The model is a reward model, which has no reference. Leave `ref_model` out (None).")
        return NoModel(policy)
    if ref_model is not None:
        if run and losses.own_reward(run.settings.get("loss_type") or []):
            notify("the run had no reference. Against `ref_model`, the rewards are DPO's, and not those of its loss.")
        origin = None
        if run and isinstance(ref_model, str | Path) and not is_adapter(ref_model):
            # The run's own reference is loaded as it was then, which may be quantized.
            origin = run.reference if run.reference.name in (str(ref_model), str(Path(ref_model).resolve())) else None
        return SeparateModel(load_to_score(ref_model, policy.device, origin), owned=False)
    return runs.find_reference(run, policy) if run else _base_of(policy)


def _score_rows(prepared: Dataset, policy: Model, reference: Reference, limits: Limits) -> Scored:
    scorer, mode = reference.scorer, "keep_end" if limits.keep_end else "keep_start"
    fixed_shape = why_shape_matters([policy, reference.source.module], limits.max_length) is not None
    stock = (
        reward_trainer.DataCollatorForPreference(scorer.pad_token_id)
        if limits.whole
        else dpo_trainer.DataCollatorForPreference(scorer.pad_token_id, limits.max_length, truncation_mode=mode)
    )
    loader = RowLoader(prepared, Ranks(), PackCollator(stock, limits=limits), batch_size=1 if fixed_shape else 8)
    plans = read_plans(loader, Ranks(), scoring_budget(policy.device, scorer.tree), keep_batches=fixed_shape)
    bar = tqdm(total=len(prepared), desc="Scoring", unit="row")
    return score_plans(plans, policy, lambda model, pack: scorer(model, pack, details=False), reference, bar)


def score_pairs(
    model: str | Path | Model,
    ref_model: str | Path | Model | None,
    dataset: Rows | list[Row] | str | Path,
    beta: float | None = None,
    *,
    processing_class: Processor | None = None,
    max_length: int | None | Literal["run"] = "run",
    ref_store: str | None = None,
) -> Dataset:
    """Score every pair of a dataset without a trainer, in one process. The models are left as they are.

    Args:
        model: A policy or a reward model: a model or an adapter, as an instance, a folder or a Hub id.
        ref_model: The reference, in the same forms. None stands for that of the run that made the policy; for an
            adapter from elsewhere, its base model.
        dataset: Rows in any known layout, or a path for `load_preferences`.
        beta: The scale of the implicit reward. By default the run's, or else 0.1.
        processing_class: The tokenizer. By default, the policy's own.
        max_length: Where prompt plus answer is cut, in tokens. By default as in the run, or else at 1,024.
        ref_store: As in `DPOConfig`.
    """
    run, given_beta = runs.run_of(model), beta
    settings = DEFAULTS | (run.settings if run else {})
    beta = settings["beta"] if beta is None else beta
    limit: int | None = settings["max_length"] if max_length == "run" else max_length
    if not 0 < beta < np.inf:
        raise ValueError(f"`beta` is {beta}, but must be above 0. Use the value of training.")
    dataset = load_preferences(dataset) if isinstance(dataset, str | Path) else as_table(dataset)
    policy, processor = model_and_processor(model, processing_class, run)
    if is_reward_model(policy) and given_beta is not None:
        notify("`beta` has no effect, since the model is a reward model.")
    source = _reference_source(policy, ref_model, run)
    models = [policy, source.module]
    check_vocabulary(policy, models[-1], tokenizer_of(processor))
    if models[-1].device != policy.device:
        raise ValueError(f"The policy is on {policy.device} and the reference on {models[-1].device}. Move one.")
    if image_columns(first_row(dataset, "score")):
        raise ValueError("`score_pairs` reads text. For data with images, use `DPOTrainer.score`.")
    # The reference that was asked for wins over columns left by an earlier scoring.
    rows = dataset.remove_columns([key for key in LABEL_KEYS if key in dataset.column_names])
    limits = limits_of(models, limit, settings["truncation_mode"] == "keep_end")
    prepared, check = prepare(rows, processor, limits, "score")
    note_unscored(check)

    with padding_token(policy, tokenizer_of(processor)) as padding:
        reference = reference_for(policy, source, limit, padding, settings["ld_alpha"], store_folder(ref_store))
        scored = _score_rows(prepared, policy, reference, limits)
    noise = reference.scorer.precision.token_noise(*models)
    if is_reward_model(policy):
        return score_table(scored.reward_table(noise), dataset)
    own_reward = None if reference.exists else losses.own_reward(settings["loss_type"])
    return score_table(scored.table(beta, noise, own_reward), dataset)
