"""A load generator that sends the same requests to our server and to its baseline.

`vllm bench serve` cannot send `/revise`, and its start-up would outlast a round on two cores.
"""

import asyncio
import bisect
import os
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from bench.results import Ratio
from logitgate.server.process.launch import ServerProcess


@dataclass(frozen=True)
class LoadRequest:
    """One POST of a round."""

    path: str
    body: dict[str, Any]
    headers: dict[str, str] = field(default_factory=dict)
    start_offset: float = 0.0
    """The earliest time to send it, in seconds from the start of its round."""


@dataclass(frozen=True)
class RoundResult:
    """The timings and the replies of one round against one server."""

    seconds: float
    first_byte: list[float]
    replies: list[bytes]
    http_cpu: float
    """CPU seconds of the HTTP process, which does all of logitgate's work but the logits hook."""
    engine_cpu: float = 0.0
    """CPU seconds of the engines, including threads that spin."""
    arrivals: list[list[tuple[int, float]]] = field(default_factory=list)
    """For each read of each reply, the bytes received so far and the seconds since the request."""

    @property
    def throughput(self) -> float:
        return len(self.first_byte) / self.seconds

    def find_arrival_times(self, marker: bytes) -> list[float]:
        """Return for each reply the seconds until its first `marker` arrived."""
        return [
            reads[bisect.bisect_left(reads, (reply.index(marker) + len(marker),))][1]
            for reply, reads in zip(self.replies, self.arrivals, strict=True)
        ]


def send_requests(
    server: ServerProcess, requests: Iterable[LoadRequest], concurrency: int
) -> RoundResult:
    first_byte: list[float] = []
    replies: list[bytes] = []
    arrivals: list[list[tuple[int, float]]] = []
    remaining = iter(requests)

    async def send_request(http: aiohttp.ClientSession, request: LoadRequest) -> None:
        start, reply, reads = time.perf_counter(), bytearray(), []
        async with http.post(request.path, json=request.body, headers=request.headers) as response:
            async for chunk in response.content.iter_any():
                reply += chunk
                reads.append((len(reply), time.perf_counter() - start))
        if response.status != 200:
            raise RuntimeError(f"{server.url} answered {response.status}: {bytes(reply)!r}")
        # Stock opens a Responses stream before it has a token, so the first delta is timed there.
        offset = reply.find(b".delta") if reply.startswith(b"event: response.") else 0
        first_byte.append(reads[-1][1] if offset < 0 else next(t for n, t in reads if n > offset))
        replies.append(bytes(reply))
        arrivals.append(reads)

    async def run_worker(http: aiohttp.ClientSession) -> None:
        for request in remaining:
            delay = round_start + request.start_offset - time.perf_counter()
            if delay > 0:
                await asyncio.sleep(delay)
            await send_request(http, request)

    async def run_workers() -> None:
        unbounded = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(server.url, connector=unbounded) as http:
            await asyncio.gather(*(run_worker(http) for _ in range(concurrency)))

    process = psutil.Process(server.process.pid)
    engines = process.children(recursive=True)
    http_before, engine_before = _sum_cpu_seconds([process]), _sum_cpu_seconds(engines)
    round_start = time.perf_counter()
    asyncio.run(run_workers())
    seconds = time.perf_counter() - round_start
    http_cpu = _sum_cpu_seconds([process]) - http_before
    engine_cpu = _sum_cpu_seconds(engines) - engine_before
    return RoundResult(seconds, first_byte, replies, http_cpu, engine_cpu, arrivals)


def _sum_cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def alternate_rounds(
    rounds: int, ours: Callable[[int], RoundResult], baseline: Callable[[int], RoundResult]
) -> tuple[list[RoundResult], list[RoundResult]]:
    """Return the results of `ours` and of `baseline`, which take turns at going first."""
    results: tuple[list[RoundResult], list[RoundResult]] = ([], [])
    for round_index in range(rounds):
        for side in (0, 1) if round_index % 2 == 0 else (1, 0):
            results[side].append((ours, baseline)[side](round_index))
    return results


def compare_throughput(
    name: str, ours: Sequence[RoundResult], baseline: Sequence[RoundResult], at_least: float
) -> Ratio:
    notes = {}
    for label, side in (("our", ours), ("stock's", baseline)):
        if request_count := sum(len(result.replies) for result in side):
            http_cpu = sum(result.http_cpu for result in side)
            engine_cpu = sum(result.engine_cpu for result in side)
            notes[f"{label} HTTP process, CPU ms a request"] = 1e3 * http_cpu / request_count
            notes[f"{label} engine, CPU ms a request"] = 1e3 * engine_cpu / request_count
    rates, baseline_rates = ([result.throughput for result in side] for side in (ours, baseline))
    return Ratio(f"{name}: throughput", rates, baseline_rates, "requests/s", at_least, notes=notes)


def measure_peak_memory(command: Sequence[str], directory: Path, env: Mapping[str, str]) -> float:
    """Run `command`, and return its peak resident memory in MiB."""
    process = subprocess.Popen(
        command, cwd=directory, env={**os.environ, **env}, stdout=subprocess.DEVNULL
    )
    peaks = [0]
    # VmHWM is read, because the peak that wait4 reports includes this process's memory.
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text()
        peaks += [int(line.split()[1]) for line in status.splitlines() if "VmHWM" in line]
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return max(peaks) / 1024


def get_resident_memory(server: ServerProcess) -> float:
    """Return the resident memory of `server` and its engines, in GiB."""
    process = psutil.Process(server.process.pid)
    processes = [process, *process.children(recursive=True)]
    return sum(member.memory_info().rss for member in processes) / 2**30
