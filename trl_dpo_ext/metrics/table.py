"""The `bt/` metrics of a score table."""

from collections.abc import Mapping

import numpy as np

from .bradley_terry import bradley_terry_metrics, credit, length_controlled_accuracy, without_noise

SAMPLES_FILE = "samples.jsonl"  # In a run's output folder.
SCORE_COLUMNS = (
    "row", "chosen_logps", "rejected_logps", "ref_chosen_logps", "ref_rejected_logps", "chosen_reward",
    "rejected_reward", "margin", "probability", "chosen_tokens", "rejected_tokens", "tie_tolerance", "prompt_id",
)  # fmt: skip


def tied_margins(table: Mapping[str, np.ndarray]) -> np.ndarray:
    return without_noise(table["margin"], table["tie_tolerance"])


def table_metrics(table: Mapping[str, np.ndarray]) -> dict[str, float]:
    """The keys have no prefix."""
    chosen, tolerance = table["chosen_reward"], table["tie_tolerance"]
    longer_by = table["chosen_tokens"] - table["rejected_tokens"]
    return bradley_terry_metrics(chosen, table["rejected_reward"], table["prompt_id"], tolerance) | {
        "policy_accuracy": float(credit(table["chosen_logps"] - table["rejected_logps"]).mean()),
        "reference_accuracy": float(credit(table["ref_chosen_logps"] - table["ref_rejected_logps"]).mean()),
        "length_controlled_accuracy": length_controlled_accuracy(credit(tied_margins(table)), longer_by),
        "chosen_fell": float((chosen < -tolerance).mean()),
    }
