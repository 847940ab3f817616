"""Limits and approvals on real servers whose model always asks for one refund."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

from tokenizers import Tokenizer

from logitgate.server.calls.retry import NOT_RUN
from tests.served.conftest import SCRIPTED
from tests.support import apis
from tests.support.models import EOS
from tests.support.servers import make_answer_config, parse_response, wait_until

CALL = '<tool_call>{"name": "refund", "arguments": {}}</tool_call>'
_ENTRIES = {
    "limited": {"allow": "true", "limits": [{"window": "1h", "max_calls": 3}]},
    "approved": {"allow": "false", "require_approval": "true"},
}


def build_refund_hosts(model):
    """Return hosts that share the engine of `make_answer_config(model, SCRIPTED)`."""
    hosts = {
        name: make_answer_config(model, SCRIPTED, tool_parser="hermes", tools={"refund": entry})
        for name, entry in _ENTRIES.items()
    }
    return hosts | {"retried": hosts["approved"] | {"max_tool_retries": 1}}


def write_refund_script(server, model):
    """After a denial, the model writes `Sorry.`."""
    encode = Tokenizer.from_file(str(model / "tokenizer.json")).encode
    texts = {"before": CALL, "after": "Sorry."}
    script = {name: [*encode(text).ids, EOS] for name, text in texts.items()}
    server.script.write_text(json.dumps(script | {"result": encode(NOT_RUN).ids}))


def ask_for_refund(server, host, path=apis.CHAT, **fields):
    body = apis.build_body(path, "Hi", host, tokens=100, **apis.build_tool_fields(path, "refund"))
    return parse_response(server.http.post(path, json=body | fields))


def count_released_calls(servers, host, request_count):
    """Send `request_count` concurrent requests, to each of `servers` in turn."""
    with ThreadPoolExecutor(request_count) as threads:
        targets = islice(cycle(servers), request_count)
        replies = threads.map(lambda server: ask_for_refund(server, host), targets)
        return sum(len(apis.get_calls(reply)) for reply in replies)


def wait_for_replies(server, reply_count):
    wait_until(lambda: server.get_metric("logitgate_waiting_replies") == reply_count)


def decide_pending(server, **answer):
    (approval,) = server.audit.get("/approvals").json()["approvals"]
    parse_response(
        server.audit.post(f"/approvals/{approval['id']}", json={"approve": True} | answer)
    )


def assert_one_approval_releases_one_reply(waiting_server, deciding_server):
    with ThreadPoolExecutor() as threads:
        released = threads.submit(count_released_calls, [waiting_server], "approved", 2)
        wait_for_replies(waiting_server, 2)
        decide_pending(deciding_server)
    assert released.result() == 1


def kill_while_waiting(server):
    """Send SIGKILL to `server` while a reply waits for an approval."""
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(ask_for_refund, server, "approved")
        wait_for_replies(server, 1)
        server.process.kill()
    assert waiting.exception()


def assert_counts_and_approval_survived(server):
    assert count_released_calls([server], "limited", 1) == 0
    decide_pending(server)
    assert count_released_calls([server], "approved", 1) == 1
