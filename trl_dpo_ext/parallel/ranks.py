"""The ranks of a job."""

import os
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import trl
from accelerate import Accelerator

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    size: int = 1
    writes_files: bool = True  # One rank on each machine, since machines need not share a disk.

    def gather(self, value: T) -> list[T]:
        """Every rank's value. All ranks must call this together."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        torch.distributed.all_gather_object(values, value)
        return values


def check_launch(accelerator: Accelerator, args: trl.DPOConfig) -> None:
    """Refuse a launch that is not what the user asked for."""
    launched = int(os.environ.get("WORLD_SIZE", 1))
    if launched > 1 and not (torch.distributed.is_initialized() and accelerator.num_processes == launched):
        raise RuntimeError(
            f"{launched} processes were launched but are not connected, so each would train a model of its own. On "
            "CPU, set `use_cpu=True` and `ddp_backend='gloo'` in DPOConfig."
        )
    asked = {
        "DEEPSPEED": args.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true",
        "FSDP": args.fsdp or os.environ.get("ACCELERATE_USE_FSDP") == "true",
    }
    for kind in (kind for kind, wanted in asked.items() if wanted and accelerator.distributed_type != kind):
        raise RuntimeError(
            f"{kind} was asked for, but accelerate set up {accelerator.distributed_type.value}, so nothing would be "
            "sharded. FSDP needs GPUs; DeepSpeed on CPU needs `use_cpu: false` in the accelerate config."
        )
    parallel = accelerator.parallelism_config
    if parallel is not None and max(parallel.tp_size, parallel.cp_size, parallel.sp_size) > 1:
        raise NotImplementedError("Tensor, context and sequence parallelism are not supported. Use ZeRO-3 or FSDP2.")
