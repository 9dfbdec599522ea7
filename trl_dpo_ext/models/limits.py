"""How many positions and tokens a model has."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module

from ..compat.sharded import full_shape
from ..compat.wrappers import language_model
from ..data.prepare import Limits
from .families import family_of
from .rewards import is_reward_model


def limits_of(models: Sequence[Module], max_length: int | None, keep_end: bool = False) -> Limits:
    positions = min(filter(None, map(position_limit, models)), default=None)
    return Limits(max_length, keep_end, positions, min(map(vocabulary_size, models)), is_reward_model(models[0]))


def position_limit(model: Module) -> int | None:
    """The longest sequence, for models that look positions up in a table."""
    base = language_model(model)
    limit = getattr(base.config, "max_position_embeddings", None)
    tables = [m for m in base.modules() if isinstance(m, torch.nn.Embedding) and m is not base.get_input_embeddings()]
    learned = limit and any(0 <= table.num_embeddings - limit <= 2 for table in tables)
    return limit if learned or family_of(model).has_position_table else None


def vocabulary_size(model: Module) -> int:
    weight = cast(Tensor, language_model(model).get_input_embeddings().weight)
    return full_shape(weight)[0]
