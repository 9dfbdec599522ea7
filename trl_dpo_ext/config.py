"""`DPOConfig`, and the checks of any config that the trainer is given."""

import difflib
import math
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any, Self

import torch
import trl
from transformers.utils import is_torch_xla_available

from .engine import kernels
from .legacy import refuse_old_options
from .losses import DIVERGENCES, LOSSES
from .notices import notify

REF_SHARDINGS = ("zero3", "offload", "none")
ORDERS = ("random", "sequential", "group_by_length", "batch_rebalance", "group_by_prompt")
LOWER_IS_BETTER = ("bt/nll", "bt/brier", "bt/ece", "bt/chosen_fell", "bt/tie_rate")
# `activation_checkpointing` when it is left to us. Trainer reads it as true, and a copy of the config keeps it.
AS_NEEDED = "auto"


@dataclass
class DPOConfig(trl.DPOConfig):
    """Every option of `trl.DPOConfig`, four more, and one more order of rows.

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

    train_sampling_strategy: str = field(
        default="random",
        metadata={
            "help": "The order of rows. 'group_by_prompt' keeps those of a prompt in one step.",
            "choices": ORDERS,
        },
    )

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        refuse_old_options(kwargs.keys() - {option.name for option in fields(cls)})
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if self.activation_checkpointing is None and self.gradient_checkpointing is None:
            self.activation_checkpointing: bool | str | None = AS_NEEDED
        elif self.activation_checkpointing == AS_NEEDED and isinstance(self.gradient_checkpointing, bool):
            self.activation_checkpointing = self.gradient_checkpointing  # A copy that was given the older name.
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


def option(args: trl.DPOConfig, name: str) -> Any:
    """One of our options, which a plain `trl.DPOConfig` leaves at its default."""
    return getattr(args, name, getattr(DPOConfig, name))


def avoid_emulated_bf16(args: trl.DPOConfig) -> None:
    """On a GPU without bf16, such as a T4 or a V100, train in fp16."""
    device = None if args.use_cpu else torch.accelerator.current_accelerator(check_available=True)
    if device is None or args.fp16 or args.bf16 is False or kernels.offered_by(device).bf16:
        return
    notify("this GPU has no bf16, so training uses fp16.")
    args.bf16, args.fp16, args.mixed_precision = False, True, "fp16"


def _one_of(name: str, value: str, known: Collection[str]) -> None:
    if value not in known:
        hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(str(value), known, 1))
        raise ValueError(f"Unknown `{name}` {value!r}.{hint} The choices are {sorted(known)}.")


def validate(args: trl.DPOConfig, own_loss: bool) -> None:
    """Refuse settings that are wrong or would be ignored. `own_loss`: a subclass may give options its own meaning."""
    names = args.loss_type
    for name in names:
        _one_of("loss_type", name, LOSSES)
    _one_of("f_divergence_type", args.f_divergence_type, DIVERGENCES)
    _one_of("truncation_mode", args.truncation_mode, ("keep_start", "keep_end"))
    _one_of("ref_sharding", option(args, "ref_sharding"), REF_SHARDINGS)
    _one_of("train_sampling_strategy", args.train_sampling_strategy, ORDERS)
    cap = option(args, "max_pack_tokens")
    rules = {
        "max_pack_tokens": (cap is None or (isinstance(cap, int) and cap > 0), "be a whole number above 0, or None"),
        "activation_checkpointing": (args.activation_checkpointing in (True, False, AS_NEEDED), "be True or False"),
        "loss_type": (len(names) > 0, "name at least one loss"),
        "loss_weights": (all(map(math.isfinite, args.loss_weights or [])), "be finite"),
        "beta": (0 < args.beta < math.inf, "be above 0; 0.1 is usual"),
        "label_smoothing": (0 <= args.label_smoothing < 0.5, "be at least 0 and below 0.5"),
        "ld_alpha": (args.ld_alpha is None or 0 <= args.ld_alpha <= 1, "be from 0 to 1, or None"),
        "discopop_tau": (args.discopop_tau > 0, "be above 0"),
        "max_length": (args.max_length is None or args.max_length > 1, "be at least 2, or None"),
        "ref_model_mixup_alpha": (0 <= args.ref_model_mixup_alpha <= 1, "be from 0 to 1"),
        "ref_model_sync_steps": (args.ref_model_sync_steps > 0, "be at least 1"),
        "label_smoothing_factor": (not args.label_smoothing_factor, "be 0; DPO's option is `label_smoothing`"),
    }
    for name, (holds, remedy) in rules.items():
        if not holds:
            raise ValueError(f"`{name}` is {getattr(args, name)!r}, but must {remedy}.")
    smoothed = sorted(name for name, spec in LOSSES.items() if spec.takes_smoothing)
    if args.label_smoothing and set(smoothed).isdisjoint(names) and not own_loss:
        raise ValueError(f"`label_smoothing` has no meaning for {names}. Remove it, or use one of {smoothed}.")
    for name in (name for name in names if LOSSES[name].compares_rankings and args.ld_alpha is not None):
        raise ValueError(f"`ld_alpha` is defined for pairs, and {name!r} compares whole rankings. Remove one.")
    if args.sync_ref_model and args.precompute_ref_log_probs:
        raise ValueError("`sync_ref_model` would make the scores of `precompute_ref_log_probs` stale. Turn one off.")
    if args.greater_is_better and (args.metric_for_best_model or "").endswith(LOWER_IS_BETTER):
        notify(f"lower is better for {args.metric_for_best_model}, so `greater_is_better` is set to False.")
        args.greater_is_better = False
    if args.bf16_full_eval or args.fp16_full_eval:
        notify("evaluation computes in fp32. `*_full_eval` is off, as its cast would round the training away for good.")
    args.bf16_full_eval = args.fp16_full_eval = False
    if args.accelerator_config.dispatch_batches:
        notify("`dispatch_batches` is off: each rank reads its own rows, and they are then spread by cost.")
    args.accelerator_config.dispatch_batches = False


def note_idle_options(args: trl.DPOConfig, tree: bool, padding: int | str | None) -> None:
    """Say which options have nothing to act on. `padding` is `pad_to_multiple_of` as the user gave it."""
    idle = {
        "fp16": (args.fp16 and args.device.type == "cpu" and not args.deepspeed_plugin, "this runs on the CPU"),
        "pad_to_multiple_of": (tree and padding not in (None, "auto"), "the tree has no padding"),
        "padding_free": (args.padding_free and not tree, "this model needs the padded layout"),
        "precompute_ref_batch_size": (args.precompute_ref_batch_size, "rows are regrouped into packs"),
        "f_alpha_divergence_coef": (
            args.f_alpha_divergence_coef != 0.5 and args.f_divergence_type != "alpha_divergence",
            "`f_divergence_type` is not 'alpha_divergence'",
        ),
        "discopop_tau": (args.discopop_tau != 0.05 and "discopop" not in args.loss_type, "no loss uses it"),
        "ref_sharding": (option(args, "ref_sharding") != "zero3" and not args.deepspeed_plugin, "DeepSpeed is off"),
    }
    for name, (applies, cause) in idle.items():
        if applies:
            notify(f"`{name}` has no effect, since {cause}.")
