import asyncio
import socket
from contextlib import ExitStack
from functools import partial

import uvicorn
import uvloop
from uvicorn.server import ServerState

from logitgate.server.http import connections
from logitgate.server.http.connections import _CoalescingTransport


class RecordingTransport(list):
    write, closed = list.append, False

    def close(self):
        self.closed = True

    def is_closing(self):
        return self.closed


def test_a_turns_writes_leave_as_one_and_none_is_lost_by_closing_or_sent_after_it():
    async def run_scenario():
        transport = RecordingTransport()
        coalescing = _CoalescingTransport(transport)
        coalescing.write(b"head ")
        coalescing.write(b"body")
        await asyncio.sleep(0)
        coalescing.write(b"last")
        coalescing.close()
        coalescing.write(b"late")
        await asyncio.sleep(0)
        return transport, coalescing.is_closing()

    assert asyncio.run(run_scenario()) == ([b"head body", b"last"], True)


def test_past_the_cap_the_connection_that_stalled_first_is_aborted(monkeypatch):
    monkeypatch.setattr(connections, "WRITE_CHECK_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(connections, "WRITE_TIMEOUT_SECONDS", 3600)
    pools = connections._ConnectionPools(max_idle=10, max_stalled=2)

    async def send_large_body(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": bytes(2**23)})

    async def run_scenario(sockets):
        state = ServerState()
        config = uvicorn.Config(send_large_body, log_config=None, ws="none", timeout_keep_alive=600)
        factory = partial(
            connections._BoundedProtocol, pools, config=config, server_state=state, app_state={}
        )
        server = await asyncio.get_running_loop().create_server(factory, "127.0.0.1", 0)
        addresses = []
        for _ in range(4):
            client = sockets.enter_context(
                socket.create_connection(server.sockets[0].getsockname())
            )
            client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            addresses.append(client.getsockname())
            while addresses[-1] not in [protocol.client for protocol in pools.stalled]:
                await asyncio.sleep(0.02)
        await asyncio.sleep(0.02)
        open_count = len(state.connections)
        is_first_open = addresses[0] in [protocol.client for protocol in state.connections]
        for protocol in list(state.connections):
            protocol.transport.abort()
        server.close()
        await asyncio.sleep(0)
        return open_count, is_first_open

    with ExitStack() as sockets:
        assert uvloop.run(asyncio.wait_for(run_scenario(sockets), 30)) == (2, False)
    assert (pools.idle, pools.stalled) == ({}, {})


def test_a_request_that_times_out_before_its_headers_are_sent_closes_the_connection(caplog):
    pools = connections._ConnectionPools(max_idle=10, max_stalled=10)
    body = bytes(2**24)
    timed_out = asyncio.Event()

    async def send_with_timeout(scope, receive, send):
        headers = [(b"content-length", str(len(body)).encode())]
        # The first response reaches the transport, and fills its buffer, one iteration later.
        await asyncio.sleep(0.01)
        try:
            async with asyncio.timeout(0.05):
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                await send({"type": "http.response.body", "body": body})
        except TimeoutError:
            timed_out.set()

    async def run_scenario():
        config = uvicorn.Config(send_with_timeout, log_config=None, ws="none")
        arguments = {"config": config, "server_state": ServerState(), "app_state": {}}
        factory = partial(connections._BoundedProtocol, pools, **arguments)
        async with await asyncio.get_running_loop().create_server(
            factory, "127.0.0.1", 0
        ) as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n" * 2)
            await timed_out.wait()
            received = await reader.read()
            writer.close()
            await writer.wait_closed()
        return received

    headers, _, remainder = uvloop.run(asyncio.wait_for(run_scenario(), 30)).partition(b"\r\n\r\n")
    assert headers.startswith(b"HTTP/1.1 200 OK")
    assert len(remainder) == len(body)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
