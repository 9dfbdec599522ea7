"""The insides of a weight that ZeRO-3 or FSDP has sharded."""

import copy

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel


def is_partitioned(tensor: Tensor) -> bool:
    """By ZeRO-3."""
    return hasattr(tensor, "ds_tensor")


def local_part(tensor: Tensor) -> Tensor:
    """The tensor that holds this rank's share of a weight."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else getattr(tensor, "ds_tensor", tensor)


def full_shape(weight: Tensor) -> torch.Size:
    return getattr(weight, "ds_shape", weight.shape)


def built_like(model: PreTrainedModel) -> PreTrainedModel:
    """A new model of the same class, config and dtype."""
    return type(model)._from_config(copy.deepcopy(model.config), dtype=model.dtype)
