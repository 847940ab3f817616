"""The commands' output and errors, against real servers."""

import asyncio
import json
import socket
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from logitgate.clients import APIError, AsyncClient, Client, TransportError, evaluate, keys
from logitgate.clients.evaluation.cases import EvalCase, check_response
from logitgate.clients.evaluation.runner import CaseRunner, RunAbortedError
from logitgate.clients.verification.log import LogVerifier
from logitgate.clients.verification.records import parse_record
from logitgate.gate.errors import DataError
from logitgate.server.cli import app
from logitgate.server.config import load_config
from logitgate.server.diagnosis.replay import Replayer
from tests.support import apis
from tests.support.apis import CHAT, COMPLETIONS, build_body
from tests.support.servers import ALLOW, DENY

FILES = {
    "hi.jsonl": '{"question": "Hi"}',
    "pairs.jsonl": '{"source": "Add.", "clean": "1 + 1 = 2", "faulty": "1 + 1 = 3"}',
    "forged.json": '{"id": "a", "version": 3, "signature": ""}',
    "list.json": "[1]",
}


@pytest.fixture
def run_command(tiny, tmp_path, monkeypatch):
    """A function that runs a command line, and returns its exit code and all of its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOGITGATE_STATE_DIR", str(tiny.state))
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def invoke_command(line, server=tiny, **options):
        env = {"LOGITGATE_URL": server.url, "LOGITGATE_AUDIT_KEY": server.audit_key}
        result = CliRunner().invoke(app, line, env=env, **options)
        return result.exit_code, " ".join(f"{result.output} {result.exception}".split())

    return invoke_command


ERRORS_BY_COMMAND = {
    "eval hi.jsonl --resume --overwrite": "not both",
    "eval hi.jsonl --model none": "no answer host named none",
    "revise --files none.txt none.txt": "Cannot read none.txt",
    f"grant {ALLOW} --private-key k.pem": "either --question or --body",
    f"grant {ALLOW} --private-key k.pem --body list.json": "Cannot read a JSON object",
    "review erase": "either --subject or ids",
    "review erase an-id --subject ann": "either --subject or ids",
    "log --follow --until today": "cannot be combined",
    "log verify forged.json": "not a genuine receipt",
    "review export out.jsonl": "has a label yet",
    "qualify answer --model screened": "for the condition alone",
    "qualify answer --candidates hi.jsonl": "It has no answer",
    "witness --key a-key-that-is-no-auditors": "audit key",
    "train condition --out hi.jsonl": "exists already",
    "train screen hi.jsonl --out s --model apis --no-off-topic-stock": "a screen needs",
    "rule check true --caller a --claims '{\"a\": 1}'": "either --claims or --caller",
    "rule check true --caller a": "has no caller a",
}


@pytest.mark.parametrize("line", ERRORS_BY_COMMAND)
def test_a_command_that_cannot_work_says_why(run_command, line):
    code, output = run_command(line)
    assert code
    assert ERRORS_BY_COMMAND[line] in output


def test_qualification_refuses_another_gate_or_a_required_condition(run_command, secure, dense_run):
    assert "another gate" in run_command(f"qualify revise {dense_run} --model qwen36")[1]
    assert (
        'needs condition = "optional"' in run_command("qualify answer --model required", secure)[1]
    )


def test_an_outside_check_counts_harm_and_repairs(run_command, tmp_path):
    output = run_command("qualify outside pairs.jsonl --model lenient")[1]
    assert "Harmed" in output
    report = json.loads((tmp_path / "pairs-results/report.json").read_text())
    assert {check["name"]: check["passed"] for check in report["checks"]}["1. Action"] is False


def test_small_commands_print_what_they_did(run_command, tiny):
    receipt = tiny.caller.generate("Hi", DENY).receipt
    assert '"top_token_text": "' in run_command(f"receipt {receipt.id}")[1]
    assert "Revoked an-id" in run_command("revoke an-id")[1]
    assert "No text matches" in run_command("review")[1]
    tiny.caller.generate("Hi")
    assert "More than 1 entries match" in run_command("log --limit 1")[1]
    code, output = run_command("revise Add. ?! --model eager")
    assert (code, "but the edit failed" in output) == (1, True)


def test_an_export_keeps_earlier_rows_and_never_replaces_another_file(
    run_command, scripted, tmp_path
):
    for text in ("green tall soft", "cold red green"):
        scripted.caller.generate(text, model="silence")
    kept = next(scripted.auditor.kept(host="silence", name="numbers"))
    assert "More than 1 texts match" in run_command("review --limit 1", scripted)[1]
    assert run_command("review --ask", scripted, input="q\n")[0] == 0
    assert run_command(f"review label allow {kept.id}", scripted)[0] == 0
    export = "review export --host silence --name numbers"
    assert "not an earlier export" in run_command(f"{export} hi.jsonl", scripted)[1]
    out = tmp_path / "out.jsonl"
    out.write_text('{"text": "earlier", "label": "deny"}\n')
    run_command(f"{export} out.jsonl", scripted)
    run_command(f"review label none {kept.id}", scripted)
    rows = {row["text"]: row["label"] for row in map(json.loads, out.read_text().splitlines())}
    assert (rows["earlier"], rows[kept.text]) == ("deny", "allow")


def test_the_client_names_a_bad_key_a_refused_stream_and_a_silent_server(tiny):
    with pytest.raises(TransportError, match="cannot be sent"):
        Client(tiny.url, "kéy")
    with pytest.raises(APIError, match="no such answer host"):
        list(tiny.caller.stream("Hi", model="none"))

    async def read_stream():
        async with AsyncClient(tiny.url) as client:
            await anext(client.stream("Hi", model="none"))

    with pytest.raises(APIError, match="no such answer host"):
        asyncio.run(read_stream())
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_socket:
        url = f"http://127.0.0.1:{unresponsive_socket.getsockname()[1]}"
        with Client(url, timeout=0.1) as client, pytest.raises(TransportError, match="timed out"):
            client.info()


def test_a_run_stops_when_the_policy_changes_or_its_key_stops_working(secure):
    case = EvalCase("1", "", {"question": "Hi", "model": "open"})

    async def run_requests():
        async with (
            AsyncClient(secure.url, secure.key) as client,
            AsyncClient(secure.url) as keyless,
        ):
            with pytest.raises(DataError, match="at least 1"):
                await CaseRunner.connect(client, concurrency=0)
            runner = await CaseRunner.connect(client, "open")
            hosts = [runner.get_host("answer").model_copy(update={"policy_sha256": "earlier"})]
            stale_server = runner.server.model_copy(update={"hosts": hosts})
            with pytest.raises(RunAbortedError, match="policy changed"):
                await replace(runner, server=stale_server).run_case(case)
            with pytest.raises(RunAbortedError, match="--resume"):
                await replace(runner, client=keyless).run_case(case)

    asyncio.run(run_requests())


def test_a_row_fails_on_a_moved_logit_a_silenced_answer_or_the_wrong_action(tiny):
    case, reply = EvalCase("1", "", {"question": "Hi"}), tiny.caller.generate("Hi").model_dump()
    moved = reply | {"receipt": reply["receipt"] | {"non_eos_unchanged": False}}
    assert "other than EOS" in check_response(case, moved).reason
    assert (
        "withheld" in check_response(case, reply | {"finish_reason": "gate", "tokens": []}).reason
    )
    case = EvalCase("1", "", {"source": "Add.", "draft": "?!"}, expected_decision="REPLACE")
    kept = tiny.caller.revise(**case.request, model="lenient").model_dump()
    assert "should be REPLACE" in check_response(case, kept).reason


def test_a_validly_signed_receipt_fails_if_its_content_is_invalid(tiny):
    key = keys.load_private(tiny.state / "receipts.pem")
    answered, kept = tiny.caller.generate("Hi"), tiny.caller.revise("a", "b", model="lenient")
    refusal = {
        name: getattr(answered.receipt, name) for name in ("id", "created", "host", "key_id")
    }
    refusal |= {
        "version": 3,
        "kind": "refusal",
        "decision": "refused",
        "code": "",
        "request_sha256": "",
    }
    for receipt, cause in (
        (answered.receipt.model_dump() | {"gate_sha256": "another"}, "another gate"),
        (answered.receipt.model_dump() | {"outcome": "violation"}, "gate violation"),
        (answered.receipt.model_dump() | {"newer": 1}, "upgrade logitgate"),
        (kept.receipt.model_dump() | {"keep_logit": None}, "logits are missing"),
        (refusal, "a refusal has no response"),
    ):
        signed = receipt | {"signature": keys.sign_fields(receipt, key)}
        record = parse_record("", answered.model_dump() | {"receipt": signed})
        assert cause in " ".join(tiny.make_verifier().find_problems(record))
    assert "trusted key" in next(LogVerifier([], []).find_problems(tiny.auditor.chain()))


def test_a_replay_says_why_it_cannot_verify_a_request(tiny):
    replayer, request_body = Replayer(load_config(tiny.config)), {"question": "Hi", "model": "apis"}
    reply = tiny.caller.generate(**request_body).model_dump()
    tools = build_body(CHAT) | apis.build_tool_fields(CHAT, "find")
    for request, changes, cause in (
        (request_body, {"host": "gone"}, "no answer host named gone"),
        (request_body, {"lora_sha256": "a"}, "LoRA"),
        (request_body, {"model_revision": "a"}, "another revision"),
        (request_body | {"question": "Ho"}, {}, "another prompt"),
        (build_body(COMPLETIONS), {"route": COMPLETIONS}, "a replay takes /generate"),
        (tools, {"route": CHAT}, "without tools"),
    ):
        response = reply | {"receipt": reply["receipt"] | changes}
        record = parse_record("", {"request": request, "response": response})
        assert cause in replayer.find_problems(record)[0]
    assert "needs the request" in replayer.find_problems(parse_record("", reply))[0]
    request_body = {"source": "a", "draft": "b", "model": "lenient"}
    reply = tiny.caller.revise(**request_body).model_dump()
    reply["receipt"]["gate_sha256"] = "another"
    record = parse_record("", {"request": request_body, "response": reply})
    assert replayer.find_problems(record) == ["the config has another gate"]


def test_an_evaluation_in_a_notebook_calls_as_a_caller_and_looks_up_as_an_auditor(secure, tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text(json.dumps({"question": "Hi", "condition": DENY}))
    options = {"url": secure.url, "key": secure.key, "audit_key": secure.audit_key, "model": "open"}

    async def run_notebook_cell():
        assert evaluate(file, tmp_path / "out", **options).passed
        row = json.loads((tmp_path / "out/results.jsonl").read_text().splitlines()[1])
        async with AsyncClient(secure.url, secure.audit_key) as auditor:
            assert (await auditor.receipt(row["response"]["id"])).model_dump() == row["audited"]
            assert row["audited"]["id"] in [r.id async for r in auditor.receipts(host="open")]
        return row["response"]["receipt"]["top_token_id"], row["audited"]["top_token_id"] is None

    assert asyncio.run(run_notebook_cell()) == (None, False)


def test_a_failed_edit_fails_its_row(tiny):
    async def run_requests():
        async with AsyncClient(tiny.url, tiny.audit_key) as client:
            failed = await client.revise("Add.", "?!", model="eager")
            case = EvalCase("1", "", {"source": "Add.", "draft": "?!"})
            assert check_response(case, failed.model_dump()).error == "unconfirmed"

    asyncio.run(run_requests())
