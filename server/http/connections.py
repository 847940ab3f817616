"""Limits on connections that hold a file descriptor without making progress.

Opening a connection needs no API key, so three kinds are counted and capped: idle ones, which have
not sent complete request headers; pipelining ones, which have requests queued; and stalled ones,
whose peer is not reading the response.
"""

import asyncio
import contextlib
import resource
import socket
import struct
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from uvicorn._types import ASGI3Application, ASGIReceiveCallable, ASGISendCallable, Scope
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

HEADER_TIMEOUT_SECONDS = 10.0
WRITE_TIMEOUT_SECONDS = 60.0
WRITE_CHECK_INTERVAL_SECONDS = 1.0
MAX_HEADER_BYTES = 2**16
MAX_IDLE_CONNECTIONS = 4096
MAX_STALLED_CONNECTIONS = 4096
MAX_PIPELINING_CONNECTIONS = 4

# tcpi_unacked, tcpi_bytes_acked and tcpi_notsent_bytes of Linux's `struct tcp_info`.
_TCP_INFO = struct.Struct("=24xI92xQ16xI")


class _CoalescingTransport:
    """A transport that sends the writes of one event loop iteration in one system call."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._unsent: list[bytes] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._unsent:
            self._loop.call_soon(self._flush_writes)
        self._unsent.append(data)

    def close(self) -> None:
        self._flush_writes()
        self._transport.close()

    def _flush_writes(self) -> None:
        data = b"".join(self._unsent)
        self._unsent = []
        if data and not self._transport.is_closing():
            self._transport.write(data)


class _PipelineFlowControl(FlowControl):
    """Keeps reading paused while requests are queued.

    Uvicorn resumes after each response, which lets the queue grow faster than it drains.
    """

    def __init__(self, protocol: HttpToolsProtocol) -> None:
        super().__init__(protocol.transport)
        self._pipeline = protocol.pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class _PipeliningRefusedError(Exception):
    """Raised in a parser callback, which is the only way to stop the parser in mid-buffer."""


@dataclass
class _ConnectionPools:
    """The capped connections of one process. Each dict is an ordered set, oldest first."""

    max_idle: int
    max_stalled: int
    idle: dict[HttpToolsProtocol, None] = field(default_factory=dict)
    stalled: dict[HttpToolsProtocol, None] = field(default_factory=dict)
    pipelining: set[HttpToolsProtocol] = field(default_factory=set)


class _BoundedProtocol(HttpToolsProtocol):
    """Uvicorn's HTTP/1.1 protocol, with this module's timeouts and caps."""

    def __init__(self, pools: _ConnectionPools, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._pools = pools
        self._header_timer: asyncio.TimerHandle | None = None
        self._header_bytes = 0
        self._pipelining_refused = False
        self._acked_bytes = 0
        self._write_progress_at = self.loop.time()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(cast(asyncio.Transport, _CoalescingTransport(transport)))
        self.flow = _PipelineFlowControl(self)
        self._schedule_write_check()
        self._mark_idle()
        self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._mark_active()
        self._write_timer.cancel()
        self._pools.stalled.pop(self, None)
        self._pools.pipelining.discard(self)
        self.pipeline.clear()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        if self._pipelining_refused:
            return
        if self in self._pools.idle:
            self._start_header_timer()
        # The parser's callbacks reset this count at the end of the headers and in a body.
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self._pipelining_refused:
            self.transport.abort()

    def on_headers_complete(self) -> None:
        self._mark_active()
        self._header_bytes = 0
        if self.cycle and not self.cycle.response_complete:
            self._admit_pipelined_request()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        """The body of a refused request is discarded, and only the header timer bounds it."""
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self in self._pools.idle:
            # The response was sent before this body ended, so keep-alive starts only now.
            self._mark_active()
            self._mark_idle()
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline and not self.transport.is_closing():
            self._pools.pipelining.discard(self)
            self._mark_idle()
        super().on_response_complete()
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def send_400_response(self, msg: str) -> None:
        if not self._pipelining_refused:
            super().send_400_response(msg)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: ASGI3Application) -> None:
        async def run_app(
            scope: Scope, receive: ASGIReceiveCallable, send: ASGISendCallable
        ) -> None:
            await app(scope, receive, send)
            if not cycle.response_started:
                # The request timed out while earlier responses, which the peer has not read,
                # blocked its headers. Uvicorn would send a plain-text 500 once they drain.
                cycle.disconnected = True
                self.transport.close()

        super()._start_asgi_task(cycle, run_app)

    def _admit_pipelined_request(self) -> None:
        """Past the cap, close after the current response: the client retries (RFC 9112, 9.3.2)."""
        pipelining = self._pools.pipelining
        if self not in pipelining and len(pipelining) >= MAX_PIPELINING_CONNECTIONS:
            self.cycle.keep_alive = False
            self._pipelining_refused = True
            raise _PipeliningRefusedError
        pipelining.add(self)

    def _mark_idle(self) -> None:
        """Add this connection to the idle pool, and close the oldest if the pool is full."""
        idle = self._pools.idle
        idle[self] = None
        if len(idle) > self._pools.max_idle:
            oldest = next(iter(idle))
            del idle[oldest]
            oldest.transport.close()

    def _mark_active(self) -> None:
        self._pools.idle.pop(self, None)
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None

    def _start_header_timer(self) -> None:
        if not self._header_timer:
            self._header_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self.transport.abort)

    def _schedule_write_check(self) -> None:
        self._write_timer = self.loop.call_later(
            WRITE_CHECK_INTERVAL_SECONDS, self._check_write_progress
        )

    def _check_write_progress(self) -> None:
        """Abort if the peer has acknowledged no pending byte for WRITE_TIMEOUT_SECONDS.

        This reads the kernel's counters. The transport's own buffer drains only in steps of a
        third of the socket's buffer, so by that measure a slow reader would look stalled.
        """
        self._schedule_write_check()
        # Under TLS, the socket closes one loop iteration before `connection_lost` is called.
        with contextlib.suppress(OSError):
            tcp_socket = self.transport.get_extra_info("socket")
            tcp_info = tcp_socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            unacked_segments, acked_bytes, unsent_bytes = _TCP_INFO.unpack(tcp_info)
            has_pending_data = unacked_segments or unsent_bytes
            if acked_bytes != self._acked_bytes or not has_pending_data:
                self._acked_bytes = acked_bytes
                self._write_progress_at = self.loop.time()
                self._pools.stalled.pop(self, None)
            elif self.loop.time() - self._write_progress_at >= WRITE_TIMEOUT_SECONDS:
                self.transport.abort()
            else:
                self._mark_stalled()

    def _mark_stalled(self) -> None:
        """Add this connection to the stalled pool, and abort the oldest if the pool is full."""
        stalled = self._pools.stalled
        stalled[self] = None
        if len(stalled) > self._pools.max_stalled:
            oldest = next(iter(stalled))
            del stalled[oldest]
            oldest.transport.abort()


def create_bounded_protocol() -> type[HttpToolsProtocol]:
    """Raise the soft descriptor limit to the hard limit, and return uvicorn's protocol factory."""
    _, max_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_descriptors, max_descriptors))
    pools = _ConnectionPools(
        max_idle=min(MAX_IDLE_CONNECTIONS, max_descriptors // 2),
        max_stalled=min(MAX_STALLED_CONNECTIONS, max_descriptors // 8),
    )
    return cast(type[HttpToolsProtocol], partial(_BoundedProtocol, pools))
