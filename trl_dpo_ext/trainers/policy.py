"""Gets the policy ready for training."""

from typing import Any

from accelerate.utils import is_peft_model
from transformers import AutoProcessor

from ..compat.wrappers import language_model
from ..config import option
from ..models.adapters import passes_a_cache
from ..models.dropout import dropout_rates
from ..models.load import load_model, tokenizer_home
from ..notices import notify


def load_adapter(name: str, args: Any, quantization_config: Any, processing_class: Any) -> tuple[Any, Any]:
    """A saved adapter on its base, loaded as TRL loads a model, and the tokenizer that goes with it."""
    options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
    options |= {"quantization_config": quantization_config} if quantization_config else {}
    options |= {"device_map": None} if args.world_size > 1 else {}
    model = load_model(name, trainable=True, **options)
    if processing_class is None:
        home = tokenizer_home(name, model)
        processing_class = AutoProcessor.from_pretrained(home, trust_remote_code=args.trust_remote_code)
    return model, processing_class


def keep_prefixes(model: Any, args: Any) -> None:
    """Prefix tuning passes its prefix as a cache, which a recomputed layer drops."""
    if passes_a_cache(model):
        if args.activation_checkpointing is True:
            raise ValueError("Prefix tuning cannot recompute layers. Set `activation_checkpointing=False`.")
        args.activation_checkpointing = False


def unfreeze_if_frozen(model: Any) -> None:
    """Merging an adapter, or loading one, leaves every weight frozen, and training would then change nothing."""
    if any(parameter.requires_grad for parameter in model.parameters()):
        return
    notify(f"every weight was frozen, so the {'adapter' if is_peft_model(model) else 'whole model'} is made trainable.")
    if not is_peft_model(model):
        model.requires_grad_(True)
    elif model.active_peft_config.is_prompt_learning:
        model.prompt_encoder.requires_grad_(True)
    else:
        model.set_adapter(model.active_adapter)


def why_padded_in_training(model: Any, args: Any, vision: bool) -> str | None:
    if not option(args, "prefix_tree"):
        return "`prefix_tree` is False"
    if vision:
        return "the data has images"
    if args.neftune_noise_alpha is not None:
        return "NEFTune draws its noise for each padded sequence"
    if not args.disable_dropout and dropout_rates(model):
        return "dropout is on, and each sequence must draw its own"
    if getattr(language_model(model).config, "router_jitter_noise", 0):
        return "the router adds noise, and each sequence must draw its own"
    return None
