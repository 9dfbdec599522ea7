"""Short convolutions and recurrent scans over a prefix tree.

A hybrid's mixer calls these operations as functions of its module, between projections that treat each token by itself.
So only the functions are wrapped, and the projections are shared like any other. A wrapper stays in place, and does
nothing to a call that has no tree.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from ..types import Options
from .index import PASSING, TreeIndex
from .opaque import over_tree
from .scans import CHUNK
from .tensors import gather

Operation = Callable[..., Any]


def convolve(own: Operation, index: TreeIndex, x: Tensor, weight: Tensor, *rest: object, **options: Any) -> Tensor:
    """`x` has the shape (1, channels, nodes). Each run gets the ancestors that its first results reach back to."""
    index.calls["convolution"] += 1
    nodes, places = index.with_ancestors((weight.size(-1) - 1) * options.get("dilation", 1), x.device)
    rows = gather(F.pad(x[0].T, (0, 0, 0, 1)), nodes)  # Channels stay last in memory, as CUDA's kernel wants them.
    return own(rows[None].mT, weight, *rest, **options)[0].T.index_select(0, places)[None].mT


def _scan(step: Callable[..., tuple[Tensor, Tensor]], index: TreeIndex, tensors: Sequence[Tensor]) -> Tensor:
    """`step` takes first states or None, and a batch of each tensor. It returns the outputs and the last states."""
    index.calls["scan"] += 1
    batches, nodes, places = index.scans(tensors[0].device)
    sizes = [len(batch.ends) * batch.length for batch in batches]
    # One gather and one split: the backward pass of a slice would allocate the whole row for every batch.
    parts = zip(*(gather(x[0], nodes).split(sizes) for x in tensors), strict=True)
    states: dict[int, Tensor] = {}
    outputs = []
    for batch, inputs in zip(batches, parts, strict=True):
        first = torch.stack([states[parent] for parent in batch.parents]) if batch.parents else None
        output, last = step(first, *(x.unflatten(0, (-1, batch.length)) for x in inputs))
        outputs.append(output.flatten(0, 1))
        states.update(zip(batch.ends, last.unbind(), strict=True))
    return torch.cat(outputs).index_select(0, places)[None]


def delta_rule(
    own: Operation, index: TreeIndex, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: object
) -> Tensor:
    """Of gated delta nets. Each tensor has the shape (1, nodes, heads, ...)."""

    def step(first: Tensor | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        changes: Options = {"initial_state": first, "output_final_state": True}
        changes |= {} if index.kernels.fast_mixers and q.element_size() == 2 else {"chunk_size": CHUNK}
        return own(q, k, v, g=g, beta=beta, **options | changes)

    return _scan(step, index, (q, k, v, g, beta))


def state_space(
    own: Operation, index: TreeIndex, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **options: object
) -> Tensor:
    """Of Mamba2. Only `a` is the same for all nodes."""

    def step(first: Tensor | None, x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        changes = {"initial_states": first, "return_final_states": True, "chunk_size": CHUNK}
        return own(x, dt, a, b, c, **options | changes)

    return _scan(step, index, (x, dt, b, c))


OVER_THE_TREE: dict[str, Operation] = {
    "causal_conv1d_fn": convolve,
    "torch_chunk_gated_delta_rule": delta_rule,
    "chunk_kimi_delta_attention": delta_rule,
    "mamba2_chunk_scan": state_space,
}
FUSED_MAMBA = "mamba2_split_conv1d_scan_combined"
_wrappers: list["TreeAware"] = []  # Compiled code knows them by their number.


class TreeAware:
    """Stands for one of those functions in a model's module."""

    def __init__(self, own: Operation, name: str) -> None:
        self.own, self.name, self.number = own, name, len(_wrappers)
        # transformers runs a fast kernel if its package is installed, and else this.
        self.in_pytorch = inspect.unwrap(own)
        _wrappers.append(self)
        functools.update_wrapper(self, own, updated=())

    def __call__(self, *args: Tensor, tree_index: TreeIndex | None = None, **options: object) -> object:
        if tree_index is None:
            return self.own(*args, **options)
        if self.name == FUSED_MAMBA:  # Without a result from it, the mixer calls the convolution and the scan.
            return None
        arguments = {f"_{place}": value for place, value in enumerate(args)}
        options = {name: value for name, value in options.items() if name not in PASSING}
        delta = "delta" in self.name
        like = args[2] if delta else args[0]
        output = over_tree(_run, tree_index, like.shape, like.dtype, number=self.number, **arguments, **options)
        return (output, None) if delta else output


def _run(index: TreeIndex, number: int, **options: Any) -> Tensor:
    """`options` also holds the positional arguments, as `_0`, `_1` and so on."""
    function, args = _wrappers[number], [options.pop(name) for name in sorted(options) if name.startswith("_")]
    fast = index.kernels.fast_mixers and args[0].element_size() == 2  # Not all of the kernels take fp32.
    return OVER_THE_TREE[function.name](function.own if fast else function.in_pytorch, index, *args, **options)


def convolutions(model: Module) -> list[Module]:
    """Those that mix tokens, channel by channel."""
    return [each for each in model.modules() if isinstance(each, torch.nn.Conv1d) and each.groups == each.in_channels]


def make_tree_aware(decoder: Module) -> list[TreeAware]:
    """Wraps the functions that a decoder's mixers call, unless they are wrapped already."""
    found = []
    for name in sorted({kind.__module__ for module in decoder.modules() for kind in type(module).__mro__}):
        functions = vars(sys.modules[name]) if name.startswith("transformers.models.") else {}
        for function in sorted({*OVER_THE_TREE, FUSED_MAMBA} & functions.keys()):
            if not isinstance(functions[function], TreeAware):
                functions[function] = TreeAware(functions[function], function)
            found.append(functions[function])
    return found
