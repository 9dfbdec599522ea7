"""Chooses pack sizes, and how much to recompute, from the memory that is free."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from .packing import Budget

CPU_TARGET, ACCELERATOR_TARGET = 1024, 16_384
# What the system calls free may be more than a container is allowed, and a CPU gains nothing from large packs.
CPU_ROOM = 4 << 30
SAFETY = 0.7


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "cpu":
        return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 0  # Unknown, so every pack is as small as it can be.


def token_bytes(config: Any, itemsize: int) -> tuple[int, int]:
    """Upper estimates of the activations that one token leaves for the backward pass: all kept, and recomputed."""
    hidden, layers = config.hidden_size, getattr(config, "num_hidden_layers", 1)
    inner = getattr(config, "intermediate_size", None) or getattr(config, "ffn_dim", None) or 4 * hidden
    inner = max(inner) if isinstance(inner, list | tuple) else inner
    if experts := getattr(config, "num_experts_per_tok", None):
        inner = max(inner, (experts + 2) * (hidden + (getattr(config, "moe_intermediate_size", None) or inner)))
    if "gelu" in str(getattr(config, "activation_function", "")):  # Written out in Python, each term is kept.
        inner *= 2
    # Norms and adapters keep fp32 copies even when the rest is in half precision.
    layer = (12 * hidden + 5 * inner) * max(itemsize, 3)
    return layers * layer, layers * hidden * 4 + 2 * layer


def pending_bytes(model: torch.nn.Module, autocast: bool, shards: int) -> int:
    """What training will still allocate: gradients, two optimizer moments, and the weights cast by autocast."""
    sizes = [(getattr(p, "ds_numel", p.numel()), p) for p in model.parameters()]
    states = sum(count * 3 * p.element_size() for count, p in sizes if p.requires_grad) // shards
    casts = sum(count * 2 for count, p in sizes if autocast and p.dtype == torch.float32)
    return states + casts + 8 * max(count for count, _ in sizes)  # The largest weight's gradient, while it is summed.


def choose_budget(
    config: Any, room: int, device: torch.device, itemsize: int, *, tree: bool, recompute: bool | None, fewest: bool
) -> Budget:
    """`recompute` is the user's setting, or None to decide here. `fewest` asks for packs as large as memory allows."""
    room = int(SAFETY * max(room, 0))
    room, target = (min(room, CPU_ROOM), CPU_TARGET) if device.type == "cpu" else (room, ACCELERATOR_TARGET)
    kept, recomputed = (room // each for each in token_bytes(config, itemsize))
    keep = kept >= target // 8 if recompute is None else not recompute
    limit = min(kept if keep else recomputed, 8 * target)
    return Budget(limit if fewest else min(target, limit), limit, kept if keep else 0, tree)


@contextmanager
def without_recomputation(model: torch.nn.Module) -> Iterator[None]:
    layers: list[Any] = [m for m in model.modules() if m.__dict__.get("gradient_checkpointing") is True]
    for layer in layers:
        layer.gradient_checkpointing = False
    try:
        yield
    finally:
        for layer in layers:
            layer.gradient_checkpointing = True
