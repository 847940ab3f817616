"""Retries, limits and approvals, through the real routes, handlers, parsers and audit log."""

import itertools
import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from logitgate.gate.protocol import keys
from logitgate.gate.protocol.approvals import verify_webhook
from logitgate.server.audit.group_commit import make_unavailable_error
from logitgate.server.calls import approvals, webhook
from logitgate.server.calls.retry import NOT_RUN
from tests.support import apis
from tests.support.apis import CHAT, MESSAGES, RESPONSES
from tests.support.in_process import format_call, serve_in_process
from tests.support.provider import IdentityProvider
from tests.support.servers import get_status_and_code, parse_response, wait_until

# vLLM reads its own deprecated field.
pytestmark = pytest.mark.filterwarnings("ignore:max_tokens is deprecated")

ADVICE = "At most 100."
REFUND = {"allow": "args.amount <= 100", "retry_message": ADVICE}
APPROVABLE = REFUND | {"require_approval": "args.amount <= 5000"}
THREE_CALLS = {"group_by": "args.customer", "window": "24h", "max_calls": 3}
SUM_OF_100 = {"window": "1h", "sum": "args.amount", "max_sum": 100}
ROUTES = list(itertools.product((CHAT, RESPONSES, MESSAGES), (False, True)))


def refund(amount, customer="ann"):
    return format_call("refund", amount=amount, customer=customer)


def get_amounts(response):
    return [json.loads(call[1])["amount"] for call in apis.get_calls(parse_response(response))]


def get_reasons(server, response):
    verdicts = server.get_verified_receipt(response)["verdicts"]
    return [verdict["reason"] for verdict in verdicts if verdict["judge"] == "tool"]


@pytest.fixture
def serve(tmp_path, dense):
    """Takes the entry of `refund`, the model's scripts and the host's settings."""
    with ExitStack() as stack:

        def start(entry, *scripts, server=None, table="tools", **host):
            host[table] = {"refund": entry, "find": "true"}
            context = serve_in_process(tmp_path, dense, host, **server or {})
            started = stack.enter_context(context)
            started.engine.scripts = list(scripts)
            return started

        yield start


@pytest.fixture(params=["sqlite", "postgres"])
def shared_log(request):
    if request.param == "sqlite":
        return {}
    return {"ledger": request.getfixturevalue("postgres").create_database()}


def test_a_retry_is_one_ordinary_reply_with_true_usage_on_every_route(serve):
    scripts = "One moment." + refund(900, "zzzz"), "Only part." + refund(100)
    server = serve(REFUND, *scripts, max_tool_retries=2)
    token_count = sum(len(server.service.hosts[0].chat.encode(script)) + 1 for script in scripts)
    for path, stream in ROUTES:
        usage = {"stream_options": {"include_usage": True}} if stream and path == CHAT else {}
        response = server.ask(path, stream=stream, **usage)
        reply, full = parse_response(response), server.get_verified_receipt(response)
        assert (get_amounts(response), full["decision"]) == ([100], "allow")
        assert apis.get_text(reply) == "One moment.\n\nOnly part."
        assert "zzzz" not in response.text
        assert ADVICE not in response.text
        if stream:
            apis.assert_in_order(path, reply)
        counts = apis.find_values(reply, "completion_tokens" if path == CHAT else "output_tokens")
        assert counts[-1] == full["generated_tokens"] == token_count
        assert [(v["reason"], v.get("attempt")) for v in full["verdicts"]] == [
            ("false", 0),
            (None, None),
        ]
        first, second = server.engine.prompts[-2:]
        assert second.startswith(first + "One moment.")
        assert all(text in second for text in ("zzzz", NOT_RUN, ADVICE))
    assert server.get_metric("tool_retries_total", result="retried") == len(ROUTES)


@pytest.mark.parametrize("stream", [False, True])
def test_token_ids_hold_neither_the_denied_call_nor_the_new_prompt(serve, stream):
    server = serve(REFUND, "Wait." + refund(900), "No.", max_tool_retries=1)
    reply = parse_response(server.ask(stream=stream, return_token_ids=True))
    token_ids = [i for ids in apis.find_values(reply, "token_ids") for i in ids or ()]
    assert server.service.hosts[0].chat.decode(token_ids).removesuffix("<|im_end|>") == "Wait.No."
    prompts = list(filter(None, apis.find_values(reply, "prompt_token_ids")))
    assert prompts == [server.engine.requests[0].prompt]


@pytest.mark.parametrize("on_denial", ["silence", "error"])
def test_a_reply_whose_retries_are_exhausted_ends_as_a_denial(serve, on_denial):
    server = serve(REFUND, refund(900), max_tool_retries=2, on_denial=on_denial)
    for path, stream in ROUTES:
        response = server.ask(path, stream=stream)
        full = server.get_verified_receipt(response)
        assert (full["decision"], len(full["attempts"])) == ("withheld", 2)
        assert '"amount' not in response.text.replace("\\", "")
    assert server.get_metric("tool_retries_total", result="exhausted") == len(ROUTES)


def test_attempts_share_max_tokens_and_the_context_and_several_choices_are_not_retried(serve):
    server = serve(REFUND, refund(900), "No. " * 50, max_tool_retries=1)
    host = server.service.hosts[0]
    first_count = len(host.chat.encode(refund(900))) + 1
    reply = parse_response(server.ask(max_tokens=first_count + 5))
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["completion_tokens"] == first_count + 5
    denied = [server.ask(max_tokens=first_count), server.ask(n=2)]
    # The first attempt fits the context, and its denial does not.
    digit_count = server.engine.context - len(server.engine.requests[0].prompt) - first_count - 5
    turns = [{"role": "user", "content": "Hi" + "1" * digit_count}]
    denied.append(server.ask(messages=turns, max_tokens=first_count + 5))
    for response in denied:
        full = server.get_verified_receipt(response)
        assert (full["decision"], full.get("attempts")) == ("withheld", None)
    assert server.get_metric("tool_retries_total", result="no_tokens") == 2


def test_a_retrys_first_token_is_checked(serve):
    server = serve(REFUND, refund(900), "No.", max_tool_retries=1)
    server.engine.faulty_attempt = 1
    assert get_status_and_code(server.ask()) == (500, "gate_violation")


def test_a_withheld_call_never_enters_called(serve):
    entry = {"allow": 'called.exists(c, c.name == "refund")'}
    server = serve(entry, refund(1), max_tool_retries=1)
    assert get_reasons(server, server.ask()) == ["false", "false"]


def test_a_retry_returns_every_call_a_malformed_one_and_the_prefill(serve):
    broken = '<tool_call>\n{"name": "refund", "arguments": {"amount": 1 2}}\n</tool_call>'
    server = serve(REFUND, format_call("find") + refund(900), broken, "No.", max_tool_retries=2)
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Sure: "}]
    assert apis.get_text(parse_response(server.ask(MESSAGES, messages=turns))) == "No."
    prompt = server.engine.prompts[-1]
    assert (prompt.count(NOT_RUN), prompt.count("Sure:"), prompt.count("assistant\n")) == (3, 1, 3)
    assert "another call of the same turn" in prompt
    assert '"amount": 1 2' in prompt


def test_the_model_gets_its_call_back_under_a_template_that_renders_no_calls(serve):
    template = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + ' ' + m.content + '<|im_end|>' }}"
        "{% endfor %}<|im_start|>assistant"
    )
    server = serve(REFUND, refund(900, "zzzz"), "No.", max_tool_retries=1, chat_template=template)
    assert apis.get_text(parse_response(server.ask())) == "No."
    assert server.engine.prompts[-1].count("zzzz") == 1


def test_a_retry_keeps_masks_and_a_call_that_a_pattern_denies_asks_nobody(serve):
    card = "4111 1111 1111 1111"
    patterns = [
        {"detector": "card", "targets": ["user", "answer"]},
        {"name": "word", "regex": "zzzz", "action": "deny", "targets": ["tool-calls"]},
    ]
    scripts = f"Card {card}" + refund(900, "zzzz"), f"Still {card}"
    server = serve(APPROVABLE, *scripts, patterns=patterns, max_tool_retries=1)
    for stream in (False, True):
        turns = [{"role": "user", "content": f"Mine is {card}"}]
        response = server.ask(stream=stream, messages=turns)
        assert apis.get_text(parse_response(response)) == "Card [card]\n\nStill [card]"
        assert "Mine is [card]" in server.engine.prompts[-1]
        assert server.get_verified_receipt(response)["decision"] == "allow"
    assert server.get_metric("approvals_total") == 0


def test_a_retry_leaves_the_echo_of_a_prefill_masked(serve):
    patterns = [{"detector": "card"}]
    server = serve(REFUND, refund(900), "No.", patterns=patterns, max_tool_retries=1)
    prefill = {"role": "assistant", "content": "Card 4111 1111 1111 1111. "}
    fields = {"echo": True, "continue_final_message": True, "add_generation_prompt": False}
    response = server.ask(messages=[{"role": "user", "content": "Hi"}, prefill], **fields)
    assert apis.get_text(parse_response(response)) == "Card [card]. No."


def test_of_50_concurrent_calls_on_two_replicas_exactly_3_leave(serve, shared_log):
    entry = REFUND | {"limits": [THREE_CALLS]}
    replicas = [serve(entry, refund(5), server=shared_log) for _ in range(2 if shared_log else 1)]
    targets = itertools.islice(itertools.cycle(replicas), 50)
    responses = list(replicas[0].threads.map(lambda server: server.ask(), targets))
    assert sorted(len(get_amounts(response)) for response in responses) == [0] * 47 + [1] * 3
    reasons = [reason for response in responses for reason in get_reasons(replicas[0], response)]
    assert reasons.count("limit_exceeded") == 47
    replicas[0].engine.scripts = [refund(5, "bob")]
    assert get_amounts(replicas[0].ask()) == [5]


def test_only_released_calls_count_toward_a_sum(serve):
    server = serve(APPROVABLE | {"require_approval": "false", "limits": [SUM_OF_100]})
    for script, fields, expected in [
        (refund(90) * 3, {}, []),
        (refund(90) + format_call("erase"), {}, []),
        (refund(90), {"n": 2}, []),
        (refund(-5), {}, []),
        (refund(90) + refund(9), {"max_tokens": 100}, []),
        (refund(90) + refund(90), {"parallel_tool_calls": False}, [90]),
        (refund(10.5), {}, []),
        (refund(10), {"stream": True}, [10]),
    ]:
        server.engine.scripts = [script]
        response = server.ask(**fields)
        assert get_amounts(response) == expected, (script, fields)
        server.get_verified_receipt(response)
    assert not server.list_pending()


def test_a_retry_learns_of_a_limit_and_a_denied_call_is_retained(serve):
    entry = REFUND | {"limits": [SUM_OF_100]}
    server = serve(entry, refund(60) * 2, refund(60), max_tool_retries=1, keep_denied_days=1)
    response = server.ask()
    limits = server.get_verified_receipt(response)["limits"]
    assert [(limit["exceeded"], limit.get("attempt")) for limit in limits] == [
        (True, 0),
        (False, None),
    ]
    assert get_amounts(response) == [60]
    assert "exceeds a limit" in server.engine.prompts[-1]
    assert server.send("GET", "/kept", "inspector").text.count('"denied_call"') == 1


def test_an_approval_releases_the_waiting_reply_on_every_route(serve, monkeypatch):
    monkeypatch.setattr(approvals, "KEEP_ALIVE_INTERVAL", 0.005)
    server = serve(APPROVABLE, "Asking." + refund(900), keep_denied_days=1)
    for path, stream in ROUTES:
        waiting = server.start_waiting(path, stream=stream, metadata={"user_id": "ann"})
        (pending,) = server.list_pending()
        assert pending["args"] == {"amount": 900, "customer": "ann"}
        assert (pending["subject"], pending["subject_verified"]) == ("ann", False)
        assert server.decide(pending).json()["status"] == "approved"
        response = waiting.result()
        assert get_amounts(response) == [900]
        assert (": keep-alive\n\n" in response.text) == stream
        (record,) = server.get_verified_receipt(response)["approvals"]
        assert (record["approved"], record["approver"]) == (True, "manager")
        assert "manager" not in response.text
    assert server.get_metric("approvals_total", event="consumed") == len(ROUTES)
    assert "amount" not in server.send("GET", "/kept", "inspector").text


def test_one_approval_on_one_replica_releases_one_of_the_replies_on_another(serve, shared_log):
    first = serve(APPROVABLE, refund(900), server=shared_log)
    second = serve(APPROVABLE, server=shared_log) if shared_log else first
    waiting = [first.start_waiting() for _ in range(3)]
    (pending,) = second.list_pending()
    second.decide(pending)
    responses = [future.result() for future in waiting]
    assert sorted(map(get_amounts, responses)) == [[], [], [900]]
    reasons = [get_reasons(first, response) for response in responses]
    assert reasons.count(["approval_consumed"]) == 2
    late = second.decide(pending, "inspector", approve=False)
    assert get_status_and_code(late) == (409, "already_decided")
    assert "manager has already approved" in late.text


def test_a_rejections_note_reaches_the_model_and_a_repeated_call_asks_nobody(serve):
    server = serve(APPROVABLE, refund(900), refund(900), "Sorry.", max_tool_retries=2)
    waiting = server.start_waiting(stream=True)
    server.decide(server.list_pending()[0], approve=False, note="Offer a voucher.")
    response = waiting.result()
    assert apis.get_text(parse_response(response)) == "Sorry."
    assert get_reasons(server, response) == ["approval_rejected"] * 2
    assert server.engine.prompts[-1].count("Offer a voucher.") == 2
    assert "voucher" not in response.text
    assert server.get_metric("approvals_total", event="requested") == 1


def test_a_late_approval_lets_the_same_call_of_the_same_caller_through_once(serve):
    server = serve(APPROVABLE, refund(900), approvals={"wait_timeout": 0.05})
    response = server.ask()
    assert get_reasons(server, response) == ["approval_pending"]
    assert server.get_verified_receipt(response)["approvals"][0]["approved"] is None
    server.decide(server.list_pending()[0])
    assert get_amounts(server.ask(caller="other")) == get_amounts(server.ask(user="bob")) == []
    server.engine.scripts = [refund(901)]
    assert get_amounts(server.ask()) == []
    server.engine.scripts = [refund(900)]
    assert [get_amounts(server.ask()) for _ in range(2)] == [[900], []]


def test_a_late_approval_does_not_outlast_the_rule_that_asked_for_it(serve, postgres):
    log = {"ledger": postgres.create_database()}
    earlier = serve(APPROVABLE, refund(900), server=log, approvals={"wait_timeout": 0})
    earlier.ask()
    earlier.decide(earlier.list_pending()[0])
    later = serve(REFUND, refund(900), server=log)
    assert get_reasons(later, later.ask()) == ["false"]


def test_nobody_is_asked_if_another_call_is_denied_or_a_rule_fails(serve):
    limited = {"allow": "true", "limits": [{"window": "1h", "max_calls": 0}]}
    server = serve(APPROVABLE | {"require_approval": "true"})
    for script in (refund(900) + format_call("erase"), refund("900"), format_call("refund")):
        server.engine.scripts = [script]
        assert get_amounts(server.ask()) == []
    config = server.service.config.model_copy(deep=True)
    tools = config.hosts["a"].tools
    tools["find"] = type(tools["find"])(**limited)
    server.service.apply_snapshot(server.service.prepare_reload(config)[0])
    server.engine.scripts = [refund(900) + format_call("find")]
    assert get_reasons(server, server.ask()) == ["require_approval", "limit_exceeded"]
    assert server.get_metric("approvals_total") == 0


def test_several_calls_leave_together_and_one_rejection_consumes_nothing(serve):
    server = serve(APPROVABLE, refund(900) + refund(800))
    waiting = server.start_waiting()
    by_amount = {pending["args"]["amount"]: pending for pending in server.list_pending()}
    server.decide(by_amount[900])
    server.decide(by_amount[800], approve=False)
    assert get_amounts(waiting.result()) == []
    waiting = server.start_waiting()
    (pending,) = server.list_pending()
    server.decide(pending)
    assert get_amounts(waiting.result()) == [900, 800]


def test_a_person_is_shown_that_a_call_is_past_a_limit_and_it_counts_too(serve):
    limit = SUM_OF_100 | {"max_sum": 1000}
    server = serve(APPROVABLE | {"limits": [limit]}, refund(950))
    waiting = server.start_waiting()
    (within_limit,) = server.list_pending()
    server.engine.scripts = [refund(100)]
    assert get_amounts(server.ask()) == [100]
    server.decide(within_limit)
    (past_limit,) = wait_until(server.list_pending)
    assert (within_limit["over_limit"], past_limit["over_limit"]) == (False, True)
    server.decide(past_limit)
    assert get_amounts(waiting.result()) == [950]
    waiting = server.start_waiting()
    server.decide(server.list_pending()[0])
    (record,) = server.get_verified_receipt(waiting.result())["limits"]
    assert (record["call_count"], record["exceeded"]) == (3, True)


def test_only_an_approver_decides_and_never_their_own_call(serve):
    with IdentityProvider() as provider:
        issuer = provider.config | {"approver": '"managers" in claims.groups'}
        server = serve(APPROVABLE, refund(900), server={"issuers": [issuer]})
        ann, bob = (provider.create_token(sub=sub, groups=["managers"]) for sub in ("ann", "bob"))
        waiting = server.start_waiting(caller=ann)
        (pending,) = server.list_pending()
        assert (pending["subject"], pending["subject_verified"]) == ("ann", True)
        for caller in ("agent", provider.create_token(groups=[]), provider.create_token()):
            for refused in (
                server.send("GET", "/approvals", caller),
                server.decide(pending, caller),
            ):
                assert get_status_and_code(refused) == (403, "approver_only")
        assert get_status_and_code(server.decide(pending, ann)) == (403, "own_call")
        assert get_status_and_code(server.decide({"id": "x"})) == (404, "unknown_approval")
        assert get_status_and_code(server.decide(pending, approve="no")) == (400, "invalid_request")
        for path in ("/metrics", "/receipts"):
            assert server.send("GET", path, "manager").status_code == 403
        server.decide(pending, bob)
        config = server.service.config.model_copy(deep=True)
        config.issuers[0].approver = None
        server.service.apply_snapshot(server.service.revoke_missing_keys(config))
        assert server.send("GET", "/approvals", bob).status_code == 403
    assert server.get_verified_receipt(waiting.result())["approvals"][0]["subject"] == "bob"


def test_a_waiting_reply_holds_no_slot_and_max_pending_bounds_a_caller(serve):
    settings = {"max_requests": 1, "approvals": {"max_pending": 2}}
    server = serve(APPROVABLE, server={"agent": {"max_requests": 1}}, **settings)
    for amount in (900, 901):
        server.engine.scripts = [refund(amount)]
        server.start_waiting()
    assert server.get_metric("in_flight") == 0
    assert get_reasons(server, server.ask()) == ["approval_pending"]
    server.engine.scripts = [refund(902)]
    assert get_reasons(server, server.ask()) == ["max_pending"]
    server.engine.scripts = [refund(5)]
    assert get_amounts(server.ask()) == [5]


def test_a_retry_after_a_wait_needs_a_slot_again(serve):
    server = serve(APPROVABLE, refund(900), "Sorry.", max_tool_retries=1, max_requests=1)
    waiting = server.start_waiting()
    server.service.hosts[0]._slots.add_usage("another caller", 1)
    server.decide(server.list_pending()[0], approve=False)
    assert apis.is_marked_denied(parse_response(waiting.result()))
    assert server.get_metric("tool_retries_total", result="overloaded") == 1
    assert server.get_metric("in_flight") == 1


def test_a_truncated_call_is_not_retried_and_asks_nobody(serve):
    server = serve(APPROVABLE, refund(900) * 2, max_tool_retries=1)
    token_count = len(server.service.hosts[0].chat.encode(refund(900))) + 20
    reply = parse_response(server.ask(MESSAGES, max_tokens=token_count))
    assert (reply["stop_reason"], reply["content"]) == ("max_tokens", [])
    assert (len(server.engine.requests), server.list_pending()) == (1, [])


def test_request_timeout_and_shutdown_end_the_wait_and_the_approval_stays_pending(serve):
    server = serve(APPROVABLE, refund(900), max_tool_retries=1, server={"request_timeout": 4})
    assert get_reasons(server, server.ask()) == ["approval_pending"]
    server.service.config.request_timeout = 300
    server.engine.scripts.append("Later.")
    waiting = server.start_waiting()
    server.loop.call_soon_threadsafe(server.service.approvals.stop_waits)
    assert apis.get_text(parse_response(waiting.result())) == "Later."
    assert len(server.list_pending()) == 1


def test_a_caller_that_disconnects_leaves_a_receipt_and_a_pending_approval(serve):
    server = serve(APPROVABLE, refund(900))
    body = apis.build_body(CHAT, model="a", tokens=200, **apis.build_tool_fields(CHAT, "refund"))
    headers = {"Authorization": "Bearer the-key-of-the-caller-agent"}
    with server.http.stream("POST", CHAT, json=body | {"stream": True}, headers=headers) as stream:
        path = f"/receipts/{stream.headers['X-Request-Id']}"
    wait_until(lambda: server.send("GET", path, "inspector").json()["outcome"] == "cancelled")
    full = server.send("GET", path, "inspector").json()
    assert (full["decision"], full["approvals"][0]["approved"]) == ("withheld", None)
    assert (server.get_metric("waiting_replies"), len(server.list_pending())) == (0, 1)


@pytest.mark.parametrize("entry", [REFUND, REFUND | {"limits": [THREE_CALLS]}])
def test_no_call_leaves_in_a_stream_whose_last_write_to_the_log_fails(serve, entry):
    server = serve(entry, "Here you are." + refund(5, "zzzz"))
    audit_log = server.service.audit_log
    append_receipt = audit_log.append_receipt

    async def append_only_started(receipt, *args):
        if receipt["outcome"] != "started":
            raise make_unavailable_error("written")
        return await append_receipt(receipt, *args)

    audit_log.append_receipt = append_only_started
    for path in (CHAT, RESPONSES, MESSAGES):
        response = server.ask(path, stream=True)
        assert "log_unavailable" in response.text
        assert "zzzz" not in response.text
        apis.assert_in_order(path, parse_response(response))


def test_shadow_mode_asks_nobody_and_consumes_nothing(serve):
    entry = APPROVABLE | {"require_approval": "args.amount == 900", "limits": [SUM_OF_100]}
    server = serve(entry, table="shadow_tools", max_tool_retries=1)
    for amounts, reasons in [
        ([900], ["require_approval"]),
        ([90, 90], [None, "limit_exceeded"]),
        ([90], [None]),
    ]:
        server.engine.scripts = ["".join(map(refund, amounts))]
        response = server.ask()
        assert (get_amounts(response), get_reasons(server, response)) == (amounts, reasons)
    assert not server.list_pending()


def test_the_webhook_is_signed_sent_once_for_identical_calls_and_tried_again(serve, monkeypatch):
    monkeypatch.setattr(webhook, "DELIVERY_DELAYS", (0, 0))
    deliveries, statuses = [], [500, 204, 500, 500]

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            deliveries.append((dict(self.headers), body))
            self.send_response(statuses.pop(0))
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{receiver.server_port}/hook"
        server = serve(APPROVABLE, refund(900), approvals={"wait_timeout": 0, "webhook_url": url})
        server.ask(), server.ask()
        wait_until(lambda: server.get_metric("approval_webhooks_total", result="delivered"))
        server.ask(caller="other")
        wait_until(lambda: server.get_metric("approval_webhooks_total", result="failed"))
        receiver.shutdown()
    key = keys.load_public(server.service.config.state_dir / "receipts.pub")
    headers, body = deliveries[1]
    assert (len(deliveries), json.loads(body)["data"]) == (4, server.list_pending()[0])
    assert verify_webhook(headers, body, key)
    assert not verify_webhook(headers, body.replace(b"900", b"901"), key)
    assert not verify_webhook({}, body, key)
    monkeypatch.setattr("logitgate.gate.protocol.approvals.WEBHOOK_TOLERANCE_SECONDS", -1)
    assert not verify_webhook(headers, body, key)
