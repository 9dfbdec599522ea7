"""Gives each group of a collated batch its own images, so that it can go on the tree like text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor

from ..types import Batch, Group, Picture
from .images import BY_TOKEN
from .turns import Row

MARKS = ("token_type_ids", "mm_token_type_ids")  # Either marks the tokens of images with 1.


@dataclass(frozen=True)
class ImageTokens:
    """How a model takes images."""

    token: int
    see_each_other: bool  # The tokens of one image do, wherever `token_type_ids` marks them.


def _pixels_by_image(batch: Batch, count: int) -> list[Batch] | None:
    """With a grid, the patches of all images lie end to end. None if they lie in some other way."""
    if batch.keys() - BY_TOKEN - {"pixel_values", "image_grid_thw"}:
        return None
    pixels, grids = batch.get("pixel_values", torch.zeros(0)), batch.get("image_grid_thw")
    entries = [1] * count if grids is None else grids.prod(1).tolist()
    if not isinstance(pixels, Tensor) or len(entries) != count or len(pixels) != sum(entries):
        return None
    return [
        {"pixel_values": own} | ({} if grids is None else {"image_grid_thw": grids[i : i + 1]})
        for i, own in enumerate(pixels.split(entries) if count else [])
    ]


def _picture(tensors: Batch, at: np.ndarray) -> Picture:
    content = xxhash.xxh3_128()
    for tensor in tensors.values():
        content.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        content.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    # A copy, so that it does not hold on to the whole batch.
    return Picture(content.digest(), at, {name: tensor.clone() for name, tensor in tensors.items()})


def _places(group: Group, images: list[Batch], kind: ImageTokens) -> list[np.ndarray] | None:
    """The positions of each image's tokens, or None unless all lie whole in the prompt."""
    at, other = (np.flatnonzero(tokens == kind.token) for tokens in group.sequences)
    if not images or not len(at):
        return None if images or len(at) or len(other) else []
    if not all(len(scored) and at[-1] < scored[0] for scored in group.scored) or not np.array_equal(at, other):
        return None
    ends = np.cumsum([len(image["pixel_values"]) for image in images])
    places = np.split(at, ends[:-1] * len(at) // ends[-1])
    # Images that touch would be one block to the model, and a block is shared only as a whole.
    blocks = 1 + np.count_nonzero(np.diff(at) > 1)
    return None if kind.see_each_other and blocks != len(images) else places


def attach_pictures(groups: Sequence[Group], rows: Sequence[Row], batch: Batch, kind: ImageTokens) -> bool:
    """`batch` is from TRL's vision collator. False, with nothing changed, if it holds more than groups then would."""
    counts = [len(row["images"]) for row in rows]
    images = _pixels_by_image(batch, 2 * sum(counts))  # The chosen lines' images, and the same again.
    is_image, attended = batch["input_ids"] == kind.token, batch["attention_mask"].bool()
    marks_agree = all(
        torch.equal(batch[key][attended], is_image[attended].to(batch[key])) for key in MARKS if key in batch
    )
    if images is None or not marks_agree or (kind.see_each_other and MARKS[0] not in batch):
        return False
    by_row = [images[end - count : end] for count, end in zip(counts, np.cumsum(counts), strict=True)]
    places = [[] if group.filler else _places(group, own, kind) for group, own in zip(groups, by_row, strict=True)]
    if None in places:
        return False
    for group, own, where in zip(groups, by_row, places, strict=True):
        group.pictures = [_picture(tensors, at) for tensors, at in zip(own, where or [], strict=not group.filler)]
        group.storable = True
    return True
