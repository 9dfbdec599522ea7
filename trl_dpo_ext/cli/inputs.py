"""What the commands share. Each imports only what it needs: `check` should not wait for a trainer."""

import gc
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from datasets import Dataset, IterableDataset

from ..data.load import hold_out, load_preferences


@dataclass
class DataArguments:
    columns: list[str] | None = field(
        default=None, metadata={"help": "Your column names, such as prompt=question chosen=best."}
    )
    verdicts: list[str] | None = field(
        default=None, metadata={"help": "What the verdict column's values mean, such as first=A second=B tie=same."}
    )
    chat: bool = field(default=False, metadata={"help": "Make plain strings the turns of a chat."})
    eval_fraction: float | None = field(
        default=None, metadata={"help": "Hold out this part of --dataset_name, with no prompt on both sides."}
    )
    eval_dataset_name: str | None = field(
        default=None, metadata={"help": "Held-out data, if it is not a split of --dataset_name."}
    )


@contextmanager
def importing() -> Iterator[None]:
    """The libraries make millions of lasting objects, which the collector would walk again and again, and at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _couples(words: list[str], form: str) -> list[list[str]]:
    if malformed := [word for word in words if "=" not in word]:
        raise ValueError(f"{form}, and got {malformed}.")
    return [word.split("=", 1) for word in words]


def column_names(own: DataArguments | Namespace) -> dict[str, str]:
    """In a YAML config, this option and --verdicts may be mappings, as in Python."""
    columns = own.columns or {}
    return (
        dict(_couples(columns, "--columns takes OURS=YOURS, such as chosen=best"))
        if isinstance(columns, list)
        else columns
    )


def load_rows(name: str, split: str, config: str | None, own: DataArguments | Namespace) -> Dataset:
    verdicts = own.verdicts or {}
    if isinstance(verdicts, list):  # With the value first, -1 would be taken for a flag.
        verdicts = {
            value: meaning for meaning, value in _couples(verdicts, "--verdicts takes MEANING=VALUE, such as first=A")
        }
    return load_preferences(name, column_names(own), split, config, chat=own.chat, verdicts=verdicts)


def split_off(dataset: Dataset | IterableDataset, own: DataArguments | Namespace) -> tuple[Dataset, Dataset]:
    if getattr(own, "eval_dataset_name", None):
        raise ValueError("--eval_fraction and --eval_dataset_name both give held-out data. Leave one out.")
    if not isinstance(dataset, Dataset):
        raise ValueError("--eval_fraction cannot split a stream. Give --eval_dataset_name.")
    return hold_out(dataset, own.eval_fraction or 0.0)
