"""Looks inside what other libraries put around a model, or attach to it."""

from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module."  # What FSDP's activation checkpointing adds to a weight's name.
NAME_SETTING = "_name_or_path"  # In a config's dictionary.
ADAPTER_SWITCHES = ("scaling", "_active_adapter", "_disable_adapters", "merged_adapters")  # Of a PEFT layer.


def language_model(model: Any) -> PreTrainedModel:
    """The transformers model inside the wrappers of DDP, DeepSpeed, `torch.compile` and PEFT."""
    while (inner := model._modules.get("_orig_mod", model._modules.get("module"))) is not None:
        model = inner
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def has_foreign_hooks(model: Module) -> bool:
    hooks = [h for m in model.modules() for h in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())]
    known = ("transformers", "deepspeed", "torch", "peft", "accelerate")
    return any((getattr(hook, "__module__", None) or "").partition(".")[0] not in known for hook in hooks)


def times_written(weight: Tensor) -> int:
    return weight._version


def keep_flags_from_ddp(model: Module) -> None:
    """DDP then leaves the model's boolean buffers alone."""
    flags = [name for name, buffer in model.named_buffers() if "bool" in str(buffer.dtype)]
    vars(model)["_ddp_params_and_buffers_to_ignore"] = flags
