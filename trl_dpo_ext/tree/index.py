"""A tree as the layers of one pass need it."""

import weakref
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .build import Tree
from .scans import ScanBatch, plan_scans
from .tensors import on_device

# Models hand these on to attention and mixers, whose results do not depend on them.
PASSING = frozenset(
    {"position_ids", "use_cache", "return_dict", "output_router_logits", "output_hidden_states", "is_causal"}
)


@dataclass(frozen=True)
class TreeKernels:
    """Which kernels the tree may use. Plain PyTorch, with one SDPA call for each run, is always open."""

    flash: bool = False  # All runs in one call, in half precision.
    flash_sinks: bool = False  # The same with attention sinks.
    chosen_flash: str | None = None  # The name of the user's own FlashAttention, which also has soft caps.
    wide_heads: bool = False  # All runs in one call, in half precision, for heads too wide for FlashAttention.
    efficient: bool = False  # All runs in one call, in fp32 and without gradients.
    always_fp32: bool = False  # For a device that gains nothing from rounding queries and keys.
    in_blocks: tuple[torch.dtype, ...] = ()  # The dtypes that attend by plain products, on a CPU.
    fast_mixers: bool = False  # A hybrid's own kernels for convolutions and scans, in half precision.


_alive: weakref.WeakValueDictionary[int, "TreeIndex"] = weakref.WeakValueDictionary()


def index_of(ticket: Tensor) -> "TreeIndex":
    return _alive[int(ticket)]


class TreeIndex:
    """What is derived from the tree is built once, and serves every layer."""

    def __init__(self, tree: Tree, kernels: TreeKernels, shares: bool = True) -> None:
        self.runs, self.kernels, self.shares = tree.runs, kernels, shares
        self.query_lengths = [length for length, _ in tree.runs]
        self.images: list[tuple[int, np.ndarray]] = []  # Like runs, for images whose tokens all see each other.
        self.windows: list[int | None] = []  # For each layer, of a model whose layers do not tell theirs.
        self.fused = False  # Whether the layers that get it are compiled one by one.
        self.ticket = torch.tensor(id(self), device="cpu")  # Compiled code gets this in place of the index.
        _alive[id(self)] = self
        self.calls: Counter[str] = Counter()  # Of attention, convolutions and scans.
        self._ancestors: dict[object, tuple[Tensor, Tensor]] = {}
        self._scans: dict[object, tuple[list[ScanBatch], Tensor, Tensor]] = {}
        self._images: dict[object, list[Tensor]] = {}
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

    def with_ancestors(self, reach: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Each run after its last `reach` ancestors, and each node's place in that. Zeros follow the last node."""
        if (reach, device) not in self._ancestors:
            size = sum(self.query_lengths)
            lines = [np.pad(path, (reach, 0), constant_values=size)[-(length + reach) :] for length, path in self.runs]
            places = np.arange(size) + reach * np.repeat(np.arange(1, len(lines) + 1), self.query_lengths)
            self._ancestors[reach, device] = on_device(np.concatenate(lines), device), on_device(places, device)
        return self._ancestors[reach, device]

    def scans(self, device: torch.device) -> tuple[list[ScanBatch], Tensor, Tensor]:
        """The fields of a `ScanPlan`."""
        if device not in self._scans:
            plan = plan_scans(self.runs)
            self._scans[device] = plan.batches, on_device(plan.nodes, device), on_device(plan.places, device)
        return self._scans[device]

    def image_paths(self, device: torch.device) -> list[Tensor]:
        if device not in self._images:
            self._images[device] = [on_device(path, device) for _, path in self.images]
        return self._images[device]

    def bias(self, queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
        """The mask of one run, to add to its scores."""
        name = queries, keys, window, like.dtype, like.device
        if name not in self._biases:
            seen = torch.ones(queries, keys, dtype=torch.bool, device=like.device).tril_(keys - queries)
            if window:
                seen.triu_(keys - queries - window + 1)
            self._biases[name] = like.new_zeros(queries, keys).masked_fill_(~seen, -torch.inf)
        return self._biases[name]
