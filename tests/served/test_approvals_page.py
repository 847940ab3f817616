"""The approvals page and commands, on the real application and log with no engine."""

import asyncio
import json
import threading
from contextlib import closing

import pytest
import uvicorn
from playwright.sync_api import expect
from typer.testing import CliRunner

from logitgate.clients import APIError, Client
from logitgate.clients.reports.approvals import escape_invisible
from logitgate.server.audit.approvals import ApprovalCall, ApprovalQuery
from logitgate.server.cli import app
from logitgate.server.http.app import create_app
from logitgate.server.process.launch import find_free_port
from logitgate.server.service import Service
from tests.support.audit_log import LogFixture
from tests.support.browser import PHONE, assert_fits_viewport, open_page, tab_to
from tests.support.servers import wait_until

KEYS = {name: f"the-key-of-the-caller-{name}" for name in ("ann", "bob", "agent", "audit")}
ROLES = {"ann": "approver", "bob": "approver", "agent": "caller"}
DECEPTIVE_ARGUMENTS = {
    "to": "ann@\u0430cme.com",
    "file\u200b": "report\u202efdp.exe",
    "body": "<img src=x> [red]\x1b[2J\nשלום привет 你好\U000e0041\ufe0f\u3164\u00a0",
    "greeting": "привет\nмир",
    "padding": "\u200b" * 100 + " " * 500 + "end",
    "order": 2**70 + 1,
    "items": [{"count": "5"}, 0.1, None, []],
}
ESCAPED_VALUES = [
    '"ann@<U+0430>cme.com"',
    '"file<U+200B>": "report<U+202E>fdp.exe"',
    r'"<img src=x> [red]\u001b[2J\nשלום привет 你好<U+E0041><U+FE0F><U+3164><U+00A0>"',
    f'"order": {2**70 + 1}',
    '"count": "5"',
    r'"привет\nмир"',
]
# Every code point that Unicode 15.0, the version of Python 3.12, has assigned in these ranges.
COMPARED_RANGES = [(0, 0x377), (0x1100, 0x11FF), (0x17A0, 0x17DD), (0x1800, 0x1819),
    (0x2000, 0x2070), (0x2800, 0x2801), (0x3131, 0x318E), (0xFE00, 0xFE19), (0xFEFF, 0xFEFF),
    (0xFF01, 0xFFBE), (0xFFF0, 0xFFFF), (0x1D173, 0x1D17B), (0xE0000, 0xE0FFF)]  # fmt: skip


class EnginelessServer:
    """Serves the application from a thread, and stores approvals as a waiting reply would."""

    def __init__(self, service):
        self.service, self.loop = service, asyncio.new_event_loop()
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        config = uvicorn.Config(create_app(service), port=port, log_config=None, ws="none")
        self.http_server = uvicorn.Server(config)

    def run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def add_approval(self, tool, arguments, *, over_limit=False, key="agent", **fields):
        caller = self.run_coroutine(self.service.snapshot.callers.identify_caller(KEYS[key]))
        call = ApprovalCall(
            host="a",
            caller=key,
            requester=caller.identity,
            tool=tool,
            arguments=arguments,
            **fields,
        )
        request = self.service.audit_log.request_approvals(
            [ApprovalQuery(call, over_limit)], expiry_seconds=3600, max_pending=100
        )
        return self.run_coroutine(request)[0].approval.id

    def run_command(self, *arguments, key="ann"):
        options = ["--url", self.url, "--key", KEYS[key]]
        return CliRunner().invoke(app, ["approvals", *arguments, *options])


@pytest.fixture
def server(tmp_path):
    callers = {name: {"key": KEYS[name], "role": role} for name, role in ROLES.items()}
    service = Service(LogFixture(tmp_path).make_config(audit_key=KEYS["audit"], callers=callers))
    server = EnginelessServer(service)
    thread = threading.Thread(
        target=server.loop.run_until_complete, args=[server.http_server.serve()]
    )
    with closing(service.audit_log), closing(server.loop):
        thread.start()
        wait_until(lambda: server.http_server.started)
        yield server
        server.http_server.should_exit = True
        thread.join()


@pytest.fixture
def colleague(server):
    with Client(server.url, KEYS["bob"]) as client:
        yield client


@pytest.fixture
def page(server):
    with open_page(server.url, "/approvals.html", **PHONE) as page:
        yield page


def enter_key(page, name="ann"):
    page.get_by_label("Approver's key").fill(KEYS[name])


def test_an_approver_approves_and_rejects_on_a_phone_by_keyboard(server, page, colleague):
    first_id = server.add_approval("refund", {"amount": 500}, subject="sam", subject_verified=True)
    second_id = server.add_approval("mail", {"body": "x" * 500}, subject="ceo", over_limit=True)
    tab_to(page, page.get_by_label("Approver's key"))
    page.keyboard.type(f"{KEYS['ann']}\n")
    refund, mail = (page.get_by_role("region", name=tool) for tool in ("refund", "mail"))
    expect(page).to_have_title("(2) Approvals")
    expect(refund).to_contain_text('"amount": 500')
    expect(refund.locator(".badge")).to_have_count(0)
    expect(mail.locator(".badge")).to_have_text(["past a limit", "unverified"])
    expect(mail).to_contain_text("x" * 500)
    assert_fits_viewport(page)

    tab_to(page, refund.get_by_role("button", name="Approve"))
    page.keyboard.press("Enter")
    expect(page.locator(":focus")).to_contain_text("You approved this call.")
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.type("Ask first.\nThanks.")
    assert colleague.get_approval(second_id).status == "pending"
    tab_to(page, mail.get_by_role("button", name="Reject"))
    page.keyboard.press("Space")
    expect(mail).to_contain_text("You rejected this call.")
    decided = [colleague.get_approval(approval_id) for approval_id in (first_id, second_id)]
    assert [(item.status, item.approver, item.note) for item in decided] == [
        ("approved", "ann", None),
        ("rejected", "ann", "Ask first.\nThanks."),
    ]
    expect(page.locator("#count")).to_have_text("0 pending")
    page.get_by_role("button", name="Clear decided").press("Enter")
    expect(page.get_by_role("region")).to_have_count(0)


def test_the_page_and_the_command_show_every_character_and_digit(server, page):
    fields = {"subject": "ceo\u2067", "over_limit": True}
    server.add_approval("ma\u00adil", DECEPTIVE_ARGUMENTS, **fields)
    enter_key(page)
    page_text = page.get_by_role("region").inner_text()
    command_text = server.run_command("list").stdout
    for expected in [*ESCAPED_VALUES, "ma<U+00AD>il", '"ceo<U+2067>"']:
        assert expected in page_text
        assert expected in command_text
    assert "Unverified subject" in command_text
    assert "Past a limit" in command_text
    assert page.locator(".json").evaluate("view => view.scrollWidth <= view.clientWidth")
    expect(page.locator("main img")).to_have_count(0)
    json_line = server.run_command("list", "--json").stdout
    assert json_line.isascii()
    assert json.loads(json_line)["args"] == DECEPTIVE_ARGUMENTS

    characters = [chr(code) for first, last in COMPARED_RANGES for code in range(first, last + 1)]
    text = f"{' '.join(characters)} a{''.join(characters)}"
    script = "async (text) => (await import('./escaping.js')).createEscapedText(text).textContent"
    assert page.evaluate(script, text) == escape_invisible(text).plain


def test_a_colleagues_decision_is_named_and_moves_no_other_card(server, page, colleague):
    tools = ("refund", "erase", "mail")
    refund_id, erase_id, mail_id = (server.add_approval(tool, {}) for tool in tools)
    enter_key(page)
    refund, erase, mail = (page.get_by_role("region", name=tool) for tool in tools)
    mail.get_by_label("Note").fill("A draft")
    mail_offset = mail.evaluate("card => card.offsetTop")
    colleague.reject_call(refund_id, "No. " * 400)
    with Client(server.url, KEYS["audit"]) as auditor:
        auditor.erase_records(ids=[erase_id])
    server.add_approval("later", {})
    expect(refund).to_contain_text("bob has already rejected this call")
    expect(erase).to_contain_text("expired or was erased")
    expect(page.get_by_role("heading", level=2)).to_have_text([*tools, "later"])
    expect(page.locator(":focus")).to_have_value("A draft")
    assert mail.evaluate("card => card.offsetTop") == mail_offset

    page.route("**/approvals", lambda route: route.abort())
    expect(page.locator("#status")).to_contain_text("cannot be reached")
    colleague.approve_call(mail_id)
    mail.get_by_role("button", name="Reject").click()
    expect(mail.get_by_role("status")).to_contain_text("bob has already approved this call")
    page.unroute_all()
    expect(page.locator("#count")).to_have_text("1 pending")

    page.goto(f"{server.url}/approvals.html#{refund_id}")
    page.reload()
    enter_key(page)
    expect(page.locator(":focus")).to_contain_text("bob has already rejected this call")


def test_the_page_says_what_a_key_may_not_do_and_that_a_decision_failed(server, page):
    server.add_approval("refund", {}, key="ann")
    status, card = page.locator("#status"), page.get_by_role("region")
    expect(status).to_contain_text("Enter an approver's key")
    enter_key(page)
    expect(card).to_contain_text("Your key or token made this call")
    expect(card.get_by_role("button", name="Approve")).to_be_disabled()
    enter_key(page, "agent")
    expect(status).to_contain_text("may not decide calls")
    expect(card).to_have_count(0)
    page.get_by_label("Approver's key").fill("a-wrong-key")
    expect(status).to_contain_text("does not accept this key")

    enter_key(page, "audit")
    page.route("**/approvals/*", lambda route: route.fulfill(status=502, body="Bad gateway"))
    card.get_by_role("button", name="Approve").click()
    expect(card.get_by_role("alert")).to_contain_text("cannot be reached")
    page.unroute_all()
    card.get_by_role("button", name="Approve").click()
    expect(card).to_contain_text("You approved this call.")


def test_the_commands_list_approve_and_reject(server, colleague):
    own_id = server.add_approval("refund", {"amount": 1}, key="ann")
    other_id = server.add_approval("refund", {"amount": 2})
    listing = server.run_command("list").stdout
    assert listing.index(own_id) < listing.index("cannot approve it") < listing.index(other_id)
    assert server.run_command("list", "--host", "b").stdout == "Pending calls: 0.\n"

    approved_text = server.run_command("approve", other_id).stdout
    assert '"amount": 2' in approved_text
    assert approved_text.endswith("\nApproved.\n")
    refusals = {
        "own_call": server.run_command("approve", own_id),
        "already_decided": server.run_command("reject", other_id, key="bob"),
        "unknown_approval": server.run_command("approve", "0" * 32),
        "approver_only": server.run_command("list", key="agent"),
    }
    for code, result in refusals.items():
        assert isinstance(result.exception, APIError)
        assert (result.exception.code, result.stdout) == (code, "")
    assert "ann has already approved" in str(refusals["already_decided"].exception)

    assert server.run_command("reject", own_id, "--note", "Too much.").exit_code == 0
    assert colleague.get_approval(own_id).note == "Too much."
    assert colleague.list_approvals() == []
