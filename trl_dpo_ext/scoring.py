"""The score table: one row for each pair, beside the user's own columns."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import is_peft_model
from datasets import Dataset, IterableDataset, concatenate_datasets
from tqdm.auto import tqdm
from transformers import AutoTokenizer
from transformers.utils import find_adapter_config_file, has_file
from trl.trainer.dpo_trainer import DataCollatorForPreference
from trl.trainer.utils import create_model_from_path

from .data.check import DataCheck
from .data.collate import REFERENCE_KEYS, PackCollator
from .data.groups import Pack
from .data.load import load_preferences
from .data.prepare import first_row, prepare
from .data.tokenize import tokenizer_of
from .engine.allocator import reusing_memory
from .engine.memory import scoring_budget
from .engine.packing import Plan
from .engine.pairs import PairLogps
from .engine.reading import RowLoader, read_plans
from .engine.scorer import evaluating
from .metrics.records import Records, Scored
from .notices import notify
from .parallel.ranks import Ranks
from .reference.models import EarlierAdapter, SeparateModel
from .reference.scores import Reference, check_vocabulary, reference_logps
from .reference.store import store_folder
from .trainers.assembly import build_scorer, limits_of, use_tree, why_shape_matters


def as_table(dataset: Any) -> Any:
    return Dataset.from_list(list(dataset)) if isinstance(dataset, IterableDataset | list) else dataset


def note_unscored(check: DataCheck) -> None:
    if not check.kept.all():
        rows = np.flatnonzero(~check.kept)
        notify(
            f"{len(rows):,} rows have no score (no room in `max_length`, or all tied), the first {rows[:10].tolist()}."
        )


@torch.no_grad()
def score_plans(
    plans: Iterable[Plan], model: Any, forward: Callable[[Any, Pack], PairLogps], reference: Reference, bar: Any
) -> Scored:
    records = Records()
    with evaluating(model), reusing_memory(reference.scorer.device), bar:
        for plan in plans:
            for pack in plan.packs:
                reference.fill([pack], model)
                policy = forward(model, pack)
                records.add(pack, policy, reference_logps(pack, policy))
                bar.update(pack.rows)
    scored = records.drain(reference.ranks)
    assert scored is not None
    return scored


def score_table(columns: dict[str, np.ndarray], dataset: Dataset) -> Dataset:
    """A column of the user's that has one of our names keeps its values, under `input_<name>`."""
    if not {"completions", "completions_ids"} & set(dataset.column_names):
        columns = {name: values for name, values in columns.items() if not name.endswith("_index")}
    own = dataset.with_format(None).select(columns["row"])
    for name in set(columns) & set(own.column_names):
        free = f"input_{name}"
        while free in own.column_names:
            free = f"input_{free}"
        own = own.rename_column(name, free)
    return concatenate_datasets([Dataset.from_dict(columns), own], axis=1)


def _load(model: Any, device: torch.device | None) -> Any:
    if not isinstance(model, str | Path):
        return model
    options: dict[str, Any] = {"dtype": "auto" if device and device.type != "cpu" else "float32", "device_map": None}
    if find_adapter_config_file(str(model)) is None:
        return create_model_from_path(str(model), **options).to(device)
    from peft import PeftConfig, PeftModel

    base = create_model_from_path(PeftConfig.from_pretrained(str(model)).base_model_name_or_path, **options)
    return PeftModel.from_pretrained(base, str(model)).to(device)


def _default_tokenizer(name: Any, model: Any) -> Any:
    saved = isinstance(name, str | Path) and has_file(str(name), "tokenizer_config.json")
    if not (saved or model.config.name_or_path):
        raise ValueError("The model was built from a config, so its tokenizer is unknown. Pass `processing_class`.")
    return AutoTokenizer.from_pretrained(name if saved else model.config.name_or_path)


def score_pairs(
    model: Any,
    ref_model: Any,
    dataset: Any,
    beta: float = 0.1,
    *,
    processing_class: Any = None,
    max_length: int | None = 1024,
    ref_store: str | None = None,
) -> Dataset:
    """Score every pair of a dataset without a trainer, in one process. The models are left as they are.

    Args:
        model: The policy: a model or an adapter, as an instance, a folder or a Hub id.
        ref_model: The reference, in the same forms. None stands for an adapter's base model.
        dataset: Rows in any known layout, or a path for `load_preferences`.
        beta: The scale of the implicit reward. Use the one of training.
        processing_class: The tokenizer. By default, the policy's own.
        max_length: Where prompt plus answer is cut, in tokens.
        ref_store: As in `DPOConfig`.
    """
    if not 0 < beta < np.inf:
        raise ValueError(f"`beta` is {beta}, but must be above 0. Use the value of training.")
    dataset = load_preferences(dataset) if isinstance(dataset, str | Path) else as_table(dataset)
    policy = _load(model, torch.accelerator.current_accelerator(check_available=True))
    processor = processing_class or _default_tokenizer(model, policy)
    if ref_model is None and not is_peft_model(policy):
        raise ValueError("Only an adapter holds its own reference. Give the model that training started from, too.")
    models = [policy] if ref_model is None else [policy, _load(ref_model, policy.device)]
    check_vocabulary(policy, models[-1], tokenizer_of(processor))
    if models[-1].device != policy.device:
        raise ValueError(f"The policy is on {policy.device} and the reference on {models[-1].device}. Move one.")
    if {"image", "images"} & first_row(dataset, "score").keys():
        raise ValueError("`score_pairs` reads text. For data with images, use `DPOTrainer.score`.")
    # The reference that was asked for wins over columns left by an earlier scoring.
    rows = dataset.remove_columns([key for key in REFERENCE_KEYS if key in dataset.column_names])
    prepared, check = prepare(rows, processor, limits_of(models, max_length), "score")
    note_unscored(check)

    pad_token_id = tokenizer_of(processor).pad_token_id or 0
    scorer = build_scorer(models, policy.device, use_tree(models, max_length), pad_token_id)
    source = EarlierAdapter(policy, base_only=True) if ref_model is None else SeparateModel(models[1], owned=False)
    fixed_shape = why_shape_matters(models, max_length) is not None
    reference = Reference(source, scorer, Ranks(), store_folder(ref_store), reusable=not fixed_shape)
    # With split products, fp32 weights gain speed from it too.
    if scorer.kernels.split_products or any(scorer.coarsest_dtype(each) != torch.float32 for each in models):
        reference = reference.in_fp32(policy)
        scorer = reference.scorer
    collate = PackCollator(DataCollatorForPreference(pad_token_id, max_length))
    loader = RowLoader(prepared, Ranks(), batch_size=1 if fixed_shape else 8, collate_fn=collate)
    plans = read_plans(loader, Ranks(), scoring_budget(policy.device, scorer.tree), keep_batches=fixed_shape)
    bar = tqdm(total=len(prepared), desc="Scoring", unit="row")
    scored = score_plans(plans, policy, lambda model, pack: scorer(model, pack, details=False), reference, bar)
    return score_table(scored.table(beta, scorer.token_noise(*models)), dataset)
