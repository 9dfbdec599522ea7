"""The head: hidden states in, one score for each sequence out."""

from dataclasses import dataclass

import numpy as np
import torch
from accelerate.utils import align_module_device
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from ..models.families import logit_transform
from ..tree.build import Targets
from ..tree.tensors import on_device
from ..types import Pack
from .logits import TokenScores, chunked_scores, triton_scores
from .pairs import PairLogps, sum_pairs


@dataclass(frozen=True)
class LanguageHead:
    """A sequence's score is the summed log-probability of its scored tokens."""

    ld_alpha: float | None = None
    triton_on: str | None = None  # The type of device on which the Triton kernels have passed their check.

    @torch.compiler.disable  # ZeRO-3 would not see compiled code read the weight.
    def token_scores(
        self, model: PreTrainedModel, hidden: Tensor, targets: Targets, details: bool
    ) -> dict[str, Tensor]:
        """`hidden` has a row for each target. Call this inside the model's forward pass."""
        layer = model.get_output_embeddings()
        with align_module_device(layer):
            # Read on every call: that is how ZeRO-3 knows to gather them.
            weight, bias = (x.full_tensor() if isinstance(x, DTensor) else x for x in (layer.weight, layer.bias))
            rows = hidden.to(weight.device)
            tokens = on_device(targets.tokens, weight.device)
            # A device map may leave the head on the CPU.
            score = triton_scores if weight.device.type == self.triton_on else chunked_scores
            return score(rows, weight, bias, tokens, logit_transform(model), details)._asdict()

    def pair_scores(self, pack: Pack, token_scores: dict[str, Tensor], slots: np.ndarray) -> PairLogps:
        return sum_pairs(pack, TokenScores(**token_scores), slots, self.ld_alpha)
