"""Warnings in plain words about a run that is going wrong, each given once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ..notices import notify
from .table import score_columns, table_metrics

RECENT_PAIRS, FEWEST_PAIRS = 256, 32
Table = Mapping[str, np.ndarray]


def chosen_is_falling(table: Table, metrics: Mapping[str, float]) -> str | None:
    """A small fall is usual in DPO. This is for most answers losing a large part of their log-probability."""
    if "ref_chosen_logps" not in table:
        return None
    loss = table["chosen_logps"].sum() / min(table["ref_chosen_logps"].sum(), -1e-9) - 1
    if metrics["chosen_fell"] < 0.8 or loss < 0.25:
        return None
    return (
        f"{metrics['chosen_fell']:.0%} of the chosen answers have become less likely, their log-probability by "
        f"{loss:.0%}, so the model is moving to text unlike either answer. Lower `learning_rate`, raise `beta`, or use "
        "`loss_type='dpop'` or `['sigmoid', 'sft']`."
    )


def length_explains_accuracy(table: Table, metrics: Mapping[str, float]) -> str | None:
    longer_by = table["chosen_tokens"] - table["rejected_tokens"]
    sides = (longer_by > 0).sum(), (longer_by < 0).sum()
    accuracy, controlled = metrics["accuracy"], metrics["length_controlled_accuracy"]
    if not min(sides) or metrics["accuracy_low"] <= 0.5 or controlled > 0.55:
        return None
    if accuracy - controlled < 0.5 * math.sqrt(1 / sides[0] + 1 / sides[1]):  # Two standard errors.
        return None
    options = ", or use `ld_alpha` or `loss_type='sigmoid_norm'`" if "ref_chosen_logps" in table else ""
    return (
        f"accuracy is {accuracy:.0%}, but only {controlled:.0%} with length controlled, so the model has mostly "
        f"learned which answer is longer. Balance the lengths in the data{options}."
    )


def loss_is_stuck(table: Table, metrics: Mapping[str, float]) -> str | None:
    if abs(metrics["nll"] - math.log(2)) > 0.002 or metrics["accuracy_low"] > 0.5:
        return None
    return (
        "the loss is still at ln 2 = 0.693, so the model has learned nothing yet. Raise `learning_rate` (an adapter "
        "needs about ten times that of full tuning), and look for identical or contradictory pairs in the data check."
    )


@dataclass
class Advisor:
    given: set[str] = field(default_factory=set)
    recent: dict[str, np.ndarray] = field(default_factory=dict)

    def review(self, table: Table, training: bool, had_time: bool) -> None:
        """One training log can hold a handful of pairs, so it is judged together with those before it."""
        if training:
            keep = max(RECENT_PAIRS, len(table["row"]))
            table = self.recent = {
                n: np.append(self.recent.get(n, table[n][:0]), table[n])[-keep:] for n in score_columns(table)
            }
        if len(table["row"]) < FEWEST_PAIRS:
            return
        metrics = table_metrics(table)
        for check in (chosen_is_falling, length_explains_accuracy, *[loss_is_stuck] * had_time):
            if check.__name__ not in self.given and (message := check(table, metrics)):
                self.given.add(check.__name__)
                notify(f"warning: {message}")
