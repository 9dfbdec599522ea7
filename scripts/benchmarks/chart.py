"""Draws the results files of scripts/benchmarks/benchmark.py, one panel each.

python scripts/benchmarks/chart.py docs/speed.svg "Full tuning=full.json" "LoRA=lora.json"
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from benchmark import ROWS
from matplotlib import rc_context
from matplotlib.figure import Figure

from trl_dpo_ext.metrics.plots import BLUE, GREY, ORANGE

COLOURS = {"trl": "black", "trl-fp32": GREY, "trl-fast": ORANGE, "ours": BLUE}


def draw(axes: Any, results: dict[str, dict[str, Any]]) -> None:
    """Rows that were stopped early, on any data, are left out."""
    rows = [row for row in COLOURS if all(found.get(row, {}).get("losses") for found in results.values())]
    slowest = np.array([max(found[row]["seconds"] for row in rows) for found in results.values()])
    for place, row in enumerate(rows):
        speeds = slowest / [found[row]["seconds"] for found in results.values()]
        centres = np.arange(len(results)) + 0.8 * ((place + 0.5) / len(rows) - 0.5)
        axes.bar_label(axes.bar(centres, speeds, 0.75 / len(rows), color=COLOURS[row], label=ROWS[row]), fmt="%.1f")
    axes.set_xticks(range(len(results)), [name.replace("_", " ") for name in results])
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", help="an SVG file")
    parser.add_argument("panels", nargs="+", metavar="TITLE=FILE")
    options = parser.parse_args()
    figure = Figure(figsize=(4.5 * len(options.panels), 3.4), layout="constrained")
    panels = figure.subplots(1, len(options.panels), sharey=True, squeeze=False)[0]
    for axes, (title, _, file) in zip(panels, (panel.partition("=") for panel in options.panels), strict=True):
        draw(axes, json.loads(Path(file).read_text()))
        axes.set_title(title)
    panels[0].set_ylabel("times the speed of TRL's slowest row")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
