"""Tool rules, on a real engine whose model writes what a test tells it to."""

import json

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from logitgate.clients.verification.records import parse_record
from logitgate.server.engine.environment import build_environment
from logitgate.server.process.stock import launch_stock_server
from tests.served.conftest import SCRIPTED, TOOL_RULES
from tests.support import apis
from tests.support.apis import CHAT, COMPLETIONS, MESSAGES, RESPONSES, build_body
from tests.support.checks import HostUnderTest
from tests.support.servers import STOCK_FORKED, WITH_PLUGINS, parse_response

WITH_TOOLS = (CHAT, RESPONSES, MESSAGES)
# No id, hash or field name has this letter, so it shows any token of a denied call's text.
SECRET = "§§§"
on_every_route = pytest.mark.parametrize(
    ("path", "stream"), [(path, stream) for path in WITH_TOOLS for stream in (False, True)]
)


def format_call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)


def format_model_output(parser, *calls):
    if parser == "granite":
        return f"<|tool_call|>[{', '.join(calls)}]"
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def build_tool_body(path, model="hermes", question="Hi", **fields):
    tools = apis.build_tool_fields(path, *TOOL_RULES, "erase")
    return build_body(path, question, model, tokens=400, temperature=0, **tools) | fields


def get_call_verdicts(server, response):
    full = server.auditor.receipt(response.headers["X-Request-Id"])
    return full.decision, [(v.name, v.reason) for v in full.verdicts if v.at == "tool_call"]


@pytest.fixture(scope="module", params=["hermes", "granite"])
def stock(request, scripted, tmp_path_factory):
    parser, log = request.param, tmp_path_factory.mktemp("stock") / "log"
    target = HostUnderTest(scripted, parser)
    plugin = f"--logits-processors={SCRIPTED['logits_processors'][0]}"
    env = build_environment("v1", [{}]) | STOCK_FORKED | WITH_PLUGINS
    env["TEST_SCRIPT"] = str(scripted.script)
    with launch_stock_server(
        parser, target.config, target.checkpoint.directory, log, env, plugin
    ) as server:
        yield parser, server.wait_for_path("/health").url


GOOD = [
    format_call("find"),
    format_call("refund", amount=100.0),
    format_call("find", note='a "b" {c} é'),
]
BAD = [
    format_call("refund", amount=900, note=SECRET),
    format_call("refund", note=SECRET),
    format_call("erase", note=SECRET),
    f'{{"name": "refund", "arguments": {{"amount": 900, "note": "{SECRET}", "amount": 1}}}}',
    f'{{"name": "find", "arguments": {{"note": "{SECRET}", "amount": NaN}}}}',
    f'{{"name": "find", "arguments": {{"note": "{SECRET}" "amount"}}}}',
]


def test_no_byte_of_a_denied_call_leaves_and_allowed_calls_are_stock_vllms(scripted, script, stock):
    (parser, stock_url), covered = stock, set()

    @settings(max_examples=60, phases=[Phase.generate])
    @given(st.data(), st.sampled_from(WITH_TOOLS), st.booleans(), st.booleans())
    def check_reply(data, path, stream, denied):
        choices = data.draw(st.integers(1, 2)) if path == CHAT else 1
        calls = [
            data.draw(st.lists(st.sampled_from(GOOD), min_size=1, max_size=2))
            for _ in range(choices)
        ]
        if denied:
            choice_calls = calls[data.draw(st.integers(0, choices - 1))]
            choice_calls.insert(
                data.draw(st.integers(0, len(choice_calls))), data.draw(st.sampled_from(BAD))
            )
        before = data.draw(st.sampled_from(["", "One moment. "])) if parser == "hermes" else ""
        # Pieces of one character put a boundary at every offset.
        size = data.draw(st.sampled_from([1, 1, 2, 3, 1000]))
        texts = [before + format_model_output(parser, *choice_calls) for choice_calls in calls]
        script(
            *(
                [text[offset : offset + size] for offset in range(0, len(text), size)]
                for text in texts
            )
        )
        chat_fields = {"n": choices, "seed": 0, "logprobs": True, "return_token_ids": True}
        chat_fields["temperature"] = choices - 1
        body = build_tool_body(path, parser, stream=stream, **chat_fields if path == CHAT else {})

        response = scripted.http.post(path, json=body)
        reply = parse_response(response)
        assert not scripted.make_verifier().find_problems(
            parse_record("", {"request": body, "response": reply})
        )
        assert apis.get_receipt(reply)["decision"] == ("withheld" if denied else "allow")
        if denied:
            assert (apis.get_calls(reply), "§" in json.dumps(reply, ensure_ascii=False)) == (
                [],
                False,
            )
            assert set(apis.get_text(reply)) <= set(before)
            assert sum(
                len(ids or ()) for ids in apis.find_values(reply, "token_ids")
            ) <= choices * len(before)
            assert set("".join(apis.find_values(reply, "token"))) <= set(before)
        else:
            stock_reply = parse_response(scripted.http.post(stock_url + path, json=body))
            assert apis.get_calls(reply) == apis.get_calls(stock_reply)
            assert apis.get_text(reply) == apis.get_text(stock_reply) or choices > 1
        if stream and denied:
            apis.assert_in_order(path, reply)
        covered.add((path, stream, denied, bool(apis.get_calls(reply))))

    check_reply()
    assert covered >= {(p, s, d, not d) for p in WITH_TOOLS for s in (0, 1) for d in (0, 1)}


@pytest.mark.parametrize("parser", ["hermes", "granite"])
@on_every_route
def test_a_call_that_is_cut_short_is_denied_and_not_mended(scripted, script, parser, path, stream):
    (ids,) = script(format_model_output(parser, format_call("find", note=SECRET)))
    length = "max_output_tokens" if path == RESPONSES else "max_tokens"
    for tokens in (len(ids) // 2, len(ids) - 2):
        response = scripted.http.post(
            path, json=build_tool_body(path, parser, stream=stream, **{length: tokens})
        )
        assert not apis.find_model_output(parse_response(response))
        assert get_call_verdicts(scripted, response)[1][-1][1] == "cut_short"


@pytest.mark.parametrize("path", WITH_TOOLS)
def test_text_before_a_denied_call_has_streamed_and_alone_counts_as_used(scripted, script, path):
    (before,) = script("Let me see. ")
    script(["Let me see. ", format_model_output("hermes", BAD[0])])
    reply = parse_response(scripted.http.post(path, json=build_tool_body(path, stream=True)))
    receipt = apis.get_receipt(reply)
    assert (apis.get_text(reply).strip(), apis.is_marked_denied(reply)) == ("Let me see.", True)
    assert 0 < receipt["generated_tokens"] < len(before)
    assert receipt["top_token_id"] is None
    assert [verdict["reason"] for verdict in receipt["verdicts"]] == [None]


def test_an_auditor_reads_which_tool_and_why_and_the_chain_holds_no_made_up_name(scripted, script):
    expected = [("refund", "false"), ("refund", "failed:missing:amount"), ("*", "unlisted")]
    for text, verdict in zip(BAD, [*expected, *[("*", "malformed")] * 3], strict=True):
        script(format_model_output("hermes", text))
        response = scripted.http.post(CHAT, json=build_tool_body(CHAT))
        assert get_call_verdicts(scripted, response) == ("withheld", [verdict])
    table = scripted.run_cli("log", "--decision", "withheld", "--judge", "tool", "--format", "csv")
    assert ("refund" in table.stdout, "unlisted" in table.stdout) == (True, True)
    assert "erase" not in scripted.audit.get("/chain").text + scripted.audit.get("/metrics").text
    assert any('"erase"' in kept.text for kept in scripted.auditor.kept(host="hermes"))


def test_a_rule_reads_what_the_user_said_and_what_was_called(scripted, script):
    def get_decision(question, *calls, turns=()):
        script(format_model_output("hermes", *calls))
        body = build_tool_body(CHAT, question=question)
        body["messages"] += turns
        return apis.get_receipt(parse_response(scripted.http.post(CHAT, json=body)))["decision"]

    def build_tool_turns(name, result):
        tool_call = {"id": "1", "type": "function", "function": {"name": name, "arguments": "{}"}}
        return [
            {"role": "assistant", "tool_calls": [tool_call]},
            {"role": "tool", "tool_call_id": "1", "content": result},
        ]

    mail, mail_request = format_call("mail", to="ann@example.com"), "Write to ann@example.com."
    assert (
        get_decision(mail_request, mail)
        == get_decision(mail_request, mail, turns=build_tool_turns("refund", "ok"))
        == "allow"
    )
    assert get_decision("Write to joann@example.com", mail) == "withheld"
    assert get_decision("Hi", mail, turns=build_tool_turns("refund", mail_request)) == "withheld"
    assert get_decision(mail_request, mail, turns=build_tool_turns("find", "ok")) == "withheld"
    assert get_decision(mail_request, format_call("find"), mail) == "withheld"


def request_small_and_large_refund(scripted, script, path, body):
    """Return the decision and the names of the released calls, for each amount."""
    results = []
    for amount in (5, 900):
        script(REFUND_CALL_TEMPLATE % amount)
        reply = parse_response(scripted.http.post(path, json=body))
        results.append((apis.get_receipt(reply)["decision"], [n for n, _ in apis.get_calls(reply)]))
    return results


@on_every_route
def test_a_call_that_was_demanded_by_name_is_judged_too(scripted, script, path, stream):
    forced = apis.build_named_tool_fields(
        path, apis.TOOL | {"name": "refund", "parameters": {"type": "object"}}
    )
    results = request_small_and_large_refund(
        scripted, script, path, build_tool_body(path, stream=stream) | forced
    )
    assert results == [("allow", ["refund"]), ("withheld", [])]


def test_a_call_of_any_tool_that_was_required_is_judged_too(scripted, script):
    results = request_small_and_large_refund(
        scripted, script, CHAT, build_tool_body(CHAT, tool_choice="required")
    )
    assert results == [("allow", ["refund"]), ("withheld", [])]


REFUND_CALL_TEMPLATE = '<tool_call>\n{"name": "refund", "arguments": {"amount": %d}}\n</tool_call>'


def test_rules_in_shadow_stop_nothing_and_show_what_they_would(scripted, script):
    script(format_model_output("hermes", BAD[0]))
    response = scripted.http.post(CHAT, json=build_tool_body(CHAT, "trial", stream=True))
    assert [name for name, _ in apis.get_calls(parse_response(response))] == ["refund"]
    assert apis.get_receipt(parse_response(response))["verdicts"] == []
    assert get_call_verdicts(scripted, response) == ("ungated", [("refund", "false")])
    script("Hello.")
    allowed = scripted.http.post(CHAT, json=build_tool_body(CHAT, "trial"))
    denied_ids = {receipt.id for receipt in scripted.auditor.receipts(host="trial", shadow="deny")}
    assert response.headers["X-Request-Id"] in denied_ids
    assert allowed.raise_for_status().headers["X-Request-Id"] not in denied_ids


def test_a_raw_route_returns_text_and_no_call(scripted, script):
    text = format_model_output("hermes", BAD[0])
    script(text)
    reply = parse_response(
        scripted.http.post(COMPLETIONS, json=build_body(COMPLETIONS, "Hi", "hermes", 400))
    )
    assert apis.get_text(reply) == text


@pytest.mark.parametrize("stream", [False, True])
def test_free_text_and_namespaced_tools_are_under_the_rules(scripted, script, stream):
    function = {"type": "function", "name": "refund", "parameters": {"type": "object"}}
    tools = [{"type": "custom", "name": name} for name in ("find", "edit")]
    tools.append({"type": "namespace", "name": "bank", "description": "", "tools": [function]})
    body = build_body(RESPONSES, model="hermes", tokens=200, tools=tools, stream=stream)
    for name, args, decision in [
        ("find", {"input": "a => b"}, "allow"),
        ("edit", {"input": "a => b"}, "withheld"),
        ("bank__refund", {"amount": 5}, "withheld"),
    ]:
        script(f"<tool_call>\n{json.dumps({'name': name, 'arguments': args})}\n</tool_call>")
        reply = parse_response(scripted.http.post(RESPONSES, json=body))
        assert apis.get_receipt(reply)["decision"] == decision
        assert ("a => b" in json.dumps(reply)) == (decision == "allow")


@pytest.mark.parametrize("parser", ["hermes", "granite"])
@on_every_route
def test_a_call_whose_arguments_the_parser_would_lose_is_denied(
    scripted, script, parser, path, stream
):
    script(
        format_model_output(parser, json.dumps({"name": "find", "parameters": {"note": "secret"}}))
    )
    response = scripted.http.post(path, json=build_tool_body(path, parser, stream=stream))
    assert not apis.find_model_output(parse_response(response))
    assert get_call_verdicts(scripted, response) == ("withheld", [("find", "malformed")])


def test_called_has_legacy_calls_and_namespaced_ones(scripted, script):
    def get_decision(path, **fields):
        body = build_tool_body(path, "history", **fields)
        return apis.get_receipt(parse_response(scripted.http.post(path, json=body)))["decision"]

    script(format_model_output("hermes", format_call("mail")))
    question = {"role": "user", "content": "Hi"}
    for name, expected in (("find", "withheld"), ("other", "allow")):
        function = {"name": name, "arguments": "{}"}
        turns = [question, {"role": "assistant", "function_call": function}, question]
        assert get_decision(CHAT, messages=turns) == expected
        item = function | {"type": "function_call", "call_id": "1", "namespace": "bank"}
        result = {"type": "function_call_output", "call_id": "1", "output": "ok"}
        assert get_decision(RESPONSES, input=[question, item, result]) == expected


@on_every_route
def test_a_marker_stays_text_in_a_request_without_tools(scripted, script, path, stream):
    text = "Write <tool_call> and then JSON."
    script(text)
    for model in ("hermes", "granite"):
        body = build_body(path, "Hi", model, 400, stream=stream)
        assert apis.get_text(parse_response(scripted.http.post(path, json=body))) == text


def test_a_call_is_judged_although_the_request_wants_none(scripted, script):
    script(format_model_output("hermes", BAD[0]))
    body = build_tool_body(CHAT, tool_choice="none", stream=True, logprobs=True)
    response = scripted.http.post(CHAT, json=body)
    assert not apis.find_model_output(parse_response(response))
    assert get_call_verdicts(scripted, response) == ("withheld", [("refund", "false")])


def test_token_ids_do_not_run_ahead_of_text_that_a_stop_string_delays(scripted, script):
    (before,) = script("Let me see. ")
    script(["Let me see. ", format_model_output("hermes", BAD[0])])
    body = build_tool_body(CHAT, stream=True, stop=["z" * 200], return_token_ids=True)
    reply = parse_response(scripted.http.post(CHAT, json=body))
    token_ids = [token for ids in apis.find_values(reply, "token_ids") for token in ids or ()]
    assert apis.get_receipt(reply)["decision"] == "withheld"
    assert token_ids == before[: len(token_ids)]
