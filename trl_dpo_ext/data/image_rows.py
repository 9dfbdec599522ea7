"""Rows with images go to TRL's vision collator, which reads only its own layout. So nothing else may hide in them."""

import itertools
from collections.abc import Collection

from datasets import Dataset

from ..types import Rows
from .layouts import plain_name, plain_row
from .prompts import CONTEXT_NAMES, context_of
from .turns import DataError, Row

IMAGE_COLUMNS = ("image", "images")


def image_columns(columns: Collection[str]) -> list[str]:
    return [name for name in columns if plain_name(name) in IMAGE_COLUMNS]


def refuse_images(columns: Collection[str], name: str) -> None:
    """For a model that reads images, in a trainer that was built on text."""
    for column in image_columns(columns):
        raise DataError(
            f"The {name} dataset has the column `{column}`, which this trainer would pass over. It reads images only "
            "if its first dataset has an `images` or `image` column, in lower case. Or remove the column."
        )


def require_image_layout(dataset: Rows, first: Row, name: str) -> None:
    missing = [column for column in ("prompt", "chosen", "rejected") if column not in first]
    if missing := missing + ["images"] * first.keys().isdisjoint(IMAGE_COLUMNS):
        raise DataError(
            f"With images, each dataset needs the columns `prompt`, `chosen`, `rejected` and `images`, and the {name} "
            f"dataset lacks {missing}. Rename or add them: rankings go as pairs, and no image is an empty list."
        )
    if not (extra := [column for column in first if plain_name(column) in CONTEXT_NAMES]):
        return
    rows = dataset.select_columns(["prompt", *extra])
    for index, row in enumerate(map(plain_row, itertools.islice(rows, None if isinstance(rows, Dataset) else 1000))):
        for column in context_of(row, "prompt", row["prompt"]):
            raise DataError(
                f"Row {index}: its `{column}` is not in its prompt, and rows with images are read as they are. Put "
                "that text into the prompt, or remove the column."
            )


def with_image_list(row: Row) -> dict[str, object]:
    """One form for a row's images, in which an empty cell is no image."""
    images = [row["image"]] if "image" in row else row["images"] or []
    others = {name: value for name, value in row.items() if name != "image"}
    return others | {"images": [image for image in images if image is not None]}
