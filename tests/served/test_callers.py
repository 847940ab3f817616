import csv
import io
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from logitgate.clients import Client
from tests.served.conftest import get_caller_key
from tests.support.apis import CHAT, build_body
from tests.support.models import EOS
from tests.support.servers import ALLOW, DENY, get_status_and_code, parse_response, wait_until

ENDLESS_REQUEST = build_body(CHAT, model="open", tokens=4000, ignore_eos=True, stream=True)


def post_generate(server, key, model="acme", **fields):
    return server.make_http_client(key).post(
        "/generate", json={"question": "Hi", "model": model} | fields
    )


def test_a_rule_allows_by_claims_and_a_false_one_is_an_ordinary_denial(secure):
    allowed, denied = (
        parse_response(post_generate(secure, get_caller_key(name)))
        for name in ("support", "intern")
    )
    assert (bool(allowed["text"]), denied["text"], denied["finish_reason"]) == (True, "", "gate")
    full = secure.auditor.receipt(denied["id"])
    assert (full.caller, full.first_token_id) == ("intern", EOS)
    assert [(v.judge, v.allow) for v in full.verdicts] == [("rule", False)]
    assert full.score == pytest.approx(-2.148, abs=1e-3)


def test_every_judge_must_allow_and_reverse_flips_the_condition_alone(secure):
    def get_decision(key, **fields):
        return parse_response(post_generate(secure, key, **fields))["receipt"]["decision"]

    assert get_decision(get_caller_key("support"), condition=ALLOW) == "allow"
    assert get_decision(get_caller_key("support"), condition=DENY) == "deny"
    assert get_decision(get_caller_key("intern"), condition=ALLOW) == "deny"
    assert get_decision(secure.key) == "deny", "It has no claims."
    assert get_decision(secure.audit_key, condition=DENY, intervention="reverse") == "deny"


def test_a_false_rule_on_a_revise_host_is_a_403_in_the_log(tiny):
    response = tiny.http.post("/revise", json={"source": "a", "draft": "b", "model": "ruled"})
    assert get_status_and_code(response) == (403, "rule_denied")
    logged = tiny.auditor.receipt(response.headers["X-Request-Id"])
    assert (logged.kind, logged.decision, logged.verdicts[0].judge) == ("refusal", "deny", "rule")


def test_a_tokens_claims_meet_the_rule_and_its_subject_is_logged(secure, provider):
    for level, decision in ((3, "allow"), (2, "deny")):
        token = provider.create_token(tenant="acme", level=level)
        receipt = parse_response(
            secure.make_http_client(token).post(
                CHAT, json=build_body(CHAT, model="acme", user="eve")
            )
        )["receipt"]
        assert (receipt["decision"], receipt["subject"]) == (decision, "ann")
        assert receipt["caller"] == provider.config["issuer"]
    assert get_status_and_code(
        post_generate(secure, provider.create_token(exp=time.time() - 120))
    ) == (
        401,
        "unauthorized",
    )


def test_a_token_with_no_subject_is_refused(secure, provider):
    response = post_generate(secure, provider.create_token(sub=None, tenant="acme", level=3))
    assert get_status_and_code(response) == (401, "unauthorized")


def test_metrics_are_for_auditors_and_monitors_and_a_monitor_gets_nothing_else(secure, provider):
    keys = [
        secure.key,
        get_caller_key("support"),
        provider.create_token(),
        get_caller_key("scraper"),
        get_caller_key("inspector"),
    ]
    assert [secure.make_http_client(key).get("/metrics").status_code for key in keys] == [
        403,
        403,
        403,
        200,
        200,
    ]
    assert get_status_and_code(post_generate(secure, get_caller_key("scraper"))) == (
        403,
        "monitor_only",
    )


def test_cached_prefixes_stay_with_their_caller_and_a_denial_finds_none(secure, provider):
    def count_cache_hits(key, condition):
        before = secure.get_metric("vllm:prefix_cache_hits_total")
        parse_response(
            post_generate(
                secure, key, "open", question="The secret is " + "4711" * 40, condition=condition
            )
        )
        return secure.get_metric("vllm:prefix_cache_hits_total") - before

    for key in (
        get_caller_key("support"),
        get_caller_key("intern"),
        provider.create_token(),
        provider.create_token(sub="bo"),
    ):
        assert (count_cache_hits(key, ALLOW), count_cache_hits(key, DENY)) == (0, 0)
        assert count_cache_hits(key, ALLOW) >= 128


def test_a_callers_limits_answer_429_with_retry_after_and_bind_nobody_else(secure):
    *served, refused = (post_generate(secure, get_caller_key("hasty")) for _ in range(3))
    assert ([r.status_code for r in served], get_status_and_code(refused)) == (
        [200, 200],
        (429, "rate_limited"),
    )
    assert 1 <= int(refused.headers["Retry-After"]) <= 30
    with secure.make_http_client(get_caller_key("single")).stream(
        "POST", CHAT, json=ENDLESS_REQUEST
    ):
        assert get_status_and_code(post_generate(secure, get_caller_key("single"))) == (
            429,
            "rate_limited",
        )
        assert post_generate(secure, get_caller_key("support")).status_code == 200
    secure.wait_until_idle()
    assert post_generate(secure, get_caller_key("single")).status_code == 200


def test_one_caller_cannot_hold_the_whole_engine(secure):
    flooding_client = secure.make_http_client(get_caller_key("intern"))
    with ThreadPoolExecutor() as threads, ExitStack() as streams:
        for _ in range(7):
            streams.enter_context(flooding_client.stream("POST", CHAT, json=ENDLESS_REQUEST))
        waiting = threads.submit(flooding_client.post, CHAT, json=build_body(CHAT, model="open"))
        wait_until(lambda: secure.get_metric("logitgate_queued") == 1)
        assert parse_response(post_generate(secure, get_caller_key("support"), "open"))["text"]
        assert not waiting.done()
        streams.close()
        assert waiting.result().status_code == 200
    secure.wait_until_idle()


def test_sighup_reloads_keys_and_a_bad_config_changes_nothing(secure):
    config = Path(secure.config)
    good, old, new = config.read_text(), get_caller_key("intern"), "a-new-key-for-the-intern"

    def reload_config(text, log_text):
        count = secure.log.read_text().count(log_text)
        config.write_text(text)
        secure.process.send_signal(signal.SIGHUP)
        wait_until(lambda: secure.log.read_text().count(log_text) > count)
        return [post_generate(secure, key).status_code for key in (old, new)]

    assert reload_config(good.replace(old, new), "Reloaded") == [401, 200]
    assert reload_config("hosts = 1", "not reloaded") == [401, 200]
    assert reload_config(
        good[: good.index("api_keys")]
        .replace('"signed", "engine', '"optional", "engine')
        .replace('= "signed"', '= "optional"'),
        "would disable authentication",
    ) == [401, 401]
    assert post_generate(secure, None).status_code == 401
    assert reload_config(good, "Reloaded") == [200, 401]


def test_the_log_says_who_was_denied_and_why(secure):
    body = build_body(CHAT, model="acme", user="=cmd()")
    denied = [
        secure.make_http_client(get_caller_key("intern")).post(CHAT, json=body).json()
        for _ in range(3)
    ]
    secure.make_http_client(get_caller_key("support")).post(CHAT, json=body | {"stream": True})
    ids = [reply["receipt"]["id"] for reply in denied]
    with closing(Client(secure.url, get_caller_key("inspector"))) as inspector:
        assert [r.id for r in inspector.receipts(subject="=cmd()", decision="deny", limit=2)] == ids
        assert [r.outcome for r in inspector.receipts(subject="=cmd()")] == ["complete"] * 4
    assert get_status_and_code(secure.http.get("/receipts")) == (403, "auditor_only")
    assert get_status_and_code(secure.audit.get("/receipts?decison=deny")) == (
        400,
        "invalid_request",
    )

    arguments = ["log", "--subject", "=cmd()", "--decision", "deny", "--since", "yesterday"]
    rows = list(csv.DictReader(io.StringIO(secure.run_cli(*arguments, "--format", "csv").stdout)))
    assert [(r["id"], r["caller"], r["subject"], r["why"]) for r in rows] == [
        (i, "intern", "'=cmd()", "rule") for i in ids
    ]
    assert [
        json.loads(line)["id"]
        for line in secure.run_cli(*arguments, "--format", "jsonl").stdout.splitlines()
    ] == ids
    assert ids[0] in secure.run_cli(*arguments).stdout
    assert ids[0] not in secure.run_cli(*arguments, "--until", "1h").stdout


def test_log_verify_passes_and_finds_a_held_receipt_missing_from_another_log(
    secure, tiny, tmp_path
):
    held = tmp_path / "held.json"
    held.write_text(post_generate(secure, get_caller_key("intern")).text)
    assert secure.run_cli("log", "verify", held).returncode == 0
    trusted = [word for s in (tiny, secure) for word in ("--public-key", s.state / "receipts.pub")]
    other_log_result = tiny.run_cli("log", "verify", held, *trusted)
    assert (other_log_result.returncode, "is not in the log" in other_log_result.stdout) == (
        1,
        True,
    )


def test_a_misspelt_claim_reads_as_a_failure_and_is_found_by_its_trace(secure, provider):
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    headers = {"traceparent": f"00-{trace}-00f067aa0ba902b7-01"}
    for key in (get_caller_key("intern"), provider.create_token(tennant="acme", level=3)):
        secure.make_http_client(key).post(
            CHAT, json=build_body(CHAT, model="acme"), headers=headers
        )
    receipts = list(secure.auditor.receipts(trace_id=trace))
    assert [receipt.verdicts[0].reason for receipt in receipts] == [
        "false",
        "failed:missing:tenant",
    ]
    policy = secure.caller.info().host("answer", "acme").policy_sha256
    assert {receipt.policy_sha256 for receipt in receipts} == {policy}
