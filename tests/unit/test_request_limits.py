"""A request past a limit gets an error that names the field, before it reaches an engine."""

import json
import subprocess
import sys

import jinja2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.serve import create_error_response
from vllm.exceptions import VLLMValidationError

from logitgate.gate.protocol.errors import RequestError
from logitgate.server.api import bounds, content
from logitgate.server.api.json_depth import MAX_DEPTH, is_nested_too_deeply
from logitgate.server.api.validation import (
    MAX_MESSAGE_LENGTH,
    to_request_error,
    translate_vllm_errors,
    validate_request,
)

TURNS = [{"role": "user", "content": "Hi"}]
# `sanitize_message` would take days for this, which pytest's timeout ends.
LONG_PATH = "/a" * 500_000


def nest_json(depth):
    return '{"a":' * (depth - 1) + "1" + "}" * (depth - 1)


def check_chat_fields(fields):
    request = validate_request(ChatCompletionRequest, {"messages": TURNS} | fields)
    bounds.check_sampling_params(request.to_sampling_params(16, {}), 1, 1000)


@pytest.mark.parametrize(
    "error", [ValueError(LONG_PATH), TypeError(LONG_PATH), jinja2.TemplateError(LONG_PATH)]
)
def test_an_error_that_quotes_a_long_value_is_truncated(error):
    with pytest.raises(RequestError) as caught, translate_vllm_errors():
        raise error
    assert str(caught.value) == LONG_PATH[:MAX_MESSAGE_LENGTH]


def test_an_error_that_vllm_builds_itself_is_truncated_and_keeps_its_parameter():
    response = create_error_response(VLLMValidationError(LONG_PATH, parameter="tool_choice"))
    assert str(to_request_error(response)).startswith("tool_choice: /a/a")


def test_a_prompt_that_is_too_long_keeps_its_own_code():
    with pytest.raises(RequestError) as caught, translate_vllm_errors():
        raise VLLMValidationError("Too long.", parameter="input_tokens")
    assert caught.value.code == "context_exceeded"


@pytest.mark.parametrize("error", [RuntimeError("fault"), RequestError("overloaded", "Busy.")])
def test_a_server_fault_and_our_own_error_pass_through(error):
    with pytest.raises(type(error)) as caught, translate_vllm_errors():
        raise error
    assert caught.value is error


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stream_interval": 2**64}, "stream_interval: at most 2,147,483,647"),
        ({"top_k": 2**31}, "top_k: at most 2,147,483,647"),
        ({"stop": ["a"] * 1000}, r"stop: List should have at most \d+ items"),
        (
            {"repetition_detection": {"max_pattern_size": 2**64, "min_count": 2}},
            "repetition_detection: every integer must fit 64 bits",
        ),
        (
            {"structured_outputs": {"json": {"type": "integer", "maximum": 2**64}}},
            "structured_outputs: every integer must fit 64 bits",
        ),
        ({"logit_bias": {str(2**64): 1}}, "logit_bias: every integer must fit 64 bits"),
    ],
)
def test_a_value_past_its_limit_is_rejected_with_the_field_and_the_limit(fields, message):
    with pytest.raises(RequestError, match=message):
        check_chat_fields(fields)


def test_the_http_layer_does_not_import_vllm_before_its_limits_are_set():
    """vLLM's request models read `VLLM_MAX_STOP_STRINGS` when they are imported."""
    program = "import sys, logitgate.server.http.app; sys.exit('vllm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_largest_values_are_accepted():
    schema = {"type": "integer", "maximum": 2**64 - 1}
    check_chat_fields({"stream_interval": 2**31 - 1, "structured_outputs": {"json": schema}})


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 1000, 200_000])
def test_deep_json_inside_a_string_is_rejected_with_its_field(depth):
    function = {"name": "f", "arguments": nest_json(depth)}
    assistant = {"role": "assistant"}
    bodies = {
        "messages.0.tool_calls.0.function.arguments": {
            "messages": [assistant | {"tool_calls": [{"function": function}]}]
        },
        "messages.0.function_call.arguments": {
            "messages": [assistant | {"function_call": function}]
        },
        "input.0.arguments": {"input": [{"type": "function_call"} | function]},
        "structured_outputs.json": {"structured_outputs": {"json": nest_json(depth)}},
        "structured_outputs.structural_tag": {
            "structured_outputs": {"structural_tag": nest_json(depth)}
        },
    }
    for field, body in bodies.items():
        with pytest.raises(RequestError, match=f"^{field}: the JSON is nested more than 64 deep"):
            content.sanitize_body(body)


@given(st.integers(1, 2 * MAX_DEPTH), st.text('[]{}"\\'))
def test_only_nesting_counts_towards_the_depth_and_brackets_in_text_do_not(depth, text):
    document = nest_json(depth).replace("1", json.dumps(text * 100))
    assert is_nested_too_deeply(document) == (depth > MAX_DEPTH)
