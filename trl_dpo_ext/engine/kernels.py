"""Which kernels a device has. They are chosen and checked once, at set-up, and then passed around as a value."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..compat.ops import cpu_has_bf16
from ..models.families import Transform
from ..notices import notify
from ..tree.attention import WIDEST_HEAD, attend_at_once, attend_by_run
from ..tree.build import build_tree
from ..tree.index import AttentionKernels, TreeIndex
from .logits import chunked_scores, triton_scores
from .wide import split_product

# For each result of a kernel: what it gave, and what it should have given.
Comparison = Sequence[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Kernels:
    """The default is plain PyTorch, which runs anywhere."""

    attention: AttentionKernels = AttentionKernels()
    triton_head: bool = False
    split_products: bool = False  # bf16 products can be summed in fp32; see `wide.Split`.
    bf16: bool = True  # False if the device only emulates it.


def offered_by(device: torch.device) -> Kernels:
    if device.type == "cpu":
        return Kernels(AttentionKernels(always_fp32=True), bf16=cpu_has_bf16())
    if device.type == "cuda":
        ampere = torch.cuda.is_bf16_supported(including_emulation=False)  # T4 and V100 are older.
        return Kernels(AttentionKernels(flash=ampere, efficient=True), True, split_products=ampere, bf16=ampere)
    if device.type == "xpu":
        return Kernels(triton_head=True, bf16=torch.xpu.is_bf16_supported(including_emulation=False))
    return Kernels()


def settle(device: torch.device, dtype: torch.dtype, head_width: int | None) -> Kernels:
    """The device's kernels that pass their checks in `dtype`. Without a `head_width`, the tree is not in use."""
    return _checked(offered_by(device), device, dtype, head_width)


@functools.cache
def _checked(offer: Kernels, device: torch.device, dtype: torch.dtype, head_width: int | None) -> Kernels:
    def passes(name: str, compare: Callable[..., Comparison], tolerance: float, *arguments: object) -> bool:
        cause = _failure(functools.partial(compare, device, *arguments), device, tolerance)
        if cause:
            notify(f"{name} failed its check, so a slower way is used: {cause}")
        return not cause

    width, half = min(head_width or 0, WIDEST_HEAD), dtype.itemsize == 2
    flash = offer.attention.flash and width > 0 and half and passes("FlashAttention", _attention, 0.03, dtype, width)
    efficient = offer.attention.efficient and width > 0
    efficient = efficient and passes("memory-efficient attention", _attention, 1e-3, torch.float32, width)
    return replace(
        offer,
        attention=replace(offer.attention, flash=flash, efficient=efficient),
        triton_head=offer.triton_head and passes("the Triton head", _head, 0.03, dtype),
        split_products=offer.split_products and passes("the product of bf16 into fp32", _product, 1e-4),
    )


def _failure(compare: Callable[[], Comparison], device: torch.device, tolerance: float) -> str | None:
    """Runs apart from whatever mode the caller is in."""
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            close = [(ours.to(right) - right).norm() < tolerance * right.norm() for ours, right in compare()]
    except Exception as error:  # Triton's compiler alone has half a dozen kinds.
        return str(error).partition("\n")[0] or type(error).__name__
    return None if all(close) else "its results differ"


def _random(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, device="cpu").to(device, dtype) for shape in shapes]


def _with_gradients(output: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    gradients = torch.autograd.grad(output.float().square().sum(), inputs) if output.requires_grad else ()
    return [x.float() for x in (output, *gradients)]


def _attention(device: torch.device, dtype: torch.dtype, width: int) -> Comparison:
    prefix = np.arange(9, dtype=np.int32)
    tree = build_tree([np.concatenate([prefix[:cut], prefix + 10 * cut]) for cut in (0, 3, 9)])
    shapes = [(len(tree.tokens), heads, width) for heads in (4, 2, 2)]
    q, k, v = (x.requires_grad_(dtype != torch.float32) for x in _random(device, dtype, *shapes))

    def results(attend: Callable[..., Tensor]) -> list[Tensor]:
        index = TreeIndex(tree, AttentionKernels())
        outputs = [attend(q, k, v, index, 0.5 * width**-0.5, window) for window in (None, 5)]
        return _with_gradients(torch.cat(outputs), [q, k, v])

    return list(zip(results(attend_at_once), results(attend_by_run), strict=True))


def _head(device: torch.device, dtype: torch.dtype) -> Comparison:
    hidden, weight = (x.requires_grad_() for x in _random(device, dtype, (4, 16), (48, 16)))
    inputs = hidden, weight, None, torch.arange(4, device=device), Transform()
    ours, right = (_with_gradients(score(*inputs).logps, [hidden, weight]) for score in (triton_scores, chunked_scores))
    return list(zip(ours, right, strict=True))


def _product(device: torch.device) -> Comparison:
    x, weight = _random(torch.device("cpu"), torch.float32, (24, 64), (64, 40))
    return [(split_product(x.to(device), weight.to(device)), x @ weight)]
