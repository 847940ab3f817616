"""The commands `log` and `log verify`."""

import itertools
import re
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer

from logitgate.clients.client import MAX_PAGE_SIZE, Client
from logitgate.clients.commands.common import (
    KeyOption,
    PublicKeysOption,
    UrlOption,
    console,
    create_auditor_client,
    error_console,
    exit_with_status,
    load_trusted_keys,
)
from logitgate.clients.errors import APIError, TransportError
from logitgate.clients.reports import receipts as receipt_rows
from logitgate.clients.reports.files import write_table
from logitgate.clients.reports.terminal import escape_text
from logitgate.clients.verification.log import LogVerifier
from logitgate.clients.verification.records import read_records
from logitgate.gate.errors import DataError
from logitgate.gate.protocol import keys
from logitgate.gate.protocol.receipts import Receipt
from logitgate.gate.protocol.wire import DEFAULT_URL, Label, LoggedDecision

DEFAULT_TABLE_ROWS = 100
DEFAULT_FOLLOW_ROWS = 10
POLL_INTERVAL_SECONDS = 1.0
_DURATION_UNITS = {"m": "minutes", "h": "hours", "d": "days"}

app = typer.Typer()
OutputFormat = Literal["table", "jsonl", "csv"]
TimeOption = Annotated[
    str | None,
    typer.Option(help="A date or time in ISO 8601 (UTC by default), today, yesterday, or 2h."),
]


@app.callback(invoke_without_command=True)
def list_receipts(
    context: typer.Context,
    decision: Annotated[
        list[str] | None,
        typer.Option(help=f"Any of {', '.join(get_args(LoggedDecision))}. Repeat it."),
    ] = None,
    refusals: Annotated[
        bool, typer.Option("--refusals", help="Everything that was denied, withheld or refused.")
    ] = False,
    tool: Annotated[
        str | None,
        typer.Option(help="Requests with a call, allowed or not, under this name in `tools`."),
    ] = None,
    caller: str | None = None,
    subject: str | None = None,
    host: str | None = None,
    judge: Annotated[
        str | None, typer.Option(help="A kind of judge, or a judge's name, that did not allow.")
    ] = None,
    shadow: Annotated[
        Label | None, typer.Option(help="The verdict of a judge in shadow mode.")
    ] = None,
    trace_id: str | None = None,
    since: TimeOption = None,
    until: TimeOption = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1,
            help=f"Default: all, in a table the last {DEFAULT_TABLE_ROWS}, "
            f"and with --follow the last {DEFAULT_FOLLOW_ROWS}.",
        ),
    ] = None,
    after: Annotated[str | None, typer.Option(help="A cursor from GET /receipts.")] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new entries, until Ctrl-C.")
    ] = False,
    output_format: Annotated[OutputFormat, typer.Option("--format")] = "table",
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
) -> None:
    """List each request's decision, its tool calls, and why. Needs the audit key."""
    if context.invoked_subcommand:
        return
    if follow and (until or after):
        raise typer.BadParameter("--follow cannot be combined with --until or --after.")
    filters = {
        "decision": decision,
        "refused": refusals or None,
        "tool": tool,
        "caller": caller,
        "subject": subject,
        "host": host,
        "judge": judge,
        "shadow": shadow,
        "trace_id": trace_id,
        "since": parse_time(since),
        "until": parse_time(until),
        "after": after,
    }
    with create_auditor_client(url, key) as client:
        if follow:
            receipts = _follow_receipts(client, filters, limit or DEFAULT_FOLLOW_ROWS)
            _print_lines(receipts, output_format)
        elif output_format == "table":
            _print_table(client, filters, limit or DEFAULT_TABLE_ROWS)
        else:
            _print_lines(_fetch_receipts(client, filters, "oldest", limit), output_format)


@app.command("verify")
def verify_log(
    held: Annotated[
        list[Path] | None,
        typer.Argument(help="Receipts, responses or results that must be in the log."),
    ] = None,
    public_key: PublicKeysOption = None,
    url: UrlOption = DEFAULT_URL,
    key: KeyOption = None,
) -> None:
    """Find entries that were altered, removed or reordered. Needs the audit key."""
    trusted_keys = load_trusted_keys(public_key)
    receipts = []
    for record in itertools.chain.from_iterable(map(read_records, held or [])):
        if record.receipt is None:
            continue
        if not any(keys.is_signed_by(record.receipt, trusted) for trusted in trusted_keys):
            raise DataError(
                f"{record.location} is not a genuine receipt: no trusted key signed it."
            )
        receipts.append(record.receipt)
    verifier = LogVerifier(trusted_keys, receipts)
    problem_count = 0
    with create_auditor_client(url, key) as client:
        for problem in verifier.find_problems(client.chain()):
            problem_count += 1
            console.print(escape_text(problem, "red"), soft_wrap=True)
    console.print(
        f"Entries: {verifier.entry_count:,}. Replicas: {verifier.replica_count}. "
        f"Problems: {problem_count:,}."
    )
    if verifier.expired_count:
        console.print(f"{verifier.expired_count:,} held receipts are old enough to have expired.")
    if verifier.erased_count:
        console.print(f"Erased subjects in entries: {verifier.erased_count:,}.")
    if not receipts:
        console.print(
            "Not verified: that the log is not truncated. Pass a recent receipt to check."
        )
    exit_with_status(passed=not problem_count)


def parse_time(text: str | None) -> str | None:
    """Convert `today`, `yesterday` or a duration such as `2h` to ISO 8601. Keep any other text."""
    if text is None:
        return None
    now = datetime.now(UTC)
    if text == "today":
        return now.date().isoformat()
    if text == "yesterday":
        return (now - timedelta(days=1)).date().isoformat()
    if match := re.fullmatch(r"(\d{1,5})([mhd])", text):
        duration = timedelta(**{_DURATION_UNITS[match[2]]: int(match[1])})
        return (now - duration).isoformat()
    return text


def _fetch_receipts(
    client: Client, filters: dict[str, Any], order: str, limit: int | None
) -> Iterator[Receipt]:
    page_size = min(limit or MAX_PAGE_SIZE, MAX_PAGE_SIZE)
    return itertools.islice(client.receipts(**filters, order=order, limit=page_size), limit)


def _follow_receipts(
    client: Client, filters: dict[str, Any], backlog_size: int
) -> Iterator[Receipt]:
    """Yield the last `backlog_size` receipts, and then each new one in commit order, forever."""
    query = filters | {"order": "logged"}
    # The cursor is read before the backlog, so that no entry is committed between the two unseen.
    cursor = client.get_receipt_page(**query).next
    backlog = list(_fetch_receipts(client, filters, "newest", backlog_size))
    yield from reversed(backlog)
    backlog_keys = {(receipt.id, receipt.outcome) for receipt in backlog}
    is_connected = True
    while True:
        try:
            page = client.get_receipt_page(**query | {"after": cursor})
        except (TransportError, APIError) as error:
            if isinstance(error, APIError) and error.status < 500 and error.status != 429:
                raise
            if is_connected:
                error_console.print(escape_text(f"{error} Retrying.", "yellow"), soft_wrap=True)
            is_connected = False
            time.sleep(POLL_INTERVAL_SECONDS)
            continue
        is_connected = True
        cursor = page.next
        for receipt in page.receipts:
            if (receipt.id, receipt.outcome) not in backlog_keys:
                yield receipt
        if len(page.receipts) < MAX_PAGE_SIZE:
            time.sleep(POLL_INTERVAL_SECONDS)


def _print_table(client: Client, filters: dict[str, Any], max_rows: int) -> None:
    order = "oldest" if filters["after"] else "newest"
    receipts = list(_fetch_receipts(client, filters, order, max_rows + 1))
    shown_receipts = receipts[:max_rows]
    if order == "newest":
        shown_receipts.reverse()
    console.print(receipt_rows.build_table(shown_receipts))
    if len(receipts) > max_rows:
        error_console.print(
            f"More than {max_rows} entries match. Raise --limit, or use --format csv for all."
        )


def _print_lines(receipts: Iterable[Receipt], output_format: OutputFormat) -> None:
    """Print each receipt as soon as it is fetched, also into a pipe."""
    receipts = _flush_after_each(receipts)
    if output_format == "csv":
        write_table(sys.stdout, receipt_rows.COLUMNS, map(receipt_rows.build_row, receipts))
    elif output_format == "jsonl":
        sys.stdout.writelines(f"{receipt.model_dump_json()}\n" for receipt in receipts)
    else:
        for receipt in receipts:
            console.print(receipt_rows.format_line(receipt), soft_wrap=True)


def _flush_after_each(receipts: Iterable[Receipt]) -> Iterator[Receipt]:
    for receipt in receipts:
        yield receipt
        sys.stdout.flush()
