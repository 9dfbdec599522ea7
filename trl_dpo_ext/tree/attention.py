"""Attention over a prefix tree: each run's queries attend to the keys along its path, causal from the bottom right."""

import functools
import inspect
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from transformers import AttentionInterface

from ..compat.ops import efficient_attention
from .build import Tree
from .tensors import gather, on_device

NAME = "prefix_tree"
# cuDNN builds a plan for each new shape, and every run has a new shape.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
WIDEST_HEAD = 256  # That FlashAttention takes.


@dataclass(frozen=True)
class AttentionKernels:
    """Which ways to attend are open. One SDPA call for each run always is."""

    flash: bool = False  # All runs in one call, in half precision.
    efficient: bool = False  # All runs in one call, in fp32 and without gradients.
    always_fp32: bool = False  # For a device that gains nothing from rounding queries and keys.


class Layout:
    """A tree as attention needs it. What is derived from it is built once and serves every layer."""

    def __init__(self, tree: Tree, kernels: AttentionKernels) -> None:
        self.runs, self.kernels = tree.runs, kernels
        self.query_lengths = [length for length, _ in tree.runs]
        self.calls = 0
        self._cache: dict[tuple[Any, ...], Any] = {}

    def keys(self, window: int | None, device: torch.device) -> tuple[Tensor, list[int], Tensor]:
        """The nodes that the runs can see, their number for each run, and the offsets of queries and keys."""
        if (window, device) not in self._cache:
            paths = [path[-(length + window - 1) :] if window else path for length, path in self.runs]
            lengths = [len(path) for path in paths]
            offsets = np.pad(np.cumsum([self.query_lengths, lengths], axis=1), ((0, 0), (1, 0))).astype(np.int32)
            self._cache[window, device] = on_device(np.concatenate(paths), device), lengths, on_device(offsets, device)
        return self._cache[window, device]

    def bias(self, queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
        name = queries, keys, window, like.dtype, like.device
        if name not in self._cache:
            seen = torch.ones(queries, keys, dtype=torch.bool, device=like.device).tril_(keys - queries)
            if window:
                seen.triu_(keys - queries - window + 1)
            self._cache[name] = like.new_zeros(queries, keys).masked_fill_(~seen, -torch.inf)
        return self._cache[name]


def _one_per_query(x: Tensor, q: Tensor) -> Tensor:
    """Repeats grouped heads. CUDA's masked kernels need that, and on a CPU it spreads the work over more threads."""
    return x[:, :, None].expand(-1, -1, q.size(1) // x.size(1), -1).flatten(1, 2)


def _explicit(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, cap: float | None, sinks: Any) -> Tensor:
    """Attention written out, for the soft cap and the sinks that SDPA lacks."""
    scores = q @ k.mT * scale
    scores = (torch.tanh(scores / cap) * cap if cap else scores).float() + bias
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    return scores.softmax(-1)[..., : k.size(2)].to(v.dtype) @ v


def _fused(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int | None) -> Tensor:
    queries, keys = q.size(2), k.size(2)
    attend = functools.partial(F.scaled_dot_product_attention, scale=scale)
    if (window and keys > window) or 3 * queries < 2 * keys:
        return attend(q, k, v, attn_mask=layout.bias(queries, keys, window, q))
    if queries == keys:
        return attend(q, k, v, is_causal=True)
    # `is_causal` skips masked blocks but aligns top left, so a short prefix is cheaper to fill with dummy queries.
    return attend(F.pad(q, (0, 0, keys - queries, 0)), k, v, is_causal=True)[:, :, keys - queries :]


def attend_by_run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    scale: float,
    window: int | None,
    cap: Any = None,
    sinks: Any = None,
) -> Tensor:
    """One call for each run. All tensors have the shape (nodes, heads, width)."""
    nodes, key_lengths, _ = layout.keys(window, k.device)
    # One gather and one split: the backward pass of a slice would allocate the whole row for every run.
    keys, values = (_one_per_query(gather(x, nodes), q).split(key_lengths) for x in (k, v))
    outputs = []
    with sdpa_kernel(BACKENDS):
        for run in zip(q.split(layout.query_lengths), keys, values, strict=True):
            rq, rk, rv = (x.transpose(0, 1)[None] for x in run)
            if cap or sinks is not None:
                output = _explicit(rq, rk, rv, layout.bias(rq.size(2), rk.size(2), window, rq), scale, cap, sinks)
            else:
                output = _fused(rq, rk, rv, layout, scale, window)
            outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _widened(x: Tensor, width: int) -> Tensor:
    return F.pad(x, (0, width - x.size(-1))) if x.size(-1) < width else x


def attend_at_once(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int | None) -> Tensor:
    """One variable-length call for all runs: FlashAttention, or in fp32 the memory-efficient kernel."""
    nodes, key_lengths, offsets = layout.keys(window, k.device)
    longest, own_width = (max(layout.query_lengths), max(key_lengths)), v.size(-1)
    # The kernels want one width, a multiple of 8. Zeros add nothing to a score or to an output.
    width = 8 * math.ceil(max(q.size(-1), own_width) / 8)
    q, k, v = (_widened(x, width) for x in (q, gather(k, nodes), gather(v, nodes)))
    if q.dtype == torch.float32:
        k, v = _one_per_query(k, q), _one_per_query(v, q)
        return efficient_attention(q, k, v, offsets, longest, scale, window)[..., :own_width]
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if _takes_grouped_queries(varlen.varlen_attn):
        options["enable_gqa"] = True
    else:
        k, v = _one_per_query(k, q), _one_per_query(v, q)
    output: Any = varlen.varlen_attn(q.contiguous(), k, v, offsets[0], offsets[1], *longest, **options)
    return output[..., :own_width]


@functools.cache
def _takes_grouped_queries(kernel: Any) -> bool:
    return "enable_gqa" in inspect.signature(kernel).parameters


def _has_one_call_kernel(q: Tensor, kernels: AttentionKernels) -> bool:
    if q.dtype == torch.float32:
        return kernels.efficient and not torch.is_grad_enabled()
    return kernels.flash and q.element_size() == 2 and q.size(-1) <= WIDEST_HEAD


@torch.compiler.disable
def tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_layout: Layout | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if tree_layout is None:
        raise RuntimeError(f"{type(module).__name__} did not receive the tree. Set `prefix_tree=False` in DPOConfig.")
    if dropout:
        raise RuntimeError("The prefix tree cannot apply attention dropout. Call `model.eval()` first.")
    tree_layout.calls += 1
    # Under autocast the rotary embedding leaves queries and keys in fp32, while values are in half precision.
    dtype = torch.promote_types(value.dtype, torch.float32) if tree_layout.kernels.always_fp32 else value.dtype
    q, k, v = (x[0].transpose(0, 1).to(dtype) for x in (query, key, value))
    scale = q.size(-1) ** -0.5 if scaling is None else scaling
    with torch.autocast(q.device.type, enabled=False):
        if _has_one_call_kernel(q, tree_layout.kernels) and not softcap and s_aux is None:
            output = attend_at_once(q, k, v, tree_layout, scale, sliding_window)
        else:
            output = attend_by_run(q, k, v, tree_layout, scale, sliding_window, softcap, s_aux)
    return output[None].to(value.dtype), None


AttentionInterface.register(NAME, tree_attention)
