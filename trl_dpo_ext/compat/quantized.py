"""Keeps quantized layers trainable."""

import torch


def keep_gradients_flowing(model: torch.nn.Module) -> None:
    """On a CPU with bf16, a 4-bit layer of bitsandbytes repacks itself for good in its first pass without gradients.

    From then on no gradient passes through it, and a reference's pass comes before any training.
    """
    for module in model.modules():
        if vars(module).get("support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
