"""Operations that torch has, but not under a public name."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ..types import Options

CAUSAL_FROM_BOTTOM_RIGHT = 2


def cpu_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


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


def viewed(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def without_dispatch() -> AbstractContextManager[object]:
    """Inside this context, a subclass of `Tensor` computes like a plain one."""
    return torch._C.DisableTorchFunctionSubclass()
