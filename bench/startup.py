"""From `logitgate serve` to the first answer on the `cpu` preset, and the peak memory."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.load import get_resident_memory
from logitgate.clients import Client
from logitgate.server.process.launch import LogitgateProcess


def run_benchmark() -> dict[str, float]:
    """With its cache empty, the first start hashes the models and merges the editor."""
    figures = {}
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(1) as thread:
        for kind in ("first start", "later start"):
            start, peak = time.perf_counter(), 0.0
            with LogitgateProcess(
                "cpu", Path(directory), {"LOGITGATE_CACHE_DIR": f"{directory}/cache"}
            ) as server:
                answer = thread.submit(
                    lambda: Client(server.wait_until_started().url).generate("What is 2 + 2?")
                )
                while not answer.done():
                    peak = max(peak, get_resident_memory(server))
                    time.sleep(0.2)
                answer.result()
                figures[f"{kind}, seconds"] = round(time.perf_counter() - start, 1)
                figures[f"{kind}, peak GiB"] = round(peak, 1)
    return figures
