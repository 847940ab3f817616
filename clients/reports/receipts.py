"""Formats receipts as the rows of `logitgate log`."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime

from rich import box
from rich.table import Table
from rich.text import Text

from logitgate.clients.reports.terminal import escape_text
from logitgate.gate.protocol import chain
from logitgate.gate.protocol.receipts import (
    AnswerReceipt,
    ApprovalRecord,
    LimitRecord,
    MaskRecord,
    Receipt,
    Verdict,
)

_RECORD_COLUMNS = ("retries", "approvals", "limits", "masks")
COLUMNS = (
    "time", "decision", "caller", "subject", "host", "outcome", "why", "id", "reason", "calls",
    *_RECORD_COLUMNS,
)  # fmt: skip
_TABLE_COLUMNS = (*COLUMNS[: -len(_RECORD_COLUMNS)], "details")
_SECONDS_BY_UNIT = {"d": 86_400, "h": 3600, "m": 60}


def build_row(receipt: Receipt) -> list[str]:
    """Return the receipt's cell for each of `COLUMNS`."""
    fields = receipt.model_dump()
    denying_judges = [_format_judge(verdict) for verdict in receipt.verdicts if not verdict.allow]
    reasons = [_format_reason(verdict) for verdict in receipt.verdicts if verdict.reason]
    if dropped_turns := fields.get("dropped"):
        reasons.append(f"dropped turns {' '.join(map(str, dropped_turns))}")
    calls = [_format_call(verdict) for verdict in receipt.verdicts if verdict.judge == "tool"]
    cells = chain.get_index_values(fields) | {
        "time": datetime.fromtimestamp(receipt.created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "subject": receipt.subject,
        "why": ", ".join(denying_judges) or fields.get("code"),
        "reason": ", ".join(reasons),
        "calls": ", ".join(calls),
    }
    if isinstance(receipt, AnswerReceipt):
        cells |= {
            "retries": len(receipt.attempts),
            "approvals": ", ".join(map(_format_approval, receipt.approvals)),
            "limits": ", ".join(map(_format_limit, receipt.limits)),
            "masks": ", ".join(map(_format_mask, receipt.masks)),
        }
    return [str(cells.get(name) or "") for name in COLUMNS]


def build_table(receipts: Iterable[Receipt]) -> Table:
    """Return a table with a row for each receipt, without the columns that are empty in all."""
    rows = [dict(zip(COLUMNS, build_row(receipt), strict=True)) for receipt in receipts]
    for row in rows:
        # Four more columns would not fit a terminal, so they are the lines of one.
        records = {name: row.pop(name) for name in _RECORD_COLUMNS}
        row["details"] = "\n".join(f"{name}: {cell}" for name, cell in records.items() if cell)
    columns = [name for name in _TABLE_COLUMNS if not rows or any(row[name] for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in columns:
        table.add_column(name.title(), overflow="fold", no_wrap=name == "id")
    for row in rows:
        table.add_row(*(escape_text(row[name]) for name in columns))
    return table


def format_line(receipt: Receipt) -> Text:
    """Return the time, the decision, and `name=value` for each other cell that is not empty."""
    time, decision, *cells = build_row(receipt)
    named_cells = zip(COLUMNS[2:], cells, strict=True)
    pairs = [f"{name}={_quote_value(cell)}" for name, cell in named_cells if cell]
    return escape_text(" ".join([time, decision, *pairs]))


def _quote_value(value: str) -> str:
    """Quote a value that could pass for another pair or line: a caller chooses its subject."""
    is_plain = value.isprintable() and not any(character in value for character in ' "=')
    return value if is_plain else json.dumps(value, ensure_ascii=False)


def _format_mode(verdict: Verdict) -> str:
    if not verdict.enforced:
        return " (shadow)"
    return "" if verdict.allow or verdict.denies else " (retried)"


def _format_judge(verdict: Verdict) -> str:
    name = "" if verdict.name == verdict.judge else f" {verdict.name}"
    return f"{verdict.judge}{name}{_format_mode(verdict)}"


def _format_call(verdict: Verdict) -> str:
    return f"{verdict.name}: {'allow' if verdict.allow else 'deny'}{_format_mode(verdict)}"


def _format_reason(verdict: Verdict) -> str:
    score = f" {verdict.score:.2f}" if verdict.reason == "score" else ""
    turn = "" if verdict.turn is None else f" at turn {verdict.turn}"
    return f"{verdict.reason}{score}{turn}"


def _format_approval(approval: ApprovalRecord) -> str:
    if approval.approved is None:
        return f"undecided ({approval.id})"
    subject = f" {_quote_value(approval.subject)}" if approval.subject else ""
    return f"{'approved' if approval.approved else 'rejected'} by {approval.approver}{subject}"


def _format_limit(limit: LimitRecord) -> str:
    """Return `refund[0] call 4 of 3 in 1d (exceeded)`. A receipt does not hold the sum itself."""
    max_calls = "" if limit.max_calls is None else f" of {limit.max_calls}"
    max_sum = "" if limit.max_sum is None else f" with max_sum {limit.max_sum:.15g}"
    usage = f"call {limit.call_count}{max_calls}{max_sum} in {_format_window(limit.window_seconds)}"
    return f"{limit.tool}[{limit.index}] {usage}{' (exceeded)' if limit.exceeded else ''}"


def _format_window(seconds: float) -> str:
    for unit, unit_seconds in _SECONDS_BY_UNIT.items():
        if seconds % unit_seconds == 0:
            return f"{seconds / unit_seconds:.0f}{unit}"
    return f"{seconds:g}s"


def _format_mask(mask: MaskRecord) -> str:
    return f"{mask.judge} {mask.name} x{mask.count} in {mask.target}"
