"""Keys for the cache of `datasets`."""

from typing import TYPE_CHECKING

from datasets import Dataset

if TYPE_CHECKING:  # Reading a file should not wait for transformers.
    from transformers import TokenizersBackend


def fingerprint_of(dataset: Dataset) -> str:
    return dataset._fingerprint


def tokenizer_state(tokenizer: "TokenizersBackend") -> object:
    """All that decides its tokens, in a form that is quick to hash."""
    skipped = ("_tokenizer", "_vocab", "_merges", "deprecation_warnings")
    settings = {name: value for name, value in vars(tokenizer).items() if name not in skipped}
    return type(tokenizer), tokenizer.backend_tokenizer.to_str(), settings
