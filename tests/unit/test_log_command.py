"""How `log` formats receipts, how `review` formats calls, and how `--follow` handles faults."""

import json

import httpx
import pytest
from rich.console import Console
from typer.testing import CliRunner

from logitgate.clients import APIError
from logitgate.clients.commands import log, review
from logitgate.clients.reports.receipts import COLUMNS, build_row, build_table, format_line
from logitgate.gate.protocol.receipts import (
    ApprovalRecord,
    LimitRecord,
    MaskRecord,
    RefusalReceipt,
    Verdict,
)
from tests.support.audit_log import make_answer_receipt


def build_receipt(receipt_id, **fields):
    return RefusalReceipt(
        id=receipt_id,
        created=0,
        host="h",
        request_sha256="",
        decision="refused",
        code="c",
        **fields,
    )


def build_page(cursor, *receipt_ids):
    receipts = [build_receipt(receipt_id).model_dump() for receipt_id in receipt_ids]
    return httpx.Response(200, json={"receipts": receipts, "next": cursor})


def build_error(status, code):
    return httpx.Response(status, json={"error": {"code": code, "message": code}})


def test_a_subject_cannot_forge_a_line_or_a_field():
    line = format_line(build_receipt("r", subject="ann host=other\n\x1b[2J")).plain
    assert line == (
        '1970-01-01T00:00:00Z refused subject="ann host=other\\n\\u001b[2J" host=h '
        "outcome=refused why=c id=r"
    )


def test_a_denied_call_that_was_retried_is_marked():
    call = Verdict(judge="tool", name="refund", allow=True, at="tool_call")
    receipt = build_receipt("r", verdicts=[call.copy_with(allow=False, attempt=0), call])
    row = dict(zip(COLUMNS, build_row(receipt), strict=True))
    assert row["calls"] == "refund: deny (retried), refund: allow"
    assert row["why"] == "tool refund (retried)"


def test_retries_approvals_limits_masks_and_guards_are_in_a_row_and_in_the_table():
    approval = ApprovalRecord(id="a1", call=0, call_sha256="", approved=None)
    limit_fields = {"call": 0, "tool": "refund", "call_count": 4}
    count_limit = {"window_seconds": 86_400, "max_calls": 3, "max_sum": None, "exceeded": True}
    sum_limit = {"window_seconds": 90, "max_calls": None, "max_sum": 2_500_000.5, "exceeded": False}
    receipt = make_answer_receipt("r").begin_retry("", 1, 1)
    receipt = receipt.copy_with(
        verdicts=[Verdict(judge="guard", name="safety", allow=False, at="answer", reason="hate")],
        approvals=[
            approval.copy_with(approved=False, approver="lead"),
            approval.copy_with(approved=True, approver="sso", subject="ann\u202e b"),
            approval,
        ],
        limits=[
            LimitRecord(index=0, **limit_fields, **count_limit),
            LimitRecord(index=1, **limit_fields, **sum_limit),
        ],
        masks=[MaskRecord(judge="pattern", name="card", target="answer", count=2)],
    )
    row = dict(zip(COLUMNS, build_row(receipt), strict=True))
    expected_cells = {
        "retries": "1",
        "approvals": 'rejected by lead, approved by sso "ann\u202e b", undecided (a1)',
        "limits": "refund[0] call 4 of 3 in 1d (exceeded), "
        "refund[1] call 4 with max_sum 2500000.5 in 90s",
        "masks": "pattern card x2 in answer",
    }
    assert row.items() >= (expected_cells | {"why": "guard safety", "reason": "hate"}).items()
    console = Console(width=300)
    with console.capture() as capture:
        console.print(build_table([receipt, build_receipt("plain")]))
    for name, cell in expected_cells.items():
        assert f"{name}: {cell}".replace("\u202e", r"\u202e") in capture.get()


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (
            "allowed_call",
            '{"name": "a", "arguments": {"n": 1}, "claims": {}}',
            'allow: a({"n": 1})',
        ),
        ("denied_call", '{"name": "a", "arguments": {}, "action": "allow"}', "deny: a({})"),
        (
            "denied_call",
            '{"name": "", "arguments": {}, "reason": "malformed", "raw_text": "{a"}',
            "deny (malformed): {a",
        ),
        ("denied_call", "5", "deny: 5"),
        ("text", '{"name": "a", "arguments": {}}', '{"name": "a", "arguments": {}}'),
    ],
)
def test_review_shows_a_call_with_the_servers_verdict(monkeypatch, kind, text, expected):
    fields = {"id": "r-0", "created": 0, "expires": 1, "host": "h", "caller": None, "subject": None}
    fields |= {"judge": "tool", "name": "a", "enforced": True, "kind": kind, "text": text}
    response = httpx.Response(200, json={"texts": [fields], "next": None})
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda *_: response)
    result = CliRunner().invoke(review.app, ["--ask", "--key", "a-key"], input="s\n")
    assert expected in result.stdout.splitlines()


def test_follow_keeps_its_cursor_through_a_restart_and_stops_if_its_key_is_rejected(monkeypatch):
    responses = [
        build_page("cursor-1"),
        build_page(None, "b", "a"),
        build_page("cursor-2", "b", "c"),
        httpx.ConnectError("Connection refused"),
        build_error(503, "not_ready"),
        build_page("cursor-3", "d"),
        build_error(401, "unauthorized"),
    ]
    cursors = []

    def handle_request(_, request):
        cursors.append(request.url.params.get("after"))
        response = responses.pop(0)
        if isinstance(response, Exception):
            raise response
        return response

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle_request)
    monkeypatch.setattr(log, "POLL_INTERVAL_SECONDS", 0)
    result = CliRunner().invoke(log.app, ["--follow", "--format", "jsonl", "--key", "a-key"])
    assert [json.loads(line)["id"] for line in result.stdout.splitlines()] == ["a", "b", "c", "d"]
    assert cursors == [None, None, "cursor-1", "cursor-2", "cursor-2", "cursor-2", "cursor-3"]
    assert result.stderr.count("Retrying.") == 1
    assert isinstance(result.exception, APIError)
    assert result.exception.code == "unauthorized"
