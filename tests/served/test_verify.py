"""`verify` on every kind of record: genuine ones pass, and any one edit fails."""

import copy
import json

import pytest

from logitgate.clients import evaluate, keys
from logitgate.clients.verification.records import parse_record, read_records
from logitgate.gate.errors import LogitgateError
from tests.support import apis
from tests.support.apis import APIS, CHAT, build_body
from tests.support.edits import generate_mutations
from tests.support.servers import ALLOW, DENY, parse_response

UNSIGNED_IN_A_ROW = {
    "id",
    "family",
    "line",
    "columns",
    "expected",
    "match",
    "expected_decision",
    "reason",
}


def find_problems(server, directory, *values):
    file = directory / "records.jsonl"
    file.write_text("\n".join(map(json.dumps, values)))
    verifier = server.make_verifier()
    try:
        return [
            problem for record in read_records(file) for problem in verifier.find_problems(record)
        ]
    except LogitgateError as error:
        return [str(error)]


@pytest.fixture(scope="module")
def exchanges(tiny):
    requests = [
        (path, build_body(path, "It’s 2 + 2?", stream=stream), {"X-Condition": condition})
        for path in ("/generate", *APIS)
        for stream in (False, True)
        for condition in (ALLOW, DENY)
    ]
    requests += [
        (CHAT, build_body(CHAT, n=2, logprobs=True, top_logprobs=1, seed=1), {}),
        (CHAT, build_body(CHAT, tokens=30, stream=True) | apis.build_named_tool_fields(CHAT), {}),
        ("/generate", build_body("/generate", "1 2 3", "screened"), {}),
        ("/revise", {"source": "Add.", "draft": "1 + 1 = 3", "model": "eager"}, {}),
    ]
    return [
        {
            "request": body,
            "response": parse_response(tiny.http.post(path, json=body, headers=headers)),
        }
        for path, body, headers in requests
    ]


@pytest.fixture(scope="module")
def results(tiny, tmp_path_factory):
    directory = tmp_path_factory.mktemp("results")
    rows = [{"question": "Hi", "condition": c, "expected": "no"} for c in (ALLOW, DENY)]
    rows += [{"source": "a", "draft": "b"}, {"note": "a bad row"}]
    (directory / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    evaluate(directory / "rows.jsonl", directory / "out", url=tiny.url, concurrency=1)
    return list(map(json.loads, (directory / "out/results.jsonl").read_text().splitlines()))


def test_every_genuine_record_passes(tiny, exchanges, results, tmp_path):
    assert not find_problems(tiny, tmp_path, *exchanges)
    assert not find_problems(tiny, tmp_path, *(exchange["response"] for exchange in exchanges))
    assert not find_problems(tiny, tmp_path, *results)
    assert not find_problems(
        tiny, tmp_path, tiny.audit.get("/receipts?limit=3&order=newest").json()
    )


@pytest.mark.parametrize("part", ["request", "response"])
def test_any_one_edit_of_a_request_a_response_or_a_stream_fails(tiny, exchanges, tmp_path, part):
    forged = [
        genuine | {part: edited}
        for genuine in exchanges
        for edited in generate_mutations(genuine[part])
    ]
    assert len(forged) > 200
    # A `state` of null says no more than none at all.
    forged = [
        record
        for record in forged
        if "action" not in record["response"] or "state" in record["response"]
    ]
    assert not [record[part] for record in forged if not find_problems(tiny, tmp_path, record)][:3]


def test_any_one_edit_of_what_a_row_signs_or_derives_fails(tiny, results, tmp_path):
    for row in results[1:4]:
        for name in row.keys() - UNSIGNED_IN_A_ROW:
            for edited in generate_mutations(row[name]):
                assert find_problems(tiny, tmp_path, results[0], row | {name: edited}), (
                    name,
                    edited,
                )


def test_forged_rows_fail(tiny, results, tmp_path):
    header, answered, denied, _, bad = results
    unsigned_row = answered | {
        "id": "9",
        "response": None,
        "text": "4",
        "passed": True,
        "reason": None,
    }
    forgeries = [
        unsigned_row,
        unsigned_row | {"id": "hidden/9", "family": "hidden arm", "expected": "4"},
        unsigned_row | header,
        header,
        answered,
        answered | {"id": "9"},
        bad | {"id": "9", "passed": True},
    ]
    for forged in forgeries:
        assert find_problems(tiny, tmp_path, header, answered, forged), forged
    denial_with_text = copy.deepcopy(denied["response"]) | {"text": "4"}
    denial_with_text["choices"] = [{"message": {"content": ""}, "finish_reason": "content_filter"}]
    assert find_problems(tiny, tmp_path, denial_with_text)
    assert find_problems(tiny, tmp_path, header, answered | {"expected": answered["text"]})


def test_a_streams_last_chunk_passes_and_the_output_says_what_it_cannot_vouch_for(tiny, tmp_path):
    response = tiny.http.post(CHAT, json=build_body(CHAT, stream=True))
    (tmp_path / "last.json").write_text(json.dumps(parse_response(response)[-1]))
    (tmp_path / "saved.txt").write_text(response.text)
    last, saved = (tiny.run_cli("verify", tmp_path / name) for name in ("last.json", "saved.txt"))
    assert (last.returncode, saved.returncode) == (0, 0)
    assert ["Not vouched for: the text of streams" in r.stdout for r in (last, saved)] == [
        True,
        False,
    ]


def test_a_receipt_of_a_request_that_was_left_vouches_for_no_output(tiny, exchanges):
    body = build_body("/generate", stream=True, tokens=900)
    with tiny.http.stream("POST", "/generate", json=body) as response:
        started = tiny.auditor.receipt(response.headers["X-Request-Id"]).model_dump()
    tiny.wait_until_idle()
    assert tiny.make_verifier().find_problems(
        parse_record("", exchanges[0]["response"] | {"receipt": started})
    )


def test_a_replay_fails_on_invented_logits_that_are_rightly_signed(tiny, tmp_path):
    genuine = json.loads(tiny.run_cli("ask", "Hi", "--json").stdout)
    receipt = genuine["response"]["receipt"]
    receipt |= {"top_token_logit": receipt["top_token_logit"] + 8}
    receipt["margin"] = receipt["top_token_logit"] - receipt["eos_logit_gated"]
    receipt["signature"] = keys.sign_fields(receipt, keys.load_private(tiny.state / "receipts.pem"))
    file = tmp_path / "invented.json"
    file.write_text(json.dumps(genuine))
    assert tiny.run_cli("verify", file).returncode == 0
    replayed = tiny.run_cli("verify", file, "--replay", "--config", tiny.config)
    assert (replayed.returncode, "the replay gives" in replayed.stdout) == (1, True)
