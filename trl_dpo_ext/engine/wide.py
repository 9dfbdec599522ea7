"""Runs a model in fp32 whatever the dtype of its weights, without changing it or holding a second copy.

The model's inputs are marked `Wide`, and so is everything computed from them. Whatever meets a marked tensor is widened
for that one operation. Code that handles weights alone, such as sharding, never meets one and runs as usual.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compat.ops import without_dispatch
from ..types import Options
from .rounding import HALF_DTYPES

HALF = tuple(HALF_DTYPES.values())
Operation = Callable[..., object]
_CASTS = {Tensor.half, Tensor.bfloat16}
# These only pick rows, so the rows are widened and not the whole table.
_LOOKUPS = {F.embedding, Tensor.__getitem__}


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALF else value
    if type(value) in (list, tuple):
        return type(value)(map(_widen, value))
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value


def _writes_to_first(function: Operation) -> bool:
    name = function.__name__
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


class Wide(Tensor):
    """A tensor whose operations all run in fp32."""

    @classmethod
    def __torch_function__(
        cls, function: Operation, types: object, args: tuple[Any, ...] = (), kwargs: Options | None = None
    ) -> object:
        with without_dispatch():
            return cls._marked(cls._compute(function, args, kwargs or {}))

    @classmethod
    def _compute(cls, function: Operation, args: tuple[Any, ...], kwargs: Options) -> object:
        if function in _LOOKUPS:
            return _widen(function(*args, **kwargs))
        if function in _CASTS:
            return args[0].float()
        wide = _widen(args)
        if args and wide[0] is not args[0] and _writes_to_first(function):
            raise RuntimeError(f"the model writes into a half-precision tensor, with `{function.__name__}`")
        return function(*wide, **{name: _widen(value) for name, value in kwargs.items()})

    @classmethod
    def _marked(cls, value: Any) -> object:
        if type(value) is Tensor:
            return value.as_subclass(cls)
        return type(value)(map(cls._marked, value)) if type(value) in (list, tuple) else value


def _bf16_parts(x: Tensor) -> list[Tensor]:
    """One or two bf16 tensors whose sum has the first 16 bits of each value."""
    high = x.bfloat16()
    return [high] if x.dtype == torch.bfloat16 else [high, torch.sub(x, high, out=torch.empty_like(high))]


def split_product(x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`x @ weight + bias` to 16 bits, from bf16 products that are summed in fp32 (Henry et al., arXiv 1904.06376)."""
    (x_high, *x_low), (weight_high, *weight_low) = _bf16_parts(x.flatten(0, -2)), _bf16_parts(weight)
    total = torch.mm(x_high, weight_high, out_dtype=torch.float32)
    # The product of the two low parts is below the precision of the rest.
    for left, right in [(low, weight_high) for low in x_low] + [(x_high, low) for low in weight_low]:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    total = total.view(*x.shape[:-1], weight.size(1))
    total = total if bias is None else total.add_(bias)
    return total if out is None else out.copy_(total)


class Split(Wide):
    """As `Wide`, but linear layers stay on a GPU's tensor cores, which have no fp32. It has no gradients."""

    @classmethod
    def _compute(cls, function: Operation, args: tuple[Any, ...], kwargs: Options) -> object:
        name = function.__name__
        if name in ("linear", "mm", "matmul", "addmm") and len(args) > 1 and kwargs.keys() <= {"bias", "out"}:
            x, weight, *bias = (*args[1:], args[0]) if name == "addmm" else args
            # Each other subclass is a quantized weight, which has a product of its own.
            if type(weight) in (Tensor, torch.nn.Parameter, cls) and weight.ndim == 2 and x.ndim > 1:
                return split_product(x, weight.T if name == "linear" else weight, *bias, **kwargs)
        return super()._compute(function, args, kwargs)


def plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if isinstance(tensor, Wide) else tensor
