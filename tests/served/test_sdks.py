"""Real SDKs with their defaults, on a server that has keys."""

import anthropic
import httpx
import openai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

from logitgate.clients import GrantAuth, keys
from logitgate.clients.verification.records import parse_record
from tests.support.servers import ALLOW, DENY

TURNS = [{"role": "user", "content": "It’s 2 + 2?"}]
for_both_conditions = pytest.mark.parametrize("condition", [ALLOW, DENY])


def assert_verifies(server, response):
    return not server.make_verifier().find_problems(parse_record("", response))


@for_both_conditions
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # Its completions.
def test_openais_sdk_reads_three_apis_and_their_receipts(secure, condition):
    denied, headers = condition == DENY, {"X-Condition": condition}
    with openai.OpenAI(
        base_url=f"{secure.url}/v1", api_key=secure.key, default_headers=headers
    ) as sdk:
        chat = sdk.chat.completions.create(model="open", messages=TURNS)
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, usage = sdk.chat.completions.create(model="open", messages=TURNS, **options)
        second_reply = sdk.chat.completions.create(
            model="open", messages=[*TURNS, chat.choices[0].message.model_dump(), *TURNS]
        )
        text = sdk.completions.create(model="open", prompt="One")
        response = sdk.responses.create(model="open", input="Hi")
        *_, last = sdk.responses.create(model="open", input="Hi", stream=True)
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks) == chat.choices[0].message.content
    )
    assert (usage.usage, second_reply.usage.prompt_tokens > chat.usage.prompt_tokens) == (
        chat.usage,
        True,
    )
    outputs = [chat.choices[0].message.content, text.choices[0].text, response.output_text]
    assert [bool(output) for output in outputs] == [not denied] * 3
    assert chat.receipt["id"] == chat._request_id
    for reply in (chat, chunks[-1], text, response, last.response):
        assert assert_verifies(secure, reply.to_dict())
    assert assert_verifies(secure, [chunk.to_dict() for chunk in (*chunks, usage)])


@for_both_conditions
def test_anthropics_sdk_reads_messages_and_their_receipts(secure, condition):
    request = {"model": "open", "messages": TURNS, "max_tokens": 6}
    headers = {"X-Condition": condition}
    with anthropic.Anthropic(
        base_url=secure.url, api_key=secure.key, default_headers=headers
    ) as sdk:
        message = sdk.messages.create(**request)
        with sdk.messages.stream(**request) as stream:
            streamed = stream.get_final_message()
    assert (message.stop_reason == "refusal", message.content == []) == (condition == DENY,) * 2
    assert [block.text for block in streamed.content] == [block.text for block in message.content]
    assert streamed.stop_reason == message.stop_reason
    assert assert_verifies(secure, message.to_dict())
    assert secure.auditor.receipt(streamed.id.removeprefix("msg_")).outcome == "complete"


@for_both_conditions
def test_langchain_reads_both_and_has_the_receipts_id(secure, condition):
    options = {
        "model": "open",
        "api_key": secure.key,
        "default_headers": {"X-Condition": condition},
    }
    for model in (
        ChatOpenAI(base_url=f"{secure.url}/v1", **options),
        ChatAnthropic(base_url=secure.url, max_tokens=6, **options),
    ):
        reply = model.invoke("Hi")
        assert bool(reply.text) == (condition == ALLOW)
        assert "".join(chunk.text for chunk in model.stream("Hi")) == reply.text
        assert secure.auditor.receipt(reply.response_metadata["id"][-32:]).condition == condition


def test_both_sdks_raise_their_own_error_for_a_wrong_key(secure):
    with (
        openai.OpenAI(base_url=f"{secure.url}/v1", api_key="wrong") as sdk,
        pytest.raises(openai.AuthenticationError) as refused,
    ):
        sdk.models.list()
    assert refused.value.code == "unauthorized"
    with (
        anthropic.Anthropic(base_url=secure.url, api_key="wrong") as sdk,
        pytest.raises(anthropic.AuthenticationError, match="valid key"),
    ):
        sdk.messages.create(model="open", messages=TURNS, max_tokens=1)


def test_grant_auth_signs_each_attempt_of_each_client(secure, issuers):
    audience = secure.caller.info().audience
    auth = GrantAuth(
        keys.load_private(issuers[0]), lambda body: ALLOW, audience=audience, subject="bo"
    )
    lost = []

    def lose_the_first(response):
        if not lost:
            lost.append(response.status_code)
            response.status_code = 502

    options = {"base_url": f"{secure.url}/v1", "api_key": secure.key}
    hooks = {"response": [lose_the_first]}
    with openai.OpenAI(
        **options, http_client=openai.DefaultHttpxClient(auth=auth, event_hooks=hooks)
    ) as sdk:
        receipt = sdk.chat.completions.create(model="signed", messages=TURNS).receipt
    assert (lost, receipt["decision"], receipt["subject"]) == ([200], "allow", "bo")
    with httpx.Client(auth=auth) as http:
        assert ChatOpenAI(model="signed", **options, http_client=http).invoke("It’s me").text
    with anthropic.Anthropic(
        base_url=secure.url, api_key=secure.key, http_client=anthropic.DefaultHttpxClient(auth=auth)
    ) as sdk:
        assert sdk.messages.create(model="signed", messages=TURNS, max_tokens=2).content
