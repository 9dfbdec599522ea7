"""The `bt/` metrics of a score table."""

import re
from collections.abc import Collection, Mapping

import numpy as np

from .bradley_terry import bradley_terry_metrics, credit, length_controlled_accuracy, without_noise

SAMPLES_FILE = "samples.jsonl"  # In a run's output folder.
COMMON_COLUMNS = (
    "row", "chosen_reward", "rejected_reward", "margin", "probability", "chosen_tokens", "rejected_tokens",
    "tie_tolerance", "prompt_id",
)  # fmt: skip
# A reward model has none of the others, and a policy without a reference only the first two.
SCORE_COLUMNS = (*COMMON_COLUMNS, "chosen_logps", "rejected_logps", "ref_chosen_logps", "ref_rejected_logps")


def score_columns(columns: Collection[str]) -> list[str]:
    return [name for name in SCORE_COLUMNS if name in columns]


def is_score_table(columns: Collection[str]) -> bool:
    return "tie_tolerance" in columns or {"chosen_reward", "probability"} <= set(columns)


def users_column(name: str, columns: Collection[str]) -> str | None:
    """Where a table keeps the user's own column of this name. Each scoring adds ours, and a `tie_tolerance`."""

    def count(stem: str) -> int:
        return sum(re.fullmatch(f"(input_)+{stem}", column) is not None for column in columns)

    return f"input_{name}" if count(name) > count("tie_tolerance") and f"input_{name}" in columns else None


def tied_margins(table: Mapping[str, np.ndarray]) -> np.ndarray:
    return without_noise(table["margin"], table["tie_tolerance"])


def table_metrics(table: Mapping[str, np.ndarray]) -> dict[str, float]:
    """The keys have no prefix."""
    chosen, tolerance = table["chosen_reward"], table["tie_tolerance"]
    longer_by = table["chosen_tokens"] - table["rejected_tokens"]
    metrics = bradley_terry_metrics(chosen, table["rejected_reward"], table["prompt_id"], tolerance)
    metrics["length_controlled_accuracy"] = length_controlled_accuracy(credit(tied_margins(table)), longer_by)
    if "chosen_logps" in table:
        metrics["policy_accuracy"] = float(credit(table["chosen_logps"] - table["rejected_logps"]).mean())
    if "ref_chosen_logps" in table:
        metrics["reference_accuracy"] = float(credit(table["ref_chosen_logps"] - table["ref_rejected_logps"]).mean())
        metrics["chosen_fell"] = float((chosen < -tolerance).mean())
    return metrics
