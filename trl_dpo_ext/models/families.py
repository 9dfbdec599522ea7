"""Which models the prefix tree is exact for.

This is a list and not a numerical probe: a hybrid that leaks between branches can differ by less than sound bf16 does.
"""

from typing import Any

from ..compat.attention import attention_of
from ..compat.wrappers import language_model
from .adapters import adapter_configs, is_tokenwise

# Each has a test against one sequence at a time, at lengths past its window.
TREE_FAMILIES = frozenset(
    {
        "cohere", "deepseek_v3", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "gpt_oss", "granite", "llama",
        "mistral", "mixtral", "olmo2", "opt", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3",
    }
)  # fmt: skip


def backbone(base: Any) -> Any:
    """Everything before the head. A few models misname theirs, and then `base_model` is the model itself."""
    return base.model if base.base_model is base else base.base_model


def refuse_encoder_decoder(config: Any) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise ValueError(
            f"{config.model_type} is an encoder-decoder model, whose encoder would read the answers that it is to "
            "score. Use a decoder-only model."
        )


def is_listed(model: Any) -> bool:
    base = language_model(model)
    stock = type(backbone(base)).__module__.startswith(("transformers.models.", "torch.distributed."))
    return base.config.model_type in TREE_FAMILIES and stock


def rope_depends_on_batch(config: Any, max_length: int | None) -> bool:
    """Dynamic RoPE and LongRoPE change every position's angles once the longest one passes a threshold."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        kind = rope.get("rope_type") or ""
        if kind == "longrope" or "dynamic" in kind:
            original = rope.get("original_max_position_embeddings") if kind == "longrope" else None
            if max_length is None or max_length > (original or config.max_position_embeddings):
                return True
    return False


def why_no_tree(model: Any) -> str | None:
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
            return f"this {adapter.peft_type.value} adapter is not known to treat each token by itself"
    return None


def head_width(model: Any) -> int:
    """Of one attention head's queries and keys, in a model that runs on the tree."""
    config = language_model(model).config.get_text_config()
    stated = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
    return stated or config.hidden_size // config.num_attention_heads
