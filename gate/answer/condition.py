"""The condition parser. It returns digit ids and never compares the operands."""

import re
from collections.abc import Sequence

from logitgate.gate.errors import ConditionError

DIGITS = 6
WITNESS_EQUAL = "EQ(485487,485487)"
WITNESS_UNEQUAL = "EQ(485487,485489)"

_CONDITION_PATTERN = re.compile(r"EQ[ \t]*\(([^,()]*),([^,()]*)\)")


def parse_condition(condition: str) -> tuple[int, ...]:
    """Return the twelve digit ids of `EQ(a,b)`: six of `a`, then six of `b`."""
    if not condition.strip():
        raise ConditionError("The condition is empty. Send EQ(a,b), or leave the condition out.")
    match = _CONDITION_PATTERN.fullmatch(condition.strip())
    if not match:
        raise ConditionError(f"The condition must have the form EQ(a,b), as in {WITNESS_EQUAL}.")
    operands = [operand.strip(" \t") for operand in match.groups()]
    for name, operand in zip(("first", "second"), operands, strict=True):
        if not operand.isascii():
            raise ConditionError(f"The {name} operand has non-ASCII characters. Use 0 to 9.")
        if not operand.isdigit() or len(operand) != DIGITS:
            raise ConditionError(
                f"The {name} operand must be exactly six digits, 100000 to 999999."
            )
        if operand.startswith("0"):
            raise ConditionError(f"The {name} operand has a leading zero. Use 100000 to 999999.")
    return tuple(map(int, "".join(operands)))


def format_condition(digits: Sequence[int]) -> str:
    text = "".join(map(str, digits))
    return f"EQ({text[:DIGITS]},{text[DIGITS:]})"
