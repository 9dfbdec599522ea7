"""A row that is too large for one pass runs in parts, with the same gradient."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ..tree.build import Targets
from ..types import Batch, Pack, shared_length
from .layouts import Layout


def parts_of(pack: Pack) -> list[Pack]:
    """The sequences of a pack's one group, in order, in trees of at most `pack.most` tokens. Mostly the pack itself.

    One sequence is never cut, so a quarter more than the longest is always allowed: an answer to a long prompt adds
    little, and running it apart would repeat the whole prompt.
    """
    group = pack.groups[0]
    if len(pack.groups) > 1 or pack.most is None or group.distinct <= pack.most:
        return [pack]
    parts: list[list[int]] = []
    tokens, most = 0, max(pack.most, 1.25 * group.longest)
    for number, sequence in enumerate(group.sequences):
        new = len(sequence) - shared_length(group.sequences[number - 1], sequence)
        if not parts or tokens + new > most:
            parts.append([])
            tokens, new = 0, len(sequence)
        parts[-1].append(number)
        tokens += new
    return [
        Pack([replace(group, sequences=[group.sequences[i] for i in part], scored=[group.scored[i] for i in part])])
        for part in parts
    ]


class SplitLayout(Layout):
    """Each part keeps only the hidden states that the head needs, and runs again when the backward pass reaches it."""

    def __init__(self, parts: list[Layout]) -> None:
        self.parts, self.inputs = parts, parts[0].inputs
        firsts = np.cumsum([0, *(len(part.targets.tokens) for part in parts)])
        width = max(part.targets.slots.shape[1] for part in parts)
        slots = [
            np.pad(np.where(own < 0, -1, own + first), ((0, 0), (0, width - own.shape[1])), constant_values=-1)
            for own, first in zip((part.targets.slots for part in parts), firsts, strict=False)
        ]
        tokens = np.concatenate([part.targets.tokens for part in parts])
        self.targets = Targets(np.arange(len(tokens)), tokens, np.concatenate(slots))

    def at_targets(self, model: PreTrainedModel, inputs: Batch) -> tuple[Tensor, tuple[Tensor, ...]]:
        like = inputs["input_ids"]  # It may be marked to run in fp32.
        others = {name: value for name, value in inputs.items() if name not in self.inputs}

        def run(part: Layout, _: Tensor) -> Tensor:
            own = {name: value.as_subclass(type(like)) for name, value in part.inputs.items()}
            return part.at_targets(model, others | own)[0]

        # The tensor tells `checkpoint` on which device to restore autocast and the random state.
        return torch.cat([checkpoint(run, part, like, use_reentrant=False) for part in self.parts]), ()
