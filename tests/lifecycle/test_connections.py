"""The HTTP frontend alone, which listens before any model has loaded."""

import os
import resource
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import httpx
import psutil
import pytest

from logitgate.server.process.launch import ServerProcess, find_free_port
from tests.support.servers import ROOT, make_answer_config, wait_until, write_config

PAGE_REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
FRONTEND_SCRIPT = """
import asyncio, resource, sys
from logitgate.server.http import connections
from logitgate.server.process.serve import run_server
from logitgate.server.process.source import ConfigSource
from logitgate.server.service import Service

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
connections.HEADER_TIMEOUT_SECONDS = 3
connections.WRITE_TIMEOUT_SECONDS = 3
Service.start = lambda *_: asyncio.sleep(600)
run_server(ConfigSource(sys.argv[1]))
"""


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("front"), find_free_port()
    config = write_config(
        directory,
        hosts={"a": make_answer_config("m")},
        port=port,
        state_dir=str(directory),
        request_timeout=12,
    )
    with ServerProcess(
        [sys.executable, "-c", FRONTEND_SCRIPT, config],
        port,
        directory / "log",
        {"LOGITGATE_URL_FILE": str(directory / "url")},
    ) as server:
        yield server.wait_for_path("/health")


def open_connection(server, sent=b"", receive_buffer=None):
    connection = socket.socket()
    connection.settimeout(60)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", httpx.URL(server.url).port))
    connection.sendall(sent)
    return connection


def read_until_closed(connection):
    received = bytearray()
    with connection:
        try:
            while chunk := connection.recv(4096):
                received += chunk
        except ConnectionResetError:
            pass
    return received


def test_more_idle_sockets_than_the_server_has_files_leave_it_reachable(front):
    _, allowed = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, allowed))
    with ExitStack() as sockets:
        for index in range(1100):
            sockets.enter_context(open_connection(front, b"GET /hea" * (index % 2)))
            if index % 100 == 99:
                assert httpx.get(f"{front.url}/health").status_code == 200


def test_a_socket_that_never_finishes_a_request_is_closed(front):
    health = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
    unfinished = [b"", health, health + b"X: " + b"x" * 100_000]
    answered = [health + b"\r\n", health + b"Content-Length: 99\r\n\r\n"]
    connections = [open_connection(front, sent) for sent in unfinished + answered]
    for connection in connections[3:]:
        assert b"200 OK" in connection.recv(4096)
        connection.sendall(b"GET")
    assert [b"HTTP" in read_until_closed(connection) for connection in connections] == [False] * 5


def test_a_body_that_does_not_arrive_is_a_408(front):
    with open_connection(
        front, b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
    ) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 408")


def count_sockets(server):
    return len(psutil.Process(server.process.pid).net_connections("tcp")) - 1


def test_pipelining_sockets_that_read_nothing_leave_the_server_reachable(front):
    with ExitStack() as sockets:
        for index in range(300):
            connection = sockets.enter_context(open_connection(front, receive_buffer=4096))
            connection.sendall(PAGE_REQUEST * 1000)
            if index % 30 == 29:
                assert httpx.get(f"{front.url}/health", timeout=30).status_code == 200
                assert count_sockets(front) <= 140
        wait_until(lambda: count_sockets(front) == 0)
    assert "Too many open files" not in front.log.read_text()


def test_a_write_that_makes_no_progress_is_aborted_and_a_slow_reader_is_not(front):
    last_request = PAGE_REQUEST.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n")
    requests = PAGE_REQUEST * 1499 + last_request
    with (
        open_connection(front, requests, receive_buffer=4096) as stalled,
        open_connection(front, requests, receive_buffer=4096) as slow,
    ):
        received = b""
        # For more than twice the write timeout, far too slowly to drain the server's buffer.
        for _ in range(70):
            received += slow.recv(2048)
            time.sleep(0.1)
        wait_until(lambda: count_sockets(front) == 1)
        assert (received + read_until_closed(slow)).count(b"HTTP/1.1 200 OK") == 1500
        assert read_until_closed(stalled).count(b"HTTP/1.1 200 OK") < 1500


def test_the_health_check_finds_the_servers_port(front):
    env = os.environ | {"LOGITGATE_URL_FILE": str(front.log.with_name("url"))}
    command = [sys.executable, ROOT / "deploy/image/healthcheck"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert f"'503 Service Unavailable' for url '{front.url}/ready'" in result.stderr
