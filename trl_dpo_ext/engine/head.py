"""The two heads: a model's pass in, one score for each sequence out."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from accelerate.utils import align_module_device
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from ..data.collate import padded_order
from ..models.families import logit_transform
from ..tree.build import Targets
from ..tree.tensors import on_device
from ..types import Batch, Group, Pack
from .layouts import Layout, PaddedLayout
from .logits import TokenScores, chunked_scores, triton_scores
from .pairs import PairLogps, pair_indices, row_shares, sum_pairs

Scores = dict[str, Tensor]
Routing = tuple[Tensor, ...]  # Each layer's router logits, if they were asked for.


@dataclass(frozen=True)
class LanguageHead:
    """A sequence's score is the summed log-probability of its scored tokens."""

    ld_alpha: float | None = None
    triton_on: str | None = None  # The type of device on which the Triton kernels have passed their check.
    reads_last_token: ClassVar[bool] = False  # It predicts nothing.

    def for_the_tree(self, model: PreTrainedModel, pack: Pack) -> Pack:
        return pack

    def run(self, model: PreTrainedModel, layout: Layout, inputs: Batch, details: bool) -> tuple[Scores, Routing]:
        """In place of the model's own forward pass."""
        hidden, router_logits = layout.at_targets(model, inputs)
        return self._token_scores(model, hidden, layout.targets, details), router_logits

    @torch.compiler.disable  # ZeRO-3 would not see compiled code read the weight.
    def _token_scores(self, model: PreTrainedModel, hidden: Tensor, targets: Targets, details: bool) -> Scores:
        layer = model.get_output_embeddings()
        with align_module_device(layer):
            # Read on every call: that is how ZeRO-3 knows to gather them.
            weight, bias = (x.full_tensor() if isinstance(x, DTensor) else x for x in (layer.weight, layer.bias))
            rows = hidden.to(weight.device)
            tokens = on_device(targets.tokens, weight.device)
            # A device map may leave the head on the CPU.
            score = triton_scores if weight.device.type == self.triton_on else chunked_scores
            return score(rows, weight, bias, tokens, logit_transform(model), details)._asdict()

    def pair_scores(self, pack: Pack, scores: Scores, layout: Layout) -> PairLogps:
        return sum_pairs(pack, TokenScores(**scores), layout.targets.slots, self.ld_alpha)


@dataclass(frozen=True)
class RewardHead:
    """A sequence's score is a classifier's one output."""

    ld_alpha: ClassVar[None] = None
    reads_last_token: ClassVar[bool] = True

    def for_the_tree(self, model: PreTrainedModel, pack: Pack) -> Pack:
        """A decoder's reward is read at its last token that is not padding.

        The tree gives the hidden state before each scored token. So one more token, which never runs, is put there.
        """
        padding = model.config.get_text_config().pad_token_id

        def marked(group: Group) -> Group:
            ends = [np.flatnonzero(tokens != padding).max(initial=0) + 1 for tokens in group.sequences]
            sequences = [
                np.append(tokens[:end], np.int32(0)) for tokens, end in zip(group.sequences, ends, strict=True)
            ]
            return replace(group, sequences=sequences, scored=[np.array([end]) for end in ends])

        return replace(pack, groups=list(map(marked, pack.groups)))

    def run(self, model: PreTrainedModel, layout: Layout, inputs: Batch, details: bool) -> tuple[Scores, Routing]:
        if isinstance(layout, PaddedLayout):  # The model pools in its own way, as an encoder does.
            rewards = type(model).forward(model, **inputs).logits
        else:
            rewards = model.get_submodule("score")(layout.at_targets(model, inputs)[0])
        return {"rewards": rewards[:, 0].float()}, ()

    def pair_scores(self, pack: Pack, scores: Scores, layout: Layout) -> PairLogps:
        device, pairs = scores["rewards"].device, pair_indices(pack)
        if isinstance(layout, PaddedLayout):
            lines = padded_order(pack.groups)
            places = np.array(sorted(range(len(lines)), key=lines.__getitem__))
        else:
            places = layout.targets.slots[:, 0]
        rewards = scores["rewards"][on_device(places[pairs], device)]
        lengths = on_device(np.array([len(at) for group in pack.groups for at in group.scored])[pairs], device)
        details = {
            "row_share": on_device(row_shares(pack), device),
            "wanted_margin": on_device([group.margin for group in pack.groups for _ in group.pairs], device),
        }
        return PairLogps(rewards[:, 0], rewards[:, 1], lengths[:, 0], lengths[:, 1], details)


Head = LanguageHead | RewardHead
