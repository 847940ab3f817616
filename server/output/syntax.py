"""Where a tool call begins in a model's text, and whether vLLM's parser returned what is there.

vLLM's parsers complete truncated calls, merge repeated keys and drop what they cannot read. Each
syntax here reads the same text strictly, in linear time, and the two results must agree.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydantic import JsonValue

from logitgate.server.policy.calls import STRICT_JSON_DECODER
from logitgate.server.policy.conversation import OfferedTool

_BARE_SCALAR = re.compile(r"[\w.+-]+")


class WrittenCall(NamedTuple):
    """A tool call in a model's output."""

    name: str
    arguments: str
    """JSON text."""
    call_id: str | None = None
    raw_text: str = ""
    """The span of the output that holds it."""
    is_malformed: bool = False


class RawCall(NamedTuple):
    """A tool call as a `ToolCallSyntax` reads it, with no conversion of its values."""

    name: str | None
    """None if the text does not hold the name."""
    arguments: dict[str, JsonValue] | None
    """None if the call is malformed."""
    raw_text: str = ""
    is_self_contained: bool = False
    """Whether it is valid JSON that vLLM's parser returns as text, such as `{"name": "a"}`."""


class ToolCallSyntax(ABC):
    """One model family's way to write tool calls."""

    parses_malformed_calls = True
    """False if vLLM's parser must not get a malformed call, on which it can be very slow."""

    def __init__(self, markers: Sequence[str]) -> None:
        """A call begins with one of `markers`. With none, it may begin anywhere."""
        self.markers = tuple(markers)
        prefixes = {marker[:length] for marker in markers for length in range(1, len(marker))}
        self._marker_pattern = compile_literals(markers)
        self._prefix_pattern = re.compile(f"(?:{compile_literals([*prefixes]).pattern})\\Z")
        self._max_marker_length = max(map(len, markers), default=0)

    def find_call(self, text: str, start: int = 0) -> tuple[int, bool]:
        """Return the first offset at which a call may begin, and whether its marker is complete."""
        if match := self._marker_pattern.search(text, start):
            return match.start(), True
        tail_start = max(start, len(text) - self._max_marker_length)
        match = self._prefix_pattern.search(text, tail_start)
        return match.start() if match else len(text), False

    @abstractmethod
    def read_calls(self, content: str, tools: Sequence[OfferedTool]) -> Iterator[RawCall]:
        """Yield every call in `content`, the output after its reasoning."""


def compile_literals(literals: Sequence[str]) -> re.Pattern[str]:
    """Compile a pattern that matches the longest of `literals`."""
    return re.compile("|".join(map(re.escape, sorted(literals, key=len, reverse=True))))


def verify_calls(
    raw_calls: Sequence[RawCall], parsed_calls: Sequence[WrittenCall], content: str
) -> list[WrittenCall]:
    """Return the calls in `content`. Each that vLLM repaired, changed or dropped is malformed."""
    is_readable = all(raw.arguments is not None for raw in raw_calls)
    if is_readable and len(raw_calls) == len(parsed_calls):
        return [
            parsed._replace(raw_text=raw.raw_text, is_malformed=not _is_same_call(raw, parsed))
            for raw, parsed in zip(raw_calls, parsed_calls, strict=True)
        ]
    calls = [
        WrittenCall(
            raw.name or "",
            json.dumps(raw.arguments or {}, ensure_ascii=False),
            raw_text=raw.raw_text,
            is_malformed=raw.arguments is None,
        )
        for raw in raw_calls
    ]
    if not is_readable:
        return calls
    if not parsed_calls and any(raw.is_self_contained for raw in raw_calls):
        return calls
    return [call._replace(is_malformed=True) for call in calls] or [build_malformed_call(content)]


def build_malformed_call(raw_text: str) -> WrittenCall:
    return WrittenCall("", "", raw_text=raw_text, is_malformed=True)


def _is_same_call(raw: RawCall, parsed: WrittenCall) -> bool:
    if raw.name not in (None, parsed.name):
        return False
    try:
        return _is_same_value(raw.arguments, STRICT_JSON_DECODER.decode(parsed.arguments or "{}"))
    except (ValueError, RecursionError):
        return False


def _is_same_value(written: JsonValue, parsed: JsonValue) -> bool:
    """Return whether `parsed` is `written`, or its conversion to the type in a tool's schema.

    Raises `ValueError` if that conversion read a string that is not strict JSON.
    """
    match written, parsed:
        case dict(), dict():
            has_same_keys = written.keys() == parsed.keys()
            return has_same_keys and all(_is_same_value(written[k], parsed[k]) for k in written)
        case list(), list():
            return len(written) == len(parsed) and all(map(_is_same_value, written, parsed))
        case str(), str():
            return written.strip() == parsed.strip() or json.loads(written) == parsed
        case str(), _:
            is_scalar = not isinstance(parsed, dict | list)
            if is_scalar and _BARE_SCALAR.fullmatch(written.strip()):
                return True
            return _is_same_value(STRICT_JSON_DECODER.decode(written), parsed)
        case _, str():
            return bool(written == STRICT_JSON_DECODER.decode(parsed))
    return written == parsed
