"""How many positions and tokens a model has."""

from typing import Any

import torch

from ..compat.wrappers import language_model
from ..data.prepare import Limits


def limits_of(models: list[Any], max_length: int | None, keep_end: bool = False) -> Limits:
    positions = min(filter(None, map(position_limit, models)), default=None)
    return Limits(max_length, keep_end, positions, min(map(vocabulary_size, models)))


def position_limit(model: Any) -> int | None:
    """The longest sequence, for models that look positions up in a table."""
    base = language_model(model)
    limit = getattr(base.config, "max_position_embeddings", None)
    tables = [m for m in base.modules() if isinstance(m, torch.nn.Embedding) and m is not base.get_input_embeddings()]
    learned = limit and any(0 <= table.num_embeddings - limit <= 2 for table in tables)
    return limit if learned or base.config.model_type in ("gptj", "codegen", "ctrl") else None


def vocabulary_size(model: Any) -> int:
    weight = language_model(model).get_input_embeddings().weight
    return getattr(weight, "ds_shape", weight.shape)[0]
