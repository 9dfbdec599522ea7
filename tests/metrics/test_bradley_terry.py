import math

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import calibration, metrics

from trl_dpo_ext import bradley_terry_metrics
from trl_dpo_ext.metrics.bradley_terry import length_controlled_accuracy, sigmoid
from trl_dpo_ext.metrics.table import table_metrics


def test_by_hand():
    found = bradley_terry_metrics([1, 1, -1], torch.zeros(3, 1))
    expected = {"accuracy": 2 / 3, "accuracy_low": 0.207660, "accuracy_high": 0.938508, "tie_rate": 0, "nll": 0.646595}
    assert found == pytest.approx(expected | {"brier": 0.226369, "ece": 0.731059 - 2 / 3}, abs=1e-6)


def test_ties_count_half():
    found = bradley_terry_metrics([1e-7, 0, -1e-7, 1], [0, 0, 0, 0], tie_tolerance=1e-6)
    assert (found["accuracy"], found["tie_rate"]) == (0.625, 0.75)


def test_table_metrics_by_hand():
    table = {
        "chosen_logps": np.array([-1.0, -5, -3, -2]), "rejected_logps": np.array([-3.0, -4, -3, -6]),
        "ref_chosen_logps": np.array([-2.0, -4, -3, -1]), "ref_rejected_logps": np.array([-3.0, -2, -4, -3]),
        "chosen_tokens": np.array([5, 5, 2, 3]), "rejected_tokens": np.array([2, 2, 5, 3]),
        "tie_tolerance": np.full(4, 1e-3), "prompt_id": np.arange(4),
    }  # fmt: skip
    table |= {f"{side}_reward": table[f"{side}_logps"] - table[f"ref_{side}_logps"] for side in ("chosen", "rejected")}
    found = table_metrics(table | {"margin": table["chosen_reward"] - table["rejected_reward"]})
    expected = {"accuracy": 0.75, "policy_accuracy": 0.625, "reference_accuracy": 0.75, "chosen_fell": 0.5}
    assert {name: found[name] for name in expected} == expected
    assert found["length_controlled_accuracy"] == (1 + 3 * 0.5) / 4


def test_preferring_the_longer_answer_is_not_learning():
    longer_by = np.array([3] * 90 + [-3] * 10)
    assert length_controlled_accuracy((longer_by > 0).astype(float), longer_by) == 0.5
    assert math.isnan(length_controlled_accuracy(np.ones(3), np.ones(3)))


def labelled(rng, differences):
    """Margins of chosen over rejected, when labels follow the Bradley-Terry model."""
    return np.where(rng.random(differences.shape) < sigmoid(differences), differences, -differences)


def test_against_scikit_learn_and_scipy():
    rng = np.random.default_rng(0)
    margins = 2 * labelled(rng, rng.normal(0, 1.5, 500))
    found, right, confidence = bradley_terry_metrics(margins, 0 * margins), margins > 0, sigmoid(abs(margins))
    interval = stats.binomtest(right.sum(), 500).proportion_ci(method="wilson")
    observed, stated = calibration.calibration_curve(right, confidence, n_bins=20)
    counts = np.histogram(confidence, 10, (0.5, 1))[0]
    assert found == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(np.ones(500), right),
            "accuracy_low": interval.low,
            "accuracy_high": interval.high,
            "tie_rate": 0,
            "nll": metrics.log_loss(right, confidence),
            "brier": metrics.brier_score_loss(right, confidence),
            "ece": np.average(abs(observed - stated), weights=counts),
        }
    )


def test_a_true_model_is_calibrated_and_an_overconfident_one_is_not():
    rng = np.random.default_rng(1)
    margins = labelled(rng, rng.normal(0, 2, 20_000))
    assert bradley_terry_metrics(margins, 0 * margins)["ece"] < 0.02
    assert bradley_terry_metrics(4 * margins, 0 * margins)["ece"] > 0.1


@pytest.mark.parametrize(("prompts", "each"), [(300, 1), (60, 6), (20, 15)])
def test_the_interval_covers_the_truth_95_times_in_100(prompts, each):
    rng = np.random.default_rng(2)
    truth, covered = sigmoid(rng.exponential(1.5, 2_000_000)).mean(), []
    for _ in range(2000):
        margins = labelled(rng, np.repeat(rng.exponential(1.5, prompts), each))
        found = bradley_terry_metrics(margins, 0 * margins, np.repeat(np.arange(prompts), each))
        covered.append(found["accuracy_low"] <= truth <= found["accuracy_high"])
    assert 0.935 < np.mean(covered) < 0.97


@pytest.mark.parametrize(("chosen", "rejected"), [([], []), ([1, 2], [1]), ([math.nan], [0]), ([[1, 2]], [[1, 2]])])
def test_bad_rewards_are_refused(chosen, rejected):
    with pytest.raises(ValueError, match="rewards"):
        bradley_terry_metrics(chosen, rejected)
