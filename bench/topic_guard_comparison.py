"""Our screen, against LiteLLM with a MiniLM guard in front of stock vLLM.

python -m bench.topic_guard_comparison
"""

from collections.abc import Callable
from typing import Annotated

import typer

from bench import gateway, load
from bench.chats import compare_first_token, start_servers_with_rule
from bench.load import RoundResult
from bench.screen_latency import build_question_request, send_allowed_requests
from bench.servers import load_preset_host
from logitgate.gate.checkpoint import Checkpoint
from logitgate.server.process.launch import ServerProcess

TOKENS = 16


def main(rounds: Annotated[int, typer.Option(min=2)] = 6) -> None:
    host = load_preset_host("banking")
    # The proxy has no system prompt to add.
    host = host.model_copy(update={"screens": host.screens[:1], "system": None})
    weights = Checkpoint.fetch(host.model, host.revision).directory
    with (
        start_servers_with_rule(host, weights, None, warm=False) as (ours, stock),
        gateway.start_guarded_proxy(stock) as proxy,
    ):
        for callers, requests in ((1, 4), (32, 32)):
            sides = _build_runner(ours, callers, requests), _build_runner(proxy, callers, requests)
            for side in sides:
                side(-1)
            results = load.alternate_rounds(rounds, *sides)
            name = f"Against LiteLLM with MiniLM, concurrency {callers}"
            print(
                load.compare_throughput(name, *results, 1),
                compare_first_token(name, *results, 50, None),
                sep="\n",
            )


def _build_runner(
    server: ServerProcess, callers: int, requests: int
) -> Callable[[int], RoundResult]:
    return lambda _: send_allowed_requests(
        server, [build_question_request(TOKENS) for _ in range(requests)], callers
    )


if __name__ == "__main__":
    typer.run(main)
