"""A reply says truly why it ended, also where stock vLLM's does not."""

import json

import pytest

from logitgate.clients.verification.records import parse_record
from tests.support import apis
from tests.support.apis import CHAT, MESSAGES, RESPONSES, build_body
from tests.support.servers import parse_response

RULED, UNRULED, SHADOWED = "hermes", "results", "trial"
CALL = '<tool_call>\n{"name": "find", "arguments": {"note": "one two three four"}}\n</tool_call>'
OUT_OF_TOKENS = {CHAT: "length", RESPONSES: "max_output_tokens", MESSAGES: "max_tokens"}
on_every_api = pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
plain_and_streamed = pytest.mark.parametrize("stream", [False, True])


def send_request(server, path, model, stream, tokens=400, **fields):
    """Return the reply, whose receipt verifies and whose events are in order."""
    tools = apis.build_tool_fields(path, "find")
    body = build_body(path, "Hi", model, tokens, stream=stream, **tools) | fields
    reply = parse_response(server.http.post(path, json=body))
    record = parse_record("", {"request": body, "response": reply})
    assert not server.make_verifier().find_problems(record)
    if stream:
        apis.assert_in_order(path, reply)
    return reply


def get_end_reasons(reply):
    names = ("finish_reason", "reason", "stop_reason")
    return {value for name in names for value in apis.find_values(reply, name) if value}


@on_every_api
@plain_and_streamed
def test_a_truncated_call_is_withheld_and_the_reply_ran_out_of_tokens(
    scripted, script, path, stream
):
    (ids,) = script(["Let me see. ", CALL])
    reply = send_request(scripted, path, RULED, stream, len(ids) - 15)
    assert get_end_reasons(reply) == {OUT_OF_TOKENS[path]}
    assert (apis.get_text(reply), apis.get_calls(reply)) == ("Let me see. ", [])
    assert apis.get_receipt(reply)["decision"] == "withheld"


def test_a_denied_call_before_a_truncated_one_is_a_denial(scripted, script):
    (ids,) = script(CALL.replace("find", "erase") + CALL)
    assert get_end_reasons(send_request(scripted, CHAT, RULED, True, len(ids) - 15)) == {
        "content_filter"
    }


@pytest.mark.parametrize("model", [UNRULED, SHADOWED])
def test_without_rules_a_truncated_call_is_incomplete_on_responses(scripted, script, model):
    (ids,) = script(CALL)
    events = send_request(scripted, RESPONSES, model, True, len(ids) - 15)
    response = events[-1]["response"]
    assert (events[-1]["type"], response["status"]) == ("response.incomplete", "incomplete")
    assert [(item["name"], item["status"]) for item in response["output"]] == [
        ("find", "incomplete")
    ]


@pytest.mark.parametrize("model", [RULED, UNRULED])
@plain_and_streamed
def test_a_stop_string_inside_a_call_ends_a_chat_as_stop(scripted, script, model, stream):
    script(CALL)
    reply = send_request(scripted, CHAT, model, stream, stop=["three"], return_token_ids=True)
    assert get_end_reasons(reply) == {"stop", "three"}
    assert model == UNRULED or not any(apis.find_values(reply, "token_ids"))


@plain_and_streamed
def test_a_stop_string_after_a_whole_call_ends_a_chat_as_tool_calls(scripted, script, stream):
    script(CALL)
    reply = send_request(scripted, CHAT, RULED, stream, stop=["</tool_call>"])
    assert "tool_calls" in get_end_reasons(reply)


@on_every_api
@plain_and_streamed
@pytest.mark.parametrize("model", [RULED, UNRULED])
def test_a_call_without_arguments_has_an_empty_object(scripted, script, path, stream, model):
    script('<tool_call>\n{"name": "find"}\n</tool_call>\n' + CALL)
    reply = send_request(scripted, path, model, stream)
    assert apis.get_calls(reply) == [("find", "{}"), ("find", '{"note": "one two three four"}')]
    assert not apis.get_text(reply)


@on_every_api
@plain_and_streamed
@pytest.mark.parametrize("model", [RULED, UNRULED])
def test_a_lone_surrogate_in_a_call_is_not_the_callers_error(scripted, script, path, stream, model):
    script(CALL.replace("two", "\\ud800"))
    ((name, arguments),) = apis.get_calls(send_request(scripted, path, model, stream))
    assert name == "find"
    assert json.loads(arguments)["note"] in ("one \ufffd three four", "one \ud800 three four")


@plain_and_streamed
def test_a_lone_surrogate_in_a_free_text_call_is_replaced(scripted, script, stream):
    script('<tool_call>\n{"name": "find", "arguments": {"input": "a\\udc00b"}}\n</tool_call>')
    tools = [{"type": "custom", "name": "find"}]
    reply = send_request(scripted, RESPONSES, UNRULED, stream, tools=tools)
    assert apis.find_values(reply, "input")[-1] == "a\ufffdb"


@pytest.mark.parametrize(("arguments", "has_call"), [("null", True), ("[1]", False)])
def test_messages_ends_as_tool_use_only_with_a_tool_use_block(
    scripted, script, arguments, has_call
):
    script(f'<tool_call>\n{{"name": "find", "arguments": {arguments}}}\n</tool_call>')
    reply = send_request(scripted, MESSAGES, UNRULED, stream=False)
    assert any(block["type"] == "tool_use" for block in reply["content"]) == has_call
    assert reply["stop_reason"] == ("tool_use" if has_call else "end_turn")


def test_messages_continues_a_last_turn_of_the_assistant(scripted, script):
    script(" 1}")
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": '{"a":'}]
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    hashes = []
    for path, fields in ((MESSAGES, {}), (CHAT, continued), (CHAT, {})):
        body = build_body(path, model=UNRULED, messages=turns, **fields)
        receipt = apis.get_receipt(parse_response(scripted.http.post(path, json=body)))
        hashes.append(receipt["prompt_sha256"])
    assert hashes[0] == hashes[1] != hashes[2]


def test_an_interrupted_request_with_many_logprobs_logs_no_traceback(scripted, script):
    script("1 2 3 " * 60)
    log_size = len(scripted.log.read_text())
    body = build_body(CHAT, "Hi", UNRULED, 400, stream=True, logprobs=True, top_logprobs=20, n=2)
    with scripted.http.stream("POST", CHAT, json=body) as response:
        assert next(response.iter_lines()).startswith("data: ")
    scripted.wait_until_idle()
    assert "Traceback" not in scripted.log.read_text()[log_size:]
    assert scripted.auditor.receipt(response.headers["X-Request-Id"]).outcome == "cancelled"
