"""The `train condition`, `train screen` and `train revise` commands."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated

import typer

from logitgate.clients.commands.common import console
from logitgate.clients.commands.screen import train_screen
from logitgate.clients.reports.terminal import escape_text
from logitgate.clients.training.sources import read_sources
from logitgate.gate.answer.equality import ConditionGate
from logitgate.gate.errors import DataError
from logitgate.gate.files import hash_file
from logitgate.gate.training.revise.recipe import EditorRecipe, Stage
from logitgate.gate.training.revise.run import TrainingRun

app = typer.Typer(help="Train a screen, an editor or the condition gate.", no_args_is_help=True)
app.command("screen")(train_screen)
Count = Annotated[int, typer.Option(min=1)]


@app.command()
def condition(
    out: Annotated[Path, typer.Option()] = Path("condition.safetensors"),
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Train the 101-parameter condition gate until it has its certificate."""
    if out.exists():
        raise DataError(f"{out} exists already. Choose another --out.")
    from logitgate.gate.training.condition import train_condition_gate

    updates = train_condition_gate(out, seed)
    certificate = ConditionGate.load(out).certificate
    scores = (
        f"equal >= {certificate.lowest_equal:.3f}, unequal <= {certificate.highest_unequal:.3f}"
    )
    console.print(
        escape_text(f"Certified at update {updates}: {scores}. Saved as {out}."), soft_wrap=True
    )


def _load_saved_settings(context: typer.Context, out: Path) -> Path:
    """Use the settings of an existing run in `out` as the defaults of omitted options."""
    if (out / "run.json").exists():
        context.default_map = TrainingRun.open(out).manifest["settings"]
    return out


@app.command()
def revise(
    context: typer.Context,
    files: Annotated[
        list[Path], typer.Argument(help="Worked answers, multiple choice or ready-made pairs.")
    ],
    out: Annotated[
        Path,
        typer.Option(
            help="The run's directory. The same command resumes it.",
            callback=_load_saved_settings,
            is_eager=True,
        ),
    ],
    model: Annotated[
        str, typer.Option(help="The host.")
    ] = "ibm-granite/granite-3.1-1b-a400m-instruct",
    revision: str | None = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the model's own Python code.")
    ] = False,
    start_from: Annotated[
        str | None,
        typer.Option(help="An editor's directory, or `shipped`. Default: a new adapter."),
    ] = None,
    until: Annotated[Stage, typer.Option(help="The last stage to run.")] = "gates",
    seed: int = EditorRecipe.seed,
    held_out: Annotated[
        int, typer.Option(min=1, help="Sources in development, and in the holdout.")
    ] = EditorRecipe.held_out,
    max_chars: Annotated[
        int, typer.Option(min=1, help="Exclude longer problems.")
    ] = EditorRecipe.max_chars,
    max_draft_chars: Annotated[
        int, typer.Option(min=1, help="Exclude longer real drafts.")
    ] = EditorRecipe.max_draft_chars,
    rank: Count = EditorRecipe.rank,
    editor_updates: Count = EditorRecipe.editor_updates,
    editor_sources: Annotated[
        int, typer.Option(min=1, help="Sources in one update.")
    ] = EditorRecipe.editor_sources,
    editor_rate: Annotated[float, typer.Option(min=1e-9)] = EditorRecipe.editor_rate,
    gate_sources: Count = EditorRecipe.gate_sources,
    gate_updates: Count = EditorRecipe.gate_updates,
    false_edit_rate: Annotated[
        float, typer.Option(min=0, max=1, help="Sets the gate's threshold.")
    ] = EditorRecipe.false_edit_rate,
) -> None:
    """Make pairs, train the editor, cache its states, and train the gate of each arm."""
    parameters = {field.name: context.params.get(field.name) for field in fields(EditorRecipe)}
    recipe = EditorRecipe(
        **{name: value for name, value in parameters.items() if value is not None}
    )
    sources_by_file = {file: read_sources(file) for file in files}

    from logitgate.gate.checkpoint import Checkpoint
    from logitgate.gate.revise.editor import SHIPPED_EDITOR, Editor
    from logitgate.gate.training.revise import pipeline

    if Path(model).is_dir():
        model = str(Path(model).resolve())
    checkpoint = Checkpoint.fetch(model, revision, trust_remote_code=trust_remote_code)
    initial_editor = None
    if start_from:
        initial_editor = Editor.open(
            SHIPPED_EDITOR if start_from == "shipped" else Path(start_from)
        )
    trainer = pipeline.EditorTrainer(checkpoint, recipe, initial_editor, console.print)
    run = trainer.prepare_run(
        out, {hash_file(file): rows for file, rows in sources_by_file.items()}
    )
    trainer.train(run, until)
    if until == "gates":
        setting = f'editor = "{run.editor_directory.resolve()}"'
        next_step = f"Serve it with {setting}, then run: logitgate qualify revise {out}"
        console.print(escape_text(next_step), soft_wrap=True)
