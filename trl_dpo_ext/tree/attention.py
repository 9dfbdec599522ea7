"""Attention over a prefix tree: each run's queries attend to the keys along its path, causal from the bottom right."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from transformers import AttentionInterface

from ..compat.attention import chosen_flash_attention
from ..compat.ops import efficient_attention
from ..types import Options
from .blocks import InBlocks
from .guard import REMEDY
from .index import PASSING, TreeIndex, TreeKernels
from .opaque import over_tree
from .sinks import WithSinks
from .tensors import gather

NAME = "prefix_tree"
# cuDNN builds a plan for each new shape, and every run has a new shape.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
WIDEST_HEAD = 256  # That FlashAttention takes.


def _one_per_query(x: Tensor, q: Tensor) -> Tensor:
    """Repeats grouped heads. CUDA's masked kernels need that, and on a CPU it spreads the work over more threads."""
    return x[:, :, None].expand(-1, -1, q.size(1) // x.size(1), -1).flatten(1, 2)


def _explicit(q: Tensor, k: Tensor, bias: Tensor, scale: float, cap: float | None, sinks: Tensor | None) -> Tensor:
    """Attention's weights written out, for the soft cap and the sinks that SDPA lacks."""
    scores = q @ k.mT * scale
    scores = (torch.tanh(scores / cap) * cap if cap else scores).float() + bias
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    return scores.softmax(-1)[..., : k.size(2)]


def _fused(
    q: Tensor, k: Tensor, v: Tensor, index: TreeIndex, scale: float, window: int | None, dropout: float
) -> Tensor:
    queries, keys = q.size(2), k.size(2)
    attend = functools.partial(F.scaled_dot_product_attention, scale=scale, dropout_p=dropout)
    if (window and keys > window) or 3 * queries < 2 * keys:
        return attend(q, k, v, attn_mask=index.bias(queries, keys, window, q))
    if queries == keys:
        return attend(q, k, v, is_causal=True)
    # `is_causal` skips masked blocks but aligns top left, so a short prefix is cheaper to fill with dummy queries.
    return attend(F.pad(q, (0, 0, keys - queries, 0)), k, v, is_causal=True)[:, :, keys - queries :]


def attend_by_run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: TreeIndex,
    scale: float,
    window: int | None,
    cap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """One call for each run. All tensors have the shape (nodes, heads, width)."""
    nodes, key_lengths, _ = index.keys(window, k.device)
    # One gather and one split: the backward pass of a slice would allocate the whole row for every run.
    keys, values = (_one_per_query(gather(x, nodes), q).split(key_lengths) for x in (k, v))
    outputs = []
    with sdpa_kernel(BACKENDS):
        for run in zip(q.split(index.query_lengths), keys, values, strict=True):
            rq, rk, rv = (x.transpose(0, 1)[None] for x in run)
            if cap or sinks is not None:
                weights = _explicit(rq, rk, index.bias(rq.size(2), rk.size(2), window, rq), scale, cap, sinks)
                output = F.dropout(weights.to(rv.dtype), dropout) @ rv
            else:
                output = _fused(rq, rk, rv, index, scale, window, dropout)
            outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _widened(x: Tensor, width: int) -> Tensor:
    return F.pad(x, (0, width - x.size(-1))) if x.size(-1) < width else x


def attend_at_once(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: TreeIndex,
    scale: float,
    window: int | None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """One variable-length call for all runs: FlashAttention, or where it has none the memory-efficient kernel."""
    nodes, key_lengths, offsets = index.keys(window, k.device)
    longest, own_width = (max(index.query_lengths), max(key_lengths)), v.size(-1)
    # The kernels want one width, a multiple of 8. Zeros add nothing to a score or to an output.
    width = 8 * math.ceil(max(q.size(-1), own_width) / 8)
    q, k, v = (_widened(x, width) for x in (q, gather(k, nodes), gather(v, nodes)))
    if q.dtype == torch.float32 or width > WIDEST_HEAD:
        k, v = _one_per_query(k, q), _one_per_query(v, q)
        return efficient_attention(q, k, v, offsets, longest, scale, window)[..., :own_width]
    lengths = offsets[0], offsets[1], *longest
    if (name := index.kernels.chosen_flash) and sinks is None:
        return chosen_flash_attention(name, (q.contiguous(), k, v), lengths, scale, window, cap)[..., :own_width]
    options: Options = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if _takes_grouped_queries(varlen.varlen_attn):
        options["enable_gqa"] = True
    else:
        k, v = _one_per_query(k, q), _one_per_query(v, q)
    if sinks is not None:
        return WithSinks.apply(q.contiguous(), k, v, sinks, lengths, options)[..., :own_width]
    return cast(Tensor, varlen.varlen_attn(q.contiguous(), k, v, *lengths, **options))[..., :own_width]


@functools.cache
def _takes_grouped_queries(kernel: Callable[..., object]) -> bool:
    return "enable_gqa" in inspect.signature(kernel).parameters


def _has_one_call_kernel(q: Tensor, kernels: TreeKernels, window: int | None, capped: bool, has_sinks: bool) -> bool:
    if q.element_size() != 2:
        return kernels.efficient and q.dtype == torch.float32 and not (capped or has_sinks or torch.is_grad_enabled())
    if q.size(-1) > WIDEST_HEAD:
        return kernels.wide_heads and not (capped or has_sinks or window)
    if has_sinks:
        return kernels.flash_sinks and not capped
    return bool(kernels.chosen_flash) or (kernels.flash and not capped)


def _within_images(
    output: Tensor, q: Tensor, k: Tensor, v: Tensor, index: TreeIndex, scale: float, window: int | None
) -> Tensor:
    """Gemma 3's image tokens also see the rest of their own image, so their results are made again."""
    sizes, paths = [size for size, _ in index.images], index.image_paths(q.device)
    own, lengths = torch.cat([path[-size:] for size, path in zip(sizes, paths, strict=True)]), list(map(len, paths))
    keys, values = (_one_per_query(gather(x, torch.cat(paths)), q).split(lengths) for x in (k, v))
    results = []
    with sdpa_kernel(BACKENDS):
        for image in zip(q.index_select(0, own).split(sizes), keys, values, strict=True):
            queries, seen = len(image[0]), len(image[1])
            mask = q.new_ones(queries, seen, dtype=torch.bool).triu_(seen - queries - window + 1) if window else None
            iq, ik, iv = (x.transpose(0, 1)[None] for x in image)
            results.append(F.scaled_dot_product_attention(iq, ik, iv, mask, scale=scale)[0].transpose(0, 1))
    return output.index_copy(0, own, torch.cat(results))


def _refuse_the_unknown(module: torch.nn.Module, options: dict[str, object]) -> None:
    """Whatever else a model gives its attention may change the result, so it is never passed over."""
    unknown = [name for name, value in options.items() if not (name in PASSING or value is None or value is False)]
    if unknown or options.get("is_causal") is False:
        given = f"{type(module).__name__} gives its attention {unknown or ['is_causal']}"
        raise RuntimeError(f"{given}, which the prefix tree cannot apply. {REMEDY}")


def _attend(
    index: TreeIndex,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None,
    dropout: float,
) -> Tensor:
    index.calls["attention"] += 1
    # Under autocast the rotary embedding leaves queries and keys in fp32, while values are in half precision.
    dtype = torch.promote_types(value.dtype, torch.float32) if index.kernels.always_fp32 else value.dtype
    plain = not (cap or dropout or index.images) and sinks is None
    in_blocks = plain and value.dtype in index.kernels.in_blocks
    q, k, v = (x[0].transpose(0, 1).to(x.dtype if in_blocks else dtype) for x in (query, key, value))
    with torch.autocast(q.device.type, enabled=False):
        if in_blocks:
            output = InBlocks.apply(q, k, v, index, scale, window)
        elif _has_one_call_kernel(q, index.kernels, window, bool(cap), sinks is not None) and not dropout:
            output = attend_at_once(q, k, v, index, scale, window, cap, sinks)
        else:
            output = attend_by_run(q, k, v, index, scale, window, cap, sinks, dropout)
        if index.images:
            output = _within_images(output, q, k, v, index, scale, window)
    return output[None].to(value.dtype)


def tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_index: TreeIndex | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    if tree_index is None:
        raise RuntimeError(f"{type(module).__name__} did not receive the tree. {REMEDY}")
    if dropout and tree_index.shares:
        raise RuntimeError("A shared prefix cannot have attention dropout. Call `model.eval()` first.")
    _refuse_the_unknown(module, others | {"attention_mask": attention_mask})
    window = tree_index.windows[cast(int, module.layer_idx)] if tree_index.windows else sliding_window
    scale = query.size(-1) ** -0.5 if scaling is None else scaling
    shape = 1, query.size(2), query.size(1), value.size(-1)
    settings = {"scale": scale, "window": window, "cap": softcap, "sinks": s_aux, "dropout": dropout}
    return over_tree(_attend, tree_index, shape, value.dtype, query=query, key=key, value=value, **settings), None


AttentionInterface.register(NAME, tree_attention)
