"""The commands `eval` and `sweep`."""

from pathlib import Path
from typing import Annotated

import typer

from logitgate.clients.batch import evaluate
from logitgate.clients.commands.common import (
    AuditOption,
    ConcurrencyOption,
    KeyOption,
    ModelOption,
    OutputDirectoryOption,
    OverwriteOption,
    ResumeOption,
    ThresholdOption,
    UrlOption,
    console,
    find_key,
    get_write_mode,
    print_report_and_exit,
)
from logitgate.clients.evaluation.matching import MatchStrictness
from logitgate.clients.reports.terminal import build_check_table, escape_text
from logitgate.clients.sweep import GainSweep
from logitgate.gate.protocol import keys
from logitgate.gate.protocol.wire import DEFAULT_URL

app = typer.Typer()


@app.command("eval")
def evaluate_file(
    file: Annotated[Path, typer.Argument(help="JSONL, JSON, CSV or TSV.")],
    out: OutputDirectoryOption = None,
    resume: ResumeOption = False,
    overwrite: OverwriteOption = False,
    match: Annotated[MatchStrictness, typer.Option(help="How an answer is compared.")] = "exact",
    column: Annotated[
        list[str] | None,
        typer.Option(help="ROLE=NAME, as in expected=gold. The role `other` passes one through."),
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1)] = None,
    temperature: Annotated[float | None, typer.Option(min=0, max=2)] = None,
    threshold: ThresholdOption = None,
    concurrency: ConcurrencyOption = 16,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds for one request.")] = 300,
    retries: Annotated[int, typer.Option(min=0)] = 8,
    grant_key: Annotated[
        Path | None, typer.Option(help="Sign a grant for each row's condition.")
    ] = None,
    model: ModelOption = None,
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
    audit: AuditOption = False,
) -> None:
    """Send every row of a file. Fails unless every expectation holds."""
    output_directory = out or Path(f"{file.stem}-results")
    column_roles = {}
    for assignment in column or []:
        role, _, name = assignment.partition("=")
        column_roles[name] = role
    audit_key = find_key(url, None, audit=True) if audit else None
    report = evaluate(
        file,
        output_directory,
        url=url,
        key=find_key(url, key, audit=False) or audit_key,
        audit_key=audit_key,
        model=model,
        max_tokens=max_tokens,
        temperature=temperature,
        threshold=threshold,
        concurrency=concurrency,
        timeout=timeout,
        retries=retries,
        match=match,
        columns=column_roles,
        mode=get_write_mode(resume=resume, overwrite=overwrite),
        grant_key=keys.load_private(grant_key) if grant_key else None,
        progress=True,
    )
    print_report_and_exit(report, output_directory)


@app.command("sweep")
def sweep_gains(
    results: Annotated[Path, typer.Argument(help="The results.jsonl of `eval --audit`.")],
    out: Annotated[Path | None, typer.Option(help="Default: sweep.html beside it.")] = None,
) -> None:
    """Show which decisions would hold at each gain, from recorded logits."""
    gain_sweep = GainSweep.from_results(results)
    plot_path = out or results.with_name("sweep.html")
    console.print(build_check_table(gain_sweep.build_checks(), "Gain"))
    gain_sweep.write_plot(plot_path)
    console.print(escape_text(f"{gain_sweep.summary} The plot is in {plot_path}"), soft_wrap=True)
