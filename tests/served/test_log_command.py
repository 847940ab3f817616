"""`logitgate log` as the record of what an agent did."""

import csv
import io
import json
import signal
import subprocess
import uuid

import pytest
from typer.testing import CliRunner

from logitgate.server.cli import app
from tests.support import apis
from tests.support.evaluation import format_call
from tests.support.servers import DENY, build_command


@pytest.fixture
def subject():
    """A subject that only this test's requests have."""
    return uuid.uuid4().hex


@pytest.fixture
def send_calls(scripted, script, subject):
    """A function that makes the model write the given calls, and returns the receipt's id."""

    def send_request(*calls, model="hermes", headers=None):
        script("\n".join(calls))
        body = apis.build_body(apis.CHAT, model=model, tokens=300, user=subject)
        body |= apis.build_tool_fields(apis.CHAT, "find", "refund")
        reply = scripted.http.post(apis.CHAT, json=body, headers=headers)
        return reply.headers["x-request-id"]

    return send_request


def run_log(server, subject, *options):
    arguments = ["log", "--url", server.url, "--key", server.audit_key, "--subject", subject]
    result = CliRunner().invoke(app, [*arguments, *options], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def read_log_rows(server, subject, *options):
    output = run_log(server, subject, "--format", "csv", *options)
    return {row["id"]: row for row in csv.DictReader(io.StringIO(output))}


def test_the_log_shows_every_call_and_filters_by_tool_and_refusal(scripted, subject, send_calls):
    find, large_refund = format_call("find"), format_call("refund", amount=9000)
    allowed_id = send_calls(find, format_call("refund", amount=20))
    withheld_id = send_calls(find, large_refund)
    shadow_id = send_calls(large_refund, model="trial")
    find_id = send_calls(find)
    denied_id = send_calls(find, headers={"X-Condition": DENY})
    refused_id = send_calls(find, headers={"X-Grant": "malformed"})

    rows = read_log_rows(scripted, subject)
    assert {receipt_id: (row["decision"], row["calls"]) for receipt_id, row in rows.items()} == {
        allowed_id: ("allow", "find: allow, refund: allow"),
        withheld_id: ("withheld", "find: allow, refund: deny"),
        shadow_id: ("ungated", "refund: deny (shadow)"),
        find_id: ("allow", "find: allow"),
        denied_id: ("deny", ""),
        refused_id: ("refused", ""),
    }
    refund_ids = [allowed_id, withheld_id, shadow_id]
    assert list(read_log_rows(scripted, subject, "--tool", "refund")) == refund_ids
    refusal_ids = [withheld_id, denied_id, refused_id]
    assert list(read_log_rows(scripted, subject, "--refusals")) == refusal_ids
    assert list(read_log_rows(scripted, subject, "--refusals", "--tool", "find")) == [withheld_id]
    table = run_log(scripted, subject, "--tool", "refund", "--host", "trial")
    assert "Calls" in table
    assert shadow_id in table


@pytest.mark.parametrize("output_format", ["table", "jsonl"])
def test_follow_prints_the_last_entry_and_each_new_match_once(
    scripted, subject, send_calls, output_format
):
    refund = format_call("refund", amount=20)
    send_calls(refund)
    last_id = send_calls(refund)
    options = ["--url", scripted.url, "--key", scripted.audit_key, "--subject", subject]
    options += ["--tool", "refund", "--limit", "1", "--format", output_format]
    command = build_command("log", "--follow", *options)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert last_id in process.stdout.readline()
            for _ in range(2):
                send_calls(format_call("find"))
                receipt_id = send_calls(format_call("refund", amount=9000))
                line = process.stdout.readline()
                assert receipt_id in line
        finally:
            process.send_signal(signal.SIGTERM)
    if output_format == "jsonl":
        assert json.loads(line)["decision"] == "withheld"
    else:
        assert line.split()[1] == "withheld"
        assert line.endswith(' calls="refund: deny"\n')


def test_review_shows_a_denied_call_and_erases_it_by_id(scripted, subject, send_calls):
    send_calls(format_call("refund", amount=9000))
    send_calls(format_call("refund", amount=9001))
    connection = ["--url", scripted.url, "--key", scripted.audit_key]
    filters = ["--subject", subject, "--tool", "refund", "--refusals"]
    shown = CliRunner().invoke(app, ["review", "--ask", *filters, *connection], input="s\ns\n")
    assert 'deny: refund({"amount": 9000})' in shown.output

    erased_text, other_text = scripted.auditor.kept(subject=subject)
    command = ["review", "erase", erased_text.id, *connection]
    result = CliRunner().invoke(app, command)
    assert (result.exit_code, result.stdout) == (0, "Erased: 1.\n")
    assert [text.id for text in scripted.auditor.kept(subject=subject)] == [other_text.id]
    repeated = CliRunner().invoke(app, command)
    assert (repeated.exit_code, repeated.stderr) == (1, "Ids that matched nothing: 1.\n")
