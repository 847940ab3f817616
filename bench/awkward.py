"""The cost of pathological bodies, at their size limits and at a tenth of that size."""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from bench import interference, thin
from bench.results import Ratio
from bench.servers import load_preset_host, start_server
from logitgate.gate.protocol.wire import CHAT_PATH, COMPLETIONS_PATH, MESSAGES_PATH, RESPONSES_PATH
from logitgate.server.process.launch import ServerProcess

MAX_HEALTH_MS, MAX_MEMORY_MB, MAX_TENFOLD_RATIO = 200, 100, 12
# A shorter time is noise, and is rounded up to this.
MIN_SECONDS = 0.02
type Body = dict[str, Any]


@dataclass(frozen=True)
class RequestShape:
    """A kind of body: `build_body(size)` makes one, and `limit` is the largest `size`."""

    path: str
    limit: int
    build_body: Callable[[int], Body]
    callers: int = 1


def _build_chat_body(text: Any, **fields: Any) -> Body:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1} | fields


def _build_responses_body(item: Body, count: int) -> Body:
    return {"input": [item] * count, "max_output_tokens": 1}


def _build_grammar_body(**constraint: Any) -> Body:
    return _build_chat_body("Hi", structured_outputs=constraint)


def _build_logprobs_body(tokens: int, **fields: Any) -> Body:
    sampling = {"logprobs": True, "top_logprobs": 20, "ignore_eos": True, "max_tokens": tokens}
    return _build_chat_body("Count.", **sampling, **fields)


_CALL = {"type": "function_call", "call_id": "1", "name": "f"}
_TOOL = {"type": "function", "name": "f", "parameters": {}, "strict": False}
_PART = {"type": "output_text", "text": ""}
SHAPES = {
    "empty calls": RequestShape(
        RESPONSES_PATH, 2000, lambda n: _build_responses_body({"type": "function_call"}, n)
    ),
    "calls with objects": RequestShape(
        RESPONSES_PATH, 2000, lambda n: _build_responses_body(_CALL | {"arguments": {}}, n)
    ),
    "calls": RequestShape(
        RESPONSES_PATH, 2000, lambda n: _build_responses_body(_CALL | {"arguments": "{}"}, n)
    ),
    "items": RequestShape(
        RESPONSES_PATH, 2000, lambda n: _build_responses_body({"role": "user", "content": ""}, n)
    ),
    "wrong parts": RequestShape(
        RESPONSES_PATH,
        2000,
        lambda n: _build_responses_body(
            {"type": "message", "role": "assistant", "content": [{"type": "text"}] * n}, 7
        ),
    ),
    "parts": RequestShape(
        RESPONSES_PATH,
        2000,
        lambda n: _build_responses_body(
            {"type": "message", "role": "assistant", "content": [_PART] * n}, 5
        ),
    ),
    "tools": RequestShape(
        RESPONSES_PATH,
        2000,
        lambda n: {"input": "Hi", "tools": [_TOOL] * n, "max_output_tokens": 1},
    ),
    "wrong tools": RequestShape(RESPONSES_PATH, 2000, lambda n: {"input": "Hi", "tools": [{}] * n}),
    "wrong turns": RequestShape(
        CHAT_PATH, 2000, lambda n: {"messages": [{"role": "tool", "name": 1}] * n}
    ),
    "turns": RequestShape(
        CHAT_PATH, 2000, lambda n: {"messages": [{"role": "user"}] * n, "max_tokens": 1}
    ),
    "blocks": RequestShape(
        MESSAGES_PATH, 2000, lambda n: _build_chat_body([{"type": "tool_result"}] * n)
    ),
    "brackets in a grammar": RequestShape(
        CHAT_PATH, 60_000, lambda n: _build_grammar_body(grammar="[" * n)
    ),
    "brackets in a pattern": RequestShape(
        CHAT_PATH, 60_000, lambda n: _build_grammar_body(json={"pattern": "[" * n})
    ),
    "digits in a count": RequestShape(
        CHAT_PATH, 60_000, lambda n: _build_grammar_body(grammar="{" + "1" * n)
    ),
    "openings of markers": RequestShape(CHAT_PATH, 1_000_000, lambda n: _build_chat_body("<" * n)),
    "floats": RequestShape(
        CHAT_PATH, 2000, lambda n: _build_chat_body("Hi", metadata={"a": [[1e-7] * n] * 15})
    ),
    "spaces": RequestShape(
        CHAT_PATH, 60_000, lambda n: _build_chat_body("hi" + " " * n, model="screened")
    ),
    "accents": RequestShape(
        CHAT_PATH, 450, lambda n: _build_chat_body("a" + "\u0301\u0316" * n, model="screened")
    ),
    "clauses": RequestShape(
        CHAT_PATH,
        240,
        lambda n: _build_chat_body(
            ",\n".join(f"a {n % 7} {i}" for i in range(n)), model="screened"
        ),
    ),
    "log-probabilities": RequestShape(CHAT_PATH, 180, lambda n: _build_logprobs_body(n, n=16)),
    "24 streams of log-probabilities": RequestShape(
        CHAT_PATH, 300, lambda n: _build_logprobs_body(n, stream=True), callers=24
    ),
    "prompt log-probabilities": RequestShape(
        COMPLETIONS_PATH,
        1500,
        lambda n: {"prompt": list(range(n, 2 * n)), "prompt_logprobs": 20, "max_tokens": 1},
    ),
}


def run_benchmark(model: str) -> Iterator[Ratio]:
    yield from interference.run_benchmark()
    with (
        thin.build_thin_model(model) as host,
        start_server(
            {
                "thin": host.model_copy(update={"tool_parser": "hermes", "context": 2048}),
                "screened": load_preset_host("banking"),
            }
        ) as server,
    ):
        server.wait_until_started()
        for name, shape in SHAPES.items():
            _, tenth, full = (
                asyncio.run(_measure_cost(server, shape, shape.limit // part))
                for part in (20, 10, 1)
            )
            status = {"status": float(full.status)}
            yield Ratio(f"{name}: /health", [full.health], [MAX_HEALTH_MS], "ms", None, 1, status)
            yield Ratio(f"{name}: memory", [full.memory], [MAX_MEMORY_MB], "MB", at_most=1)
            seconds = [full.seconds], [tenth.seconds]
            yield Ratio(f"{name}: tenfold", *seconds, "s", at_most=MAX_TENFOLD_RATIO)


@dataclass(frozen=True)
class RequestCost:
    status: int
    seconds: float
    health: float
    """The longest wait for `/health` meanwhile, in ms."""
    memory: float
    """What each request added to the peaks of the server and its engines, in MB."""


async def _measure_cost(server: ServerProcess, shape: RequestShape, size: int) -> RequestCost:
    root = psutil.Process(server.process.pid)
    processes = [root, *root.children(recursive=True)]
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    before, waits = _get_peak_memory(processes), []

    async def send_body(http: aiohttp.ClientSession) -> tuple[int, float]:
        async with http.post(shape.path, json=body) as reply:
            async for _ in reply.content.iter_any():
                pass
        return reply.status, time.perf_counter() - start

    body = shape.build_body(size)
    async with aiohttp.ClientSession(server.url) as http:
        start = time.perf_counter()
        sent = asyncio.gather(*(send_body(http) for _ in range(shape.callers)))
        while not sent.done():
            probe_start = time.perf_counter()
            async with http.get("/health"):
                waits.append(time.perf_counter() - probe_start)
            await asyncio.wait([sent], timeout=0.01)
        status, seconds = max(await sent)
    memory = max((_get_peak_memory(processes) - before) / shape.callers, 0.1)
    return RequestCost(status, max(seconds, MIN_SECONDS), 1e3 * max(waits), memory)


def _get_peak_memory(processes: list[psutil.Process]) -> float:
    lines = (
        Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2]
        for process in processes
    )
    return sum(int(line.split()[0]) for line in lines) * 1024 / 1e6
