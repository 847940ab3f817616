"""`python -m bench.traffic`: mixed lengths, one caller and random arrivals, beside stock vLLM."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from random import Random
from typing import Annotated, Any

import typer

from bench import gateway, load, results, thin
from bench.chats import (
    AUTH_HEADERS,
    CUSTOMER_QUESTIONS,
    compare_first_token,
    start_servers_with_rule,
)
from bench.load import LoadRequest, RoundResult
from bench.results import Ratio
from bench.servers import MODEL_NAME, SMALL_MODEL
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.protocol import wire
from logitgate.server.config import AnswerConfig
from logitgate.server.process.launch import ServerProcess

CALLERS, MIN_TOKENS, MAX_TOKENS = 32, 2, 32
_COUNT = "Go on counting to 9999, and write nothing else:"
_HISTORY = [
    {"role": role, "content": f"{index}. {text}"}
    for index, (role, text) in enumerate(
        zip(["user", "assistant"] * 60, itertools.cycle(CUSTOMER_QUESTIONS))
    )
]


class TrafficRoute(StrEnum):
    chat = wire.CHAT_PATH
    completions = wire.COMPLETIONS_PATH
    responses = wire.RESPONSES_PATH
    messages = wire.MESSAGES_PATH
    generate = wire.GenerateRequest.path


@dataclass(frozen=True)
class Traffic:
    """A load of streamed requests on one route."""

    route: TrafficRoute
    prompt_tokens: int
    requests: int
    """The number of requests in one turn."""
    callers: int = CALLERS
    tokens: int | None = None
    """The length of each answer, or None for random lengths."""
    rate: float | None = None
    """Poisson arrivals a second, which do not wait for replies. None for a closed loop."""
    seed: int = 0
    history: bool = False
    """Whether each prompt is the next turn of one long conversation."""

    def build_runner(self, server: ServerProcess, *, ours: bool) -> Callable[[int], RoundResult]:
        def run_round(round_index: int) -> RoundResult:
            rng = Random(repr((self, round_index)))
            lengths = [
                self.tokens or rng.randint(MIN_TOKENS, MAX_TOKENS) for _ in range(self.requests)
            ]
            requests = [self._build_request(self._build_prompt(rng), n, ours=ours) for n in lengths]
            if self.rate is None:
                return load.send_requests(server, requests, self.callers)
            arrivals = itertools.accumulate(rng.expovariate(self.rate) for _ in requests)
            timed = [
                replace(request, start_offset=offset)
                for request, offset in zip(requests, arrivals, strict=True)
            ]
            return load.send_requests(server, timed, len(timed))

        return run_round

    def _build_prompt(self, rng: Random) -> str:
        """Return a prompt that shares no cached block. Each digit and space is one token."""
        start, count = rng.randrange(1000, 9000), max(2, (self.prompt_tokens - 20) // 5)
        return f"{start}. {_COUNT} {' '.join(map(str, range(start, start + count)))}"

    def _build_request(self, text: str, tokens: int, *, ours: bool) -> LoadRequest:
        # Stock has no /generate, and a chat that reports each token's score is the same work.
        route = (
            TrafficRoute.chat if self.route == TrafficRoute.generate and not ours else self.route
        )
        turns = [{"role": "system", "content": "Count."}, *(_HISTORY if self.history else ())]
        turns.append({"role": "user", "content": text})
        bodies: dict[TrafficRoute, dict[str, Any]] = {
            TrafficRoute.chat: {
                "messages": turns,
                "max_tokens": tokens,
                "logprobs": route != self.route,
            },
            TrafficRoute.completions: {"prompt": text, "max_tokens": tokens},
            TrafficRoute.responses: {"input": turns, "max_output_tokens": tokens},
            TrafficRoute.messages: {
                "system": "Count.",
                "messages": turns[1:],
                "max_tokens": tokens,
            },
            TrafficRoute.generate: {"question": text, "max_tokens": tokens},
        }
        common = {"model": MODEL_NAME, "temperature": 0, "stream": True}
        return LoadRequest(route, common | bodies[route], AUTH_HEADERS)


def compare_with_stock(
    name: str,
    ours: ServerProcess,
    stock: ServerProcess,
    mixed: Traffic,
    rounds: int,
    *,
    open_loop: bool,
) -> Iterator[Ratio]:
    def run_both_sides(traffic: Traffic) -> tuple[list[RoundResult], list[RoundResult]]:
        sides = traffic.build_runner(ours, ours=True), traffic.build_runner(stock, ours=False)
        return load.alternate_rounds(rounds, *sides)

    size = f"after {len(_HISTORY)} turns" if mixed.history else f"{mixed.prompt_tokens} tokens"
    label, is_thin = f"{name}, {mixed.route.name}, {size}", name == "thin"
    sides = run_both_sides(mixed)
    yield load.compare_throughput(f"{label}, mixed lengths", *sides, 0.97 if is_thin else 0.99)
    capacity = statistics.fmean(turn.throughput for turn in sides[1])
    sides = run_both_sides(_get_single_caller_traffic(mixed))
    yield load.compare_throughput(f"{label}, one caller", *sides, 0.95 if is_thin else 0.99)
    yield compare_first_token(f"{label}, one caller", *sides, 50, None if is_thin else 1.05)
    for share in (0.5, 0.9) if open_loop else ():
        sides = run_both_sides(replace(mixed, rate=share * capacity))
        yield load.compare_throughput(f"{label}, arrivals at {share:.0%}", *sides, 0.99)
        for percentile, max_ratio in ((50, 1.05), (99, 1.10)):
            arrival_label = f"{label}, arrivals at {share:.0%}"
            yield compare_first_token(
                arrival_label, *sides, percentile, None if is_thin else max_ratio
            )


def compare_with_gateway(
    ours: ServerProcess, proxy: ServerProcess, mixed: Traffic, rounds: int
) -> Iterator[Ratio]:
    for name, traffic, min_ratio in (
        ("mixed lengths", mixed, 6),
        ("one caller", _get_single_caller_traffic(mixed), 3),
    ):
        traffic = replace(traffic, seed=1)
        sides = traffic.build_runner(ours, ours=True), traffic.build_runner(proxy, ours=False)
        sides[1](-1)
        yield load.compare_throughput(
            f"Against LiteLLM, {name}", *load.alternate_rounds(rounds, *sides), min_ratio
        )


def _get_single_caller_traffic(mixed: Traffic) -> Traffic:
    return replace(mixed, callers=1, tokens=4, requests=max(1, mixed.requests // 4))


def main(
    model: Annotated[str, typer.Argument(help="thin, or a chat model.")] = "thin",
    route: Annotated[list[str] | None, typer.Option(help="Default: all five.")] = None,
    prompt_tokens: Annotated[list[int] | None, typer.Option(help="Default: 30 and 4000.")] = None,
    history: Annotated[bool, typer.Option(help="Also a long conversation's next turn.")] = True,
    requests: Annotated[int, typer.Option(help="In a turn. A quarter for long prompts.")] = 128,
    rounds: Annotated[int, typer.Option(min=2)] = 8,
    open_loop: Annotated[bool, typer.Option(help="Also Poisson arrivals.")] = True,
    litellm: Annotated[bool, typer.Option(help="Also LiteLLM's proxy, which it installs.")] = False,
    ledger: Annotated[str | None, typer.Option(help="An empty PostgreSQL database.")] = None,
    out: Path = Path("bench/results/traffic"),
) -> None:
    with ExitStack() as stack:
        host = AnswerConfig(kind="answer", model=model)
        host = stack.enter_context(thin.build_thin_model(SMALL_MODEL)) if model == "thin" else host
        host = host.model_copy(update={"context": 8192, "system": "Count."})
        ours, stock = stack.enter_context(
            start_servers_with_rule(host, Checkpoint.fetch(host.model).directory, ledger)
        )
        ratios: list[Ratio] = []

        def record_ratios(measured: Iterator[Ratio]) -> None:
            ratios.extend(results.print_ratios(measured))
            results.save_results(ratios, {"model": model}, out)

        routes = [TrafficRoute[name] for name in route or TrafficRoute.__members__]
        loads = [
            Traffic(path, size, requests if size < 1000 else max(1, requests // 4))
            for size, path in itertools.product(prompt_tokens or (30, 4000), routes)
        ]
        conversation_routes = [
            path for path in routes if path not in (TrafficRoute.completions, TrafficRoute.generate)
        ]
        loads += [
            Traffic(path, 30, requests, history=True) for path in conversation_routes if history
        ]
        for mixed in loads:
            for server in (ours, stock):
                replace(mixed, requests=2).build_runner(server, ours=server is ours)(-1)
            record_ratios(
                compare_with_stock(model, ours, stock, mixed, rounds, open_loop=open_loop)
            )
        if litellm:
            proxy = stack.enter_context(gateway.start_proxy(stock))
            record_ratios(
                compare_with_gateway(ours, proxy, Traffic(TrafficRoute.chat, 30, requests), rounds)
            )


if __name__ == "__main__":
    typer.run(main)
