"""Shows a function over the tree to `torch.compile` as one operation.

A tree differs in every pack, so the compiler must not look into it. It sees only a ticket, a tensor by which the
operation finds its `TreeIndex` when it runs. The backward pass calls the function again, so only its inputs are kept.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..compat.compiling import with_autograd
from .index import TreeIndex, index_of

Function = Callable[..., Tensor]
_calls: list[tuple[Function, dict[str, object], tuple[str, ...]]] = []


@torch.compiler.assume_constant_result
def _number_of(function: Function, settings: tuple[tuple[str, object], ...], names: tuple[str, ...]) -> int:
    if (call := (function, dict(settings), names)) not in _calls:
        _calls.append(call)
    return _calls.index(call)


def _call(ticket: Tensor, number: int, tensors: Sequence[Tensor]) -> Tensor:
    function, settings, names = _calls[number]
    with torch.autocast(tensors[0].device.type, enabled=False):
        return function(index_of(ticket), **dict(zip(names, tensors, strict=True)), **settings)


@torch.library.custom_op("trl_dpo_ext::over_tree", mutates_args=())
def _forward(ticket: Tensor, number: int, tensors: list[Tensor], shape: list[int], dtype: torch.dtype) -> Tensor:
    return _call(ticket, number, tensors).to(dtype).contiguous()


@torch.library.custom_op("trl_dpo_ext::over_tree_backward", mutates_args=())
def _backward(ticket: Tensor, number: int, tensors: list[Tensor], grad: Tensor) -> list[Tensor]:
    with with_autograd(), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        inputs = [tensor.detach().requires_grad_() for tensor in tensors]
        gradients = torch.autograd.grad(_call(ticket, number, inputs).to(grad.dtype), inputs, grad)
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients]


def _remember(ctx: torch.autograd.function.FunctionCtx, inputs: tuple, output: Tensor) -> None:
    vars(ctx)["number"] = inputs[1]
    ctx.save_for_backward(inputs[0], *inputs[2])


def _gradients(ctx: torch.autograd.function.BackwardCFunction, grad: Tensor) -> tuple[list[Tensor] | None, ...]:
    saved: list[Tensor] = list(ctx.saved_tensors)
    return None, None, _backward(saved[0], vars(ctx)["number"], saved[1:], grad), None, None


_forward.register_fake(lambda ticket, number, tensors, shape, dtype: tensors[0].new_empty(shape, dtype=dtype))
_backward.register_fake(lambda ticket, number, tensors, grad: [each.new_empty(each.shape) for each in tensors])
_forward.register_autograd(_gradients, setup_context=_remember)


@torch.compiler.disable
def _uncompiled(function: Function, index: TreeIndex, arguments: dict[str, object]) -> Tensor:
    """Also where accelerate compiles the whole model: there dropout may be on, which a second call would draw anew."""
    return function(index, **arguments)


def over_tree(
    function: Function, index: TreeIndex, shape: Sequence[int], dtype: torch.dtype, **arguments: object
) -> Tensor:
    """`function(index, **arguments)`, whose result has this shape and dtype. Arguments are tensors or constants."""
    if not (index.fused and torch.compiler.is_compiling()):
        return _uncompiled(function, index, arguments)
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    settings = tuple((name, value) for name, value in arguments.items() if name not in tensors)
    return _forward(
        index.ticket, _number_of(function, settings, tuple(tensors)), list(tensors.values()), list(shape), dtype
    )
