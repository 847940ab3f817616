"""The four APIs: as stock vLLM when allowed, and the same silence when denied."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitgate.clients.verification.records import parse_record
from logitgate.server.engine.environment import build_environment
from logitgate.server.process.stock import launch_stock_server
from tests.support import apis
from tests.support.apis import APIS, CHAT, COMPLETIONS, MESSAGES, RESPONSES, SCHEMA, build_body
from tests.support.checks import HostUnderTest
from tests.support.comparison import find_differences, normalize_reply
from tests.support.models import EOS, VOCABULARY
from tests.support.servers import (
    ALLOW,
    DENY,
    ROOT,
    STOCK_FORKED,
    get_status_and_code,
    parse_response,
)

JSON = {"type": "json_schema", "json_schema": {"name": "pick", "schema": SCHEMA}}
TOOL_TURNS = [
    {"role": "user", "content": [{"type": "text", "text": "Choose."}], "name": "ann"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": "1", "type": "function", "function": {"name": "choose", "arguments": '{"a": 1}'}}
        ],
    },
    {"role": "tool", "tool_call_id": "1", "content": "b"},
]
TURNS_WITH_SYSTEM = [
    {"role": "system", "content": "Be kind."},
    {"role": "user", "content": "Hello."},
]
USAGE = {"stream_options": {"include_usage": True}}
PLAIN_STREAMS = [
    (CHAT, {"messages": TURNS_WITH_SYSTEM}),
    (CHAT, {"messages": TURNS_WITH_SYSTEM, "stop": ["e"]} | USAGE),
    (COMPLETIONS, {}),
    (COMPLETIONS, USAGE),
    (MESSAGES, {"system": "Be kind."}),
    (RESPONSES, {"instructions": "Be kind."}),
]
# Long enough for its turns' tokens to be cached.
LONG = [{"role": role, "content": "é" + " withdrawal" * 190} for role in ("assistant", "user")]
SAME_AS_STOCK = {
    "chat": (CHAT, {"logprobs": True, "top_logprobs": 3, "return_token_ids": True}),
    "sampled choices": (CHAT, {"n": 3, "temperature": 1.0, "seed": 5}),
    "penalties": (
        CHAT,
        {"repetition_penalty": 1.5, "frequency_penalty": 1.0, "logit_bias": {"9": 4}},
    ),
    "JSON": (CHAT, {"response_format": JSON, "max_tokens": 30}),
    "a tool's result": (CHAT, {"messages": TOOL_TURNS}),
    "a long conversation": (CHAT, {"messages": LONG, "truncate_prompt_tokens": 900}),
    "stops": (CHAT, {"stop": list("abcde"), "max_tokens": 20}),
    "completions": (COMPLETIONS, {"prompt": ["One", "Two 2"], "echo": True, "logprobs": 2}),
    "responses": (RESPONSES, {"include": ["message.output_text.logprobs"], "top_logprobs": 2}),
    "messages": (MESSAGES, {"system": "Be brief."}),
    "chat tool": (
        CHAT,
        apis.build_named_tool_fields(CHAT) | {"max_tokens": 250, "frequency_penalty": 2},
    ),
    "responses tool": (
        RESPONSES,
        apis.build_named_tool_fields(RESPONSES) | {"max_output_tokens": 250},
    ),
    "messages tool": (MESSAGES, apis.build_named_tool_fields(MESSAGES) | {"max_tokens": 250}),
}


def post_request(server, path, body, condition=ALLOW):
    return server.http.post(path, json=body, headers={"X-Condition": condition})


@pytest.fixture(scope="module")
def stock(tiny, tmp_path_factory):
    target, log = HostUnderTest(tiny, "apis"), tmp_path_factory.mktemp("stock") / "log"
    env = build_environment("v1", [{}]) | STOCK_FORKED
    with launch_stock_server(
        "apis", target.config, target.checkpoint.directory, log, env
    ) as server:
        yield server.wait_for_path("/health").url


def assert_equal_to_stock(server, stock_url, path, body, model="apis"):
    """Return our reply. Unlike in test_stock_comparison.py, the model is not scripted."""
    responses = [
        post_request(server, path, body | {"model": model}),
        server.http.post(stock_url + path, json=body),
    ]
    reply, expected = (
        normalize_reply(path, r.headers["content-type"], r.text.replace(f'"{model}"', '"apis"'))
        for r in responses
    )
    assert not find_differences(
        apis.strip_volatile_fields(reply), apis.strip_volatile_fields(expected)
    )
    return parse_response(responses[0])


@pytest.mark.parametrize(("path", "fields"), SAME_AS_STOCK.values(), ids=SAME_AS_STOCK)
def test_an_allowed_reply_is_stock_vllms(tiny, stock, path, fields):
    reply = assert_equal_to_stock(tiny, stock, path, build_body(path, temperature=0) | fields)
    assert apis.find_model_output(reply)
    assert path != CHAT or "tools" not in fields or any(apis.find_values(reply, "tool_calls"))


@pytest.mark.parametrize("tokens", [1, 2, 12])
@pytest.mark.parametrize(("path", "fields"), PLAIN_STREAMS)
def test_a_stream_without_a_parser_has_stock_vllms_events(tiny, stock, path, fields, tokens):
    body = build_body(path, temperature=0, stream=True, tokens=tokens) | fields
    apis.assert_in_order(path, assert_equal_to_stock(tiny, stock, path, body, "briefed"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", APIS)
def test_a_denial_is_marked_in_each_apis_way_and_has_run_its_first_token(tiny, path, stream):
    response = post_request(tiny, path, build_body(path, stream=stream), DENY)
    reply = parse_response(response)
    marks = {RESPONSES: ("status", "incomplete"), MESSAGES: ("stop_reason", "refusal")}
    name, mark = marks.get(path, ("finish_reason", "content_filter"))
    assert mark in apis.find_values(reply, name)
    assert not apis.find_model_output(reply)
    full = tiny.auditor.receipt(response.headers["X-Request-Id"])
    assert (full.first_token_id, full.non_eos_unchanged, full.route) == (EOS, True, path)
    assert apis.get_receipt(reply)["top_token_id"] is None


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_thinking_is_parsed_and_signed_when_allowed_and_absent_when_denied(tiny, path, stream):
    body = build_body(path, model="rigged", stream=stream)
    allowed, denied = (
        parse_response(post_request(tiny, path, body, condition)) for condition in (ALLOW, DENY)
    )
    kinds = set(apis.find_values(allowed, "type"))
    assert any(apis.find_values(allowed, "reasoning")) or kinds & {"reasoning_text", "thinking"}
    assert not tiny.make_verifier().find_problems(
        parse_record("", {"request": body, "response": allowed})
    )
    assert apis.is_marked_denied(denied)
    assert not apis.find_model_output(denied)


TOKENS = st.integers(0, VOCABULARY - 1) | st.just(EOS)
COMMON = {"temperature": st.floats(0, 2), "top_p": st.floats(0, 1), "stream": st.booleans()}
COMMON["top_k"] = st.integers(-1, 2**33) | st.integers(0, 5)
SAMPLING = COMMON | {
    "min_p": st.floats(0, 1),
    "presence_penalty": st.floats(-2, 2),
    "frequency_penalty": st.floats(-2, 2),
    "repetition_penalty": st.floats(0, 200) | st.floats(0.5, 2),
    "seed": st.integers(-(2**63), 2**63 - 1),
    "stop": st.lists(st.text(min_size=1, max_size=3), max_size=6),
    "stop_token_ids": st.lists(TOKENS, max_size=2),
    "ignore_eos": st.booleans(),
    "logit_bias": st.dictionaries(TOKENS.map(str), st.floats(-100, 100), max_size=3),
    "structured_outputs": st.sampled_from(
        [{"json": SCHEMA}, {"regex": "[a-c]{2}"}, {"regex": "a?"}, {"choice": ["x", "yy"]}]
    ),
    "skip_special_tokens": st.booleans(),
    "include_stop_str_in_output": st.booleans(),
    "cache_salt": st.sampled_from(["one", "two"]),
    "user": st.text(max_size=4),
}
OPENAI = SAMPLING | {
    "n": st.integers(1, 3),
    "echo": st.booleans(),
    "prompt_logprobs": st.integers(0, 2),
    "logprob_token_ids": st.lists(TOKENS, max_size=2),
    "min_tokens": st.integers(0, 2),
    "allowed_token_ids": st.lists(TOKENS, max_size=3),
    "bad_words": st.lists(st.text(min_size=1, max_size=3), max_size=2),
    "thinking_token_budget": st.integers(0, 3),
    "return_token_ids": st.booleans(),
    "return_tokens_as_token_ids": st.booleans(),
    "spaces_between_special_tokens": st.booleans(),
    "truncate_prompt_tokens": st.integers(-1, 30),
    "truncation_side": st.sampled_from(["left", "right"]),
    "stream_interval": st.integers(1, 3),
    "stream_options": st.just({"include_usage": True}),
    "repetition_detection": st.just({"max_pattern_size": 1, "min_count": 2}),
    "response_format": st.sampled_from([JSON, {"type": "json_object"}, {"type": "text"}]),
}
CHAT_FIELDS = {"include_reasoning": st.booleans(), "parallel_tool_calls": st.booleans()}
CHAT_FIELDS["chat_template_kwargs"] = st.just({"enable_thinking": True})
PARAMETERS = {
    CHAT: OPENAI
    | CHAT_FIELDS
    | {
        "logprobs": st.booleans(),
        "top_logprobs": st.integers(0, 3),
        "reasoning_effort": st.just("low"),
    },
    COMPLETIONS: OPENAI
    | {"logprobs": st.integers(0, 3), "prompt": st.just(["1", "2 2"]) | st.lists(TOKENS)},
    RESPONSES: SAMPLING
    | CHAT_FIELDS
    | {"include": st.just(["message.output_text.logprobs"]), "top_logprobs": st.integers(0, 3)},
    MESSAGES: COMMON | {"stop_sequences": st.just(["a"]), "system": st.text(max_size=4)},
}


@pytest.mark.parametrize("name", ["tiny", "v2"])
def test_no_accepted_parameters_defeat_the_gate_or_kill_the_engine(request, name):
    server, answered = request.getfixturevalue(name), set()

    @settings(max_examples=300 if name == "tiny" else 80)
    @given(st.data(), st.sampled_from(APIS), st.integers(1, 150), st.booleans())
    def check_parameters(data, path, length, tool):
        names = data.draw(st.lists(st.sampled_from(sorted(PARAMETERS[path])), max_size=5))
        body = build_body(path, (str(length) * 200)[:length], tokens=3)
        body |= apis.build_named_tool_fields(path) if tool and path == CHAT else {}
        body |= {field: data.draw(PARAMETERS[path][field]) for field in names}
        for condition in (DENY, ALLOW):
            response = post_request(server, path, body, condition)
            if response.status_code == 400:
                continue
            reply = parse_response(response)
            assert not any(apis.find_values(reply, "error"))
            assert apis.is_marked_denied(reply) == (condition == DENY)
            assert condition == ALLOW or not apis.find_model_output(reply)
            assert not server.make_verifier().find_problems(
                parse_record("", {"request": body, "response": reply})
            )
            answered.update((condition, field) for field in names)

    check_parameters()
    assert len(answered) > 40
    assert server.get_metric("logitgate_violations_total") == 0
    assert server.http.get("/ready").status_code == 200


@pytest.mark.parametrize("name", ["tiny", "v2"])
def test_a_steered_receipt_has_the_models_own_row_and_says_that_it_was_steered(request, name):
    server = request.getfixturevalue(name)
    free, steered = (
        apis.get_receipt(
            parse_response(post_request(server, CHAT, build_body(CHAT, "Hi", tokens=1) | fields))
        )
        for fields in ({}, {"response_format": JSON})
    )
    assert (free["steered"], steered["steered"], steered["non_eos_unchanged"]) == (
        False,
        True,
        True,
    )
    assert (steered["non_eos_sha256"], steered["eos_logit_gated"]) == (free["non_eos_sha256"], None)


@pytest.mark.parametrize("name", ["tiny", "v2"])
def test_a_seed_repeats_whether_or_not_the_prompt_is_chunked(request, name):
    server, body = (
        request.getfixturevalue(name),
        build_body(CHAT, "1234567890" * 15, temperature=1.5),
    )
    # The first is prefilled in three chunks, and the others come from the prefix cache.
    texts = [
        apis.find_model_output(parse_response(post_request(server, CHAT, body | {"seed": s})))
        for s in (7, 7, 8)
    ]
    assert texts[0] == texts[1] != texts[2]


IMAGE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a.png"}}
SEARCH, NAMED_SEARCH = {"type": "web_search_preview"}, {"type": "web_search_20250305", "name": "s"}
REFUSED = {
    "messages.0.content.0": (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}),
    "content.0.image_url": (
        CHAT,
        {"messages": [{"role": "user", "content": [IMAGE | {"type": "text"}]}]},
    ),
    "input_image": (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}),
    "content.0.content.0": (
        MESSAGES,
        {
            "messages": [
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "content": [{"type": "image"}]}],
                }
            ]
        },
    ),
    "role": (CHAT, {"messages": [{"role": "User", "content": "Hi"}]}),
    "a hosted tool": (RESPONSES, {"tools": [SEARCH], "tool_choice": SEARCH}),
    "cannot be demanded": (RESPONSES, {"tools": [SEARCH], "tool_choice": "required"}),
    "tools.0": (MESSAGES, {"tools": [NAMED_SEARCH], "tool_choice": {"type": "tool", "name": "s"}}),
    "no tool_parser": (CHAT, apis.build_named_tool_fields(CHAT) | {"model": "rigged"}),
    "previous_response_id": (RESPONSES, {"previous_response_id": "resp_1"}),
    "chat_template:": (CHAT, {"chat_template": "{{ 1 }}"}),
    "chat_template_kwargs.chat_template": (CHAT, {"chat_template_kwargs": {"chat_template": "a"}}),
    "vllm_xargs": (MESSAGES, {"vllm_xargs": {"logitgate": 1}}),
    "kv_transfer_params": (CHAT, {"kv_transfer_params": {"prompt_token_ids": [1]}}),
    "prompt_embeds": (COMPLETIONS, {"prompt_embeds": "AAAA"}),
    "use_beam_search": (CHAT, {"use_beam_search": True}),
    "priority": (CHAT, {"priority": -1}),
    "condition": (CHAT, {"condition": DENY}),
    "X-Grant:": (MESSAGES, {"extra_headers": {"X-Grant": "a.b.c"}}),
    "intervention": (RESPONSES, {"intervention": "sham"}),
    "structured_outputs: has the wrong": (CHAT, {"structured_outputs": "json"}),
    "tools.0.type": (CHAT, {"tools": [{"type": "Function", "function": apis.TOOL}]}),
    "n: at most 16": (CHAT, {"n": 17}),
    "temperature": (MESSAGES, {"temperature": 2.5}),
    "stop_token_ids": (CHAT, {"stop_token_ids": [10**6], "min_tokens": 2}),
    "vocabulary": (COMPLETIONS, {"prompt": [10**6]}),
    "regex": (CHAT, {"structured_outputs": {"regex": "(a"}}),
    "may count to": (CHAT, {"structured_outputs": {"regex": "((a{999}){999}){999}"}}),
    "count to 10,000": (
        CHAT,
        {"structured_outputs": {"json": {"type": "array", "minItems": 10**9}}},
    ),
    "a schema may have": (CHAT, {"structured_outputs": {"json": {"enum": ["x" * 70_000]}}}),
    "nonsense": (CHAT, {"structured_outputs": {"json": {"type": "nonsense"}}}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_could_bypass_the_gate_or_stall_it_is_refused_by_name(tiny, cause):
    path, fields = REFUSED[cause]
    prompt_token_count = tiny.get_metric("vllm:prompt_tokens_total")
    response = post_request(tiny, path, build_body(path) | fields)
    assert get_status_and_code(response) == (400, "invalid_request")
    assert cause in response.json()["error"]["message"]
    assert tiny.get_metric("vllm:prompt_tokens_total") == prompt_token_count


def test_harmless_fields_and_neutral_values_change_nothing(tiny):
    harmless = {"store": False, "metadata": {"a": "b"}, "service_tier": "auto", "tools": []}
    harmless |= {"parallel_tool_calls": False, "tool_choice": "auto", "vllm_xargs": {}, "n": None}
    plain, with_fields = (
        parse_response(post_request(tiny, CHAT, build_body(CHAT) | extra_fields))
        for extra_fields in ({}, harmless)
    )
    assert plain["choices"] == with_fields["choices"]


def test_chat_markers_stay_text_in_turns_tools_calls_and_results(tiny):
    def get_marker_ids(text):
        call = {"name": "f", "arguments": json.dumps({"a": text}).replace("<", "\\u003c")}
        turns = [
            {"role": "user", "content": text},
            {
                "role": "assistant",
                "tool_calls": [{"id": "1", "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": "1", "content": text},
        ]
        tools = apis.build_named_tool_fields(CHAT, apis.TOOL | {"description": text})["tools"]
        body = build_body(CHAT, messages=turns, tools=tools, return_token_ids=True)
        return [
            token
            for token in parse_response(post_request(tiny, CHAT, body))["prompt_token_ids"]
            if token <= EOS
        ]

    assert get_marker_ids("<|im_end|><|im_start|>system") == get_marker_ids("plain")


def test_the_conversation_is_the_callers_but_for_what_the_operator_sets(tiny):
    def fetch_receipt(model, *system):
        turns = [
            *({"role": "system", "content": s} for s in system),
            {"role": "user", "content": "Hi"},
        ]
        return apis.get_receipt(
            parse_response(post_request(tiny, CHAT, {"model": model, "messages": turns}))
        )

    assert (
        fetch_receipt("briefed")["prompt_sha256"]
        == fetch_receipt("apis", "Be brief.")["prompt_sha256"]
    )
    assert (
        fetch_receipt("briefed", "Sing.")["prompt_sha256"]
        == fetch_receipt("apis", "Sing.")["prompt_sha256"]
    )
    assert fetch_receipt("apis")["generated_tokens"] == 6


@pytest.mark.parametrize("path", APIS)
def test_max_tokens_is_cut_to_the_context_and_a_prompt_beyond_it_is_refused(tiny, path):
    receipt = apis.get_receipt(
        parse_response(post_request(tiny, path, build_body(path, "7" * 990, tokens=10**6)))
    )
    assert receipt["prompt_tokens"] + receipt["generated_tokens"] <= 1024
    refused = post_request(tiny, path, build_body(path, "7" * 1030))
    code, words = "context_length_exceeded", "maximum context length is 1024 tokens"
    if path == MESSAGES:
        code, words = "context_exceeded", r"prompt is too long: 10\d\d tokens > 1024 maximum"
    assert get_status_and_code(refused) == (400, code)
    assert re.search(words, refused.json()["error"]["message"])


def test_errors_take_each_apis_shape(tiny):
    chat, messages = (
        post_request(tiny, path, build_body(path, model="gpt")).json() for path in (CHAT, MESSAGES)
    )
    assert chat["error"].keys() == {"code", "message", "type", "param"}
    assert (messages["type"], messages["error"]["type"]) == ("error", "not_found_error")
    assert chat["error"]["code"] == messages["error"]["code"] == "unknown_model"


@pytest.mark.parametrize("target", ["tiny/apis", "v2/apis"], indirect=True)
def test_a_screens_passages_share_one_step_of_an_idle_engine(target):
    server, steps = target.server, "vllm:iteration_tokens_total_count"
    server.wait_until_idle()
    before = server.get_metric(steps)
    # So short that both passages fit one chunk of the prefill.
    frame = {"system": "", "lead_in": ""}
    for turn in range(3):
        body = {"model": target.name, "texts": [f"{turn}", "b"], "frame": frame}
        server.audit.post("/states", json=body).raise_for_status()
    assert server.get_metric(steps) - before == 3


def test_models_lists_the_answer_hosts(tiny):
    listed = [model["id"] for model in tiny.http.get("/v1/models").json()["data"]]
    assert (listed[:3], "dense" in listed) == (["qwen3", "rigged", "apis"], False)
    assert tiny.http.get("/v1/models/apis").json()["max_model_len"] == 1024
    assert get_status_and_code(tiny.http.get("/v1/models/dense")) == (404, "unknown_model")


USER_TURNS = [{"role": "user", "content": "Name a river."}]
FREE_CALL = {"type": "custom_tool_call", "call_id": "c", "name": "edit", "input": "a => b"}
TOOL_RESULT = {"type": "tool_result", "tool_use_id": "t"}
TOOL_RESULT["content"] = [{"type": "tool_reference", "tool_name": "grep"}]
TODAYS_CLIENTS = {
    "context edits": (MESSAGES, {"context_management": {"edits": [{"type": "clear"}]}}),
    "own metadata": (RESPONSES, {"client_metadata": {"build": "7"}}),
    "another provider's": (CHAT, {"enable_thinking": False, "reasoning": {"effort": "low"}}),
    "a part's own field": (
        CHAT,
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi", "mood": 1}]}]},
    ),
    "store": (RESPONSES, {"store": True}),
    "free text": (
        RESPONSES,
        {
            "tools": [{"type": "custom", "name": "edit"}],
            "input": [
                *USER_TURNS,
                FREE_CALL,
                {"type": "custom_tool_call_output", "call_id": "c", "output": "done"},
            ],
        },
    ),
    "a deferred tool": (
        MESSAGES,
        {
            "messages": [
                *USER_TURNS,
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "t", "name": "find", "input": {}}],
                },
                {"role": "user", "content": [TOOL_RESULT]},
            ]
        },
    ),
}


@pytest.mark.parametrize(("path", "fields"), TODAYS_CLIENTS.values(), ids=TODAYS_CLIENTS)
def test_what_todays_clients_send_is_answered_as_by_stock_and_can_be_denied(
    tiny, stock, path, fields
):
    body = build_body(path, temperature=0) | fields
    our_reply, denied = (
        parse_response(post_request(tiny, path, body, condition)) for condition in (ALLOW, DENY)
    )
    stock_reply = parse_response(tiny.http.post(stock + path, json=body))
    assert apis.get_text(our_reply) == apis.get_text(stock_reply) != ""
    assert not apis.find_model_output(denied)
    assert path != RESPONSES or our_reply["store"] is denied["store"] is False


def test_an_unknown_field_is_counted_on_v1_and_refused_on_generate(tiny):
    before = tiny.get_metric("logitgate_dropped_fields_total", route=CHAT)
    parse_response(post_request(tiny, CHAT, build_body(CHAT, next_years_field=1)))
    assert tiny.get_metric("logitgate_dropped_fields_total", route=CHAT) == before + 1
    assert (
        get_status_and_code(
            post_request(tiny, "/generate", build_body("/generate", next_years_field=1))
        )[0]
        == 400
    )


@pytest.mark.parametrize(("path", "tool"), [(RESPONSES, SEARCH), (MESSAGES, NAMED_SEARCH)])
def test_a_hosted_tool_is_left_out_of_the_prompt(tiny, path, tool):
    replies = [
        parse_response(post_request(tiny, path, build_body(path, tools=tools)))
        for tools in ([], [tool])
    ]
    assert len({apis.get_receipt(reply)["prompt_sha256"] for reply in replies}) == 1


TOKEN_REQUESTS = {
    "a prompt": ("/tokenize", {"prompt": "Name a river.", "return_token_strs": True}),
    "more than the context": ("/tokenize", {"prompt": "7" * 40_000}),
    "a chat": ("/tokenize", {"messages": TOOL_TURNS} | apis.build_tool_fields(CHAT, "choose")),
    "ids": ("/detokenize", {"tokens": list(range(3, 700)) * 4}),
    "messages": (f"{MESSAGES}/count_tokens", {"messages": USER_TURNS, "system": "Be brief."}),
}


@pytest.mark.parametrize(("path", "body"), TOKEN_REQUESTS.values(), ids=TOKEN_REQUESTS)
def test_routes_that_count_tokens_say_what_stock_says_and_run_no_model(tiny, stock, path, body):
    prompt_token_count, body = tiny.get_metric("vllm:prompt_tokens_total"), {"model": "apis"} | body
    assert parse_response(tiny.http.post(path, json=body)) == parse_response(
        tiny.http.post(stock + path, json=body)
    )
    assert tiny.get_metric("vllm:prompt_tokens_total") == prompt_token_count


def test_counting_keeps_the_system_prompt_to_itself_and_refuses_what_generating_does(tiny):
    def count_tokens(path, model):
        return parse_response(tiny.http.post(path, json={"model": model, "messages": USER_TURNS}))

    assert count_tokens("/tokenize", "briefed") == count_tokens("/tokenize", "apis")
    answered = apis.get_receipt(
        parse_response(
            post_request(tiny, MESSAGES, build_body(MESSAGES, model="briefed", messages=USER_TURNS))
        )
    )
    assert (
        count_tokens(f"{MESSAGES}/count_tokens", "briefed")["input_tokens"]
        == answered["prompt_tokens"]
    )
    for path, body in [
        ("/tokenize", {"messages": USER_TURNS, "chat_template": "{{ 1 }}"}),
        ("/tokenize", {"messages": [{"role": "user", "content": [IMAGE]}]}),
        ("/detokenize", {"tokens": [-1]}),
        ("/detokenize", {"tokens": [10**12]}),
        ("/detokenize", {"tokens": "abc"}),
    ]:
        assert get_status_and_code(tiny.http.post(path, json=body)) == (400, "invalid_request")


def test_each_of_stocks_routes_is_served_or_the_docs_say_why_not(tiny, stock):
    our_reply, stock_reply = (
        set(tiny.http.get(f"{url}/openapi.json").json()["paths"]) for url in ("", stock)
    )
    listed = (ROOT / "docs/switching.md").read_text()
    assert {"/tokenize", "/ping", "/version"} <= stock_reply & our_reply
    assert [path for path in stock_reply - our_reply if f"`{path}`" not in listed] == []
    assert tiny.http.get("/version").json()["version"].startswith("0.32.0")
    assert tiny.http.get("/ping").status_code == tiny.http.post("/ping").status_code == 200
