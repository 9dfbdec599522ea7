"""Switches the attention function of a model's text layers, which read its name from their config on every call."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, modeling_flash_attention_utils

from ..types import Options
from .patch import attributes

SETTING = "_attn_implementation_internal"


def attention_of(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def chosen_flash_attention(
    name: str,
    tensors: Sequence[Tensor],
    lengths: tuple[Tensor, Tensor, int, int],
    scale: float,
    window: int | None,
    cap: float | None,
) -> Tensor:
    """The kernel that transformers has loaded under this `attn_implementation`, on sequences of any lengths."""
    q, k, v = (x[None] for x in tensors)
    sequences: Options = dict(
        zip(("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"), lengths, strict=True)
    )
    options: Options = {"softmax_scale": scale, "sliding_window": window, "softcap": cap, "attn_implementation": name}
    return modeling_flash_attention_utils._flash_attention_forward(
        q, k, v, None, q.size(1), True, **sequences, **options
    )[0]


def text_configs(model: PreTrainedModel) -> list[PreTrainedConfig]:
    """The text config, and the copies of it in the layers that LoRA's `layer_replication` has copied."""
    text = model.config.get_text_config()
    if not any(getattr(each, "layer_replication", None) for each in getattr(model, "peft_config", {}).values()):
        return [text]
    held = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in (text, *held) if isinstance(config, type(text))}.values())


@contextmanager
def attending_with(name: str | None, configs: Sequence[PreTrainedConfig]) -> Iterator[None]:
    """With no name, each keeps its own attention, and has it again even if a backward pass inside has failed."""
    with ExitStack() as stack:
        for config in configs:
            stack.enter_context(attributes(config, **{SETTING: name or attention_of(config)}))
        yield


@contextmanager
def without_flash_attention(model: PreTrainedModel) -> Iterator[None]:
    """It has no fp32."""
    with ExitStack() as stack:
        for part in model.modules():
            if isinstance(part, PreTrainedModel) and "flash" in (attention_of(part.config) or ""):
                capped = getattr(part.config, "attn_logit_softcapping", None)
                name = "sdpa" if part._supports_sdpa and not capped else "eager"
                stack.enter_context(attending_with(name, [part.config]))
        yield


def hold_through_backward(hidden: Tensor, name: str, configs: Sequence[PreTrainedConfig], needed: object) -> None:
    """Checkpointed layers run again in the backward pass, long after the forward pass has switched back.

    `needed` lives as long as that pass can still come.
    """
    own = [attention_of(config) for config in configs]

    def switch_to(names: Sequence[str | None]) -> None:
        for config, each in zip(configs, names, strict=True):
            setattr(config, SETTING, each)

    def at_start(_: Tensor, __: object = needed) -> None:
        def at_end() -> None:
            undo()

        switch_to([name] * len(configs))
        # A backward pass that fails drops its callbacks without calling them, and that undoes the switch too.
        undo = weakref.finalize(at_end, switch_to, own)
        torch.autograd.Variable._execution_engine.queue_callback(at_end)

    if hidden.requires_grad:
        hidden.register_hook(at_start)
