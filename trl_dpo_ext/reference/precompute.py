"""`precompute_ref_log_probs`: scores a whole dataset before training."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from tqdm.auto import tqdm

from ..data.collate import REFERENCE_KEYS
from ..data.groups import ROW
from ..engine.packing import Plan
from .scores import Reference

ROUNDED = "_ref_logps_rounded"  # A column that marks scores which were computed in half precision, for training.


def without_rounded_scores(dataset: Any) -> Any:
    """Evaluation computes its own: set against a policy in fp32, their rounding would count as a margin."""
    columns = getattr(dataset, "column_names", None) or []
    return dataset.remove_columns(list({ROUNDED, *REFERENCE_KEYS} & set(columns))) if ROUNDED in columns else dataset


def with_reference_columns(
    dataset: Any, name: str, plans: Callable[[Any], Iterable[Plan]], reference: Reference, policy: Any
) -> Any:
    """The dataset with TRL's two columns. Ranked rows have no such columns, and their scores stay in the store."""
    if not isinstance(dataset, Dataset):
        raise ValueError(
            "`precompute_ref_log_probs` cannot read a stream up front. Turn it off: scores are kept anyway."
        )
    if set(REFERENCE_KEYS) <= set(dataset.column_names):
        return dataset
    dataset = without_rounded_scores(dataset)
    ranks, own = reference.ranks, {}
    with tqdm(total=len(dataset), desc=f"Reference scores for {name}", unit="row", disable=ranks.index > 0) as bar:
        for pack in (pack for plan in plans(dataset) for pack in plan.packs):
            reference.fill([pack], policy)
            own.update({group.row: group.reference for group in pack.groups if not group.filler})
            bar.update(min(pack.rows * ranks.size, len(dataset) - bar.n))
    if "completions_ids" in dataset.column_names:
        return dataset
    scores: dict[int, Any] = {row: logps for part in ranks.gather(own) for row, logps in part.items()}
    columns = np.concatenate([scores[row] for row in dataset[ROW][:]]).T
    for key, values in zip(REFERENCE_KEYS, columns, strict=True):
        dataset = dataset.add_column(key, np.ascontiguousarray(values))
    rounded = reference.scorer.coarsest_dtype(reference.source.module) != torch.float32
    return dataset.add_column(ROUNDED, np.ones(len(dataset), bool)) if rounded else dataset
