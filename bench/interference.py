"""`python -m bench.interference`: the delay of a short request beside another caller's abuse."""

import asyncio
import resource
import socket
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import aiohttp
import psutil
from yarl import URL

from bench.conversations import ApiName, ToolStep, build_body
from bench.results import Ratio, print_ratios
from bench.scripted_model import TOOL_NAME, ToolParserName, build_scripted_model
from bench.servers import MODEL_NAME, SMALL_MODEL, start_server
from logitgate.gate.protocol.wire import CHAT_PATH

MAX_DELAY_MS = 300
MAX_OPEN_FILES, UNREAD_SOCKETS, PIPELINED_REQUESTS = 256, 240, 2000
HISTORY_CALLS = 150
_UNREAD_SECONDS, _TIMEOUT_SECONDS = 20, 10
_TRAILING_SECONDS = 1
"""Probes go on for this long after a case, since the server may still work for it."""
_KEYS = {name: f"the-benchmark-key-of-the-{name}" for name in ("abuser", "bystander")}
_TOOL_RULES = {
    "history": "!called.exists(c, c.name == tool_name && c.args.path == args.path)",
    "matches": r'called.all(c, c.args.to.matches(r"^[\w.]{1,64}@[\w.]{1,255}$"))',
}


def _build_chat(max_tokens: int = 2, **fields: Any) -> dict[str, Any]:
    return build_body(ApiName.chat, "Hi", max_tokens, {TOOL_NAME: ""}) | fields


def _build_constrained_chat(**constraint: Any) -> dict[str, Any]:
    return build_body(ApiName.chat, "Hi", 32) | {"structured_outputs": constraint}


def _build_history_chat(host: str) -> dict[str, Any]:
    steps = [
        ToolStep("notify", {"path": f"/files/{index}", "to": f"user{index}@example.com"}, "Sent.")
        for index in range(HISTORY_CALLS)
    ]
    return build_body(ApiName.chat, "Hi", 300, {TOOL_NAME: ""}, steps) | {"model": host}


_DEEP_JSON = '{"a":' * 1000 + "1" + "}" * 1000
_DEEP_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": _DEEP_JSON}}
_COSTLY_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "pattern": "(.?){200}"}}}
_COSTLY_TOOL = {"name": "f", "strict": True, "parameters": _COSTLY_SCHEMA}
_REJECTED, _CALLED, _FINISHED = b'"invalid_request"', b'"tool_calls"', b"data: [DONE]"
CASES: dict[str, tuple[dict[str, Any], bytes]] = {
    "a long tool_choice": (_build_chat(tool_choice="/a" * 8000), _REJECTED),
    f"a rule over {HISTORY_CALLS} calls": (_build_history_chat("history"), _CALLED),
    "matches in a loop": (_build_history_chat("matches"), _CALLED),
    "a stream_interval of 2^64": (_build_chat(stream_interval=2**64), _REJECTED),
    "a deep schema": (_build_constrained_chat(json=_DEEP_JSON), _REJECTED),
    "deep arguments": (
        _build_chat(messages=[{"role": "assistant", "tool_calls": [_DEEP_CALL]}]),
        _REJECTED,
    ),
    "65 stop strings": (_build_chat(stop=["a"] * 65), _REJECTED),
    "the regex (.?){200}": (_build_constrained_chat(regex="(.?){200}"), _REJECTED),
    "the regex .* 2,000 times": (_build_constrained_chat(regex=".*" * 2000), _REJECTED),
    "a required tool with a costly pattern": (
        _build_chat(tools=[{"type": "function", "function": _COSTLY_TOOL}], tool_choice="required"),
        _REJECTED,
    ),
    "a regex at the ambiguity limit": (_build_constrained_chat(regex="(.?){8}"), _FINISHED),
    "a schema with a maxLength": (
        _build_constrained_chat(json={"type": "string", "maxLength": 5000}),
        _FINISHED,
    ),
}
"""Each body, and the bytes that its reply must contain."""


def run_benchmark() -> Iterator[Ratio]:
    with build_scripted_model(SMALL_MODEL, ToolParserName.hermes) as model:
        hosts = {MODEL_NAME: model.build_host()}
        for name, rule in _TOOL_RULES.items():
            hosts[name] = model.build_host(tools={TOOL_NAME: rule})
        callers = {name: {"key": key} for name, key in _KEYS.items()}
        with start_server(hosts, callers=callers) as server:
            # The server reads this limit later, once it has imported its modules.
            limits = (MAX_OPEN_FILES, MAX_OPEN_FILES)
            psutil.Process(server.process.pid).rlimit(resource.RLIMIT_NOFILE, limits)
            url = server.wait_until_started().url
            for name, (body, expected) in CASES.items():
                abuse = partial(_send_chat, url, "abuser", body, expected)
                yield asyncio.run(_measure_delay(name, url, abuse))
            abuse_sockets = partial(_hold_unread_sockets, url)
            yield asyncio.run(
                _measure_delay(f"{UNREAD_SOCKETS} unread sockets", url, abuse_sockets)
            )


async def _measure_delay(name: str, url: str, abuse: Callable[[], Awaitable[None]]) -> Ratio:
    """Compare the slowest short request during `abuse` with the median one before it."""

    async def run_abuse() -> None:
        await abuse()
        await asyncio.sleep(_TRAILING_SECONDS)

    idle_ms = statistics.median([await _time_short_request(url) for _ in range(9)])
    task, timings = asyncio.create_task(run_abuse()), []
    while not task.done():
        timings.append(await _time_short_request(url))
    await task
    delay_ms = max(1, max(timings) - idle_ms)
    notes = {"ms when idle": idle_ms, "short requests": len(timings)}
    return Ratio(f"Delay beside {name}", [delay_ms], [MAX_DELAY_MS], "ms", at_most=1, notes=notes)


async def _time_short_request(url: str) -> float:
    """Return its milliseconds on a new connection. A failure counts as the whole timeout."""
    start = time.perf_counter()
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            await _send_chat(url, "bystander", build_body(ApiName.chat, "Hi", 2), _FINISHED)
    except (TimeoutError, aiohttp.ClientError):
        return 1e3 * _TIMEOUT_SECONDS
    return 1e3 * (time.perf_counter() - start)


async def _send_chat(url: str, caller: str, body: dict[str, Any], expected: bytes) -> None:
    headers = {"Authorization": f"Bearer {_KEYS[caller]}"}
    async with aiohttp.request("POST", url + CHAT_PATH, json=body, headers=headers) as response:
        reply = await response.read()
    if expected not in reply:
        raise RuntimeError(f"The reply lacks {expected!r}: {reply[-1000:]!r}")


async def _hold_unread_sockets(url: str) -> None:
    """Pipeline requests for the playground page, with no key, and read none of the replies."""
    address, loop = URL(url), asyncio.get_running_loop()
    requests = f"GET / HTTP/1.1\r\nHost: {address.authority}\r\n\r\n".encode() * PIPELINED_REQUESTS
    with ExitStack() as stack:
        for _ in range(UNREAD_SOCKETS):
            connection = stack.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            connection.setblocking(False)
            # The server may already have closed this connection to free its descriptor.
            with suppress(ConnectionError, BlockingIOError):
                await loop.sock_connect(connection, (address.host, address.port))
                connection.send(requests)
        await asyncio.sleep(_UNREAD_SECONDS)


if __name__ == "__main__":
    print_ratios(run_benchmark())
