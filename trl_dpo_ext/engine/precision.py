"""The precision that a model computes in, and how far rounding may then move a score."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from ..compat.attention import without_flash_attention
from ..compat.ops import through_onednn
from ..compat.patch import attributes
from ..compat.wrappers import language_model
from .wide import Split, Wide

# How far one token's log-probability moves when only the order of floating-point sums changes, with room to spare.
TOKEN_NOISE = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.15}
SPLIT_NOISE = 2e-4


@dataclass(frozen=True)
class Precision:
    device: torch.device
    autocast: torch.dtype | None = None
    wide: bool = False  # Computes in fp32, whatever the dtype of the weights.
    split_products: bool = False  # While `wide`, products are sums of bf16 ones; see `wide.Split`.
    onednn: bool = False  # See `Kernels`.

    def widened(self) -> "Precision":
        return replace(self, autocast=None, wide=True)

    def marked(self, value: object) -> object:
        """One of a model's inputs, which carries fp32 through the model if it is marked."""
        if not (self.wide and isinstance(value, Tensor)):
            return value
        return value.as_subclass(Split if self.split_products and not torch.is_grad_enabled() else Wide)

    def coarsest_dtype(self, model: Module) -> torch.dtype:
        """The dtype that limits this model's scores. TF32 has the mantissa of fp16."""
        if self.wide:
            return torch.float32
        dtype = self.autocast or language_model(model).dtype
        tf32 = self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return torch.float16 if tf32 and dtype == torch.float32 else dtype

    def rounds(self, *models: Module) -> bool:
        """Whether any of these models computes in less than fp32."""
        return any(self.coarsest_dtype(model) != torch.float32 for model in models)

    def token_noise(self, *models: Module) -> float:
        """How far rounding alone may move a token's log-probability under these models."""
        if self.wide and self.split_products:
            return SPLIT_NOISE
        return max(TOKEN_NOISE.get(self.coarsest_dtype(model), TOKEN_NOISE[torch.float32]) for model in models)

    @contextmanager
    def applied_to(self, model: PreTrainedModel) -> Iterator[None]:
        """For a forward pass."""
        with ExitStack() as stack:
            stack.enter_context(torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None))
            # With gradients the trainer does this, as it must hold for layers that run again in the backward pass.
            if not torch.is_grad_enabled():
                stack.enter_context(self.without_adapter_casts(model))
            if self.onednn:
                stack.enter_context(through_onednn())
            if self.wide:
                stack.enter_context(without_flash_attention(model))
                # A kernel such as Liger's writes into a new tensor, which has lost the mark.
                for module in filter(_has_foreign_forward, list(model.modules())[1:]):
                    stack.enter_context(module.register_forward_hook(lambda _, __, output: self.marked(output)))
            if self.wide and (matmul := torch.backends.cuda.matmul).fp32_precision == "tf32":
                matmul.fp32_precision = "ieee"
                stack.callback(setattr, matmul, "fp32_precision", "tf32")
            yield

    @contextmanager
    def without_adapter_casts(self, model: Module) -> Iterator[None]:
        """PEFT copies each LoRA layer's input to fp32, only for autocast to copy it back to the same values."""
        with ExitStack() as stack:
            for layer in filter(_is_plain_lora, model.modules() if self.autocast else []):
                stack.enter_context(attributes(layer, cast_input_dtype_enabled=False))
            yield


def _has_foreign_forward(module: Module) -> bool:
    return not str(getattr(module.forward, "__module__", "")).startswith(("torch.", "transformers.", "peft."))


def _is_plain_lora(module: Module) -> bool:
    own = vars(module)
    return own.get("lora_variant") == {} and own.get("cast_input_dtype_enabled") is True
