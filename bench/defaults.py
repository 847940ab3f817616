"""Time the `cpu` preset, and a variant of it for each of its defaults."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import load
from bench.answer import QUESTIONS
from bench.load import LoadRequest
from bench.revise import generate_word_problems
from logitgate.server.config import load_config
from logitgate.server.process.launch import LogitgateProcess, ServerProcess

VARIANTS: dict[str, dict[str, str]] = {
    "the preset": {},
    "idle threads spin": {"GOMP_SPINCOUNT": "300000"},
    "one thread an engine": {"OMP_NUM_THREADS": "1"},
    "compiled": {
        f"LOGITGATE_HOSTS__{host.upper()}__ENGINE": '{"enforce_eager": false}'
        for host in load_config("cpu").hosts
    },
}


def run_benchmark() -> dict[str, dict[str, float]]:
    return {name: _time_variant(env) for name, env in VARIANTS.items()}


def _time_variant(env: dict[str, str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor() as threads:
        start = time.perf_counter()
        with LogitgateProcess("cpu", Path(directory), env) as server:
            server.wait_until_started()
            seconds = {"start": time.perf_counter() - start}
            _time_answers(server, 0)
            _time_revisions(server, 0)
            seconds |= {
                "answers": _time_answers(server, 1),
                "revisions": _time_revisions(server, 1),
            }
            futures = [
                threads.submit(timer, server, 2) for timer in (_time_answers, _time_revisions)
            ]
            seconds["both at once"] = max(future.result() for future in futures)
    return {name: round(value, 1) for name, value in seconds.items()}


def _time_answers(server: ServerProcess, round_index: int) -> float:
    questions = QUESTIONS[12 * round_index : 12 * (round_index + 1)]
    requests = [
        LoadRequest("/generate", {"question": question, "max_tokens": 4}) for question in questions
    ]
    return load.send_requests(server, requests, 1).seconds


def _time_revisions(server: ServerProcess, round_index: int) -> float:
    problems = generate_word_problems(round_index, [0, 7, 0, 7])
    requests = [
        LoadRequest("/revise", {"source": source, "draft": draft}) for source, draft in problems
    ]
    return load.send_requests(server, requests, 1).seconds
