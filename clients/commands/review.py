"""The `review` commands, which list, label, export and erase retained texts."""

import itertools
import json
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

import typer
from pydantic import BaseModel, JsonValue, ValidationError
from rich import box
from rich.table import Table

from logitgate.clients.client import Client
from logitgate.clients.commands.common import (
    KeyOption,
    UrlOption,
    console,
    create_auditor_client,
    error_console,
    exit_with_status,
)
from logitgate.clients.reports.terminal import escape_text
from logitgate.gate.errors import DataError
from logitgate.gate.files import write_atomic
from logitgate.gate.protocol.wire import DEFAULT_URL, Label, RetainedText

app = typer.Typer()
NameOption = Annotated[str | None, typer.Option(help="A screen's or a tool's name.")]
_LABELS_BY_KEY: dict[str, Label] = {"a": "allow", "d": "deny"}


class _StoredCall(BaseModel):
    """The fields of a retained tool call that `review` shows."""

    name: str
    arguments: dict[str, JsonValue]
    reason: str | None = None
    raw_text: str = ""


@app.callback(invoke_without_command=True)
def list_texts(
    context: typer.Context,
    host: str | None = None,
    name: NameOption = None,
    subject: str | None = None,
    tool: Annotated[str | None, typer.Option(help="Only the calls of this tool.")] = None,
    refusals: Annotated[bool, typer.Option("--refusals", help="Omit allowed calls.")] = False,
    label: Literal["allow", "deny", "none"] | None = None,
    limit: Annotated[int, typer.Option(min=1)] = 100,
    ask: Annotated[
        bool, typer.Option("--ask", help="Show each text that has no label, and ask for one.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object to a line.")] = False,
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
) -> None:
    """List the denied texts and tool calls that hosts retain. Needs the audit key."""
    if context.invoked_subcommand:
        return
    with create_auditor_client(url, key) as client:
        matching_texts = client.kept(
            host=host,
            name=name,
            subject=subject,
            tool=tool,
            refused=refusals or None,
            label="none" if ask else label,
        )
        texts = list(itertools.islice(matching_texts, limit))
        if ask:
            _prompt_for_labels(client, texts)
        elif as_json:
            for text in texts:
                typer.echo(text.model_dump_json())
        else:
            console.print(_build_table(texts))
        if not texts:
            error_console.print(
                "No text matches. A host retains text only with keep_denied_days or "
                "keep_tool_calls_days."
            )
        elif next(matching_texts, None):
            error_console.print(f"More than {limit} texts match. Raise --limit.")


@app.command("label")
def label_texts(
    verdict: Annotated[
        Literal["allow", "deny", "none"], typer.Argument(help="The correct verdict.")
    ],
    ids: list[str],
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
) -> None:
    """Record the correct verdict for the texts with these ids."""
    with create_auditor_client(url, key) as client:
        for text_id in ids:
            client.label(text_id, None if verdict == "none" else verdict)


@app.command("export")
def export_labels(
    out: Annotated[Path, typer.Argument(help="A JSONL file. Its existing rows are kept.")],
    host: str | None = None,
    name: NameOption = None,
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
) -> None:
    """Write one screen's labelled texts as a file that `train screen` takes."""
    with create_auditor_client(url, key) as client:
        texts = [
            text
            for text in client.kept(host=host, name=name)
            if text.label and text.judge == "screen"
        ]
    screen_names = sorted({text.name for text in texts})
    if not screen_names:
        raise DataError("No screen's text has a label yet.")
    if len(screen_names) > 1:
        raise DataError(
            f"Several screens have labels. Choose one with --name: {', '.join(screen_names)}."
        )
    # Retained texts expire, so the rows of an earlier export are merged and not replaced.
    rows = dict(_read_exported_rows(out)) | {text.text: text.label for text in reversed(texts)}
    lines = (json.dumps({"text": text, "label": label}) + "\n" for text, label in rows.items())
    write_atomic(out, "".join(lines).encode(), 0o600)
    console.print(escape_text(f"Rows in {out}: {len(rows):,}."), soft_wrap=True)


@app.command("erase")
def erase_texts(
    ids: Annotated[
        list[str] | None, typer.Argument(help="The ids of retained texts or approvals.")
    ] = None,
    subject: Annotated[str | None, typer.Option(help="As the log names it.")] = None,
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
) -> None:
    """Erase texts and approvals by id, or all of one subject's, and its name in receipts."""
    if bool(ids) == (subject is not None):
        raise typer.BadParameter("Give either --subject or ids.")
    with create_auditor_client(url, key) as client:
        counts = client.erase_records(subject=subject, ids=ids or None)
    console.print(f"Erased: {counts.erased:,}.")
    if counts.approvals:
        console.print(f"Approvals erased: {counts.approvals:,}.")
    if counts.entries:
        console.print(f"Log entries that no longer name the subject: {counts.entries:,}.")
    # An id that matched nothing may be mistyped, and its text would stay.
    missing_count = len(set(ids)) - counts.erased - counts.approvals if ids else 0
    if missing_count > 0:
        error_console.print(f"Ids that matched nothing: {missing_count:,}.")
        exit_with_status(passed=False)


def _read_exported_rows(path: Path) -> Iterator[tuple[str, Label]]:
    if not path.exists():
        return
    try:
        for line in path.read_bytes().splitlines():
            row = json.loads(line)
            if row.keys() != {"text", "label"}:
                raise ValueError("a row has other fields than `text` and `label`")
            yield row["text"], row["label"]
    except (OSError, ValueError, AttributeError) as error:
        raise DataError(
            f"{path} is not an earlier export, so it was not changed: {error}"
        ) from error


def _format_judge(text: RetainedText) -> str:
    return f"{text.judge} {text.name}{'' if text.enforced else ' (shadow)'}"


def _format_text(text: RetainedText) -> str:
    """Return a screen's text unchanged, and a tool call as `verdict: name(arguments)`."""
    if text.kind == "text":
        return text.text
    verdict = "allow" if text.kind == "allowed_call" else "deny"
    try:
        call = _StoredCall.model_validate_json(text.text)
    except ValidationError:
        # A malformed call is retained as the model wrote it.
        return f"{verdict}: {text.text}"
    reason = f" ({call.reason})" if call.reason else ""
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return f"{verdict}{reason}: {call.raw_text or f'{call.name}({arguments})'}"


def _build_table(texts: list[RetainedText]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("Id", "Time", "Host", "Judge", "Label", "Text"):
        table.add_column(title, overflow="fold", no_wrap=title == "Id")
    for text in texts:
        time = datetime.fromtimestamp(text.created, UTC).strftime("%Y-%m-%d %H:%M")
        cells = text.id, time, text.host, _format_judge(text), text.label or "", _format_text(text)
        table.add_row(*map(escape_text, cells))
    return table


def _prompt_for_labels(client: Client, texts: list[RetainedText]) -> None:
    for text in texts:
        console.print(escape_text(f"\n{text.host}, {_format_judge(text)}:", "dim"))
        console.print(escape_text(_format_text(text)), soft_wrap=True)
        answer = typer.prompt("(a)llow, (d)eny, (s)kip or (q)uit", "s").strip().casefold()[:1]
        if answer == "q":
            return
        if answer in _LABELS_BY_KEY:
            client.label(text.id, _LABELS_BY_KEY[answer])
