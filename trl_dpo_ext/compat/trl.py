"""Has TRL's constructor set up a model, a tokenizer and a collator, and nothing else."""

import argparse
import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import trl
from transformers import Trainer

from .patch import attributes
from .wrappers import language_model

# Private methods of TRL's trainer that users override, by what they do.
LOSS_METHOD, PRECOMPUTE_METHOD = "_compute_loss", "_precompute_ref_logps"


def without_data(trainer: Trainer) -> AbstractContextManager[None]:
    return attributes(trainer, _prepare_dataset=lambda dataset, *_: dataset)


@contextmanager
def without_data_or_reference(trainer: trl.DPOTrainer, args: trl.DPOConfig) -> Iterator[None]:
    """Around the constructor. Give it any `ref_model`, which keeps it from loading one."""
    with (
        attributes(args, precompute_ref_log_probs=False, sync_ref_model=False, padding_free=False),
        without_data(trainer),
    ):
        yield
    _remove_fused_head(language_model(trainer.model))


def _remove_fused_head(model: Any) -> None:
    """TRL's head is a closure over the model, so a deep copy would run the original's weights."""
    own = inspect.getclosurevars(model.forward.__func__).nonlocals["original_forward"]
    if getattr(own, "__func__", None) is type(model).forward:
        del model.forward
    else:
        model.forward = own


def flag_names(parser: argparse.ArgumentParser) -> set[str]:
    return {flag.removeprefix("--").replace("-", "_") for flag in parser._option_string_actions}


def has_images(trainer: Trainer) -> bool:
    return getattr(trainer, "_is_vision_dataset", False)
