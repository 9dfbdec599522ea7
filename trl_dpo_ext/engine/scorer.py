"""The one log-probability path, for training, evaluation, the reference and scoring."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from accelerate.utils import align_module_device
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..compat.attention import attending_with, hold_through_backward, text_configs, without_flash_attention
from ..compat.patch import attributes, evaluating
from ..compat.wrappers import language_model
from ..data.collate import model_inputs, pad_groups, padded_order
from ..models.families import backbone, is_listed
from ..notices import notify
from ..tree.attention import NAME, Layout
from ..tree.build import Targets, build_tree, find_targets
from ..tree.tensors import gather, on_device
from ..types import Group, Pack
from .head import TokenScores, Transform, chunked_scores, triton_scores
from .kernels import Kernels
from .memory import is_out_of_memory
from .pairs import PairLogps, sum_pairs
from .wide import Split, Wide, plain

# How far one token's log-probability moves when only the order of floating-point sums changes, with room to spare.
TOKEN_NOISE = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.15}
SPLIT_NOISE = 2e-4


@contextmanager
def replaced_forward(module: torch.nn.Module, forward: Any) -> Iterator[None]:
    """The wrappers of DDP, ZeRO and PEFT must run as usual around our forward, and the model be its old self after."""
    own = module.__dict__.get("forward")
    module.forward = forward
    try:
        yield
    finally:
        if own is None:
            del module.forward
        else:
            module.forward = own


def router_load(router_logits: Any, counts: Tensor, top_k: int) -> Tensor:
    """Shape (2, experts): the tokens sent to each expert, and its summed probability. A node counts `counts` times."""
    load = counts.new_zeros(2, router_logits[0].size(-1))
    for logits in router_logits:
        probabilities = logits.to(counts.device).softmax(-1)
        sent = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1)
        load = load + (torch.stack([sent, probabilities]).float() * counts[:, None]).sum(1)
    return load


@dataclass
class _Inputs:
    tensors: dict[str, Any]
    targets: Targets
    counts: np.ndarray  # How many sequences pass through each node.
    layout: Layout | None = None


@dataclass
class Scorer:
    """Computes `PairLogps` for packs, with any wrapping of one model."""

    device: torch.device
    tree: bool
    pad_token_id: int
    autocast: torch.dtype | None = None
    ld_alpha: float | None = None
    pad_to_multiple_of: int | None = None
    router_load: bool = False
    kernels: Kernels = Kernels()
    wide: bool = False  # Computes in fp32, whatever the dtype of the weights.
    sharded: bool = False  # Then each call of a module is a call among all ranks.
    checked: set[type] = field(default_factory=set)

    def __call__(self, model: Any, pack: Pack, details: bool = True) -> PairLogps:
        try:
            return self._score(model, pack, details)
        except RuntimeError as error:
            divisible = len(pack.groups) > 1 and not (pack.tensors or self.sharded or torch.is_grad_enabled())
            if not (divisible and is_out_of_memory(error)):
                raise
        middle = len(pack.groups) // 2
        halves = (replace(pack, groups=groups) for groups in (pack.groups[:middle], pack.groups[middle:]))
        return PairLogps.combine([self(model, half, details) for half in halves], torch.cat)

    def _score(self, model: Any, pack: Pack, details: bool) -> PairLogps:
        base = language_model(model)
        if type(base) not in self.checked and not is_listed(model):
            replace(self, wide=False)._check_head(model, base)
        self.checked.add(type(base))
        routed = details and self.router_load
        inputs = self._tree_inputs(pack) if self.tree and not pack.verbatim else self._padded_inputs(pack)
        tensors = {name: self._marked(value) for name, value in inputs.tensors.items()}
        with replaced_forward(base, functools.partial(self._forward, base, inputs, details)):
            output = model(**tensors, **({"output_router_logits": True} if routed else {}))
        scores = TokenScores(*(output[name].to(self.device) for name in TokenScores._fields))
        result = sum_pairs(pack, scores, inputs.targets.slots, self.ld_alpha)
        if "router_load" in output:
            # Divided among the pairs like every other detail, so that any set of whole packs sums to its own load.
            shares = result.details["row_share"]
            result.details["router_load"] = (shares / max(pack.rows, 1))[:, None, None] * output["router_load"]
        return result

    def _tree_inputs(self, pack: Pack) -> _Inputs:
        sequences = [tokens for group in pack.groups for tokens in group.sequences]
        scored = [positions for group in pack.groups for positions in group.scored]
        # The last scored token predicts nothing, so it is an input only where the router's balance counts it.
        needed = [s if self.router_load else s[: at.max(initial=1)] for s, at in zip(sequences, scored, strict=True)]
        tree = build_tree(needed)
        tensors = {
            "input_ids": on_device(tree.tokens[None], self.device),
            "position_ids": on_device(tree.positions[None], self.device),
        }
        counts = np.bincount(np.concatenate(tree.paths))
        return _Inputs(
            tensors, find_targets(sequences, scored, tree.paths), counts, Layout(tree, self.kernels.attention)
        )

    def _padded_inputs(self, pack: Pack) -> _Inputs:
        batch = pack.tensors or pad_groups(pack.groups, self.pad_token_id, self.pad_to_multiple_of)
        lines, width = batch["input_ids"].shape
        line_of = {place: line for line, place in enumerate(padded_order(pack.groups))}
        places = sorted(line_of)
        sequences = [pack.groups[g].sequences[a] for g, a in places]
        paths = [line_of[place] * width + np.arange(len(s)) for place, s in zip(places, sequences, strict=True)]
        targets = find_targets(sequences, [pack.groups[g].scored[a] for g, a in places], paths)
        tensors = {
            key: on_device(value, self.device) if isinstance(value, Tensor) else value
            for key, value in model_inputs(batch).items()
        }
        return _Inputs(tensors, targets, np.bincount(np.concatenate(paths), minlength=lines * width))

    def _marked(self, value: Any) -> Any:
        if not (self.wide and isinstance(value, Tensor)):
            return value
        return value.as_subclass(Split if self.kernels.split_products and not torch.is_grad_enabled() else Wide)

    def coarsest_dtype(self, model: Any) -> torch.dtype:
        """The precision that limits this model's scores. TF32 has the mantissa of fp16."""
        if self.wide:
            return torch.float32
        dtype = self.autocast or language_model(model).dtype
        tf32 = self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return torch.float16 if tf32 and dtype == torch.float32 else dtype

    def token_noise(self, *models: Any) -> float:
        """How far rounding alone may move a token's log-probability under these models."""
        if self.wide and self.kernels.split_products:
            return SPLIT_NOISE
        return max(TOKEN_NOISE.get(self.coarsest_dtype(model), TOKEN_NOISE[torch.float32]) for model in models)

    def widened(self, model: Any) -> "Scorer":
        """The same in fp32; or this one, if the model has kernels that take only half precision."""
        wide, base = replace(self, autocast=None, wide=True), language_model(model)
        if is_listed(model) and not getattr(base, "is_quantized", False):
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

    @contextmanager
    def _precision(self, base: Any) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None))
            if self.wide:
                stack.enter_context(without_flash_attention(base))
            if self.wide and (matmul := torch.backends.cuda.matmul).fp32_precision == "tf32":
                matmul.fp32_precision = "ieee"
                stack.callback(setattr, matmul, "fp32_precision", "tf32")
            yield

    @contextmanager
    def without_adapter_casts(self, model: torch.nn.Module) -> Iterator[None]:
        """PEFT copies each LoRA layer's input to fp32, only for autocast to copy it back to the same values."""
        with ExitStack() as stack:
            for layer in filter(_is_plain_lora, model.modules() if self.autocast else []):
                stack.enter_context(attributes(layer, cast_input_dtype_enabled=False))
            yield

    def _forward(self, base: Any, inputs: _Inputs, details: bool, **kwargs: Any) -> dict[str, Tensor]:
        config, layout = base.config.get_text_config(), inputs.layout
        kwargs = {key: value for key, value in kwargs.items() if value is not None} | {"use_cache": False}
        # With gradients that is for the caller to do, as it must hold for layers that run again in the backward pass.
        with self._precision(base), nullcontext() if torch.is_grad_enabled() else self.without_adapter_casts(base):
            with attending_with(NAME, text_configs(base)) if layout else nullcontext():
                output = backbone(base)(**kwargs, **({"tree_layout": layout} if layout else {}))
            hidden = output.last_hidden_state
            if layout:
                _require_every_layer(layout, base)
                hold_through_backward(hidden, NAME, text_configs(base))
            # Prompt tuning puts virtual tokens before the real ones.
            hidden = hidden[:, -inputs.tensors["input_ids"].size(1) :].flatten(0, 1)
            head = base.get_output_embeddings()
            with align_module_device(head):
                # Read inside the wrapper's forward, and on every call: that is how ZeRO-3 knows to gather them.
                weight, bias = (x.full_tensor() if isinstance(x, DTensor) else x for x in (head.weight, head.bias))
                hidden = gather(hidden, on_device(inputs.targets.nodes, hidden.device)).to(weight.device)
                tokens = on_device(inputs.targets.tokens, weight.device)
                # A device map may leave the head on the CPU.
                fused = self.kernels.triton_head and weight.device.type == self.device.type
                score = triton_scores if fused else chunked_scores
                result = score(hidden, weight, bias, tokens, Transform.of(config), details)._asdict()
        if kwargs.get("output_router_logits") and output.router_logits:
            counts = on_device(inputs.counts, self.device).float()
            result["router_load"] = router_load(output.router_logits, counts, config.num_experts_per_tok)
        return {name: plain(values) for name, values in result.items()}

    @torch.no_grad()
    def _check_head(self, model: Any, base: Any) -> None:
        """A family without a test may do something to its logits that `Transform` does not know."""
        pack = _sample_pack()
        inputs, tokens = replace(self, pad_to_multiple_of=None)._padded_inputs(pack), pack.groups[0].sequences[0]
        results = {}

        def both(**kwargs: Any) -> Tensor:
            results["ours"] = self._forward(base, inputs, True, **kwargs)["logps"]
            with self._precision(base):
                return type(base).forward(base, **kwargs | {"use_cache": False}).logits

        with evaluating(model), replaced_forward(base, both):
            logits = model(**inputs.tensors)[0, -8:-1].float()
        own = logits.log_softmax(-1)[torch.arange(7), tokens[1:].tolist()]
        if not torch.allclose(results["ours"].to(own.device), own, rtol=0.03, atol=0.03):
            raise ValueError(
                f"{type(base).__name__} computes its logits in a way that neither this package nor TRL reproduces, so "
                "DPO would train on wrong log-probabilities. Use a model whose head is one linear layer."
            )


def _sample_pack() -> Pack:
    return Pack([Group([np.arange(3, 11, dtype=np.int32)], [np.arange(1, 8)], [(0, 0)])])


def _is_plain_lora(module: torch.nn.Module) -> bool:
    own = vars(module)
    return own.get("lora_variant") == {} and own.get("cast_input_dtype_enabled") is True


def _require_every_layer(layout: Layout, base: Any) -> None:
    if layout.calls != base.config.num_hidden_layers:
        raise RuntimeError(
            f"Only {layout.calls} of {base.config.num_hidden_layers} layers used the prefix tree, so answers could see "
            "each other. Something has replaced the model's attention: set `prefix_tree=False` in DPOConfig."
        )
