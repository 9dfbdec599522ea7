"""Sees to it that a reward model's adapter holds all that its base lacks."""

import copy
from contextlib import suppress
from pathlib import Path

from torch.nn import Module
from transformers import AutoConfig

from ..compat.wrappers import language_model
from ..models.adapters import adapter_configs
from ..models.new_layers import missing_weights, unsaved_layers
from ..models.rewards import CLASSIFIER, is_reward_model, reads_last_token
from ..notices import notify
from ..types import AdapterConfig, Options


def with_new_layers(config: AdapterConfig | None, model: str | Path | Module, loading: Options) -> AdapterConfig | None:
    """Otherwise a new head, or an encoder's new pooler, stays random and is then lost."""
    if config is None:
        return None
    config = copy.deepcopy(config)
    if config.task_type != "SEQ_CLS":
        notify("the adapter's `task_type` is set to 'SEQ_CLS', so that the reward head is trained and saved with it.")
        config.task_type = "SEQ_CLS"
    name = str(language_model(model).config.name_or_path if isinstance(model, Module) else model)
    if new := unsaved_layers(missing_weights(name, loading), config):
        notify(f"{name} lacks the layers {new}, so they are trained and saved with the adapter.")
        config.modules_to_save = [*(getattr(config, "modules_to_save", None) or []), *new]  # type: ignore[attr-defined]
    return config


def require_a_head_that_is_saved(model: Module) -> None:
    base = language_model(model)
    if not is_reward_model(model):
        raise ValueError(
            f"{type(base).__name__} has no reward head. Pass the model's name or folder, or load it with "
            "`AutoModelForSequenceClassification.from_pretrained(..., num_labels=1)`. Merge an adapter first."
        )
    stored_as = base.config.architectures
    head_is_new = stored_as and not any(name.endswith(CLASSIFIER) for name in stored_as)
    adapters = adapter_configs(model).values()
    if adapters and head_is_new and not any(getattr(config, "modules_to_save", None) for config in adapters):
        raise ValueError(
            "The reward head is new, and this adapter would neither train nor save it. Build the adapter with "
            "`task_type='SEQ_CLS'`."
        )
    for config in adapters:
        if new := unsaved_layers(missing_weights(str(base.config.name_or_path), {}), config):
            raise ValueError(
                f"The layers {new} are new, and this adapter would neither train nor save them. Build it with "
                f"`modules_to_save={new}`, or pass the plain model and a `peft_config`."
            )


def note_padding_token(model: Module) -> None:
    """It decides which token's reward is read, and an adapter's files have no place for it."""
    config = language_model(model).config
    if not (adapter_configs(model) and reads_last_token(model)):
        return
    with suppress(OSError, ValueError):  # The model was built from a config.
        stored = AutoConfig.from_pretrained(str(config.name_or_path), trust_remote_code=False).get_text_config()
        if (padding := config.get_text_config().pad_token_id) != stored.pad_token_id:
            notify(f"if you load this adapter with transformers or PEFT, give its base `pad_token_id={padding}`.")
