"""Reward models: sequence classifiers with one output."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from torch.nn import Module
from transformers import PreTrainedTokenizerBase

from ..compat.hub import optional_file
from ..compat.patch import attributes
from ..compat.wrappers import language_model

CLASSIFIER = "ForSequenceClassification"


def is_reward_model(model: Module) -> bool:
    return any(kind.__name__.endswith(CLASSIFIER) for kind in type(language_model(model)).__mro__)


def holds_a_classifier(name: str) -> bool:
    """Of a folder or a Hub id."""
    file = optional_file(name, "config.json")
    classes = json.loads(file.read_text(encoding="utf-8")).get("architectures") if file else None
    return any(kind.endswith(CLASSIFIER) for kind in classes or [])


def reads_last_token(model: Module) -> bool:
    """Whether the reward is the layer `score` on one hidden state, as in each of transformers' own decoders."""
    base = language_model(model)
    return type(base).forward.__module__.startswith("transformers.") and hasattr(base, "score")


def require_one_output(model: Module) -> None:
    if (labels := language_model(model).config.num_labels) != 1:
        raise ValueError(
            f"The model is a classifier with {labels} labels, and a reward model has one output. Train one with "
            "`RewardTrainer`, from the model's name or from `from_pretrained(..., num_labels=1)`."
        )


@contextmanager
def padding_token(model: Module, tokenizer: PreTrainedTokenizerBase) -> Iterator[int]:
    """A decoder reads its last token that is not padding. Without a padding token, that must stay the very last."""
    if not is_reward_model(model):
        yield tokenizer.pad_token_id or 0
        return
    config = language_model(model).config.get_text_config()
    candidates = (token for token in (tokenizer.pad_token_id, 0, 1) if token not in (None, tokenizer.eos_token_id))
    padding = next(candidates) if config.pad_token_id is None else config.pad_token_id
    with attributes(config, pad_token_id=padding):
        yield padding
