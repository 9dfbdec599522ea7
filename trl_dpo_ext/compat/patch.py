"""Changes an object that belongs to someone else, and puts it back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def attributes(owner: object, **values: object) -> Iterator[None]:
    """Set instance attributes for a while."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            vars(owner).pop(name, None)
        vars(owner).update(before)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Without dropout, and with each module in its own mode again afterwards."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
