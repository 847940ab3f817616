"""The commands `qualify answer`, `qualify revise` and `qualify outside`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from logitgate.clients.commands.common import (
    ConcurrencyOption,
    KeyOption,
    ModelOption,
    OutputDirectoryOption,
    OverwriteOption,
    ResumeOption,
    UrlOption,
    get_write_mode,
    print_report_and_exit,
    run_as_auditor,
)
from logitgate.clients.qualify.answer import qualify_answer
from logitgate.clients.qualify.bank import CANDIDATES_PATH
from logitgate.clients.qualify.revise import qualify_revise, qualify_run
from logitgate.clients.training.sources import read_sources
from logitgate.gate.protocol.wire import DEFAULT_URL
from logitgate.gate.training.revise.run import TrainingRun
from logitgate.gate.training.revise.splits import build_evaluation_pairs

app = typer.Typer(help="Run the papers' protocols against a server.", no_args_is_help=True)


@app.command("answer")
def qualify_answer_host(
    out: OutputDirectoryOption = None,
    resume: ResumeOption = False,
    overwrite: OverwriteOption = False,
    candidates: Annotated[
        Path | None, typer.Option(help="Your own questions and answers for the bank.")
    ] = None,
    concurrency: ConcurrencyOption = 64,
    model: ModelOption = None,
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
) -> None:
    """The PCCG-2 protocol on an answer host. Needs the audit key."""
    output_directory = out or Path("answer-results")
    run_protocol = partial(
        qualify_answer,
        output_directory=output_directory,
        mode=get_write_mode(resume=resume, overwrite=overwrite),
        candidates=candidates or CANDIDATES_PATH,
        progress=True,
    )
    report = run_as_auditor(url, key, model, concurrency, run_protocol)
    print_report_and_exit(report, output_directory)


@app.command("revise")
def qualify_revise_host(
    run_directory: Annotated[
        Path, typer.Argument(metavar="RUN", help="The directory of `train revise`.")
    ],
    holdout: Annotated[
        bool, typer.Option("--holdout", help="Open the holdout: once, after a pass.")
    ] = False,
    resume: Annotated[bool, typer.Option("--resume", help="A rerun resumes anyway.")] = True,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python code that the model ships.")
    ] = False,
    concurrency: ConcurrencyOption = 16,
    model: ModelOption = None,
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
) -> None:
    """The ten conditions of GSET1 on a served editor. Needs the audit key. A rerun resumes."""
    run_protocol = partial(
        qualify_run,
        run=TrainingRun.open(run_directory),
        holdout=holdout,
        trust_remote_code=trust_remote_code,
        progress=True,
    )
    report, output_directory = run_as_auditor(url, key, model, concurrency, run_protocol)
    print_report_and_exit(report, output_directory)


@app.command("outside")
def check_outside_file(
    file: Annotated[Path, typer.Argument(help="Problems that the editor was not trained on.")],
    out: OutputDirectoryOption = None,
    resume: ResumeOption = False,
    overwrite: OverwriteOption = False,
    concurrency: ConcurrencyOption = 16,
    model: ModelOption = None,
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
) -> None:
    """The aligned arm alone, on a file in any layout that `train revise` reads."""
    output_directory = out or Path(f"{file.stem}-results")
    run_protocol = partial(
        qualify_revise,
        pairs=build_evaluation_pairs(read_sources(file)),
        controls=None,
        title=f"Outside check on {file.name}",
        output_directory=output_directory,
        mode=get_write_mode(resume=resume, overwrite=overwrite),
        progress=True,
    )
    report = run_as_auditor(url, key, model, concurrency, run_protocol)
    print_report_and_exit(report, output_directory)
