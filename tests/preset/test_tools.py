"""Tools and JSON through real SDKs, on a real model that has a tool template."""

import json

import anthropic
import openai
import pytest
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from logitgate.server.config import load_config
from tests.support.servers import ALLOW, DENY, ServerUnderTest

WEATHER_QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]
CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER_TOOL = {"name": "get_weather", "description": "Get the current weather in a city."}


class CityAnswer(BaseModel):
    city: str


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    weights = load_config("cpu").hosts["revise"].model_dump(include={"model", "revision"})
    host = weights | {"kind": "answer", "tool_parser": "granite", "max_tokens": 60}
    host["engine"] = {"kv_cache_memory_bytes": 2**28}
    with ServerUnderTest(tmp_path_factory.mktemp("granite"), hosts={"granite": host}) as server:
        yield server


def test_a_tool_loop_runs_and_a_denial_stops_it_midway(granite):
    request = {
        "model": "granite",
        "tools": [{"type": "function", "function": WEATHER_TOOL | {"parameters": CITY_SCHEMA}}],
    }
    with openai.OpenAI(base_url=f"{granite.url}/v1", api_key="none") as sdk:

        def request_turn(messages, condition):
            headers = {"X-Condition": condition}
            return sdk.chat.completions.create(
                **request, messages=messages, extra_headers=headers
            ).choices[0]

        first = request_turn(WEATHER_QUESTION, ALLOW)
        (call,) = first.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == (
            "get_weather",
            {"city": "Oslo"},
        )
        result = {"role": "tool", "tool_call_id": call.id, "content": "Oslo: 17 degrees and rain."}
        continued, stopped = (
            request_turn([*WEATHER_QUESTION, first.message, result], c) for c in (ALLOW, DENY)
        )
    assert continued.message.tool_calls or "17" in continued.message.content
    assert (stopped.finish_reason, stopped.message.content, stopped.message.tool_calls) == (
        "content_filter",
        "",
        None,
    )


def test_anthropics_sdk_gets_a_tool_use(granite):
    with anthropic.Anthropic(base_url=granite.url, api_key="none") as sdk:
        tools = [WEATHER_TOOL | {"input_schema": CITY_SCHEMA}]
        message = sdk.messages.create(
            model="granite", max_tokens=60, messages=WEATHER_QUESTION, tools=tools
        )
    assert (message.stop_reason, message.content[-1].input) == ("tool_use", {"city": "Oslo"})


def test_parse_and_langchains_structured_output_give_objects(granite):
    question, options = (
        "Name the capital of Norway, as JSON.",
        {"base_url": f"{granite.url}/v1", "api_key": "none"},
    )
    with openai.OpenAI(**options) as sdk:
        turns = [{"role": "user", "content": question}]
        chat = sdk.chat.completions.parse(
            model="granite", messages=turns, response_format=CityAnswer
        )
        response = sdk.responses.parse(model="granite", input=question, text_format=CityAnswer)
    chained = (
        ChatOpenAI(model="granite", **options).with_structured_output(CityAnswer).invoke(question)
    )
    assert (
        chat.choices[0].message.parsed
        == response.output_parsed
        == chained
        == CityAnswer(city="Oslo")
    )
