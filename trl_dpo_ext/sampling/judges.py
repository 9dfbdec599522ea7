"""Gives each sampled answer a score, from a reward model or from a function."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch.nn import Module

from ..compat.patch import evaluating
from ..data.tokenize import tokenize_rows, tokenizer_of
from ..data.turns import DataError, Preference, Text
from ..data.whole import whole_group, with_whole_answers
from ..engine.memory import scoring_budget
from ..engine.plans import plan
from ..models.limits import position_limit
from ..models.rewards import is_reward_model, padding_token
from ..parallel.ranks import Ranks
from ..reference.models import NoModel
from ..reference.runs import run_of
from ..scoring import model_and_processor, reference_for
from ..types import Group, Model, Pack

RewardFunction = Callable[[list[Text], list[str]], Sequence[float]]  # Of prompts and answers, one of each for a score.
GivenJudge = str | Path | Model | RewardFunction


class JudgeError(ValueError):
    """The judge failed on a prompt, or gave it no usable scores."""


class RewardModelJudge:
    """Reads each answer as `RewardTrainer` would, with its own tokenizer. A prompt runs once for all its answers."""

    def __init__(self, name: str | Path | Model) -> None:
        self.model, self.processor = model_and_processor(name, None, run_of(name))
        if not is_reward_model(self.model):
            raise ValueError(
                "The judge is a language model. Give a reward model, such as `RewardTrainer` makes, or a function "
                "`judge(prompts, answers)`."
            )
        with padding_token(self.model, tokenizer_of(self.processor)) as padding:
            self.scorer = reference_for(self.model, NoModel(self.model), None, padding).scorer

    def _groups(self, rows: Sequence[Preference], numbers: Sequence[int]) -> list[Group]:
        tokens, positions = tokenize_rows(rows, numbers, self.processor, masked=False), position_limit(self.model)
        groups = [whole_group(with_whole_answers(ids, from_text=True), None) for ids in tokens]
        for group, number in zip(groups, numbers, strict=True):
            if positions and group.longest > positions:
                raise DataError(
                    f"Row {number}: prompt and answer have {group.longest:,} tokens, and the judge has {positions:,} "
                    "positions. Lower `max_new_tokens`, or shorten the prompt."
                )
        return [replace(group, pairs=[(i, i) for i in range(len(group.sequences))]) for group in groups]

    @torch.no_grad()
    def __call__(self, rows: Sequence[Preference], numbers: Sequence[int]) -> list[list[float]]:
        groups = self._groups(rows, numbers)
        rewards: dict[Group, torch.Tensor] = {}
        budget = scoring_budget(self.scorer.device, self.scorer.tree)
        with evaluating(self.model), padding_token(self.model, tokenizer_of(self.processor)):
            for pack in plan([Pack(groups)], Ranks(), budget, keep_batches=False).packs:
                each = self.scorer(self.model, pack, details=False).chosen_logps.split(
                    [len(g.pairs) for g in pack.groups]
                )
                rewards |= dict(zip(pack.groups, each, strict=True))
        return [rewards[group].tolist() for group in groups]


class FunctionJudge:
    def __init__(self, function: RewardFunction) -> None:
        self.function = function

    def __call__(self, rows: Sequence[Preference], numbers: Sequence[int]) -> list[list[float]]:
        prompts = [copy.deepcopy(row.prompt) for row in rows for _ in row.answers]  # The judge may change them.
        answers = [each if isinstance(each, str) else each[0]["content"] for row in rows for each in row.answers]
        try:
            given = self.function(prompts, list(answers))
            if isinstance(given, Mapping | set | str):
                raise ValueError(f"it returned a {type(given).__name__}, and no list")
            scores = [math.nan if score is None else float(score) for score in given]
            if len(scores) != len(answers):
                raise ValueError(f"it returned {len(scores)} scores for {len(answers)} answers")
        except Exception as error:  # The user's own code, which may raise anything.
            if len(rows) > 1:  # Find the row at fault.
                return [self([row], [number])[0] for row, number in zip(rows, numbers, strict=True)]
            raise JudgeError(
                f"Row {numbers[0]}: the judge failed ({type(error).__name__}: {error}). It gets a list of prompts and "
                "a list of answers, and must return one number for each."
            ) from error
        return [part.tolist() for part in np.split(np.array(scores), np.cumsum([len(r.answers) for r in rows])[:-1])]


Judge = RewardModelJudge | FunctionJudge


def judge_of(given: GivenJudge) -> Judge:
    if isinstance(given, str | Path | Module):
        return RewardModelJudge(cast(Model, given))
    if not callable(given):
        raise TypeError(f"The judge is {given!r:.60}. Give a reward model, its folder, or a function.")
    return FunctionJudge(given)


def with_answers(prompt: Preference, texts: list[str]) -> Preference:
    plain = isinstance(prompt.prompt, str)
    answers: list[Text] = [text if plain else [{"role": "assistant", "content": text}] for text in texts]
    return replace(prompt, answers=answers, scores=[0.0] * len(texts), ranked=True)


def judged(judge: Judge, rows: Sequence[Preference], numbers: Sequence[int]) -> list[Preference]:
    """The rows with their scores. `numbers` are their places among the user's prompts."""
    results = []
    for row, number, scores in zip(rows, numbers, judge(rows, numbers), strict=True):
        for answer, score in zip(row.answers, scores, strict=True):
            if not math.isfinite(score):
                raise JudgeError(
                    f"Row {number}: the judge gave {score} to {answer!r:.100}. It must give finite numbers."
                )
        results.append(replace(row, scores=scores))
    return results
