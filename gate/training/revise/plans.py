"""Drafts whose working omits its result, and therefore cannot contradict the answer."""

import re
from dataclasses import replace
from random import Random

from logitgate.gate.training.revise import styles
from logitgate.gate.training.revise.pairs import (
    LETTERS,
    PairGroup,
    build_keep_pair,
    build_unambiguous_pair,
    sample_choice_question,
)
from logitgate.gate.training.revise.worked_example import (
    NUMBER,
    WorkedExample,
    find_numbers,
    find_sentence_starts,
    normalize_number,
)

_OPERAND = r"\$?(\d[\d,]*(?:\.\d+)?)(?: [a-z/]+){0,2}"
_LAST_OPERATION = re.compile(rf"{_OPERAND} ?([-+*x×/]) ?{_OPERAND} ?\Z")
_OPERATION_PHRASES = {
    "+": ["add {a} and {b}", "add {b} to this", "sum the two amounts", "add these together",
          "combine this with the other {b}", "add the first part ({a}) to the second ({b})"],
    "-": ["subtract {b} from {a}", "take away {b}", "subtract this from the total",
          "find the difference between {a} and {b}", "subtract that from the original {a}"],
    "*": ["multiply {a} by {b}", "multiply this by {b}", "multiply the two", "scale it by {b}",
          "multiply the rate ({a}) by the number ({b})"],
    "/": ["divide {a} by {b}", "divide this by {b}", "share the {a} equally among {b}",
          "divide the total by the rate", "divide the amount ({a}) by the size of each ({b})"],
}  # fmt: skip
_STEP_TEMPLATES = [
    "Finally, we {}.", "Then {}.", "To get the answer, {}.", "Now we {} to find the result.",
    "The last step is to {}.", "So we need to {}.", "Next, {} to get the final amount.", "We {}.",
]  # fmt: skip


def remove_result(example: WorkedExample, rng: Random) -> WorkedExample | None:
    """Return `example` with its last result left as a formula or in words, or None if it cannot."""
    for equals_sign in re.finditer(r"= ?\$?", example.working):
        number = NUMBER.match(example.working, equals_sign.end())
        if number and normalize_number(number[0]) == example.answer:
            break
    else:
        return None
    formula = example.working[: equals_sign.start()].rstrip()
    working = formula + rng.choice(["", "."])
    operation = _LAST_OPERATION.search(formula)
    if operation and rng.random() < 0.7:
        a, operator, b = operation.groups()
        phrases = _OPERATION_PHRASES.get(operator, _OPERATION_PHRASES["*"])
        step = rng.choice(phrases).format(a=a, b=b)
        earlier_steps = formula[: find_sentence_starts(formula)[-1]]
        working = earlier_steps + rng.choice(_STEP_TEMPLATES).format(step)
    return None if example.answer in find_numbers(working) else replace(example, working=working)


def build_plan_pairs(example: WorkedExample, rng: Random) -> PairGroup:
    """Return KEEP drafts with the result omitted, usually with a pair that states the result."""
    candidates = [remove_result(example, rng) for _ in range(2)]
    plans = [plan for plan in candidates if plan]
    if plans and rng.random() < 0.3:
        source, values, option_texts = sample_choice_question(example, rng)
        letter = LETTERS[values.index(example.answer)]
        formatters = [styles.sample_choice_formatter(plan, option_texts, rng) for plan in plans]
        return [build_keep_pair(source, format_draft(letter)) for format_draft in formatters]
    formatters = [styles.sample_numeric_formatter(plan, rng) for plan in plans]
    keep_pairs = [
        build_keep_pair(example.question, format_draft(example.answer))
        for format_draft in formatters
    ]
    return [build_unambiguous_pair(example, "numeric", rng), *keep_pairs]
