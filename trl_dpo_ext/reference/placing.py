"""Takes the reference from what the user gave, and puts it on its devices."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import trl
from accelerate import Accelerator
from accelerate.utils import is_peft_model
from torch.nn import Module
from transformers import PreTrainedTokenizerBase
from trl.models import prepare_fsdp

from ..engine.rounding import HALF_DTYPES
from ..models.load import load_model, prepare_model
from ..parallel.shards import gather_by_layer, inference_engine
from ..types import Model
from .models import EarlierAdapter, SeparateModel, Source
from .scores import check_vocabulary


def reference_source(
    model: Model,
    ref_model: str | Path | Model | None,
    args: trl.DPOConfig,
    tokenizer: PreTrainedTokenizerBase,
    base_only: bool,
) -> Source:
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
    if isinstance(ref_model, str | Path):
        options = {"dtype": model.dtype, **(args.model_init_kwargs or {}), "device_map": None}
        ref_model = load_model(ref_model, **options)
    prepare_model(ref_model)
    check_vocabulary(model, ref_model, tokenizer)
    return SeparateModel(ref_model, owned=by_name)


def place_reference(source: SeparateModel, accelerator: Accelerator, sharding: str) -> None:
    """`sharding` is the option `ref_sharding`."""
    plugin = accelerator.state.deepspeed_plugin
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


def _cast_as_deepspeed_does(model: Module, accelerator: Accelerator) -> None:
    """Weights only: rotary frequencies in half precision would shift every position."""
    for parameter in model.to(accelerator.device).parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(HALF_DTYPES.get(accelerator.mixed_precision, parameter.dtype))


@contextmanager
def before_the_engine(model: Module, accelerator: Accelerator) -> Iterator[None]:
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
