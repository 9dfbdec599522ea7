"""Measures what a forward pass keeps for its backward pass, layer by layer and device by device."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from transformers.modeling_layers import GradientCheckpointingLayer

from ..compat.ops import viewed
from ..compat.patch import attributes
from ..compat.sharded import full_shape
from ..types import Options

# The lengths of the measuring pass are prime, so that a tensor's size shows how it grows with the length.
LENGTHS = (127, 61, 29, 13, 7, 3)
# A cost is three numbers of bytes: for the pass, for each token, and for each token and each key that it attends to.
FIXED, PER_TOKEN, PER_KEY = range(3)


@dataclass
class Activations:
    """The costs of a pass.

    Attributes:
        layers: The layers that can be recomputed, in the order in which they run.
        costs: For each device, shape (len(layers) + 1, 3). Line k is the peak when the first k layers are recomputed.
    """

    layers: list[Module]
    costs: dict[torch.device, np.ndarray]


def _is_recomputed(layer: Module) -> bool:
    return vars(layer).get("gradient_checkpointing") is True


@contextmanager
def keeping(layers: Sequence[Module]) -> Iterator[None]:
    """These layers keep their activations, instead of computing them again in the backward pass."""
    with ExitStack() as stack:
        for layer in filter(_is_recomputed, layers):
            stack.enter_context(attributes(layer, gradient_checkpointing=False))
        yield


class _Meter:
    """Counts each tensor that autograd saves, and drops it: the pass needs no more memory than an evaluation."""

    def __init__(self, model: Module, length: int) -> None:
        self.length = length
        self.weight_sizes = {full_shape(weight).numel() for weight in model.parameters()}
        self.counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.layer: Module | None = None
        self.inputs: dict[Module, tuple[torch.device, int]] = {}
        self.saved: dict[torch.device, dict[Module | None, np.ndarray]] = defaultdict(dict)

    def enter(self, layer: Module, args: tuple[object, ...], kwargs: Options) -> None:
        hidden = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        self.layer, self.inputs[layer] = layer, (hidden.device, hidden.nbytes // self.length)

    def leave(self, *_: object) -> None:
        self.layer = None

    def count(self, tensor: Tensor) -> None:
        tensor = viewed(tensor)
        if isinstance(tensor, torch.nn.Parameter) or tensor.layout != torch.strided:  # Some adapters are sparse.
            return
        if tensor.untyped_storage() in self.counted:
            return
        self.counted.add(tensor.untyped_storage())
        cost, size = self.saved[tensor.device].setdefault(self.layer, np.zeros(3)), tensor.untyped_storage().nbytes()
        if tensor.numel() in self.weight_sizes:  # A copy of a weight in another dtype.
            # Autocast's copies of trainable weights stay even if the layer is recomputed, so they count as pending.
            cost[FIXED] += 0 if tensor.requires_grad and tensor.element_size() == 2 else size
        elif tensor.numel() % self.length**2 == 0:
            cost[PER_KEY] += size / self.length**2
        else:
            cost[PER_TOKEN] += size / self.length

    def peaks(self, device: torch.device, recomputable: list[Module]) -> np.ndarray:
        saved = defaultdict(lambda: np.zeros(3), self.saved[device])
        # A layer's backward pass holds its activations, recomputed or not, and about as much again in gradients.
        working = 2 * np.max([saved[layer] for layer in self.inputs] or [saved[None]], axis=0)
        peaks = [np.sum([*saved.values(), working], axis=0)]
        for layer in recomputable:
            place, input_bytes = self.inputs[layer]
            peaks.append(peaks[-1] - saved[layer] + [0, input_bytes * (place == device), 0])
        return np.array(peaks)


def measure(model: Module, forward: Callable[[], object], length: int) -> Activations:
    """`forward` runs the model as training does, on one sequence of `length` tokens, which is one of `LENGTHS`."""
    meter = _Meter(model, length)
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(meter.enter, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(meter.leave))
        stack.enter_context(keeping(layers))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(meter.count, lambda nothing: nothing))
        forward()
    # A layer that did not run, such as one of a vision tower, has no known cost and is always recomputed.
    recomputable = list(filter(_is_recomputed, meter.inputs))
    return Activations(recomputable, {device: meter.peaks(device, recomputable) for device in meter.saved})
