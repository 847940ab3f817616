"""The numbers that a person wrote in a text, with their separators and currencies."""

import re
from collections.abc import Iterator

CJK = r"\u1100-\u11ff\u3041-\u30fa\u3130-\u318f\u3400-\u9fff\uac00-\ud7af\u0e01-\u0e30\u0e40-\u0e44"
"""The letters of scripts that put no space around a Latin word or a number, as a regex range."""

_MAX_NUMBER_LENGTH = 64
_SPACES = " \u00a0\u2009\u202f"
_CURRENCY_SIGN = "[$£¥€₩₪₫₹₺₽]"
_CURRENCY_CODE = (
    "(?i:usd|eur|gbp|jpy|cny|rmb|chf|cad|aud|nzd|inr|krw|sek|nok|dkk|pln|czk|brl|mxn|sgd|hkd|zar)"
)
_MULTIPLIER = "[十百千万萬亿億兆십백천만억]"
# It starts with a character class, for which `re` has a fast scan.
_DIGIT_RUN = re.compile(
    rf"[0-9](?:[0-9]{{0,2}}(?:[{_SPACES}][0-9]{{3}}(?![0-9]))++|[0-9]*+)(?:[.,'’][0-9]++)*+"
)
_FORMATS = [
    re.compile(pattern)
    for pattern in (
        r"(?P<whole>[0-9]+)(?:\.(?P<fraction>[0-9]+))?",
        r"(?P<whole>[0-9]+),(?P<fraction>[0-9]{1,2})",
        rf"(?P<whole>[1-9][0-9]*(?:[,'’{_SPACES}][0-9]{{3}})+)(?:\.(?P<fraction>[0-9]+))?",
        rf"(?P<whole>[1-9][0-9]*(?:[.'’{_SPACES}][0-9]{{3}})+),(?P<fraction>[0-9]{{1,2}})",
        r"(?P<whole>[1-9][0-9]{0,2}(?:\.[0-9]{3}){2,})(?P<fraction>)",
        # Indian grouping, as in 1,00,000.
        r"(?P<whole>[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3})(?:\.(?P<fraction>[0-9]+))?",
    )
]
# Matches at the end of the text before the digits.
_PREFIX = re.compile(
    rf"""(?<![^\W{CJK}])(?<!{_MULTIPLIER})(?<![/\\.@+−-])(?<![0-9][:,])(?<!\w['’])
    (?P<sign>[-−+]?)(?:{_CURRENCY_SIGN}|{_CURRENCY_CODE})?(?P<inner_sign>[-−]?)(?P<point>\.?)\Z""",
    re.VERBOSE,
)
_CONTINUATION = re.compile(
    rf"""(?!{_CURRENCY_CODE}\b)[^\W{CJK}]|[.@+/\\'’-][^\W{CJK}]|:[0-9]
    |\ ?{_MULTIPLIER}|\ (?i:hundred|thousand|million|billion|trillion)\b""",
    re.VERBOSE,
)
_MAX_PREFIX_LENGTH = 6


def find_numbers(text: str) -> Iterator[tuple[str, str] | None]:
    """Yield each run of digits as (written, canonical), or None if it is not a number of its own.

    The canonical form has no grouping and a decimal dot: "-1.250,50" is "-1250.50".
    """
    for run in _DIGIT_RUN.finditer(text):
        yield _parse_number(text, run) if len(run[0]) <= _MAX_NUMBER_LENGTH else None


def _parse_number(text: str, run: re.Match[str]) -> tuple[str, str] | None:
    prefix = _PREFIX.search(text, max(run.start() - _MAX_PREFIX_LENGTH, 0), run.start())
    if not prefix or _CONTINUATION.match(text, run.end()):
        return None
    digits = f"0.{run[0]}" if prefix["point"] else run[0]
    sign = "-" if prefix["sign"] in ("-", "−") or prefix["inner_sign"] else ""
    for number_format in _FORMATS:
        if match := number_format.fullmatch(digits):
            whole = re.sub("[^0-9]", "", match["whole"])
            fraction = f".{match['fraction']}" if match["fraction"] else ""
            return sign + digits, sign + whole + fraction
    return None
