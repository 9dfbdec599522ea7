"""Keys made of content: the same for equal models, however they were loaded or sharded."""

import importlib.metadata
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash
from transformers import PreTrainedConfig

from ..compat.sharded import local_part
from ..compat.wrappers import ADAPTER_SWITCHES, NAME_SETTING
from ..parallel.shards import gathered
from ..types import AdapterConfig, Options

# Settings that cannot change a log-probability. Anything else in a config counts.
HARMLESS = frozenset(
    {
        NAME_SETTING, "architectures", "transformers_version", "use_cache", "dtype", "pad_token_id", "bos_token_id",
        "eos_token_id", "output_router_logits", "router_aux_loss_coef",
        "base_model_name_or_path", "inference_mode", "revision", "auto_mapping", "peft_version", "lora_dropout",
    }
)  # fmt: skip
# The release that last changed what a score means. Raising it leaves all stored scores unused.
SCORING_VERSION = "0.1.0"
HASHING_THREADS = 4  # Each holds one weight in host memory.
UNREADABLE = "unreadable"  # Offloaded weights, and state that is no tensor.


def as_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=lambda x: sorted(x) if isinstance(x, set) else str(x))
    return xxhash.xxh3_128_hexdigest(text.encode())


def _tensor_digest(tensor: object) -> str:
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
        return UNREADABLE
    if hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "full_tensor"):  # Quantized tensor subclasses.
        return digest([_tensor_digest(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]])
    with gathered(tensor) as full:
        return f"{full.dtype}{tuple(full.shape)}{xxhash.xxh3_128_hexdigest(as_bytes(full))}"


def tensor_digests(tensors: Iterable[tuple[str, object]]) -> dict[str, str]:
    """Sharded weights are gathered one at a time, so all ranks must call this together."""
    named = dict(tensors)
    distinct = {id(tensor): tensor for tensor in named.values()}
    sharded = any(isinstance(tensor, torch.Tensor) and local_part(tensor) is not tensor for tensor in distinct.values())
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        digests = dict(zip(distinct, (map if sharded else pool.map)(_tensor_digest, distinct.values()), strict=True))
    return {name: digests[id(tensor)] for name, tensor in named.items()}


def settings(config: PreTrainedConfig | AdapterConfig) -> Options:
    def relevant(values: Options) -> Options:
        kept = {str(key): value for key, value in values.items() if key not in HARMLESS}
        return {key: relevant(value) if isinstance(value, dict) else value for key, value in kept.items()}

    return relevant(config.to_dict())


def structure(model: torch.nn.Module, leave_out: Iterable[str] = ()) -> list[object]:
    """What decides the output beside weights and config: module classes, buffers, and adapter scales and switches."""
    skipped = tuple(leave_out)
    modules = [(name, m) for name, m in model.named_modules() if not set(name.split(".")) & set(skipped)]
    return [
        [(name, type(module).__qualname__) for name, module in modules],
        [] if skipped else [[module.__dict__.get(switch) for switch in ADAPTER_SWITCHES] for _, module in modules],
        tensor_digests(model.named_buffers()),
        [SCORING_VERSION, *map(importlib.metadata.version, ("torch", "transformers"))],
    ]
