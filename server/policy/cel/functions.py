"""The functions of a rule that run in Python: our helpers, and replacements for built-in ones.

CEL's arithmetic refuses `12.5 * 2` and truncates `99 / 100`. Its `matches` compiles the pattern at
every call, and its `replace` and `join` do not bound their results.
"""

import math
import operator
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import re2

from logitgate.server.policy import helpers
from logitgate.server.policy.budget import VALUE_WORK, InputTooLargeError, WorkBudget
from logitgate.server.policy.cel.projection import MAX_TEXT_LENGTH
from logitgate.server.policy.shell import parse_shell_commands
from logitgate.server.policy.user_text import UserText

type Pattern = re2._Regexp[bytes]

_MAX_INLINE_REGEX_STEPS = 200_000
_MAX_COMPUTED_PATTERN_BYTES = 2**17
_MAX_PARSED_LENGTH = 2**17


@dataclass(frozen=True)
class EvaluationContext:
    """What the functions need from the evaluation that calls them."""

    budget: WorkBudget
    patterns: Mapping[str, Pattern]
    user_text: UserText | None


CONTEXT: ContextVar[EvaluationContext] = ContextVar("rule_evaluation")


def call_function(function: Callable[..., object], operands: list[object]) -> object:
    """Call `function` for CEL, which keeps only an error's message, so put its kind there."""
    try:
        CONTEXT.get().budget.charge_work(8 * VALUE_WORK)
        return function(*operands)
    except InputTooLargeError as error:
        raise ValueError(f"too_large: {error}") from None
    except TypeError as error:
        raise ValueError(f"type: {error}") from None
    except (ValueError, ArithmeticError) as error:
        raise ValueError(f"error: {error}") from None


def compile_pattern(pattern: str, max_bytes: int | None = None) -> Pattern:
    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    options.max_mem = max_bytes or options.max_mem
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise ValueError(f"invalid regular expression: {cause}") from None


def _require_strings(*values: object) -> None:
    for value in values:
        if not isinstance(value, str):
            raise TypeError(f"expected a string, got {type(value).__name__}")


def _match_pattern(text: str, pattern: str) -> bool:
    _require_strings(text, pattern)
    context = CONTEXT.get()
    compiled = context.patterns.get(pattern)
    if compiled is None:
        context.budget.require_thread()
        context.budget.charge_work(8 * _MAX_COMPUTED_PATTERN_BYTES + 256 * len(pattern))
        compiled = compile_pattern(pattern, _MAX_COMPUTED_PATTERN_BYTES)
    if len(text) * compiled.programsize > _MAX_INLINE_REGEX_STEPS:
        context.budget.require_thread()
    context.budget.charge_work(32 * len(text))
    return compiled.search(text.encode()) is not None


def _reserve_text(length: int) -> None:
    if length > 2 * MAX_TEXT_LENGTH:
        raise InputTooLargeError(f"a rule may build a string of {2 * MAX_TEXT_LENGTH:,} characters")
    CONTEXT.get().budget.charge_work(8 * length)


def _replace_text(text: str, old: str, new: str, count: int = -1) -> str:
    _require_strings(text, old, new)
    occurrences = text.count(old) if count < 0 else min(count, text.count(old))
    _reserve_text(len(text) + occurrences * max(len(new) - len(old), 0))
    return text.replace(old, new, count)


def _join_texts(texts: list[str], separator: str = "") -> str:
    if not isinstance(texts, list):
        raise TypeError(f"expected a list, got {type(texts).__name__}")
    CONTEXT.get().budget.charge_work(len(texts) * VALUE_WORK // 4)
    _require_strings(separator, *texts)
    _reserve_text(sum(map(len, texts)) + len(texts) * len(separator))
    return separator.join(texts)


def _compute_number(
    operation: Callable[[Fraction, Fraction], Fraction], left: object, right: object
) -> int | float:
    """Apply `operation` to the decimal values, so that 0.1 + 0.2 is 0.3."""
    if type(left) not in (int, float) or type(right) not in (int, float):
        raise TypeError(f"expected numbers, got {type(left).__name__} and {type(right).__name__}")
    try:
        result = operation(Fraction(repr(left)), Fraction(repr(right)))
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    if result.denominator == 1 and -(2**63) <= result < 2**64:
        return int(result)
    if isinstance(left, int) and isinstance(right, int) and result.denominator == 1:
        raise ValueError("integer overflow")
    return float(result)


def _compute_remainder(left: Fraction, right: Fraction) -> Fraction:
    """Return the remainder with the sign of `left`, as CEL defines it."""
    return left - right * math.trunc(left / right)


def _add_or_subtract(operation: Callable[[Any, Any], Any], left: object, right: object) -> object:
    """Apply `+` or `-`, of which `+` also takes strings and lists."""
    if isinstance(left, int | float):
        return _compute_number(operation, left, right)
    if isinstance(left, str | bytes) and isinstance(right, str | bytes):
        _reserve_text(len(left) + len(right))
    elif isinstance(left, list) and isinstance(right, list):
        CONTEXT.get().budget.charge_work((len(left) + len(right)) * VALUE_WORK)
    return operation(left, right)


def _call_parser(parser: Callable[..., object], *values: str) -> object:
    _require_strings(*values)
    _charge_parsing(sum(map(len, values)))
    return parser(*values)


def _charge_parsing(length: int) -> None:
    if length > _MAX_PARSED_LENGTH:
        raise InputTooLargeError(f"a helper may parse {_MAX_PARSED_LENGTH:,} characters")
    CONTEXT.get().budget.charge_work(length * VALUE_WORK)


def _parse_shell_commands(line: str | list[str]) -> list[list[str]]:
    words = line if isinstance(line, list) else [line]
    _charge_parsing(len(words))
    _require_strings(*words)
    _charge_parsing(sum(map(len, words)))
    return parse_shell_commands(line)


def _check_user_said(value: object) -> bool:
    context = CONTEXT.get()
    return context.user_text is not None and context.user_text.contains_value(value, context.budget)


FUNCTIONS: Mapping[str, Callable[..., object]] = {
    "_+_": partial(_add_or_subtract, operator.add),
    "_-_": partial(_add_or_subtract, operator.sub),
    "_*_": partial(_compute_number, operator.mul),
    "_/_": partial(_compute_number, operator.truediv),
    "_%_": partial(_compute_number, _compute_remainder),
    "matches": _match_pattern,
    "replace": _replace_text,
    "join": _join_texts,
    "get_email_domain": partial(_call_parser, helpers.get_email_domain),
    "get_url_host": partial(_call_parser, helpers.get_url_host),
    "is_subpath": partial(_call_parser, helpers.is_subpath),
    "parse_shell_commands": _parse_shell_commands,
    "user_said": _check_user_said,
}
"""By the name in the syntax tree. A call's receiver is the first argument."""
