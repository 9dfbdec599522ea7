"""The HTML report on a score table."""
