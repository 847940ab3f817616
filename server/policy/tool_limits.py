"""The values that a tool's `limits` read from one call."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

from pydantic import JsonValue

from logitgate.gate.protocol.receipts import FAILED
from logitgate.server.config.tools import LimitConfig
from logitgate.server.policy.rules import RuleDenial


@dataclass(frozen=True)
class EvaluatedLimit:
    """One limit of a tool table's entry, with its expressions evaluated for one call."""

    entry_name: str
    index: int
    config: LimitConfig
    group: JsonValue
    amount: float
    is_approvable: bool
    """Whether the entry's `require_approval` is true, so that a person may override the limit."""

    def is_exceeded_after(self, counted: Iterable[Self]) -> bool:
        """Check the limit without a log, for `policy test`. `counted` is all inside the window."""
        key = self.entry_name, self.index, self.group
        calls = [self, *(c for c in counted if (c.entry_name, c.index, c.group) == key)]
        max_calls, max_sum = self.config.max_calls, self.config.max_sum
        if max_calls is not None and len(calls) > max_calls:
            return True
        total = sum(Fraction(str(call.amount)) for call in calls)
        return max_sum is not None and total > Fraction(str(max_sum))


def convert_group(value: object) -> JsonValue | RuleDenial:
    """Return the value of `group_by` as text, so that 17 and "17" are one group."""
    if isinstance(value, list):
        items = [convert_group(item) for item in value]
        valid_items = [item for item in items if not isinstance(item, RuleDenial)]
        if len(valid_items) == len(items):
            return valid_items
    elif isinstance(value, str):
        return value
    elif isinstance(value, int | float) and math.isfinite(value):
        return str(int(value) if value == int(value) else value)
    detail = "group_by must give a string, a number, a boolean or a list of those"
    return RuleDenial(f"{FAILED}:limit_group", detail)


def convert_amount(value: object) -> float | RuleDenial:
    """Return the value of `sum`. A negative one would raise what later calls may spend."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
        return value
    return RuleDenial(f"{FAILED}:limit_amount", "sum must give a number that is not negative")
