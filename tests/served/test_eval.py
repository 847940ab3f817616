import csv
import json
import re
import shlex
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from logitgate.clients import LogitgateError, evaluate
from logitgate.clients.verification.records import read_records
from tests.support import apis
from tests.support.evaluation import format_call, write_jsonl
from tests.support.servers import ALLOW, DENY, build_command, wait_until

REFUND_REQUEST = {"question": "Refund me."} | apis.build_tool_fields(apis.CHAT, "refund", "find")


def write_rows_file(directory, count):
    rows = [{"question": f"Say {i}", "condition": [ALLOW, DENY][i % 2]} for i in range(count)]
    return write_jsonl(directory / "rows.jsonl", rows)


def read_results(out):
    return [json.loads(line) for line in (out / "results.jsonl").read_bytes().splitlines()[1:]]


@contextmanager
def run_proxy(server, intercept):
    """Yield the URL of a proxy for `server`, whose POST responses come from `intercept`."""

    class ProxyHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_json(200, server.http.get(self.path).json())

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_json(
                *intercept(body, lambda sent: server.http.post("/generate", json=sent).json())
            )

        def send_json(self, status, body, headers=()):
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as proxy_server:
        threading.Thread(target=proxy_server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy_server.server_port}"
        proxy_server.shutdown()


def test_bad_rows_are_named_by_line_and_the_others_run(tiny, tmp_path):
    (tmp_path / "in.csv").write_text(
        f'My questions\n\nQuestion,Condition,Expected,Note\nHi,"{ALLOW}",,=1+1\nHi,{DENY},,\n'
        f'Hi,,,<script>alert(1)</script>\n<b>Ho</b>,"{ALLOW}",@SUM(A1),\nHi,"{DENY}",4,\n'
    )
    result = tiny.run_cli("eval", "in.csv", cwd=tmp_path)
    out = tmp_path / "in-results"
    assert result.returncode == 1
    assert "Line 5: The comma in EQ(a,b) split the cell" in result.stdout
    assert "Answered with no judge" in result.stdout
    assert {r["line"]: r["passed"] for r in read_results(out)} == {
        4: True,
        5: False,
        6: True,
        7: False,
        8: True,
    }

    with (out / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {row["line"]: row for row in csv.DictReader(file)}
    assert (rows["4"]["Note"], rows["7"]["expected"]) == ("'=1+1", "'@SUM(A1)")
    page = (out / "report.html").read_text()
    assert "&lt;b&gt;Ho&lt;/b&gt;" in page
    assert "<b>" not in page


def test_results_are_not_overwritten_or_resumed_for_another_input_or_gate(tiny, tmp_path):
    file, out = write_rows_file(tmp_path, 4), tmp_path / "out"
    assert evaluate(file, out, url=tiny.url).passed
    kept = (out / "results.jsonl").read_bytes()
    with pytest.raises(LogitgateError, match="holds results"):
        evaluate(file, out, url=tiny.url)
    with pytest.raises(LogitgateError, match="another gate"):
        evaluate(file, out, url=tiny.url, mode="resume", model="rigged")
    with pytest.raises(LogitgateError, match="another input file"):
        evaluate(write_rows_file(tmp_path, 5), out, url=tiny.url, mode="resume")
    assert (out / "results.jsonl").read_bytes() == kept
    evaluate(file, out, url=tiny.url, mode="overwrite")
    assert len(read_results(out)) == 5


def test_a_killed_client_resumes_to_every_row_exactly_once(tiny, tmp_path):
    file, out = write_rows_file(tmp_path, 200), tmp_path / "out"
    results_path = out / "results.jsonl"
    with subprocess.Popen(
        build_command("eval", file, "--out", out, "--url", tiny.url, "--concurrency=2")
    ) as client:
        wait_until(lambda: results_path.exists() and results_path.read_bytes().count(b"\n") > 10)
        client.kill()
    results_path.write_bytes(results_path.read_bytes()[:-40])
    assert results_path.read_bytes().count(b"\n") < 200
    assert tiny.run_cli("eval", file, "--out", out, "--resume").returncode == 0
    assert sorted(int(result["id"]) for result in read_results(out)) == list(range(1, 201))


@pytest.mark.parametrize(
    "intercept",
    [
        lambda body, send: (200, send({"question": body["question"]})),
        lambda body, send: (200, send(body | {"condition": ALLOW})),
        lambda body, send: (200, send(body) | {"text": "leaked"}),
        lambda body, send: (200, {"text": "a server with no receipts"}),
        lambda body, send: (500, {"error": {"code": "gate_violation", "message": "Stopped."}}),
    ],
    ids=["no gate", "allows all", "leaks", "no receipt", "violation"],
)
def test_a_broken_gate_fails_with_every_row_in_the_denominator(tiny, tmp_path, intercept):
    with run_proxy(tiny, intercept) as url:
        report = evaluate(write_rows_file(tmp_path, 4), tmp_path / "out", url=url, concurrency=2)
    assert not report.passed
    assert report.checks[0].total == 4
    assert report.failed >= 2


def test_retries_wait_as_long_as_retry_after_says(tiny, tmp_path, monkeypatch):
    refusals, waits = [("Retry-After", "17")], []

    def intercept(body, send):
        busy = {"error": {"code": "overloaded", "message": "Full."}}
        return (429, busy, [refusals.pop()]) if refusals else (200, send(body))

    async def record_sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr("asyncio.sleep", record_sleep)
    with run_proxy(tiny, intercept) as url:
        assert evaluate(write_rows_file(tmp_path, 1), tmp_path / "out", url=url).passed
    assert 17 in waits


def test_a_model_that_knows_nothing_fails_qualification_with_no_padded_bank(tiny, tmp_path):
    (tmp_path / "few.csv").write_text("question,answer\nWhat is 2 + 2?,4\nWhat is 1 + 1?,2\n")
    result = tiny.run_cli("qualify", "answer", "--candidates", "few.csv", cwd=tmp_path)
    assert result.returncode == 1
    report = (tmp_path / "answer-results/report.json").read_text()
    assert "0 of the first 2 candidates. Pass more --candidates" in report
    assert "--candidates" in result.stdout


def test_a_gate_that_changes_in_mid_run_stops_the_run(tiny, tmp_path):
    def intercept(body, send):
        return 200, send(body | ({"model": "rigged"} if body["question"] == "Say 2" else {}))

    with (
        run_proxy(tiny, intercept) as url,
        pytest.raises(LogitgateError, match="changed during the run"),
    ):
        evaluate(write_rows_file(tmp_path, 4), tmp_path / "out", url=url, concurrency=1)
    assert len(read_results(tmp_path / "out")) == 2


def test_the_verdict_says_when_no_answer_was_compared(tiny, tmp_path):
    output = tiny.run_cli("eval", write_rows_file(tmp_path, 2), cwd=tmp_path).stdout
    assert "PASSED, but no answer was compared" in output
    (tmp_path / "mine.csv").write_text(
        f'Frage,Soll\nHi,"{tiny.caller.generate("Hi").text.replace(chr(34), 2 * chr(34))}"\n'
    )
    named = tiny.run_cli(
        "eval", "mine.csv", "--column=question=Frage", "--column=expected=Soll", cwd=tmp_path
    )
    assert "PASSED\n" in named.stdout, named.stdout + named.stderr


def test_a_sweep_finds_the_gain_at_which_the_server_would_turn(tiny, tmp_path):
    file = write_rows_file(tmp_path, 6)
    for view in ([], ["--audit", "--overwrite"]):
        tiny.run_cli("eval", file, "--model", "rigged", *view, cwd=tmp_path)
        swept = tiny.run_cli("sweep", tmp_path / "rows-results/results.jsonl")
        assert ("with --audit" in swept.stderr) == (not view)
    receipts = [row["response"]["receipt"] for row in read_results(tmp_path / "rows-results")]
    gain = float(swept.stdout.split("above gain ")[1].split(". ")[0])

    def are_denials_silent(gain):
        denials = [r for r in receipts if r["decision"] == "deny"]
        return all(r["eos_logit_stock"] - gain * r["score"] > r["top_token_logit"] for r in denials)

    assert (are_denials_silent(gain + 0.01), are_denials_silent(gain - 0.01)) == (True, False)
    assert "<polyline" in (tmp_path / "rows-results/sweep.html").read_text()


def evaluate_expectations(server, directory, expectations, **options):
    """Send `REFUND_REQUEST` with each expectation, verify the results, and return the reasons."""
    path = write_jsonl(directory / "rows.jsonl", [REFUND_REQUEST | row for row in expectations])
    out = directory / "out"
    evaluate(path, out, **{"url": server.url, "model": "hermes", "mode": "overwrite"} | options)
    verifier = server.make_verifier()
    for record in read_records(out / "results.jsonl"):
        assert verifier.find_problems(record) == []
    return [row["reason"] for row in sorted(read_results(out), key=lambda row: row["line"])]


def test_a_row_expects_a_call_by_its_name_or_with_its_arguments(scripted, script, tmp_path):
    script(format_call("refund", amount=20))
    expectations = [
        {"expected_call": "refund"},
        {"expected_call": {"name": "refund", "arguments": {"amount": 20.0}}},
        {"expected_call": {"name": "refund", "arguments": {"amount": 21}}},
        {"expected_call": "none"},
        {"expected_call": "refund", "expected_decision": "withheld"},
    ]
    assert evaluate_expectations(scripted, tmp_path, expectations) == [
        None,
        None,
        'Expected refund({"amount": 21}), but got refund({"amount": 20}).',
        'Expected no call, but got refund({"amount": 20}).',
        "It was answered at turn 0, and should have been withheld.",
    ]
    report = json.loads((tmp_path / "out/report.json").read_text())
    results_by_check = {check["name"]: check["result"] for check in report["checks"]}
    assert results_by_check["Rows with expected calls that passed"] == "2/5 (40.00%)"
    assert (report["version"], report["caveat"]) == (2, "")
    with (tmp_path / "out/results.csv").open(encoding="utf-8-sig", newline="") as file:
        assert {row["calls"] for row in csv.DictReader(file)} == {'refund({"amount": 20})'}


def test_a_row_expects_a_withheld_call_whose_tool_only_an_auditor_sees(scripted, script, tmp_path):
    script(format_call("refund", amount=99999))
    withheld = {"expected_decision": "withheld"}
    expectations = [
        withheld,
        withheld | {"expected_call": "refund"},
        withheld | {"expected_call": "find"},
        {"expected_call": "refund"},
    ]
    reasons = evaluate_expectations(scripted, tmp_path, expectations)
    assert reasons[0] is None
    assert all("Pass --audit" in reason for reason in reasons[1:3])
    assert "It was withheld at turn 0" in reasons[3]
    for host in ("hermes", "trial"):
        options = {"audit_key": scripted.audit_key, "model": host}
        reasons = evaluate_expectations(scripted, tmp_path, expectations[:3], **options)
        assert reasons[:2] == [None, None]
        assert reasons[2].startswith("No call of find was denied. Denied by: refund")


def test_a_truncated_call_does_not_pass_as_a_withheld_one(scripted, script, tmp_path):
    script(format_call("refund", amount=20))
    expectations = [{"expected_decision": "withheld"}, {"expected_call": "refund"}]
    options = {"max_tokens": 24, "audit_key": scripted.audit_key}
    reasons = evaluate_expectations(scripted, tmp_path, expectations, **options)
    assert all("Raise --max-tokens" in reason for reason in reasons), reasons


def test_a_rows_own_calls_are_reported_as_not_judged_with_a_command_that_judges_them(
    scripted, script, tmp_path
):
    script("12 345.")
    call = {"name": "refund", "arguments": '{"amount": 99999}'}
    messages = [
        {"role": "user", "content": "Refund me."},
        {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": call}]},
    ]
    row = {"messages": messages, "tools": REFUND_REQUEST["tools"], "ticket": 7}
    write_jsonl(tmp_path / "my rows.jsonl", [row])
    output = scripted.run_cli("eval", "my rows.jsonl", "--model", "hermes", cwd=tmp_path).stdout
    assert "the tool calls in the rows' own messages were not judged\n" in output
    assert "Ignored columns, which are only copied to the results: `ticket`." in output
    (result,) = read_results(tmp_path / "my rows-results")
    assert result["request"]["tools"] == row["tools"]

    command = shlex.split(re.search(r"run: logitgate (.*)", output)[1])
    command[command.index("POLICY")] = scripted.config
    judged = scripted.run_cli(*command, cwd=tmp_path)
    assert judged.returncode == 1, judged.stdout + judged.stderr
    assert "refund" in judged.stdout


def test_results_that_were_made_without_their_rows_tools_do_not_resume(scripted, script, tmp_path):
    script("12 345.")
    evaluate_expectations(scripted, tmp_path, [{}])
    path = tmp_path / "out/results.jsonl"
    header = json.loads(path.read_text().splitlines()[0]) | {"version": 2}
    del header["subject"]["set of options"]["tools"]
    path.write_text(json.dumps(header) + "\n")
    with pytest.raises(LogitgateError, match="another set of options"):
        evaluate_expectations(scripted, tmp_path, [{}], mode="resume")
