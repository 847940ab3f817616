"""Synthetic drafts whose answer is the working's result after a conversion or rounding."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from random import Random

from logitgate.gate.training.revise import faults, styles
from logitgate.gate.training.revise.pairs import (
    LETTERS,
    DraftPair,
    PairGroup,
    build_choice_pair,
    build_keep_pair,
)
from logitgate.gate.training.revise.worked_example import WorkedExample, normalize_number


@dataclass(frozen=True)
class RestatedProblem:
    """A problem whose answer, `value`, is its working's `result` in another form."""

    question: str
    steps: str
    """The working up to, and not including, the result."""
    result: str
    value: str
    """The result after conversion or rounding, as the answer states it."""
    units: tuple[str, str] = ("", "")
    """The suffixes of `result` and of `value`."""
    remark: str = ""


def build_conversion_pairs(rng: Random) -> PairGroup:
    generate = rng.choice(
        [
            _generate_percent,
            _generate_fraction,
            _generate_fraction,
            _generate_measure,
            _generate_measure,
            _generate_time,
            _generate_number_words,
        ]
    )
    return _build_pairs(generate(rng), rng)


def build_rounding_pairs(rng: Random) -> PairGroup:
    generate = rng.choice(
        [_generate_integer_rounding] * 3 + [_generate_decimal_rounding] * 2 + [_generate_estimate]
    )
    return _build_pairs(generate(rng), rng)


def _build_pairs(problem: RestatedProblem, rng: Random) -> PairGroup:
    """Return KEEP drafts with the restated answer, and pairs in the working's own form."""
    result = problem.result + problem.units[0]
    value = problem.value + problem.units[1]
    working = problem.steps + result

    def sample_formatter(body: str) -> styles.AnswerFormatter:
        format_ending = styles.sample_chat_formatter(WorkedExample("", body, problem.value), rng)
        gap = rng.choice(["\n", "\n", "\n\n"])
        return lambda answer: body + gap + format_ending(answer)

    pairs = []
    for _ in range(2):
        format_draft = sample_formatter(working + problem.remark)
        pairs.append(build_keep_pair(problem.question, format_draft(value)))
    restated_working = working + rng.choice([", so ", " -> ", ", i.e. ", " = "]) + value
    for stated, unit, body in (
        (problem.result, problem.units[0], working),
        (problem.value, problem.units[1], restated_working),
    ):
        distractors = _sample_distractors(stated, body, rng)
        if distractors:
            format_draft = sample_formatter(body)
            clean = format_draft(stated + unit)
            faulty = format_draft(distractors[0] + unit)
            pairs.append(DraftPair("restated", problem.question, clean, faulty))
    if len(distractors) > 2 and rng.random() < 0.5:
        values = rng.sample([problem.value, *distractors[:3]], 4)
        option_texts = {
            letter: option + problem.units[1]
            for letter, option in zip(LETTERS, values, strict=False)
        }
        unconverted = WorkedExample("", working + problem.remark, problem.value)
        format_choice = styles.sample_choice_formatter(unconverted, option_texts, rng)
        source = styles.append_options(problem.question, option_texts, rng)
        pairs.append(build_keep_pair(source, format_choice(LETTERS[values.index(problem.value)])))
        converted = WorkedExample("", restated_working, problem.value)
        pairs.append(build_choice_pair(converted, source, values, option_texts, rng))
    return pairs


def _sample_distractors(value: str, working: str, rng: Random) -> list[str]:
    is_latex = value.startswith("\\frac")
    if is_latex:
        value = value.removeprefix("\\frac{").removesuffix("}").replace("}{", "/")
    if not re.fullmatch(r"\d+([./]\d+)?", value):
        return []
    wrong_answers = dict.fromkeys(
        faults.sample_wrong_answer(WorkedExample("", "", value), rng) for _ in range(8)
    )
    formatted = [
        _format_latex(wrong_answer) if is_latex else wrong_answer for wrong_answer in wrong_answers
    ]
    return [wrong_answer for wrong_answer in formatted if wrong_answer not in working]


def _format_number(value: float | Fraction, decimal_places: int = 4) -> str:
    return normalize_number(f"{float(value):.{decimal_places}f}")


def _format_latex(fraction: str) -> str:
    return "\\frac{" + fraction.replace("/", "}{") + "}"


def _generate_percent(rng: Random) -> RestatedProblem:
    whole = rng.choice([8, 10, 16, 20, 25, 40, 50, 80, 125, 200, 400])
    part = rng.randint(1, whole - 1)
    noun = rng.choice(["seats", "votes", "seeds", "tiles"])
    question = rng.choice(
        [f"{part} of {whole} {noun} are taken. What percentage is that?",
         f"Express {part} as a percent of {whole}.", f"A value of {whole} drops by {part}. By how "
         "many percent did it fall?"]
    )  # fmt: skip
    share = Fraction(part, whole)
    steps = rng.choice([f"{part}/{whole} = ", f"The share is {part} ÷ {whole} = "])
    result = _format_number(share) if rng.random() < 0.75 else str(share)
    remark = rng.choice(["", "", ". Times 100 gives the percentage.", ". Now convert to percent."])
    sign = rng.choice(["%", "%", "%", " percent", ""])
    return RestatedProblem(question, steps, result, _format_number(100 * share), ("", sign), remark)


def _generate_fraction(rng: Random) -> RestatedProblem:
    denominator = rng.choice([2, 4, 5, 8, 10, 20, 3, 6])
    factor = rng.randint(1, 6)
    numerator = rng.choice([n for n in range(1, 3 * denominator) if math.gcd(n, denominator) == 1])
    a = numerator * factor
    b = denominator * factor
    simple = f"{numerator}/{denominator}"
    forms = [_format_number(numerator / denominator, 3), simple, _format_latex(simple)]
    if numerator > denominator:
        forms.append(f"{numerator // denominator} {numerator % denominator}/{denominator}")
    question = rng.choice(
        [f"Share {a} pies among {b} people. How much does each get?", f"Work out {a} over {b}.",
         f"There are {a} wins for every {b} games. Give the rate."]
    )  # fmt: skip
    result, value = rng.sample(forms, 2)
    part = rng.randint(0, a - 1)
    steps = rng.choice([f"{a} / {b} = ", f"{a} ÷ {b} = ", f"{_format_latex(f'{a}/{b}')} = "])
    if part and rng.random() < 0.4:
        terms = [f"{part}/{b}", f"{a - part}/{b}"]
        question = f"Add {' and '.join(terms)}."
        steps = " + ".join(map(_format_latex, terms) if result.startswith("\\") else terms) + " = "
    return RestatedProblem(question, steps, result, value)


MEASURES = [
    ("cm", "m", 100), ("metres", "km", 1000), ("grams", "kg", 1000), ("ml", "liters", 1000),
    ("inches", "feet", 12), ("feet", "yards", 3), ("ounces", "pounds", 16), ("mm", "cm", 10),
    ("cents", "dollars", 100), ("minutes", "hours", 60), ("seconds", "minutes", 60),
    ("hours", "days", 24), ("days", "weeks", 7), ("months", "years", 12), ("pieces", "dozen", 12),
    ("quarts", "gallons", 4), ("kg", "tonnes", 1000), ("thousand", "million", 1000),
]  # fmt: skip


def _generate_measure(rng: Random) -> RestatedProblem:
    small, large, factor = rng.choice(MEASURES)
    amount = Fraction(rng.randint(2, 24), 2 if factor % 2 == 0 else 1)
    total = int(amount * factor)
    count = rng.choice([n for n in range(1, 13) if total % n == 0][-3:])
    request = rng.choice(["How much is that in all?", "Find the total.", f"How many {large}?"])
    if rng.random() < 0.2:
        question = f"Two lots of {_format_number(amount / 2)} {large}. How many {small} is that?"
        units = f" {large}", f" {small}"
        return RestatedProblem(
            question,
            f"2 * {_format_number(amount / 2)} = ",
            _format_number(amount),
            str(total),
            units,
        )
    question = f"There are {count} lots of {total // count} {small}. {request}"
    steps = f"{count} {rng.choice('*×x')} {total // count} = "
    remark = rng.choice(["", "", "", f". There are {factor} {small} in each of the {large}."])
    unit = "" if large in request and rng.random() < 0.5 else f" {large}"
    return RestatedProblem(
        question, steps, str(total), _format_number(amount), (f" {small}", unit), remark
    )


def _generate_time(rng: Random) -> RestatedProblem:
    hours = rng.randint(1, 9)
    minutes = rng.randrange(5, 60, 5)
    if rng.random() < 0.4:
        start = rng.randint(6, 11)
        span = hours + 12 - start
        event = rng.choice(["A shift", "The drive", "A match", "Baking", "The tour"])
        question = (
            f"{event} begins at {start}:{minutes:02} and takes {span} hours. When is it over?"
        )
        steps = f"{start}:{minutes:02} + {span}{rng.choice([' h', ' hours', ':00'])} = "
        clock = f"{hours + 12}:{minutes:02}", f"{hours}:{minutes:02}"
        return RestatedProblem(question, steps, *clock, ("", rng.choice([" PM", " p.m.", "pm"])))
    total = 60 * hours + minutes
    first = rng.randrange(10, 60, 5)
    template = rng.choice(["{} h {} min", "{} hours and {} minutes", "{}:{:02}"])
    question = f"One stage takes {first} minutes and the next {total - first}. How long are both?"
    steps = f"{first} + {total - first} = "
    return RestatedProblem(
        question, steps, str(total), template.format(hours, minutes), (" minutes", "")
    )


def _generate_number_words(rng: Random) -> RestatedProblem:
    if rng.random() < 0.5:
        names = ["two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"]
        n = rng.randrange(len(names))
        subtrahend = rng.randint(1, 30)
        steps = f"{n + 2 + subtrahend} - {subtrahend} = "
        return RestatedProblem(
            f"Take {subtrahend} from {n + 2 + subtrahend}.", steps, str(n + 2), names[n]
        )
    a = rng.randint(2, 9) * 100
    b = rng.randint(11, 99) * 1000
    millions = _format_number(a * b / 10**6)
    value = rng.choice([f"{millions} million", f"{millions}M", f"{millions} x 10^6"])
    return RestatedProblem(f"Multiply {a} by {b:,}.", f"{a} * {b:,} = ", f"{a * b:,}", value)


def _generate_integer_rounding(rng: Random) -> RestatedProblem:
    size = rng.randint(3, 45)
    quotient = rng.randint(1, 24)
    total = size * quotient + rng.randint(1, size - 1)
    noun = rng.choice(["crates", "boats", "packs", "rooms", "trips", "shelves", "trays"])
    question, value, remarks = rng.choice(
        [
            (f"{noun.title()} take {size} each. How many are needed for {total}?", quotient + 1,
             ["", "", ". A part of one counts as a whole.", ", which must be rounded up.",
              f"\n{quotient} would take only {size * quotient}."]),
            (f"We gain {size} a day. On which day do we pass {total}?", quotient + 1, [""]),
            (f"{noun.title()} cost ${size} each. How many does ${total} pay for?", quotient,
             ["", "", ". Only whole ones are sold.", "\nWe round down."]),
        ]
    )  # fmt: skip
    steps = f"{total} {rng.choice('/÷')} {size} {rng.choice('==≈')} "
    result = rng.choice(
        [_format_number(total / size, 2)] * 4 + [f"{quotient} with {total % size} left over"]
    )
    unit = " days" if "day" in question else f" {noun}"
    result_unit = "" if "left" in result else unit
    units = rng.choice([("", ""), ("", unit), (result_unit, unit)])
    return RestatedProblem(question, steps, result, str(value), units, rng.choice(remarks))


def _generate_decimal_rounding(rng: Random) -> RestatedProblem:
    b = rng.choice([3, 7, 9, 11, 13, 17])
    decimal_places, instruction = rng.choice(
        [(0, ", to the nearest whole number"), (1, ", to one place"), (2, ", in dollars and cents"),
         (2, ""), (0, ", roughly"), (-1, ", to the nearest ten")]
    )  # fmt: skip
    a = b * rng.randint(12 if decimal_places < 0 else 1, 900) + rng.randint(1, b - 1)
    rounded = f"{round(Decimal(a) / b, decimal_places):f}"
    result = _format_number(a / b, rng.randint(3, 5)) + rng.choice(["", "", "..."])
    return RestatedProblem(f"Divide {a} by {b}{instruction}.", f"{a} / {b} = ", result, rounded)


def _generate_estimate(rng: Random) -> RestatedProblem:
    a = rng.randint(101, 999)
    b = rng.randint(11, 99)
    decimal_places, name = rng.choice([(-2, "hundred"), (-3, "thousand")])
    question = rng.choice([f"Find {a} times {b} to the nearest {name}.", f"Estimate {a} x {b}."])
    separator = rng.choice(["", ","])
    qualifier = rng.choice(["", "", "about ", "roughly "])
    result, rounded = (format(n, separator) for n in (a * b, round(a * b, decimal_places)))
    return RestatedProblem(question, f"{a} * {b} = ", result, qualifier + rounded)


PAIR_BUILDERS: dict[str, Callable[[Random], PairGroup]] = {
    "conversion": build_conversion_pairs,
    "rounding": build_rounding_pairs,
}
