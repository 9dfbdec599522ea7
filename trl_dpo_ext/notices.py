"""One-line notices of what the package decided for the user."""

import logging
import os

logger = logging.getLogger("trl_dpo_ext")


def notify(message: str) -> None:
    """Log once for the whole job, at a level that shows without any logging set-up."""
    if os.environ.get("RANK", "0") == "0":
        logger.warning("trl_dpo_ext: %s", message)
