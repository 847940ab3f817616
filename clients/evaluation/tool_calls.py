"""A row's tools and expected tool calls, and their comparison with a reply's calls."""

import json
from collections.abc import Sequence
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue
from pydantic_core import from_json

from logitgate.clients.evaluation.rows import decode_json_cell, is_blank
from logitgate.gate.errors import DataError

_TOOL_CHOICE_MODES = ("auto", "none", "required")


class FunctionCall(BaseModel):
    """A tool call that a row expects, or that a transcript or a reply contains."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    arguments: JsonValue = Field(default=None, exclude_if=lambda value: value is None)
    """An object, or the raw text if that is not a JSON object. None expects any arguments."""

    @classmethod
    def from_json(cls, value: object, location: str) -> Self:
        """Parse a call in the form of the chat, Responses or Messages API."""
        function = _get_function(value, location)
        arguments = function.get("arguments", function.get("input"))
        if arguments is None:
            return cls(name=function["name"])
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        return cls(name=function["name"], arguments=_parse_arguments(text))

    def to_chat_call(self, call_id: str) -> dict[str, Any]:
        arguments = self.arguments
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments or {}, ensure_ascii=False)
        function = {"name": self.name, "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}

    def __str__(self) -> str:
        if self.arguments is None:
            return self.name
        return f"{self.name}({json.dumps(self.arguments, ensure_ascii=False)})"


def parse_tools(cell: object) -> list[dict[str, Any]]:
    """Return a `tools` cell as the chat API's list. Responses' and Messages' forms are accepted."""
    if is_blank(cell):
        return []
    value = decode_json_cell("tools", cell)
    items = value if isinstance(value, list) else [value]
    tools = []
    for index, item in enumerate(items):
        function = dict(_get_function(item, f"`tools[{index}]`"))
        function.pop("type", None)
        if "input_schema" in function:
            function["parameters"] = function.pop("input_schema")
        tools.append({"type": "function", "function": function})
    return tools


def parse_tool_choice(cell: object) -> str | dict[str, Any] | None:
    """Return a `tool_choice` cell in the chat API's form. A tool's name forces that tool."""
    if is_blank(cell):
        return None
    value = decode_json_cell("tool_choice", cell)
    if not isinstance(value, str):
        name = _get_function(value, "`tool_choice`")["name"]
    elif value.strip().casefold() in _TOOL_CHOICE_MODES:
        return value.strip().casefold()
    else:
        name = value.strip()
    return {"type": "function", "function": {"name": name}}


def parse_expected_calls(column: str, cell: object) -> list[FunctionCall] | None:
    """Parse a name, a call, or a list of either. `none` expects no call, and a blank cell any."""
    if is_blank(cell):
        return None
    value = decode_json_cell(column, cell)
    if isinstance(value, str) and value.strip().casefold() == "none":
        return []
    items = value if isinstance(value, list) else [value]
    return [_parse_expected_call(item, f"`{column}`") for item in items]


def matches_calls(actual: Sequence[FunctionCall], expected: Sequence[FunctionCall]) -> bool:
    """Whether `actual` has one call for each of `expected`, in any order, and no other call."""
    unmatched = list(actual)
    # Calls with arguments go first, so that a bare name does not consume the call that they need.
    for expected_call in sorted(expected, key=lambda call: call.arguments is None):
        indexes = [i for i, call in enumerate(unmatched) if _matches_call(call, expected_call)]
        if not indexes:
            return False
        del unmatched[indexes[0]]
    return not unmatched


def format_calls(calls: Sequence[FunctionCall]) -> str:
    return ", ".join(map(str, calls)) or "no call"


def _get_function(value: object, location: str) -> dict[str, Any]:
    """Return the object that has `name`: `value` itself, or its `function` in the chat API."""
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError(f"{location} must be a JSON object with a tool's `name`.")
    return function


def _parse_arguments(text: str) -> JsonValue:
    """Return the object in `text`, or else `text`.

    Unlike `json.loads`, this parser rejects what a result could not store: NaN, a lone surrogate,
    or nesting past pydantic's limit.
    """
    try:
        arguments = from_json(text, allow_inf_nan=False)
    except ValueError:
        return text
    return arguments if isinstance(arguments, dict) else text


def _parse_expected_call(item: object, location: str) -> FunctionCall:
    if isinstance(item, str):
        return FunctionCall(name=item.strip())
    # A misspelled `arguments` would otherwise match any arguments.
    known_keys = {"name", "arguments", "input", "type", "id", "call_id"}
    if unknown_keys := _get_function(item, location).keys() - known_keys:
        raise DataError(
            f"{location} has the key {min(unknown_keys)!r}. Use `name` and `arguments`."
        )
    call = FunctionCall.from_json(item, location)
    if not isinstance(call.arguments, dict | None):
        raise DataError(f"The `arguments` in {location} must be a JSON object, without NaN.")
    return call


def _matches_call(actual: FunctionCall, expected: FunctionCall) -> bool:
    if actual.name != expected.name:
        return False
    return expected.arguments is None or _equal_json(actual.arguments, expected.arguments)


def _equal_json(left: JsonValue, right: JsonValue) -> bool:
    """Compare JSON values: 1 equals 1.0, but unlike in Python it does not equal true."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_equal_json(left[k], right[k]) for k in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(_equal_json, left, right))
    return left == right and isinstance(left, bool) == isinstance(right, bool)
