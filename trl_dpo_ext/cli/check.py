"""`trl-dpo-ext check`. It needs a tokenizer and no model."""

import argparse

from .inputs import importing, load_rows, split_off


def run(options: argparse.Namespace) -> None:
    with importing():
        from transformers import AutoTokenizer

        from ..data.check import marked_example
        from ..data.groups import group_from_row
        from ..data.prepare import Limits, prepare

    rows, held_out = load_rows(options.dataset_name, options.split, options.dataset_config, options), None
    if options.eval_fraction is not None:
        rows, held_out = split_off(rows, options)
    elif options.eval_dataset_name:
        held_out = load_rows(options.eval_dataset_name, options.eval_split, options.dataset_config, options)
    tokenizer, limits = AutoTokenizer.from_pretrained(options.model_name_or_path), Limits(options.max_length)
    dataset, found = prepare(rows, tokenizer, limits, "train")
    print(found.text(row_numbers=50))
    if held_out is not None:
        print(prepare(held_out, tokenizer, limits, "eval")[1].text(found, row_numbers=50))
    print(f"\n{found.lengths()}")
    example = group_from_row(dataset[0], options.max_length)
    print(f"\nRows count from 0. Row {example.row}, with scored tokens in [[ ]]:\n{marked_example(example, tokenizer)}")
