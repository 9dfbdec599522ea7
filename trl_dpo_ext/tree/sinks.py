"""Attention sinks around FlashAttention, which has none.

A sink is one more logit in each softmax, with a value of zero. It changes only the softmax's denominator, whose log the
kernel returns. Given the corrected output and denominator, the kernel's backward pass is right as it is.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import varlen

from ..compat.ops import flash_attention_backward
from ..types import Options


class WithSinks(torch.autograd.Function):
    """`lengths` are the offsets of queries and keys, and the longest of each. `options` are `varlen_attn`'s."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, lengths: Any, options: Options) -> Tensor:
        output, log_sums = varlen.varlen_attn(q, k, v, *lengths, return_aux=varlen.AuxRequest(lse=True), **options)
        with_sinks = torch.logaddexp(log_sums, sinks.float()[:, None])  # Shape (heads, nodes).
        output = (output * (log_sums - with_sinks).exp().T[..., None]).to(q.dtype)
        ctx.save_for_backward(q, k, v, output, with_sinks, sinks)
        ctx.lengths, ctx.options = lengths, options
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, sinks = ctx.saved_tensors
        output, log_sums = tensors[-2:]
        share_of_sink = (sinks.float()[:, None] - log_sums).exp()
        grad_sinks = -(share_of_sink * (grad.float() * output).sum(-1).T).sum(1)
        return *flash_attention_backward(grad.contiguous(), tensors, ctx.lengths, ctx.options), grad_sinks, None, None
