"""`python -m bench.workloads`: assistants and agents, on our server and on stock vLLM in turns.

Our side has a caller's key, a rule, a tool parser, tool rules and the audit log.
"""

import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from random import Random
from typing import Annotated, Any

import typer

from bench import load, results
from bench.chats import AUTH_HEADERS, start_servers_with_rule
from bench.conversations import ApiName, ToolStep, build_body, read_stream
from bench.load import LoadRequest, RoundResult
from bench.results import Ratio
from bench.scripted_model import (
    TEXT_TOKENS,
    TOOL_NAME,
    ScriptedModel,
    ToolParserName,
    build_scripted_model,
)
from bench.servers import SMALL_MODEL
from logitgate.server.process.launch import ServerProcess

CALLERS, TURNS_PER_ROUND = 16, 3
PROMPT_TOKENS, RESULT_TOKENS = 300, 60
TOOL_COUNT, MIN_EARLIER_CALLS, MAX_EARLIER_CALLS = 20, 20, 40
TOOL_RULES = {
    TOOL_NAME: 'is_subpath(args.path, "/notes") && !called.exists(c, c.name == "read_inbox")',
    "tool_*": "true",
}


class Workload(StrEnum):
    assistant = "assistant"
    agent = "agent"


# The least ratios to stock: of requests a second, and of requests a CPU second of the HTTP process.
_TARGETS = {Workload.assistant: (0.95, 1.0), Workload.agent: (1.0, 2.0)}


@dataclass(frozen=True)
class WorkloadRunner:
    """Builds one workload's requests, sends them, and checks the replies."""

    model: ScriptedModel
    workload: Workload
    api: ApiName
    callers: int
    turns: int

    def build_runner(self, server: ServerProcess) -> Callable[[int], RoundResult]:
        def run_round(round_index: int) -> RoundResult:
            turns = range(round_index * self.turns, (round_index + 1) * self.turns)
            requests = [
                LoadRequest(self.api.path, self._build_body(caller, turn), AUTH_HEADERS)
                for turn, caller in itertools.product(turns, range(self.callers))
            ]
            result = load.send_requests(server, requests, self.callers)
            for reply in result.replies:
                self._check_reply(server, reply)
            return result

        return run_round

    def _build_body(self, caller: int, turn: int) -> dict[str, Any]:
        if self.workload is Workload.assistant:
            question = self._write_text(PROMPT_TOKENS, self.api, caller, turn)
            return build_body(self.api, question, TEXT_TOKENS)
        # Each turn adds a call to its conversation, so all but its end is in the prefix cache.
        conversation, added = divmod(turn + caller, MAX_EARLIER_CALLS - MIN_EARLIER_CALLS + 1)
        seed = (self.api, caller, conversation)
        steps = [
            ToolStep(
                f"tool_{index % (TOOL_COUNT - 1)}",
                {"path": f"/files/{index}.txt"},
                self._write_text(RESULT_TOKENS, *seed, index),
            )
            for index in range(MIN_EARLIER_CALLS + added)
        ]
        names = [TOOL_NAME, *(f"tool_{index}" for index in range(TOOL_COUNT - 1))]
        tools = {name: self._write_text(40, name) for name in names}
        return build_body(self.api, self._write_text(30, *seed), 300, tools, steps)

    def _write_text(self, token_count: int, *seed: object) -> str:
        return "".join(Random(repr(seed)).choices(self.model.prompt_words, k=token_count))

    def _check_reply(self, server: ServerProcess, reply: bytes) -> None:
        text, arguments = read_stream(self.api, reply)
        expected = self.model.arguments if self.workload is Workload.agent else None
        has_text = text.strip() == "".join(self.model.text_words).strip()
        if not has_text or json.loads(arguments or "null") != expected:
            raise RuntimeError(f"{server.url} did not return the script: {reply[-2000:]!r}")


def run_benchmark(
    rounds: int,
    ledger: str | None,
    *,
    workloads: Iterable[Workload] = Workload,
    apis: Iterable[ApiName] = (ApiName.chat,),
    parser: ToolParserName = ToolParserName.hermes,
    callers: int = CALLERS,
    turns: int = TURNS_PER_ROUND,
    hold_seconds: float = 0,
) -> Iterator[Ratio]:
    with build_scripted_model(SMALL_MODEL, parser) as model:
        host, weights = model.build_host(tools=TOOL_RULES), Path(model.directory)
        with start_servers_with_rule(host, weights, ledger, warm=False) as (ours, stock):
            for api, workload in itertools.product(apis, workloads):
                runner = WorkloadRunner(model, workload, api, callers, turns)
                run_ours, run_stock = runner.build_runner(ours), runner.build_runner(stock)
                run_ours(-1)
                run_stock(-1)
                name = f"{workload.title()}, {api}, {parser}, concurrency {callers}"
                sides = load.alternate_rounds(rounds, run_ours, run_stock)
                yield from _compare_sides(name, runner, *sides)
                if hold_seconds:
                    print(f"{name}: loading PID {ours.process.pid} for {hold_seconds:g} s.")
                    print(f"Ours is {ours.url}. Stock is PID {stock.process.pid}.", flush=True)
                    _repeat_rounds(run_ours, rounds, hold_seconds)


def _repeat_rounds(run_round: Callable[[int], object], first_index: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for round_index in itertools.count(first_index):
        if time.monotonic() > deadline:
            return
        run_round(round_index)


def _compare_sides(
    name: str, runner: WorkloadRunner, ours: list[RoundResult], stock: list[RoundResult]
) -> Iterator[Ratio]:
    def measure_rounds(measure: Callable[[RoundResult], float]) -> tuple[list[float], list[float]]:
        return list(map(measure, ours)), list(map(measure, stock))

    def get_word_times(result: RoundResult, word: str) -> list[float]:
        return result.find_arrival_times(word.encode())

    def get_first_token_ms(result: RoundResult) -> float:
        return 1e3 * statistics.median(get_word_times(result, first_word))

    def get_token_gap_ms(result: RoundResult) -> float:
        starts, ends = get_word_times(result, first_word), get_word_times(result, last_word)
        spans = [end - start for start, end in zip(starts, ends, strict=True)]
        return 1e3 * statistics.fmean(spans) / (TEXT_TOKENS - 1)

    # A parser may strip the space before the first word.
    first_word, last_word = runner.model.text_words[0].lstrip(), runner.model.text_words[-1]
    min_rate, min_cpu_rate = _TARGETS[runner.workload]
    yield load.compare_throughput(name, ours, stock, min_rate)
    cpu_rates = measure_rounds(lambda result: len(result.replies) / result.http_cpu)
    yield Ratio(f"{name}: HTTP process", *cpu_rates, "requests/CPU second", min_cpu_rate)
    yield Ratio(f"{name}: first token p50", *measure_rounds(get_first_token_ms), "ms")
    yield Ratio(f"{name}: mean gap between text tokens", *measure_rounds(get_token_gap_ms), "ms")


def main(
    workloads: Annotated[list[Workload] | None, typer.Argument(help="Default: both.")] = None,
    api: Annotated[list[ApiName] | None, typer.Option(help="Default: chat.")] = None,
    parser: ToolParserName = ToolParserName.hermes,
    callers: Annotated[int, typer.Option(min=1)] = CALLERS,
    rounds: Annotated[int, typer.Option(min=2)] = 6,
    quick: Annotated[bool, typer.Option(help="2 rounds of one request for each caller.")] = False,
    hold: Annotated[
        float, typer.Option(help="Seconds of further load on our server alone, for a profiler.")
    ] = 0,
    ledger: Annotated[str | None, typer.Option(help="An empty PostgreSQL database.")] = None,
    out: Path = Path("bench/results/workloads"),
) -> None:
    ratios = run_benchmark(
        2 if quick else rounds,
        ledger,
        workloads=workloads or Workload,
        apis=api or [ApiName.chat],
        parser=parser,
        callers=callers,
        turns=1 if quick else TURNS_PER_ROUND,
        hold_seconds=hold,
    )
    results.save_results(results.print_ratios(ratios), {"parser": parser}, out)


if __name__ == "__main__":
    typer.run(main)
