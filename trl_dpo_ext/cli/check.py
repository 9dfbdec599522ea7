"""`trl-dpo-ext check`. It needs a tokenizer and no model."""

import argparse
import json

from .inputs import importing, load_rows, split_off


def _layout(model: str, max_length: int, has_images: bool) -> tuple[bool, str]:
    """Whether a model will share prefixes, as far as its config tells, and a line that says why."""
    from transformers import AutoConfig

    from ..compat.hub import optional_file
    from ..models.families import why_batch_matters, why_config_is_padded, why_images_are_padded

    adapter = optional_file(model, "adapter_config.json")
    base = json.loads(adapter.read_text(encoding="utf-8"))["base_model_name_or_path"] if adapter else model
    try:
        config = AutoConfig.from_pretrained(base, trust_remote_code=False)
    except (OSError, ValueError):
        return False, f"Layout: unknown, since {base} has no config that transformers knows. Such a model is padded."
    reason = why_config_is_padded(config) or why_batch_matters(config.get_text_config(), max_length)
    if reason := reason or (why_images_are_padded(config) if has_images else None):
        return False, f"Layout: padded, because {reason}."
    return True, f"Layout: the prefix tree, which is proven for this config of the type {config.model_type}."


def run(options: argparse.Namespace) -> None:
    with importing():
        from transformers import AutoTokenizer

        from ..data.check import WORTHWHILE_SAVING, marked_example
        from ..data.groups import group_from_row
        from ..data.image_rows import image_columns, require_image_layout
        from ..data.prepare import Limits, prepare

    rows, held_out = load_rows(options.dataset_name, options.split, options.dataset_config, options), None
    has_images = bool(image_columns(rows.column_names))
    shares, layout = _layout(options.model_name_or_path, options.max_length, has_images)
    if has_images:
        require_image_layout(rows, rows[0], "train")
        print(f"{len(rows):,} rows with images have the right columns. Their lengths are not checked.\n{layout}")
        return
    if options.eval_fraction is not None:
        rows, held_out = split_off(rows, options)
    elif options.eval_dataset_name:
        held_out = load_rows(options.eval_dataset_name, options.eval_split, options.dataset_config, options)
    tokenizer, limits = AutoTokenizer.from_pretrained(options.model_name_or_path), Limits(options.max_length)
    dataset, found = prepare(rows, tokenizer, limits, "train")
    print(found.text(row_numbers=50, shares=shares))
    if shares and (saving := found.saving_by_prompt()) >= WORTHWHILE_SAVING:
        print(f"  --train_sampling_strategy group_by_prompt would save up to {saving:.0%} of the rest.")
    if held_out is not None:
        print(prepare(held_out, tokenizer, limits, "eval")[1].text(found, row_numbers=50, shares=shares))
    print(f"\n{layout}\n\n{found.lengths()}")
    example = group_from_row(dataset[0], options.max_length)
    print(f"\nRows count from 0. Row {example.row}, with scored tokens in [[ ]]:\n{marked_example(example, tokenizer)}")
