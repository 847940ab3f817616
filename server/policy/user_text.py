"""`user_said`: whether the user wrote a value whole, and not as a part of a longer one."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import batched

from logitgate.server.policy.budget import VALUE_WORK, WorkBudget
from logitgate.server.policy.conversation import extract_user_text
from logitgate.server.policy.user_numbers import CJK, find_numbers

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_EMAIL_ADDRESS = re.compile(r"[^\s@/:]++@[^\s@/:]++")
_IBAN = re.compile(r"[A-Z]{2}[0-9]{2}[A-Z0-9]{11,30}")
_NEXT_IBAN_GROUP = re.compile(r" (?=[A-Z]{0,3}[0-9])[A-Z0-9]{1,4}\b")
_PHONE_VALUE = re.compile(r"\+[0-9 ()-]{7,24}|[0-9 ()-]{10,24}")
_PHONE_RUN = re.compile(r"[+(0-9][0-9]*+(?:(?:\) ?| \(|[ .(-])[0-9]++)*+")
_CJK_LETTER = re.compile(f"[{CJK}]")

# What may come before and after a whole value. Any other ASCII character continues it.
_START_BOUNDARY = re.compile(
    r"""(?<![^\s"`(\[{<>|=])
    |(?<=')(?<!\w')
    |(?<=[,;:])(?![/\\])(?!(?<=[0-9][,:])[0-9])
    |(?<=[,;])(?=[/\\])
    |(?<=[@\#])(?<!\S[@\#])
    |(?:(?<=http://)|(?<=https://))(?![/\\])
    |(?<=\*\*)(?<!\S\*\*)""",
    re.VERBOSE,
)
_END_BOUNDARY = re.compile(
    r"""(?:\.{0,3}|[!?:]{1,3})(?:\s|\Z|["`)\]}<>|]|['’](?!\w)|[;]|,(?!(?<=[0-9],)[0-9]))
    |:[^\W0-9]
    |/["'`)\]>]?[.,;!?]?(?:\s|\Z)
    |(?<!/)\*\*[.,;:!?]?(?:\s|\Z)""",
    re.VERBOSE,
)
_DIRECTORY_END = re.compile(r"""["'`)\]>]?[.,;!?]?(?:\s|\Z)""")
_NON_ASCII_JOINERS = "’‐‑·／＼．＠＿－"
_QUOTES = {'"': '"', "'": "'", "`": "`", "“": "”", "‘": "’"}


class UserText:
    """The user's turns of a conversation, without the blocks of `unread_tags`."""

    def __init__(self, turn_texts: Sequence[str] = (), unread_tags: Sequence[str] = ()) -> None:
        self._texts, self._pending_tags = turn_texts, unread_tags
        self._length = sum(map(len, turn_texts)) + 64 * len(turn_texts)
        self._numbers: set[str | Decimal] | None = None

    def load_texts(self, budget: WorkBudget) -> Sequence[str]:
        """Return what the user wrote in each turn. The first call removes the unread blocks."""
        if self._pending_tags:
            budget.charge_work(4 * self._length)
            self._texts = [extract_user_text(text, self._pending_tags) for text in self._texts]
            self._pending_tags = ()
        return self._texts

    def contains_value(self, value: object, budget: WorkBudget) -> bool:
        budget.charge_work(2 * self._length)
        self.load_texts(budget)
        if type(value) in (int, float):
            return Decimal(repr(value)) in self._index_numbers(budget)
        if not isinstance(value, str) or not value.strip():
            return False
        budget.charge_work(16 * len(value))
        if _NUMBER.fullmatch(value):
            is_said = value in self._index_numbers(budget)
        else:
            is_said = self._contains_string(value, budget)
        return is_said or self._contains_iban(value, budget) or self._contains_phone(value, budget)

    def _index_numbers(self, budget: WorkBudget) -> set[str | Decimal]:
        """Return each number's value, and the strings that spell it."""
        if self._numbers is None:
            budget.charge_work(32 * self._length)
            numbers: set[str | Decimal] = set()
            for text in self._texts:
                for number in find_numbers(text):
                    budget.charge_work(4 * VALUE_WORK)
                    if number:
                        numbers.update(_list_number_keys(*number))
            self._numbers = numbers
        return self._numbers

    def _contains_string(self, value: str, budget: WorkBudget) -> bool:
        texts = self._texts
        if _EMAIL_ADDRESS.fullmatch(value):
            budget.charge_work(2 * self._length)
            texts = [_lower_ascii(text) for text in texts]
            value = _lower_ascii(value)
        return any(True for text in texts for _ in _find_whole(value, text, budget))

    def _contains_iban(self, value: str, budget: WorkBudget) -> bool:
        """Match an IBAN in either form: compact, or in groups of four."""
        compact = value.replace(" ", "")
        if not _IBAN.fullmatch(compact):
            return False
        grouped = " ".join("".join(group) for group in batched(compact, 4))
        return self._contains_string(compact, budget) or any(
            len(compact) % 4 or not _NEXT_IBAN_GROUP.match(text, stop)
            for text in self._texts
            for stop in _find_whole(grouped, text, budget)
        )

    def _contains_phone(self, value: str, budget: WorkBudget) -> bool:
        """Match a phone number whatever its separators."""
        if not _PHONE_VALUE.fullmatch(value):
            return False
        digits = re.sub("[^+0-9]", "", value)
        if len(digits) < (8 if value.startswith("+") else 10):
            return False
        budget.charge_work(32 * self._length)
        for text in self._texts:
            for run in _PHONE_RUN.finditer(text):
                budget.charge_work(2 * VALUE_WORK)
                # One dot is a decimal point.
                is_equal = run[0].count(".") != 1 and re.sub("[^+0-9]", "", run[0]) == digits
                if is_equal and _is_whole(text, *run.span()):
                    return True
        return False


def _lower_ascii(text: str) -> str:
    """Unlike `str.lower`, this does not turn the Kelvin sign into "k"."""
    return text.encode(errors="surrogatepass").lower().decode(errors="surrogatepass")


def _list_number_keys(written: str, canonical: str) -> list[str | Decimal]:
    keys: list[str | Decimal] = [written, canonical, re.sub(r"\.00$", "", canonical)]
    # "007" is an identifier, and not the number 7.
    return keys if re.match("-?0[0-9]", canonical) else [*keys, Decimal(canonical)]


def _find_whole(value: str, text: str, budget: WorkBudget) -> Iterator[int]:
    """Yield the end offset of each whole occurrence of `value` in `text`."""
    is_punctuation = re.search(r"[^\W_]", value) is None
    is_delimited = _is_isolated if is_punctuation else _is_whole
    start = text.find(value)
    while start >= 0:
        budget.charge_work(2 * VALUE_WORK + 4 * len(value))
        if is_delimited(text, start, start + len(value)):
            yield start + len(value)
        start = text.find(value, start + 1)


def _is_isolated(text: str, start: int, stop: int) -> bool:
    """Return whether a value such as "." or "~" is between spaces, or is all of a quotation."""
    before, after = text[max(start - 1, 0) : start], text[stop : stop + 1]
    if before in _QUOTES:
        return after == _QUOTES[before] and not text[max(start - 2, 0) : start - 1].strip()
    return not before.strip() and not after.strip()


def _is_whole(text: str, start: int, stop: int) -> bool:
    starts = _START_BOUNDARY.match(text, start) or _is_separator(text[start - 1], text[start])
    end_boundary = _DIRECTORY_END if text[stop - 1] in "/\\" else _END_BOUNDARY
    ends = end_boundary.match(text, stop) or _is_separator(text[stop], text[stop - 1])
    return bool(starts and ends)


def _is_separator(character: str, edge: str) -> bool:
    """Return whether the non-ASCII `character` ends a value whose adjacent character is `edge`."""
    if character.isascii() or character in _NON_ASCII_JOINERS:
        return False
    if _CJK_LETTER.match(character):
        return edge.isascii() and edge.isalnum()
    return unicodedata.category(character)[0] in "PS"
