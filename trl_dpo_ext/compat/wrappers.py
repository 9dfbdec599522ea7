"""Looks inside the wrappers that other libraries put around a model."""

from typing import Any


def language_model(model: Any) -> Any:
    """The transformers model inside the wrappers of DDP, DeepSpeed, `torch.compile` and PEFT."""
    while (inner := model._modules.get("_orig_mod", model._modules.get("module"))) is not None:
        model = inner
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model
