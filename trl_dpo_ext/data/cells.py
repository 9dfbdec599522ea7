"""Text that a spreadsheet would not leave as text."""

import re

_NOT_TEXT = re.compile(r"[\t\r]|\s*([=+\-@]|([\d.][\d.,:/%e\s-]*|true|false)$)", re.IGNORECASE)


def needs_text_mark(text: str) -> bool:
    """Whether a spreadsheet would run this as a formula, or turn it into a number, a date or a truth value."""
    return bool(_NOT_TEXT.match(text))
