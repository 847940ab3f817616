"""Turn one choice's engine outputs into segments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from logitgate.server.output.scanner import TokenScanner
from logitgate.server.output.segments import (
    ChoiceEnd,
    ChoiceStart,
    Logprobs,
    ReasoningSegment,
    Segment,
    TextSegment,
    ToolCallSegment,
)
from logitgate.server.output.syntax import ToolCallSyntax
from logitgate.server.policy.conversation import ToolCall
from logitgate.server.policy.policy import Policy

if TYPE_CHECKING:
    from logitgate.gate.chat import ChatTokenizer
    from logitgate.server.engine.messages import EngineOutput


@dataclass(frozen=True)
class ParsedOutput:
    """A choice's whole output, divided by the model's parser."""

    reasoning: str | None = None
    content: str | None = None
    prose_length: int = 0
    """How much of `content` comes before the first call."""
    call_segments: Sequence[ToolCallSegment] = ()
    """The calls that the client gets."""
    calls: Sequence[ToolCall] = ()
    """All that the model wrote, malformed ones too."""


class ModelParser(Protocol):
    """The model's reasoning and tool parsers, for one choice."""

    @property
    def syntax(self) -> ToolCallSyntax | None:
        """None if the reply can hold no call, or if the tool parser's syntax is unknown."""

    def parse_delta(self, text: str, token_ids: Sequence[int], is_last: bool) -> list[Segment]:
        """Return segments without tokens. Calls come in fragments, which are not checked."""

    def parse_output(self, text: str, token_ids: Sequence[int], is_cut: bool) -> ParsedOutput:
        """Parse the whole output. `is_cut` says that the model did not end it."""

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int: ...


@dataclass(frozen=True)
class ParserOptions:
    """What the choices of one request have in common."""

    tokenizer: ChatTokenizer
    policy: Policy
    stream: bool
    prefill: str = ""


class OutputParser:
    """Parses one choice. Under an enforced output judge, a call is parsed once, when it ends."""

    def __init__(
        self,
        choice_index: int,
        prompt: Sequence[int],
        model_parser: ModelParser | None,
        options: ParserOptions,
    ) -> None:
        self._choice_index, self._prompt, self._model_parser = choice_index, prompt, model_parser
        self._stream, policy = options.stream, options.policy
        syntax = model_parser.syntax if model_parser else None
        self._is_screened = bool(policy.sentence_judges)
        self._judges_calls = "tool_call" in policy.judged_stages
        self._buffers_calls = bool(policy.enforced_stages - {"request"})
        self._scanner: TokenScanner | None = None
        if self._is_screened or (syntax and self._buffers_calls):
            self._scanner = TokenScanner(options.tokenizer, syntax, options.prefill)
        self._start: ChoiceStart | None = None
        self._has_started = self._in_call = False
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[Logprobs] = []
        self._unparsed_text = ""
        self._parsed_length = self._parsed_token_count = 0
        self._streamed: list[Segment] = []

    def parse_output(self, output: EngineOutput) -> list[Segment]:
        """Return the segments that `output` completes."""
        if not self._has_started:
            self._has_started, self._start = True, self._build_start(output)
        self._texts.append(output.text)
        self._token_ids += output.token_ids
        self._logprobs += output.logprobs
        if self._in_call and not output.finish_reason:
            return []
        self._unparsed_text += output.text
        if self._scanner:
            self._scanner.scan_tokens(self._token_ids)
            self._in_call |= self._buffers_calls and self._scanner.in_call
        if output.finish_reason:
            segments, screen_input = self._parse_end(output, output.finish_reason)
        else:
            segments, screen_input = self._parse_increment()
        if self._start and segments:
            segments.insert(0, self._start)
            self._start = None
        if screen_input:
            # On the first, so that the buffer holds all of them until it is allowed.
            segments[0].screen_input = screen_input
        return segments

    def _parse_increment(self) -> tuple[list[Segment], list[str]]:
        scanner, length, token_count = self._scanner, None, len(self._token_ids)
        if scanner and self._buffers_calls:
            length = scanner.prose_length - self._parsed_length
            token_count = scanner.prose_token_count
        segments = self._parse_delta(length, token_count, is_last=False)
        screen_input = scanner.take_prose(self._token_ids) if scanner and self._is_screened else []
        if screen_input and not segments:
            segments.append(Segment(self._choice_index))
        return segments, screen_input

    def _parse_delta(self, length: int | None, token_count: int, *, is_last: bool) -> list[Segment]:
        """Parse the next `length` characters, and the tokens up to the index `token_count`."""
        text = self._unparsed_text[:length]
        token_ids = self._token_ids[self._parsed_token_count : token_count]
        if not (text or token_ids or is_last):
            return []
        self._unparsed_text = self._unparsed_text[len(text) :]
        self._parsed_length += len(text)
        segments: list[Segment]
        if self._model_parser:
            segments = self._model_parser.parse_delta(text, token_ids, is_last)
            if self._buffers_calls and any(segment.contains_call for segment in segments):
                # The syntax is unknown, so only the parser's first fragment shows the call.
                self._in_call = True
                return []
            self._streamed += segments
        else:
            segments = [TextSegment(self._choice_index, text=text)]
        if token_ids and not segments:
            segments.append(Segment(self._choice_index))
        if segments:
            self._attach_tokens(segments[-1], token_count)
        return segments

    def _parse_end(
        self, output: EngineOutput, finish_reason: str
    ) -> tuple[list[Segment], list[str]]:
        model_parser, parsed = self._model_parser, ParsedOutput()
        is_cut = finish_reason != "stop" or isinstance(output.stop_reason, str)
        segments: list[Segment] = []
        if not model_parser or (self._stream and not self._in_call):
            segments = self._parse_delta(None, len(self._token_ids), is_last=True)
        is_buffered = self._in_call or not self._stream
        has_streamed_call = any(segment.contains_call for segment in self._streamed)
        if model_parser and (is_buffered or (has_streamed_call and is_cut) or self._needs_calls):
            parsed = model_parser.parse_output("".join(self._texts), self._token_ids, is_cut)
            if is_buffered:
                segments = self._build_remaining_segments(parsed)
        calls = list(parsed.calls)
        if calls and finish_reason != "stop":
            calls[-1] = replace(calls[-1], fault="cut_short")
        if delivered_count := len(parsed.call_segments):
            calls[delivered_count:] = [replace(c, is_dropped=True) for c in calls[delivered_count:]]
        end = ChoiceEnd(
            self._choice_index,
            finish_reason=finish_reason,
            stop_reason=output.stop_reason,
            calls=calls,
            prose=(parsed.content or "")[: parsed.prose_length],
            has_truncated_call=any(call.fault == "cut_short" for call in calls),
        )
        if model_parser:
            end.reasoning_token_count = model_parser.count_reasoning_tokens(self._token_ids)
        screen_input = []
        if self._scanner and self._is_screened:
            # Calls that the client gets as text are screened as text.
            call_texts = [call.raw_text for call in calls if parsed.call_segments]
            screen_input = self._scanner.take_remainder(self._token_ids, call_texts)
        return [*segments, end], screen_input

    @property
    def _needs_calls(self) -> bool:
        """Whether a judge in shadow mode reads calls that have already been streamed."""
        if self._buffers_calls:
            return False
        return self._judges_calls or bool(self._scanner and self._scanner.in_call)

    def _build_remaining_segments(self, parsed: ParsedOutput) -> list[Segment]:
        """Return what `parsed` holds beyond the segments that were streamed."""
        index, content = self._choice_index, parsed.content or ""
        segments: list[Segment] = []
        if parsed.reasoning is not None:
            reasoning = self._remove_streamed(parsed.reasoning, ReasoningSegment)
            segments.append(ReasoningSegment(index, text=reasoning))
        if parsed.content is not None:
            prose = self._remove_streamed(content[: parsed.prose_length], TextSegment)
            segments.append(TextSegment(index, text=prose))
        segments = segments or [Segment(index)]
        if not parsed.calls:
            self._attach_tokens(segments[-1], len(self._token_ids))
            return segments
        if self._scanner and self._scanner.in_call:
            self._attach_tokens(segments[-1], self._scanner.prose_token_count)
        if rest := content[parsed.prose_length :]:
            segments.append(TextSegment(index, text=rest, contains_call=True))
        segments += parsed.call_segments or [Segment(index, contains_call=True)]
        self._attach_tokens(segments[-1], len(self._token_ids))
        return segments

    def _remove_streamed(self, text: str, kind: type[TextSegment | ReasoningSegment]) -> str:
        streamed = "".join(segment.text for segment in self._streamed if isinstance(segment, kind))
        if text.startswith(streamed):
            return text[len(streamed) :]
        # Some parsers strip the whitespace around a whole text, and not around a streamed one.
        _, separator, rest = text.partition(streamed.strip() or streamed)
        return rest if separator or streamed.strip() else text

    def _attach_tokens(self, segment: Segment, token_count: int) -> None:
        segment.token_ids = self._token_ids[self._parsed_token_count : token_count]
        segment.logprobs = self._logprobs[self._parsed_token_count : token_count]
        self._parsed_token_count = token_count

    def _build_start(self, output: EngineOutput) -> ChoiceStart:
        return ChoiceStart(
            self._choice_index,
            prompt_token_count=len(self._prompt),
            prompt=self._prompt,
            prompt_logprobs=output.prompt_logprobs,
            cached_token_count=output.cached_token_count,
            cache_creation_token_count=output.cache_creation_token_count,
        )
