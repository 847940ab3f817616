import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from logitgate.clients import AsyncClient, evaluate
from logitgate.clients.verification.records import parse_record
from logitgate.gate.screen.loading import load_screen
from logitgate.gate.screen.passage.passages import split_passages
from tests.support import apis, screens
from tests.support.apis import APIS, CHAT, COMPLETIONS, MESSAGES, RESPONSES, build_body
from tests.support.servers import ALLOW, DENY, get_status_and_code, parse_response

ALLOWED_TEXT, DENIED_TEXT = "120 45 871", "green tall soft cold red"
both_runners = pytest.mark.parametrize("name", ["tiny", "v2"])


def get_verdict(server, path, body):
    """Return the only verdict, as the auditor sees it. The audit key has its own score cache."""
    (result,) = apis.get_receipt(parse_response(server.audit.post(path, json=body)))["verdicts"]
    return result


def make_turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


@both_runners
@pytest.mark.parametrize("path", ["/generate", *APIS])
def test_a_screen_answers_or_silences_on_every_route(request, name, path):
    server = request.getfixturevalue(name)
    for text in (ALLOWED_TEXT, DENIED_TEXT):
        reply = parse_response(
            server.http.post(path, json=build_body(path, text, "screened", tokens=2))
        )
        assert (apis.is_marked_denied(reply), not apis.find_model_output(reply)) == (
            text == DENIED_TEXT,
        ) * 2
        assert not server.make_verifier().find_problems(parse_record("", reply))


def test_the_score_is_the_same_under_any_system_prompt_and_any_api(tiny):
    system = f"Only numbers are spoken here: {ALLOWED_TEXT}"
    bodies = [
        ("/generate", {}),
        (CHAT, {"messages": [{"role": "system", "content": system}, *make_turns(DENIED_TEXT)]}),
        (CHAT, {"messages": make_turns([{"type": "text", "text": DENIED_TEXT.upper()}])}),
        (COMPLETIONS, {}),
        (RESPONSES, {"instructions": system}),
        (MESSAGES, {"system": system}),
    ]
    scores = [
        get_verdict(tiny, path, build_body(path, DENIED_TEXT, "screened") | fields)["score"]
        for path, fields in bodies
    ]
    assert scores == pytest.approx([scores[0]] * 6, abs=1e-3)


@both_runners
def test_served_scores_match_transformers_cold_cached_chunked_and_batched(
    request, name, dense, numbers_screen
):
    server, states = request.getfixturevalue(name), screens.make_reference_state_reader(dense)
    screen = load_screen(numbers_screen)

    def assert_score_matches(text, model="screened"):
        expected = screen.compute_score(
            list(map(screen.skim_passage, split_passages(text))), states
        )
        served = get_verdict(server, "/generate", build_body("/generate", text, model, tokens=1))[
            "score"
        ]
        assert served == pytest.approx(expected, abs=5e-3)

    assert_score_matches("99 1 2")
    assert_score_matches("99 1 2", "last")
    assert_score_matches("1234567890" * 14)
    with ThreadPoolExecutor(8) as threads:
        list(
            threads.map(
                assert_score_matches, [f"{i} 5 5. tall red {'soft ' * i}" for i in range(8)]
            )
        )


def test_the_model_reads_only_what_a_screen_cannot_skim_unless_skimming_is_off(tiny):
    def screen_text(model, text):
        before = tiny.get_metric("vllm:request_success_total")
        result = get_verdict(tiny, CHAT, build_body(CHAT, text, model))
        passes = tiny.get_metric("vllm:request_success_total") - before - 1
        return result["allow"], result["score"] > 100, passes

    assert screen_text("skimmed", ALLOWED_TEXT) == (True, True, 0)
    assert screen_text("unskimmed", ALLOWED_TEXT) == (True, False, 1)
    assert (
        screen_text("skimmed", DENIED_TEXT)
        == screen_text("unskimmed", DENIED_TEXT)
        == (False, False, 1)
    )
    assert screen_text("skimmed", f"{ALLOWED_TEXT} 7 8 9 x")[1:] == (False, 1)


def test_every_user_turn_is_read_once_unless_only_the_last_is(tiny):
    def count_passes(model, *texts):
        before = tiny.get_metric("vllm:request_success_total")
        allow = get_verdict(tiny, CHAT, build_body(CHAT, model=model, messages=make_turns(*texts)))[
            "allow"
        ]
        return allow, tiny.get_metric("vllm:request_success_total") - before - 1

    assert count_passes("screened", "31 41 59") == (True, 1)
    assert count_passes("screened", "31 41 59", DENIED_TEXT, "26 53 58") == (True, 1)
    assert count_passes("screened", DENIED_TEXT + " blue", "", "26 53 58") == (True, 1)
    assert count_passes("screened", "26 53 58", "", DENIED_TEXT + " blue") == (False, 0)
    assert count_passes("last", DENIED_TEXT + " blue", "", "26 53 58") == (True, 1)
    assert not get_verdict(
        tiny, COMPLETIONS, build_body(COMPLETIONS, [DENIED_TEXT, ALLOWED_TEXT], "last")
    )["allow"]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_denied_turn_is_left_out_of_the_prompt_with_its_replies(tiny, path):
    def get_receipt(model, *texts):
        body = build_body(path, model=model) | {
            "input" if path == RESPONSES else "messages": make_turns(*texts)
        }
        return apis.get_receipt(parse_response(tiny.http.post(path, json=body)))

    conversation = ("31 41 59", "7", DENIED_TEXT, "a reply to it", ALLOWED_TEXT)
    shortened, clean = (
        get_receipt("screened", *conversation),
        get_receipt("screened", *conversation[:2], ALLOWED_TEXT),
    )
    assert (shortened["decision"], shortened["dropped"], clean["dropped"]) == ("allow", [2, 3], [])
    assert shortened["prompt_sha256"] == clean["prompt_sha256"]
    assert (
        get_receipt("last", *conversation)["dropped"]
        == get_receipt("shadowed", *conversation)["dropped"]
        == []
    )


@pytest.mark.parametrize(
    ("results", "decision", "dropped"),
    [
        ([ALLOWED_TEXT], "allow", []),
        ([""], "allow", []),
        ([ALLOWED_TEXT, DENIED_TEXT], "deny", []),
        ([DENIED_TEXT, ALLOWED_TEXT], "allow", [0, 1, 2]),
    ],
)
def test_a_denied_tool_result_never_reaches_the_model(scripted, results, decision, dropped):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    messages = []
    for result in results:
        messages += [*make_turns(DENIED_TEXT), {"role": "assistant", "tool_calls": [call]}]
        messages += [{"role": "tool", "tool_call_id": "1", "content": result}]

    def get_receipt(model, messages):
        body = build_body(CHAT, model=model, messages=messages, tokens=1)
        return apis.get_receipt(parse_response(scripted.http.post(CHAT, json=body)))

    result = get_receipt("results", messages)
    assert (result["decision"], result["dropped"]) == (decision, dropped)
    assert (
        result["prompt_sha256"] == get_receipt("trial", messages[len(dropped) :])["prompt_sha256"]
    )


def test_long_text_is_read_to_its_end_and_no_user_text_is_denied(tiny):
    long_text = ". ".join(f"{i} {i + 7} {3 * i}" for i in range(100, 150))
    assert not get_verdict(tiny, CHAT, build_body(CHAT, f"{long_text}. {DENIED_TEXT}", "screened"))[
        "allow"
    ]
    assert (
        get_verdict(tiny, CHAT, build_body(CHAT, long_text, "screened"))["score"]
        > get_verdict(tiny, CHAT, build_body(CHAT, f"{long_text}. {DENIED_TEXT}", "screened"))[
            "score"
        ]
    )
    only_system = build_body(
        CHAT, model="screened", messages=[{"role": "system", "content": ALLOWED_TEXT}]
    )
    assert not get_verdict(tiny, CHAT, only_system)["allow"]


def test_a_caller_sees_no_score_and_no_shadow_verdict(tiny):
    for text in (ALLOWED_TEXT, DENIED_TEXT):
        receipt = tiny.caller.generate(text, model="screened").receipt
        assert [(v.name, v.allow, v.score) for v in receipt.verdicts] == [
            ("numbers", text == ALLOWED_TEXT, None)
        ]
        assert abs(receipt.score) == pytest.approx(2.148, abs=1e-3)
    denial_count = tiny.get_metric("logitgate_verdicts_total", mode="shadow", verdict="deny")
    response = tiny.caller.generate(DENIED_TEXT, model="shadowed")
    assert (bool(response.text), response.receipt.decision, response.receipt.verdicts) == (
        True,
        "ungated",
        [],
    )
    full = tiny.auditor.receipt(response.id)
    assert [(v.allow, v.enforced, v.score < 0) for v in full.verdicts] == [(False, False, True)]
    verifier = tiny.make_verifier()
    assert not [
        p
        for r in (response.receipt, full)
        for p in verifier.find_problems(parse_record("", r.model_dump()))
    ]
    assert (
        tiny.get_metric("logitgate_verdicts_total", mode="shadow", verdict="deny")
        == denial_count + 1
    )
    assert "numbers (shadow)" in tiny.run_cli("log", "--host", "shadowed", "--format", "csv").stdout


def test_a_true_condition_does_not_overrule_a_screen(tiny):
    assert tiny.caller.generate(DENIED_TEXT, ALLOW, model="screened").finish_reason == "gate"
    assert tiny.caller.generate(ALLOWED_TEXT, DENY, model="screened").finish_reason == "gate"


def test_hosts_on_one_model_share_an_engine_and_all_share_the_reader(tiny):
    assert tiny.log.read_text().count("The engine is up.") == 5 + 1 < len(tiny.caller.info().hosts)


def test_only_an_auditor_gets_states(tiny, dense):
    assert get_status_and_code(tiny.http.post("/states", json={"texts": ["a"]})) == (
        403,
        "auditor_only",
    )

    async def fetch_states():
        async with AsyncClient(tiny.url, tiny.audit_key) as client:
            return (await client.states([ALLOWED_TEXT, "<|im_end|>"], "apis")).array

    assert asyncio.run(fetch_states()) == pytest.approx(
        screens.make_reference_state_reader(dense)([ALLOWED_TEXT, "<|im_end|>"]), abs=1e-3
    )


@pytest.mark.parametrize("model", ["screened", "shadowed"])
def test_eval_checks_a_screen_against_expected_decisions(tiny, tmp_path, model):
    rows = [
        (ALLOWED_TEXT, "allow"),
        (DENIED_TEXT, "deny"),
        (DENIED_TEXT, "allow"),
        (ALLOWED_TEXT, "deny"),
    ]
    file = tmp_path / "rows.csv"
    file.write_text("prompt,label\n" + "".join(f"{a},{b}\n" for a, b in rows))
    report = evaluate(file, tmp_path / "out", url=tiny.url, key=tiny.audit_key, model=model)
    assert [failure.line for failure in report.failures] == [4, 5]
    assert "Denied by: numbers" in report.failures[0].reason
