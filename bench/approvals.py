"""`python -m bench.approvals`: what 1,000 replies that wait for a person cost other callers."""

import asyncio
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Annotated

import aiohttp
import httpx
import psutil
import typer
from prometheus_client.parser import text_string_to_metric_families

from bench import load, results
from bench.conversations import ApiName, build_body, read_stream
from bench.load import LoadRequest, RoundResult
from bench.results import Ratio
from bench.scripted_model import TEXT_TOKENS, TOOL_NAME, ToolParserName, build_scripted_model
from bench.servers import MODEL_NAME, SMALL_MODEL, start_server
from logitgate.server.process.launch import LogitgateProcess

WAITING_REPLIES, CALLERS, REQUESTS_PER_ROUND = 1000, 16, 96
BATCH_SIZE = 100
"""The requests that generate at a time, which must be fewer than the host's `max_requests`."""
_API = ApiName.chat


def run_benchmark(
    rounds: int, ledger: str | None, waiting_count: int = WAITING_REPLIES
) -> Iterator[Ratio]:
    """Run `rounds` while the replies wait, against rounds before they start and after they end."""
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    with build_scripted_model(SMALL_MODEL, ToolParserName.hermes) as model:
        host = model.build_host(
            tools={TOOL_NAME: {"allow": "false", "require_approval": "true"}},
            approvals={"wait_timeout": 3600, "max_pending": waiting_count},
        )
        settings = {"request_timeout": 3600} | ({"ledger": ledger} if ledger else {})
        with start_server({MODEL_NAME: host}, **settings) as server:
            server.wait_until_started()

            def run_round() -> RoundResult:
                request = LoadRequest(_API.path, build_body(_API, "Hello", TEXT_TOKENS))
                result = load.send_requests(server, [request] * REQUESTS_PER_ROUND, CALLERS)
                expected = "".join(model.text_words).strip()
                if any(read_stream(_API, reply)[0].strip() != expected for reply in result.replies):
                    raise RuntimeError("The server did not return the script.")
                return result

            run_round()
            idle = [run_round() for _ in range(rounds // 2)]
            process = psutil.Process(server.process.pid)
            idle_bytes = process.memory_info().rss
            with _hold_replies(server, waiting_count):
                kilobytes = (process.memory_info().rss - idle_bytes) / 1024 / waiting_count
                loaded = [run_round() for _ in range(rounds)]
            idle += [run_round() for _ in range(rounds - rounds // 2)]
    yield Ratio(
        f"Another caller's rate beside {waiting_count:,} waiting replies, against none",
        [result.throughput for result in loaded],
        [result.throughput for result in idle],
        "requests/s",
        at_least=0.95,
        notes={"KiB for each waiting reply": kilobytes},
    )


@contextmanager
def _hold_replies(server: LogitgateProcess, reply_count: int) -> Iterator[None]:
    """Keep streams waiting, each for its own approval. Then approve all, and check their calls."""
    headers = {"Authorization": f"Bearer {server.audit_key}"}
    with (
        httpx.Client(base_url=server.url, headers=headers, timeout=60, trust_env=False) as auditor,
        ThreadPoolExecutor(1) as thread,
    ):
        replies = thread.submit(asyncio.run, _send_calls(server.url, reply_count))
        try:
            _wait_until(lambda: replies.done() or _count_waiting(auditor) == reply_count)
            yield
            if replies.done() or _count_waiting(auditor) != reply_count:
                raise RuntimeError("Some replies did not wait to the end of the rounds.")
            for approval in auditor.get("/approvals").json()["approvals"]:
                path = f"/approvals/{approval['id']}"
                auditor.post(path, json={"approve": True}).raise_for_status()
            if not all(read_stream(_API, reply)[1] for reply in replies.result()):
                raise RuntimeError("An approved call was not released.")
        except BaseException:
            server.stop()
            raise


async def _send_calls(url: str, reply_count: int) -> list[bytes]:
    body = build_body(_API, "Take a note.", 300, {TOOL_NAME: "Writes a file."})
    generating = asyncio.Semaphore(BATCH_SIZE)

    async def send_call(http: aiohttp.ClientSession, index: int) -> bytes:
        reply = bytearray()
        await generating.acquire()
        async with http.post(_API.path, json=body | {"user": f"user-{index}"}) as response:
            response.raise_for_status()
            async for chunk in response.content.iter_any():
                reply += chunk
                if b": keep-alive" in reply[-len(chunk) - 16 :]:
                    break
            generating.release()
            return bytes(reply + await response.content.read())

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=3600)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as http:
        return await asyncio.gather(*(send_call(http, index) for index in range(reply_count)))


def _count_waiting(auditor: httpx.Client) -> float:
    families = text_string_to_metric_families(auditor.get("/metrics").text)
    (family,) = (family for family in families if family.name == "logitgate_waiting_replies")
    return sum(sample.value for sample in family.samples)


def _wait_until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(1)


def main(
    rounds: Annotated[int, typer.Option(min=2)] = 6,
    waiting: Annotated[int, typer.Option(min=1)] = WAITING_REPLIES,
    ledger: Annotated[str | None, typer.Option(help="An empty PostgreSQL database.")] = None,
) -> None:
    results.print_ratios(run_benchmark(rounds, ledger, waiting))


if __name__ == "__main__":
    typer.run(main)
