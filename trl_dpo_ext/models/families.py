"""What each type of model needs. The tree is used only for the types that a test proves it exact for.

This is a list and not a numerical probe: a hybrid that leaks between branches can differ by less than sound bf16 does.
"""

from dataclasses import dataclass

from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

from ..compat.attention import attention_of
from ..compat.wrappers import language_model
from .adapters import adapter_configs, is_tokenwise, method_of


@dataclass(frozen=True)
class Family:
    why_padded: str | None = None  # None if the tree is exact.
    multiplies_logits: bool = False  # By `logits_scaling`, which the others divide by.
    has_position_table: bool = False  # One that is no `Embedding`, and so cannot be found by its class.


UNPROVEN = "it is not among the families that the tree is proven for"
ON_THE_TREE = (
    "cohere deepseek_v3 gemma gemma2 gemma3_text gpt2 gpt_neox gpt_oss granite llama mistral mixtral olmo2 opt phi3 "
    "qwen2 qwen3 qwen3_moe smollm3"
)
FAMILIES = {
    **dict.fromkeys(ON_THE_TREE.split(), Family()),
    **dict.fromkeys(("codegen", "ctrl", "gptj"), Family(UNPROVEN, has_position_table=True)),
    "hyperclovax": Family(UNPROVEN, multiplies_logits=True),
}


@dataclass(frozen=True)
class Transform:
    """What a model does to the output of its last linear layer."""

    scale: float = 1.0
    softcap: float | None = None
    vocabulary: int | None = None


def family_of(model: Module) -> Family:
    return FAMILIES.get(language_model(model).config.model_type, Family(UNPROVEN))


def text_config(model: Module) -> PreTrainedConfig:
    return language_model(model).config.get_text_config()


def logit_transform(model: Module) -> Transform:
    config = text_config(model)

    def first(*names: str) -> float | None:
        return next((value for name in names if (value := getattr(config, name, None)) is not None), None)

    scale = first("logit_scale", "output_multiplier", "lm_head_multiplier")
    if scale is None and (factor := first("logits_scaling", "logits_mup_width_multiplier")):
        scale = factor if family_of(model).multiplies_logits else 1 / factor
    cap = first("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
    return Transform(1.0 if scale is None else scale, cap, getattr(config, "unpadded_vocab_size", None))


def backbone(base: PreTrainedModel) -> Module:
    """Everything before the head. A few models misname theirs, and then `base_model` is the model itself."""
    return base.get_submodule("model") if base.base_model is base else base.base_model


def refuse_encoder_decoder(config: PreTrainedConfig) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise ValueError(
            f"{config.model_type} is an encoder-decoder model, whose encoder would read the answers that it is to "
            "score. Use a decoder-only model."
        )


def is_listed(model: Module) -> bool:
    base = language_model(model)
    stock = type(backbone(base)).__module__.startswith(("transformers.models.", "torch.distributed."))
    return family_of(model).why_padded is None and stock


def rope_depends_on_batch(config: PreTrainedConfig, max_length: int | None) -> bool:
    """Dynamic RoPE and LongRoPE change every position's angles once the longest one passes a threshold."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        kind = rope.get("rope_type") or ""
        if kind == "longrope" or "dynamic" in kind:
            original = rope.get("original_max_position_embeddings") if kind == "longrope" else None
            if max_length is None or max_length > (original or config.max_position_embeddings):
                return True
    return False


def why_no_tree(model: Module) -> str | None:
    """Why sharing prefixes would not be exact for this model, or None if it is."""
    config = language_model(model).config
    if not is_listed(model):
        return f"{type(language_model(model)).__name__} is not among the families that the tree is proven for"
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
        return "the model's attention is not causal"
    attention = attention_of(config) or "eager"
    if attention not in ("eager", "sdpa", "flex_attention") and "flash" not in attention:
        return f"the model has its own attention function, {attention!r}"
    for adapter in adapter_configs(model).values():
        if not is_tokenwise(adapter):
            return f"this {method_of(adapter)} adapter is not known to treat each token by itself"
    return None


def head_width(model: Module) -> int:
    """Of one attention head's queries and keys, in a model that runs on the tree."""
    config = text_config(model)
    stated = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
    return stated or config.hidden_size // config.num_attention_heads
