import json
import sqlite3
from contextlib import closing

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from logitgate.clients import APIError, keys
from logitgate.clients.verification.records import Record
from tests.support.apis import APIS, build_body
from tests.support.servers import ALLOW, DENY, get_status_and_code, wait_until

VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)


@pytest.fixture(scope="module")
def problems(tiny):
    def find_problems(*records):
        verifier = tiny.make_verifier()
        return [problem for record in records for problem in verifier.find_problems(record)]

    return find_problems


@pytest.fixture(scope="module")
def receipts(tiny):
    responses = [
        tiny.caller.generate("Hi", ALLOW),
        tiny.caller.generate("Hi", DENY),
        tiny.caller.generate("Hi"),
        tiny.auditor.generate("Hi", ALLOW, intervention="reverse"),
        tiny.caller.revise("Add.", "1 + 1 = 2"),
    ]
    return [response.receipt.model_dump() for response in responses]


@given(data=st.data())
def test_changing_any_one_field_fails_verification(receipts, problems, data):
    receipt = data.draw(st.sampled_from(receipts))
    assert not problems(Record("", receipt))
    value = data.draw(VALUES)
    assume(value not in (0, 1))
    for name in [*receipt, "added"]:
        if value != receipt.get(name, ...):
            assert problems(Record("", receipt | {name: value}))
        if name in receipt:
            assert problems(Record("", {k: v for k, v in receipt.items() if k != name}))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"score": 3.0}, "the score is not the gate's"),
        ({"condition": DENY}, "the decision does not follow"),
        ({"gain": 32.0}, "EOS did not move by gain times score"),
        ({"first_token_id": 2}, "the first token disagrees"),
    ],
)
def test_a_server_that_signs_wrong_arithmetic_is_found_out(
    tiny, receipts, problems, change, problem
):
    forged = receipts[0] | change
    forged["signature"] = keys.sign_fields(forged, keys.load_private(tiny.state / "receipts.pem"))
    assert any(problem in message for message in problems(Record("", forged)))


def test_a_denied_callers_commitment_opens_to_the_logged_receipt_alone(tiny, receipts, problems):
    caller_view = receipts[1]
    full = tiny.auditor.receipt(caller_view["id"]).model_dump()
    assert full["top_token_id"] is not None
    assert not problems(Record("", caller_view), Record("", full))
    full["top_token_text"] = "another answer"
    full["signature"] = keys.sign_fields(full, keys.load_private(tiny.state / "receipts.pem"))
    assert problems(Record("", caller_view), Record("", full)) == [
        "the commitment is not to this full receipt"
    ]
    with pytest.raises(APIError, match="audit key"):
        tiny.caller.receipt(caller_view["id"])


def test_a_receipt_binds_its_request_and_output(tiny, problems):
    request = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0.0}
    response = tiny.http.post("/v1/chat/completions", json=request).json()
    receipt = response["receipt"]
    assert not problems(Record("", receipt, request, response))
    assert problems(Record("", receipt, request | {"seed": 1}, response)) == [
        "it is for another request"
    ]
    response["choices"][0]["message"]["content"] += "!"
    assert problems(Record("", receipt, request, response)) == ["it is for another output"]


def test_verify_checks_and_replays_a_result_file_and_sees_an_edit(tiny, tmp_path):
    rows = [{"question": "Hi", "condition": c} for c in (ALLOW, DENY)] + [
        {"source": "a", "draft": "b"}
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tiny.run_cli("eval", "rows.jsonl", "--audit", cwd=tmp_path)
    results = tmp_path / "rows-results/results.jsonl"
    replayed = tiny.run_cli("verify", results, "--replay", "--config", tiny.config)
    assert (replayed.returncode, replayed.stdout.splitlines()[0]) == (
        0,
        "3 of 3 receipts verified.",
    )

    results.write_text(results.read_text().replace('"question":"Hi"', '"question":"Ho"', 1))
    edited = tiny.run_cli("verify", results)
    assert edited.returncode == 1
    assert "it is for another request" in edited.stdout


def test_a_stream_is_in_the_log_by_its_first_byte_and_with_its_evidence_by_its_end(tiny, problems):
    body = {"question": "Hi", "condition": ALLOW, "stream": True, "max_tokens": 200}
    with tiny.http.stream("POST", "/generate", json=body) as response:
        logged = tiny.auditor.receipt(response.headers["X-Request-Id"])
        response.read()
    assert logged.decision == "allow"
    assert tiny.auditor.receipt(logged.id).non_eos_unchanged
    assert not problems(Record("", logged.model_dump()))


def test_the_log_holds_no_question_or_draft(tiny):
    marker = "a phrase that is easy to find"
    tiny.caller.generate(marker, ALLOW)
    tiny.caller.revise(marker, marker)
    for path in [tiny.log, *tiny.state.glob("receipts.sqlite*")]:
        assert marker.encode() not in path.read_bytes()
    assert tiny.audit_key not in tiny.log.read_text()


def test_nothing_is_served_while_the_log_cannot_be_written(tiny):
    with closing(sqlite3.connect(tiny.state / "receipts.sqlite", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        for stream in (False, True):
            response = tiny.http.post("/generate", json={"question": "Hi", "stream": stream})
            assert get_status_and_code(response) == (503, "log_unavailable")
        assert "audit log cannot be written" in tiny.http.get("/ready").text
        assert tiny.get_metric("logitgate_log_up") == tiny.get_metric("logitgate_ready") == 0
    wait_until(lambda: tiny.http.get("/ready").is_success)
    assert tiny.caller.generate("Hi").text


@pytest.mark.parametrize("path", ["/generate", *APIS])
def test_a_request_that_its_caller_leaves_is_logged_as_cancelled_and_aborted(secure, path):
    with secure.http.stream(
        "POST",
        path,
        json=build_body(path, model="open", tokens=4000, stream=True),
        headers={"X-Condition": ALLOW},
    ) as response:
        pass
    secure.wait_until_idle()
    logged = secure.auditor.receipt(response.headers["X-Request-Id"])
    assert (logged.decision, logged.outcome, 0 < logged.generated_tokens < 4000) == (
        "allow",
        "cancelled",
        True,
    )
    assert not secure.make_verifier().find_problems(Record("", logged.model_dump()))
