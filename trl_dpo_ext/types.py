"""The types that all layers share. Groups and packs are what everything after tokenization works on."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from datasets import Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase, ProcessorMixin

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel
    from transformers import PreTrainedModel

    AdapterConfig = PeftConfig
    Model = PreTrainedModel | PeftModel  # As a user has it. Inside DDP or DeepSpeed, it is a mere `Module`.
else:  # PEFT is optional.
    AdapterConfig = PeftModel = Model = object

Rows = Dataset | IterableDataset
Processor = PreTrainedTokenizerBase | ProcessorMixin
Batch = dict[str, Any]  # A collator's tensors by name. Ours also hold their `Pack`, as "pack".
Collator = Callable[[list[Batch]], Batch]
Options = dict[str, Any]  # Keyword arguments, or settings as JSON holds them.


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """The length of the common prefix."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def distinct_tokens(sequences: Sequence[np.ndarray]) -> int:
    """The size of the prefix tree. In sorted order, a sequence shares most with the one before it."""
    ordered = sorted(sequences, key=np.ndarray.tobytes)
    return sum(map(len, ordered)) - sum(map(shared_length, ordered, ordered[1:]))


@dataclass(eq=False)
class Picture:
    """One image of a prompt."""

    digest: bytes  # Of `tensors`.
    at: np.ndarray  # The positions of its tokens.
    tensors: Batch  # What the processor made of it, on the host.


@dataclass(eq=False)
class Group:
    """One prompt, its answers and the pairs among them."""

    sequences: list[np.ndarray]  # Prompt and answer, as cut, in int32.
    scored: list[np.ndarray]  # For each sequence, the positions whose tokens count towards its log-probability.
    pairs: list[tuple[int, int]]  # (chosen, rejected) indices of sequences. Pairs of one winner are adjacent.
    row: int = -1
    prompt_id: int = 0
    reference: np.ndarray | None = None  # The reference's log-probabilities, shape (pairs, 2).
    storable: bool = True  # False if anything but these tokens affects the scores.
    filler: bool = False  # Runs only so that ranks make the same calls, and counts for nothing.
    pictures: list[Picture] = field(default_factory=list)
    margin: float = 0.0  # By how much a reward model should prefer the chosen answer.

    def keyed(self, key: Callable[[bytes], int]) -> list[np.ndarray]:
        """The sequences, with `key` of each image's digest in place of its tokens."""
        sequences = [tokens.copy() if self.pictures else tokens for tokens in self.sequences]
        for tokens, picture in itertools.product(sequences, self.pictures):
            tokens[picture.at] = key(picture.digest)
        return sequences

    @cached_property
    def contents(self) -> list[np.ndarray]:
        """For planning: sequences that open alike here all but surely share that opening."""
        return self.keyed(lambda digest: -1 - int.from_bytes(digest[:3]))

    @cached_property
    def digest(self) -> bytes:
        sizes = np.array([len(self.sequences), *map(len, self.sequences), *map(len, self.scored)], np.int64)
        parts = sizes, *self.sequences, *self.scored, np.array(self.pairs, np.int64)
        return xxhash.xxh3_128_digest(
            b"".join([*(part.tobytes() for part in parts), *(p.digest for p in self.pictures)])
        )

    @cached_property
    def distinct(self) -> int:
        return distinct_tokens(self.sequences)

    @property
    def longest(self) -> int:
        return max(map(len, self.sequences))

    @property
    def mean_chosen_length(self) -> float:
        return sum(len(self.scored[chosen]) for chosen, _ in self.pairs) / len(self.pairs)


@dataclass(eq=False)
class Pack:
    """The groups of one forward pass."""

    groups: list[Group]
    tensors: Batch = field(default_factory=dict)  # The collator's output, if this is a whole micro-batch.
    as_collated: bool = False  # The model must get `tensors` as they are: they hold more than the groups do.
    separable: bool = False  # As collated, but each line of `tensors` has one image, so lines can be taken apart.
    mean_chosen_length: float | None = None  # Over the optimizer step, so that "sft" is a token mean of the step.
    most: int | None = None  # If it is one group of more tokens than this, it runs in parts.
    recomputed: int = 0  # How many layers run again in the backward pass, to save memory.

    @property
    def rows(self) -> int:
        return sum(not group.filler for group in self.groups)

    def as_batch(self) -> Batch:
        return {**self.tensors, "pack": self}
