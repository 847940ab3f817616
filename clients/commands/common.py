"""Options and helpers that several commands share."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from rich.console import Console

from logitgate.clients.client import AsyncClient, Client
from logitgate.clients.evaluation.result_store import WriteMode
from logitgate.clients.evaluation.runner import CaseRunner
from logitgate.clients.reports import terminal
from logitgate.clients.reports.report import Report
from logitgate.gate.errors import DataError
from logitgate.gate.protocol import keys
from logitgate.gate.protocol.wire import is_loopback

console = Console(highlight=False, width=None if sys.stdout.isatty() else 140)
error_console = Console(stderr=True, highlight=False)

UrlOption = Annotated[str, typer.Option(envvar="LOGITGATE_URL", help="The server's URL.")]
KeyOption = Annotated[
    str | None,
    typer.Option(
        help="A key to send. Default: LOGITGATE_API_KEY, or the audit key where one is needed."
    ),
]
AuditOption = Annotated[
    bool, typer.Option("--audit", help="Use the auditor's view, with the audit key.")
]
ModelOption = Annotated[
    str | None, typer.Option(help="A host's name or model. Default: the first host.")
]
ConfigOption = Annotated[
    str,
    typer.Option(
        "--config", envvar="LOGITGATE_CONFIG", help="A TOML file, or the preset cpu or gpu."
    ),
]
ThresholdOption = Annotated[
    float | None, typer.Option(min=0, help="The margin that an edit needs. Default: the host's.")
]
OutputDirectoryOption = Annotated[
    Path | None, typer.Option(help="The directory for results and reports.")
]
ResumeOption = Annotated[bool, typer.Option("--resume", help="Finish an interrupted run.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace existing results.")]
PublicKeysOption = Annotated[
    list[Path] | None, typer.Option("--public-key", help="Default: the local server's public key.")
]
ConcurrencyOption = Annotated[int, typer.Option(min=1, max=1024, help="Requests in flight.")]
JsonOption = Annotated[
    bool, typer.Option("--json", help="Print the request and response, as `verify` reads them.")
]


def find_key(url: str, explicit_key: str | None, *, audit: bool) -> str | None:
    """Return the key to send to `url`. The local audit key file is used only for loopback."""
    if explicit_key:
        return explicit_key
    audit_key = os.environ.get("LOGITGATE_AUDIT_KEY")
    if audit and audit_key:
        return audit_key
    is_local = is_loopback(urlsplit(url if "://" in url else f"//{url}").hostname or "")
    path = keys.get_state_directory() / keys.AUDIT_KEY_FILE
    if audit and is_local and path.exists():
        return path.read_text().strip()
    return os.environ.get("LOGITGATE_API_KEY")


def create_auditor_client(url: str, explicit_key: str | None) -> Client:
    return Client(url, find_key(url, explicit_key, audit=True))


def run_as_auditor[T](
    url: str,
    key: str | None,
    model: str | None,
    concurrency: int,
    task: Callable[[CaseRunner], Awaitable[T]],
) -> T:
    """Connect a `CaseRunner` with the audit key, and return the result of `task` on it."""

    async def run_task() -> T:
        async with AsyncClient(url, find_key(url, key, audit=True)) as client:
            runner = await CaseRunner.connect(client, model, concurrency)
            return await task(runner)

    return asyncio.run(run_task())


def load_trusted_keys(paths: list[Path] | None) -> list[Ed25519PublicKey]:
    local_key_path = (keys.get_state_directory() / keys.SIGNING_KEY_FILE).with_suffix(".pub")
    if not paths and not local_key_path.exists():
        raise DataError(
            "Pass the server's public key with --public-key. Its operator has receipts.pub."
        )
    return [keys.load_public(path) for path in paths or [local_key_path]]


def get_write_mode(*, resume: bool, overwrite: bool) -> WriteMode:
    if resume and overwrite:
        raise typer.BadParameter("Choose --resume or --overwrite, not both.")
    if resume:
        return "resume"
    return "overwrite" if overwrite else "new"


def print_report_and_exit(report: Report, output_directory: Path) -> None:
    terminal.print_report(report, console)
    console.print(
        terminal.escape_text(f"Results and reports are in {output_directory}"), soft_wrap=True
    )
    exit_with_status(passed=report.passed)


def exit_with_status(*, passed: bool) -> None:
    raise typer.Exit(0 if passed else 1)
