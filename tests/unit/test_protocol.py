import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import get_args

import pytest
import rfc8785
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import example, given
from hypothesis import strategies as st

from logitgate.clients import APIError, Client, TransportError, keys
from logitgate.gate.protocol import hashing
from logitgate.gate.protocol.errors import ErrorCode
from logitgate.server.api import fields
from logitgate.server.http.statuses import STATUS_BY_CODE
from tests.support.servers import ROOT

JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
)


@given(st.lists(st.dictionaries(st.text(max_size=3), JSON, max_size=3), max_size=4))
def test_a_streams_hash_is_that_of_the_array_of_its_events(events):
    running, from_bytes = hashing.StreamHasher(), hashing.StreamHasher()
    for event in events:
        from_bytes.add_canonical(hashing.encode_canonical(event))
        running.add_events([event])
    assert (
        running.sha256
        == from_bytes.sha256
        == hashing.hash_canonical(json.loads(json.dumps(events)))
    )


@given(JSON)
@example({"\U0001f600": 1.0, "\uff5e": [-0.0, 1e21, 1e-7], "\x7f\u2028\b": 2**63 + 1})
@example([1e-4, 9.9e-5, 0.00012345, 1e15 + 0.5, 123.456, "\x00\x1f\f/"])
def test_the_canonical_form_is_the_reference_librarys(value):
    as_javascript_reads_it = json.loads(json.dumps(value), parse_int=float)
    assert hashing.encode_canonical(value, 2) == rfc8785.dumps(as_javascript_reads_it)
    assert hashing.has_large_integer(value) or hashing.encode_canonical(value) == rfc8785.dumps(
        value
    )


@given(st.integers(2**53, 2**70), st.sampled_from([1, -1]))
def test_an_integer_beyond_a_double_keeps_every_digit(size, sign):
    assert hashing.encode_canonical([sign * size]) == f"[{sign * size}]".encode()
    assert (
        hashing.encode_canonical(float(min(size, 2**69)))
        == str(int(float(min(size, 2**69)))).encode()
    )


def test_the_documented_vectors_hold():
    page = (ROOT / "docs/receipts.md").read_text()
    input_json, canonical, digest, signature = re.search(
        r"input +(.+)\ncanonical +(.+)\nsha256 +(.+)\nsignature +(.+)\n", page
    ).groups()
    assert hashing.encode_canonical(json.loads(input_json)) == canonical.encode()
    assert hashing.hash_canonical(json.loads(input_json)) == digest
    assert (
        keys.sign_message(canonical.encode(), Ed25519PrivateKey.from_private_bytes(bytes(32)))
        == signature
    )


def test_every_code_has_a_status_and_is_documented():
    documented = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/permission.md").read_text()
    assert set(STATUS_BY_CODE) == set(get_args(ErrorCode))
    assert [code for code in STATUS_BY_CODE if f"`{code}`" not in documented] == []


def test_every_field_of_vllms_requests_is_classed_and_a_new_one_never_reaches_it():
    from logitgate.server.api.requests import REQUEST_MODELS, TokenizeChatRequest

    for path, model in [*REQUEST_MODELS.items(), ("/tokenize", TokenizeChatRequest)]:
        known = fields.ROUTE_FIELDS[path]
        assert (
            model.model_fields.keys()
            - known.accepted
            - known.ignored
            - fields.REJECTED_FIELDS.keys()
            == set()
        )
        assert known.accepted <= model.model_fields.keys() or path == "/tokenize"
        assert known.select_accepted({"from_a_later_vllm": 1}) == {}


@contextmanager
def serve_events(body):
    """A server that always sends these events. Yields its URL and what it was sent."""
    request_bodies = []

    class StubResponseHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            request_bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), StubResponseHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", request_bodies
        server.shutdown()


TOKEN = 'event: token\ndata: {"text": "a\u2028b\x85", "tokens": []}\n\n'


def test_a_cut_stream_is_an_error_and_unicode_line_breaks_are_text():
    with serve_events(TOKEN) as (url, _), Client(url) as client:
        stream = client.stream("Hi")
        assert next(stream).text == "a\u2028b\x85"
        with pytest.raises(TransportError, match="before its receipt"):
            next(stream)


def test_an_error_in_mid_stream_keeps_its_status():
    error = {"code": "engine_failed", "message": "Stopped.", "status": 503, "retry_after": 5}
    with (
        serve_events(f"{TOKEN}event: error\ndata: {json.dumps({'error': error})}\n\n") as (url, _),
        Client(url) as client,
        pytest.raises(APIError) as failed,
    ):
        list(client.stream("Hi"))
    assert (failed.value.status, failed.value.retry_after) == (503, 5)


def test_a_key_for_this_machine_goes_through_no_proxy(monkeypatch):
    with (
        serve_events(TOKEN) as (proxy, proxied_bodies),
        serve_events(TOKEN) as (url, request_bodies),
    ):
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        with Client(url, "the-audit-key") as client, pytest.raises(TransportError):
            list(client.stream("Hi"))
    assert (len(request_bodies), proxied_bodies) == (1, [])
