"""What a model needs, from its family and its config."""

from dataclasses import dataclass, replace

from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

from ..compat.attention import attention_of
from ..compat.wrappers import language_model
from ..data.pictures import ImageTokens
from .adapters import adapter_configs, is_tokenwise, method_of
from .rewards import is_reward_model, reads_last_token
from .table import FAMILIES, UNPROVEN, Family, Images

# What mixes the tokens in each type of layer that the tree knows, beside convolutions.
LAYER_TYPES = {
    **dict.fromkeys(("full_attention", "sliding_attention"), ("attention",)),
    **dict.fromkeys(("conv", "mlp", "moe"), ()),
    "linear_attention": ("scan",),
    "hybrid": ("attention", "scan"),
}


@dataclass(frozen=True)
class Transform:
    """What a model does to the output of its last linear layer."""

    scale: float = 1.0
    softcap: float | None = None
    vocabulary: int | None = None


def _family(config: PreTrainedConfig) -> Family:
    """A multimodal class may hold any text model, and is then on the tree only if that one is too."""
    outer, text = FAMILIES.get(config.model_type, Family(UNPROVEN)), config.get_text_config()
    if text.model_type in (config.model_type, f"{config.model_type}_text") or outer.why_padded:
        return outer
    inner = FAMILIES.get(text.model_type) or FAMILIES.get(text.model_type.removesuffix("_text"), Family(UNPROVEN))
    return replace(inner, images=outer.images)


def family_of(model: Module) -> Family:
    return _family(language_model(model).config)


def layer_types(config: PreTrainedConfig) -> list[str]:
    return getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers


def untold_windows(model: Module) -> list[int | None]:
    """Each layer's window, if the layers do not tell it themselves."""
    config = text_config(model)
    if not family_of(model).window_in_mask:
        return []
    slides = not hasattr(config, "layer_types")
    return [config.sliding_window if slides or kind == "sliding_attention" else None for kind in layer_types(config)]


def image_tokens(model: Module) -> ImageTokens | None:
    """None if this model's images cannot go on the tree."""
    images = family_of(model).images
    return images and ImageTokens(language_model(model).config.image_token_id, images is Images.SEEN_WHOLE)


def decoder(model: Module) -> Module:
    """The text layers, without any tower."""
    whole = backbone(language_model(model))
    return getattr(whole, "language_model", whole)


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
    parts = backbone(language_model(model)), decoder(model)
    stock = all(type(part).__module__.startswith(("transformers.models.", "torch.distributed.")) for part in parts)
    return family_of(model).why_padded is None and stock


def has_proven_head(model: Module) -> bool:
    """A multimodal class may leave out what its text model's own class does to the logits."""
    wraps_another = language_model(model).config is not text_config(model)
    return is_listed(model) and not (wraps_another and logit_transform(model) != Transform())


def why_batch_matters(config: PreTrainedConfig, max_length: int | None) -> str | None:
    """Dynamic RoPE and LongRoPE change every position's angles once the longest one passes a threshold."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        kind = rope.get("rope_type") or ""
        if kind == "longrope" or "dynamic" in kind:
            original = rope.get("original_max_position_embeddings") if kind == "longrope" else None
            if max_length is None or max_length > (original or config.max_position_embeddings):
                return "its rotary embedding changes with the longest sequence in a batch at this `max_length`"
    return None


def why_config_is_padded(config: PreTrainedConfig) -> str | None:
    """As far as a config tells. A verdict holds for a config and not for a type, whose layers may be of any kind."""
    family, text = _family(config), config.get_text_config()
    if family.why_padded:
        kind = " with ".join(dict.fromkeys([config.model_type, text.model_type]))
        return f"the model is of the type {kind}, and {family.why_padded}"
    known = LAYER_TYPES if family.mixers else ("full_attention", "sliding_attention")
    if unproven := sorted(set(layer_types(text)) - set(known)):
        return f"the tree is not proven for this model's layers of the type {unproven[0]!r}"
    # Gemma 4's "vision" leaves text causal.
    if not getattr(text, "is_causal", True) or getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        return "the model's attention is not causal"
    return None


def why_images_are_padded(config: PreTrainedConfig) -> str | None:
    return None if _family(config).images else "the data has images, and the tree is not proven for this model's"


def why_no_tree(model: Module) -> str | None:
    """Why sharing prefixes would not be exact for this model, or None if it is."""
    config = text_config(model)
    if reason := why_config_is_padded(language_model(model).config):
        return reason
    if not is_listed(model):
        return f"{type(language_model(model)).__name__} has layers of its own, for which the tree is not proven"
    if is_reward_model(model) and not reads_last_token(model):
        return f"{type(language_model(model)).__name__} has a head of its own"
    attention = attention_of(config) or "eager"
    if attention not in ("eager", "sdpa", "flex_attention") and "flash" not in attention:
        return f"the model has its own attention function, {attention!r}"
    for adapter in adapter_configs(model).values():
        if not is_tokenwise(adapter):
            return f"this {method_of(adapter)} adapter is not known to treat each token by itself"
    return None


def head_width(model: Module) -> int:
    """Of the widest attention head's queries and keys, in a model that runs on the tree."""

    def width(config: PreTrainedConfig) -> int:
        stated = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
        return stated or config.hidden_size // config.num_attention_heads

    config = text_config(model)
    return max(width(config.per_layer_config[layer]) for layer in range(config.num_hidden_layers))
