"""Sampling of wrong answers and distractors that do not reveal the correct answer."""

import re
from decimal import Decimal
from random import Random

from logitgate.gate.training.revise.worked_example import (
    NUMBER,
    WorkedExample,
    find_numbers,
    normalize_number,
)


def sample_wrong_answer(example: WorkedExample, rng: Random) -> str:
    """Return a distractor, an intermediate value of the working, or a perturbed answer."""
    if example.distractors:
        return rng.choice(example.distractors)
    intermediate_values = _find_intermediate_values(example)
    if intermediate_values and rng.random() < 0.45:
        # The last intermediate values are the most plausible wrong answers.
        return rng.choice(intermediate_values[-3:] if rng.random() < 0.6 else intermediate_values)
    candidate = example.answer
    while candidate == example.answer:
        candidate = _perturb_answer(example.answer, rng)
    return candidate


def sample_options(example: WorkedExample, count: int, rng: Random) -> list[str]:
    """Return `count` distinct options that include the answer, at a uniformly random rank."""
    if not NUMBER.fullmatch(example.answer):
        distractors = dict.fromkeys(sample_wrong_answer(example, rng) for _ in range(60))
        chosen = [example.answer, *list(distractors)[: count - 1]]
        return rng.sample(chosen, len(chosen))

    answer = Decimal(example.answer)
    answer_rank = rng.randrange(count)
    step = _get_precision(answer) * rng.choice([1, 1, 2, 3, 5, 10])
    if 0 < answer <= answer_rank * step:
        step = _get_precision(answer)
    progression = [answer + step * (i - answer_rank) for i in range(count)]
    if rng.random() < 0.25 and (min(progression) >= 0 or min(progression) == answer):
        values = progression
    else:
        intermediate_values = [Decimal(number) for number in _find_intermediate_values(example)]
        rng.shuffle(intermediate_values)
        # Perturb intermediate values too, so that the options do not cluster around the answer.
        anchors = rng.choices([answer, *intermediate_values], k=40)
        candidates = [Decimal(_perturb_answer(_format_decimal(anchor), rng)) for anchor in anchors]
        included_values = intermediate_values[: rng.randint(1, 3)]
        pool = list(dict.fromkeys(included_values + candidates + progression))
        lower = [value for value in pool if value < answer][:answer_rank]
        higher = [value for value in pool if value > answer]
        higher += [max([answer, *higher]) + step * i for i in range(1, count)]
        values = sorted([*lower, answer, *higher[: count - 1 - len(lower)]])
    if rng.random() < 0.5:
        rng.shuffle(values)
    return [_format_decimal(value) for value in values]


def _find_intermediate_values(example: WorkedExample) -> list[str]:
    if not NUMBER.fullmatch(example.answer):
        return []
    return [
        number
        for number in find_numbers(example.working)
        if Decimal(number) != Decimal(example.answer)
    ]


def _perturb_answer(answer: str, rng: Random) -> str:
    if not NUMBER.fullmatch(answer):
        # A fraction or a ratio: invert it, or change one of its terms.
        parts = re.split(r"([/:])", answer)
        if rng.random() < 0.2:
            return "".join(reversed(parts))
        term = rng.randrange(0, len(parts), 2)
        parts[term] = str(max(1, int(parts[term]) + rng.choice([-3, -2, -1, 1, 2, 3, 5])))
        return "".join(parts)
    value = Decimal(answer)
    precision = _get_precision(value)
    candidates = [
        value + precision * k for k in (-1, 1, rng.randint(-9, 9), rng.randint(2, 30), -10, 10)
    ]
    candidates += [
        value * 2,
        value * 10,
        precision * rng.randint(1, 2 * int(abs(value) / precision) + 5),
    ]
    candidates += [
        part for part in (value / 2, value / 10) if part % min(precision, Decimal(1)) == 0
    ]
    if len(answer) > 1 and answer.isdigit():
        index = rng.randrange(len(answer) - 1)
        transposed = answer[:index] + answer[index + 1] + answer[index] + answer[index + 2 :]
        substituted = answer[:index] + str(rng.randint(1, 9)) + answer[index + 1 :]
        candidates += [Decimal(transposed), Decimal(substituted)]
    if value > 0:
        candidates = [candidate for candidate in candidates if candidate > 0]
    return _format_decimal(rng.choice(candidates))


def _get_precision(value: Decimal) -> Decimal:
    """Return the place value of the last non-zero digit, so that faults are as round as `value`."""
    return Decimal(1).scaleb(int(value.normalize().as_tuple().exponent))


def _format_decimal(value: Decimal) -> str:
    return normalize_number(f"{value:f}")
