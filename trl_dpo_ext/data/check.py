"""The data check: facts about each row, and what they add up to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..types import Group
from .groups import hash_tokens

WORTHWHILE_SAVING = 0.1  # Of `saving_by_prompt`.
JOINED = "with a system, history, context or input column added to the prompt"
UNTEMPLATED = "in plain text, outside the model's chat template (for a chat, load with chat=True or --chat)"


class Facts(NamedTuple):
    """What the check needs to know of a row. Integers, so that they are cached as a column beside its tokens."""

    prompt: int
    content: int
    mirrored: int  # `content` of the same row with its preference reversed.
    no_room: int
    undecided: int
    cut: int
    lost_end: int
    pairs: int
    identical: int
    chosen_longer: int
    tokens: int
    distinct: int
    prompt_tokens: int
    empty: int = 0
    shifted: int = 0
    no_prompt: int = 0
    untemplated: int = 0
    joined: int = 0
    too_long: int = 0  # Answers that a reward model leaves out.


def facts_of(
    group: Group, prompt_length: int, answer_lengths: list[int], max_length: int | None, keep_end: bool
) -> Facts:
    hashes = np.array([hash_tokens(tokens) for tokens in group.sequences])
    pairs = hashes[np.array(group.pairs, np.int64).reshape(-1, 2)]
    too_long = sum(max_length is not None and prompt_length + length > max_length for length in answer_lengths)
    return Facts(
        prompt=group.prompt_id,
        content=hash_tokens(pairs),
        mirrored=hash_tokens(pairs[:, ::-1]),
        no_room=not all(map(len, group.scored)),
        undecided=not group.pairs,
        cut=too_long > 0,
        lost_end=0 if keep_end else too_long,
        pairs=len(group.pairs),
        identical=sum(hashes[c] == hashes[r] for c, r in group.pairs),
        chosen_longer=sum(answer_lengths[c] > answer_lengths[r] for c, r in group.pairs),
        tokens=sum(len(group.sequences[c]) + len(group.sequences[r]) for c, r in group.pairs),
        distinct=group.distinct,
        prompt_tokens=min(prompt_length, group.longest),
    )


def facts_of_whole(group: Group, prompt_length: int, lengths: list[int], max_length: int | None) -> Facts:
    """For a reward model. `lengths` count the prompt too."""
    too_long = sum(max_length is not None and length > max_length for length in lengths)
    no_room = too_long > 0 and not group.pairs
    facts = facts_of(group, prompt_length, lengths, None, keep_end=False)
    return facts._replace(too_long=too_long, no_room=no_room, undecided=not (group.pairs or no_room))


@dataclass
class DataCheck:
    """The findings on one dataset."""

    name: str
    facts: np.ndarray  # A record array with the fields of `Facts`, one record for each of the user's rows.
    partial: bool = False  # These are the first rows of a stream.
    lengths: Callable[[], str] = str  # The table of lengths, which takes a pass over the tokens.

    @property
    def kept(self) -> np.ndarray:
        return (self.facts["no_room"] == 0) & (self.facts["undecided"] == 0)

    def findings(self, trained_on: "DataCheck | None" = None) -> dict[str, np.ndarray]:
        """The numbers of the rows that each finding applies to."""
        facts, kept = self.facts, self.kept
        repeated = kept.copy()
        repeated[np.flatnonzero(kept)[np.unique(facts["content"][kept], return_index=True)[1]]] = False
        contradicted = np.isin(facts["mirrored"], facts["content"][kept]) & (facts["mirrored"] != facts["content"])
        no_room = (facts["no_room"] > 0) & (facts["undecided"] == 0)
        flags = {
            "dropped, as the prompt fills max_length": no_room & (facts["too_long"] == 0),
            "dropped, as prompt and answer are longer than max_length": no_room & (facts["too_long"] > 0),
            "without their answers that are longer than max_length": kept & (facts["too_long"] > 0),
            "dropped, as all scores are tied": facts["undecided"] > 0,
            "cut at max_length": kept & (facts["cut"] > 0),
            "with an answer that lost its end token": kept & (facts["lost_end"] > 0),
            "with an empty prompt": kept & (facts["no_prompt"] > 0),
            "with an empty answer": kept & (facts["empty"] > 0),
            "whose prompt ends in other tokens once an answer follows": kept & (facts["shifted"] > 0),
            JOINED: kept & (facts["joined"] > 0),
            UNTEMPLATED: kept & (facts["untemplated"] > 0),
            "with identical answers": kept & (facts["identical"] > 0),
            "contradicted by another row": kept & contradicted,
            "repeating an earlier row": repeated,
        }
        if trained_on is not None:
            seen = trained_on.facts["prompt"][trained_on.kept]
            flags["with a prompt that is also in the training data"] = kept & np.isin(facts["prompt"], seen)
        return {finding: np.flatnonzero(rows) for finding, rows in flags.items()}

    def saving_by_prompt(self) -> float:
        """The share of the tree's tokens that are prompts of earlier rows."""
        facts = self.facts[self.kept]
        firsts = np.unique(facts["prompt"], return_index=True)[1]
        return float((facts["prompt_tokens"].sum() - facts["prompt_tokens"][firsts].sum()) / facts["distinct"].sum())

    def text(self, trained_on: "DataCheck | None" = None, row_numbers: int = 0, shares: bool = True) -> str:
        """`shares` is whether training shares prefixes."""
        kept = {name: self.facts[name][self.kept] for name in ("pairs", "chosen_longer", "distinct", "tokens")}
        total = f"{'its first ' * self.partial}{len(self.facts):,}"
        pairs = kept["pairs"].sum()
        saving = f" Sharing prefixes saves {1 - kept['distinct'].sum() / kept['tokens'].sum():.0%} of the tokens."
        lines = [
            f"{self.name} data: {self.kept.sum():,} of {total} rows kept, {pairs:,} pairs. The chosen answer is "
            f"the longer in {kept['chosen_longer'].sum() / pairs:.0%}.{saving if shares else ''}"
        ]
        for finding, rows in self.findings(trained_on).items():
            if len(rows):
                shown = ", ".join(map(str, rows[:row_numbers])) + (", ..." if len(rows) > row_numbers else "")
                lines.append(f"  {len(rows):,} {finding}" + (f": rows {shown}" if row_numbers else ""))
        return "\n".join(lines)


def length_table(prompts: np.ndarray, answers: np.ndarray, counts: np.ndarray) -> str:
    """Percentiles of uncut lengths. `answers` has `counts[i]` entries for the prompt `i`."""
    together, levels = np.repeat(prompts, counts) + answers, (50, 90, 99, 100)
    lines = [f"{'Tokens':20}" + "".join(f"{name:>8}" for name in ("median", "90%", "99%", "longest"))]
    for name, lengths in (("prompt", prompts), ("answer", answers), ("prompt and answer", together)):
        values = np.percentile(lengths, levels, method="inverted_cdf")
        lines.append(f"  {name:18}" + "".join(f"{value:8,}" for value in values))
    return "\n".join([*lines, f"max_length={values[2]} would keep 99% of the answers whole."])


def marked_example(group: Group, tokenizer: PreTrainedTokenizerBase) -> str:
    """The group's first pair as text, with the scored tokens between double brackets."""
    lines = []
    for name, answer in zip(("chosen", "rejected"), group.pairs[0], strict=True):
        tokens = group.sequences[answer]
        scored = np.isin(np.arange(len(tokens)), group.scored[answer])
        runs = np.split(np.arange(len(tokens)), np.flatnonzero(np.diff(scored)) + 1)
        texts = [(tokenizer.decode(tokens[run].tolist()), scored[run[0]]) for run in runs]
        lines.append(f"--- {name}\n" + "".join(f"[[{text}]]" if marked else str(text) for text, marked in texts))
    return "\n".join(lines)
