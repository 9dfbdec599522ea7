"""Moves a tree's indices to the device, and reads rows by them."""

from typing import Any

import torch
from torch import Tensor


@torch.compiler.disable
def on_device(array: object, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(array)
    # CUDA keeps pinned memory alive until the copy is done. Elsewhere a copy that does not wait may read freed memory.
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, rows.shape
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.index, grad.float())
        return total.to(grad.dtype), None


def gather(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`. A prompt's row gets a gradient from each of its answers, and those are summed in fp32."""
    return _Gather.apply(rows, index) if rows.element_size() == 2 else rows.index_select(0, index)
