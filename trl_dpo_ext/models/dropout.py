"""Finds every form of dropout. Many models keep rates as plain numbers, which TRL's switch does not reach."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ..compat.patch import attributes

_RATE = re.compile(r"dropout|pdrop|layerdrop|drop_(path|prob|rate)")
Rate = tuple[object, str]


def dropout_rates(model: torch.nn.Module) -> list[Rate]:
    """The owner and the attribute of each rate above zero, on modules and on the configs that they read."""
    modules = list(model.modules())
    configs = {id(config): config for module in modules if (config := module.__dict__.get("config")) is not None}
    return [
        (owner, name)
        for owner in [*modules, *configs.values()]
        for name, value in getattr(owner, "__dict__", {}).items()
        if isinstance(value, float) and value > 0
        if _RATE.search(name) or (name == "p" and "Dropout" in type(owner).__name__)
    ]


@contextmanager
def zeroed(rates: list[Rate]) -> Iterator[None]:
    """For a while only, so that the saved config keeps its rates."""
    with ExitStack() as stack:
        for owner, name in rates:
            stack.enter_context(attributes(owner, **{name: 0.0}))
        yield
