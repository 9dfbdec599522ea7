"""LoRA starts that move a part of each base weight into the adapter, chosen by data or by chance.

PEFT cannot make that choice again when it loads the adapter, so a run saves the part that was moved.
"""

import weakref

import torch
from torch import Tensor
from torch.nn import Module

from ..parallel.shards import gathered
from ..types import Options
from .adapters import adapter_configs

MOVED = "reference/moved.weights"
UNREPEATABLE_STARTS = ("pissa_niter", "corda", "astra", "lora_ga")
# From when a model was first seen, so that it still holds in a second round of training.
_moved: weakref.WeakKeyDictionary[Module, dict[str, Tensor]] = weakref.WeakKeyDictionary()


def has_unrepeatable_start(config: object) -> bool:
    return str(getattr(config, "init_lora_weights", "")).startswith(UNREPEATABLE_STARTS)


def _lora_layers(model: Module, adapter: str) -> Options:
    layers = ((name, layer) for name, layer in model.named_modules() if hasattr(type(layer), "get_base_layer"))
    return {name: layer for name, layer in layers if adapter in getattr(layer, "lora_A", ())}


def moved_part(model: Module) -> dict[str, Tensor]:
    """For each layer, the adapter's first two factors, and one row of the weight that they left. Mostly empty."""
    adapter = next((name for name, config in adapter_configs(model).items() if has_unrepeatable_start(config)), None)
    if adapter is not None and model not in _moved:
        _moved[model] = {}
        for name, layer in _lora_layers(model, adapter).items():
            for part, owner in (("a", layer.lora_A[adapter]), ("b", layer.lora_B[adapter]), ("row", layer.base_layer)):
                with gathered(owner.weight) as weight:
                    _moved[model][f"{name}.{part}"] = (weight[0] if part == "row" else weight).to("cpu", copy=True)
    return _moved.get(model, {})


@torch.no_grad()
def move_again(model: Module, moved: dict[str, Tensor]) -> None:
    """Takes the saved part out of a base that was loaded whole."""
    for name, layer in _lora_layers(model, "default").items():
        weight = layer.base_layer.weight
        a, b, row = (moved[f"{name}.{part}"].to(weight.device).float() for part in ("a", "b", "row"))
        product = layer.scaling["default"] * b @ a
        if fits := weight.is_floating_point() and weight.numel() == product.numel():
            weight.copy_(weight.float() - (product.T if layer.fan_in_fan_out else product))
        if not fits or (weight[0] - row).norm() > 4 * torch.finfo(weight.dtype).eps ** 0.75 * row.norm():
            raise ValueError(
                "This adapter's start changed its base model in a way that cannot be made again: it was trained before "
                "the run began, or the base is now quantized, sharded or in another dtype. Load it as it was trained, "
                "or save `trainer.model.merge_and_unload()` and use that."
            )
    _moved[model] = moved
