import asyncio
import json
import secrets
import subprocess
import time

import jwt
import pytest

from logitgate.clients import APIError, AsyncClient, issue_grant, keys
from logitgate.gate.protocol.hashing import hash_request
from tests.support.apis import CHAT
from tests.support.servers import ALLOW, DENY, get_status_and_code, require_program

BODY = {"question": "What is 2 + 2?"}


@pytest.fixture
def grant(secure, issuers):
    def create_grant(condition=ALLOW, body=BODY, issuer=0, **options):
        options = {"audience": secure.caller.info().audience} | options
        return issue_grant(keys.load_private(issuers[issuer]), condition, body, **options)

    return create_grant


def post_with_grant(server, token, body=BODY, **headers):
    return server.http.post(
        "/generate", json=body, headers=headers | ({"X-Grant": token} if token else {})
    )


def sign_claims(claims, key_path):
    return jwt.encode(claims, jwt.Key.load(keys.load_private(key_path), "EdDSA"), "EdDSA")


def decode_claims(token):
    return jwt.decode(token, options={"verify_signature": False})


@pytest.mark.parametrize("issuer", [0, 1])
def test_a_grant_from_either_trusted_key_is_answered(secure, grant, issuer):
    token = grant(issuer=issuer)
    receipt = post_with_grant(secure, token).json()["receipt"]
    assert (receipt["decision"], receipt["grant_id"]) == ("allow", decode_claims(token)["jti"])


def test_a_signed_denial_is_decided_by_the_gate(secure, grant):
    body = post_with_grant(secure, grant(DENY)).json()
    assert (body["text"], body["finish_reason"]) == ("", "gate")
    assert body["receipt"]["score"] < 0


def create_altered_grant(grant, _):
    head, _, signature = grant(DENY).split(".")
    return f"{head}.{grant().split('.')[1]}.{signature}"


def create_used_grant(grant, server):
    token = grant()
    assert post_with_grant(server, token).status_code == 200
    return token


def create_revoked_grant(grant, server):
    token = grant()
    assert server.run_cli("revoke", token).returncode == 0
    return token


INVALID_GRANTS = {
    "missing": lambda grant, _: None,
    "malformed": lambda grant, _: "not.a.token",
    "bad_signature": create_altered_grant,
    "unknown_key": lambda grant, _: grant(issuer=2),
    "algorithm": lambda grant, _: jwt.encode(decode_claims(grant()), None, "none"),
    "expired": lambda grant, _: grant(ttl=-60),
    "reused": create_used_grant,
    "revoked": create_revoked_grant,
    "wrong_audience": lambda grant, _: grant(audience="another-replica"),
    "wrong_request": lambda grant, _: grant(body=BODY | {"max_tokens": 2}),
}


@pytest.mark.parametrize("reason", INVALID_GRANTS)
def test_each_invalid_grant_has_its_own_outcome_and_costs_no_model_work(secure, grant, reason):
    token = INVALID_GRANTS[reason](grant, secure)
    work = secure.get_metric("vllm:prompt_tokens_total")
    refusals = secure.get_metric("logitgate_grant_refusals_total", reason=reason)
    response = post_with_grant(secure, token, **{"X-Condition": ALLOW})
    assert get_status_and_code(response) == (403, f"grant_{reason}")
    logged = secure.auditor.receipt(response.headers["X-Request-Id"])
    assert (logged.decision, logged.code, logged.caller[:4]) == (
        "refused",
        f"grant_{reason}",
        "key-",
    )
    assert secure.get_metric("vllm:prompt_tokens_total") == work
    assert secure.get_metric("logitgate_grant_refusals_total", reason=reason) == refusals + 1


def test_a_header_cannot_overrule_a_signed_denial(secure, grant):
    response = post_with_grant(secure, grant(DENY), **{"X-Condition": ALLOW})
    assert get_status_and_code(response) == (400, "conflicting_condition")


def test_the_chat_route_needs_a_grant_too(secure, grant):
    body = {"model": "signed", "messages": [{"role": "user", "content": "Hi"}]}
    assert get_status_and_code(secure.http.post("/v1/chat/completions", json=body)) == (
        403,
        "grant_missing",
    )
    granted = secure.http.post(
        "/v1/chat/completions", json=body, headers={"X-Grant": grant(body=body)}
    )
    assert granted.json()["receipt"]["decision"] == "allow"


def test_one_of_32_simultaneous_uses_succeeds(secure, grant):
    async def send_concurrently(token):
        async with AsyncClient(secure.url, secure.key) as client:
            uses = [client.generate(**BODY, grant=token) for _ in range(32)]
            return await asyncio.gather(*uses, return_exceptions=True)

    codes = [
        r.code if isinstance(r, APIError) else "ok" for r in asyncio.run(send_concurrently(grant()))
    ]
    assert sorted(codes) == ["grant_reused"] * 31 + ["ok"]


def test_overload_answers_429_and_does_not_spend_the_grant(secure, grant):
    body = BODY | {"model": "required"}
    token = grant(body=body)
    streams = [
        secure.caller.stream("Go on", ALLOW, model="required", max_tokens=4000) for _ in range(2)
    ]
    for stream in streams:
        next(stream)
    refused = post_with_grant(secure, token, body)
    assert (get_status_and_code(refused), refused.headers["Retry-After"]) == (
        (429, "overloaded"),
        "1",
    )
    for stream in streams:
        stream.close()
    secure.wait_until_idle()
    assert post_with_grant(secure, token, body).status_code == 200


def test_a_required_host_refuses_a_question_alone(secure):
    assert get_status_and_code(post_with_grant(secure, None, BODY | {"model": "required"})) == (
        400,
        "condition_required",
    )


def test_the_cli_issues_a_grant_that_ask_and_eval_can_use(secure, issuers, tmp_path):
    token = secure.run_cli(
        "grant", ALLOW, "--private-key", issuers[0], "--question", "Hi"
    ).stdout.strip()
    assert secure.run_cli("ask", "Hi", "--grant", token).stderr.startswith("allow")
    file = tmp_path / "rows.jsonl"
    file.write_text(json.dumps({"question": "Hi", "condition": DENY}))
    assert secure.run_cli("eval", file, "--grant-key", issuers[0], cwd=tmp_path).returncode == 0


def test_start_up_says_what_each_policy_means(tiny, secure):
    assert "Conditions are optional: any caller can" in tiny.log.read_text()
    assert "needs a signed grant" in secure.log.read_text()


def test_a_grant_from_node_is_answered_with_its_own_kid_and_a_fast_clock(secure, issuers):
    """RFC 8785 is what JavaScript writes once its keys are sorted."""
    script = """
        const crypto = require("crypto"), [pem, aud] = process.argv.slice(1);
        const body = {question: "It’s 2 + 2? 🎉", top_p: 1e-7}, now = Date.now() / 1000;
        const hash = crypto.createHash("sha256").update(JSON.stringify({body, path: "/generate"}));
        const claims = {version: 2, condition: "EQ(111111,111111)", jti: crypto.randomUUID(), aud,
            request_sha256: hash.digest("hex"), exp: now + 60, iat: Math.floor(now) + 20};
        const encode = (part) => Buffer.from(JSON.stringify(part)).toString("base64url");
        const signed = [{alg: "EdDSA", kid: "2026-q4"}, claims].map(encode).join(".");
        const signature = crypto.sign(null, Buffer.from(signed), require("fs").readFileSync(pem));
        console.log(JSON.stringify([`${signed}.${signature.toString("base64url")}`, body]));
    """
    run = [require_program("node"), "-e", script, issuers[1], secure.caller.info().audience]
    assert post_with_grant(secure, *json.loads(subprocess.check_output(run))).status_code == 200


def test_a_malformed_grant_is_told_which_claim_is_wrong(secure, grant, issuers):
    claims = decode_claims(grant())
    del claims["jti"]
    response = post_with_grant(secure, sign_claims(claims, issuers[0]))
    assert (get_status_and_code(response), "jti: Field required" in response.text) == (
        (403, "grant_malformed"),
        True,
    )


def test_a_request_that_is_refused_as_invalid_spends_no_grant(secure, grant):
    body = {"messages": [{"role": "user", "content": "Hi"}], "structured_outputs": {"regex": "("}}
    headers = {"X-Grant": grant(body=body)}
    for _ in range(2):
        response = secure.http.post("/v1/chat/completions", json=body, headers=headers)
        assert get_status_and_code(response) == (400, "invalid_request")


def test_a_large_integer_is_bound_exactly_and_old_grants_hold_only_where_they_did(secure, issuers):
    def get_status(version, signed, sent):
        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        claims = {"version": version, "condition": ALLOW, "jti": secrets.token_hex(8)}
        claims |= {"aud": secure.caller.info().audience, "exp": time.time() + 60}
        claims["request_sha256"] = hash_request(CHAT, chat | {"seed": signed}, version)
        token = sign_claims(claims, issuers[0])
        body = chat | {"seed": sent}
        return secure.http.post(CHAT, json=body, headers={"X-Grant": token}).status_code

    large = 1234567890123456789
    assert [get_status(3, large, large), get_status(3, large, large + 1)] == [200, 403]
    assert [get_status(2, 7, 7), get_status(2, large, large + 1), get_status(1, 7, 7)] == [
        200,
        403,
        403,
    ]
