"""The two ways to lay a pack out for a model: as one prefix tree, or as padded lines."""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import MoeModelOutputWithPast

from ..compat.attention import attending_with, hold_through_backward, text_configs
from ..data.collate import model_inputs, padded_order
from ..models.families import backbone
from ..tree.attention import NAME
from ..tree.build import Targets, build_tree, find_targets
from ..tree.index import AttentionKernels, TreeIndex
from ..tree.tensors import on_device
from ..types import Batch, Pack


class Layout:
    """One pack as the model takes it. A node is a place in its `input_ids`, counted line by line."""

    inputs: Batch
    targets: Targets
    counts: np.ndarray  # How many sequences pass through each node.

    def run(self, model: PreTrainedModel, inputs: Batch) -> MoeModelOutputWithPast:
        """Everything before the head. `inputs` are the layout's own, as the model's wrappers have handed them on."""
        return backbone(model)(**inputs)


class PaddedLayout(Layout):
    """One line for each sequence, as in TRL."""

    def __init__(self, pack: Pack, batch: Batch, device: torch.device) -> None:
        lines, width = batch["input_ids"].shape
        line_of = {place: line for line, place in enumerate(padded_order(pack.groups))}
        places = sorted(line_of)
        sequences = [pack.groups[group].sequences[answer] for group, answer in places]
        scored = [pack.groups[group].scored[answer] for group, answer in places]
        paths = [line_of[place] * width + np.arange(len(s)) for place, s in zip(places, sequences, strict=True)]
        self.inputs = {
            key: on_device(value, device) if isinstance(value, Tensor) else value
            for key, value in model_inputs(batch).items()
        }
        self.targets = find_targets(sequences, scored, paths)
        self.counts = np.bincount(np.concatenate(paths), minlength=lines * width)


class TreeLayout(Layout):
    """One line, in which a prefix that several sequences share stands once."""

    def __init__(self, pack: Pack, kernels: AttentionKernels, device: torch.device, every_token: bool) -> None:
        """The last scored token of a sequence predicts nothing, so it is left out unless `every_token` is needed."""
        sequences = [tokens for group in pack.groups for tokens in group.sequences]
        scored = [positions for group in pack.groups for positions in group.scored]
        needed = [s if every_token else s[: at.max(initial=1)] for s, at in zip(sequences, scored, strict=True)]
        tree = build_tree(needed)
        self.inputs = {
            "input_ids": on_device(tree.tokens[None], device),
            "position_ids": on_device(tree.positions[None], device),
        }
        self.targets = find_targets(sequences, scored, tree.paths)
        self.counts = np.bincount(np.concatenate(tree.paths))
        self.index = TreeIndex(tree, kernels)

    def run(self, model: PreTrainedModel, inputs: Batch) -> MoeModelOutputWithPast:
        configs = text_configs(model)
        with attending_with(NAME, configs):
            output = super().run(model, inputs | {"tree_index": self.index})
        if self.index.calls != (layers := model.config.num_hidden_layers):
            raise RuntimeError(
                f"Only {self.index.calls} of {layers} layers used the prefix tree, so answers could see each other. "
                "Something has replaced the model's attention: set `prefix_tree=False` in DPOConfig."
            )
        hold_through_backward(output["last_hidden_state"], NAME, configs)
        return output
