"""How well P(chosen beats rejected) = sigmoid(reward margin) fits the labels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Z = 1.959963984540054
BINS = 10


def as_vector(values: Any, name: str) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu().double()
    elif hasattr(values, "column_name"):  # A column of a `datasets.Dataset`, which is slow to read item by item.
        values = values[:]
    vector = np.asarray(values, np.float64)
    vector = vector[:, 0] if vector.ndim == 2 and vector.shape[1] == 1 else vector
    if vector.ndim != 1 or not len(vector):
        raise ValueError(f"`{name}` must hold one number for each pair, but has the shape {vector.shape}.")
    if not np.isfinite(vector).all():
        raise ValueError(
            f"`{name}` is not finite at index {np.isfinite(vector).argmin()}. Remove or correct that pair."
        )
    return vector


def sigmoid(margins: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -margins))


def without_noise(margins: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    return np.where(np.abs(margins) <= tolerance, 0, margins)


def credit(margins: np.ndarray) -> np.ndarray:
    """1 where the model agrees with the label, 0 where it disagrees, one half for a tie."""
    return (np.sign(margins) + 1) / 2


def effective_size(credits: np.ndarray, prompts: np.ndarray | None) -> float:
    """The number of independent pairs that would give the accuracy the same variance."""
    count, mean = len(credits), credits.mean()
    if prompts is None:
        return count
    _, cluster, sizes = np.unique(prompts, return_inverse=True, return_counts=True)
    clusters = len(sizes)
    if clusters in (1, count):  # With one prompt, or none, the accuracy is of that prompt alone.
        return count
    spread = (np.bincount(cluster, credits - mean) ** 2).sum()
    if spread < 1e-12:  # The data says nothing about the correlation, so assume that it is complete.
        return count**2 / (sizes**2).sum()
    variance = clusters / (clusters - 1) * spread / count**2
    # The variance is itself estimated from few prompts: Student's t in place of z, by its series in 1 / df.
    t = Z + (Z**3 + Z) / (4 * (clusters - 1)) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * (clusters - 1) ** 2)
    return min(count, mean * (1 - mean) / variance) * (Z / t) ** 2


def wilson_interval(accuracy: float, count: float) -> tuple[float, float]:
    centre = accuracy + Z**2 / (2 * count)
    half = Z * math.sqrt(accuracy * (1 - accuracy) / count + Z**2 / (4 * count**2))
    return max(0.0, (centre - half) / (1 + Z**2 / count)), min(1.0, (centre + half) / (1 + Z**2 / count))


def reliability(margins: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pairs, mean confidence and accuracy in each occupied bin of confidence.

    The label is always "chosen wins", so what is calibrated is the confidence in the model's own pick.
    """
    confidence = sigmoid(np.abs(margins))
    bins = np.minimum(((confidence - 0.5) * 2 * BINS).astype(int), BINS - 1)
    counts, confidences, credits = (np.bincount(bins, values, BINS) for values in (None, confidence, credit(margins)))
    used = counts > 0
    return counts[used], confidences[used] / counts[used], credits[used] / counts[used]


def length_controlled_accuracy(credits: np.ndarray, length_difference: np.ndarray) -> float:
    """Accuracy with "chosen is longer" and "chosen is shorter" weighted equally. NaN if the data cannot tell."""
    longer, shorter, equal = (credits[np.sign(length_difference) == side] for side in (1, -1, 0))
    if not (len(longer) and len(shorter)):
        return float(equal.mean()) if len(equal) else math.nan
    balanced = (longer.mean() + shorter.mean()) / 2
    return float((equal.sum() + balanced * (len(credits) - len(equal))) / len(credits))


def bradley_terry_metrics(
    chosen_rewards: ArrayLike,
    rejected_rewards: ArrayLike,
    prompts: Sequence[object] | np.ndarray | None = None,
    tie_tolerance: ArrayLike = 0.0,
) -> dict[str, float]:
    """Accuracy with its 95% interval, tie rate, negative log-likelihood, Brier score and calibration error.

    Args:
        chosen_rewards, rejected_rewards: One reward for each pair, implicit or from a reward model.
        prompts: A string or number for each pair. Pairs that share one are not counted as independent.
        tie_tolerance: Margins up to this size are ties, for accuracy and calibration. One number, or one for each pair.
    """
    chosen, rejected = as_vector(chosen_rewards, "chosen_rewards"), as_vector(rejected_rewards, "rejected_rewards")
    prompts = None if prompts is None else np.asarray(prompts[:])
    if len(rejected) != len(chosen) or (prompts is not None and prompts.shape != chosen.shape):
        raise ValueError(f"There are {len(chosen)} chosen rewards. Give as many rejected rewards, and as many prompts.")
    margins = without_noise(chosen - rejected, np.asarray(tie_tolerance))
    credits = credit(margins)
    low, high = wilson_interval(credits.mean(), effective_size(credits, prompts))
    counts, confidence, accuracy = reliability(margins)
    metrics = {
        "accuracy": credits.mean(),
        "accuracy_low": low,
        "accuracy_high": high,
        "tie_rate": (margins == 0).mean(),
        "nll": np.logaddexp(0, rejected - chosen).mean(),
        "brier": (sigmoid(rejected - chosen) ** 2).mean(),
        "ece": (counts * np.abs(confidence - accuracy)).sum() / len(margins),
    }
    return {name: float(value) for name, value in metrics.items()}
