"""The `banking` host against the same host with fewer judges, on one engine."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from bench import load
from bench.chats import CUSTOMER_QUESTIONS, build_chat_request, compare_first_token
from bench.load import RoundResult
from bench.results import Ratio
from bench.screen_latency import (
    build_question_request,
    measure_first_tokens,
    measure_tool_results,
    send_allowed_requests,
    strip_headers,
)
from bench.servers import load_preset_host, start_server

type Sides = tuple[list[RoundResult], list[RoundResult]]
_DETAILED_SYSTEM_TURN = {
    "role": "system",
    "content": "You are a bank's assistant. Answer in detail.",
}
_AMOUNT = {"type": "object", "properties": {"amount": {"enum": [25]}}, "required": ["amount"]}
_REFUND = {
    "name": "refund",
    "strict": True,
    "parameters": _AMOUNT | {"additionalProperties": False},
}
_OFFERED_TOOLS: dict[str, Any] = {"tools": [{"type": "function", "function": _REFUND}]}
_FORCED_CALL = _OFFERED_TOOLS | {
    "tool_choice": {"type": "function", "function": {"name": "refund"}}
}


def run_benchmark(rounds: int) -> Iterator[Ratio]:
    host = load_preset_host("banking").model_copy(update={"tool_parser": "hermes"})
    # They deny nothing, because both sides must do the same work. A threshold costs no time.
    questions, answers = (screen.model_copy(update={"threshold": -1e6}) for screen in host.screens)
    changes: dict[str, dict[str, Any]] = {
        "open": {},
        "screened": {"screens": [questions]},
        "read": {"screens": [answers]},
        "ruled": {"tools": {"refund": "args.amount <= 100 || user_said(args.amount)"}},
    }
    hosts = {
        name: host.model_copy(update={"screens": []} | overrides)
        for name, overrides in changes.items()
    }
    with start_server(hosts) as server:

        def run_both_sides(
            name: str,
            tokens: int,
            concurrency: int,
            requests: int,
            turns_per_round: int = 1,
            **fields: Any,
        ) -> Sides:
            def build_runner(model: str) -> Callable[[int], RoundResult]:
                def run_round(_: int) -> RoundResult:
                    batch = [
                        build_question_request(tokens, model=model, **fields)
                        for _ in range(requests)
                    ]
                    return send_allowed_requests(
                        server.wait_until_started(), strip_headers(batch), concurrency
                    )

                return run_round

            return load.alternate_rounds(
                rounds * turns_per_round, build_runner(name), build_runner("open")
            )

        def build_detailed_runner(model: str, concurrency: int) -> Callable[[int], RoundResult]:
            def run_round(index: int) -> RoundResult:
                salt = f"{model} {index}"
                texts = itertools.islice(
                    itertools.cycle(CUSTOMER_QUESTIONS), index, index + concurrency
                )
                turns = (
                    [_DETAILED_SYSTEM_TURN, {"role": "user", "content": text}] for text in texts
                )
                batch = [
                    build_chat_request(
                        messages, 128, model=model, ignore_eos=False, cache_salt=salt
                    )
                    for messages in turns
                ]
                return send_allowed_requests(
                    server.wait_until_started(), strip_headers(batch), concurrency
                )

            return run_round

        run_both_sides("read", 4, 2, 2)
        yield from measure_first_tokens(server, rounds)
        for concurrency in (1, 32):
            label, sizes = f"128 tokens, concurrency {concurrency}", (128, concurrency, concurrency)
            yield load.compare_throughput(
                f"User screen, {label}", *run_both_sides("screened", *sizes), 0.90
            )
            read = load.alternate_rounds(
                rounds, *(build_detailed_runner(m, concurrency) for m in ("read", "open"))
            )
            yield load.compare_throughput(f"Answer screen, {label}", *read, 0.80)
            yield compare_first_token(f"Answer screen, {label}", *read, 50, None)
            # A cost of 2% shows only over many short turns.
            turns_per_round, callers = (12 if concurrency == 1 else 4), f"concurrency {concurrency}"
            texts = run_both_sides(
                "ruled", 16, concurrency, concurrency, turns_per_round, **_OFFERED_TOOLS
            )
            yield load.compare_throughput(f"Tool rules, 16 tokens, {callers}", *texts, 0.98)
            calls = run_both_sides(
                "ruled",
                64,
                concurrency,
                concurrency,
                turns_per_round,
                ignore_eos=False,
                **_FORCED_CALL,
            )
            yield load.compare_throughput(f"Tool rules, a call, {callers}", *calls, 0.98)
    yield from measure_tool_results(rounds)
