"""The output pipeline: every answer of every route goes through `run_pipeline`."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from typing import TYPE_CHECKING

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from logitgate.server.http.writer import ReplyWriter

if TYPE_CHECKING:
    from logitgate.server.api.prepared import PreparedRequest
    from logitgate.server.hosts.gated import GatedRequest

MAX_INLINE_OUTPUT_LENGTH = 16_384
"""A choice's last output is parsed with its whole text, off the event loop if that is longer."""


async def run_pipeline(gated: GatedRequest, prepared: PreparedRequest, writer: ReplyWriter) -> None:
    """Judge the request, generate, and send what the output judges and the commit release."""
    first_prompts = await gated.judge_request(prepared.request)
    if first_prompts is None:
        gated.record_output()
        return await writer.write_denial(prepared.request.prompts)

    prompts = first_prompts
    while True:
        parsers, buffer = prepared.create_parsers(gated, prompts), gated.create_buffer()
        lengths = [0] * len(parsers)
        async with aclosing(gated.run_attempt(prompts)) as outputs:
            async for choice_index, output in outputs:
                parse = parsers[choice_index].parse_output
                lengths[choice_index] += len(output.text)
                is_slow = output.finish_reason and lengths[choice_index] > MAX_INLINE_OUTPUT_LENGTH
                segments = await asyncio.to_thread(parse, output) if is_slow else parse(output)
                if released := buffer.add_segments(segments):
                    await writer.write_segments(released)
                elif buffer.is_screen_denied:
                    break

        await buffer.finish()
        await gated.commit_calls(buffer, writer.write_keep_alive)
        gated.record_output()
        if (remaining := buffer.take_remaining()) is not None:
            return await writer.write_end(remaining)
        retry = await gated.begin_retry(buffer)
        if retry is None:
            return await writer.write_denial(first_prompts)
        await writer.write_attempt_end([*buffer.take_prose(), retry.attempt_end])
        prompts = retry.prompts


class PipelineResponse(Response):
    """Runs the pipeline while the response is sent, inside the scope of the request's receipt."""

    def __init__(
        self,
        request_scope: AbstractAsyncContextManager[GatedRequest],
        prepare: Callable[[GatedRequest], Awaitable[PreparedRequest]],
    ) -> None:
        super().__init__()
        self._request_scope, self._prepare = request_scope, prepare

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._request_scope as gated:
            prepared = await self._prepare(gated)
            # With it, the middleware can end a stream that has begun with an error event.
            scope["encoder"] = prepared.encoder
            await run_pipeline(gated, prepared, ReplyWriter(gated, prepared.encoder, send))
