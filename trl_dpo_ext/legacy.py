"""Errors that name the replacement for what older tutorials use."""

import inspect
from collections.abc import Iterable

from .compat.trl import LOSS_METHOD, PRECOMPUTE_METHOD

_TO_CONFIG = ("beta", "loss_type", "label_smoothing", "max_length", "truncation_mode", "disable_dropout")
_TO_CONFIG_TOO = ("precompute_ref_log_probs", "dataset_num_proc", "model_init_kwargs")
_CUT = "set `max_length`, which cuts prompt and answer together, or shorten the texts beforehand"
_AUTOMATIC = "leave it out: the reference is the model as you hand it over, or `ref_model`"
OLD_OPTIONS = {
    **{name: f"pass it as `args=DPOConfig({name}=...)`" for name in (*_TO_CONFIG, *_TO_CONFIG_TOO)},
    **dict.fromkeys(("max_prompt_length", "max_completion_length", "max_target_length"), _CUT),
    **dict.fromkeys(("model_adapter_name", "ref_adapter_name", "force_use_ref_model"), _AUTOMATIC),
    **dict.fromkeys(("use_logits_to_keep", "use_liger_loss"), "leave it out: only scored tokens reach the head"),
    **dict.fromkeys(("padding_value", "label_pad_token_id"), "set `tokenizer.pad_token`"),
    "tokenizer": "pass `processing_class=tokenizer`",
    "rpo_alpha": "use `loss_type=['sigmoid', 'sft']` with `loss_weights=[1.0, rpo_alpha]`",
    "reference_free": "use `loss_type` 'simpo', 'orpo' or 'cpo'",
    "ref_model_init_kwargs": "load the reference yourself and pass it as `ref_model`",
    "generate_during_eval": "add `trl_dpo_ext.SampleAnswersCallback`",
    "evaluation_strategy": "use `eval_strategy`",
    "tools": "put the tools in a `tools` column",
}
_TOKENS = "give rows that hold `prompt_ids`, `chosen_ids` and `rejected_ids`"
_FORWARD = "override `concatenated_forward(model, batch)`"
OLD_HOOKS = {
    **dict.fromkeys(
        ("get_batch_loss_metrics", LOSS_METHOD), "override `dpo_loss(policy, reference)` or `compute_loss`"
    ),
    **dict.fromkeys(("concatenated_inputs", "get_batch_logps"), _FORWARD),
    **dict.fromkeys(("tokenize_row", "process_row", "build_tokenized_answer"), _TOKENS),
    **dict.fromkeys(
        ("compute_ref_log_probs", "compute_reference_log_probs", PRECOMPUTE_METHOD, "null_ref_context"),
        "pass a `ref_model`, or give the columns `ref_chosen_logps` and `ref_rejected_logps`",
    ),
    "generate_from_model_and_ref": "add `trl_dpo_ext.SampleAnswersCallback`",
    "store_metrics": "override `log`",
}


def refuse_old_options(names: Iterable[str]) -> None:
    if old := sorted(OLD_OPTIONS.keys() & set(names)):
        raise TypeError(" ".join(f"`{name}` belongs to an older TRL: {OLD_OPTIONS[name]}." for name in old))


def overrides(trainer: object, base: type, name: str) -> bool:
    return name in vars(trainer) or getattr(type(trainer), name, None) is not getattr(base, name, None)


def refuse_old_hooks(trainer: object, base: type) -> None:
    for name, remedy in OLD_HOOKS.items():
        if overrides(trainer, base, name):
            raise TypeError(f"{type(trainer).__name__} overrides `{name}`, which is never called here: {remedy}.")
    try:
        inspect.signature(trainer.dpo_loss).bind("policy", "reference")  # type: ignore[attr-defined]
    except TypeError:
        raise TypeError(
            f"{type(trainer).__name__}.dpo_loss has the signature of an older TRL. Write it as "
            "`dpo_loss(self, policy, reference)`, and return one loss for each pair."
        ) from None
