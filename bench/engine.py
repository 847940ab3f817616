"""`python -m bench.engine`: the thin model's engine with and without the gate, and no HTTP."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from random import Random
from typing import Annotated, Any

import typer

from bench.results import Ratio
from bench.servers import SMALL_MODEL
from bench.thin import build_thin_model
from bench.traffic import CALLERS, MAX_TOKENS, MIN_TOKENS
from logitgate.server.config import Config
from logitgate.server.engine.layout import FrontendInfo
from logitgate.server.engine.messages import EngineRequest, EosShiftParams
from logitgate.server.hosts.loader import EngineGroup, load_hosts

type GenerateFunction = Callable[[list[int], dict[str, Any]], AsyncIterator[object]]


async def compare_rates(engine_group: EngineGroup, rounds: int) -> None:
    """The baseline's requests have no gate parameters, so the gate's processor skips them."""
    from vllm import SamplingParams
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind

    from logitgate.server.engine.engine import VllmEngine

    engine = await VllmEngine.start(
        engine_group.names, engine_group.spec, FrontendInfo(), lambda: False, 60
    )

    def generate_gated(prompt: list[int], sampling: dict[str, Any]) -> AsyncIterator[object]:
        return engine.run_request(
            EngineRequest(prompt, EosShiftParams(-100.0), sampling, "", "bench")
        )

    def generate_ungated(prompt: list[int], sampling: dict[str, Any]) -> AsyncIterator[object]:
        params = SamplingParams(**sampling, output_kind=RequestOutputKind.DELTA)
        outputs: AsyncIterator[object] = engine.llm.generate(tokens_input(prompt), params, "")
        return outputs

    try:
        for callers, lengths in (
            (CALLERS, [*range(MIN_TOKENS, MAX_TOKENS + 1)] * 4),
            (1, [4] * 32),
        ):
            rates: dict[GenerateFunction, list[float]] = {generate_gated: [], generate_ungated: []}
            for round_index in range(rounds + 1):
                Random(round_index).shuffle(lengths)
                for side in list(rates)[:: (-1) ** round_index]:
                    rates[side].append(await _measure_rate(side, callers, lengths))
            name = f"Engine alone, concurrency {callers}"
            print(
                Ratio(name, rates[generate_gated][1:], rates[generate_ungated][1:], "requests/s"),
                flush=True,
            )
    finally:
        await engine.close()


async def _measure_rate(generate: GenerateFunction, callers: int, lengths: list[int]) -> float:
    remaining = iter(lengths)

    async def run_caller() -> None:
        for length in remaining:
            # Shorter than a block of the prefix cache, so nothing is reused.
            prompt = list(range(100, 130))
            async for _ in generate(prompt, {"max_tokens": length, "temperature": 0}):
                pass

    start = time.perf_counter()
    await asyncio.gather(*(run_caller() for _ in range(callers)))
    return len(lengths) / (time.perf_counter() - start)


def main(rounds: Annotated[int, typer.Option(min=2)] = 12) -> None:
    with build_thin_model(SMALL_MODEL) as host:
        _, (engine_group,) = load_hosts(Config(hosts={"thin": host}))
        asyncio.run(compare_rates(engine_group, rounds))


if __name__ == "__main__":
    typer.run(main)
