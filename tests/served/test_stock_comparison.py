"""An allowed reply equals stock vLLM's, field by field, on the four APIs.

Both servers run the same weights, and a script fixes the tokens that the model writes.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest
from tokenizers import Tokenizer

from logitgate.gate.protocol.wire import CHAT_PATH as CHAT
from logitgate.gate.protocol.wire import COMPLETIONS_PATH as COMPLETIONS
from logitgate.gate.protocol.wire import MESSAGES_PATH as MESSAGES
from logitgate.gate.protocol.wire import RESPONSES_PATH as RESPONSES
from logitgate.server.config import load_config
from logitgate.server.engine.environment import build_environment
from logitgate.server.process.stock import launch_stock_server
from tests.support import models
from tests.support.comparison import find_differences, normalize_reply
from tests.support.servers import STOCK_FORKED, WITH_PLUGINS, ServerUnderTest, make_answer_config

SCRIPT_PROCESSOR = "tests.support.plugins:Script"
# Under tool rules a call is buffered and judged, which is a different path to the same reply.
HOSTS = {"unruled": {}, "ruled": {"tools": {"*": "true"}}}

QUESTION = "Name a river."
TEXT = "The Rhône, or the 长江. It is long."
OTHER_TEXT = "A short one."
REASONING = "<think>Rivers flow.</think>"
PARAMETERS = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["name"],
    "additionalProperties": False,
}
FUNCTIONS = [
    {"name": name, "description": "A tool.", "parameters": PARAMETERS} for name in ("find", "save")
]
TOOLS = {
    CHAT: [{"type": "function", "function": function} for function in FUNCTIONS],
    RESPONSES: [{"type": "function"} | function for function in FUNCTIONS],
    MESSAGES: [{"name": function["name"], "input_schema": PARAMETERS} for function in FUNCTIONS],
}
REQUIRED_CHOICE = {CHAT: "required", RESPONSES: "required", MESSAGES: {"type": "any"}}
NAMED_CHOICE = {
    CHAT: {"type": "function", "function": {"name": "find"}},
    RESPONSES: {"type": "function", "name": "find"},
    MESSAGES: {"type": "tool", "name": "find"},
}
NO_CHOICE = {CHAT: "none", RESPONSES: "none", MESSAGES: {"type": "none"}}
NAMESPACE = {"type": "namespace", "name": "maps", "description": "Maps.", "tools": TOOLS[RESPONSES]}
MAX_TOKENS_FIELD = {RESPONSES: "max_output_tokens"}
STOP_FIELD = {MESSAGES: "stop_sequences"}
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
USAGE = {"stream_options": {"include_usage": True}}
CONTINUOUS_USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
TWO_CHOICES = {"n": 2, "seed": 0, "temperature": 1.0}
RESPONSES_LOGPROBS = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}


def format_call(name, arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


FIND_CALL = format_call("find", {"name": 'Rhône "x"', "count": 2})
SAVE_CALL = format_call("save", {"name": "Po"})


@dataclass(frozen=True)
class Scenario:
    """A request, the text that the model writes for each choice, and what stock's reply has."""

    path: str
    fields: dict = field(default_factory=dict)
    texts: tuple = (TEXT,)
    marker: str = "long"
    """Must occur in stock's normalized reply, so that the scenario exercises what it names."""
    stream_modes: tuple = (False, True)
    is_cached: bool = False
    """Whether the request is sent twice, so that the second finds its prompt in the cache."""

    def build_body(self, *, stream):
        turns = [{"role": "user", "content": QUESTION}]
        prompts = {COMPLETIONS: {"prompt": QUESTION}, RESPONSES: {"input": QUESTION}}
        body = prompts.get(self.path, {"messages": turns}) | {"temperature": 0, "stream": stream}
        body[MAX_TOKENS_FIELD.get(self.path, "max_tokens")] = 300
        if self.path != COMPLETIONS:
            body["chat_template_kwargs"] = {"enable_thinking": False}
        return body | self.fields


def build_common_scenarios(path):
    long_question = f"{QUESTION} " * 20
    long_prompts = {COMPLETIONS: {"prompt": long_question}, RESPONSES: {"input": long_question}}
    long_prompt = long_prompts.get(path, {"messages": [{"role": "user", "content": long_question}]})
    stop_field = STOP_FIELD.get(path, "stop")
    return {
        "text": Scenario(path),
        "empty text": Scenario(path, texts=("",), marker="<id>"),
        "max_tokens": Scenario(path, {MAX_TOKENS_FIELD.get(path, "max_tokens"): 3}, marker="The"),
        "stop string": Scenario(path, {stop_field: ["It is", "Rhine"]}, marker="长江"),
        "cached prompt": Scenario(path, long_prompt, is_cached=True),
    }


def build_conversation_scenarios(path):
    tools = {"tools": TOOLS[path]}
    required = tools | {"tool_choice": REQUIRED_CHOICE[path]}
    named = tools | {"tool_choice": NAMED_CHOICE[path]}
    truncated = THINKING | {MAX_TOKENS_FIELD.get(path, "max_tokens"): 6}
    return {
        "reasoning": Scenario(path, THINKING, (REASONING + TEXT,), "flow"),
        "reasoning only": Scenario(path, truncated, (REASONING + TEXT,), "R"),
        "reasoning and a call": Scenario(path, THINKING | tools, (REASONING + FIND_CALL,), "count"),
        "tools and no call": Scenario(path, tools),
        "tool_choice none": Scenario(path, tools | {"tool_choice": NO_CHOICE[path]}),
        "one call": Scenario(path, tools, (FIND_CALL,), "Rhône"),
        "text before a call": Scenario(path, tools, (f"One moment.\n{FIND_CALL}",), "Rhône"),
        "several calls": Scenario(path, tools, (f"{FIND_CALL}\n{SAVE_CALL}",), "Po"),
        "required call": Scenario(path, required, (FIND_CALL,), "Rhône"),
        "several required calls": Scenario(path, required, (FIND_CALL + SAVE_CALL,), "Po"),
        "named call": Scenario(path, named, (FIND_CALL,), "Rhône"),
    }


def build_openai_scenarios(path):
    logprobs = {"logprobs": True, "top_logprobs": 2} if path == CHAT else {"logprobs": 2}
    two_texts = (TEXT, OTHER_TEXT)
    stop = {"stop": ["It is"], "include_stop_str_in_output": True}
    cached_prompt = build_common_scenarios(path)["cached prompt"].fields
    return {
        "n": Scenario(path, TWO_CHOICES, two_texts, "short"),
        "n with usage": Scenario(path, TWO_CHOICES | USAGE, two_texts, "short", (True,)),
        "logprobs": Scenario(path, logprobs, marker="top_logprobs"),
        "logprobs and n": Scenario(path, logprobs | TWO_CHOICES, two_texts, "top_logprobs"),
        "logprobs as token ids": Scenario(
            path, logprobs | {"return_tokens_as_token_ids": True}, marker="token_id:"
        ),
        "logprobs and a stop string": Scenario(
            path, logprobs | {"stop": ["It is"]}, marker="top_logprobs"
        ),
        "prompt logprobs": Scenario(
            path, {"prompt_logprobs": 2}, marker="decoded_token", stream_modes=(False,)
        ),
        "token ids": Scenario(path, {"return_token_ids": True}, marker='"token_ids": ['),
        "stop string in the output": Scenario(path, stop, marker="It is"),
        "stop token": Scenario(
            path, {"stop_token_ids": [1]}, ("It is long<|im_start|>er",), '"stop_reason": 1'
        ),
        "usage": Scenario(path, USAGE, marker="total_tokens", stream_modes=(True,)),
        "continuous usage": Scenario(
            path, CONTINUOUS_USAGE, marker="total_tokens", stream_modes=(True,)
        ),
        "cached usage": Scenario(
            path, cached_prompt | USAGE, (TEXT,), "cached_tokens", (True,), is_cached=True
        ),
    }


def build_chat_scenarios():
    tools = {"tools": TOOLS[CHAT]}
    prefill = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "Well: "}]
    echo = {"echo": True, "continue_final_message": True, "add_generation_prompt": False}
    schema = {"type": "json_schema", "json_schema": {"name": "river", "schema": PARAMETERS}}
    text_and_call = (f"One moment.\n{FIND_CALL}",)
    return {
        "echo": Scenario(CHAT, echo | {"messages": prefill}, marker="Well"),
        "JSON schema": Scenario(CHAT, {"response_format": schema}, ('{"name": "Po"}',), "Po"),
        "hidden reasoning": Scenario(
            CHAT, THINKING | {"include_reasoning": False}, (REASONING + TEXT,)
        ),
        "reasoning with usage": Scenario(
            CHAT, THINKING | USAGE, (REASONING + TEXT,), "total_tokens", (True,)
        ),
        "calls and n": Scenario(CHAT, tools | TWO_CHOICES, (FIND_CALL, TEXT), "count"),
        "calls and token ids": Scenario(
            CHAT, tools | {"return_token_ids": True}, text_and_call, "count"
        ),
        # In a stream, stock drops the log-probabilities of a chunk that has no delta.
        "calls and logprobs": Scenario(
            CHAT, tools | {"logprobs": True}, text_and_call, "count", (False,)
        ),
        "no parallel calls": Scenario(
            CHAT, tools | {"parallel_tool_calls": False}, (FIND_CALL,), "count"
        ),
    }


def build_completions_scenarios():
    prompts = {"prompt": ["One", "Two 2"]}
    return {
        "several prompts": Scenario(COMPLETIONS, prompts),
        "several prompts and n": Scenario(
            COMPLETIONS, prompts | TWO_CHOICES, (TEXT, OTHER_TEXT), "short"
        ),
        "several prompts with usage": Scenario(
            COMPLETIONS, prompts | USAGE, marker="total_tokens", stream_modes=(True,)
        ),
        "token ids as the prompt": Scenario(COMPLETIONS, {"prompt": [40, 41, 42], "echo": True}),
        "echo": Scenario(COMPLETIONS, {"echo": True}, marker=QUESTION),
        "echo and logprobs": Scenario(
            COMPLETIONS, prompts | {"echo": True, "logprobs": 2}, marker="Two 2"
        ),
        "markup stays text": Scenario(COMPLETIONS, texts=(FIND_CALL,), marker="<tool_call>"),
    }


def build_responses_scenarios():
    custom_tool = {"type": "custom", "name": "edit", "description": "Edits."}
    custom_call = format_call("edit", {"input": 'a => "b"\n'})
    namespaced_call = format_call("maps__find", {"name": "Po"})
    echoed_fields = {"instructions": "Be kind.", "metadata": {"run": "7"}, "user": "ann"}
    schema = {"format": {"type": "json_schema", "name": "river", "schema": PARAMETERS}}
    return {
        "logprobs": Scenario(RESPONSES, RESPONSES_LOGPROBS, (TEXT,), '"logprob":', (False,)),
        # In a stream, stock drops the log-probabilities of a chunk that has no text, such as EOS.
        "logprobs of text tokens": Scenario(
            RESPONSES, RESPONSES_LOGPROBS | {"max_output_tokens": 5}, (OTHER_TEXT,), '"logprob":'
        ),
        "echoed fields": Scenario(RESPONSES, echoed_fields | {"top_p": 0.5}, marker="Be kind."),
        "JSON schema": Scenario(RESPONSES, {"text": schema}, ('{"name": "Po"}',), "Po"),
        "namespace": Scenario(
            RESPONSES, {"tools": [NAMESPACE]}, (namespaced_call,), '"namespace": "maps"'
        ),
        "custom tool": Scenario(
            RESPONSES, {"tools": [custom_tool]}, (custom_call,), "custom_tool_call"
        ),
    }


def build_scenarios():
    scenarios_by_api = {
        "chat": build_common_scenarios(CHAT)
        | build_conversation_scenarios(CHAT)
        | build_openai_scenarios(CHAT)
        | build_chat_scenarios(),
        "completions": build_common_scenarios(COMPLETIONS)
        | build_openai_scenarios(COMPLETIONS)
        | build_completions_scenarios(),
        "responses": build_common_scenarios(RESPONSES)
        | build_conversation_scenarios(RESPONSES)
        | build_responses_scenarios(),
        "messages": build_common_scenarios(MESSAGES) | build_conversation_scenarios(MESSAGES),
    }
    return [
        pytest.param(scenario, stream, id=f"{api}, {name}, {'stream' if stream else 'plain'}")
        for api, scenarios in scenarios_by_api.items()
        for name, scenario in scenarios.items()
        for stream in scenario.stream_modes
    ]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return models.build_qwen3(tmp_path_factory.mktemp("model"), markers=["<think>", "</think>"])


@pytest.fixture(scope="module")
def servers(tmp_path_factory, model_directory):
    """Our server and stock's, which start at the same time and read the same script file."""
    directory = tmp_path_factory.mktemp("comparison")
    host = make_answer_config(
        model_directory,
        {"logits_processors": [SCRIPT_PROCESSOR], "async_scheduling": False},
        context=1024,
        tool_parser="hermes",
        reasoning_parser="qwen3",
        chat_template_kwargs={},
        api={"enable_prompt_tokens_details": True},
    )
    gated = ServerUnderTest(directory, hosts={name: host | rules for name, rules in HOSTS.items()})
    env = build_environment("v1", [{}]) | STOCK_FORKED | WITH_PLUGINS
    env["TEST_SCRIPT"] = str(gated.script)
    flags = [f"--logits-processors={SCRIPT_PROCESSOR}", "--enable-prompt-tokens-details"]
    config, log = load_config(gated.config).hosts["unruled"], directory / "stock.log"
    with launch_stock_server("stock", config, model_directory, log, env, *flags) as stock, gated:
        yield gated, stock.wait_for_path("/health")


def add_store_field(reply):
    """Add the one field in which a Responses reply differs from stock's, as the docs say."""
    for response in [event.get("response") for event in reply.get("events", ())] or [reply]:
        if response:
            response["store"] = False


@pytest.mark.parametrize(("scenario", "stream"), build_scenarios())
def test_an_allowed_reply_equals_stock_vllms(request, servers, model_directory, scenario, stream):
    gated, stock = servers
    tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    scripts = [[*tokenizer.encode(text).ids, models.EOS] for text in scenario.texts]
    gated.script.write_text(json.dumps(scripts))

    def fetch_reply(model):
        url = (stock if model == "stock" else gated).url + scenario.path
        # With its own salt, no request finds the blocks of another test or host in the cache.
        salt = f"{model} {request.node.callspec.id}"
        body = scenario.build_body(stream=stream) | {"model": model, "cache_salt": salt}
        for _ in range(2 if scenario.is_cached else 1):
            response = gated.http.post(url, json=body)
        assert response.status_code == 200, f"{model}: {response.text}"
        text = response.text.replace(f'"model":"{model}"', '"model":"<requested>"')
        return normalize_reply(scenario.path, response.headers["content-type"], text)

    with ThreadPoolExecutor() as threads:
        expected, *replies = threads.map(fetch_reply, ["stock", *HOSTS])
    assert scenario.marker in json.dumps(expected, ensure_ascii=False)
    if scenario.path == RESPONSES:
        add_store_field(expected)
    differences = [
        difference
        for host, reply in zip(HOSTS, replies, strict=True)
        for difference in find_differences(reply, expected, host)
    ]
    assert not differences, "\n".join(differences)
