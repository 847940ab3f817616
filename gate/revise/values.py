"""Detection of the values that an edit must not split: numbers, fractions, ratios and words."""

import re

_NUMBER = r"\d+(?:,\d+)*(?:\.\d+)?"
_SIGN = r"(?:(?<![\w)] )(?<![\w)])[-−])?"
_VALUE = re.compile(
    rf"""{_SIGN}(?:
        \d*\\[dt]?frac\{{[^{{}}]*\}}\{{[^{{}}]*\}}
      | \d+\ \d+/\d+
      | {_NUMBER}(?:[/:]{_NUMBER})*
    ) | [A-Za-z]+""",
    re.VERBOSE,
)
_TRUNCATED_NUMBER = re.compile(r"\d(?:,\d{1,2}|,\d{4,}|/)\Z")


def find_interior_offsets(text: str) -> set[int]:
    """Return the character offsets in `text` that are strictly inside a value."""
    return {
        offset
        for value in _VALUE.finditer(text)
        for offset in range(value.start() + 1, value.end())
    }


def has_balanced_braces(text: str) -> bool:
    """Return whether `text` has as many opening as closing braces, as LaTeX and JSON require."""
    return text.count("{") == text.count("}")


def ends_with_truncated_number(text: str) -> bool:
    """Return whether `text` ends with an incomplete number, such as `1,12` or `3/`."""
    return bool(_TRUNCATED_NUMBER.search(text))
