"""Prepares a trainer's datasets."""

from dataclasses import dataclass

import numpy as np
import trl
from datasets import Dataset
from transformers import ProcessorMixin, TrainerState
from trl.trainer.utils import global_then_local_main_first

from ..data.check import WORTHWHILE_SAVING, DataCheck
from ..data.collate import OWN_COLUMNS, REFERENCE_KEYS
from ..data.groups import ROW
from ..data.image_rows import refuse_images, require_image_layout
from ..data.layouts import plain_name
from ..data.order import PromptSampler
from ..data.prepare import Limits, first_row, prepare, token_counts
from ..data.whole import MARGIN
from ..metrics.table import is_score_table, users_column
from ..notices import notify
from ..reference.precompute import why_not_the_reference, without_reference_columns
from ..reference.scores import Reference
from ..scoring import note_unscored
from ..types import Processor, Rows


@dataclass
class Preparer:
    args: trl.DPOConfig
    limits: Limits
    reference: Reference
    has_images: bool
    has_ref_model: bool
    shares_prefixes: bool
    _train_check: DataCheck | None = None  # To compare the evaluation sets with.

    @property
    def own_columns(self) -> list[str]:
        return [*OWN_COLUMNS, *([] if self.has_images else ["completions_ids", "scores"])]

    def with_meant_columns(self, dataset: Rows, name: str) -> Rows:
        """Without the columns that look like settings of this run and are results of another."""
        columns = list(first_row(dataset, name))
        if not self.reference.exists:
            dataset = without_reference_columns(dataset, columns)
            return in_trls_reward_layout(dataset, columns, name) if self.limits.whole else dataset
        if not set(REFERENCE_KEYS) <= set(columns):
            return dataset
        if reason := why_not_the_reference(columns, self.has_ref_model):
            if name == "train":
                notify(f"the train dataset's `ref_*_logps` columns are not its reference scores, since {reason}.")
            return without_reference_columns(dataset, columns)
        if self.args.sync_ref_model:
            raise ValueError("`sync_ref_model` would make the `ref_*_logps` columns stale. Remove them.")
        if name == "train":
            self.reference.equals_policy = False
        notify(f"the {name} dataset's own `ref_*_logps` columns are used as its reference scores.")
        return dataset

    def gains_from_scoring_ahead(self, train: Rows | None, state: TrainerState) -> bool:
        """Whether a run is about to read every row of a table, in an order that parts the rows of a prompt."""
        if not (
            isinstance(train, Dataset) and self._train_check and self.reference.scorer.tree and self.reference.store
        ):
            return False
        steps = len(train) // step_size(self.args)
        parted = self.args.train_sampling_strategy != "group_by_prompt" and steps > 1
        repeats = self._train_check.saving_by_prompt() >= WORTHWHILE_SAVING and REFERENCE_KEYS[0] not in train.features
        return parted and repeats and state.global_step == 0 and state.max_steps >= steps

    def check_order(self, train: Rows | None) -> None:
        by_prompt = self.args.train_sampling_strategy == "group_by_prompt"
        if by_prompt and train is not None and (self.has_images or not isinstance(train, Dataset)):
            raise ValueError(
                "'group_by_prompt' reorders a tokenized dataset, and cannot do so for a stream or for images. Put the "
                "rows of each prompt together yourself, and use `train_sampling_strategy='sequential'`."
            )

    def tokenized(self, dataset: Rows, name: str, processor: Processor, workers: int | None) -> Rows:
        if isinstance(processor, ProcessorMixin) or self.limits.whole:
            refuse_images(first_row(dataset, name), name)
        with global_then_local_main_first():
            dataset, check = prepare(dataset, processor, self.limits, name, workers)
        if name == "score":
            note_unscored(check)
        elif self.args.local_process_index == 0:
            print(check.text(None if name == "train" else self._train_check, shares=self.shares_prefixes))
        if name == "train":
            self._train_check = check
        return dataset


def in_trls_reward_layout(dataset: Rows, columns: list[str], name: str) -> Rows:
    """A score table's `margin` is what a model gave, and TRL's is what it should give."""
    for older in ("{}_input_ids", "input_ids_{}"):
        names = {older.format(side): f"{side}_ids" for side in ("chosen", "rejected")}
        if names.keys() <= set(columns) and "chosen_ids" not in columns:
            dataset = dataset.rename_columns(names)
            break
    respelled = next((column for column in columns if plain_name(column) == MARGIN != column), None)
    if MARGIN not in columns:
        return dataset.rename_column(respelled, MARGIN) if respelled else dataset
    if not is_score_table(columns):
        return dataset
    own = users_column(MARGIN, columns) or respelled
    if name == "train":
        notify(f"`margin` is a score table's, so the loss uses {f'`{own}`' if own else 'no margin'}.")
    dataset = dataset.remove_columns(MARGIN)
    # Without its marks, it is not taken for a table again.
    marks = [mark for mark in ("tie_tolerance", "probability") if mark in columns]
    return dataset.remove_columns(marks).rename_column(own, MARGIN) if own else dataset


def numbered(dataset: Rows, name: str) -> Rows:
    """For rows with images, which TRL's collator tokenizes. Earlier numbers are wrong once rows were filtered."""
    require_image_layout(dataset, first := first_row(dataset, name), name)
    dataset = dataset.remove_columns(ROW) if ROW in first else dataset
    return dataset.add_column(ROW, np.arange(len(dataset))) if isinstance(dataset, Dataset) else dataset


def label_of(evaluation_set: str) -> str:
    return "eval" if evaluation_set == "eval" else f"eval {evaluation_set}"


def named(datasets: Rows | dict[str, Rows] | None) -> list[tuple[str, Rows]]:
    if isinstance(datasets, dict):
        return list(datasets.items())
    return [] if datasets is None else [("eval", datasets)]


def sample_for_trl(train: Rows | None, evaluation: Rows | dict[str, Rows] | None) -> Rows:
    """TRL wants a training set, and looks at one row of it to tell text from images."""
    given = [] if train is None else [("train", train)]
    rows = [first_row(dataset, name) for name, dataset in given + named(evaluation)]
    return train if given else Dataset.from_list([dict.fromkeys(rows[0] if rows else ["prompt"])])


def step_size(args: trl.DPOConfig) -> int:
    """In rows."""
    return args.train_batch_size * args.gradient_accumulation_steps * args.world_size


def prompt_sampler(dataset: Dataset, args: trl.DPOConfig) -> PromptSampler:
    return PromptSampler(dataset, step_size(args), args.seed if args.data_seed is None else args.data_seed)


def with_lengths(dataset: Rows | None, args: trl.DPOConfig) -> Dataset | None:
    """For samplers that group by length, which look for a column of lengths. None for the other samplers."""
    name = args.length_column_name
    if args.train_sampling_strategy not in ("group_by_length", "batch_rebalance") or not isinstance(dataset, Dataset):
        return None
    if name in dataset.column_names:
        return dataset
    if "prompt_ids" not in dataset.column_names:
        raise ValueError(f"To sample rows with images by length, give each row's length in a `{name}` column.")
    prompts, answers, counts = token_counts(dataset)
    return Dataset.from_dict({name: prompts + np.maximum.reduceat(answers, counts.cumsum() - counts)})
