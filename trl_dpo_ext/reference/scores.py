"""Gives each group its reference scores: from its own columns, from the store, or by running the reference once."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.nn import Module
from transformers import PreTrainedTokenizerBase

from ..compat.attention import attention_of
from ..compat.patch import evaluating
from ..compat.wrappers import has_foreign_hooks, language_model, times_written
from ..data.groups import filler_group
from ..engine.casts import RandomCasts, computing_with
from ..engine.pairs import PairLogps
from ..engine.scorer import Scorer
from ..models.limits import vocabulary_size
from ..notices import notify
from ..parallel.ranks import Ranks
from ..tree.tensors import on_device
from ..types import Group, Pack
from .fingerprint import UNREADABLE, digest, settings, tensor_digests
from .models import NoModel, Source
from .store import ScoreStore

WITNESSES = 2  # Groups that are scored afresh to prove one stored file.


class Reference:
    """The model to compare the policy with, and its scores so far."""

    def __init__(
        self,
        source: Source,
        scorer: Scorer,
        ranks: Ranks,
        folder: Path | None,
        reusable: bool = True,
        engine_precision: str = "",
    ) -> None:
        """`reusable` is False if a group's scores can change, as when the reference is synced."""
        self.source, self.scorer, self.ranks = source, scorer, ranks
        self.forward: Callable[[Module, Pack], PairLogps] | None = None  # A subclass's own, in place of the scorer.
        self.casts = RandomCasts()  # If it follows the policy, it is rounded as the policy is.
        self.equals_policy = False  # It was taken from the policy, and no update has been made.
        config = language_model(source.module).config
        self.exists = not isinstance(source, NoModel)  # If not, every score is 0.
        self.settings = settings(config) if self.exists else {}
        autocast, coarsest = scorer.precision.autocast, scorer.precision.coarsest_dtype(source.module)
        how = [engine_precision, autocast, scorer.device.type, scorer.head.ld_alpha, coarsest]
        key = digest([source.description, self.settings, attention_of(config), how])
        # Forward hooks can do anything. In doubt, nothing is kept on disk.
        opaque = UNREADABLE in source.weights.values() or has_foreign_hooks(source.module)
        # FSDP may load real weights on the first rank only.
        self._key, opaque, source.weights = ranks.gather((key, opaque, source.weights))[0]
        self._folder, self._marks = None if opaque else folder, self._current_marks()
        self._reusable = reusable and self.exists
        self._open(self._key)

    def _open(self, key: str) -> None:
        self.store = ScoreStore(self._folder, key, self.ranks.writes_files) if self._reusable else None
        self._store_key = key
        self._in_fp32: Reference | None = None

    def in_fp32(self, policy: Module) -> "Reference":
        """The same model with scores of their own, for evaluation. Its scorer is the one to use for the policy too."""
        if self.scorer.precision.wide:
            return self
        if self._in_fp32 is None:
            twin = copy.copy(self)
            with self.source.active(policy) as model:
                twin.scorer = self.scorer.widened(model)
            if twin.scorer.precision.wide:
                twin._open(digest([self._store_key, "fp32", twin.scorer.precision.split_products]))
            self._in_fp32 = twin
        return self._in_fp32

    def _current_marks(self) -> list[tuple[torch.dtype, int]]:
        return [(weight.dtype, times_written(weight)) for weight in self.source.live_weights().values()]

    def mark(self) -> None:
        """Accept the weights as they are, after they were placed or sharded."""
        self._marks = self._current_marks()

    def refresh(self) -> None:
        """Move to another key if weights that the user can reach were cast or overwritten. All ranks call this."""
        if self.store and any(self.ranks.gather(self._marks != self._current_marks())):
            key = digest([self._key, tensor_digests(self.source.live_weights().items())])
            self._open(self.ranks.gather(key)[0])
            self.mark()

    def look_up(self, group: Group) -> bool:
        if not self.exists:
            group.reference = np.zeros((len(group.pairs), 2), np.float32)
        elif group.reference is None and group.storable and self.store:
            group.reference = self.store.get(group.digest, len(group.pairs))
        return group.reference is not None

    def has_scores_for(self, groups: Callable[[], Iterable[Group]], policy: Module) -> bool:
        """Whether no rank has a group left to score. `groups` reads this rank's. All ranks must call this together."""
        self.prove_store(groups(), policy)
        return all(self.ranks.gather(all(map(self.look_up, groups()))))

    def prove_store(self, groups: Iterable[Group], policy: Module) -> None:
        """Scores a few of these groups afresh for each stored file that has them. All ranks must call this together."""
        if self.store is None:
            return
        own, counts = [], Counter[int]()
        for group in groups if self.store.unproven else ():
            files = self.store.unproven_files_of(group.digest) if group.storable and group.reference is None else set()
            if any(counts[file] < WITNESSES for file in files):
                own.append(replace(group))
                counts.update(files)
            if all(counts[file] >= WITNESSES for file in self.store.unproven):
                break
        # Every rank runs them all, since a sharded reference runs on all ranks or on none.
        witnesses = list({group.digest: group for found in self.ranks.gather(own) for group in found}.values())
        scores = self._compute([Pack([group]) for group in witnesses], policy) if witnesses else []
        noise = self.scorer.precision.token_noise(self.source.module)
        lengths = (np.array([len(at) for at in group.scored])[np.array(group.pairs)] for group in witnesses)
        fresh = zip((group.digest for group in witnesses), scores, (noise * np.sqrt(n) for n in lengths), strict=True)
        if not self.store.prove(fresh):
            notify("some stored reference scores are not what the model computes now, so they are computed again.")

    @torch.no_grad()
    def _compute(self, packs: Sequence[Pack], policy: Module) -> list[np.ndarray]:
        """For each pack, shape (pairs, 2)."""
        copies = self.casts.copies(self.source.module)
        forward = self.forward or functools.partial(self.scorer, details=False)
        with self.source.active(policy) as model, evaluating(model), computing_with(copies):
            results = [forward(model, pack) for pack in packs]
        return [torch.stack([each.chosen_logps, each.rejected_logps], dim=1).float().cpu().numpy() for each in results]

    def fill(self, packs: Sequence[Pack], policy: Module) -> None:
        """Set `reference` on every group. All ranks must call this together, with as many packs."""
        self.prove_store((group for pack in packs for group in pack.groups), policy)
        missing = [[group for group in pack.groups if not self.look_up(group)] for pack in packs]
        # A sharded reference runs on all ranks or on none.
        needed = np.any(self.ranks.gather([bool(groups) for groups in missing]), axis=0)
        if not needed.any():
            return
        parts = [
            packs[slot]
            if self._runs_whole(packs[slot])
            else replace(packs[slot], groups=missing[slot] or [filler_group()])
            for slot in np.flatnonzero(needed).tolist()
        ]
        new = []
        for part, logps in zip(parts, self._compute(parts, policy), strict=True):
            ends = np.cumsum([len(group.pairs) for group in part.groups])
            for group, own in zip(part.groups, np.split(logps, ends[:-1]), strict=True):
                if group.reference is None:
                    group.reference = own
                    new += [(group.digest, own)] if group.storable else []
        if self.store:  # Every rank learns every score: in the next epoch a group may go to another one.
            self.store.put(score for own in self.ranks.gather(new) for score in own)

    def _runs_whole(self, pack: Pack) -> bool:
        """Rather than only its groups that have no score. Sharded ranks must all have an image, or none."""
        return bool(pack.tensors) or (self.scorer.sharded and any(group.pictures for group in pack.groups))

    def check_start(
        self, policy: Module, pack: Pack, logps: PairLogps, score: Callable[[Module, Pack], PairLogps]
    ) -> None:
        """Before the first update, a reference that was taken from the policy must agree with the policy's `logps`."""
        if not self.equals_policy:
            return
        self.equals_policy = False
        own, noise = reference_logps(pack, logps), self.scorer.precision.token_noise(policy)
        if not any(self.ranks.gather(disagreement(logps, own, noise))):
            return
        with torch.no_grad(), evaluating(policy):  # Dropout and noise are allowed to differ.
            gap = max(self.ranks.gather(disagreement(score(policy, pack), own, noise)))
        if gap:
            raise RuntimeError(
                f"Before any update, the log-probabilities of policy and reference differ by up to {gap:.3g}. "
                "The model has changed since the trainer was built, or differs between ranks. Build the trainer "
                "after the change, or pass the reference that you mean as `ref_model`."
            )


def reference_logps(pack: Pack, policy: PairLogps) -> PairLogps:
    """The scores that `Reference.fill` left on a pack."""
    logps = np.concatenate([group.reference for group in pack.groups if group.reference is not None])
    chosen, rejected = on_device(logps, policy.chosen_logps.device).unbind(1)
    return PairLogps(chosen, rejected, policy.chosen_lengths, policy.rejected_lengths)


def check_vocabulary(policy: Module, reference: Module, tokenizer: PreTrainedTokenizerBase) -> None:
    ours, theirs = vocabulary_size(policy), vocabulary_size(reference)
    # Embeddings are often padded past the tokenizer's size, by an amount that differs within a family.
    if theirs != ours and not len(tokenizer) <= min(ours, theirs) <= max(ours, theirs) <= len(tokenizer) + 1024:
        raise ValueError(
            f"The reference has a vocabulary of {theirs:,} tokens, the policy {ours:,} and the tokenizer "
            f"{len(tokenizer):,}. Both models must use the same tokens: resize the reference as you did the policy, "
            "or leave `ref_model` out."
        )


def disagreement(policy: PairLogps, reference: PairLogps, token_noise: float) -> float:
    """The largest gap in log-probability between two models that should be equal, or 0 if rounding explains it."""
    gaps = torch.cat([policy.chosen_logps - reference.chosen_logps, policy.rejected_logps - reference.rejected_logps])
    counted = (policy.details["row_share"] > 0).repeat(2)
    gap = (gaps.detach().abs() * counted).cpu().numpy()
    lengths = torch.cat([policy.chosen_lengths, policy.rejected_lengths]).cpu().numpy()
    # Well above the noise, and for most answers: in a mixture of experts, rounding can send a token elsewhere.
    beyond = gap > 3 * token_noise * np.sqrt(lengths)
    return float(gap.max()) if 2 * beyond.sum() > counted.sum().item() else 0.0
