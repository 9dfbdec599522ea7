"""Attention over a prefix tree: each run's queries attend to the keys along its path, causal from the bottom right."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from transformers import AttentionInterface

from ..notices import notify
from .build import Tree, build_tree

NAME = "prefix_tree"
# cuDNN builds a plan for each new shape, and every run has a new shape.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@torch.compiler.disable
def on_device(array: Any, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(array)
    # A copy from pageable memory may wait for the work that the GPU has queued.
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Layout:
    """A tree as attention needs it. What is derived from it is built once and serves every layer."""

    def __init__(self, tree: Tree) -> None:
        self.runs = tree.runs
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
    keys, values = (_one_per_query(x.index_select(0, nodes), q).split(key_lengths) for x in (k, v))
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


def attend_at_once(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int | None) -> Tensor:
    """One variable-length FlashAttention call for all runs."""
    nodes, key_lengths, offsets = layout.keys(window, k.device)
    k, v = k.index_select(0, nodes), v.index_select(0, nodes)
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if _takes_grouped_queries(varlen.varlen_attn):
        options["enable_gqa"] = True
    else:
        k, v = _one_per_query(k, q), _one_per_query(v, q)
    longest = max(layout.query_lengths), max(key_lengths)
    output: Any = varlen.varlen_attn(q.contiguous(), k, v, offsets[0], offsets[1], *longest, **options)
    return output


@functools.cache
def _takes_grouped_queries(kernel: Any) -> bool:
    return "enable_gqa" in inspect.signature(kernel).parameters


@functools.cache
def kernel_agrees(device: torch.device, dtype: torch.dtype, shapes: tuple[torch.Size, ...], windowed: bool) -> bool:
    """Whether the variable-length kernel runs here and gives the outputs and gradients of the plain path."""
    prefix = np.arange(9, dtype=np.int32)
    tree = build_tree([np.concatenate([prefix[:cut], prefix + 10 * cut]) for cut in (0, 3, 9)])
    generator = torch.Generator().manual_seed(0)
    results = []
    try:
        # The identity hooks keep these tensors out of the activation checkpoint that may be recording.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            inputs = [torch.randn(len(tree.tokens), *shape, generator=generator) for shape in shapes]
            q, k, v = (x.to(device, dtype).requires_grad_() for x in inputs)
            for attend in (attend_by_run, attend_at_once):
                output = attend(q, k, v, Layout(tree), 0.5 * q.size(-1) ** -0.5, 5 if windowed else None)
                results.append([output, *torch.autograd.grad(output.float().square().sum(), (q, k, v))])
        if all((a - b).float().norm() < 0.03 * a.float().norm() for a, b in zip(*results, strict=True)):
            return True
        cause = "its results differ"
    except (RuntimeError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
    notify(f"attention runs through SDPA, as the variable-length kernel failed its check: {cause}")
    return False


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
    # A CPU has no flash kernel to gain from rounding them, so it attends in fp32.
    on_cpu = query.device.type == "cpu"
    dtype = torch.promote_types(value.dtype, torch.float32) if on_cpu else value.dtype
    q, k, v = (x[0].transpose(0, 1).to(dtype) for x in (query, key, value))
    scale = q.size(-1) ** -0.5 if scaling is None else scaling
    eligible = q.is_cuda and q.element_size() == 2 and not softcap and s_aux is None
    if eligible and kernel_agrees(q.device, q.dtype, (q.shape[1:], k.shape[1:], v.shape[1:]), bool(sliding_window)):
        return attend_at_once(q, k, v, tree_layout, scale, sliding_window)[None], None
    with torch.autocast(q.device.type, enabled=False):
        return attend_by_run(q, k, v, tree_layout, scale, sliding_window, softcap, s_aux)[None].to(value.dtype), None


AttentionInterface.register(NAME, tree_attention)


@contextmanager
def switched_to_tree(config: Any) -> Iterator[None]:
    own = config._attn_implementation_internal
    config._attn_implementation_internal = NAME
    try:
        yield
    finally:
        config._attn_implementation_internal = own


def hold_through_backward(hidden: Tensor, config: Any) -> None:
    """Checkpointed layers run again in the backward pass, long after the forward pass has switched back."""
    own = config._attn_implementation_internal

    def switch_back() -> None:
        config._attn_implementation_internal = own

    def switch(_: Tensor) -> None:
        config._attn_implementation_internal = NAME
        torch.autograd.Variable._execution_engine.queue_callback(switch_back)

    if hidden.requires_grad:
        hidden.register_hook(switch)
