"""`DPOConfig` and `RewardConfig`."""

import inspect
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import torch
import trl
from transformers import TrainingArguments
from transformers.utils import is_torch_xla_available

from .compat.releases import BothCheckpointingNames, checkpointing_of, set_checkpointing
from .engine import kernels
from .legacy import refuse_unknown_options
from .notices import notify

REF_SHARDINGS = ("zero3", "offload", "none")
ORDERS = ("random", "sequential", "group_by_length", "batch_rebalance", "group_by_prompt")
LOWER_IS_BETTER = ("bt/nll", "bt/brier", "bt/ece", "bt/chosen_fell", "bt/tie_rate")
# `activation_checkpointing` when it is left to us. Trainer reads it as true, and a copy of the config keeps it.
AS_NEEDED = "auto"
if TYPE_CHECKING:
    from transformers import TrainingArguments as _Arguments
else:  # A dataclass takes all defaults from its first base, and TRL's must win over Trainer's.
    _Arguments = object


@dataclass
class PackedConfig(BothCheckpointingNames, _Arguments):
    """What both trainers add to TRL's options.

    Unless `activation_checkpointing` is set, it becomes "auto": a pack recomputes only as many layers as it must.
    """

    prefix_tree: bool = field(
        default=True,
        metadata={"help": "Share prefixes wherever that is exact. False uses the padded layout for every model."},
    )
    max_pack_tokens: int | None = field(
        default=None,
        metadata={
            "help": "At most this many tokens in a forward pass, or one sequence. By default, from the free memory."
        },
    )
    train_sampling_strategy: str = field(
        default="random",
        metadata={
            "help": "The order of rows. 'group_by_prompt' keeps those of a prompt in one step.",
            "choices": ORDERS,
        },
    )

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        known = inspect.signature(cls.__init__).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in known.values()):  # As a subclass's own may have.
            refuse_unknown_options(kwargs, known)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        asked = checkpointing_of(self)
        if asked == AS_NEEDED and isinstance(self.gradient_checkpointing, bool):
            asked = self.gradient_checkpointing  # A copy that was given the older name.
        set_checkpointing(self, AS_NEEDED if asked is None else asked)
        if self.greater_is_better is None and (self.metric_for_best_model or "").endswith(LOWER_IS_BETTER):
            self.greater_is_better: bool | None = False
        if not (self.use_cpu or torch.accelerator.is_available() or is_torch_xla_available()):
            notify("no GPU was found, so this runs on the CPU.")
            self.use_cpu: bool = True
        avoid_emulated_bf16(self)
        super().__post_init__()
        if self.use_cpu and self.deepspeed_plugin is not None and torch.distributed.is_initialized():
            import deepspeed

            deepspeed.init_distributed("gloo")  # Accelerate does this only on GPUs, and sharded loading needs it.


@dataclass
class DPOConfig(PackedConfig, trl.DPOConfig):
    """Every option of `trl.DPOConfig`, those of `PackedConfig`, and these."""

    simpo_gamma: float = field(default=0.5, metadata={"help": "The margin of rewards that 'simpo' aims for."})
    dpop_lambda: float = field(
        default=50.0, metadata={"help": "How hard 'dpop' holds a chosen answer at its reference log-probability."}
    )
    ref_store: str | None = field(
        default=None,
        metadata={"help": "The folder for reference scores, or 'off'. By default, under the Hugging Face cache."},
    )
    ref_sharding: str = field(
        default="zero3",
        metadata={
            "help": "Under DeepSpeed: shard the reference ('zero3'), keep its shards in host memory ('offload'), or "
            "keep it whole on every rank ('none', for stages up to 2).",
            "choices": REF_SHARDINGS,
        },
    )


@dataclass
class RewardConfig(PackedConfig, trl.RewardConfig):
    """Every option of `trl.RewardConfig`, and those of `PackedConfig`."""


def option(args: TrainingArguments, name: str) -> Any:
    """An option that this config may lack, as one of TRL's own or a reward model's does. It is then at its default."""
    return getattr(args, name, getattr(DPOConfig, name))


def avoid_emulated_bf16(args: TrainingArguments) -> None:
    """On a GPU without bf16, such as a T4 or a V100, train in fp16."""
    device = None if args.use_cpu else torch.accelerator.current_accelerator(check_available=True)
    if device is None or args.fp16 or args.bf16 is False or kernels.offered_by(device).bf16:
        return
    notify("this GPU has no bf16, so training uses fp16.")
    args.bf16, args.fp16, args.mixed_precision = False, True, "fp16"
