"""`train_sampling_strategy="group_by_prompt"`: an order of rows in which those of one prompt meet in a step."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import numpy as np
from datasets import Dataset
from torch.utils.data import Sampler

from .groups import hash_tokens

LOOK_AHEAD = 32  # Prompts among which one is sought that still fits into a step.


def rows_by_prompt(dataset: Dataset) -> list[list[int]]:
    """Of a tokenized dataset."""
    found: dict[int, list[int]] = defaultdict(list)
    batches = dataset.select_columns("prompt_ids").with_format("numpy").iter(1000)
    for row, prompt in enumerate(prompt for batch in batches for prompt in batch["prompt_ids"]):
        found[hash_tokens(prompt)].append(row)
    return list(found.values())


def fill_steps(prompts: Sequence[list[int]], step_size: int) -> Iterator[int]:
    """The prompts' rows, in about their order. A prompt is cut in two only if none nearby fits the rest of a step."""
    waiting, room = deque(prompts), step_size
    while waiting:
        nearby = range(min(len(waiting), LOOK_AHEAD))
        place = 0 if room == step_size else next((i for i in nearby if len(waiting[i]) <= room), 0)
        rows = waiting[place]
        del waiting[place]
        yield from rows
        room = (room - len(rows)) % step_size or step_size


class PromptSampler(Sampler[int]):
    """Shuffles prompts, and the rows of each. The order follows from the seed and the epoch, on all ranks alike."""

    def __init__(self, dataset: Dataset, step_size: int, seed: int) -> None:
        self.prompts, self.step_size, self.seed, self.epoch = rows_by_prompt(dataset), step_size, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return sum(map(len, self.prompts))

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, self.epoch])
        shuffled = [rng.permutation(self.prompts[i]).tolist() for i in rng.permutation(len(self.prompts))]
        return fill_steps(shuffled, self.step_size)
