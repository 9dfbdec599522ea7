"""A drop-in DPO trainer for TRL."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.3.0.dev0"
__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "PairLogps",
    "RewardConfig",
    "RewardTrainer",
    "SampleAnswersCallback",
    "bradley_terry_metrics",
    "load_preferences",
    "sample_ranked",
    "score_pairs",
    "write_report",
]

if TYPE_CHECKING:
    from .config import DPOConfig, RewardConfig
    from .data.load import load_preferences
    from .engine.pairs import PairLogps
    from .metrics.bradley_terry import bradley_terry_metrics
    from .metrics.report import write_report
    from .sampling.callback import SampleAnswersCallback
    from .sampling.ranked import sample_ranked
    from .scoring import score_pairs
    from .trainers.dpo import DPOTrainer
    from .trainers.reward import RewardTrainer

# Names load on first use, so that `--help` does not wait for torch.
_HOMES = {
    "DPOConfig": "config",
    "DPOTrainer": "trainers.dpo",
    "PairLogps": "engine.pairs",
    "RewardConfig": "config",
    "RewardTrainer": "trainers.reward",
    "SampleAnswersCallback": "sampling.callback",
    "bradley_terry_metrics": "metrics.bradley_terry",
    "load_preferences": "data.load",
    "sample_ranked": "sampling.ranked",
    "score_pairs": "scoring",
    "write_report": "metrics.report",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
