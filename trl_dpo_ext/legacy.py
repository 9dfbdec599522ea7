"""Errors that name the replacement for what older tutorials use."""

import difflib
import inspect
from collections.abc import Collection, Iterable

from .compat.trl import LOSS_METHOD, PRECOMPUTE_METHOD

RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "hub_model_revision": "hub_revision",
    "no_cuda": "use_cpu",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "preprocessing_num_workers": "dataset_num_proc",
    "push_to_hub_model_id": "hub_model_id",
    "push_to_hub_token": "hub_token",
}
_CUT = "set `max_length`, which limits prompt and answer together, or shorten the texts beforehand"
_AUTOMATIC = "leave it out: the reference is the model as you hand it over, or `ref_model`"
OLD_OPTIONS = {
    **{old: f"use `{new}`" for old, new in RENAMED.items()},
    **dict.fromkeys(("max_prompt_length", "max_completion_length", "max_target_length"), _CUT),
    **dict.fromkeys(("model_adapter_name", "ref_adapter_name", "force_use_ref_model"), _AUTOMATIC),
    **dict.fromkeys(("use_logits_to_keep", "use_liger_loss"), "leave it out: only scored tokens reach the head"),
    **dict.fromkeys(("padding_value", "label_pad_token_id"), "set `tokenizer.pad_token`"),
    "tokenizer": "pass `processing_class=tokenizer`",
    "rpo_alpha": "use `loss_type=['sigmoid', 'sft']` with `loss_weights=[1.0, rpo_alpha]`",
    "cpo_alpha": "use `loss_type='cpo'` for 1; for SimPO, `loss_type=['simpo', 'sft']`, `loss_weights=[1, cpo_alpha]`",
    "reference_free": "use `loss_type` 'simpo', 'orpo' or 'cpo'",
    "ref_model_init_kwargs": "load the reference yourself and pass it as `ref_model`",
    "generate_during_eval": "add `trl_dpo_ext.SampleAnswersCallback`",
    "warmup_ratio": "give the same number as `warmup_steps`, which takes a share too",
    "torch_dtype": "use `dtype`; in Python, `model_init_kwargs={'dtype': ...}`",
    "use_flash_attention_2": "set `attn_implementation` to 'flash_attention_2'",
    "group_by_length": "set `train_sampling_strategy` to 'group_by_length'",
    "include_tokens_per_second": "use `include_num_input_tokens_seen`",
    "include_inputs_for_metrics": "set `include_for_metrics` to ['inputs']",
    "logging_dir": "set the environment variable TENSORBOARD_LOGGING_DIR",
    "overwrite_output_dir": "leave it out: only the command line has it",
    "truncation_side": "set `truncation_mode` to 'keep_start' or 'keep_end'",
    "dataset_splits": "use `dataset_train_split` and `dataset_test_split`",
    "dataset_configs": "use `dataset_config`",
    **dict.fromkeys(("dataset_mixer", "dataset_mixture"), "use `dataset_name`, or for several sets a `datasets` list"),
    **dict.fromkeys(("chat_template", "tokenizer_name_or_path"), "save that tokenizer in the model's folder"),
    **dict.fromkeys(("dispatch_batches", "split_batches"), "put it in `accelerator_config`"),
    **dict.fromkeys(
        ("save_safetensors", "is_encoder_decoder", "use_num_logits_to_keep", "use_mps_device"), "leave it out"
    ),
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


def _remedy(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, 1, cutoff=0.8)
    return OLD_OPTIONS.get(name) or (f"did you mean `{close[0]}`?" if close else "there is no such option")


def _listing(remedies: dict[str, str]) -> str:
    lines = "".join(f"\n  `{name}`: {remedy}" for name, remedy in remedies.items())
    return f"Change these options, which are unknown or belong to older releases of TRL and transformers:{lines}"


def refuse_unknown_options(names: Iterable[str], known: Collection[str], error: type[Exception] = TypeError) -> None:
    """All at once, so that a recipe is mended in one go."""
    if remedies := {name: _remedy(name, known) for name in names if name not in known}:
        raise error(_listing(remedies))


def refuse_unknown_arguments(names: Iterable[str], args: object, config: type, trls_config: type) -> None:
    """Of a trainer, whose settings go in a `config`."""
    settings = inspect.signature(config).parameters
    moved = {name: f"pass it as `args={config.__name__}({name}=...)`" for name in settings}
    remedies = {name: moved.get(name) or _remedy(name, settings) for name in names}
    if not (args is None or isinstance(args, trls_config)):
        given = type(args).__name__
        loss = {"ORPOConfig": "loss_type='orpo', ", "CPOConfig": "loss_type='cpo' or 'simpo', "}.get(given, "")
        remedies["args"] = f"build it with `{config.__name__}({loss}...)` in place of `{given}(...)`"
    if remedies:
        raise TypeError(_listing(remedies))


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
