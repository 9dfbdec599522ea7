"""`torch_compile=True` on the tree: each kind of decoder layer is compiled once, for all layers and packs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module
from transformers.modeling_layers import GradientCheckpointingLayer

from ..compat.compiling import Forward, bare_forward, call_as_layer, compile_errors, mark_dynamic
from ..compat.patch import attributes
from ..notices import notify


@dataclass(frozen=True)
class Fuser:
    """`backend` and `mode` are those of `torch.compile`."""

    backend: str
    mode: str | None = None
    _forwards: dict[type, Forward] = field(default_factory=dict)

    @contextmanager
    def applied_to(self, decoder: Module, nodes: int) -> Iterator[None]:
        """For a forward pass. A layer that is recomputed holds on to the compiled code by itself."""
        with ExitStack() as stack:
            for layer in decoder.modules():
                # A forward of the layer's own moves it between devices, or is the user's.
                if isinstance(layer, GradientCheckpointingLayer) and "forward" not in vars(layer):
                    stack.enter_context(
                        attributes(layer, forward=partial(call_as_layer, layer, partial(self._run, nodes)))
                    )
            yield

    def _run(self, nodes: int, layer: Module, *args: object, **options: object) -> object:
        kind = type(layer)
        if kind not in self._forwards:
            self._forwards[kind] = torch.compile(bare_forward(kind), backend=self.backend, mode=self.mode)
        _mark_the_length([*args, *options.values()], nodes)
        try:
            return self._forwards[kind](layer, *args, **options)
        except compile_errors() as error:
            cause = str(error).strip().partition("\n")[0]
        notify(f"{kind.__name__} cannot be compiled, so it runs as it is: {cause}")
        self._forwards[kind] = bare_forward(kind)
        return self._forwards[kind](layer, *args, **options)


def _mark_the_length(value: object, nodes: int) -> None:
    """Or the first pack's length would be compiled in, and the second pack would compile everything again."""
    if isinstance(value, list | tuple):
        for each in value:
            _mark_the_length(each, nodes)
    elif isinstance(value, Tensor) and nodes in value.shape:
        mark_dynamic(value, value.shape.index(nodes))
