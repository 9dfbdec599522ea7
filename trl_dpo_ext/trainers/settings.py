"""Refuses settings that are wrong, and says which have nothing to act on."""

import difflib
import math
from collections.abc import Collection

import trl
from transformers import TrainingArguments

from ..compat.releases import checkpointing_of
from ..config import AS_NEEDED, LOWER_IS_BETTER, ORDERS, REF_SHARDINGS, DPOConfig, avoid_emulated_bf16, option
from ..losses import DIVERGENCES, LOSSES, own_reward
from ..notices import notify


def _one_of(name: str, value: str, known: Collection[str]) -> None:
    if value not in known:
        hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(str(value), known, 1))
        raise ValueError(f"Unknown `{name}` {value!r}.{hint} The choices are {sorted(known)}.")


def _require(args: TrainingArguments, rules: dict[str, tuple[bool, str]]) -> None:
    for name, (holds, remedy) in rules.items():
        if not holds:
            raise ValueError(f"`{name}` is {getattr(args, name)!r}, but must {remedy}.")


def validate(args: TrainingArguments) -> None:
    """For any trainer."""
    _one_of("train_sampling_strategy", args.train_sampling_strategy, ORDERS)
    cap, centering = option(args, "max_pack_tokens"), getattr(args, "center_rewards_coefficient", None)
    rules = {
        "max_pack_tokens": (cap is None or (isinstance(cap, int) and cap > 0), "be a whole number above 0, or None"),
        "activation_checkpointing": (checkpointing_of(args) in (True, False, AS_NEEDED), "be True or False"),
        "max_length": (args.max_length is None or args.max_length > 1, "be at least 2, or None"),
        "label_smoothing_factor": (not args.label_smoothing_factor, "be 0; DPO's option is `label_smoothing`"),
        "center_rewards_coefficient": (0 <= (centering or 0) < math.inf, "be 0 or more; 0.01 is usual"),
    }
    _require(args, rules)
    if "torch_dtype" in (option(args, "model_init_kwargs") or {}):
        raise ValueError("`model_init_kwargs` has `torch_dtype`, which TRL no longer reads. Name it `dtype`.")
    if args.greater_is_better and (args.metric_for_best_model or "").endswith(LOWER_IS_BETTER):
        notify(f"lower is better for {args.metric_for_best_model}, so `greater_is_better` is set to False.")
        args.greater_is_better = False
    if args.bf16_full_eval or args.fp16_full_eval:
        notify("evaluation computes in fp32. `*_full_eval` is off, as its cast would round the training away for good.")
    args.bf16_full_eval = args.fp16_full_eval = False
    if args.accelerator_config.dispatch_batches:
        notify("`dispatch_batches` is off: each rank reads its own rows, and they are then spread by cost.")
    args.accelerator_config.dispatch_batches = False
    if args.deepspeed_plugin is None:  # One of TRL's own configs has not seen to it. DeepSpeed's config is final.
        avoid_emulated_bf16(args)


def refuse_reference_metric(args: TrainingArguments) -> None:
    """In a run without a reference. Trainer would find out only at its first evaluation."""
    needs_one = (args.metric_for_best_model or "").endswith(("chosen_fell", "reference_accuracy"))
    _require(args, {"metric_for_best_model": (not needs_one, "need no reference here; 'bt/accuracy' is usual")})


def validate_dpo(args: trl.DPOConfig, own_loss: bool) -> None:
    """`own_loss`: a subclass may give options its own meaning."""
    validate(args)
    names = args.loss_type
    if "kto_pair" in names:
        raise ValueError("TRL has dropped the loss 'kto_pair'. Use 'apo_zero', which is close, or `trl.KTOTrainer`.")
    for name in names:
        _one_of("loss_type", name, LOSSES)
    if own_reward(names):
        refuse_reference_metric(args)
    _one_of("f_divergence_type", args.f_divergence_type, DIVERGENCES)
    _one_of("truncation_mode", args.truncation_mode, ("keep_start", "keep_end"))
    _one_of("ref_sharding", option(args, "ref_sharding"), REF_SHARDINGS)
    rules = {
        "loss_type": (len(names) > 0, "name at least one loss"),
        "loss_weights": (all(map(math.isfinite, args.loss_weights or [])), "be finite"),
        "beta": (0 < args.beta < math.inf, "be above 0; 0.1 is usual"),
        "label_smoothing": (0 <= args.label_smoothing < 0.5, "be at least 0 and below 0.5"),
        "ld_alpha": (args.ld_alpha is None or 0 <= args.ld_alpha <= 1, "be from 0 to 1, or None"),
        "discopop_tau": (args.discopop_tau > 0, "be above 0"),
        "simpo_gamma": (0 <= option(args, "simpo_gamma") < math.inf, "be 0 or more"),
        "dpop_lambda": (0 <= option(args, "dpop_lambda") < math.inf, "be 0 or more"),
        "ref_model_mixup_alpha": (0 <= args.ref_model_mixup_alpha <= 1, "be from 0 to 1"),
        "ref_model_sync_steps": (args.ref_model_sync_steps > 0, "be at least 1"),
        "sync_ref_model": (not (args.sync_ref_model and own_reward(names)), f"be off, as {names} has no reference"),
    }
    _require(args, rules)
    smoothed = sorted(name for name, spec in LOSSES.items() if spec.takes_smoothing)
    if args.label_smoothing and set(smoothed).isdisjoint(names) and not own_loss:
        raise ValueError(f"`label_smoothing` has no meaning for {names}. Remove it, or use one of {smoothed}.")
    for name in (name for name in names if LOSSES[name].compares_rankings and args.ld_alpha is not None):
        raise ValueError(f"`ld_alpha` is defined for pairs, and {name!r} compares whole rankings. Remove one.")
    if args.sync_ref_model and args.precompute_ref_log_probs:
        raise ValueError("`sync_ref_model` would make the scores of `precompute_ref_log_probs` stale. Turn one off.")
    if "simpo" in names and args.beta < 1:
        notify(f"`beta` is {args.beta}, and 'simpo' usually needs 2 or more, since its reward is a mean over tokens.")


def _note(idle: dict[str, tuple[object, str]]) -> None:
    for name, (applies, cause) in idle.items():
        if applies:
            notify(f"`{name}` has no effect, since {cause}.")


def note_idle_options(args: TrainingArguments, tree: bool, padding: int | str | None) -> None:
    """`padding` is `pad_to_multiple_of` as the user gave it."""
    idle: dict[str, tuple[object, str]] = {
        "fp16": (args.fp16 and args.device.type == "cpu" and not args.deepspeed_plugin, "this runs on the CPU"),
        "pad_to_multiple_of": (tree and padding not in (None, "auto"), "the tree has no padding"),
        "padding_free": (option(args, "padding_free") and not tree, "this model needs the padded layout"),
    }
    _note(idle)


def note_idle_dpo_options(args: trl.DPOConfig, has_ref_model: bool) -> None:
    def changed(name: str) -> bool:
        return option(args, name) != getattr(DPOConfig, name)

    idle: dict[str, tuple[object, str]] = {
        "precompute_ref_batch_size": (args.precompute_ref_batch_size, "rows are regrouped into packs"),
        "f_alpha_divergence_coef": (
            changed("f_alpha_divergence_coef") and args.f_divergence_type != "alpha_divergence",
            "`f_divergence_type` is not 'alpha_divergence'",
        ),
        "ref_sharding": (changed("ref_sharding") and not args.deepspeed_plugin, "DeepSpeed is off"),
    }
    for name in ("discopop_tau", "simpo_gamma", "dpop_lambda"):
        idle[name] = changed(name) and name.partition("_")[0] not in args.loss_type, "no loss uses it"
    if own_reward(args.loss_type):
        cause = "no loss needs a reference"
        idle |= {name: (changed(name), cause) for name in ("precompute_ref_log_probs", "f_divergence_type")}
        idle["ref_model"] = has_ref_model, cause
    _note(idle)
