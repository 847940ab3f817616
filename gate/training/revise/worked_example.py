"""Worked examples, and the parsing of the numbers in them."""

import re
from dataclasses import dataclass, replace
from decimal import Decimal

# 1,200 or 0.75 or -5, but not the minus of a subtraction.
NUMBER = re.compile(r"(?:(?<![\w)] )(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
# A period after a single digit is a step number, not the end of a sentence.
_SENTENCE_GAP = re.compile(r"(?<=[.!?])(?<!\s\d\.)(?<!^\d\.) +(?=[A-Z])|\s*\n\s*")
_NOT_UNITS = re.compile(
    r"(in|to|of|for|on|at|as|so|is|was|and|or|the|a|an|per|each|left|more|less|fewer|total|"
    r"because|which|after|from|altogether|by|with|that|this|if|when|he|she|they|x)\Z"
)


@dataclass(frozen=True)
class WorkedExample:
    """A question, its working without the final statement, and its answer."""

    question: str
    working: str
    answer: str
    distractors: tuple[str, ...] = ()
    """Wrong answers, for a problem whose answer is not a number."""

    @property
    def conclusion(self) -> str:
        return self.working.rpartition("\n")[2]

    def keep_last_steps(self, step_count: int) -> "WorkedExample":
        """Return a copy with the question's last sentence and the last `step_count` steps."""
        question = self.question[find_sentence_starts(self.question)[-1] :]
        step_starts = find_sentence_starts(self.working)[-step_count:]
        working = self.working[step_starts[0] :]
        return replace(self, question=question, working=working)

    @property
    def answer_match(self) -> re.Match[str] | None:
        """The last occurrence of the answer in `conclusion`, if any."""
        matches = [
            match
            for match in NUMBER.finditer(self.conclusion)
            if normalize_number(match[0]) == self.answer
        ]
        return matches[-1] if matches else None

    @property
    def has_trailing_equation(self) -> bool:
        """Whether an equation follows the answer, as when the data set's last step has a typo."""
        return bool(self.answer_match and "=" in self.conclusion[self.answer_match.end() :])

    @property
    def affixes(self) -> tuple[str, str]:
        """The currency before the answer and the unit after it, as written in the working."""
        match = self.answer_match
        if not match:
            return "", ""
        currency = re.search(r"(\$|Rs\. ?|£|€)\Z", self.conclusion[: match.start()])
        unit = re.match(r"%| ([a-z][a-z/]*)\b", self.conclusion[match.end() :])
        if currency:
            return currency[0], ""
        if unit and not _NOT_UNITS.match(unit[1] or ""):
            return "", unit[0]
        return "", ""

    def replace_result(self, value: str, *, separators: bool = False) -> "WorkedExample":
        """Return a copy with the result `value`, or `self` unless the answer occurs just once."""
        if NUMBER.fullmatch(self.answer):
            spans = [
                match.span()
                for match in NUMBER.finditer(self.working)
                if normalize_number(match[0]) == self.answer
            ]
        else:
            spans = [match.span() for match in re.finditer(re.escape(self.answer), self.working)]
        if len(spans) != 1:
            return self
        ((start, stop),) = spans
        separated = separators or "," in self.working[start:stop]
        formatted = f"{Decimal(value):,f}" if separated else value
        return WorkedExample(
            self.question, self.working[:start] + formatted + self.working[stop:], value
        )


def normalize_number(number: str) -> str:
    """Remove separators and trailing decimal zeros: `1,200.50` becomes `1200.5`."""
    number = number.replace(",", "")
    return number.rstrip("0").rstrip(".") if "." in number else number


def find_numbers(text: str) -> list[str]:
    return list(dict.fromkeys(normalize_number(number) for number in NUMBER.findall(text)))


def find_sentence_starts(text: str) -> list[int]:
    return [0, *(gap.end() for gap in _SENTENCE_GAP.finditer(text.rstrip()))]
