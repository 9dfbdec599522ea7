"""Files that a model's folder, or its Hub repository, may or may not have."""

from pathlib import Path

from transformers.utils import cached_file


def optional_file(model: str | Path, file: str) -> Path | None:
    found = cached_file(
        str(model), file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return Path(found) if found else None
