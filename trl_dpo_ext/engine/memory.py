"""Chooses pack sizes, and how many layers to recompute, from the memory that is free."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import psutil
import torch
from accelerate.utils.memory import should_reduce_batch_size

from ..compat.sharded import full_shape
from ..compat.wrappers import language_model
from ..models.rewards import is_reward_model
from .activations import FIXED, PER_KEY, PER_TOKEN, Activations
from .allocator import release_memory
from .packing import Budget

CPU_TARGET, ACCELERATOR_TARGET = 1024, 16_384
# Without gradients, a pass is busy at a smaller size, and holds little but one layer's activations.
SCORING_TARGET, SCORING_LIMIT = 4096, 8192
# What the system calls free may be more than a container is allowed, and a CPU gains nothing from large packs.
CPU_ROOM = 4 << 30
SAFETY = 0.85  # The rest is for the allocator's gaps, and for what kernels take while they run.
SMALLEST_PART = 1024  # Tokens. A smaller row is not split for lack of memory, which would gain little.
HEAD_TILE = 4096 * 32_768  # The most logits that either head holds at once.


def free_bytes(device: torch.device) -> int:
    """What this process can still allocate, or 0 if the device does not say."""
    if device.type == "cpu":
        release_memory()
        return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    module = getattr(torch, device.type, None)
    if module is None or not hasattr(module, "mem_get_info"):
        return 0
    free, total = module.mem_get_info(device)
    allowed = total * getattr(module, "get_per_process_memory_fraction", lambda _: 1)(device)
    return int(min(free + module.memory_reserved(device), allowed)) - module.memory_allocated(device)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)


@dataclass(frozen=True)
class Sharding:
    """What ZeRO or FSDP changes about the memory that a pass takes."""

    stage: int = 0  # FSDP counts as 3.
    gradient_share: float = 1.0  # Of all gradients, what a backward pass allocates on this device.
    buffer_weights: int = 0  # How many weights are in transit at once: buckets, and gathered layers.


def pending_bytes(model: torch.nn.Module, autocast: bool, sharding: Sharding) -> Counter[torch.device]:
    """What a step allocates on each device whatever the size of its packs.

    Optimizer state is not among it: that appears when the first step's activations are gone, and is then measured.
    """
    pending: Counter[torch.device] = Counter()
    largest: Counter[torch.device] = Counter()
    for weight in model.parameters():
        count = full_shape(weight).numel()
        copy = 2 * (autocast and weight.dtype == torch.float32)
        # Autocast keeps its copy of a trainable weight until the pass ends, even if the layer is recomputed.
        pending[weight.device] += weight.requires_grad * int(count * (weight.element_size() * sharding.gradient_share))
        pending[weight.device] += weight.requires_grad * count * copy
        # One gradient at a time exists twice, in fp32 and in its weight's dtype, before it is added to the sum.
        largest[weight.device] = max(largest[weight.device], weight.requires_grad * count * (4 + weight.element_size()))
    base, has_logits = language_model(model), not is_reward_model(model)
    table = cast(torch.Tensor, (base.get_output_embeddings() if has_logits else base.get_input_embeddings()).weight)
    logits = has_logits * 4 * min(4096 * full_shape(table)[0], HEAD_TILE)
    pending[table.device] += logits + table.element_size() * sharding.buffer_weights
    return pending + largest


@dataclass
class Room:
    """The bytes that are left for activations on each device."""

    left: Mapping[torch.device, int]
    share: float = SAFETY

    def capacities(self, activations: Activations) -> np.ndarray:
        """The tokens that fit, for each number of recomputed layers."""
        return np.min([self._tokens(device, costs) for device, costs in activations.costs.items()], axis=0)

    def _tokens(self, device: torch.device, costs: np.ndarray) -> np.ndarray:
        room = self.left[device] - costs[:, FIXED]
        room = np.minimum(room, CPU_ROOM) if device.type == "cpu" else room
        return (self.share * room.clip(0) / costs[:, PER_TOKEN].clip(1)).astype(np.int64)


def _target(device: torch.device) -> int:
    return CPU_TARGET if device.type == "cpu" else ACCELERATOR_TARGET


def scoring_budget(device: torch.device, tree: bool, multiple: int | None = None, sharded: bool = False) -> Budget:
    return Budget(
        min(_target(device), SCORING_TARGET), SCORING_LIMIT, tree=tree, multiple=multiple or 1, sharded=sharded
    )


def training_budget(capacities: np.ndarray, device: torch.device, recompute_all: bool, fewest_packs: bool) -> Budget:
    """Smaller packs cost less than recomputation, down to an eighth of the size at which the device is busy."""
    target = _target(device)
    enough = np.flatnonzero(capacities >= target // 8)
    recomputed = len(capacities) - 1 if recompute_all or not len(enough) else enough[0]
    limit = min(int(capacities[recomputed]), 8 * target)
    allowed = [0] * recomputed if recompute_all else capacities[:-1].tolist()
    budget = Budget(limit if fewest_packs else min(target, limit), limit, tuple(allowed))
    # A row in parts is computed twice, so that is only for a model that may recompute.
    return replace(budget, most=max(int(capacities[-1]), SMALLEST_PART)) if len(capacities) > 1 else budget


def key_cost(costs: Iterable[np.ndarray]) -> float:
    """What each key adds to a token's cost, as a share of it. It is 0 unless attention keeps its scores."""
    return max(float((cost[:, PER_KEY] / cost[:, PER_TOKEN].clip(1)).max()) for cost in costs)
