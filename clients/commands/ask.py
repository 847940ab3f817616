"""The commands `ask`, `witness` and `revise`."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich import box
from rich.table import Table

from logitgate.clients.client import Client, omit_none
from logitgate.clients.commands.common import (
    AuditOption,
    JsonOption,
    KeyOption,
    ModelOption,
    ThresholdOption,
    UrlOption,
    console,
    error_console,
    exit_with_status,
    find_key,
    run_as_auditor,
)
from logitgate.clients.evaluation.cases import EvalResult
from logitgate.clients.qualify import witness
from logitgate.clients.reports.terminal import escape_text
from logitgate.gate.errors import DataError
from logitgate.gate.protocol.wire import DEFAULT_URL, GenerateResponse, ReviseResponse

app = typer.Typer()


@app.command("ask")
def ask_question(
    question: str,
    condition: Annotated[str | None, typer.Option("--condition", "-c", help="EQ(a,b).")] = None,
    grant: Annotated[str | None, typer.Option(help="A token from `logitgate grant`.")] = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    intervention: Literal["reverse", "sham"] | None = None,
    model: ModelOption = None,
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
    audit: AuditOption = False,
    as_json: JsonOption = False,
) -> None:
    """Ask a question. The answer goes to standard output, and the verdict to standard error."""
    request = omit_none(
        question=question,
        condition=condition,
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        intervention=intervention,
        model=model,
    )
    with Client(url, find_key(url, key, audit=audit or bool(intervention))) as client:
        response = client.generate(**request, grant=grant)
    if as_json:
        return _print_json(request, response)
    if response.text:
        console.print(escape_text(response.text), soft_wrap=True)
    receipt = response.receipt
    metrics = omit_none(score=receipt.score, margin=receipt.margin)
    summary_parts: list[str] = [receipt.decision]
    summary_parts += [f"by the {verdict.judge}" for verdict in receipt.verdicts if verdict.denies]
    summary_parts += [f"{name} {value:.2f}" for name, value in metrics.items()]
    summary_parts.append(f"receipt {receipt.id}")
    error_console.print(escape_text(", ".join(summary_parts), "dim"), soft_wrap=True)


@app.command("witness")
def run_witness(
    question: Annotated[str, typer.Argument()] = witness.DEFAULT_QUESTION,
    model: ModelOption = None,
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
) -> None:
    """Run the five arms, and show that only EOS moves. Needs the audit key."""
    run_arms = partial(witness.run_witness_arms, question=question)
    results = run_as_auditor(url, key, model, 1, run_arms)
    titles = ("Arm", "Output", "Best token", "EOS before", "EOS after", "Other logits")
    table = Table(*titles, box=box.SIMPLE_HEAD, pad_edge=False)
    for name, result in zip(witness.ARMS, results, strict=True):
        cells = map(escape_text, _build_arm_cells(result))
        table.add_row(name, *cells, style=None if result.passed else "red")
    console.print(table)
    is_valid = witness.is_witness_valid(results)
    if is_valid:
        console.print("All five arms share one digest: only EOS moved.")
    elif all(result.passed for result in results):
        console.print(
            "The digests differ. Other traffic changes a batch's rounding, so retry when idle."
        )
    exit_with_status(passed=is_valid)


@app.command("revise")
def revise_draft(
    source: Annotated[str, typer.Argument(help="The problem.")],
    draft: Annotated[str, typer.Argument(help="The worked answer to check.")],
    files: Annotated[bool, typer.Option("--files", help="Read both arguments as paths.")] = False,
    threshold: ThresholdOption = None,
    suggest: Annotated[bool, typer.Option(help="Write an edit below the threshold too.")] = True,
    intervention: Literal["keep", "replace"] | None = None,
    model: ModelOption = None,
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check a draft. A terminal shows the diff, and a pipe gets the revised text."""
    if files:
        source = _read_text_file(source)
        draft = _read_text_file(draft)
    request = omit_none(source=source, draft=draft, intervention=intervention, model=model)
    request |= omit_none(threshold=threshold, suggest=None if suggest else False)
    with Client(url, find_key(url, key, audit=bool(intervention))) as client:
        response = client.revise(**request)
    if as_json:
        _print_json(request, response)
    elif response.text is not None and not console.is_terminal:
        typer.echo(response.text.encode(), nl=False)
    elif edit := response.edit:
        diff = escape_text(draft[: edit.start])
        diff += escape_text(edit.old, "strike red")
        diff += escape_text(edit.new, "bold green")
        diff += escape_text(draft[edit.start + len(edit.old) :])
        console.print(diff, soft_wrap=True)
    verdict = f"{response.action}, margin {response.receipt.margin:.2f}"
    if response.edit:
        verdict += f": {response.edit.old!r} became {response.edit.new!r}"
    if suggestion := response.suggestion:
        verdict += f", but it suggests {suggestion.edit.new!r} in place of {suggestion.edit.old!r}"
    if response.error:
        verdict += f", but the edit failed. {response.error.message}"
    error_console.print(escape_text(verdict, "dim"), soft_wrap=True)
    exit_with_status(passed=response.error is None)


def _build_arm_cells(result: EvalResult) -> list[str]:
    receipt = witness.get_receipt(result)
    if receipt is None:
        return [f"error: {result.reason}"]
    return [
        repr(result.text),
        f"{receipt.top_token_text!r} {receipt.top_token_logit:.3f}",
        f"{receipt.eos_logit_stock:.3f}",
        f"{receipt.eos_logit_gated:.3f}",
        str(receipt.non_eos_sha256)[:10],
    ]


def _read_text_file(path: str) -> str:
    try:
        return Path(path).read_bytes().decode()
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"Cannot read {path} as UTF-8 text: {error}") from error


def _print_json(request: dict[str, Any], response: GenerateResponse | ReviseResponse) -> None:
    typer.echo(json.dumps({"request": request, "response": response.model_dump()}, indent=2))
