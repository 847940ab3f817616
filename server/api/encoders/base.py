"""What every encoder does: track each choice, and turn its segments into events or a reply."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from logitgate.gate.protocol.errors import RequestError
from logitgate.server.api.encoders.errors import build_error_body
from logitgate.server.output.segments import (
    DENIED,
    AttemptEnd,
    ChoiceEnd,
    ChoiceStart,
    Logprobs,
    ReasoningSegment,
    Segment,
    TextSegment,
    ToolCallSegment,
)

type Event = dict[str, Any]


class TokenEvent(dict[str, Any]):
    """An event with ASCII keys and no float. With its keys sorted, its JSON is canonical."""


@dataclass(frozen=True)
class EncoderOptions:
    """What an encoder needs beside the request."""

    request_id: str
    model: str
    stream: bool
    choice_count: int = 1
    choices_per_prompt: int = 1
    fingerprint: str | None = None
    has_format: bool = False
    """Whether the request demands a format, which the operator's denial text would not have."""
    reports_cache: bool = False
    reports_reasoning: bool = False
    hides_tokens: bool = False
    """Token ids and log-probabilities would reveal reasoning that the request excludes."""
    tokens_as_ids: bool = False
    decode_tokens: Callable[[Sequence[int]], str] = str


@dataclass
class ChoiceState:
    """The released segments of one choice."""

    segments: list[Segment] = field(default_factory=list)
    start: ChoiceStart = field(default_factory=lambda: ChoiceStart(-1))
    end: ChoiceEnd | None = None
    token_count: int = 0
    streamed_reasoning_count: int = 0
    retried_reasoning_count: int = 0
    """The reasoning tokens of earlier attempts."""

    @property
    def token_ids(self) -> list[int]:
        return [token_id for segment in self.segments for token_id in segment.token_ids]

    @property
    def logprobs(self) -> list[Logprobs]:
        return [logprobs for segment in self.segments for logprobs in segment.logprobs]

    @property
    def calls(self) -> list[ToolCallSegment]:
        return [segment for segment in self.segments if isinstance(segment, ToolCallSegment)]

    def count_reasoning_tokens(self) -> int:
        """The parser's count at the end. Until then, that of the reasoning segments' tokens."""
        if self.end and self.end.finish_reason != DENIED:
            return self.retried_reasoning_count + self.end.reasoning_token_count
        return self.retried_reasoning_count + self.streamed_reasoning_count

    def join_text(self, kind: type[TextSegment | ReasoningSegment] = TextSegment) -> str | None:
        """Return None if the choice has no segment of this `kind`."""
        texts = [segment.text for segment in self.segments if isinstance(segment, kind)]
        return "".join(texts) if texts else None


class ResponseEncoder(ABC):
    """Encodes one reply. A denial is a reply whose open choices get no further output."""

    path: ClassVar[str]
    terminator: ClassVar[bytes] = b""
    """What follows a stream's last event."""

    def __init__(self, options: EncoderOptions) -> None:
        self._options, self._created = options, int(time.time())
        self._choices = [ChoiceState() for _ in range(options.choice_count)]
        self._denial_text = ""
        self.carrier: Event = {}
        """In a stream that has ended, the object that takes the receipt."""

    @property
    def token_count(self) -> int:
        return sum(choice.token_count for choice in self._choices)

    @property
    def segments(self) -> list[Segment]:
        return [segment for choice in self._choices for segment in choice.segments]

    def add_segments(self, segments: Sequence[Segment]) -> list[Event]:
        """Return their events, or none if the reply is not a stream."""
        events: list[Event] = []
        for segment in segments:
            choice = self._choices[segment.choice_index]
            if type(segment) is AttemptEnd:
                choice.token_count = segment.total_token_count
                choice.retried_reasoning_count += segment.reasoning_token_count
                choice.streamed_reasoning_count = 0
                continue
            choice.segments.append(segment)
            choice.token_count += len(segment.token_ids)
            if isinstance(segment, ChoiceStart):
                choice.start = segment
            elif isinstance(segment, ReasoningSegment):
                choice.streamed_reasoning_count += len(segment.token_ids)
            elif isinstance(segment, ChoiceEnd):
                choice.end = segment
                choice.token_count += segment.unreleased_token_count
            if self._options.stream:
                events += self._encode_segment(segment, choice)
        return events

    def add_denial(self, text: str, prompt_lengths: Sequence[int], token_count: int) -> list[Event]:
        """End every open choice with the operator's `text`. `token_count` is added to the usage."""
        self._denial_text = text
        segments: list[Segment] = []
        for index, choice in enumerate(self._choices):
            if not choice.segments:
                length = prompt_lengths[index // self._options.choices_per_prompt]
                segments.append(ChoiceStart(index, prompt_token_count=length))
            if not choice.end:
                end = ChoiceEnd(index, finish_reason=DENIED, unreleased_token_count=token_count)
                segments.append(end)
                token_count = 0
        return self.add_segments(segments)

    def mark_last_batch(self) -> None:  # noqa: B027
        """Later events are sent only if the receipt is logged, so an error must not repeat them."""

    def encode_error(self, error: RequestError, status: int) -> list[Event]:
        """Return the rest of a stream whose status line has been sent. The first is the error."""
        body = build_error_body(self.path, error, status)
        body["error"] |= {"status": status, "retry_after": error.retry_after}
        return [body]

    def get_event_name(self, event: Event) -> str | None:
        return str(event["type"])

    @abstractmethod
    def build_reply(self) -> Event:
        """Return the whole reply, once every choice has ended."""

    @abstractmethod
    def _encode_segment(self, segment: Segment, choice: ChoiceState) -> list[Event]:
        """The events of the last choice's end also end the stream, and one of them is `carrier`."""

    @property
    def _has_ended(self) -> bool:
        return all(choice.end for choice in self._choices)

    @property
    def _prompt_token_count(self) -> int:
        first_choices = self._choices[:: self._options.choices_per_prompt]
        return sum(choice.start.prompt_token_count for choice in first_choices)

    def _append_denial_text(self, choice: ChoiceState) -> str:
        """Return the operator's text, as a new paragraph if it follows the model's."""
        has_both = self._denial_text and choice.join_text()
        return f"\n\n{self._denial_text}" if has_both else self._denial_text


def has_complete_calls(choice: ChoiceState, end: ChoiceEnd) -> bool:
    """Return whether the client should run the choice's calls."""
    return end.finish_reason == "stop" and not end.has_truncated_call and bool(choice.calls)
