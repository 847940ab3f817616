"""`python -m bench.screens`: the shipped screens' training rows, and their error rates."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from bench.screens import answers, banking, domains, injection, injection_rows
from bench.screens.banking_rows import iterate_answer_rows, iterate_banking_rows
from bench.screens.data import ScreenDatasets
from bench.screens.scoring import print_denial_rates
from logitgate.clients.commands.common import KeyOption, ModelOption, UrlOption, run_as_auditor
from logitgate.clients.evaluation.runner import CaseRunner
from logitgate.gate.artifact import SHIPPED_WEIGHTS_DIRECTORY
from logitgate.gate.protocol.wire import DEFAULT_URL

DataDirectory = Annotated[Path, typer.Argument(help="It has the files that `data.py` names.")]

app = typer.Typer()


@app.command("rows")
def print_rows(
    directory: DataDirectory,
    name: Literal["banking", "banking-answers", "injection", "injection-calibration"],
) -> None:
    """Print the rows that a shipped screen is trained on."""
    data = ScreenDatasets(directory)
    rows = {
        "banking": iterate_banking_rows(data),
        "banking-answers": iterate_answer_rows(data),
        "injection": injection_rows.iterate_injection_rows(data),
        "injection-calibration": injection_rows.iterate_calibration_rows(data),
    }
    print(*map(json.dumps, rows[name]), sep="\n")


@app.command("measure")
def measure_screen(
    directory: DataDirectory,
    name: Literal["banking", "banking-answers", "injection", "trades"],
    split: Literal["development", "holdout"] = "development",
    screen: Annotated[Path | None, typer.Option(help="In place of the shipped one.")] = None,
    out: Path = Path("runs/screens"),
    model: ModelOption = None,
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
) -> None:
    """Print a screen's denial rates. It needs a server with an answer host, and its audit key."""
    data = ScreenDatasets(directory)
    if name == "injection" and split != "holdout":
        raise typer.BadParameter("The injection screen has only a holdout.", param_hint="--split")

    async def run_benchmark(runner: CaseRunner) -> None:
        if name == "trades":
            await domains.measure_trade_screens(runner, data, split, out)
            return
        if name == "banking-answers":
            groups = answers.build_answer_groups(data, split)
        elif name == "banking":
            groups = banking.build_banking_groups(data, split)
        else:
            groups = injection.build_injection_groups(data)
        await print_denial_rates(runner, screen or SHIPPED_WEIGHTS_DIRECTORY / name, groups, out)

    run_as_auditor(url, key, model, 2, run_benchmark)


if __name__ == "__main__":
    app()
