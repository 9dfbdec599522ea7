"""Compares each fast kernel with plain PyTorch, on the device."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..compat.ops import through_onednn
from ..models.families import Transform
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


def why_it_fails(compare: Callable[[], Comparison], device: torch.device, tolerance: float) -> str | None:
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


def compare_attention(
    device: torch.device, dtype: torch.dtype, width: int, with_sinks: bool = False, chosen: str | None = None
) -> Comparison:
    """`chosen` is the name of the user's own kernel."""
    prefix = np.arange(9, dtype=np.int32)
    tree = build_tree([np.concatenate([prefix[:cut], prefix + 10 * cut]) for cut in (0, 3, 9)])
    shapes = [(len(tree.tokens), heads, width) for heads in (4, 2, 2)]
    q, k, v = (x.requires_grad_(dtype != torch.float32) for x in _random(device, dtype, *shapes))

    sinks = torch.arange(4.0, device=device).requires_grad_() if with_sinks else None

    def results(attend: Callable[..., Tensor]) -> list[Tensor]:
        index = TreeIndex(tree, TreeKernels(chosen_flash=chosen))
        windows, caps = (None, 5) if width <= WIDEST_HEAD else (None,), (None, 0.2) if chosen else (None,)
        outputs = [attend(q, k, v, index, 0.5 * width**-0.5, w, cap, sinks) for w in windows for cap in caps]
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


def compare_mixer(device: torch.device, dtype: torch.dtype, function: TreeAware) -> Comparison:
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


def compare_head(device: torch.device, dtype: torch.dtype) -> Comparison:
    hidden, weight = (x.requires_grad_() for x in _random(device, dtype, (4, 16), (48, 16)))
    inputs = hidden, weight, None, torch.arange(4, device=device), Transform()
    ours, right = (_with_gradients(score(*inputs).logps, [hidden, weight]) for score in (triton_scores, chunked_scores))
    return list(zip(ours, right, strict=True))


def compare_onednn(device: torch.device) -> Comparison:
    x, weight = _random(device, torch.float32, (256, 256), (256, 256))
    with through_onednn():
        ours = x @ weight
    return [(ours, x @ weight)]


def compare_product(device: torch.device) -> Comparison:
    x, weight = _random(torch.device("cpu"), torch.float32, (24, 64), (64, 40))
    return [(split_product(x.to(device), weight.to(device)), x @ weight)]
