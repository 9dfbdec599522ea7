"""The one path from packs to scores, for training, evaluation, the reference and scoring."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from ..compat.patch import attributes, evaluating
from ..compat.wrappers import language_model
from ..data.collate import pad_groups
from ..models.families import family_of, has_proven_head, why_no_tree
from ..notices import notify
from ..tree.index import TreeKernels
from ..tree.tensors import on_device
from ..types import Batch, Group, Pack
from .fusing import Fuser
from .head import Head, LanguageHead
from .layouts import Layout, PaddedLayout, TreeLayout
from .memory import is_out_of_memory
from .pairs import PairLogps
from .precision import Precision
from .routing import router_load
from .splitting import SplitLayout, parts_of
from .wide import plain


@dataclass(frozen=True)
class Scorer:
    """Computes `PairLogps` for packs, with any wrapping of one model."""

    precision: Precision
    tree: bool
    pad_token_id: int = 0
    head: Head = LanguageHead()
    kernels: TreeKernels = TreeKernels()
    noisy: bool = False  # In training, dropout is on. Each sequence must draw its own, so none shares its prefix then.
    fuser: Fuser | None = None
    pad_to_multiple_of: int | None = None
    router_load: bool = False  # Also count the tokens that go to each expert.
    sharded: bool = False  # Then each call of a module is a call among all ranks.
    checked: set[type] = field(default_factory=set)  # The classes of model whose head is known to be reproduced.

    @property
    def device(self) -> torch.device:
        return self.precision.device

    def __call__(self, model: Module, pack: Pack, details: bool = True) -> PairLogps:
        """A pack that does not fit runs in halves, if no gradient and no other rank is in the way."""
        try:
            return self._score(model, pack, details)
        except RuntimeError as error:
            divisible = len(pack.groups) > 1 and not (pack.tensors or self.sharded or torch.is_grad_enabled())
            if not (divisible and is_out_of_memory(error)):
                raise
        middle = len(pack.groups) // 2
        halves = (replace(pack, groups=groups) for groups in (pack.groups[:middle], pack.groups[middle:]))
        return PairLogps.combine([self(model, half, details) for half in halves], torch.cat)

    def lay_out(self, model: Module, pack: Pack) -> Layout:
        if self.tree and not pack.as_collated:
            pack = self.head.for_the_tree(language_model(model), pack)
            # Sharded ranks must make the same calls, and the router's balance is over a whole pass.
            parts = [pack] if self.sharded or self.router_load else parts_of(pack)
            trees = [self._tree_of(model, part) for part in parts]
            return SplitLayout(trees) if len(trees) > 1 else trees[0]
        batch = pack.tensors or pad_groups(pack.groups, self.pad_token_id, self.pad_to_multiple_of)
        return PaddedLayout(pack, batch, self.device)

    def _tree_of(self, model: Module, pack: Pack) -> Layout:
        share = not (self.noisy and language_model(model).training)
        fuser = None if self.precision.wide else self.fuser  # The compiler does not follow marked tensors.
        return TreeLayout(model, pack, self.kernels, self.device, self.router_load, share, fuser)

    def _score(self, model: Module, pack: Pack, details: bool) -> PairLogps:
        self._check_head(model)
        base, layout = language_model(model), self.lay_out(model, pack)
        inputs = {name: self.precision.marked(value) for name, value in layout.inputs.items()}
        if details and self.router_load:
            inputs["output_router_logits"] = True
        # The wrappers of DDP, ZeRO and PEFT must run as usual, so our pass takes the place of the innermost forward.
        with attributes(base, forward=lambda **given: self._backbone_and_head(base, layout, details, given)):
            output = {name: values.to(self.device) for name, values in model(**inputs).items()}
        load = output.pop("router_load", None)
        result = self.head.pair_scores(pack, output, layout)
        if load is not None:
            # Divided among the pairs like every other detail, so that any set of whole packs sums to its own load.
            result.details["router_load"] = (result.details["row_share"] / max(pack.rows, 1))[:, None, None] * load
        return result

    def _backbone_and_head(
        self, base: PreTrainedModel, layout: Layout, details: bool, inputs: Batch
    ) -> dict[str, Tensor]:
        inputs = {key: value for key, value in inputs.items() if value is not None} | {"use_cache": False}
        with self.precision.applied_to(base):
            result, router_logits = self.head.run(base, layout, inputs, details)
        if inputs.get("output_router_logits") and router_logits:
            counts, top_k = on_device(layout.counts, self.device), base.config.get_text_config().num_experts_per_tok
            result["router_load"] = router_load(router_logits, counts.float(), top_k)
        return {name: plain(values) for name, values in result.items()}

    def widened(self, model: Module) -> "Scorer":
        """The same in fp32; or this one, if the model has kernels that take only half precision."""
        wide = replace(self, precision=self.precision.widened())
        if not (why_no_tree(model) or family_of(model).mixers or getattr(language_model(model), "is_quantized", False)):
            return wide
        with torch.no_grad(), evaluating(model):
            expected = self(model, _sample_pack(), details=False).chosen_logps
            try:
                agrees = torch.allclose(wide(model, _sample_pack(), details=False).chosen_logps, expected, 0.1, 0.1)
                cause = None if agrees else "its results differ"
            except (RuntimeError, TypeError, ValueError, AssertionError) as error:
                cause = str(error).partition("\n")[0]
        if cause is None:
            return wide
        notify(f"this model cannot run in fp32 ({cause}), so it is scored in its own precision, with more ties.")
        return self

    @torch.no_grad()
    def _check_head(self, model: Module) -> None:
        """A family without a test may do something to its logits that the head does not know."""
        base = language_model(model)
        if type(base) not in self.checked and isinstance(self.head, LanguageHead) and not has_proven_head(model):
            self._compare_with_own_logits(model, base)
        self.checked.add(type(base))

    def _compare_with_own_logits(self, model: Module, base: PreTrainedModel) -> None:
        scorer = replace(self, precision=replace(self.precision, wide=False), tree=False, pad_to_multiple_of=None)
        layout = scorer.lay_out(model, _sample_pack())

        def both(**inputs: object) -> tuple[Tensor, Tensor]:
            ours = scorer._backbone_and_head(base, layout, True, inputs)["logps"]
            with scorer.precision.applied_to(base):
                return ours, type(base).forward(base, **inputs | {"use_cache": False}).logits

        with evaluating(model), attributes(base, forward=both):
            ours, logits = model(**layout.inputs)
        tokens = layout.targets.tokens.tolist()
        own = logits[0, -len(tokens) - 1 : -1].float().log_softmax(-1)[range(len(tokens)), tokens]
        if not torch.allclose(ours.to(own.device), own, rtol=0.03, atol=0.03):
            raise ValueError(
                f"{type(base).__name__} computes its logits in a way that neither this package nor TRL reproduces, so "
                "DPO would train on wrong log-probabilities. Use a model whose head is one linear layer."
            )


def _sample_pack() -> Pack:
    return Pack([Group([np.arange(3, 11, dtype=np.int32)], [np.arange(1, 8)], [(0, 0)])])
