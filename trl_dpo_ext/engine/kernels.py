"""Which kernels a device has. They are chosen and checked once, at set-up, and then passed around as a value."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..compat.ops import cpu_has_bf16
from ..models.families import Transform
from ..notices import notify
from ..tree.attention import WIDEST_HEAD, attend_at_once, attend_by_run
from ..tree.build import build_tree
from ..tree.index import TreeIndex, TreeKernels
from ..tree.mixers import TreeAware
from ..tree.scans import CHUNK
from ..types import Options
from .logits import chunked_scores, triton_scores
from .wide import split_product

# For each result of a kernel: what it gave, and what it should have given.
Comparison = Sequence[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Kernels:
    """The default is plain PyTorch, which runs anywhere."""

    tree: TreeKernels = TreeKernels()
    triton_head: bool = False
    split_products: bool = False  # bf16 products can be summed in fp32; see `wide.Split`.
    bf16: bool = True  # False if the device only emulates it.


def offered_by(device: torch.device) -> Kernels:
    if device.type == "cpu":
        return Kernels(TreeKernels(always_fp32=True), bf16=cpu_has_bf16())
    if device.type == "cuda":
        ampere = torch.cuda.is_bf16_supported(including_emulation=False)  # T4 and V100 are older.
        return Kernels(
            TreeKernels(flash=ampere, flash_sinks=ampere, efficient=True, fast_mixers=True),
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
    device: torch.device, dtype: torch.dtype, head_width: int | None, mixers: tuple[TreeAware, ...] = ()
) -> Kernels:
    """The device's kernels that pass their checks in `dtype`. Without a `head_width`, the tree is not in use."""
    return _checked(offered_by(device), device, dtype, head_width, mixers)


@functools.cache
def _checked(
    offer: Kernels, device: torch.device, dtype: torch.dtype, head_width: int | None, mixers: tuple[TreeAware, ...]
) -> Kernels:
    def passes(name: str, compare: Callable[..., Comparison], tolerance: float, *arguments: object) -> bool:
        cause = _failure(functools.partial(compare, device, *arguments), device, tolerance)
        if cause:
            notify(f"{name} failed its check, so a slower way is used: {cause}")
        return not cause

    width, half = min(head_width or 0, WIDEST_HEAD), dtype.itemsize == 2
    flash = offer.tree.flash and width > 0 and half and passes("FlashAttention", _attention, 0.03, dtype, width)
    sinks = (
        offer.tree.flash_sinks and flash and passes("FlashAttention with sinks", _attention, 0.03, dtype, width, True)
    )
    efficient = offer.tree.efficient and width > 0
    efficient = efficient and passes("memory-efficient attention", _attention, 1e-3, torch.float32, width)
    fast_mixers = offer.tree.fast_mixers and half
    fast_mixers = fast_mixers and all(passes("a hybrid's own kernel", _mixer, 0.03, dtype, each) for each in mixers)
    return replace(
        offer,
        tree=replace(offer.tree, flash=flash, flash_sinks=sinks, efficient=efficient, fast_mixers=fast_mixers),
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


def _attention(device: torch.device, dtype: torch.dtype, width: int, with_sinks: bool = False) -> Comparison:
    prefix = np.arange(9, dtype=np.int32)
    tree = build_tree([np.concatenate([prefix[:cut], prefix + 10 * cut]) for cut in (0, 3, 9)])
    shapes = [(len(tree.tokens), heads, width) for heads in (4, 2, 2)]
    q, k, v = (x.requires_grad_(dtype != torch.float32) for x in _random(device, dtype, *shapes))

    sinks = torch.arange(4.0, device=device).requires_grad_() if with_sinks else None

    def results(attend: Callable[..., Tensor]) -> list[Tensor]:
        index = TreeIndex(tree, TreeKernels())
        outputs = [attend(q, k, v, index, 0.5 * width**-0.5, window, sinks=sinks) for window in (None, 5)]
        return _with_gradients(torch.cat(outputs), [q, k, v] if sinks is None else [q, k, v, sinks])

    return list(zip(results(attend_at_once), results(attend_by_run), strict=True))


def _mixer_call(name: str, nodes: int, random: Callable[..., list[Tensor]]) -> tuple[list[Tensor], Options] | None:
    """Arguments like those that models give the function of this name. Decays are slow, so that a state matters."""
    heads, wide = (1, nodes, 2), (1, nodes, 2, 64)
    if "delta" in name:
        q, k, v, g, beta = random(wide, wide, wide, wide if "kimi" in name else heads, heads)
        return [q, k, v, -0.05 * g.float().sigmoid(), beta.sigmoid()], {"use_qk_l2norm_in_kernel": True}
    if name == "mamba2_chunk_scan":
        x, dt, a, b, c = random(wide, heads, (2,), wide, wide)
        return [x, dt, -0.05 * a.float().sigmoid(), b, c], {"dt_softplus": True}
    return (random((1, 64, nodes), (64, 4)), {"activation": "silu"}) if name == "causal_conv1d_fn" else None


def _mixer(device: torch.device, dtype: torch.dtype, function: TreeAware) -> Comparison:
    """The model's own kernel against its code in PyTorch, on a tree whose branches start from a state."""
    prefix = np.arange(CHUNK + 9, dtype=np.int32)
    tree = build_tree([np.concatenate([prefix, prefix + 100 * branch]) for branch in (1, 2)])
    call = _mixer_call(function.name, len(tree.tokens), functools.partial(_random, device, dtype))
    if call is None:
        return []
    inputs, options = [x.requires_grad_() for x in call[0]], call[1]

    def results(fast: bool) -> list[Tensor]:
        output = function(*inputs, tree_index=TreeIndex(tree, TreeKernels(fast_mixers=fast)), **options)
        return _with_gradients(output[0] if isinstance(output, tuple) else cast(Tensor, output), inputs)

    return list(zip(results(fast=True), results(fast=False), strict=True))


def _head(device: torch.device, dtype: torch.dtype) -> Comparison:
    hidden, weight = (x.requires_grad_() for x in _random(device, dtype, (4, 16), (48, 16)))
    inputs = hidden, weight, None, torch.arange(4, device=device), Transform()
    ours, right = (_with_gradients(score(*inputs).logps, [hidden, weight]) for score in (triton_scores, chunked_scores))
    return list(zip(ours, right, strict=True))


def _product(device: torch.device) -> Comparison:
    x, weight = _random(torch.device("cpu"), torch.float32, (24, 64), (64, 40))
    return [(split_product(x.to(device), weight.to(device)), x @ weight)]
