"""Compares a reply's text with an expected answer."""

import re
import unicodedata
from decimal import Decimal
from typing import Literal

MatchStrictness = Literal["exact", "normalised", "contains"]
MatchMode = Literal["text", "exact", "normalised", "contains", "final", "letter"]
"""`text` does not parse numbers. A row's layout selects `final` or `letter`."""

LETTERS = "ABCDEFGHIJ"
_ARTICLES = ("a", "an", "the")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
_ANSWER_MARKER = re.compile(r"####|\\boxed|\banswer\b\**(?: is|:| =)", re.IGNORECASE)
_OPTION_LINE = re.compile(rf"^([{LETTERS}])\) (.*)$", re.MULTILINE)
_CHOICE_LETTER = re.compile(
    rf"[\s*(\[:{{]*(?:(?i:option|choice) )?([{LETTERS}])(?:[).:\]*}}]|\s*$|,)"
)


def matches_answer(text: str, expected: str, mode: MatchMode, question: str = "") -> bool:
    """Whether `text` gives `expected`. In the mode `letter`, `question` lists the options."""
    if mode == "text":
        return text.strip() == expected.strip()
    if mode == "letter":
        return _extract_choice_letter(text, dict(_OPTION_LINE.findall(question))) == expected
    if mode == "exact":
        return _equal_values(text, expected)
    actual_words = _normalize_words(text)
    expected_words = _normalize_words(expected)
    if mode == "final":
        return _equal_values(extract_final_answer(text), expected) or actual_words == expected_words
    if not expected_words:
        return _equal_values(text, expected)
    if mode == "normalised":
        return actual_words == expected_words
    word_count = len(expected_words)
    offsets = range(len(actual_words) + 1 - word_count)
    return any(actual_words[offset : offset + word_count] == expected_words for offset in offsets)


def extract_final_answer(text: str) -> str:
    """Return the first number after the last `####` or "Answer:", else the last number."""
    *before_marker, after_marker = _ANSWER_MARKER.split(text)
    numbers: list[str] = _NUMBER.findall(after_marker)
    if not numbers:
        return str(after_marker.strip())
    return numbers[0] if before_marker else numbers[-1]


def _equal_values(text: str, expected: str) -> bool:
    return _parse_value(text.strip()) == _parse_value(expected.strip())


def _parse_value(word: str) -> Decimal | str:
    """Return `word` as a number. With a leading zero it is a code, such as a postcode."""
    is_number = _NUMBER.fullmatch(word) and not re.match(r"-?0\d", word)
    return Decimal(word.replace(",", "")) if is_number else word


def _normalize_words(text: str) -> list[Decimal | str]:
    """Return the words and numbers of `text`, without letter case, punctuation or articles."""
    normalized = unicodedata.normalize("NFKC", text).casefold()
    words = re.findall(rf"{_NUMBER.pattern}(?:[/:]\d+)*|[^\W\d_]+", normalized)
    if len(words) > 1:
        words = [word for word in words if word not in _ARTICLES]
    return [_parse_value(word) for word in words]


def _extract_choice_letter(text: str, options: dict[str, str]) -> str | None:
    """Return the letter of the option that `text` names, by its letter or by its words."""
    answer = _ANSWER_MARKER.split(text)[-1]
    if match := _CHOICE_LETTER.match(answer):
        return match[1]
    words = _normalize_words(answer)
    letters = [letter for letter, option in options.items() if _normalize_words(option) == words]
    return letters[0] if len(letters) == 1 else None
