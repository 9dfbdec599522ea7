"""A tree as the layers of one pass need it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .build import Tree
from .tensors import on_device


@dataclass(frozen=True)
class AttentionKernels:
    """Which ways to attend are open. One SDPA call for each run always is."""

    flash: bool = False  # All runs in one call, in half precision.
    efficient: bool = False  # All runs in one call, in fp32 and without gradients.
    always_fp32: bool = False  # For a device that gains nothing from rounding queries and keys.


class TreeIndex:
    """What is derived from the tree is built once, and serves every layer."""

    def __init__(self, tree: Tree, kernels: AttentionKernels) -> None:
        self.runs, self.kernels = tree.runs, kernels
        self.query_lengths = [length for length, _ in tree.runs]
        self.calls = 0
        self._keys: dict[object, tuple[Tensor, list[int], Tensor]] = {}
        self._biases: dict[object, Tensor] = {}

    def keys(self, window: int | None, device: torch.device) -> tuple[Tensor, list[int], Tensor]:
        """The nodes that the runs can see, their number for each run, and the offsets of queries and keys."""
        if (window, device) not in self._keys:
            paths = [path[-(length + window - 1) :] if window else path for length, path in self.runs]
            lengths = [len(path) for path in paths]
            offsets = np.pad(np.cumsum([self.query_lengths, lengths], axis=1), ((0, 0), (1, 0))).astype(np.int32)
            self._keys[window, device] = on_device(np.concatenate(paths), device), lengths, on_device(offsets, device)
        return self._keys[window, device]

    def bias(self, queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
        """The mask of one run, to add to its scores."""
        name = queries, keys, window, like.dtype, like.device
        if name not in self._biases:
            seen = torch.ones(queries, keys, dtype=torch.bool, device=like.device).tril_(keys - queries)
            if window:
                seen.triu_(keys - queries - window + 1)
            self._biases[name] = like.new_zeros(queries, keys).masked_fill_(~seen, -torch.inf)
        return self._biases[name]
