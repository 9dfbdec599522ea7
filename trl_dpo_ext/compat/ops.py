"""Operations that torch has, but not under a public name."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

CAUSAL_FROM_BOTTOM_RIGHT = 2


def cpu_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def efficient_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: tuple[int, int], scale: float, window: int | None
) -> Tensor:
    """CUDA's memory-efficient kernel on sequences of any lengths. Its backward pass would ignore the window."""
    tensors = (x.contiguous()[None] for x in (q, k, v))
    return torch.ops.aten._efficient_attention_forward(
        *tensors, None, *offsets, *longest, 0.0, CAUSAL_FROM_BOTTOM_RIGHT, scale=scale, window_size=window
    )[0][0]


def viewed(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def without_dispatch() -> AbstractContextManager[object]:
    """Inside this context, a subclass of `Tensor` computes like a plain one."""
    return torch._C.DisableTorchFunctionSubclass()
