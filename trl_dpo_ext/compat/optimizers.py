"""Lets fp16's loss scaler work with half-precision weights."""

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor


def _unscale(
    optimizer: torch.optim.Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
) -> dict[torch.device, Tensor]:
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    for gradient in gradients:
        gradient.mul_(inv_scale.to(gradient.device))
    largest = torch.nn.utils.get_total_norm(gradients, torch.inf).to(found_inf.device)
    return {found_inf.device: found_inf + ~largest.isfinite()}


def adopt_half_weights(accelerated: AcceleratedOptimizer) -> None:
    """Under fp16, makes accelerate call the optimizer's present `step`, and unscale gradients of any dtype."""
    if accelerated.scaler is not None:
        accelerated.__setstate__({})  # It holds on to the `step` that it saw when it was built or unpickled.
        vars(accelerated.scaler)["_unscale_grads_"] = _unscale  # The stock one refuses fp16, and on CUDA bf16 too.
