"""Writes rows to an Arrow file, a batch at a time, so that memory does not grow with their number."""

import itertools
import os
import pickle
import tempfile
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
from datasets import Dataset, Features, Json, List, Value
from datasets.features.features import FeatureType

from .turns import Cell

BATCH = 2000
NUMBERS = {"int64", "float64"}


def _feature_of(cells: list[Cell]) -> FeatureType:
    return Dataset.from_dict({"cells": cells}, on_mixed_types="use_json").features["cells"]


def _has_json(feature: FeatureType) -> bool:
    return isinstance(feature, Json) or (isinstance(feature, dict) and any(map(_has_json, feature.values())))


def _common(first: FeatureType, second: FeatureType) -> FeatureType:
    """A type that holds the values of both as they are. Objects with other keys would be filled with each other's."""
    if Value("null") in (first, second):
        first = second = first if second == Value("null") else second
    if isinstance(first, List) and isinstance(second, List):
        return List(_common(first.feature, second.feature))
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        fields = {key: _common(first[key], second[key]) for key in first}
        # As a JSON field of its own, the text "1.50" would come back a number.
        return Json() if _has_json(fields) else fields
    if isinstance(first, Value) and isinstance(second, Value) and {first.dtype, second.dtype} == NUMBERS:
        return Value("float64")
    return first if first == second else Json()


def write_rows(rows: Iterable[dict[str, Cell]], path: Path) -> None:
    """A column's type is known only after the last row, so the rows wait in a temporary file until then."""
    features: dict[str, FeatureType] = {}
    rows, batches = iter(rows), 0
    with tempfile.TemporaryFile(dir=path.parent) as waiting:
        while batch := list(itertools.islice(rows, BATCH)):
            for name in dict.fromkeys(name for row in batch for name in row):
                own = _feature_of([row.get(name) for row in batch])
                features[name] = _common(features.get(name, own), own)
            pickle.dump(batch, waiting)
            batches += 1
        waiting.seek(0)
        schema = Features(features).arrow_schema
        # Readable by its owner alone, and under its name only once it is whole.
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file, pa.ipc.new_stream(file, schema) as out:
            for batch in (pickle.load(waiting) for _ in range(batches)):
                columns = {name: [row.get(name) for row in batch] for name in features}
                out.write_table(Dataset.from_dict(columns, Features(features)).data.table)
    os.replace(file.name, path)
