"""What compiling a decoder layer needs of torch's and transformers' insides."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

Forward = Callable[..., object]


def bare_forward(kind: type[Module]) -> Forward:
    """A layer's `forward`, without the activation checkpointing that transformers has put around it."""
    forward: Forward = kind.forward
    while forward.__code__.co_name == "forward_with_checkpointing":
        forward = vars(forward)["__wrapped__"]
    return forward


def call_as_layer(layer: Module, forward: Forward, *args: object, **options: object) -> object:
    """Calls `forward` inside the layer's activation checkpointing, if that is on."""
    run = partial(forward, layer, **options)
    if getattr(layer, "gradient_checkpointing", False) and layer.training and torch.is_grad_enabled():
        return vars(layer)["_gradient_checkpointing_func"](run, *args)
    return run(*args)


def mark_dynamic(tensor: Tensor, dimension: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def compile_errors() -> type[Exception]:
    return torch._dynamo.exc.TorchDynamoException


def with_autograd() -> AbstractContextManager[object]:
    """Inside a custom operation, the dispatcher passes autograd by."""
    keys = torch._C.DispatchKey
    autograd = (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView)
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in autograd:
        excluded = excluded.remove(key)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)
