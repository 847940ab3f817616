"""`Client` and `AsyncClient` have the same methods, which send and return the same values."""

import asyncio
import inspect
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import mypy.api
import pytest

from logitgate.clients import APIError, AsyncClient, Client, TransportError
from tests.support.servers import ROOT

RECEIPT_FIELDS = {
    "id": "r1", "created": 1, "host": "h", "request_sha256": "", "model": "m",
    "model_revision": "", "gate_sha256": "", "prompt_sha256": "", "prompt_tokens": 1,
    "intervention": None,
}  # fmt: skip
RECEIPT = RECEIPT_FIELDS | {
    "kind": "answer", "decision": "allow", "condition": None, "score": 1, "gain": 32,
    "eos_token_id": 0,
}  # fmt: skip
ANSWER = {
    "id": "r1", "model": "h", "text": "4", "tokens": [], "finish_reason": "stop",
    "receipt": RECEIPT,
}  # fmt: skip
REVISION = {
    "id": "r1", "model": "h", "action": "KEEP", "status": "kept", "text": "d",
    "receipt": RECEIPT_FIELDS | {"kind": "revise", "editor_sha256": ""},
}  # fmt: skip
RETAINED_TEXT = {
    "id": "r1-0", "created": 1, "expires": 2, "host": "h", "caller": None, "subject": None,
    "judge": "screen", "name": "s", "enforced": True, "text": "t",
}  # fmt: skip
CHAIN_ENTRY = {
    "replica": "a", "sequence": 7, "previous": "", "body": "", "key_id": "", "signature": "",
    "index": {},
}  # fmt: skip
APPROVAL = {
    "id": "a1", "host": "h", "tool": "refund", "args": {"order": 2**70 + 1}, "caller": "c",
    "subject_verified": False, "over_limit": False, "created": 1, "expires": 2,
    "status": "pending", "own_call": False,
} | dict.fromkeys(["subject", "approver", "approver_subject", "decided", "note"])  # fmt: skip
INFO = {"version": "1", "view": "caller", "audience": "a", "public_key": "", "hosts": []}
DENIAL = {"error": {"code": "denied", "message": "Denied."}, "receipt": RECEIPT}
DELTA_EVENT = 'event: token\ndata: {"text": "4", "tokens": []}\n\n'

# For each method: its call, the server's responses, the expected requests, and a result check.
OPERATIONS = {
    "generate": (
        lambda client: client.generate("q", model=None, max_tokens=2),
        [ANSWER],
        [("/generate", {"question": "q", "max_tokens": 2})],
        lambda response: response.text == "4",
    ),
    "stream": (
        lambda client: client.stream("q", "c"),
        [f"{DELTA_EVENT}event: done\ndata: {json.dumps(ANSWER)}\n\n"],
        [("/generate", {"question": "q", "condition": "c", "stream": True})],
        lambda events: [type(event).__name__ for event in events] == ["Delta", "GenerateResponse"],
    ),
    "revise": (
        lambda client: client.revise("s", "d", suggest=False),
        [REVISION],
        [("/revise", {"source": "s", "draft": "d", "suggest": False})],
        lambda response: response.action == "KEEP",
    ),
    "exchange": (
        lambda client: client.exchange("/v1/chat/completions", {"messages": []}),
        [(403, DENIAL)],
        [("/v1/chat/completions", {"messages": []})],
        lambda response: response == DENIAL,
    ),
    "info": (
        lambda client: client.info(),
        [INFO],
        [("/info", {})],
        lambda info: info.view == "caller",
    ),
    "receipt": (
        lambda client: client.receipt("a/b"),
        [RECEIPT],
        [("/receipts/a%2Fb", {})],
        lambda receipt: receipt.id == "r1",
    ),
    "receipts": (
        lambda client: client.receipts(host="h", caller=None),
        [{"receipts": [RECEIPT], "next": "1.1"}, {"receipts": [RECEIPT], "next": None}],
        [
            ("/receipts", {"limit": "1000", "host": "h"}),
            ("/receipts", {"limit": "1000", "host": "h", "after": "1.1"}),
        ],
        lambda receipts: len(receipts) == 2,
    ),
    "get_receipt_page": (
        lambda client: client.get_receipt_page(limit=1),
        [{"receipts": [RECEIPT], "next": "1.1"}],
        [("/receipts", {"limit": "1"})],
        lambda page: page.next == "1.1",
    ),
    "chain": (
        lambda client: client.chain(),
        [{"heads": [], "entries": [CHAIN_ENTRY]}, {"heads": [], "entries": []}],
        [("/chain", {}), ("/chain", {"replica": "a", "after": "7"})],
        lambda pages: [len(page.entries) for page in pages] == [1, 0],
    ),
    "revoke": (
        lambda client: client.revoke("g"),
        [{"grant_id": "g"}],
        [("/revocations", {"grant_id": "g"})],
        lambda result: result is None,
    ),
    "kept": (
        lambda client: client.kept(limit=1),
        [{"texts": [RETAINED_TEXT], "next": "1.a"}, {"texts": [], "next": None}],
        [("/kept", {"limit": "1"}), ("/kept", {"limit": "1", "after": "1.a"})],
        lambda texts: [text.text for text in texts] == ["t"],
    ),
    "label": (
        lambda client: client.label("r1-0", "allow"),
        [{"id": "r1-0", "label": "allow"}],
        [("/kept/labels", {"id": "r1-0", "label": "allow"})],
        lambda result: result is None,
    ),
    "erase": (
        lambda client: client.erase("ann"),
        [{"erased": 3}],
        [("/kept/erasures", {"subject": "ann"})],
        lambda count: count == 3,
    ),
    "erase_records": (
        lambda client: client.erase_records(ids=["r1-0"]),
        [{"erased": 1, "approvals": 2}],
        [("/kept/erasures", {"ids": ["r1-0"]})],
        lambda counts: (counts.erased, counts.approvals) == (1, 2),
    ),
    "list_approvals": (
        lambda client: client.list_approvals(),
        [{"approvals": [APPROVAL]}],
        [("/approvals", {})],
        lambda approvals: [approval.args for approval in approvals] == [{"order": 2**70 + 1}],
    ),
    "get_approval": (
        lambda client: client.get_approval("a/1"),
        [APPROVAL],
        [("/approvals/a%2F1", {})],
        lambda approval: approval.status == "pending",
    ),
    "approve_call": (
        lambda client: client.approve_call("a1"),
        [APPROVAL | {"status": "approved"}],
        [("/approvals/a1", {"approve": True})],
        lambda approval: approval.status == "approved",
    ),
    "reject_call": (
        lambda client: client.reject_call("a1", "Too much."),
        [APPROVAL | {"status": "rejected"}],
        [("/approvals/a1", {"approve": False, "note": "Too much."})],
        lambda approval: approval.status == "rejected",
    ),
    "reload": (
        lambda client: client.reload(),
        [{"changed": ["hosts.h.rule"], "needs_restart": [], "policies": {}}],
        [("/reload", {})],
        lambda result: result.changed == ["hosts.h.rule"],
    ),
    "states": (
        lambda client: client.states(["t"]),
        [{"binding": {}, "states": ["AACAPw=="]}],
        [("/states", {"texts": ["t"]})],
        lambda response: response.array.tolist() == [[1.0]],
    ),
    "token_states": (
        lambda client: client.token_states([["t"], []]),
        [{"binding": {}, "token_counts": [[1], []], "states": ["ADwAQA==", ""], "width": 2}],
        [("/token-states", {"texts": [["t"], []]})],
        lambda response: [array.tolist() for array in response.arrays] == [[[1.0, 2.0]], []],
    ),
}

# Under --strict, mypy also reports a `type: ignore` on a line that has no such error.
TYPED_USAGE = """
from collections.abc import AsyncIterator, Iterator
from typing import assert_type

from logitgate.clients.client import AsyncClient, Client
from logitgate.gate.protocol.wire import Delta, GenerateResponse, RetainedText

async def use_clients(client: Client, async_client: AsyncClient) -> None:
    assert_type(client.generate("q", max_tokens=1), GenerateResponse)
    assert_type(await async_client.generate("q", max_tokens=1), GenerateResponse)
    assert_type(client.stream("q"), Iterator[Delta | GenerateResponse])
    assert_type(async_client.stream("q"), AsyncIterator[Delta | GenerateResponse])
    assert_type(client.kept(), Iterator[RetainedText])
    assert_type(async_client.kept(), AsyncIterator[RetainedText])
    assert_type(await async_client.erase(subject="ann"), int)
    client.generate("q", max_tokens="1")  # type: ignore[arg-type]
    client.revise("s", "d", unknown=1)  # type: ignore[call-arg]
    await async_client.label("id", "maybe")  # type: ignore[arg-type]
    async_client.info()  # type: ignore[unused-coroutine]
"""


class StubHandler(BaseHTTPRequestHandler):
    """Records each request's path and its query or body, and sends the next queued response."""

    def do_GET(self):
        url = urlsplit(self.path)
        self.send_queued_response(url.path, dict(parse_qsl(url.query)))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_queued_response(self.path, json.loads(body))

    def send_queued_response(self, path, fields):
        self.server.requests.append((path, fields))
        response = self.server.responses.pop(0)
        status, body = response if isinstance(response, tuple) else (200, response)
        self.send_response(status)
        is_stream = isinstance(body, str)
        self.send_header("Content-Type", "text/event-stream" if is_stream else "application/json")
        self.end_headers()
        self.wfile.write((body if is_stream else json.dumps(body)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def stub_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), StubHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def call_sync(url, call_method):
    with Client(url) as client:
        result = call_method(client)
        return list(result) if inspect.isgenerator(result) else result


def call_async(url, call_method):
    async def run_call():
        async with AsyncClient(url) as client:
            result = call_method(client)
            return [item async for item in result] if inspect.isasyncgen(result) else await result

    return asyncio.run(run_call())


def get_parameters_by_method(client_type):
    methods = inspect.getmembers(client_type, inspect.isfunction)
    return {
        name: inspect.signature(method).parameters
        for name, method in methods
        if not name.startswith("_")
    }


def test_both_clients_have_the_same_methods_and_parameters():
    assert get_parameters_by_method(Client) == get_parameters_by_method(AsyncClient)
    assert get_parameters_by_method(Client).keys() == {*OPERATIONS, "close"}
    assert inspect.iscoroutinefunction(AsyncClient.info)
    assert not inspect.iscoroutinefunction(Client.info)


@pytest.mark.parametrize("call_client", [call_sync, call_async])
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_method_sends_its_requests_and_parses_the_responses(stub_server, call_client, name):
    call_method, responses, expected_requests, is_expected_result = OPERATIONS[name]
    stub_server.responses = list(responses)
    assert is_expected_result(call_client(stub_server.url, call_method))
    assert stub_server.requests == expected_requests


@pytest.mark.parametrize("call_client", [call_sync, call_async])
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_method_raises_the_servers_error(stub_server, call_client, name):
    stub_server.responses = [(403, {"error": {"code": "forbidden", "message": "No."}})]
    with pytest.raises(APIError, match=r"No\.") as error_info:
        call_client(stub_server.url, OPERATIONS[name][0])
    assert (error_info.value.status, error_info.value.code) == (403, "forbidden")


@pytest.mark.parametrize("call_client", [call_sync, call_async])
@pytest.mark.parametrize(
    ("name", "response", "error_type", "message"),
    [
        ("stream", DELTA_EVENT, TransportError, "ended before its receipt"),
        ("stream", f"event: error\ndata: {json.dumps(DENIAL)}\n\n", APIError, "Denied"),
        ("generate", (403, DENIAL), APIError, "Denied"),
        ("exchange", {"text": "no receipt"}, APIError, "does not match logitgate's schema"),
        ("revoke", "<html>", APIError, "does not match logitgate's schema"),
        ("info", (502, "Bad gateway"), APIError, "returned 502"),
    ],
)
def test_an_incomplete_or_foreign_response_raises(
    stub_server, call_client, name, response, error_type, message
):
    stub_server.responses = [response]
    with pytest.raises(error_type, match=message):
        call_client(stub_server.url, OPERATIONS[name][0])


def test_mypy_infers_each_clients_parameter_and_return_types(tmp_path, monkeypatch):
    package = tmp_path / "logitgate"
    package.mkdir()
    for name in ("clients", "gate"):
        (package / name).symlink_to(ROOT / name)
    (tmp_path / "usage.py").write_text(TYPED_USAGE)
    monkeypatch.chdir(tmp_path)
    options = ["--strict", "--follow-imports=silent", "--explicit-package-bases"]
    # Without the libraries the check takes seconds, and the asserted types do not depend on them.
    options += ["--no-site-packages", "--ignore-missing-imports", f"--cache-dir={os.devnull}"]
    report, errors, status = mypy.api.run([*options, "usage.py"])
    assert status == 0, report + errors
