"""Weights that ZeRO-3 or FSDP has sharded among the ranks."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import DeepSpeedPlugin
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights
from transformers.integrations import deepspeed_config
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import set_zero3_state

from ..compat.sharded import built_like, full_shape, is_partitioned, local_part
from ..types import Options


def part_like(source: Tensor, target: Tensor) -> Tensor:
    """The share of `source` that matches this rank's share of `target`. Nothing is gathered."""
    if is_partitioned(target) and not is_partitioned(source):
        size = local_part(target).numel()
        part = source.detach().flatten()[torch.distributed.get_rank() * size :][:size]
        source = torch.nn.functional.pad(part, (0, size - len(part)))
    return local_part(source).detach().to(local_part(target))


@contextmanager
def gathered(tensor: Tensor) -> Iterator[Tensor]:
    """One weight in full, for a moment. If it is sharded, all ranks must call this together."""
    if is_partitioned(tensor):
        import deepspeed

        with deepspeed.zero.GatheredParameters([tensor]):
            yield tensor.detach()
    else:
        yield tensor.full_tensor().detach() if isinstance(tensor, DTensor) else tensor.detach()


@torch.no_grad()
def assign(parameter: Tensor, value: Tensor) -> None:
    """Set a weight, sharded or not, from its full value."""
    if isinstance(parameter, DTensor):
        value = distribute_tensor(value.to(parameter.device), parameter.device_mesh, parameter.placements)
    if is_partitioned(parameter) and parameter.data.numel():  # ZeRO-3 keeps small weights gathered beside their shards.
        parameter.data.copy_(value)
    local_part(parameter).data.copy_(part_like(value, parameter))


def copy_model(model: PreTrainedModel) -> PreTrainedModel:
    """An independent copy. Under ZeRO-3 it is built sharded, and filled shard by shard."""
    if not any(map(is_partitioned, model.parameters())):
        return copy.deepcopy(model)
    import deepspeed

    # If transformers opened this context itself, it would gather every weight to fill it with random numbers.
    sharding = deepspeed.zero.Init(config_dict_or_path=deepspeed_config(), dtype=model.dtype)
    with torch.random.fork_rng(), no_init_weights(), sharding, set_zero3_state():
        twin = built_like(model)
    twin.tie_weights()
    ours, theirs = dict(twin.named_parameters()), dict(model.named_parameters())
    if {n: full_shape(p) for n, p in ours.items()} != {n: full_shape(p) for n, p in theirs.items()}:
        raise ValueError("The sharded model differs from its config, so it cannot be copied. Pass a `ref_model`.")
    for name, parameter in theirs.items():
        local_part(ours[name]).data.copy_(local_part(parameter))
    for name, buffer in model.named_buffers():
        twin.get_buffer(name).data = buffer.clone()
    return twin


def gather_by_layer(model: torch.nn.Module) -> None:
    """Have ZeRO-3 gather a whole layer in each call, since all ranks must meet at every one."""
    from deepspeed.utils import set_z3_leaf_module

    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            set_z3_leaf_module(module, True)


def inference_engine(model: Module, plugin: DeepSpeedPlugin, offload: bool = False) -> Any:
    """A ZeRO-3 engine without an optimizer, in the precision of the training engine."""
    import deepspeed

    training = plugin.deepspeed_config
    zero: Options = {"stage": 3, "stage3_param_persistence_threshold": 0}
    if offload:
        zero["offload_param"] = {"device": "cpu"}
    elif plugin.zero_stage == 3 and "offload_param" in training["zero_optimization"]:
        zero["offload_param"] = training["zero_optimization"]["offload_param"]
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    config |= {name: {"enabled": training.get(name, {}).get("enabled") is True} for name in ("bf16", "fp16")}
    engine = deepspeed.initialize(model=model, config=config)[0]
    engine.eval()
    return engine


def gathered_state_dict(model: torch.nn.Module, keep: bool) -> dict[str, Tensor]:
    """The weights in host memory on the ranks that `keep` them, gathered one at a time. Tied weights stay tied.

    Of a PEFT model only the adapter is saved, so its base is left out.
    """
    copies: dict[int, Tensor] = {}
    state = model.state_dict(keep_vars=True)
    if adapters := set(getattr(model, "peft_config", ())):
        state = {name: t for name, t in state.items() if t.requires_grad or adapters & set(name.split("."))}
    for tensor in {id(tensor): tensor for tensor in state.values()}.values():
        with gathered(tensor) as full:
            if keep:
                copies[id(tensor)] = full.to("cpu", copy=True)
    return {name: copies[id(tensor)] for name, tensor in state.items()} if keep else {}


def reshard(model: torch.nn.Module) -> None:
    """FSDP leaves some weights gathered after a forward pass, and would not see a change to their shards."""
    for module in model.modules():
        if isinstance(module, torch.distributed.fsdp.FSDPModule):
            module.reshard()
