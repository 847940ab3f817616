"""The command `train screen`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from logitgate.clients.commands.common import (
    KeyOption,
    ModelOption,
    UrlOption,
    console,
    run_as_auditor,
)
from logitgate.clients.reports.terminal import build_check_table, escape_text
from logitgate.clients.training.labelled import read_labelled_files
from logitgate.clients.training.screen import ScreenJob
from logitgate.gate.errors import DataError
from logitgate.gate.protocol.wire import DEFAULT_URL
from logitgate.gate.screen.loading import SCREEN_FILE
from logitgate.gate.screen.token_screen import Material
from logitgate.gate.training.screen.pipeline import ScreenRecipe


def train_screen(
    files: Annotated[
        list[Path],
        typer.Argument(help="Rows of `messages` or `prompt`. With no `label`, to allow."),
    ],
    out: Annotated[Path, typer.Option(help="The screen's directory. The same command resumes it.")],
    material: Annotated[
        Material, typer.Option("--for", help="The kind of text that it screens.")
    ] = "user",
    allow: Annotated[
        list[str] | None, typer.Option(help="A label that means allow. All others then deny.")
    ] = None,
    off_topic_stock: Annotated[
        bool, typer.Option(help="Deny other topics. Turn it off to deny only what you label so.")
    ] = True,
    false_denials: Annotated[
        float,
        typer.Option(min=0, max=0.5, help="The fraction of texts to allow that may be denied."),
    ] = ScreenRecipe.false_denials,
    broken: Annotated[
        float, typer.Option(min=0, max=0.5, help="The fraction of conversations that may break.")
    ] = ScreenRecipe.broken,
    calibrate_on: Annotated[
        list[Path] | None,
        typer.Option(help="Rows to allow that set the threshold, and are not trained on."),
    ] = None,
    answers_from: Annotated[
        str | None, typer.Option(help="With --for answer: the host that answers the examples.")
    ] = None,
    max_answers: Annotated[
        int, typer.Option(min=0, help="With --for answer: how many of each label it answers.")
    ] = ScreenJob.max_answers,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace the screen in --out, also if it is served."),
    ] = False,
    model: ModelOption = None,
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
) -> None:
    """Train a screen on a running server's reader. Needs the audit key."""
    if (out / SCREEN_FILE).exists() and not overwrite:
        raise DataError(f"{out} holds a screen. Pass --overwrite or another --out.")
    dataset = read_labelled_files(files, allow or ())
    recipe = ScreenRecipe(material, false_denials, broken, seed)
    job = ScreenJob(out, recipe, off_topic_stock, answers_from, max_answers, progress=True)
    calibration = read_labelled_files(calibrate_on or (), allow or ())
    train = partial(job.train, dataset=dataset, calibration_rows=calibration.rows)
    summary = run_as_auditor(url, key, model, 2, train)
    console.print(build_check_table(summary.checks, "Held out"))
    setting = f'screens = [{{ path = "{out.resolve()}" }}]'
    for line in (
        *summary.notes,
        f"The report is {out / 'report.html'}",
        f"Serve it with {setting}",
    ):
        console.print(escape_text(line), soft_wrap=True)
