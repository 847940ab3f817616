"""`make bench`: every benchmark, or the named ones, into one JSON file and one plot."""

import os
import platform
from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from bench import (
    answer,
    approvals,
    awkward,
    defaults,
    evaluation,
    examples,
    log,
    processor,
    results,
    revise,
    screened,
    soak,
    startup,
    thin,
    workloads,
)
from bench.servers import SMALL_MODEL


class Benchmark(StrEnum):
    processor = "processor"
    workloads = "workloads"
    answer = "answer"
    thin = "thin"
    screened = "screened"
    revise = "revise"
    approvals = "approvals"
    awkward = "awkward"
    soak = "soak"
    log = "log"
    evaluation = "evaluation"
    startup = "startup"
    defaults = "defaults"
    examples = "examples"


def main(
    parts: Annotated[list[Benchmark] | None, typer.Argument()] = None,
    rounds: Annotated[int, typer.Option(min=2)] = 6,
    model: str = SMALL_MODEL,
    ledger: Annotated[
        str | None, typer.Option(help="An empty PostgreSQL database for the parts beside stock.")
    ] = None,
    out: Path = Path("bench/results"),
) -> None:
    ratio_benchmarks: dict[Benchmark, Callable[[], Iterable[results.Ratio]]] = {
        Benchmark.processor: lambda: processor.run_benchmark(rounds),
        Benchmark.workloads: lambda: workloads.run_benchmark(rounds, ledger),
        Benchmark.answer: lambda: answer.run_benchmark(model, rounds, ledger),
        Benchmark.thin: lambda: thin.run_benchmark(model, rounds, ledger),
        Benchmark.screened: lambda: screened.run_benchmark(rounds),
        Benchmark.revise: lambda: revise.run_benchmark(rounds),
        Benchmark.approvals: lambda: approvals.run_benchmark(rounds, ledger),
        Benchmark.awkward: lambda: awkward.run_benchmark(model),
        Benchmark.soak: lambda: soak.run_benchmark(model),
        Benchmark.log: lambda: log.measure_scaling(model),
        Benchmark.evaluation: evaluation.run_benchmark,
    }
    report_benchmarks: dict[Benchmark, Callable[[], Mapping[str, Any]]] = {
        Benchmark.startup: startup.run_benchmark,
        Benchmark.defaults: defaults.run_benchmark,
        Benchmark.examples: examples.run_benchmark,
    }
    machine: dict[str, Any] = {"platform": platform.platform(), "cores": os.cpu_count()}
    machine |= {"torch": torch.__version__, "instructions": torch.backends.cpu.get_cpu_capability()}
    ratios = []
    for part in parts or Benchmark:
        if part in report_benchmarks:
            machine[part] = report_benchmarks[part]()
            print(machine[part], flush=True)
        else:
            ratios += results.print_ratios(ratio_benchmarks[part]())
        # Saved after each part, so that a later failure loses no results.
        results.save_results(ratios, machine, out)


if __name__ == "__main__":
    typer.run(main)
