"""Chooses the layout, the pack sizes and the reference for a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model
from transformers import AutoProcessor
from trl.models import prepare_fsdp

from ..config import option
from ..data.prepare import Limits
from ..engine.kernels import settle
from ..engine.scorer import Scorer
from ..models import families
from ..models.adapters import passes_a_cache
from ..models.dropout import dropout_rates
from ..models.families import language_model
from ..models.load import load_model, prepare_model, tokenizer_home
from ..notices import notify
from ..parallel.shards import gather_by_layer, inference_engine
from ..reference.models import EarlierAdapter, SeparateModel
from ..reference.scores import check_vocabulary

HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def limits_of(models: list[Any], max_length: int | None, keep_end: bool = False) -> Limits:
    positions = min(filter(None, map(families.position_limit, models)), default=None)
    return Limits(max_length, keep_end, positions, min(map(families.vocabulary_size, models)))


def why_shape_matters(models: list[Any], max_length: int | None) -> str | None:
    """Why a sequence's score depends on the rest of its micro-batch, which must then stay as TRL builds it."""
    if any(families.rope_depends_on_batch(language_model(m).config.get_text_config(), max_length) for m in models):
        return "its rotary embedding changes with the longest sequence in a batch at this `max_length`"
    return None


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


def use_tree(models: list[Any], max_length: int | None, reason: str | None = None) -> bool:
    reasons = [reason, *map(families.why_no_tree, models), why_shape_matters(models, max_length)]
    if reason := next(filter(None, reasons), None):
        notify(f"using the padded layout, because {reason}.")
    return not reason


def build_scorer(
    models: list[Any], device: torch.device, tree: bool, pad_token_id: int, precision: str = "no", engine: bool = False
) -> Scorer:
    """`precision` is accelerate's mixed precision. Autocast applies it, unless an `engine` casts the weights."""
    asked, own = HALF_DTYPES.get(precision), [language_model(model).dtype for model in models]
    kernels = settle(device, asked or own[0], families.head_width(models[0]) if tree else None)
    scorer = Scorer(device, tree, pad_token_id, None if engine else asked, kernels=kernels)
    if device.type != "cpu" or kernels.bf16 or engine or precision == "fp16":
        return scorer
    half_weights = any(dtype.itemsize == 2 for dtype in own)
    if asked or half_weights:
        notify("this CPU has no bf16 instructions, so it computes in fp32: more precise, and many times faster.")
    return replace(scorer, autocast=None, wide=half_weights)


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


def reference_source(
    model: Any, ref_model: Any, args: Any, tokenizer: Any, base_only: bool
) -> SeparateModel | EarlierAdapter:
    trained = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
    if isinstance(ref_model, torch.nn.Module) and not trained.isdisjoint(map(id, ref_model.parameters())):
        raise ValueError(
            "`ref_model` shares weights with `model`, so it would train too. Leave it out, or pass a copy."
        )
    if args.sync_ref_model and is_peft_model(model):
        raise NotImplementedError(
            "`sync_ref_model` needs full fine-tuning, as in TRL. Turn it off, or drop the adapter."
        )
    if ref_model is None:
        return EarlierAdapter(model, base_only) if is_peft_model(model) else SeparateModel.copy_of(model)
    by_name = isinstance(ref_model, str | Path)
    if by_name:
        options = {"dtype": model.dtype, **(args.model_init_kwargs or {}), "device_map": None}
        ref_model = load_model(ref_model, **options)
    prepare_model(ref_model)
    check_vocabulary(model, ref_model, tokenizer)
    return SeparateModel(ref_model, owned=by_name)


def place_reference(source: SeparateModel, accelerator: Any, args: Any) -> None:
    plugin, sharding = accelerator.state.deepspeed_plugin, option(args, "ref_sharding")
    if plugin is not None and sharding != "none":
        gather_by_layer(source.module)
        source.wrapped = inference_engine(source.module, plugin, offload=sharding == "offload")
    elif plugin is not None:
        if plugin.zero_stage == 3:
            raise ValueError("Under ZeRO-3 every model is sharded. Set `ref_sharding` to 'zero3' or 'offload'.")
        _cast_as_deepspeed_does(source.module, accelerator)
    elif accelerator.distributed_type == "FSDP":
        source.wrapped, source.owned = prepare_fsdp(source.module, accelerator), False
    elif not (getattr(source.module, "hf_device_map", None) or getattr(source.module, "is_quantized", False)):
        source.module.to(accelerator.device)


def _cast_as_deepspeed_does(model: Any, accelerator: Any) -> None:
    """Weights only: rotary frequencies in half precision would shift every position."""
    for parameter in model.to(accelerator.device).parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(HALF_DTYPES.get(accelerator.mixed_precision, parameter.dtype))


@contextmanager
def before_the_engine(model: Any, accelerator: Any) -> Iterator[None]:
    """Lets a policy run before DeepSpeed's training engine exists, and leaves nothing in that engine's way."""
    plugin = accelerator.state.deepspeed_plugin
    if plugin.zero_stage < 3:
        _cast_as_deepspeed_does(model, accelerator)
        yield
        return
    engine = inference_engine(model, plugin)
    try:
        yield
    finally:
        engine.empty_partition_cache()
        engine.destroy()
