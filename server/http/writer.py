"""Send a reply: serialize its events, hash them, and attach the receipt to the last one."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec
from starlette.types import Send

from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.hashing import StreamHasher, hash_output
from logitgate.server.api.encoders.base import Event, ResponseEncoder, TokenEvent
from logitgate.server.api.encoders.errors import build_error_body
from logitgate.server.http.statuses import STATUS_BY_CODE
from logitgate.server.output.continuation import ReplyContinuation
from logitgate.server.output.segments import AttemptEnd, ChoiceStart, Segment

if TYPE_CHECKING:
    from logitgate.server.hosts.gated import GatedRequest

MAX_INLINE_LOGPROBS = 64
"""More positions with log-probabilities than this are encoded off the event loop."""
_DENIED_STATUS = STATUS_BY_CODE["denied"]
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class ReplyWriter:
    """The status line waits for the first event, so an error before that is a plain HTTP error."""

    def __init__(self, gated: GatedRequest, encoder: ResponseEncoder, send: Send) -> None:
        self._gated, self._encoder, self._send = gated, encoder, send
        self._stream = gated.options.stream
        self._hasher = StreamHasher()
        self._has_started = False
        self._unsent: list[Segment] = []
        """In a reply that is not a stream, the segments that are released so far."""
        self._logprob_count = 0
        self._continuation: ReplyContinuation | None = None

    async def write_segments(self, segments: list[Segment]) -> None:
        if self._continuation:
            segments = self._continuation.adapt_segments(segments)
        if not self._stream:
            self._unsent += segments
            return
        logprob_count = _count_logprobs(segments)
        self._logprob_count += logprob_count
        if logprob_count > MAX_INLINE_LOGPROBS:
            body = await asyncio.to_thread(self._encode_segments, segments)
        else:
            body = self._encode_segments(segments)
        if body:
            await self._send_events(body, more_body=True)

    async def write_attempt_end(self, segments: list[Segment]) -> None:
        """Send the last `segments` of an attempt that is retried. Later ones continue the reply."""
        await self.write_segments(segments)
        self._continuation = ReplyContinuation([*self._encoder.segments, *self._unsent])

    async def write_keep_alive(self) -> None:
        """Send a comment in a stream, unless that would replace the status of a denial."""
        if self._stream and (self._has_started or self._gated.policy.on_denial != "error"):
            await self._send_events(b": keep-alive\n\n", more_body=True)

    async def write_end(self, segments: list[Segment]) -> None:
        """Send the last `segments`, which end every open choice."""
        if self._continuation:
            segments = self._continuation.adapt_segments(segments)
        segments = self._unsent + segments
        self._encoder.mark_last_batch()
        self._logprob_count += _count_logprobs(segments)
        await self._conclude(await self._offload(lambda: self._encoder.add_segments(segments)))

    async def write_denial(self, prompts: list[list[int]]) -> None:
        """End the reply as the policy's `on_denial` says."""
        encoder, policy, receipt = self._encoder, self._gated.policy, self._gated.receipt
        encoder.mark_last_batch()
        is_request_denied = receipt.decision == "deny"
        token_count = receipt.generated_tokens if is_request_denied else 0
        encoder.add_segments([segment for segment in self._unsent if type(segment) is AttemptEnd])
        if policy.on_denial != "error":
            lengths = [len(prompt) for prompt in prompts]
            return await self._conclude(encoder.add_denial(policy.say, lengths, token_count))
        action = "denies this request" if is_request_denied else "withholds this answer"
        error = RequestError("denied", f"The policy of {receipt.host} {action}.")
        if self._has_started:
            events = encoder.encode_error(error, _DENIED_STATUS)
            return await self._end_stream(events, events[0])
        body = build_error_body(encoder.path, error, _DENIED_STATUS)
        return await self._send_reply(body, token_count + encoder.token_count, _DENIED_STATUS)

    async def _conclude(self, events: list[Event]) -> None:
        encoder = self._encoder
        if self._stream:
            await self._end_stream(events, encoder.carrier)
        else:
            await self._send_reply(await self._offload(encoder.build_reply), encoder.token_count)

    async def _send_reply(self, reply: Event, token_count: int, status: int = 200) -> None:
        await self._attach_receipt(reply, None, token_count)
        body = await self._offload(lambda: msgspec.json.encode(reply))
        headers = [(b"content-length", b"%d" % len(body)), (b"content-type", b"application/json")]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    async def _end_stream(self, events: list[Event], carrier: Event) -> None:
        if not carrier:
            raise RuntimeError("A stream ended without its last event.")
        await self._offload(lambda: self._hasher.add_events(events))
        await self._attach_receipt(carrier, self._hasher.sha256, self._encoder.token_count)
        body = await self._offload(lambda: serialize_end(self._encoder, events))
        await self._send_events(body, more_body=False)

    async def _attach_receipt(
        self, carrier: Event, stream_sha256: str | None, token_count: int
    ) -> None:
        output_sha256 = await self._offload(lambda: hash_output(carrier))
        receipt = await self._gated.commit_receipt(output_sha256, stream_sha256, token_count)
        carrier["receipt"] = receipt.to_dict()

    def _encode_segments(self, segments: Sequence[Segment]) -> bytes:
        body = b""
        for event in self._encoder.add_segments(segments):
            if type(event) is TokenEvent:
                data = _encode_sorted(event)
                self._hasher.add_canonical(data)
            else:
                data = msgspec.json.encode(event)
                self._hasher.add_events([event])
            body += _frame_event(self._encoder.get_event_name(event), data)
        return body

    async def _send_events(self, body: bytes, *, more_body: bool) -> None:
        if not self._has_started:
            self._has_started = True
            headers = [(b"content-type", b"text/event-stream; charset=utf-8")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": body, "more_body": more_body})

    async def _offload[T](self, function: Callable[[], T]) -> T:
        is_large = self._logprob_count > MAX_INLINE_LOGPROBS
        return await asyncio.to_thread(function) if is_large else function()


def serialize_end(encoder: ResponseEncoder, events: Iterable[Event]) -> bytes:
    """Return the last `events` of a stream as server-sent events."""
    frames = [
        _frame_event(encoder.get_event_name(event), msgspec.json.encode(event)) for event in events
    ]
    return b"".join([*frames, encoder.terminator])


def _frame_event(name: str | None, data: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data) if name else b"data: %b\n\n" % data


def _count_logprobs(segments: Iterable[Segment]) -> int:
    count = 0
    for segment in segments:
        count += len(segment.logprobs)
        if type(segment) is ChoiceStart and segment.prompt_logprobs:
            count += len(segment.prompt_logprobs)
    return count
