"""Lets the tests run on the lowest supported releases, which lack a few things that they compare with."""

import importlib.metadata

from packaging.version import Version
from transformers import PreTrainedModel

# Each part of a test's name, and what it needs. The cause is always in that library, and not in this package.
NEEDS = {
    "test_what_a_template_drops_is_named[smollm2": ("trl", "1.21", "its copy of that template"),
    "test_padded_images_match_trl": ("trl", "1.21", "`pad_to_multiple_of` in its vision collator"),
    "test_all_of_trls_losses_are_compared": ("trl", "1.21", "its udpo"),
    "matches_trl[{'loss_type': 'udpo'}": ("trl", "1.21", "its udpo"),
    "test_every_loss_matches_trl[True-hinge": ("trl", "1.21", "a WPO that does not crash with this loss"),
    "test_every_loss_matches_trl[True-sft": ("trl", "1.21", "a WPO that does not crash with this loss"),
    "test_several_eval_sets_a_stream_among_them": ("trl", "1.21", "the name of the set in its keys"),
    "test_the_model_stays_ordinary[False-True": ("trl", "1.21", "a constructor that leaves no hook on an adapter"),
    "test_the_model_stays_ordinary[True-True": ("trl", "1.21", "a constructor that leaves no hook on an adapter"),
    "test_the_manuals_list_is_the_tables": ("transformers", "5.27", "all the types that the manual lists"),
    "test_peft_matches_trl[<lambda>-True3": ("trl", "1.21", "the right reference for PiSSA"),
    "misses_the_tree[lfm2": ("transformers", "5.27", "code for that type that runs on the tree"),
    "stays_padded[qwen4_text": ("transformers", "5.27", "that type of model"),
    "test_pixels_that_the_tree_does_not_know": ("transformers", "5.27", "a processor that cuts images into tiles"),
    "test_what_release_0_2_stored_opens": ("numpy", "2", "to read the random state that numpy 2 saved"),
}


def is_older(library, release):
    return Version(importlib.metadata.version(library)) < Version(release)


def why_skipped(test):
    for part, (library, release, what) in NEEDS.items():
        if part in test and is_older(library, release):
            return f"needs {library} {release}: {what}"
    return None


def as_named_here(settings):
    """Settings for TRL's own config."""
    if not is_older("transformers", "5.23"):
        return settings
    return {name.replace("activation_checkpointing", "gradient_checkpointing"): v for name, v in settings.items()}


if is_older("transformers", "5.23"):
    PreTrainedModel.activation_checkpointing_enable = PreTrainedModel.gradient_checkpointing_enable
    PreTrainedModel.activation_checkpointing_disable = PreTrainedModel.gradient_checkpointing_disable
