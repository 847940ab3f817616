"""The ways in which model families delimit tool calls."""

import re
from collections.abc import Iterator, Sequence

from pydantic import JsonValue

from logitgate.server.output.call_bodies import (
    BodyReader,
    convert_json_calls,
    read_python_calls,
    skip_whitespace,
)
from logitgate.server.output.syntax import RawCall, ToolCallSyntax, compile_literals
from logitgate.server.policy.calls import STRICT_JSON_DECODER
from logitgate.server.policy.conversation import OfferedTool


class DelimitedSyntax(ToolCallSyntax):
    """Each call is `call_start`, a body and `call_end`. A section may enclose several calls."""

    def __init__(
        self,
        markers: Sequence[str],
        call_delimiters: tuple[str, str],
        read_body: BodyReader,
        section_end: str = "",
    ) -> None:
        """Each of `markers` that does not start a call starts a section.

        With an empty `call_end`, a call ends where the next one starts.
        """
        self._call_start, self._call_end = call_delimiters
        super().__init__(list(dict.fromkeys([*markers, self._call_start])))
        self._read_body, self._section_end = read_body, section_end
        closers = [self._call_end, section_end]
        self._delimiter_pattern = compile_literals([*self.markers, *filter(None, closers)])

    def read_calls(self, content: str, tools: Sequence[OfferedTool]) -> Iterator[RawCall]:
        start, has_call = self.find_call(content)
        while has_call:
            try:
                calls, stop = self._read_section(content, start)
            except (ValueError, RecursionError):
                yield RawCall(None, None, content[start:])
                return
            yield from calls
            # A closing delimiter in the text that follows shows that a call ended too early.
            following = self._delimiter_pattern.search(content, stop)
            start, has_call = following.start() if following else stop, bool(following)

    def _read_section(self, content: str, start: int) -> tuple[list[RawCall], int]:
        """Read the section, or the calls without one, at `start`. Also return where it ends."""
        offset, in_section = start, not content.startswith(self._call_start, start)
        if in_section:
            marker = self._marker_pattern.match(content, start)
            if not marker:
                raise ValueError("a closing delimiter has no opening one")
            offset = skip_whitespace(content, marker.end())
        calls: list[RawCall] = []
        while content.startswith(self._call_start, offset):
            body, offset = self._split_body(content, offset + len(self._call_start))
            offset = skip_whitespace(content, offset)
            is_closed = bool(self._section_end) and content.startswith(self._section_end, offset)
            if is_closed:
                offset, in_section = offset + len(self._section_end), False
            raw_text, start = content[start:offset], offset
            calls += [call._replace(raw_text=raw_text) for call in self._read_body(body)]
            if is_closed:
                break
        if not calls or (in_section and offset < len(content)):
            raise ValueError("a section holds text that is no call")
        return calls, offset

    def _split_body(self, content: str, start: int) -> tuple[str, int]:
        """Return the body that begins at `start`, and the offset after its call."""
        stop = content.find(self._call_end or self._call_start, start)
        if stop < 0 and self._call_end:
            raise ValueError(f"expected {self._call_end}")
        stop = len(content) if stop < 0 else stop
        return content[start:stop], stop + len(self._call_end)


class JsonSyntax(ToolCallSyntax):
    """A marker, then one call or a list of calls as JSON, then an optional `terminator`."""

    def __init__(self, markers: Sequence[str], terminator: str = "") -> None:
        super().__init__(markers)
        self._terminator = terminator

    def read_calls(self, content: str, tools: Sequence[OfferedTool]) -> Iterator[RawCall]:
        stop = 0
        while marker := self._marker_pattern.search(content, stop):
            try:
                value_start = skip_whitespace(content, marker.end())
                value, stop = STRICT_JSON_DECODER.raw_decode(content, value_start)
                stop = self._skip_terminator(content, stop)
                calls = convert_json_calls(value)
            except (ValueError, RecursionError):
                yield RawCall(None, None, content[marker.start() :])
                return
            raw_text = content[marker.start() : stop]
            yield from (call._replace(raw_text=raw_text) for call in calls)

    def _skip_terminator(self, content: str, start: int) -> int:
        stop = skip_whitespace(content, start)
        if stop < len(content) and not content.startswith(self._terminator, stop):
            raise ValueError(f"expected {self._terminator} after the call's JSON")
        return min(stop + len(self._terminator), len(content))


class BareJsonSyntax(ToolCallSyntax):
    """The output is JSON because `tool_choice` set a schema: arguments, or a list of calls."""

    def __init__(self, argument_key: str, fallback: ToolCallSyntax | None = None) -> None:
        """`fallback` reads an output that is not JSON, where the schema is not always set."""
        super().__init__(markers=())
        self._argument_key, self._fallback = argument_key, fallback

    def read_calls(self, content: str, tools: Sequence[OfferedTool]) -> Iterator[RawCall]:
        try:
            value = STRICT_JSON_DECODER.decode(content)
            is_arguments = isinstance(value, dict)
            calls = [RawCall(None, value)] if is_arguments else self._convert_calls(value)
        except (ValueError, RecursionError):
            if self._fallback:
                yield from self._fallback.read_calls(content, tools)
                return
            calls = [RawCall(None, None)]
        yield from (call._replace(raw_text=content) for call in calls)

    def _convert_calls(self, value: JsonValue) -> list[RawCall]:
        calls = convert_json_calls(value, self._argument_key)
        return [call._replace(is_self_contained=True) for call in calls]


class LlamaJsonSyntax(ToolCallSyntax):
    """JSON objects with `name` and `parameters`, anywhere in the output and with no marker."""

    parses_malformed_calls = False
    _CALL_START = re.compile(
        r'\{\s*+(?:"type"\s*+:\s*+"function"\s*+,\s*+)?"name"\s*+:\s*+"(?P<name>[^"]{0,256}+)'
        r'(?:(?P<is_cut>\Z)|"(?P<is_certain>\s*+,\s*+"(?:parameters|arguments)")?)'
    )

    def __init__(self, optional_marker: str) -> None:
        super().__init__([optional_marker, "{"])
        self._optional_marker = optional_marker

    def read_calls(self, content: str, tools: Sequence[OfferedTool]) -> Iterator[RawCall]:
        start, stop = self.find_call(content)[0], 0
        matches = self._CALL_START.finditer(content)
        if self._optional_marker not in content and not _has_call(matches, tools):
            return
        while (value_start := content.find("{", stop)) >= 0 or not stop:
            try:
                value, stop = STRICT_JSON_DECODER.raw_decode(content, max(value_start, 0))
                has_arguments = isinstance(value, dict) and "arguments" in value
                calls = convert_json_calls(value, "arguments" if has_arguments else "parameters")
            except (ValueError, RecursionError):
                yield RawCall(None, None, content[start:])
                return
            yield from (call._replace(raw_text=content[start:stop]) for call in calls)
            start = stop


class PythonListSyntax(ToolCallSyntax):
    """The whole output is a Python list of calls, with no marker."""

    parses_malformed_calls = False
    _CALL_START = re.compile(
        r"\[\s*+(?P<name>[A-Za-z_][\w.]*+)(?:(?P<is_cut>\Z)|\((?P<is_certain>\w++=|\)[,\]])?)"
    )

    def __init__(self) -> None:
        super().__init__(["["])

    def read_calls(self, content: str, tools: Sequence[OfferedTool]) -> Iterator[RawCall]:
        # After prose, only an offered tool's name tells a call from a code sample.
        names = {tool.name for tool in tools}
        start = skip_whitespace(content, 0)
        matches = (
            match
            for match in self._CALL_START.finditer(content)
            if match.start() == start or match["name"] in names or match["is_cut"] is not None
        )
        if not _has_call(matches, tools):
            return
        try:
            calls = read_python_calls(content)
        except (ValueError, RecursionError):
            calls = [RawCall(None, None)]
        raw_text = content[self.find_call(content)[0] :]
        yield from (call._replace(raw_text=raw_text) for call in calls)


def _has_call(matches: Iterator[re.Match[str]], tools: Sequence[OfferedTool]) -> bool:
    """Return whether a match is certain to be a call, or has an offered tool's name."""
    names = {tool.name for tool in tools}
    for match in matches:
        if match["is_certain"] or match["name"] in names:
            return True
        if match["is_cut"] is not None:
            return any(name.startswith(match["name"]) for name in names)
    return False
