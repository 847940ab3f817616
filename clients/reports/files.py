"""Writes a report as JSON, CSV and one self-contained HTML page."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

from logitgate.clients.evaluation.cases import EvalResult
from logitgate.clients.evaluation.result_store import ResultStore
from logitgate.clients.evaluation.tool_calls import format_calls
from logitgate.clients.reports import page
from logitgate.clients.reports.report import Report, ReportCheck
from logitgate.gate.files import write_atomic

_PLAIN_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_CHECK_COLUMNS = (
    "section", "name", "result", "count", "total", "low", "high", "needs", "paper", "verdict",
)  # fmt: skip
_REQUEST_COLUMNS = ("question", "condition", "source", "draft")
_OUTCOME_COLUMNS = (
    "expected", "expected_decision", "decision", "text", "margin", "passed", "error", "reason",
)  # fmt: skip
_RESULT_COLUMNS = ("row", "line", "family", *_REQUEST_COLUMNS, *_OUTCOME_COLUMNS, "receipt_id")
_CONVERSATION_COLUMNS = ("messages", "expected_calls", "calls")


def write_reports(report: Report, store: ResultStore) -> None:
    """Write report.json, report.html, report.csv and results.csv into the store's directory."""
    directory = store.directory
    write_atomic(directory / "report.json", report.model_dump_json(indent=2).encode() + b"\n")
    histograms = [
        page.MarginHistogram.from_bins(decision, bins) for decision, bins in report.margins.items()
    ]
    page.write_page(directory / "report.html", "report.html", report=report, histograms=histograms)
    check_rows = [_build_check_row("check", check) for check in report.checks]
    check_rows += [_build_check_row("family", check) for check in report.families]
    _write_csv(directory / "report.csv", _CHECK_COLUMNS, check_rows)
    _write_results(store)


def write_table(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # Quoted, so that a spreadsheet which splits at semicolons finds no formula inside a cell.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_escape_cell, header))
    writer.writerows(map(_escape_cell, row) for row in rows)


def _build_check_row(section: str, check: ReportCheck) -> list[object]:
    interval = check.interval or ("", "")
    measurement = [check.result, check.count, check.total, *interval]
    return [section, check.name, *measurement, check.need, check.paper, check.verdict]


def _write_results(store: ResultStore) -> None:
    input_columns: dict[str, None] = {}
    has_conversations = False
    for result in store.read_results():
        input_columns |= dict.fromkeys(result.columns)
        has_conversations |= "messages" in result.request
    result_columns = _RESULT_COLUMNS + (_CONVERSATION_COLUMNS if has_conversations else ())

    def build_row(result: EvalResult) -> list[object]:
        cells = _build_result_cells(result)
        return [*map(cells.get, result_columns), *map(result.columns.get, input_columns)]

    input_titles = [f"input_{name}" if name in result_columns else name for name in input_columns]
    rows = map(build_row, store.read_results())
    _write_csv(store.directory / "results.csv", [*result_columns, *input_titles], rows)


def _build_result_cells(result: EvalResult) -> dict[str, object]:
    cells: dict[str, object] = {"row": result.id, "line": result.line, "family": result.family}
    cells |= {name: result.request.get(name) for name in _REQUEST_COLUMNS}
    cells |= {name: getattr(result, name) for name in _OUTCOME_COLUMNS}
    cells["receipt_id"] = (result.response or {}).get("id")
    cells["messages"] = result.request.get("messages")
    if result.expected_calls is not None:
        cells["expected_calls"] = format_calls(result.expected_calls)
    if calls := result.reply_calls:
        cells["calls"] = format_calls(calls)
    return cells


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # Excel recognizes UTF-8 only by its byte order mark.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        write_table(file, header, rows)


def _escape_cell(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str) or _PLAIN_NUMBER.fullmatch(value):
        return value
    is_formula = value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r"))
    return f"'{value}" if is_formula else value
