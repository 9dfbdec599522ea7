"""Gets the policy ready for training, before and after TRL's constructor."""

from dataclasses import dataclass
from pathlib import Path

import trl
from accelerate.utils import is_peft_model
from torch.nn import Module
from transformers import AutoProcessor, BitsAndBytesConfig

from ..compat.releases import checkpointing_of, set_checkpointing
from ..compat.wrappers import language_model
from ..config import option
from ..models.adapters import as_peft, passes_a_cache, refuse_unknown_method
from ..models.dropout import dropout_rates
from ..models.families import refuse_encoder_decoder, text_config, why_images_are_padded
from ..models.load import is_adapter, load_model, prepare_model, tokenizer_home
from ..models.rewards import is_reward_model
from ..notices import notify
from ..types import AdapterConfig, Options, Processor


@dataclass(frozen=True)
class PolicyArguments:
    """What TRL's constructor gets. It cannot load an adapter's folder, so that comes loaded."""

    model: str | Module
    processor: Processor | None
    quantization: BitsAndBytesConfig | None = None
    loading: Options | None = None
    use_cache: bool = False  # Of the model's config, which TRL turns off.

    @classmethod
    def of(
        cls,
        model: str | Path | Module,
        processor: Processor | None,
        quantization: BitsAndBytesConfig | None,
        peft_config: AdapterConfig | None,
        args: trl.DPOConfig,
    ) -> "PolicyArguments":
        if peft_config is not None:
            refuse_unknown_method(peft_config)
        if isinstance(model, Module):
            if not is_reward_model(model):
                refuse_encoder_decoder(language_model(model).config)
            return cls(model, processor, quantization, args.model_init_kwargs, _uses_cache(model))
        if not is_adapter(name := str(model)):
            return cls(name, processor, quantization, args.model_init_kwargs)
        if peft_config is not None:
            raise ValueError(f"{name} is an adapter, which trains on as it is. Leave out `peft_config` (--use_peft).")
        options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
        options |= {"quantization_config": quantization} if quantization else {}
        options |= {"device_map": None} if args.world_size > 1 else {}
        adapter = load_model(name, trainable=True, **options)
        if processor is None:
            home = tokenizer_home(name, adapter)
            processor = AutoProcessor.from_pretrained(home, trust_remote_code=args.trust_remote_code)
        return cls(adapter, processor, use_cache=_uses_cache(adapter))


def _uses_cache(model: Module) -> bool:
    return bool(getattr(language_model(model).config, "use_cache", False))


def prepare_policy(model: Module, args: trl.DPOConfig, use_cache: bool, trains: bool) -> None:
    prepare_model(model)
    if passes_a_cache(model):
        if checkpointing_of(args) is True:
            raise ValueError("Prefix tuning cannot recompute layers. Set `activation_checkpointing=False`.")
        set_checkpointing(args, False)
    if use_cache:
        language_model(model).config.use_cache = True
    if trains and not any(parameter.requires_grad for parameter in model.parameters()):
        _unfreeze(model)


def _unfreeze(model: Module) -> None:
    """Merging an adapter, or loading one, leaves every weight frozen, and training would then change nothing."""
    notify(f"every weight was frozen, so the {'adapter' if is_peft_model(model) else 'whole model'} is made trainable.")
    if (adapted := as_peft(model)) is None:
        model.requires_grad_(True)
    elif adapted.active_peft_config.is_prompt_learning:
        adapted.prompt_encoder.requires_grad_(True)
    else:
        adapted.set_adapter(adapted.active_adapter)


def draws_noise(model: Module, args: trl.DPOConfig) -> bool:
    """Whether a training pass is random, token by token."""
    jitter = any(getattr(text_config(model), name, 0) for name in ("router_jitter_noise", "input_jitter_noise"))
    return jitter or (not args.disable_dropout and bool(dropout_rates(model)))


def why_padded_in_training(model: Module, args: trl.DPOConfig, has_images: bool) -> str | None:
    if not option(args, "prefix_tree"):
        return "`prefix_tree` is False"
    if has_images and (reason := why_images_are_padded(language_model(model).config)):
        return reason
    if has_images and draws_noise(model, args):
        return "dropout is on, and each copy of an image must draw its own"
    if args.neftune_noise_alpha is not None:
        return "NEFTune scales its noise by the padded length"
    return None
