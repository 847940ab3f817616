"""No small request may cost others much. These count work and refusals, and never seconds."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitgate.server.api.bounds import MAX_LOGPROBS
from tests.support import apis
from tests.support.apis import APIS, CHAT, COMPLETIONS, MESSAGES, RESPONSES, build_body
from tests.support.servers import ALLOW, DENY, get_status_and_code, parse_response, wait_until

ENGINE_REQUESTS_METRIC = "vllm:request_success_total"


def generate_clauses(count, first):
    return ",\n".join(f"{first} {n % 7} {n}" for n in range(count))


def test_wrong_items_are_refused_at_the_first_and_the_error_names_its_field(tiny):
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": {"a": 1}}
    for item, field in (({"type": "function_call"}, "input.0"), (call, "input.0.arguments")):
        response = tiny.http.post(RESPONSES, json=build_body(RESPONSES, input=[item] * 2000))
        message = response.json()["error"]["message"]
        assert (response.status_code, field in message, "input.1" in message) == (400, True, False)
        assert len(message) < 1000


def test_a_reply_holds_a_bounded_number_of_log_probabilities(tiny):
    prompt = build_body(COMPLETIONS, list(range(3, 700)) + [5] * 300, prompt_logprobs=20, n=2)
    assert "logprobs: a reply may hold" in tiny.http.post(COMPLETIONS, json=prompt).text
    large_reply_fields = {
        "n": 16,
        "logprobs": True,
        "top_logprobs": 20,
        "ignore_eos": True,
        "temperature": 1,
    }
    reply = parse_response(
        tiny.http.post(CHAT, json=build_body(CHAT, tokens=900, **large_reply_fields))
    )
    assert MAX_LOGPROBS * 0.9 < len(apis.find_values(reply, "logprob")) <= MAX_LOGPROBS


def test_a_screen_does_no_work_for_a_denied_caller_nor_past_its_limit(tiny):
    def measure_work(text, condition):
        before, body = (
            tiny.get_metric(ENGINE_REQUESTS_METRIC),
            build_body(CHAT, text, "screened", truncate_prompt_tokens=99),
        )
        response = tiny.http.post(CHAT, json=body, headers={"X-Condition": condition})
        return response.status_code, tiny.get_metric(ENGINE_REQUESTS_METRIC) - before

    assert measure_work(generate_clauses(100, 1), DENY) == (200, 1)
    assert measure_work(generate_clauses(450, 2), ALLOW) == (400, 0)
    assert measure_work(generate_clauses(100, 1), ALLOW)[1] > 100


def test_a_request_that_is_abandoned_while_it_is_screened_is_in_the_log(tiny):
    body = build_body(
        CHAT, generate_clauses(220, 3), "screened", truncate_prompt_tokens=99, user="gone"
    )
    data, before = json.dumps(body).encode(), tiny.get_metric(ENGINE_REQUESTS_METRIC)
    with tiny.open_socket() as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        wait_until(lambda: tiny.get_metric(ENGINE_REQUESTS_METRIC) > before)
    (entry,) = wait_until(lambda: list(tiny.auditor.receipts(subject="gone")))
    assert (entry.kind, entry.code) == ("refusal", "abandoned")


@pytest.mark.parametrize(("model", "condition"), [("screened", ALLOW), ("apis", DENY)])
def test_a_cache_salt_keeps_screens_and_denials_apart(tiny, model, condition):
    def count_cache_hits(salt):
        before = tiny.get_metric("vllm:prefix_cache_hits_total")
        body = build_body(CHAT, "4711" * 75, model, 1, cache_salt=f"{model}-{salt}")
        parse_response(tiny.http.post(CHAT, json=body, headers={"X-Condition": condition}))
        return tiny.get_metric("vllm:prefix_cache_hits_total") - before

    assert count_cache_hits("ann") == count_cache_hits("bo") == 0 < count_cache_hits("ann")


@pytest.mark.parametrize("prompt", [[7], list(range(10, 43)), list(range(10, 139))])
def test_speculation_takes_a_prompt_with_one_token_left_to_compute(v2, prompt):
    body = build_body(COMPLETIONS, prompt, "drafted", 12, ignore_eos=True)
    with v2.http.stream("POST", COMPLETIONS, json=body | {"stream": True, "max_tokens": 60}):
        for condition in (ALLOW, ALLOW, DENY, DENY):
            reply = parse_response(
                v2.http.post(COMPLETIONS, json=body, headers={"X-Condition": condition})
            )
            assert apis.is_marked_denied(reply) == (condition == DENY)


@pytest.mark.parametrize("condition", [ALLOW, DENY])
@pytest.mark.parametrize("model", ["apis", "rigged"])
@pytest.mark.parametrize("path", ["/generate", *APIS])
def test_every_stream_keeps_its_apis_order_of_events(tiny, path, model, condition):
    body = build_body(path, model=model, stream=True)
    reply = parse_response(tiny.http.post(path, json=body, headers={"X-Condition": condition}))
    apis.assert_in_order(path, reply)


NAMES = st.sampled_from(
    [
        "type",
        "role",
        "content",
        "text",
        "name",
        "arguments",
        "input",
        "output",
        "call_id",
        "id",
        "function",
        "parameters",
        "tool_calls",
        "tool_call_id",
        "tool_use_id",
        "input_schema",
        "schema",
        "json_schema",
        "format",
        "summary",
        "pattern",
    ]
)
KINDS = st.sampled_from(
    [
        "user",
        "assistant",
        "tool",
        "system",
        "developer",
        "text",
        "message",
        "function",
        "function_call",
        "reasoning",
        "tool_use",
        "function_call_output",
        "tool_result",
        "thinking",
        "input_text",
        "output_text",
        "json_schema",
        "object",
        "{}",
    ]
)
ATOMS = KINDS | st.sampled_from([None, True, -1, 0, 1e300, 2**64, "", " " * 3000, "[" * 3000])
MALFORMED_VALUES = st.recursive(
    ATOMS,
    lambda inner: (
        st.dictionaries(NAMES, inner, max_size=5)
        | st.builds(lambda item, count: [item] * count, inner, st.sampled_from([0, 1, 2, 40]))
    ),
    max_leaves=8,
)
SHARED = ["tools", "tool_choice", "stop", "metadata", "structured_outputs", "chat_template_kwargs"]
FIELDS = {
    CHAT: ["messages", "response_format", "logit_bias", "stream_options", *SHARED],
    COMPLETIONS: ["prompt", "response_format", "suffix", "logprobs", "stop"],
    RESPONSES: ["input", "instructions", "text", "reasoning", "include", *SHARED],
    MESSAGES: ["messages", "system", "output_config", "stop_sequences", "tools", "tool_choice"],
    "/generate": ["question", "condition", "max_tokens"],
    "/revise": ["draft", "source", "threshold", "suggest"],
    "/tokenize": ["messages", "prompt", "tools", "chat_template_kwargs", "add_special_tokens"],
    "/detokenize": ["tokens"],
    "/v1/messages/count_tokens": ["messages", "system", "tools", "tool_choice"],
}
OTHER_BODIES = {
    "/revise": {"model": "lenient", "source": "1 + 1?", "draft": "2", "suggest": False},
    "/tokenize": {},
    "/detokenize": {},
    "/v1/messages/count_tokens": {"messages": [{"role": "user", "content": "Hi"}]},
}


def test_an_unknown_field_does_not_make_token_ids_count_as_a_list(secure):
    body = {"model": "open", "prompt": [7] * 2100, "max_tokens": 1, "tokens": 1}
    assert (
        parse_response(secure.http.post(COMPLETIONS, json=body))["usage"]["prompt_tokens"] == 2100
    )


def test_no_body_of_awkward_shape_is_a_server_error_or_gets_a_long_one(tiny):
    @settings(max_examples=800)
    @given(st.data(), st.sampled_from(sorted(FIELDS)), st.sampled_from(["apis", "screened"]))
    def check_body(data, path, model):
        field = data.draw(st.sampled_from([*FIELDS[path], *[FIELDS[path][0]] * 4]))
        turn = st.fixed_dictionaries({"role": KINDS, "content": MALFORMED_VALUES})
        value = data.draw(MALFORMED_VALUES | st.lists(turn | MALFORMED_VALUES, max_size=3))
        if path in OTHER_BODIES:
            body = {"model": model} | OTHER_BODIES[path]
        else:
            body = build_body(path, model=model, tokens=1)
        response = tiny.http.post(path, json=body | {field: value})
        assert response.status_code in (200, 400, 413), response.text
        assert response.is_success or len(response.text) < 4000

    check_body()
    assert get_status_and_code(tiny.http.post(CHAT, json=[])) == (400, "invalid_request")
    assert tiny.http.get("/ready").is_success
