"""What each of PEFT's methods needs. A method is listed only with a test against the model's own forward pass."""

from typing import cast

from accelerate.utils import is_peft_model
from torch.nn import Module

from ..types import AdapterConfig, PeftModel

# These change each token's activations by itself, which is what the tree needs.
TOKENWISE = frozenset({"LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "BOFT", "VERA", "LN_TUNING"})
# A new one of these changes the model at once, so the model as it was handed over is the base alone.
RANDOM_AT_FIRST = frozenset({"C3A", "UNILORA", "VBLORA"})
METHODS = TOKENWISE | RANDOM_AT_FIRST | {
    "ADAMSS", "BEFT", "CARTRIDGE", "CPT", "DEFT", "DELORA", "FOURIERFT", "FROD", "GLORA", "GRALORA", "HIRA", "HRA",
    "MISS", "OSF", "PACA", "PEANUT", "PREFIX_TUNING", "PROMPT_TUNING", "PSOFT", "PVERA", "P_TUNING", "RANDLORA", "ROAD",
    "SHIRA", "SUPERTUNING", "TINYLORA", "TRAINABLE_TOKENS", "WAVEFT",
}  # fmt: skip
_NEEDS_TASKS = "it needs a task for each row"
REFUSED = {
    "ADAPTION_PROMPT": "it holds on to the model's own forward pass, which computes every logit",
    "LILY": "it averages over the batch, so a score would depend on the other rows",
    "MULTITASK_PROMPT_TUNING": _NEEDS_TASKS,
    "POLY": _NEEDS_TASKS,
    "SHADOW": "it runs a second network around the model's own forward pass",
    "XLORA": "it runs the whole model twice, to choose among its adapters",
}
# Options of LoRA under which a token's result, or its gradient, depends on the other tokens of the pass.
ACROSS_TOKENS = ("alora_invocation_tokens", "velora_config", "monteclora_config", "arrow_config")


def as_peft(model: Module) -> PeftModel | None:
    return cast(PeftModel, model) if is_peft_model(model) else None


def adapter_configs(model: Module) -> dict[str, AdapterConfig]:
    """By the adapters' names."""
    return getattr(model, "peft_config", {})


def method_of(config: AdapterConfig) -> str:
    return getattr(config.peft_type, "value", "")


def refuse_unknown_method(config: AdapterConfig) -> None:
    if (method := method_of(config)) not in METHODS:
        cause = REFUSED.get(method, "its scores have not been tested")
        raise ValueError(f"A {method} adapter is not supported, since {cause}. Use LoRA or another method.")


def is_tokenwise(config: AdapterConfig) -> bool:
    return config.peft_type in TOKENWISE and not any(getattr(config, name, None) for name in ACROSS_TOKENS)


def passes_a_cache(model: Module) -> bool:
    """Whether an adapter hands its prefix to the layers as a cache, which a recomputed layer drops."""
    return any(config.peft_type in ("PREFIX_TUNING", "CARTRIDGE") for config in adapter_configs(model).values())


def starts_at_random(config: AdapterConfig | None) -> bool:
    """Whether a new adapter changes the model before any training."""
    inits = getattr(config, "init_lora_weights", True), getattr(config, "init_weights", True)
    return config is not None and (config.is_prompt_learning or config.peft_type in RANDOM_AT_FIRST or False in inits)
