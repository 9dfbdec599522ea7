"""Which kernels a device has. They are chosen and checked once, at set-up, and then passed around as a value."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ..compat.ops import cpu_has_bf16, cpu_has_only_avx512_bf16
from ..notices import notify
from ..tree.attention import WIDEST_HEAD
from ..tree.index import TreeKernels
from ..tree.mixers import TreeAware
from .checks import (
    Comparison,
    compare_attention,
    compare_head,
    compare_mixer,
    compare_onednn,
    compare_product,
    why_it_fails,
)


@dataclass(frozen=True)
class Kernels:
    """The default is plain PyTorch, which runs anywhere."""

    tree: TreeKernels = TreeKernels()
    triton_head: bool = False
    split_products: bool = False  # bf16 products can be summed in fp32; see `wide.Split`.
    onednn: bool = False  # It makes exact fp32 products on this CPU, and faster ones than BLAS.
    bf16: bool = True  # False if the device only emulates it.


def offered_by(device: torch.device) -> Kernels:
    if device.type == "cpu":
        return Kernels(
            TreeKernels(always_fp32=True, in_blocks=(torch.bfloat16,) * cpu_has_bf16()),
            onednn=cpu_has_only_avx512_bf16(),
            bf16=cpu_has_bf16(),
        )
    if device.type == "cuda":
        ampere = torch.cuda.is_bf16_supported(including_emulation=False)  # T4 and V100 are older.
        return Kernels(
            TreeKernels(flash=ampere, flash_sinks=ampere, wide_heads=ampere, efficient=True, fast_mixers=True),
            True,
            split_products=ampere,
            bf16=ampere,
        )
    if device.type == "xpu":
        return Kernels(
            TreeKernels(fast_mixers=True), triton_head=True, bf16=torch.xpu.is_bf16_supported(including_emulation=False)
        )
    return Kernels()


def settle(
    device: torch.device,
    dtype: torch.dtype,
    head_width: int | None,
    mixers: tuple[TreeAware, ...] = (),
    chosen_flash: str | None = None,
) -> Kernels:
    """The device's kernels that pass their checks in `dtype`.

    `head_width` is that of the widest heads, or None if the tree is not in use. `chosen_flash` names the user's kernel.
    """
    return _checked(offered_by(device), device, dtype, head_width, mixers, chosen_flash)


@functools.cache
def _checked(
    offer: Kernels,
    device: torch.device,
    dtype: torch.dtype,
    head_width: int | None,
    mixers: tuple[TreeAware, ...],
    chosen: str | None,
) -> Kernels:
    def passes(name: str, compare: Callable[..., Comparison], tolerance: float, *arguments: object) -> bool:
        cause = why_it_fails(functools.partial(compare, device, *arguments), device, tolerance)
        if cause:
            notify(f"{name} failed its check, so a slower way is used: {cause}")
        return not cause

    width, half = min(head_width or 0, WIDEST_HEAD), dtype.itemsize == 2
    flash = offer.tree.flash and width > 0 and half and passes("FlashAttention", compare_attention, 0.03, dtype, width)
    sinks = (
        offer.tree.flash_sinks
        and flash
        and passes("FlashAttention with sinks", compare_attention, 0.03, dtype, width, True)
    )
    if not (chosen and width and half and passes(chosen, compare_attention, 0.03, dtype, width, False, chosen)):
        chosen = None
    wide = offer.tree.wide_heads and half and (head_width or 0) > WIDEST_HEAD
    wide = wide and passes("attention for wide heads", compare_attention, 0.03, dtype, head_width)
    efficient = offer.tree.efficient and width > 0
    efficient = efficient and passes("memory-efficient attention", compare_attention, 1e-3, torch.float32, width)
    fast_mixers = offer.tree.fast_mixers and half
    fast_mixers = fast_mixers and all(
        passes("a hybrid's own kernel", compare_mixer, 0.03, dtype, each) for each in mixers
    )
    onednn = offer.onednn and passes("oneDNN in fp32", compare_onednn, 1e-5)
    in_blocks = offer.tree.in_blocks + (torch.float32,) * onednn
    return replace(
        offer,
        tree=replace(
            offer.tree,
            flash=flash,
            flash_sinks=sinks,
            chosen_flash=chosen,
            wide_heads=wide,
            efficient=efficient,
            fast_mixers=fast_mixers,
            in_blocks=in_blocks,
        ),
        triton_head=offer.triton_head and passes("the Triton head", compare_head, 0.03, dtype),
        onednn=onednn,
        split_products=offer.split_products and passes("the product of bf16 into fp32", compare_product, 1e-4),
    )
