"""Make text that a JSON decoder produced encodable as UTF-8."""

import re

_SURROGATE = re.compile("[\ud800-\udfff]")


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate, which comes from an escape such as `\\ud800`, with U+FFFD."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
