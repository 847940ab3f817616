"""Cheaper replacements for the two `zmq.asyncio` calls that vLLM makes per request and per step.

pyzmq's own versions poll and re-register the socket several times for each message. That was a
third of the CPU time that an engine step cost the HTTP process.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

import zmq
import zmq.asyncio

# Plain ints, because an operation on pyzmq's enums costs more than the call that takes them.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_DONTWAIT, _SNDMORE = int(zmq.DONTWAIT), int(zmq.SNDMORE)


def replace_send(socket: zmq.asyncio.Socket) -> None:
    """Make `socket.send_multipart` send at once. `socket` must have no high-water mark."""

    def send_multipart(frames: Sequence[Any], *, copy: bool) -> asyncio.Future[None]:
        for frame in frames[:-1]:
            zmq.Socket.send(socket, frame, _DONTWAIT | _SNDMORE, copy)
        zmq.Socket.send(socket, frames[-1], _DONTWAIT, copy)
        sent: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        sent.set_result(None)
        return sent

    vars(socket)["send_multipart"] = send_multipart


def replace_receive(socket: zmq.asyncio.Socket) -> None:
    """Replace `socket.recv_multipart(copy=False)`, for a socket that only one task reads."""
    reader = _SocketReader(socket)
    vars(socket).update(recv_multipart=reader.receive_frames, close=reader.close_socket)


class _SocketReader:
    def __init__(self, socket: zmq.asyncio.Socket) -> None:
        self._socket = socket
        self._descriptor = socket.fileno()
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._loop.add_reader(self._descriptor, self._wake_waiter)

    async def receive_frames(self, *, copy: bool) -> list[zmq.Frame]:
        if not self._has_message():
            self._waiter = self._loop.create_future()
            await self._waiter
        frames = [zmq.Socket.recv(self._socket, _DONTWAIT, copy=False)]
        while frames[-1].more:
            frames.append(zmq.Socket.recv(self._socket, _DONTWAIT, copy=False))
        return frames

    def close_socket(self, linger: int | None = None) -> None:
        if not (self._socket.closed or self._loop.is_closed()):
            self._loop.remove_reader(self._descriptor)
        if self._waiter:
            self._waiter.cancel()
        zmq.asyncio.Socket.close(self._socket, linger)

    def _wake_waiter(self) -> None:
        # The check must run even with no waiter, because it clears the descriptor's signal.
        if self._has_message() and self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _has_message(self) -> bool:
        events: Any = zmq.Socket.get(self._socket, _EVENTS)
        return bool(events & _POLLIN)
