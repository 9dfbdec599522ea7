"""The report's charts. They draw numbers only, and bin them, so their size does not grow with the table."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..data.turns import Cell
from .bradley_terry import reliability

BLUE, ORANGE, GREY = "#2563a8", "#d9730d", "#8a8f98"


def render(draw: Callable[..., None], *data: object) -> str:
    """A chart as the address of an inline image."""
    figure = Figure(figsize=(5.2, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    draw(axes, *data)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=150)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def reliability_diagram(axes: Axes, margins: np.ndarray) -> None:
    counts, confidence, accuracy = reliability(margins)
    axes.plot([0.5, 1], [0.5, 1], "--", color=GREY, linewidth=1, label="calibrated")
    axes.plot(confidence, accuracy, color=BLUE, linewidth=1)
    axes.scatter(confidence, accuracy, s=15 + 220 * counts / counts.max(), color=BLUE, label="observed (area: pairs)")
    axes.set(xlabel="confidence", ylabel="accuracy", xlim=(0.48, 1.02), ylim=(-0.05, 1.07))
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, markerscale=0.6)


def margin_histogram(axes: Axes, margins: np.ndarray) -> None:
    reach = max(np.abs(margins).max(), 1e-3)
    counts, edges = np.histogram(margins, 40, (-reach, reach))
    axes.bar(edges[:-1], counts, np.diff(edges), align="edge", color=[ORANGE] * 20 + [BLUE] * 20)
    axes.set(xlabel="reward margin (chosen − rejected)", ylabel="pairs")


def margin_by_length(axes: Axes, margins: np.ndarray, differences: np.ndarray) -> None:
    if len(margins) > 3000:
        axes.hexbin(differences, margins, gridsize=50, bins="log", cmap="Blues", mincnt=1)
    else:
        axes.scatter(differences, margins, s=12, color=BLUE, alpha=0.5, linewidths=0)
    axes.axhline(0, color=GREY, linewidth=1)
    axes.axvline(0, color=GREY, linewidth=1)
    axes.set(xlabel="tokens in chosen − tokens in rejected", ylabel="reward margin")


def reward_curves(axes: Axes, log: Sequence[Mapping[str, float]]) -> None:
    for name in sorted(
        {name for entry in log for name in entry if name.endswith(("rewards/chosen", "rewards/rejected"))}
    ):
        steps, rewards = zip(*((entry["step"], entry[name]) for entry in log if name in entry), strict=True)
        prefix, _, side = name.partition("rewards/")
        style: dict[str, Cell] = {
            "color": BLUE if side == "chosen" else ORANGE,
            "marker": "o" if prefix or len(steps) == 1 else None,
        }
        label = f"{side}, {prefix.strip('_') or 'train'}".replace("$", r"\$")
        axes.plot(steps, rewards, linestyle=":" if prefix else "-", markersize=4, label=label, **style)
    axes.axhline(0, color=GREY, linewidth=1)
    axes.set(xlabel="step", ylabel="reward")
    axes.legend(frameon=False)
