"""Gate results travel from the workers to the HTTP processes on dedicated sockets.

An RPC would wait for the engine's next step, and delay the caller's first token.
"""

import asyncio
import itertools
import logging
import os
import queue
import tempfile
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
import torch
import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator

from logitgate.server.engine.messages import ResultRoute

HEARTBEAT_MS, HEARTBEAT_TIMEOUT_MS = 2000, 30_000
_RESULTS_DECODER = msgspec.msgpack.Decoder(dict[int, msgspec.Raw])
log = logging.getLogger(__name__)


class PendingResults(Protocol):
    """The gate results of a batch of rows, which may still be on the device."""

    def read(self) -> Sequence[object]: ...


class WorkerSockets:
    """A worker's sockets, one to each HTTP process."""

    def __init__(self, on_abandoned: Callable[[], object]) -> None:
        """`on_abandoned` is called when the last HTTP process has disconnected."""
        self.context = zmq.Context()
        self._on_abandoned = on_abandoned
        self._sockets: dict[int, zmq.Socket[bytes]] = {}
        self._frontend_count = 1
        self._disconnected: set[int] = set()

    def connect_route(self, route: ResultRoute) -> None:
        socket = self.context.socket(zmq.PUSH)
        # With no high-water mark, a dead HTTP process cannot block the engine.
        socket.sndhwm = 0
        if route.keys:
            keys = map(str.encode, route.keys)
            socket.curve_serverkey, socket.curve_publickey, socket.curve_secretkey = keys
            # A node that loses power does not close its connections.
            socket.heartbeat_ivl, socket.heartbeat_timeout = HEARTBEAT_MS, HEARTBEAT_TIMEOUT_MS
        monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        socket.connect(route.address)
        self._sockets[route.index] = socket
        self._frontend_count = route.count
        threading.Thread(
            target=self._watch_disconnect, args=(route.index, monitor), daemon=True
        ).start()

    def send_results(self, results: Iterable[tuple[int, object]]) -> None:
        results_by_frontend: dict[int, dict[int, object]] = defaultdict(dict)
        for nonce, result in results:
            results_by_frontend[nonce % self._frontend_count][nonce] = result
        for index, batch in results_by_frontend.items():
            self._sockets[index].send(msgspec.msgpack.encode(batch))

    def _watch_disconnect(self, index: int, monitor: zmq.Socket[bytes]) -> None:
        with monitor:
            monitor.recv_multipart()
        self._disconnected.add(index)
        if self._disconnected == self._sockets.keys():
            self._on_abandoned()


class ResultSender:
    """Sends a worker's gate results. On a GPU, a thread copies and hashes them first."""

    def __init__(self, sockets: WorkerSockets, max_pending_rows: int) -> None:
        """`send_pending` blocks while `max_pending_rows` results are waiting on the device."""
        self._queue: queue.SimpleQueue[tuple[torch.Event, Sequence[int], PendingResults]]
        self._queue = queue.SimpleQueue()
        self._sockets = sockets
        self._free_rows = threading.Semaphore(max_pending_rows)
        threading.Thread(target=self._run_send_loop, name="logitgate-results", daemon=True).start()

    def send_pending(
        self, nonces: Sequence[int], pending_results: PendingResults, device: torch.device
    ) -> None:
        if device.type == "cpu":
            # There is no device to wait for, and a thread would only wait for a core and the GIL.
            self._read_and_send(nonces, pending_results)
            return
        for _ in nonces:
            self._free_rows.acquire()
        computed = torch.Event(device=device)
        computed.record()
        self._queue.put((computed, nonces, pending_results))

    def _run_send_loop(self) -> None:
        try:
            while True:
                self._send_when_computed(*self._queue.get())
        except Exception:
            # A worker that cannot send results must not pass the health check.
            traceback.print_exc()
            os._exit(1)

    def _send_when_computed(
        self, computed: torch.Event, nonces: Sequence[int], pending_results: PendingResults
    ) -> None:
        computed.synchronize()
        self._read_and_send(nonces, pending_results)
        self._free_rows.release(len(nonces))

    def _read_and_send(self, nonces: Sequence[int], pending_results: PendingResults) -> None:
        self._sockets.send_results(zip(nonces, pending_results.read(), strict=True))


@dataclass(frozen=True)
class _SingleKeyValidator:
    key: bytes

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self.key


class ResultReceiver:
    """Receives gate results in an HTTP process, and drops those with an unexpected nonce."""

    def __init__(self, index: int = 0, count: int = 1, address: str | None = None) -> None:
        """Listen for HTTP process `index` of `count`: on TCP if `address` is set, else on IPC."""
        # A plain socket, because an asyncio one makes a future for each message.
        self._socket = zmq.Context().socket(zmq.PULL)
        self._exit_stack = ExitStack()
        self._exit_stack.callback(self._socket.context.destroy, linger=0)
        route = self._bind_tcp(address) if address else self._bind_ipc()
        self.route = msgspec.structs.replace(route, index=index, count=count)
        self._nonces = itertools.count(count + index, count)
        self._waiting: dict[int, tuple[type, asyncio.Future[Any]]] = {}
        self.dead = False
        """Set once the socket is closed. No output can be verified after that."""
        loop = asyncio.get_running_loop()
        descriptor = self._socket.fileno()
        loop.add_reader(descriptor, self._drain_socket)
        self._exit_stack.callback(loop.remove_reader, descriptor)
        self._drain_socket()

    @contextmanager
    def expect_result[T](self, result_type: type[T]) -> Iterator[tuple[int, asyncio.Future[T]]]:
        """Yield a new nonce, and a future for the result that a worker sends with that nonce."""
        nonce = next(self._nonces)
        result_future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting[nonce] = result_type, result_future
        try:
            yield nonce, result_future
        finally:
            del self._waiting[nonce]

    def close(self) -> None:
        self.dead = True
        self._exit_stack.close()

    def _bind_ipc(self) -> ResultRoute:
        directory = self._exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="logitgate-"))
        address = f"ipc://{directory}/results"
        self._socket.bind(address)
        return ResultRoute(address)

    def _bind_tcp(self, address: str) -> ResultRoute:
        server_public, server_secret = zmq.curve_keypair()
        worker_public, worker_secret = zmq.curve_keypair()
        authenticator = AsyncioAuthenticator(zmq.asyncio.Context.shadow(self._socket.context))
        authenticator.configure_curve_callback("*", _SingleKeyValidator(worker_public))
        authenticator.start()
        self._exit_stack.callback(authenticator.stop)
        socket = self._socket
        is_ipv6 = ":" in address
        socket.curve_secretkey = server_secret
        socket.curve_server = True
        socket.ipv6 = is_ipv6
        socket.bind(f"tcp://[{address}]:*" if is_ipv6 else f"tcp://{address}:*")
        keys = server_public.decode(), worker_public.decode(), worker_secret.decode()
        return ResultRoute(socket.getsockopt_string(zmq.LAST_ENDPOINT), keys=keys)

    def _drain_socket(self) -> None:
        """Read every queued message: the descriptor is edge-triggered, and can fire for none."""
        try:
            with suppress(zmq.Again):
                while True:
                    self._deliver_results(self._socket.recv(zmq.NOBLOCK))
        except Exception:
            log.exception("Cannot receive gate results from the engine.")
            self.close()

    def _deliver_results(self, message: bytes) -> None:
        for nonce, raw in _RESULTS_DECODER.decode(message).items():
            if nonce in self._waiting:
                result_type, result_future = self._waiting[nonce]
                if not result_future.done():
                    result_future.set_result(msgspec.msgpack.decode(raw, type=result_type))
