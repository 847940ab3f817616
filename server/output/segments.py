"""Segments: the typed pieces of output that pass from the parser, via the buffer, to an encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from logitgate.server.policy.conversation import ToolCall

if TYPE_CHECKING:
    from logitgate.server.engine.messages import TokenLogprob

type Logprobs = Mapping[int, TokenLogprob]
"""By token id, the sampled token and its alternatives at one position."""

DENIED = "denied"
"""The `finish_reason` of a choice that the policy ended. Each encoder has its own term for it."""


@dataclass(slots=True)
class Segment:
    """A piece of one choice's output. The base class carries tokens that have no text."""

    choice_index: int
    token_ids: Sequence[int] = ()
    logprobs: Sequence[Logprobs] = ()
    """One for each of `token_ids`, if the request asked for them."""
    screen_input: Sequence[str] = ()
    """The decoded tokens that answer screens must allow before this segment is released."""
    contains_call: bool = False
    """Whether it reveals any part of a tool call, as a call, as text or as tokens."""


@dataclass(slots=True)
class TextSegment(Segment):
    """Part of the answer."""

    text: str = ""


@dataclass(slots=True)
class ReasoningSegment(Segment):
    """Part of the model's reasoning."""

    text: str = ""


@dataclass(slots=True)
class ToolCallSegment(Segment):
    """A whole tool call, or a fragment of one. Only a call's first fragment has a `name`."""

    call_index: int = 0
    call_id: str | None = None
    name: str | None = None
    arguments: str = ""
    contains_call: bool = True


@dataclass(slots=True)
class ChoiceStart(Segment):
    """The first segment of a choice, with what the engine reported about its prompt."""

    prompt_token_count: int = 0
    prompt: Sequence[int] | None = None
    """None in a denial, which echoes nothing."""
    prompt_logprobs: Sequence[Logprobs | None] | None = None
    cached_token_count: int | None = None
    cache_creation_token_count: int | None = None


@dataclass(slots=True)
class ChoiceEnd(Segment):
    """The last segment of a choice."""

    finish_reason: str = "stop"
    """The engine's, or `DENIED`."""
    stop_reason: int | str | None = None
    """The stop string or stop token id that ended it."""
    calls: Sequence[ToolCall] = ()
    """Every call that the model wrote, for the tool rules. An encoder never reads them."""
    prose: str = ""
    """The model's text before its calls, for a retry's prompt. An encoder never reads it."""
    has_truncated_call: bool = False
    reasoning_token_count: int = 0
    unreleased_token_count: int = 0
    """Tokens that count as usage although no segment carries them."""


@dataclass(slots=True)
class AttemptEnd(Segment):
    """Takes the place of `ChoiceEnd` in an attempt that is retried."""

    total_token_count: int = 0
    """The tokens of all attempts so far, released or not."""
    reasoning_token_count: int = 0
