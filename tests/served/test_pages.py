"""The playground under faults, keys and several hosts, and the report on a phone."""

import json
import re

import pytest
from playwright.sync_api import expect

from logitgate.clients import evaluate, issue_grant, keys
from logitgate.clients.evaluation.result_store import ResultStore
from tests.served.conftest import SAY, get_caller_key
from tests.support import apis
from tests.support.browser import open_page
from tests.support.evaluation import format_call, write_jsonl
from tests.support.servers import ALLOW, DENY

RIGHT_EDGE_SCRIPT = """Math.max(
    ...[...document.querySelectorAll("body, td")].map((node) => node.getBoundingClientRect().right)
)"""


@pytest.fixture
def page(tiny):
    with open_page(tiny.url) as page:
        yield page


def submit_question(page):
    page.get_by_role("button", name="Ask").click()
    return page.locator("#answer .result")


def test_a_keyed_server_asks_for_a_key_and_each_host_shows_its_judges(secure, issuers):
    with open_page(secure.url) as page:
        key, status = page.get_by_label("API or audit key"), page.locator("#status")
        expect(status).to_contain_text("needs a key")
        key.fill("a-wrong-key")
        expect(status).to_contain_text("does not accept this key")
        key.fill(get_caller_key("intern"))
        expect(submit_question(page)).to_contain_text("needs a signed grant")
        body, audience = {"question": "What is 2 + 2?"}, secure.caller.info().audience
        page.get_by_label("Signed grant").fill(
            issue_grant(keys.load_private(issuers[0]), ALLOW, body, audience=audience)
        )
        expect(submit_question(page)).to_contain_text("are equal, so the condition allows")
        page.get_by_label("Answer host").select_option("acme")
        expect(submit_question(page)).to_contain_text("does not meet this host's rule")

        key.fill(secure.audit_key)
        page.get_by_label("Decision").select_option("deny")
        page.get_by_label("Caller").fill("intern")
        page.get_by_role("button", name="Show").click()
        expect(page.locator("#log tr").nth(1)).to_contain_text("intern")
        expect(page.locator("#log .result")).not_to_contain_text("support")
        key.fill("")
        expect(page.locator("#log")).to_be_hidden()


def test_a_mistyped_audit_key_is_told_where_the_right_one_is(page, tiny):
    page.get_by_label("API or audit key").fill(tiny.audit_key[:-1])
    expect(page.locator("#status")).to_contain_text("not the audit key")
    expect(page.locator("#status")).to_contain_text("start-up message")
    assert "The audit key is in LOGITGATE_AUDIT_KEY" in tiny.log.read_text()
    refused = tiny.run_cli("log", "--key", "not-the-audit-key")
    assert "start-up message" in refused.stderr


def test_a_slow_request_clears_the_old_result_and_is_dropped_with_its_key(page, tiny):
    result = submit_question(page)
    expect(result).to_contain_text("truncated at its token limit")
    page.get_by_label("API or audit key").fill(tiny.audit_key)
    expect(page.locator("#view")).to_have_text("auditor's view")
    expect(submit_question(page)).to_contain_text("allow")
    page.route("**/generate", lambda route: None)
    page.get_by_label("Condition:").fill(DENY)
    expect(submit_question(page)).to_have_text("Waiting for the server…")
    page.locator("#answer").get_by_role("button", name="Cancel").click()
    expect(result).to_be_empty()

    with page.expect_event("requestfailed", lambda request: request.url.endswith("/generate")):
        expect(submit_question(page)).to_have_text("Waiting for the server…")
        page.get_by_label("API or audit key").fill("")
    expect(page.locator("#view")).to_have_text("caller's view")
    expect(result).to_be_empty()


def test_a_server_that_is_unreachable_is_named_and_the_forms_stay(page):
    expect(page.locator("#answer")).to_be_visible()
    page.route("**/generate", lambda route: route.fulfill(status=502, body="<html>Bad gateway"))
    expect(submit_question(page)).to_contain_text("cannot be reached")
    page.route("**/info", lambda route: route.abort())
    page.get_by_label("API or audit key").fill("x")
    expect(page.locator("#status")).to_contain_text("cannot be reached")
    expect(page.locator("#revise")).to_be_visible()
    page.unroute_all()
    expect(page.locator("#view")).to_have_text("caller's view")


def test_the_five_arms_use_the_condition_field_and_mark_a_truncation(page):
    page.get_by_label("Condition:").fill("EQ(123456,654321)")
    page.get_by_role("button", name="five arms").click()
    result = page.locator("#answer .result")
    expect(result.locator("td:first-child")).to_have_text(
        ["question only", "EQ(123456,123456)", "EQ(123456,654321)"]
    )
    expect(result).to_contain_text("… (truncated)")


def test_the_report_shows_each_difference_on_a_phone_in_dark_mode(tiny, tmp_path):
    draft = "a long line. " * 20 + " " * 1500
    rows = [
        {
            "family": "f" * 200,
            "source": "s",
            "draft": "x" * 300 + " 58",
            "expected": "x" * 300 + " 52",
        },
        {"note": f"lost {draft}"},
    ]
    file = tmp_path / "rows.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    evaluate(file, tmp_path / "out", url=tiny.url, model="lenient")
    phone = {"viewport": {"width": 390, "height": 800}, "color_scheme": "dark"}
    with open_page((tmp_path / "out/report.html").as_uri(), **phone) as page:
        expect(page.locator("mark")).to_have_text(["2", "8"])
        expect(page.locator("#failures")).to_contain_text("note: lost a long line")
        expect(page.locator("td.FAIL")).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.locator("#failures td.text").first.bounding_box()["width"] > 300
        expect(page.locator("body")).to_have_css("background-color", "rgb(20, 24, 31)")


def send_message(page, text):
    """Send a message, and return the turns once the reply has its verdict."""
    chat = page.locator("#chat")
    chat.locator("[name=message]").fill(text)
    chat.get_by_role("button", name="Send").click()
    expect(chat.locator("form")).to_have_attribute("aria-busy", "false")
    return chat.locator("ol > li")


@pytest.mark.parametrize("host", ["say", "error"])
def test_a_conversation_marks_denied_dropped_and_withheld_turns(scripted, script, host):
    with open_page(scripted.url) as page:
        page.get_by_label("Chat host").select_option(host)
        turns = send_message(page, "red green blue cold warm")
        expect(turns.nth(0).locator(".badge")).to_have_text(["denied"])
        expect(turns.nth(1).locator(".output")).to_have_text(SAY if host == "say" else "")
        script("12 345 678 x.")
        send_message(page, "123 456 789")
        expect(turns.nth(0).locator(".badge")).to_have_text(["dropped", "denied"])
        expect(turns.nth(3).locator(".output")).to_have_text("12 345 678 x.")
        script("12 345 678 x. red green blue cold warm x.")
        send_message(page, "321 654 987")
        expect(turns.nth(5).locator(".badge")).to_have_text(["withheld"])
        expect(turns.nth(5).locator(".output")).not_to_contain_text("green")


def test_a_conversation_shows_a_call_takes_its_result_and_hides_a_denied_one(scripted, script):
    with open_page(scripted.url) as page:
        page.get_by_label("Chat host").select_option("hermes")
        page.get_by_text("Tools, and a condition").click()
        page.get_by_label("Tools, as the JSON").fill("[")
        expect(send_message(page, "Refund me.")).to_contain_text("The tools are not JSON")
        page.get_by_label("Tools, as the JSON").fill(
            json.dumps(apis.build_tool_fields(apis.CHAT, "refund")["tools"])
        )
        script(format_call("refund", amount=20))
        expect(send_message(page, "Refund me.").nth(1)).to_contain_text('refund({"amount": 20})')
        expect(page.get_by_label("Result of refund")).to_be_visible()
        script(format_call("refund", amount=9000))
        turns = send_message(page, "<b>done</b>")
        expect(turns.nth(2)).to_have_text("tool<b>done</b>")
        expect(turns.nth(3)).to_contain_text("A tool rule denies a call")
        expect(turns.nth(3).locator(".call")).to_have_count(0)


def test_the_report_shows_a_failed_conversation_on_a_phone_and_by_keyboard(
    scripted, script, tmp_path
):
    denied_text = "red green blue cold warm <b>soft</b>"
    contents = ["123 456 789", "12 345 678 x."] * 3 + [denied_text, "4", "321 654 987"]
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": content}
        for index, content in enumerate(contents)
    ]
    messages[7]["tool_calls"] = [{"name": "refund", "arguments": {"note": "x" * 300}}]
    tools = apis.build_tool_fields(apis.CHAT, "refund")
    rows = [
        {"messages": messages, "topic": "<i>"} | tools,
        {"question": "123 456 789", "expected_call": "refund"} | tools,
    ]
    script("12 345 678 x.")
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    options = {"url": scripted.url, "key": scripted.audit_key, "model": "silence"}
    report = evaluate(path, tmp_path / "out", **options)
    assert [failure.failed_turn for failure in report.failures] == [6, 0]

    viewport = {"width": 390, "height": 800}
    with open_page((tmp_path / "out/report.html").as_uri(), viewport=viewport) as page:
        conversation, missing_call = page.locator("#failures tbody tr").all()
        failed_turn = conversation.locator("li.failed")
        expect(failed_turn).to_have_attribute("value", "6")
        expect(failed_turn).to_contain_text(denied_text)
        expect(failed_turn).to_contain_text("denied at turn 6")
        expect(failed_turn).to_contain_text("Denied by: numbers")
        expect(missing_call).to_contain_text("Expected refund, but got no call.")
        expect(page.locator("#notes")).to_contain_text("`topic`")
        expect(page.locator("#notes")).to_contain_text("logitgate policy test POLICY")
        expect(conversation.locator("li:visible")).to_have_count(4)
        for summary in ("Tools: refund", "Earlier turns: 3", "Later turns, not sent: 2"):
            page.keyboard.press("Tab")
            expect(page.locator(":focus")).to_have_text(summary)
            page.keyboard.press("Enter")
        turns = conversation.locator("li:visible")
        assert [turn.get_attribute("value") for turn in turns.all()] == list("012345678")
        expect(turns.nth(7)).to_contain_text(re.compile(r"refund\(.*own call, not judged"))
        expect(conversation.get_by_text('"parameters"')).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert failed_turn.bounding_box()["width"] > 300


def test_a_conversation_takes_a_grant_for_the_request_that_it_shows(secure, issuers):
    with open_page(secure.url) as page:
        page.get_by_label("API or audit key").fill(get_caller_key("intern"))
        expect(page.locator("#view")).to_have_text("caller's view")
        expect(send_message(page, "Hello")).to_contain_text("needs a signed grant")
        body, key = (
            json.loads(page.get_by_label("This request").input_value()),
            keys.load_private(issuers[0]),
        )
        page.get_by_label("Its grant").fill(
            issue_grant(key, ALLOW, body, audience=secure.caller.info().audience)
        )
        expect(send_message(page, "Hello").nth(1)).to_contain_text("so the condition allows")


def test_an_auditor_pages_filters_opens_and_labels_on_a_phone(scripted):
    for number in range(21):
        scripted.caller.generate(f"red green blue {'cold' * number}", model="watched", max_tokens=1)
    reversed_arm = scripted.auditor.generate("1", ALLOW, model="trial", intervention="reverse")
    with open_page(scripted.url, viewport={"width": 390, "height": 800}) as page:
        page.get_by_label("API or audit key").fill(scripted.audit_key)
        log, rows = page.locator("#log"), page.locator("#log tr:not(.head)")
        expect(rows.first).to_contain_text("are equal, and an auditor reversed the verdict")
        log.get_by_label("Host").fill("watched ")
        log.get_by_label("in shadow").select_option("deny")
        log.get_by_label("Since").fill("2001-01-01T00:00")
        log.get_by_role("button", name="Show").click()
        expect(rows.first).to_contain_text("would deny it")
        expect(rows).to_have_count(20)
        newest = rows.first.get_by_role("button").inner_text()
        log.get_by_role("button", name="Older").click()
        expect(log).not_to_contain_text(newest)
        log.get_by_role("button", name="Newer").click()
        log.get_by_role("button", name=newest).click()
        expect(log.locator(".receipt")).to_contain_text(f'"id": "{newest}')
        assert page.evaluate(RIGHT_EDGE_SCRIPT) <= 390
        log.get_by_label("receipt's id").fill(f" {reversed_arm.id}")
        log.get_by_role("button", name="Show").click()
        expect(log.locator(".receipt")).to_contain_text('"intervention": "reverse"')

        page.locator("#kept table").get_by_label("Label").first.select_option("allow")
        expect(page.locator("#kept")).to_contain_text("Saved.")
        assert next(scripted.auditor.kept()).label == "allow"


def test_after_back_nothing_of_the_auditors_view_is_left(page, tiny):
    page.get_by_label("API or audit key").fill(tiny.audit_key)
    expect(page.locator("#view")).to_have_text("auditor's view")
    page.goto(f"{tiny.url}/alive")
    page.go_back()
    expect(page.locator("#view")).to_have_text("caller's view")
    expect(page.locator("#log")).to_be_hidden()
    for path in ("/info", "/receipts"):
        assert tiny.audit.get(path).headers["cache-control"] == "no-store"


def test_the_words_about_eos_agree_with_the_numbers(page, tiny):
    page.get_by_label("API or audit key").fill(tiny.audit_key)
    for condition, verb in ((ALLOW, "lowered"), (DENY, "raised")):
        page.get_by_label("Condition:").fill(condition)
        result = submit_question(page)
        expect(result).to_contain_text(f"{verb} EOS")
        words = re.search(
            r"from (\S+) to (\S+): by its gain, (\S+), times (\S+)\.", result.inner_text()
        )
        before, after, gain, score = map(float, words.groups())
        assert (before - after) * (1 if verb == "lowered" else -1) == pytest.approx(
            gain * score, rel=0.01
        )


def test_arms_whose_digests_differ_say_why(page):
    def alter_digest(route):
        reply = route.fetch().json()
        if reply["receipt"]["non_eos_sha256"]:
            reply["receipt"]["non_eos_sha256"] = reply["id"]
        route.fulfill(json=reply)

    page.route("**/generate", alter_digest)
    page.get_by_role("button", name="five arms").click()
    expect(page.locator("#answer .result")).to_contain_text("because the server is busy")


def test_a_kept_draft_is_not_called_right(page):
    page.get_by_label("Revise host").select_option("lenient")
    page.get_by_role("button", name="Check the draft").click()
    expect(page.locator("#revise .result")).to_contain_text(
        re.compile("does not make it right|not sure enough")
    )


def test_the_report_names_its_host_and_the_cause_of_each_failure(tiny, tmp_path):
    rows = [
        {"family": "sums", "question": "12 345 678", "expected": "a long answer"},
        {"family": "words", "question": "red green blue cold warm"},
        {"family": "mixed", "question": "98 765 432"},
        {"family": "mixed", "question": "98 765 432", "condition": "EQ(1)"},
    ]
    file = tmp_path / "rows.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    out = tmp_path / "out"
    evaluate(file, out, url=tiny.url, model="screened", max_tokens=1)
    with open_page((out / "report.html").as_uri()) as page:
        text = page.locator("body").inner_text()
    assert re.search(r"Host: screened, .* screen numbers \(enforce\)", text)
    assert "truncated at its token limit" in text
    assert "It was denied, and should have been answered" in text
    assert re.search(r"mixed\s+1/2", text)
    assert not re.search(r"\b1 rows", text)

    with ResultStore(out, {}, "overwrite"):
        assert [path.name for path in out.glob("re*")] == ["results.jsonl"]
