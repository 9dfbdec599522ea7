"""Layers of a reward model that its checkpoint lacks. They start at random, so an adapter must train and save them."""

from collections.abc import Iterable
from contextlib import suppress

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForSequenceClassification,
)

from ..types import Options

HEADS = ("classifier", "score")  # PEFT saves these by itself, for the task SEQ_CLS.
SOURCE_OPTIONS = ("revision", "subfolder", "token", "cache_dir", "trust_remote_code", "local_files_only")


def unsaved_layers(missing_weights: Iterable[str], adapter: object) -> list[str]:
    """PEFT saves each module whose name ends in an entry of `modules_to_save`."""
    saved = (*HEADS, *(getattr(adapter, "modules_to_save", None) or ()))

    def is_saved(layer: str) -> bool:
        parts = layer.split(".")
        return any(".".join(parts[:end]).endswith(saved) for end in range(1, len(parts) + 1))

    return sorted({layer for name in missing_weights if not is_saved(layer := name.rpartition(".")[0])})


def missing_weights(name: str, options: Options) -> set[str]:
    """An encoder is loaded to find out. A decoder, which may be huge, never lacks more than `score`."""
    source = {key: value for key, value in options.items() if key in SOURCE_OPTIONS}
    source.setdefault("trust_remote_code", False)  # Or it would ask.
    with suppress(OSError, ValueError):  # The model was built from a config, or its own loading will say why.
        kind = type(AutoConfig.from_pretrained(name, **source))
        if kind in MODEL_FOR_MASKED_LM_MAPPING or kind not in MODEL_FOR_CAUSAL_LM_MAPPING:
            load = AutoModelForSequenceClassification.from_pretrained
            return set(load(name, output_loading_info=True, **source)[1]["missing_keys"])
    return set()
