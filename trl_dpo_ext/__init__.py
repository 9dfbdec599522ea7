"""A drop-in DPO trainer for TRL."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"
__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "PairLogps",
    "SampleAnswersCallback",
    "bradley_terry_metrics",
    "load_preferences",
    "score_pairs",
    "write_report",
]

if TYPE_CHECKING:
    from .bradley_terry import bradley_terry_metrics
    from .config import DPOConfig
    from .data.load import load_preferences
    from .logprobs.pairs import PairLogps
    from .report.page import write_report
    from .sampling import SampleAnswersCallback
    from .scoring import score_pairs
    from .trainer import DPOTrainer

# Names load on first use, so that `--help` does not wait for torch.
_HOMES = {
    "DPOConfig": "config",
    "DPOTrainer": "trainer",
    "PairLogps": "logprobs.pairs",
    "SampleAnswersCallback": "sampling",
    "bradley_terry_metrics": "bradley_terry",
    "load_preferences": "data.load",
    "score_pairs": "scoring",
    "write_report": "report.page",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
