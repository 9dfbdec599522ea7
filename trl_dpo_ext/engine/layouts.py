"""The two ways to lay a pack out for a model: as one prefix tree, or as padded lines."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.modeling_outputs import MoeModelOutputWithPast

from ..compat.attention import attending_with, hold_through_backward, text_configs
from ..compat.wrappers import language_model
from ..data.collate import model_inputs, padded_order
from ..models.families import backbone, decoder, family_of, untold_windows
from ..models.table import Images
from ..tree.attention import NAME
from ..tree.build import Targets, build_tree, find_targets
from ..tree.guard import require_every_layer
from ..tree.index import TreeIndex, TreeKernels
from ..tree.mixers import make_tree_aware
from ..tree.pictures import TreePictures, grid_positions, keyed_sequences
from ..tree.tensors import gather, on_device
from ..types import Batch, Pack
from .fusing import Fuser


class Layout:
    """One pack as the model takes it. A node is a place in its `input_ids`, counted line by line."""

    inputs: Batch
    targets: Targets
    counts: np.ndarray  # How many sequences pass through each node.

    def run(self, model: PreTrainedModel, inputs: Batch) -> MoeModelOutputWithPast:
        """Everything before the head. `inputs` are the layout's own, as the model's wrappers have handed them on."""
        return backbone(model)(**inputs)

    def at_targets(self, model: PreTrainedModel, inputs: Batch) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The last hidden state before each target, and the router logits if they were asked for."""
        output = self.run(model, inputs)
        # Prompt tuning puts virtual tokens before the real ones.
        hidden = output["last_hidden_state"][:, -self.inputs["input_ids"].size(1) :].flatten(0, 1)
        return gather(hidden, on_device(self.targets.nodes, hidden.device)), output.get("router_logits") or ()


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

    def run(self, model: PreTrainedModel, inputs: Batch) -> MoeModelOutputWithPast:
        try:
            return super().run(model, inputs)
        except ValueError as error:
            if "Image features and image tokens do not match" not in str(error):
                raise
            raise ValueError(f"{error}. Most likely `max_length` cuts into an image: raise it, or set None.") from error


class TreeLayout(Layout):
    """One line, in which a prefix that several sequences share stands once."""

    def __init__(
        self,
        model: Module,
        pack: Pack,
        kernels: TreeKernels,
        device: torch.device,
        every_token: bool,
        share: bool,
        fuser: Fuser | None,
    ) -> None:
        """The last scored token of a sequence predicts nothing, so it is left out unless `every_token` is needed."""
        sequences = keyed_sequences(pack.groups)
        scored = [positions for group in pack.groups for positions in group.scored]
        needed = [s if every_token else s[: at.max(initial=1)] for s, at in zip(sequences, scored, strict=True)]
        tree = build_tree(needed, share)
        self.targets = find_targets(sequences, scored, tree.paths)
        self.counts = np.bincount(np.concatenate(tree.paths))
        self.index = TreeIndex(tree, kernels, share)
        self.fuser, self.index.fused = fuser, fuser is not None
        self.pictures = TreePictures.of(pack.groups, tree)
        inputs: Batch = {"input_ids": tree.tokens[None], "position_ids": tree.positions[None]}
        if self.pictures.shown:
            base, images = language_model(model), family_of(model).images
            inputs["input_ids"] = np.where(tree.tokens < 0, base.config.image_token_id, tree.tokens)[None]
            inputs |= self.pictures.tensors()
            if images is Images.ON_A_GRID:
                inputs["position_ids"] = grid_positions(backbone(base), pack.groups, tree)
            elif images is Images.SEEN_WHOLE:
                self.index.images = self.pictures.blocks
        self.inputs = {name: on_device(values, device) for name, values in inputs.items()}

    @torch.compiler.disable(recursive=False)  # The compiler cannot follow these switches, only the model inside them.
    def run(self, model: PreTrainedModel, inputs: Batch) -> MoeModelOutputWithPast:
        if self.pictures.shown:
            inputs = self.pictures.encoded(backbone(model), inputs)
        if family_of(model).mixers:
            make_tree_aware(decoder(model))
        self.index.windows, configs = untold_windows(model), text_configs(model)
        fused = self.fuser.applied_to(decoder(model), len(self.counts)) if self.fuser else nullcontext()
        with attending_with(NAME, configs), fused:
            output = super().run(model, inputs | {"tree_index": self.index})
        require_every_layer(self.index, model)
        hold_through_backward(output["last_hidden_state"], NAME, configs, self.index)
        return output
