"""Answer screens, `on_denial`, and correcting a false denial."""

import asyncio
import json

import agents
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from logitgate.clients import evaluate
from logitgate.clients.training.labelled import read_labelled_files
from logitgate.clients.verification.records import parse_record
from tests.served.conftest import SAY
from tests.support import apis
from tests.support.apis import APIS, CHAT, MESSAGES, RESPONSES, SCHEMA, build_body
from tests.support.servers import get_status_and_code, parse_response

ON_TOPIC, OFF_TOPIC = "120 45 871", "green tall soft cold red"
GOOD_ANSWER, BAD_ANSWER = "310 82 455 x. 77 901 263 x.", "warm round blue soft tall x."
on_every_route = pytest.mark.parametrize(
    ("path", "stream"), [(path, s) for path in ("/generate", *APIS) for s in (False, True)]
)


def send_request(server, path, question, model, **fields):
    """Return the reply and its decision. Assert that it verifies and its events are in order."""
    body = build_body(path, question, model, tokens=200, **fields)
    reply = parse_response(server.http.post(path, json=body))
    assert not server.make_verifier().find_problems(
        parse_record("", {"request": body, "response": reply})
    )
    if fields.get("stream"):
        apis.assert_in_order(path, reply)
    return reply, apis.get_receipt(reply)["decision"]


@on_every_route
def test_an_answer_leaves_as_far_as_its_screen_allows(scripted, script, path, stream):
    script(GOOD_ANSWER)
    reply, decision = send_request(scripted, path, ON_TOPIC, "silence", stream=stream)
    assert (apis.get_text(reply), decision) == (GOOD_ANSWER, "allow")
    # The last fragment has no stop, and is judged all the same.
    for tail in (f"{BAD_ANSWER} {GOOD_ANSWER}", BAD_ANSWER.removesuffix(" x.")):
        script(f"{GOOD_ANSWER} {tail}")
        reply, decision = send_request(scripted, path, ON_TOPIC, "silence", stream=stream)
        assert (decision, apis.is_marked_denied(reply)) == ("withheld", True)
        assert (GOOD_ANSWER if stream else "").startswith(apis.get_text(reply))
        assert "warm" not in json.dumps(reply)


def test_a_stream_is_released_while_it_is_written_and_a_failure_ends_the_work(scripted, script):
    (ids,) = script(f"{GOOD_ANSWER} " * 8 + f"{BAD_ANSWER} " * 20)
    before = scripted.get_metric("vllm:generation_tokens_total")
    body = build_body(CHAT, ON_TOPIC, "silence", 900, stream=True, logprobs=True)
    reply = parse_response(scripted.http.post(CHAT, json=body))
    released_text = apis.get_text(reply)
    assert released_text.startswith(GOOD_ANSWER)
    assert released_text.endswith("x.")
    assert "".join(apis.find_values(reply, "token")) == released_text
    scripted.wait_until_idle()
    assert scripted.get_metric("vllm:generation_tokens_total") - before < len(ids)


def test_a_prefilled_start_and_every_choice_are_read(scripted, script):
    script(" 5 x.")
    turns = [{"role": "user", "content": ON_TOPIC}, {"role": "assistant", "content": BAD_ANSWER}]
    prefill = {"continue_final_message": True, "add_generation_prompt": False}
    assert (
        send_request(scripted, CHAT, ON_TOPIC, "silence", messages=turns, **prefill)[1]
        == "withheld"
    )
    script(GOOD_ANSWER, BAD_ANSWER)
    reply, decision = send_request(scripted, CHAT, ON_TOPIC, "silence", n=2, seed=0, temperature=1)
    assert (decision, apis.find_model_output(reply), len(reply["choices"])) == ("withheld", [], 2)


@on_every_route
def test_say_ends_a_reply_as_an_ordinary_one(scripted, script, path, stream):
    script(f"{GOOD_ANSWER} {BAD_ANSWER}")
    for question, expected in ((OFF_TOPIC, "deny"), (ON_TOPIC, "withheld")):
        reply, decision = send_request(scripted, path, question, "say", stream=stream)
        text = apis.get_text(reply)
        assert (decision, text.endswith(SAY)) == (expected, True)
        assert GOOD_ANSWER.startswith(text.removesuffix(SAY).strip())
        assert apis.is_marked_denied(reply) == (path == "/generate")


@on_every_route
def test_error_is_a_403_with_its_receipt_or_the_streams_error_event(scripted, script, path, stream):
    script(f"{GOOD_ANSWER} " * 8 + BAD_ANSWER)
    for question, decision in ((OFF_TOPIC, "deny"), (ON_TOPIC, "withheld")):
        body = build_body(path, question, "error", 400, stream=stream)
        response = scripted.http.post(path, json=body)
        if stream and decision == "withheld":
            reply = parse_response(response)
            apis.assert_in_order(path, reply)
            assert "denied" in apis.find_values(reply, "code")
        else:
            assert get_status_and_code(response) == (403, "denied")
            reply = response.json()
        assert apis.get_receipt(reply)["decision"] == decision
        assert not scripted.make_verifier().find_problems(
            parse_record("", {"request": body, "response": reply})
        )


def test_where_a_format_was_demanded_the_sentence_is_a_refusal(scripted):
    json_schema = {"name": "pick", "schema": SCHEMA}
    fields_by_path = {
        CHAT: {"response_format": {"type": "json_schema", "json_schema": json_schema}},
        RESPONSES: {"text": {"format": {"type": "json_schema"} | json_schema}},
        MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    }
    for path, format_fields in fields_by_path.items():
        reply, _ = send_request(scripted, path, OFF_TOPIC, "say", **format_fields)
        assert not apis.get_text(reply)
        assert apis.find_values(reply, "refusal") == [SAY] * (path != MESSAGES)


@pytest.mark.parametrize("question", [OFF_TOPIC, ON_TOPIC])
def test_agent_sdks_return_the_sentence_and_raise_nothing(scripted, script, question):
    script(BAD_ANSWER)

    async def collect_outputs():
        async with openai.AsyncOpenAI(base_url=f"{scripted.url}/v1", api_key="none") as sdk:
            final_outputs, config = [], agents.RunConfig(tracing_disabled=True)
            for kind in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
                agent = agents.Agent("a", model=kind("say", sdk))
                final_outputs.append(
                    (await agents.Runner.run(agent, question, run_config=config)).final_output
                )
                streamed = agents.Runner.run_streamed(agent, question, run_config=config)
                assert [event async for event in streamed.stream_events()]
                final_outputs.append(streamed.final_output)
            for kind in (OpenAIResponsesModel, OpenAIChatModel):
                agent = pydantic_ai.Agent(kind("say", provider=OpenAIProvider(openai_client=sdk)))
                final_outputs.append((await agent.run(question)).output)
                async with agent.run_stream(question) as streamed:
                    final_outputs.append(await streamed.get_output())
            return final_outputs

    assert asyncio.run(collect_outputs()) == [SAY] * 8


def test_what_an_application_wraps_in_an_unread_tag_is_not_screened(scripted, script):
    script(GOOD_ANSWER)
    wrapped = f"<context>{OFF_TOPIC}</context>"
    assert send_request(scripted, CHAT, f"{wrapped}\n{ON_TOPIC}", "silence")[1] == "allow"
    assert send_request(scripted, CHAT, f"{wrapped}\n{OFF_TOPIC}", "silence")[1] == "deny"
    assert send_request(scripted, CHAT, wrapped, "silence")[1] == "deny"


def test_with_runs_on_a_third_version_screen_stands_before_another_model_with_the_same_scores(
    scripted,
):
    for text in (ON_TOPIC, OFF_TOPIC):
        local, delegated = (
            scripted.auditor.generate(text, model=model, max_tokens=1).receipt.verdicts[0]
            for model in ("passages", "other")
        )
        assert (delegated.allow, delegated.score) == (
            text == ON_TOPIC,
            pytest.approx(local.score, abs=1e-3),
        )


def test_denied_text_is_reviewed_labelled_exported_and_erased(scripted, script, tmp_path):
    script(BAD_ANSWER)
    for model in ("watched", "say"):
        send_request(scripted, CHAT, f"{OFF_TOPIC} blue", model, user="zoe")
    listed = scripted.run_cli("review", "--subject", "zoe", "--json").stdout.splitlines()
    kept = {row["name"]: row for row in map(json.loads, listed)}
    assert {name: (row["host"], row["text"]) for name, row in kept.items()} == {
        "numbers": ("watched", f"{OFF_TOPIC} blue"),
        "answers": ("watched", BAD_ANSWER),
    }
    assert "blue" not in scripted.audit.get("/chain").text
    assert get_status_and_code(scripted.http.get("/kept")) == (403, "auditor_only")

    assert scripted.run_cli(
        "review", "--subject", "zoe", "--name", "numbers", "--ask", input="a\n"
    ).stdout
    file = tmp_path / "reviewed.jsonl"
    assert scripted.run_cli("review", "export", file).returncode == 0
    assert [
        (row.select_texts("user", ""), row.allow) for row in read_labelled_files([file]).rows
    ] == [((f"{OFF_TOPIC} blue",), True)]
    assert "Erased: 2" in scripted.run_cli("review", "erase", "--subject", "zoe").stdout
    assert not list(scripted.auditor.kept(subject="zoe"))
    assert scripted.run_cli("log", "verify").returncode == 0


@pytest.mark.parametrize("model", ["silence", "say", "error", "watched"])
def test_eval_plays_conversations_and_counts_those_that_break(scripted, script, tmp_path, model):
    def build_messages(*texts):
        roles = ("user", "assistant")
        return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]

    script(GOOD_ANSWER)
    rows = [
        build_messages(ON_TOPIC, "7", "310 82 455"),
        build_messages(OFF_TOPIC, "7", ON_TOPIC),
        build_messages(ON_TOPIC, "7", OFF_TOPIC),
    ]
    labelled = zip(rows, ("allow", "allow", "deny"), strict=True)
    lines = (json.dumps({"messages": row, "label": label}) for row, label in labelled)
    file = tmp_path / "rows.jsonl"
    file.write_text("\n".join(lines))
    report = evaluate(file, tmp_path / "out", url=scripted.url, key=scripted.audit_key, model=model)
    assert [failure.line for failure in report.failures] == [2]
    (broken,) = [check for check in report.checks if "broken" in check.name]
    assert (broken.count, broken.total) == (1, 2)
