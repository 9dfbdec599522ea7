"""Stand-ins that let a CPU run the code paths of a GPU, with numbers.

They replace only what torch has for CUDA alone, and refuse what the real kernels refuse. All that lies above them is
real: `varlen_attn` and its autograd, and TRL's Triton kernels, which run in Triton's interpreter.
"""

import itertools
import os
import types
from collections import Counter

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined, so before TRL is imported.

from trl_dpo_ext.engine import kernels
from trl_dpo_ext.tree.index import TreeKernels

AMPERE = kernels.Kernels(
    TreeKernels(flash=True, flash_sinks=True, wide_heads=True, efficient=True, fast_mixers=True),
    triton_head=True,
    split_products=True,
)
TURING = kernels.Kernels(TreeKernels(efficient=True, fast_mixers=True), triton_head=True, bf16=False)
calls = Counter()


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def check_sequences(q, k, q_offsets, k_offsets, max_q, max_k):
    for x, offsets, longest in ((q, q_offsets, max_q), (k, k_offsets, max_k)):
        require(offsets.dtype == torch.int32 and offsets.is_contiguous(), "offsets must be contiguous int32")
        require(offsets[-1] == len(x) and offsets.diff().max() <= longest, "the kernel would skip rows")
        require(x.stride(-1) == 1 and x.size(-1) % 8 == 0, "a head must be contiguous, and a multiple of 8 wide")


def check_flash(q, k, v):
    require(q.dtype in (torch.float16, torch.bfloat16) and q.dtype == k.dtype == v.dtype, "only fp16 and bf16")
    require(k.shape == v.shape and q.size(2) == k.size(2) <= 256, "heads must have one width, of at most 256")


def sequences(q, k, v, q_offsets, k_offsets, scale, reach):
    """For each sequence: its rows of queries and keys, its tensors as (heads, rows, width), and its scores.

    The last query stands at the last key, and sees `reach` keys before its own; or all, if that is negative.
    """
    for rows, keys in zip(*(itertools.pairwise(x.tolist()) for x in (q_offsets, k_offsets)), strict=True):
        rows, keys = slice(*rows), slice(*keys)
        own_q = q[rows].float().transpose(0, 1)
        own_k, own_v = (x[keys].float().transpose(0, 1).repeat_interleave(len(own_q) // x.size(1), 0) for x in (k, v))
        behind = torch.arange(-own_q.size(1), 0)[:, None] - torch.arange(-own_k.size(1), 0)
        hidden = (behind < 0) | ((behind > reach) & (reach >= 0))
        yield rows, keys, own_q, own_k, own_v, (own_q @ own_k.mT * scale).masked_fill(hidden, -torch.inf)


def attend(q, k, v, q_offsets, k_offsets, scale, reach):
    output, log_sums = torch.empty_like(q), torch.empty(q.size(1), len(q))
    for rows, _, _, _, values, scores in sequences(q, k, v, q_offsets, k_offsets, scale, reach):
        output[rows] = (scores.softmax(-1).to(q.dtype).float() @ values).transpose(0, 1)
        log_sums[:, rows] = scores.logsumexp(-1)
    return output, log_sums


def flash_forward(q, k, v, q_offsets, k_offsets, max_q, max_k, dropout, causal, debug, *, scale, **window):
    calls["flash"] += 1
    check_flash(q, k, v)
    check_sequences(q, k, q_offsets, k_offsets, max_q, max_k)
    require(causal or window["window_size_right"] == 0, "the stand-in is causal")
    state = torch.zeros(2, dtype=torch.uint64)
    return *attend(q, k, v, q_offsets, k_offsets, scale, window["window_size_left"]), state, state[0], torch.empty(0)


def flash_backward(grad, q, k, v, output, log_sums, q_offsets, k_offsets, *_, scale, window_size_left, **__):
    calls["flash backward"] += 1
    require(grad.dtype == q.dtype, "the gradient must have the dtype of the queries")
    grads = [torch.empty_like(x) for x in (q, k, v)]
    for rows, keys, own_q, own_k, own_v, scores in sequences(q, k, v, q_offsets, k_offsets, scale, window_size_left):
        chances, by_output = (scores - log_sums[:, rows, None]).exp(), grad[rows].float().transpose(0, 1)
        mean = (by_output * output[rows].transpose(0, 1)).sum(-1, keepdim=True)
        by_scores = (chances * (by_output @ own_v.mT - mean)).to(q.dtype).float() * scale
        grads[0][rows] = (by_scores @ own_k).transpose(0, 1)
        for total, part in zip(grads[1:], (by_scores.mT @ own_q, chances.mT @ by_output), strict=True):
            total[keys] = part.unflatten(0, (k.size(1), -1)).sum(1).transpose(0, 1)
    return tuple(grads)


def efficient_forward(
    q, k, v, bias, q_offsets, k_offsets, max_q, max_k, dropout, mask, keep=False, *, scale, window_size=None
):
    calls["efficient"] += 1
    require(len(q) == 1 and q.size(2) == k.size(2) and mask == 2, "one batch, a key head for each, and a causal mask")
    check_sequences(q[0], k[0], q_offsets, k_offsets, max_q, max_k)
    output, log_sums = attend(q[0], k[0], v[0], q_offsets, k_offsets, scale, (window_size or 0) - 1)
    return output[None], log_sums if keep else torch.empty(0), torch.tensor(0), torch.tensor(0), max_q, max_k


def efficient_backward(grad, q, k, v, bias, output, q_offsets, k_offsets, max_q, max_k, log_sums, *_, scale):
    require(log_sums.numel(), "the forward pass must have kept its log-sums")
    tensors = (x[0] for x in (grad, q, k, v, output))
    grads = flash_backward(*tensors, log_sums, q_offsets, k_offsets, scale=scale, window_size_left=-1)
    return *(each[None] for each in grads), torch.empty(0)


def packaged_flash(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale,
    causal,
    window_size=(-1, -1),
    softcap=0.0,
):
    """`flash_attn_varlen_func`, as the FlashAttention packages have it."""
    calls["packaged"] += 1
    check_flash(q, k, v)
    check_sequences(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    require(causal, "the stand-in is causal")
    outputs = []
    for *_, values, scores in sequences(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, window_size[0]):
        capped = (softcap * torch.tanh(scores / softcap)).masked_fill(scores.isinf(), -torch.inf) if softcap else scores
        outputs.append((capped.softmax(-1) @ values).transpose(0, 1))
    return torch.cat(outputs).to(q.dtype)


def product(left, right, out_dtype):
    calls["product"] += 1
    require(left.dtype == right.dtype != torch.float32 == out_dtype, "half-precision inputs, and an fp32 output")
    return left.float() @ right.float()


def added_product(total, left, right, out_dtype, *, out):
    return torch.add(total, product(left, right, out_dtype), out=out)


LIBRARY = torch.library.Library("aten", "IMPL")
for name, function in {
    "_flash_attention_forward": flash_forward,
    "_flash_attention_backward": flash_backward,
    "_efficient_attention_forward": efficient_forward,
    "_efficient_attention_backward": efficient_backward,
    "mm.dtype": product,
    "addmm.dtype_out": added_product,
}.items():
    LIBRARY.impl(name, torch.autocast("cpu", enabled=False)(function), "CPU")


def emulate(patch, card=AMPERE, interpret=False):
    """Give the CPU this card's kernels, through `patch`, a `pytest.MonkeyPatch`. A real GPU keeps its own.

    The interpreter is slow, so unless it is asked for, TRL's head runs its twin in plain PyTorch.
    """
    calls.clear()
    if torch.cuda.is_available():
        return
    patch.setattr(kernels, "offered_by", lambda _: card)
    if interpret:
        import triton.language as tl
        from trl.kernels import chunked_logprob

        patch.setattr(chunked_logprob, "_use_triton", lambda _: True, raising=False)
        patch.setattr(chunked_logprob, "libdevice", types.SimpleNamespace(expm1=lambda x: tl.exp(x) - 1), raising=False)
