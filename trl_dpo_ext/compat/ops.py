"""Operations that torch has, but not under a public name."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from ..types import Options

CAUSAL_FROM_BOTTOM_RIGHT = 2


def cpu_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@contextmanager
def through_onednn() -> Iterator[None]:
    """A CPU's fp32 products go to oneDNN, and not to BLAS. Some processors then round their inputs to bf16."""
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, products.fp32_precision = products.fp32_precision, "bf16"
    try:
        yield
    finally:
        products.fp32_precision = before


def cpu_has_only_avx512_bf16() -> bool:
    """As AMD's have. oneDNN then keeps fp32 products exact, since it rounds only for AMX."""
    return cpu_has_bf16() and torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()


def efficient_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: tuple[int, int], scale: float, window: int | None
) -> Tensor:
    """CUDA's memory-efficient kernel on sequences of any lengths. Its backward pass would ignore the window."""
    tensors, for_backward = (x.contiguous()[None] for x in (q, k, v)), torch.is_grad_enabled()
    return torch.ops.aten._efficient_attention_forward(
        *tensors, None, *offsets, *longest, 0.0, CAUSAL_FROM_BOTTOM_RIGHT, for_backward, scale=scale, window_size=window
    )[0][0]


def flash_attention_backward(
    grad: Tensor, tensors: Sequence[Tensor], lengths: Sequence[object], options: Options
) -> list[Tensor]:
    """The gradients of `varlen_attn`. `tensors` are its queries, keys and values, its output and its log-sums."""
    window, no_dropout = list(options["window_size"]), torch.zeros(2, dtype=torch.uint64, device=grad.device)
    return torch.ops.torch_attn._varlen_attn_backward(
        grad, *tensors, *lengths, window == [-1, 0], no_dropout, options["scale"], window
    )


def softmax_backward(grad: Tensor, weights: Tensor) -> Tensor:
    """Along the last dimension, in one pass."""
    return torch._softmax_backward_data(grad, weights, -1, weights.dtype)


def viewed(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def without_dispatch() -> AbstractContextManager[object]:
    """Inside this context, a subclass of `Tensor` computes like a plain one."""
    return torch._C.DisableTorchFunctionSubclass()
