"""Images in the tree. Their tokens are all the same placeholder, so the tree tells them apart by their pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from transformers.utils import ModelOutput

from ..types import Batch, Group, Picture
from .build import Tree


def keyed_sequences(groups: Sequence[Group]) -> list[np.ndarray]:
    """Every sequence, with a negative number of its own for each distinct image in place of that image's tokens."""
    digests = dict.fromkeys(picture.digest for group in groups for picture in group.pictures)
    numbers = {digest: -1 - number for number, digest in enumerate(digests)}
    return [tokens for group in groups for tokens in group.keyed(numbers.__getitem__)]


@dataclass
class TreePictures:
    """The images of a tree that was built from `keyed_sequences`."""

    distinct: list[Picture]
    shown: list[int]  # For each image in the row, which of `distinct` it is. One may stand after several prefixes.
    blocks: list[tuple[int, np.ndarray]]  # For each image in the row, its number of tokens and the path to its last.

    @classmethod
    def of(cls, groups: Sequence[Group], tree: Tree) -> "TreePictures":
        owners = (group for group in groups for _ in group.sequences)
        by_node = {
            int(path[picture.at[0]]): (picture, path)
            for group, path in zip(owners, tree.paths, strict=True)
            for picture in group.pictures
        }
        in_order = [by_node[node] for node in sorted(by_node)]
        distinct = {picture.digest: picture for picture, _ in in_order}
        shown = [list(distinct).index(picture.digest) for picture, _ in in_order]
        return cls(list(distinct.values()), shown, [(len(p.at), path[: p.at[-1] + 1]) for p, path in in_order])

    def tensors(self) -> dict[str, Tensor]:
        return {name: torch.cat([each.tensors[name] for each in self.distinct]) for name in self.distinct[0].tensors}

    def encoded(self, backbone: Module, inputs: Batch) -> Batch:
        """`inputs` with features in place of the pixels. Each distinct image goes through the tower once."""
        pixels = {name: inputs[name] for name in self.distinct[0].tensors}
        output: ModelOutput = backbone.get_image_features(**pixels, return_dict=True)  # type: ignore[operator]
        features = {"pooler_output": self._as_shown(output["pooler_output"])}
        if "deepstack_features" in output:  # Qwen3-VL adds these to its first layers.
            features["deepstack_features"] = [self._as_shown(layer) for layer in output["deepstack_features"]]
        others = {name: value for name, value in inputs.items() if name not in pixels}
        return others | {"mm_encoder_outputs": {"image": type(output)(**features)}}

    def _as_shown(self, features: Tensor | Sequence[Tensor]) -> object:
        each = list(features)
        shown = [each[number] for number in self.shown]
        return torch.stack(shown) if isinstance(features, Tensor) else shown


def grid_positions(backbone: Module, groups: Sequence[Group], tree: Tree) -> Tensor:
    """Shape (3, 1, nodes): Qwen's time, height and width of each node. They depend on its path alone."""
    positions, paths = torch.zeros(3, 1, len(tree.tokens), dtype=torch.long), iter(tree.paths)
    for group in groups:
        grids = torch.cat([each.tensors["image_grid_thw"] for each in group.pictures]) if group.pictures else None
        for _ in group.sequences:
            tokens = torch.from_numpy(tree.tokens[path := next(paths)])[None]
            own, _ = backbone.get_rope_index(tokens, mm_token_type_ids=(tokens < 0).int(), image_grid_thw=grids)  # type: ignore[operator]
            positions[:, :, path] = own
    return positions
