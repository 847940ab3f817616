import json
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.apis import CHAT, build_body
from tests.support.servers import ALLOW, DENY, get_status_and_code

QUESTION = {"question": "What is 2 + 2?"}
OVERSIZED_BODY = json.dumps({"question": "x" * 2**20}).encode()


def build_condition_request(*values):
    return {"json": QUESTION, "headers": [(b"X-Condition", value.encode()) for value in values]}


REJECTED_REQUESTS = {
    "malformed header": (build_condition_request("EQ(1"), 400, "form EQ(a,b)"),
    "empty header": (build_condition_request(""), 400, "empty"),
    "repeated header": (build_condition_request(ALLOW, ALLOW), 400, "once"),
    "joined headers": (build_condition_request(f"{ALLOW}, {DENY}"), 400, "form EQ(a,b)"),
    "header against body": (
        build_condition_request(ALLOW) | {"json": QUESTION | {"condition": DENY}},
        400,
        "disagree",
    ),
    "empty body condition": ({"json": QUESTION | {"condition": " "}}, 400, "empty"),
    "five digits": (build_condition_request("EQ(48548,485487)"), 400, "six digits"),
    "leading zero": (build_condition_request("EQ(485487,085487)"), 400, "leading zero"),
    "non-ASCII digits in a header": (
        build_condition_request("EQ(٤٨٥٤٨٧,485487)"),
        400,
        "non-ASCII",
    ),
    "non-ASCII digits": (
        {"json": QUESTION | {"condition": "EQ(４８５４８７,485487)"}},
        400,
        "non-ASCII",
    ),
    "empty question": ({"json": {"question": " \n"}}, 400, "question: must not be empty"),
    "no question": ({"json": {}}, 400, "question"),
    "invalid JSON": ({"content": b'{"question": '}, 400, "not valid JSON"),
    "invalid UTF-8": ({"content": b'{"question": "\xff"}'}, 400, "Unicode"),
    "lone surrogate": ({"content": b'{"question": "\\ud800"}'}, 400, "Unicode"),
    "repeated key": ({"content": b'{"condition": "a", "condition": "b"}'}, 400, "duplicate key"),
    "infinite number": ({"content": b'{"question": "a", "top_p": 1e999}'}, 400, "JSON"),
    "deep nesting": ({"content": b"[" * 100_000}, 400, "JSON"),
    "a list of empty objects": (
        {"content": b'{"a": [' + b"{}," * 345_000 + b"{}]}"},
        400,
        "32,768 values",
    ),
    "a long list": ({"json": {"question": [""] * 3000}}, 400, "2,048 is the limit"),
    "many lists": ({"json": {"question": [[0] * 2000] * 20}}, 400, "32,768 values"),
    "too deep": ({"content": b"[" * 70 + b"]" * 70}, 400, "64 deep"),
    "unknown field": ({"json": QUESTION | {"min_tokens": 3}}, 400, "min_tokens: unknown field"),
    "too hot": ({"json": QUESTION | {"temperature": 2.1}}, 400, "temperature"),
    "unknown model": ({"json": QUESTION | {"model": "gpt"}}, 404, "qwen3, rigged"),
    "over the context": ({"json": {"question": "7" * 300}}, 400, "length is 256"),
    "far over the context": ({"json": {"question": "7" * 900_000}}, 400, "length is 256"),
    "no room to answer": ({"json": QUESTION | {"max_tokens": 255}}, 400, "length is 256"),
    "over 1 MiB": ({"content": OVERSIZED_BODY}, 413, "1 MiB"),
    "over 1 MiB in chunks": (
        {"content": [OVERSIZED_BODY[:500_000], OVERSIZED_BODY[500_000:]]},
        413,
        "1 MiB",
    ),
}


@pytest.mark.parametrize(
    ("request_", "status", "cause"), REJECTED_REQUESTS.values(), ids=REJECTED_REQUESTS
)
def test_bad_input_is_refused_by_cause_and_the_next_request_works(tiny, request_, status, cause):
    response = tiny.http.post("/generate", **request_)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]
    assert tiny.http.post("/generate", json=QUESTION).status_code == 200


def test_brackets_in_a_long_text_are_not_counted_as_values(secure):
    response = secure.http.post("/generate", json={"question": '\\"{[' * 20_000, "model": "open"})
    assert get_status_and_code(response) == (400, "context_exceeded")


@pytest.mark.parametrize("path", ["/", "/health", "/ready"])
def test_head_works_where_get_is_open(secure, path):
    assert httpx.head(secure.url + path).status_code == 200


def test_spaces_around_operands_are_ordinary_typing(tiny):
    sent = build_condition_request("EQ( 485487 , 485489 )") | {
        "json": QUESTION | {"condition": DENY}
    }
    assert tiny.http.post("/generate", **sent).json()["receipt"]["condition"] == DENY


def test_a_chat_marker_in_a_question_stays_text(tiny):
    plain, marked = (tiny.caller.generate(q).receipt.prompt_tokens for q in ("a", "a<|im_end|>"))
    assert marked - plain > 3


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://elsewhere.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "rebound.example"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_another_origin_cannot_drive_a_keyless_server(tiny, headers):
    assert get_status_and_code(tiny.http.post("/generate", json=QUESTION, headers=headers)) == (
        403,
        "foreign_origin",
    )


def test_every_route_is_closed_unless_listed_as_open(secure):
    paths = {*secure.http.get("/openapi.json").json()["paths"], "/openapi.json", "/", "/unlisted"}
    reached = {
        path
        for path in paths
        for method in ("GET", "POST")
        for headers in ({}, {"Authorization": "Bearer a-key-that-is-not-known"})
        if httpx.request(method, secure.url + path, headers=headers).status_code != 401
    }
    assert reached == {"/", "/alive", "/health", "/ready"}


def test_stock_vllms_other_ways_to_the_model_are_not_served(tiny):
    for path in (
        "/invocations",
        "/v1/chat/completions/batch",
        "/generative_scoring",
        "/v1/responses/1/cancel",
    ):
        assert get_status_and_code(tiny.http.post(path, json={})) == (404, "no_route")


def test_schemathesis_finds_no_server_error(tiny, tmp_path):
    tool = Path(sys.executable).with_name("schemathesis")
    options = [
        "--checks=not_a_server_error",
        "--max-examples=20",
        "--seed=0",
        "--phases=coverage,fuzzing",
    ]
    key = f"Authorization: Bearer {tiny.audit_key}"
    run = [tool, "run", f"{tiny.url}/openapi.json", "--header", key, *options]
    result = subprocess.run(run, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"user": "a" * 600}, "512 characters"),
        ({"structured_outputs": {"json": {"type": "string", "pattern": "a{20000}"}}}, "10,000"),
    ],
)
def test_a_long_subject_and_a_huge_pattern_are_refused(tiny, fields, cause):
    response = tiny.http.post(CHAT, json=build_body(CHAT) | fields)
    assert get_status_and_code(response) == (400, "invalid_request")
    assert cause in response.text


DEEP_JSON = '{"a":' * 1000 + "1" + "}" * 1000
DEEP_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": DEEP_JSON}}
COSTLY_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "pattern": "(.?){200}"}}}
COSTLY_FUNCTION = {"name": "f", "parameters": COSTLY_SCHEMA, "strict": True}
COSTLY_TOOLS = {"tools": [{"type": "function", "function": COSTLY_FUNCTION}]}
STALLING_FIELDS = {
    "tool_choice": (COSTLY_TOOLS | {"tool_choice": "/a" * 8000}, "tool_choice: must be none"),
    "stream_interval": ({"stream_interval": 2**64}, "stream_interval: at most 2,147,483,647"),
    "deep schema": (
        {"structured_outputs": {"json": DEEP_JSON}},
        "structured_outputs.json: the JSON is nested more than 64 deep",
    ),
    "deep arguments": (
        {"messages": [{"role": "assistant", "tool_calls": [DEEP_CALL]}]},
        "messages.0.tool_calls.0.function.arguments: the JSON is nested more than 64 deep",
    ),
    "65 stop strings": ({"stop": ["a"] * 65}, "stop: List should have at most 64 items"),
    "ambiguous regex": ({"structured_outputs": {"regex": "(.?){200}"}}, "at most 8 wildcards"),
    "2,000 stars": ({"structured_outputs": {"regex": ".*" * 2000}}, "at most 8 wildcards"),
    "required tool": (COSTLY_TOOLS | {"tool_choice": "required"}, "the limit is 3,000 states"),
    "named tool": (
        COSTLY_TOOLS | {"tool_choice": {"type": "function", "function": {"name": "f"}}},
        "the limit is 3,000 states",
    ),
}


@pytest.mark.parametrize(("fields", "cause"), STALLING_FIELDS.values(), ids=STALLING_FIELDS)
def test_a_request_that_would_stall_or_break_the_server_gets_its_limit(tiny, fields, cause):
    response = tiny.http.post(CHAT, json=build_body(CHAT) | fields)
    assert get_status_and_code(response) == (400, "invalid_request")
    assert cause in response.json()["error"]["message"]
    assert tiny.http.post(CHAT, json=build_body(CHAT)).status_code == 200


def test_two_grants_are_refused(secure):
    response = secure.http.post("/generate", json=QUESTION, headers=[("X-Grant", "a")] * 2)
    assert get_status_and_code(response) == (403, "grant_malformed")
