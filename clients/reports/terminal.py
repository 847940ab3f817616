"""Prints a report in the terminal."""

import re

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from logitgate.clients.reports.report import Report, ReportCheck

_MAX_PRINTED_FAILURES = 10
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_CHECK_ATTRIBUTES = {
    "Result": "result",
    "95% interval": "range",
    "Needs": "need",
    "Paper": "paper",
    "": "verdict",
}


def escape_text(text: object, style: str = "") -> Text:
    """Return untrusted `text` so that it is interpreted neither as markup nor as a control code."""
    normalized = str(text).replace("\r\n", "\n")
    return Text(_CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], normalized), style)


def build_check_table(checks: list[ReportCheck], first_column_title: str = "Check") -> Table:
    """Return a table of `checks`, without the columns that are empty in every row."""
    all_attributes = {first_column_title: "name"} | _CHECK_ATTRIBUTES
    attributes = {
        title: name
        for title, name in all_attributes.items()
        if any(getattr(check, name) for check in checks)
    }
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in attributes:
        table.add_column(title, overflow="fold")
    for check in checks:
        style = "bold red" if check.passed is False else ""
        table.add_row(*(escape_text(getattr(check, name), style) for name in attributes.values()))
    return table


def print_report(report: Report, console: Console) -> None:
    console.print(escape_text(report.title, "bold"))
    for host in report.hosts:
        console.print(escape_text(f"Host: {host}"))
    if report.paper:
        console.print(escape_text(f"Paper: {report.paper}"))
    console.print(build_check_table(report.checks))
    if not report.paper:
        console.print(build_check_table(report.families, "Family"))
    for failure in report.failures[:_MAX_PRINTED_FAILURES]:
        location = f"Line {failure.line}" if failure.line else failure.id
        console.print(escape_text(f"{location}: {failure.reason}", "red"))
    if report.failed > _MAX_PRINTED_FAILURES:
        console.print(f"... and {report.failed - _MAX_PRINTED_FAILURES} more, in results.csv.")
    for note in report.notes:
        console.print(escape_text(note, "yellow"), soft_wrap=True)
    if not report.passed:
        console.print("[bold red]FAILED[/]")
    elif report.caveat:
        console.print(f"[bold green]PASSED[/], but {report.caveat}", soft_wrap=True)
    else:
        console.print("[bold green]PASSED[/]")
