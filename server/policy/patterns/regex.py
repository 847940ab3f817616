"""RE2 regexes, and partial matching, which RE2 lacks."""

import re

import re2

_MAX_MEMORY_BYTES = 64 * 2**20

_SYNTAX_ELEMENT = re.compile(
    r"""
      (?P<group> \( (?: \?P?<\w+> )? (?!\?) )
    | (?P<operator> \(\?[a-zA-Z-]*[:)] | [|)*+?] | \{\d+(?:,\d*)?\} )
    | \\Q (?P<quoted> .*? ) (?: \\E | \Z )
    | \[ \^? \]? (?: \[:\^?[a-z]+:\] | \\. | [^\]] )* \]
    | \\ (?: [pPx]\{[^}]*\} | [pP]. | x.. | [0-7]{1,3} | . )
    | .
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)

type Regex = re2._Regexp[str]


def compile_regex(source: str) -> Regex:
    """Raise ValueError, with RE2's message, if `source` is invalid."""
    options = re2.Options()
    options.log_errors, options.never_capture, options.max_mem = False, True, _MAX_MEMORY_BYTES
    try:
        return re2.compile(source, options)
    except re2.error as error:
        message = error.args[0]
        raise ValueError(message.decode() if isinstance(message, bytes) else message) from None


def build_partial_source(source: str) -> str:
    """Return a regex in which every atom of the valid regex `source` also matches the text's end.

    A match of it that stops before the end of the text is a match of `source`, whatever is
    appended. A match that reaches the end starts at the first offset that is still undecided.
    """
    return f"(?:{_SYNTAX_ELEMENT.sub(_rewrite_element, source)})"


def _rewrite_element(element: re.Match[str]) -> str:
    if element["group"]:
        return "(?:"
    if element["operator"]:
        return element[0]
    if element["quoted"] is not None:
        return "".join(rf"(?:\x{{{ord(character):x}}}|\z)" for character in element["quoted"])
    if element[0] == r"\C":
        raise ValueError(r"\C is not supported, because it can match part of a character")
    return rf"(?:{element[0]}|\z)"
