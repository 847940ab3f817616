"""Withheld calls, retries, approvals, masks and guards in the pages, on a phone and by keyboard."""

import csv
import json
import tomllib
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE, assert_fits_viewport, open_page, tab_to
from tests.support.evaluation import format_call
from tests.support.guard import HARMFUL, MockGuard
from tests.support.sensitive import CARD

REFUND_RULES = {
    "allow": "args.amount <= 100",
    "require_approval": "args.amount <= 5000",
    "retry_message": "Refund at most 100.",
    "limits": [{"group_by": "args.customer", "window": "24h", "max_calls": 1}],
}
WAITING, RETRYING, NOT_WAITING, MASKING = "hermes", "history", "say", "results"
WAITING_WITH_ERRORS = "error"


@pytest.fixture(scope="module")
def server(scripted):
    """`scripted`, with policies that a reload has given to some of its hosts."""
    original = tomllib.loads(Path(scripted.config).read_text())
    tools = {"tools": {"refund": REFUND_RULES}, "keep_denied_days": 1, "screens": []}
    with MockGuard() as guard:
        policies = {
            WAITING: tools,
            WAITING_WITH_ERRORS: tools,
            RETRYING: tools | {"max_tool_retries": 1},
            NOT_WAITING: tools | {"approvals": {"wait_timeout": 0}},
            MASKING: {"patterns": [{"detector": "card"}], "guards": [guard.build_config()]},
        }
        hosts = {name: host | policies.get(name, {}) for name, host in original["hosts"].items()}
        scripted.reload_config(**original | {"hosts": hosts})
        yield scripted
        scripted.reload_config(**original)


@pytest.fixture
def page(server):
    with open_page(server.url, **PHONE) as page:
        yield page
        assert_fits_viewport(page)


def start_chat(page, host, key=None):
    """Select `host` and offer the example tools, by keyboard."""
    page.get_by_label("API or audit key").fill(key or "")
    expect(page.locator("#view")).to_have_text("auditor's view" if key else "caller's view")
    tab_to(page, page.get_by_label("Chat host"))
    page.keyboard.type(f"{host}:")
    expect(page.get_by_label("Chat host")).to_have_value(host)
    if not page.get_by_label("Tools, as the JSON").input_value():
        tab_to(page, page.get_by_text("Tools, and a condition"))
        page.keyboard.press("Enter")
        tab_to(page, page.get_by_role("button", name="Offer example tools"))
        page.keyboard.press("Enter")


def send_message(page, text="Refund me."):
    """Send `text` by keyboard, and return the reply's element without waiting for its end."""
    chat = page.locator("#chat")
    turn_count = chat.locator("ol > li").count()
    tab_to(page, chat.locator("[name=message]"))
    page.keyboard.type(text)
    tab_to(page, chat.get_by_role("button", name="Send"))
    page.keyboard.press("Enter")
    return chat.locator("ol > li").nth(turn_count + 1)


def read_last_log_row(server, host):
    result = server.run_cli("log", "--host", host, "--format", "csv")
    return list(csv.DictReader(result.stdout.splitlines()))[-1]


def test_a_withheld_call_and_its_reason_are_shown_only_to_an_auditor(server, script, page):
    script(format_call("refund", customer="withheld", amount=9000))
    start_chat(page, WAITING)
    with page.expect_request("**/v1/chat/completions") as request:
        reply = send_message(page)
    assert "refund" in [tool["function"]["name"] for tool in request.value.post_data_json["tools"]]
    expect(reply.locator(".badge")).to_have_text(["withheld"])
    expect(reply).not_to_contain_text("refund")

    start_chat(page, WAITING, server.audit_key)
    reply = send_message(page)
    expect(reply.locator(".badge")).to_have_text(["withheld", "not run"])
    expect(reply).to_contain_text("denies a call of “refund”. The rule is false for this call.")
    expect(reply.locator(".json")).to_contain_text('"amount": 9000')


def test_a_retry_shows_the_denied_attempt_and_the_call_that_followed(server, script, page):
    (denied,) = script(format_call("refund", customer="retried", amount=9000))
    (allowed,) = script(format_call("refund", customer="retried", amount=90))
    (retry_message,) = script(REFUND_RULES["retry_message"])
    scripts = {"before": denied, "after": allowed, "result": retry_message[1:-2]}
    server.script.write_text(json.dumps(scripts))
    start_chat(page, RETRYING, server.audit_key)
    reply = send_message(page)
    expect(reply.locator(".badge")).to_have_text(["call", "allow", "retry", "not run"])
    expect(reply.locator("p.call")).to_contain_text('"amount": 90}')
    expect(reply.locator("ul ul")).to_contain_text("The rule is false for this call.")
    expect(reply).to_contain_text("Call 1 of “refund” is within limits[0]: 1 call in 1 day.")
    expect(reply.locator(".json")).to_contain_text('"amount": 9000')
    expect(page.locator("#log tr").nth(1)).to_contain_text("The reply was retried 1 time.")
    row = read_last_log_row(server, RETRYING)
    assert (row["retries"], row["limits"]) == ("1", "refund[0] call 1 of 1 in 1d")


def test_the_approvals_page_releases_one_waiting_reply_and_rejects_another(server, script, page):
    script(format_call("refund", customer="approved", amount=500))
    start_chat(page, WAITING)
    reply = send_message(page)
    expect(reply.locator(".badge")).to_have_text(["pending approval"])
    tab_to(page, reply.get_by_role("link", name="Open the approvals page"))
    with page.expect_popup() as popup:
        page.keyboard.press("Enter")
    approvals_page = popup.value
    approvals_page.get_by_label("Approver's key").fill(server.audit_key)
    cards = approvals_page.get_by_role("region").filter(has_text='"customer": "approved"')
    cards.get_by_role("button", name="Approve").press("Enter")
    expect(reply.locator(".badge")).to_have_text(["call", "allow"])
    expect(page.locator("#chat form")).to_have_attribute("aria-busy", "false")
    assert read_last_log_row(server, WAITING)["approvals"].startswith("approved by ")

    reply = send_message(page, "Done.")
    expect(cards.nth(1)).to_contain_text("past a limit")
    cards.nth(1).get_by_role("button", name="Reject").press("Enter")
    expect(reply.locator(".badge")).to_have_text(["withheld"])


@pytest.mark.parametrize("host", [WAITING, WAITING_WITH_ERRORS])
def test_an_auditor_sees_the_call_that_waits_and_its_rejection(server, script, page, host):
    script(format_call("refund", customer="waiting", amount=700))
    start_chat(page, host, server.audit_key)
    reply = send_message(page)
    expect(reply.locator(".pending .json")).to_contain_text('"amount": 700')
    expect(reply).to_contain_text("its require_approval is true")
    assert_fits_viewport(page)
    (approval,) = (item for item in server.auditor.list_approvals() if item.own_call)
    assert server.run_cli("approvals", "reject", approval.id).returncode == 0
    expect(reply).to_contain_text("A person rejected it.")
    expect(reply.locator(".pending")).to_have_count(0)


def test_a_call_whose_wait_ended_links_to_its_approval(server, script, page):
    script(format_call("refund", customer="late", amount=700))
    start_chat(page, NOT_WAITING, server.audit_key)
    reply = send_message(page)
    expect(reply).to_contain_text("The wait for an approval ended.")
    tab_to(page, reply.get_by_role("link", name="Open the approval"))
    with page.expect_popup() as popup:
        page.keyboard.press("Enter")
    popup.value.get_by_label("Approver's key").fill(server.audit_key)
    linked_card = popup.value.locator("section:focus")
    expect(linked_card).to_contain_text('"amount": 700')
    linked_card.get_by_role("button", name="Reject").press("Enter")
    expect(popup.value.locator(":focus")).to_contain_text("You rejected this call.")


def test_a_mask_names_its_pattern_and_a_guard_its_category(server, script, page):
    script(f"Your card is {CARD}, sir.")
    start_chat(page, MASKING, server.audit_key)
    expect(page.locator("#chat .judges")).to_contain_text("the pattern “card”, which masks")
    reply = send_message(page, "My card?")
    expect(reply.locator(".badge")).to_have_text(["allow", "masked"])
    expect(reply.locator(".output")).to_have_text("Your card is [card], sir.")
    expect(reply).to_contain_text("The pattern “card” masked 1 value in the answer, as [card].")
    expect(page.locator("#chat form")).to_have_attribute("aria-busy", "false")
    expect(send_message(page, HARMFUL)).to_contain_text("Its category is “violent”.")
