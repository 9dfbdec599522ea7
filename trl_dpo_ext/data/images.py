"""Takes rows out of a batch with images. Processors lay images out in many ways, so only known layouts are cut."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..types import Batch, Group, Pack
from .turns import Row

BY_TOKEN = frozenset({"input_ids", "attention_mask", "completion_mask", "token_type_ids", "mm_token_type_ids"})
BY_IMAGE = frozenset({"pixel_values", "pixel_attention_mask", "image_sizes", "image_grid_thw"})


def _entries(batch: Batch, key: str) -> list[int]:
    """Each line's part of a tensor's first dimension. With a grid, the patches of all images lie end to end."""
    if key == "pixel_values" and "image_grid_thw" in batch:
        return batch["image_grid_thw"].prod(1).tolist()
    return [1] * len(batch["input_ids"])


def has_one_image_a_line(rows: Sequence[Row], batch: Batch) -> bool:
    return all(len(row["images"]) == 1 for row in rows) and all(
        key in BY_TOKEN | BY_IMAGE and isinstance(value, Tensor) and len(value) == sum(_entries(batch, key))
        for key, value in batch.items()
    )


def part_of(batch: Pack, groups: Sequence[Group], multiple: int) -> Pack:
    """Some groups of a separable batch, without the padding that only the others needed."""
    rows = [batch.groups.index(group) for group in groups]
    lines = rows + [len(batch.groups) + row for row in rows]
    width = max(group.longest for group in groups)
    width += -width % multiple
    tensors = {}
    for key, value in batch.tensors.items():
        parts = (value[:, :width] if key in BY_TOKEN else value).split(_entries(batch.tensors, key))
        tensors[key] = torch.cat([parts[line] for line in lines])
    return replace(batch, groups=list(groups), tensors=tensors)
