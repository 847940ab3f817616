"""The built-in detectors. Each is an RE2 regex for candidates, and a check of each candidate."""

import itertools
import re
import string
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import phonenumbers
from stdnum import iban, luhn, numdb
from stdnum.us import ssn

from logitgate.server.config.patterns import PatternConfig
from logitgate.server.policy.patterns import secrets
from logitgate.server.policy.patterns.matches import CONTEXT_LENGTH, Span

type CandidateCheck = Callable[[str, str], Iterable[Span]]

_DIGIT = r"\p{Nd}"
_SEPARATORS = r"\p{Zs}\p{Pd}"
# A tool result is often JSON or a URL, where an escape that ends in a letter or digit is a space.
_ESCAPE = r"\\[bfnrt]|\\u[0-9a-fA-F]{4}|%20"
_ANY_START = f"(?:{_ESCAPE})?"
# RE2's \b is ASCII, so a letter of another script is a boundary.
_WORD_START = rf"(?:{_ESCAPE}|_|\b)"
_LEADING_ESCAPE = re.compile(f"(?:{_ESCAPE})?")
_DIGITS = re.compile("[0-9]+")

_CARD_NUMBER = re.compile(
    r"""
      4 (?: \d{12} | \d{15} | \d{18} )                              # Visa
    | (?: 5[1-5]\d | 22[2-9] | 2[3-6]\d | 27[0-2] ) \d{13}          # Mastercard
    | 3[47] \d{13}                                                  # American Express
    | 3 (?: 0[0-5] | [689]\d ) (?: \d{11} | \d{13} )                # Diners Club
    | (?: 35\d\d | 5[06-8]\d\d | 6\d{3} | 8[12]\d\d | 220[0-4] ) \d{12,15}  # JCB, Maestro, ...
    """,
    re.VERBOSE,
)
_CARD_LAYOUTS = (
    (4, 4, 4, 4, 3), (4, 4, 4, 4), (4, 4, 4, 3), (4, 4, 4, 2), (4, 4, 4, 1), (4, 6, 5), (4, 6, 4),
    (6, 13), (8, 8), *((length,) for length in range(13, 20)),
)  # fmt: skip
_FRACTION_OR_HASH_START = re.compile(r"[0-9](?:\.|[a-fA-F]{1,6})\Z")
_HASH_END = re.compile(r"[a-fA-F][0-9]\Z")
_IMAGE_DENSITY = re.compile(r"@[0-9.]+x\.[a-z]+\Z")
_INTERNATIONAL_PHONE = re.compile(r"\+[ (]?[0-9][0-9 ().-]{6,28}")
_NORTH_AMERICAN_PHONE = re.compile(
    r"(?<![0-9])(?:1[ .-]?)?(?:\([2-9][0-9]{2}\) ?|[2-9][0-9]{2}[ .-])"
    r"[0-9]{3}[ .-][0-9]{4}(?![0-9])"
)
_DATE = re.compile(r"\b(?:(?:19|20)\d\d-[01]\d-[0-3]\d|[0-3]\d[.-][0-3]\d[.-](?:19|20)\d\d)\b")
_PHONE_KEYWORD = re.compile(r"(?i:phone|\btel\b|\bcall|mobile|\bcell|\bfax\b|whatsapp)[^0-9]*\Z")
_SSN = re.compile(r"(?<![0-9])(?<![0-9]-)[0-9]{3}([ .-])[0-9]{2}\1[0-9]{4}(?!-?[0-9])")
_SSN_KEYWORD = re.compile(r"(?i:ssn|social.security)[^0-9]*\Z")
_SECRET_NAME = re.compile("|".join(name for name, _ in secrets.NAMED_FORMS.values()) + "|_?")
_PLACEHOLDER = re.compile(r"(?i:[-_](?:x{8,}|your[-_].*))\Z")


@dataclass(frozen=True)
class Detector:
    """Finds one kind of value."""

    source: str
    """The regex of candidates."""
    check: CandidateCheck | None = None
    """Takes a candidate and the text before it, and returns the spans of the values in it."""
    prefix_source: str | None = None
    """A small regex that matches the start of every candidate, where `source` is large.

    RE2 builds its automaton lazily, and each new state of a large partial regex is expensive.
    """

    def find_values(self, text: str, start: int, stop: int) -> list[Span]:
        """Return the values in the candidate `text[start:stop]`, as spans of `text`."""
        if not self.check:
            return [(start, stop)]
        escape = _LEADING_ESCAPE.match(text, start, stop)
        value_start = escape.end() if escape else start
        before = text[max(0, start - CONTEXT_LENGTH) : start] + " " * (value_start > start)
        spans = self.check(_normalize_text(text[value_start:stop]), _normalize_text(before))
        return [(value_start + left, value_start + right) for left, right in spans]


def build_detector(config: PatternConfig) -> Detector:
    """Raise ValueError if `config.regions` has an unknown country."""
    number_run = f"{_DIGIT}(?:[{_SEPARATORS}.]?{_DIGIT})"
    match config.detector:
        case None:
            return Detector(config.regex or "")
        case "card":
            return Detector(
                f"{_ANY_START}{number_run}{{12,}}(?:[a-fA-F]{{1,6}}[0-9])?", _find_cards
            )
        case "iban":
            return _build_iban_detector()
        case "email":
            local_part = r"[\p{Latin}0-9][\p{Latin}0-9._%+'-]*"
            domain = r"(?:[\p{Latin}0-9-]+\.)+(?:xn--[a-z0-9-]+|\p{Latin}{2,})"
            return Detector(f"{_ANY_START}{local_part}[@＠]{domain}", _find_email)
        case "phone":
            if unknown := set(config.regions) - phonenumbers.SUPPORTED_REGIONS:
                raise ValueError(f"regions has the unknown country code {min(unknown)}")
            source = rf"(?:[+＋] ?)?\(?{_DIGIT}(?:[{_SEPARATORS}.()]{{0,3}}{_DIGIT}){{6,}}"
            return Detector(_ANY_START + source, partial(_find_phones, tuple(config.regions)))
        case "us_ssn":
            return Detector(f"{_ANY_START}{number_run}{{8,}}", _find_ssns)
        case "secret":
            return _build_secret_detector()


@cache
def _build_iban_detector() -> Detector:
    """The regex has each country's exact length, so that it includes no following word."""
    registry, countries_by_length = numdb.get("iban"), defaultdict(list)
    for letters in itertools.product(string.ascii_uppercase, repeat=2):
        country, properties = registry.info("".join(letters))[0]
        if "bban" in properties:
            countries_by_length[sum(map(int, _DIGITS.findall(properties["bban"])))].append(country)
    alternatives = [
        f"(?:{'|'.join(countries)}) ?[0-9]{{2}}(?:[{_SEPARATORS}]?[A-Z0-9]){{{length}}}"
        for length, countries in countries_by_length.items()
    ]
    all_countries = sorted(itertools.chain(*countries_by_length.values()))
    prefix_source = f"{_WORD_START}(?i:{'|'.join(all_countries)}) ?[0-9]{{2}}"
    return Detector(f"{_WORD_START}(?i:{'|'.join(alternatives)})", _find_iban, prefix_source)


def _build_secret_detector() -> Detector:
    def join_forms(format_form: Callable[[tuple[str, str]], str]) -> str:
        word_forms = "|".join(map(format_form, secrets.WORD_FORMS.values()))
        other_forms = [*secrets.DISTINCT_FORMS.values(), *secrets.NAMED_FORMS.values()]
        return "|".join([*map(format_form, other_forms), f"{_WORD_START}(?:{word_forms})"])

    return Detector(join_forms("".join), _find_secret, join_forms(lambda form: form[0]))


def _normalize_text(text: str) -> str:
    """Return `text`, at the same length, with ASCII digits, spaces, dashes and plus signs."""
    return text if text.isascii() else "".join(map(_normalize_character, text))


def _normalize_character(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Nd":
        return str(unicodedata.digit(character))
    return {"Zs": " ", "Pd": "-"}.get(category, "+" if character == "＋" else character)


def _find_cards(candidate: str, before: str) -> Iterator[Span]:
    """A number may be followed or preceded by others, such as an expiry date."""
    groups = list(_DIGITS.finditer(candidate))
    if _HASH_END.search(candidate):
        del groups[-2:]
    lengths = tuple(len(group[0]) for group in groups)
    for index, first in enumerate(groups):
        if lengths[index] < 4:
            continue
        preceding = before + candidate[max(0, first.start() - CONTEXT_LENGTH) : first.start()]
        if lengths[index] > 4 and _FRACTION_OR_HASH_START.search(preceding):
            continue
        for layout in _CARD_LAYOUTS:
            if lengths[index : index + len(layout)] == layout:
                window = groups[index : index + len(layout)]
                number = "".join(group[0] for group in window)
                if _CARD_NUMBER.fullmatch(number) and luhn.is_valid(number):
                    yield first.start(), window[-1].end()
                    break


def _find_iban(candidate: str, before: str) -> Iterator[Span]:
    number = candidate.removeprefix("_")
    if iban.is_valid(number, check_country=False):
        yield len(candidate) - len(number), len(candidate)


def _find_email(candidate: str, before: str) -> Iterator[Span]:
    if not _IMAGE_DENSITY.search(candidate):
        yield 0, len(candidate)


def _find_phones(regions: Sequence[str], candidate: str, before: str) -> Iterator[Span]:
    if international := _INTERNATIONAL_PHONE.match(candidate):
        yield from _find_international_phone(international[0])
    has_keyword = _PHONE_KEYWORD.search(before)
    candidate = _DATE.sub(lambda date: "\n" * len(date[0]), candidate)
    for region in regions:
        if phonenumbers.country_code_for_region(region) == 1:
            yield from (match.span() for match in _NORTH_AMERICAN_PHONE.finditer(candidate))
            # Almost any ten digits are valid there, so another layout needs the keyword.
            if not has_keyword:
                continue
        for match in phonenumbers.PhoneNumberMatcher(candidate, region):
            # Many ids, timestamps and decimals are valid as national numbers.
            is_formatted = not match.raw_string.replace(".", "", 1).isdigit()
            if is_formatted or has_keyword:
                yield match.start, match.end


def _find_international_phone(text: str) -> Iterator[Span]:
    """Yield the longest prefix of `text` that has a possible length for its country code."""
    for group in reversed(list(_DIGITS.finditer(text))):
        try:
            number = phonenumbers.parse(text[: group.end()])
        except phonenumbers.NumberParseException:
            continue
        reason = phonenumbers.is_possible_number_with_reason(number)
        if reason == phonenumbers.ValidationResult.IS_POSSIBLE:
            yield 0, group.end()
            return


def _find_ssns(candidate: str, before: str) -> Iterator[Span]:
    spans = [match.span() for match in _SSN.finditer(candidate)]
    first_group = _DIGITS.match(candidate)
    if first_group and _SSN_KEYWORD.search(before):
        spans.append(first_group.span())
    for start, stop in spans:
        if ssn.is_valid("".join(_DIGITS.findall(candidate, start, stop))):
            yield start, stop


def _find_secret(candidate: str, before: str) -> Iterator[Span]:
    name = _SECRET_NAME.match(candidate)
    if candidate.startswith("-----") or not _PLACEHOLDER.search(candidate):
        yield name.end() if name else 0, len(candidate)
