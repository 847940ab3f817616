"""Throughput against stock vLLM. The two run in turn, since one GPU may not hold both."""

import asyncio
import time
from pathlib import Path

import httpx

from logitgate.clients.reports.report import ReportCheck
from logitgate.gate.answer.condition import WITNESS_EQUAL
from logitgate.gate.protocol.wire import CHAT_PATH
from logitgate.server.config import Config
from logitgate.server.engine.environment import build_environment
from logitgate.server.process.stock import launch_stock_server

REQUEST_COUNT, MAX_TOKENS, ROUND_COUNT = 64, 32, 3


def measure_throughput(url: str, model: str) -> float:
    """Return the requests per second of the best round, after one warm-up round."""

    async def measure_round(http: httpx.AsyncClient, round_index: int) -> float:
        body = {"model": model, "max_tokens": MAX_TOKENS, "ignore_eos": True, "temperature": 0}
        messages = [
            {"role": "user", "content": f"{round_index}.{i}: count on."}
            for i in range(REQUEST_COUNT)
        ]
        start = time.perf_counter()
        bodies = [body | {"messages": [message]} for message in messages]
        for reply in await asyncio.gather(*(http.post(CHAT_PATH, json=body) for body in bodies)):
            reply.raise_for_status()
        return REQUEST_COUNT / (time.perf_counter() - start)

    async def measure_rounds() -> float:
        headers = {"X-Condition": WITNESS_EQUAL}
        async with httpx.AsyncClient(
            base_url=url, headers=headers, timeout=600, trust_env=False
        ) as http:
            rates = [
                await measure_round(http, round_index) for round_index in range(1 + ROUND_COUNT)
            ]
        return max(rates[1:])

    return asyncio.run(measure_rounds())


def compare_with_stock(name: str, config: Config, rate: float, directory: Path) -> ReportCheck:
    host = config.hosts[name]
    weights = host.fetch_checkpoint().directory
    env = build_environment(config.runner, config.distinct_engine_args)
    with launch_stock_server(name, host, weights, directory / "stock.log", env) as stock:
        stock_rate = measure_throughput(stock.wait_for_path("/health").url, name)
    result = f"{rate / stock_rate:.2f}x ({rate:.1f} and {stock_rate:.1f} requests/s)"
    return ReportCheck(name=f"{name}: throughput against stock vLLM", result=result)
