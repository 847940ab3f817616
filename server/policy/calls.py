"""Parses a tool call's arguments as strict JSON."""

import json
import math
from typing import Any

from logitgate.server.policy.conversation import ToolCall


def _parse_number(text: str) -> float | int:
    """Parse `100.0` as `100`, since JSON does not distinguish them."""
    value = float(text)
    if not math.isfinite(value):
        raise ValueError("a number is not finite")
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("a key is repeated")
    return value


STRICT_JSON_DECODER = json.JSONDecoder(
    parse_float=_parse_number,
    parse_constant=_parse_number,
    object_pairs_hook=_reject_duplicate_keys,
)
"""Refuses JSON that two parsers could read as different values."""


def parse_tool_call(name: str, arguments: str) -> ToolCall:
    """Return the call, with the fault `malformed` unless `arguments` is a strict JSON object."""
    try:
        args = STRICT_JSON_DECODER.decode(arguments or "{}")
    except (ValueError, RecursionError):
        args = None
    if isinstance(args, dict):
        return ToolCall(name, args)
    return ToolCall(name, {}, "malformed", raw_text=arguments)
