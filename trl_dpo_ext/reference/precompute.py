"""Reference scores before training: of a whole dataset, or of the rows that share their prompts."""

from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
from datasets import Dataset
from torch.nn import Module
from tqdm.auto import tqdm

from ..data.collate import REFERENCE_KEYS
from ..data.groups import ROW
from ..data.order import rows_by_prompt
from ..engine.plans import Plan
from ..types import Pack, Rows
from .scores import Reference

# A column that marks a trainer's own scores. They hold for that trainer's reference and precision alone.
PRECOMPUTED = "_ref_logps_precomputed"
TABLE_COLUMNS = ("chosen_logps", "chosen_reward", "tie_tolerance")  # Of a score table.


def why_not_the_reference(columns: Collection[str], has_ref_model: bool) -> str | None:
    """Why a dataset's `ref_*_logps` columns are not meant as this run's reference."""
    if PRECOMPUTED in columns:
        return "a trainer precomputed them for itself"
    if any(name in columns for name in TABLE_COLUMNS):
        return "they are a score table's"
    return "`ref_model` is given" if has_ref_model else None


def without_reference_columns(dataset: Rows, columns: Collection[str]) -> Rows:
    present = [name for name in (PRECOMPUTED, *REFERENCE_KEYS) if name in columns]
    return dataset.remove_columns(present) if present else dataset


def _scored_packs(plans: Iterable[Plan], rows: int, name: str, reference: Reference, policy: Module) -> Iterator[Pack]:
    """All ranks must read them together."""
    ranks = reference.ranks
    with tqdm(total=rows, desc=f"Reference scores for {name}", unit="row", disable=ranks.index > 0) as bar:
        for pack in (pack for plan in plans for pack in plan.packs):
            reference.fill([pack], policy)
            bar.update(min(pack.rows * ranks.size, rows - bar.n))
            yield pack


def score_repeated_prompts(
    dataset: Dataset, plans: Callable[[Dataset], Iterable[Plan]], reference: Reference, policy: Module
) -> None:
    """Scores them side by side, into the store. In shuffled steps, each row would run its prompt again."""
    rows = dataset.select([row for rows in rows_by_prompt(dataset) if len(rows) > 1 for row in rows])
    for _ in _scored_packs(plans(rows), len(rows), "rows that share prompts", reference, policy):
        pass


def with_reference_columns(
    dataset: Rows, name: str, plans: Callable[[Rows], Iterable[Plan]], reference: Reference, policy: Module
) -> Rows:
    """The dataset with TRL's two columns. Ranked rows have no such columns, and their scores stay in the store."""
    if not isinstance(dataset, Dataset):
        raise ValueError(
            "`precompute_ref_log_probs` cannot read a stream up front. Turn it off: scores are kept anyway."
        )
    if set(REFERENCE_KEYS) <= set(dataset.column_names):
        return dataset
    dataset = without_reference_columns(dataset, dataset.column_names)
    packs = _scored_packs(plans(dataset), len(dataset), name, reference, policy)
    own = {group.row: group.reference for pack in packs for group in pack.groups if not group.filler}
    if "completions_ids" in dataset.column_names:
        return dataset
    scores = {row: logps for part in reference.ranks.gather(own) for row, logps in part.items()}
    columns = np.concatenate([scores[row] for row in dataset[ROW][:]]).T
    for key, values in zip(REFERENCE_KEYS, columns, strict=True):
        dataset = dataset.add_column(key, np.ascontiguousarray(values))
    return dataset.add_column(PRECOMPUTED, np.ones(len(dataset), bool))
