"""The tree's attention on a CPU, as plain products over blocks of queries.

SDPA's CPU kernel does its products with the BLAS library, at a fraction of the rate that oneDNN reaches on a processor
with bf16 instructions. Like FlashAttention, this keeps no scores, and computes them again in the backward pass.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..compat.ops import softmax_backward, through_onednn
from .index import TreeIndex

BLOCK = 128  # Queries. Smaller blocks skip more of the masked scores, and make slower products.


def _by_key_head(x: Tensor, key_heads: int) -> Tensor:
    """(nodes, heads, width) to (key heads, nodes, heads that share a key, width), so that they share its products."""
    return x.unflatten(1, (key_heads, -1)).transpose(0, 1).contiguous()


def _by_node(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(1, 2)


def _blocks(index: TreeIndex, window: int | None, q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each block's queries, the gathered keys that they see, and the weights of attention."""
    first_query = first_key = 0
    for queries, keys in zip(index.query_lengths, index.keys(window, k.device)[1], strict=True):
        for start in range(0, queries, BLOCK):
            size = min(BLOCK, queries - start)
            end = keys - queries + start + size
            seen = min(end, size + window - 1) if window else end
            rows = slice(first_query + start, first_query + start + size)
            columns = slice(first_key + end - seen, first_key + end)
            scores = torch.bmm(q[:, rows].flatten(1, 2), k[:, columns].mT)
            masked = seen if window else size  # Without a window, only the block's own tokens can be hidden.
            scores.unflatten(1, (size, -1))[..., -masked:] += index.bias(size, masked, window, scores)[:, None]
            yield rows, columns, torch.softmax(scores, -1, out=scores)
        first_query, first_key = first_query + queries, first_key + keys


def _prepared(q: Tensor, k: Tensor, v: Tensor, nodes: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    keys, values = (x.transpose(0, 1).index_select(1, nodes).float() for x in (k, v))
    return _by_key_head(q.float() * scale, k.size(1)), keys, values


class InBlocks(torch.autograd.Function):
    """All tensors have the shape (nodes, heads, width), and may differ in dtype."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, index: TreeIndex, scale: float, window: int | None
    ) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.settings = index, scale, window
        queries, keys, values = _prepared(q, k, v, index.keys(window, k.device)[0], scale)
        output = v.new_empty(*queries.shape[:-1], v.size(-1))
        with through_onednn():
            for rows, columns, weights in _blocks(index, window, queries, keys):
                output[:, rows] = torch.bmm(weights, values[:, columns]).view_as(output[:, rows])
        return _by_node(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v), (index, scale, window) = ctx.saved_tensors, ctx.settings
        nodes = index.keys(window, k.device)[0]
        queries, keys, values = _prepared(q, k, v, nodes, scale)
        by_output = _by_key_head(grad.float(), k.size(1))
        by_queries, by_keys, by_values = torch.empty_like(queries), torch.zeros_like(keys), torch.zeros_like(values)
        with through_onednn(), torch.autocast("cpu", enabled=False):
            for rows, columns, weights in _blocks(index, window, queries, keys):
                own = by_output[:, rows].flatten(1, 2)
                by_values[:, columns] += torch.bmm(weights.mT, own)
                by_scores = softmax_backward(torch.bmm(own, values[:, columns].mT), weights)
                by_queries[:, rows] = torch.bmm(by_scores, keys[:, columns]).view_as(queries[:, rows])
                by_keys[:, columns] += torch.bmm(by_scores.mT, queries[:, rows].flatten(1, 2))
        # A prompt's keys and values get a gradient from each of its answers.
        by_k, by_v = (
            torch.zeros(x.shape).index_add_(0, nodes, each.transpose(0, 1))
            for x, each in ((k, by_keys), (v, by_values))
        )
        return _by_node(by_queries.mul_(scale)), by_k, by_v, None, None, None
