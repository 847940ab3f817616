import asyncio
import base64
import json
import ssl
import time

import pytest
from joserfc import jwk

from logitgate.gate.protocol.errors import RequestError
from logitgate.server.auth import jwks, tokens
from logitgate.server.auth.callers import Authenticator
from logitgate.server.auth.limits import RateLimiter
from logitgate.server.config import Config, IssuerConfig, RateLimitConfig
from logitgate.server.engine.queue import FairCapacity, FairQueue
from logitgate.server.request_context import Caller
from tests.support.provider import IdentityProvider
from tests.support.servers import create_tls_certificate

pytestmark = pytest.mark.filterwarnings("ignore:EdDSA is deprecated")


@pytest.fixture
def provider():
    with IdentityProvider() as provider:
        yield provider


def create_verifier(provider, **fields):
    return tokens.TokenVerifier([IssuerConfig(**provider.config | fields)])


@pytest.mark.parametrize("algorithm", tokens.ALGORITHMS)
def test_another_librarys_tokens_are_accepted_from_a_url_or_a_file(provider, algorithm, tmp_path):
    file = tmp_path / "jwks.json"
    file.write_text(provider.jwks)
    token = provider.create_token(algorithm, aud=["other", "chat"], level=3, nbf=time.time() + 10)
    for verifier in (create_verifier(provider), create_verifier(provider, jwks=str(file))):
        caller = asyncio.run(verifier.identify_caller(token))
        assert (caller.subject, caller.claims["level"], caller.role) == ("ann", 3, "caller")


def create_unsigned_token(provider):
    header = base64.urlsafe_b64encode(json.dumps({"alg": "none"}).encode()).decode().rstrip("=")
    return f"{header}.{provider.create_token().split('.')[1]}."


INVALID_TOKENS = {
    "expired": lambda p: p.create_token(exp=time.time() - 60),
    '"exp" claim': lambda p: p.create_token(exp=None),
    "not yet valid": lambda p: p.create_token(nbf=time.time() + 600),
    "Audience": lambda p: p.create_token(aud="other"),
    '"aud" claim': lambda p: p.create_token(aud=None),
    "`iss`": lambda p: p.create_token(iss="https://other.example.com"),
    "`sub` is too long": lambda p: p.create_token(sub="a" * 600),
    "`sub` must be a non-blank": lambda p: p.create_token(sub=None),
    "set the issuer's subject_claim": lambda p: p.create_token(sub=""),
    "a NUL": lambda p: p.create_token(sub="ann\0"),
    "a lone surrogate": lambda p: p.create_token(sub="ann\ud800"),
    "`alg` must be": create_unsigned_token,
    "one of RS256": lambda p: p.create_token("HS256", jwk.OctKey.import_key(p.jwks[:64])),
    "none of the issuer's keys": lambda p: p.create_token("ES256", jwk.ECKey.generate_key("P-256")),
}


@pytest.mark.parametrize("cause", INVALID_TOKENS)
def test_a_bad_token_is_refused_by_cause(provider, cause):
    with pytest.raises(RequestError, match=cause) as refused:
        asyncio.run(create_verifier(provider).identify_caller(INVALID_TOKENS[cause](provider)))
    assert refused.value.code == "unauthorized"


def test_rotated_keys_are_fetched_but_unknown_ones_cannot_flood_the_provider(provider, monkeypatch):
    async def run_scenario():
        verifier, old = create_verifier(provider), provider.create_token()
        await asyncio.gather(*(verifier.identify_caller(old) for _ in range(20)))
        provider.rotate_keys()
        with pytest.raises(RequestError):
            await verifier.identify_caller(provider.create_token())
        assert provider.fetch_count == 1
        monkeypatch.setattr(jwks, "RETRY_SECONDS", 0)
        await verifier.identify_caller(provider.create_token())
        with pytest.raises(RequestError, match="none of the issuer's keys"):
            await verifier.identify_caller(old)

    asyncio.run(run_scenario())


def test_a_reload_keeps_the_keys_that_were_fetched(provider):
    async def run_scenario():
        before = create_verifier(provider)
        await before.identify_caller(provider.create_token())
        await tokens.TokenVerifier([IssuerConfig(**provider.config)], before).identify_caller(
            provider.create_token()
        )

    asyncio.run(run_scenario())
    assert provider.fetch_count == 1


def test_a_hanging_provider_fails_closed_and_holds_up_no_known_key(provider, monkeypatch):
    async def run_scenario():
        verifier, known = create_verifier(provider), provider.create_token()
        await verifier.identify_caller(known)
        provider.answering.clear()
        provider.rotate_keys()
        monkeypatch.setattr(jwks, "RETRY_SECONDS", 0)
        monkeypatch.setattr(jwks, "FETCH_TIMEOUT_SECONDS", 0.5)
        unknown_key_task = asyncio.create_task(verifier.identify_caller(provider.create_token()))
        await asyncio.sleep(0)
        assert ((await verifier.identify_caller(known)).subject, unknown_key_task.done()) == (
            "ann",
            False,
        )
        with pytest.raises(RequestError, match="cannot be fetched"):
            await unknown_key_task
        monkeypatch.setattr(jwks, "MAX_KEY_AGE_SECONDS", 0)
        with pytest.raises(RequestError, match="cannot be fetched"):
            await verifier.identify_caller(known)

    asyncio.run(run_scenario())


def test_a_rate_allows_a_minutes_burst_and_then_refills_evenly(monkeypatch):
    limits, now = RateLimiter(), [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])

    def get_retry_after(subject="ann"):
        try:
            with limits.admit_request(
                Caller("a", subject=subject, limits=RateLimitConfig(requests_per_minute=6))
            ):
                return 0
        except RequestError as error:
            return error.retry_after

    assert [get_retry_after() for _ in range(8)] + [get_retry_after("bo")] == [0] * 6 + [10, 10, 0]
    now[0] = 10
    assert [get_retry_after(), get_retry_after()] == [0, 10]


def test_the_last_eighth_of_a_queue_is_for_other_callers():
    for fair, expected_total in ((True, 56), (False, 64)):
        capacity = FairCapacity(64, lambda fair=fair: fair)
        while capacity.has_capacity("hog"):
            capacity.add_usage("hog", 1)
        assert (capacity.total, capacity.has_capacity("other")) == (expected_total, fair)


def test_a_freed_slot_goes_to_whoever_holds_fewest_and_cancellations_lose_none():
    async def run_scenario():
        queue, admitted = FairQueue(2, lambda: True), []

        async def hold_slot(owner):
            async with queue.acquire_slot(owner):
                admitted.append(owner)
                await asyncio.Future()

        tasks = [asyncio.create_task(hold_slot(owner)) for owner in "aaaab"]
        for cancelled_indexes in ([], [2, 0], [1], [3, 4]):
            for index in cancelled_indexes:
                tasks[index].cancel()
            await asyncio.sleep(0.01)
        async with (
            asyncio.timeout(5),
            queue.acquire_slot("c") as first,
            queue.acquire_slot("c") as second,
        ):
            return admitted, second > first

    assert asyncio.run(run_scenario()) == (list("aaba"), True)


def test_keys_are_discovered_over_tls_with_a_named_or_the_systems_authority(tmp_path, monkeypatch):
    cert, key = create_tls_certificate(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cert, key)
    with IdentityProvider(tls) as provider:
        issuer = provider.metadata["issuer"]

        def get_subject(**fields):
            verifier = create_verifier(provider, issuer=issuer, jwks=None, **fields)
            return asyncio.run(verifier.identify_caller(provider.create_token(iss=issuer))).subject

        with pytest.raises(RequestError, match="cannot be fetched"):
            get_subject()
        assert get_subject(ca_file=cert) == "ann"
        monkeypatch.setenv("SSL_CERT_FILE", str(cert))
        assert get_subject() == "ann"
        provider.metadata["issuer"] = "https://other.example.com"
        with pytest.raises(RequestError, match="cannot be fetched"):
            get_subject()


@pytest.mark.parametrize(
    ("setting", "access", "identity"),
    [
        ({"typ": "at+jwt"}, {"header": {"typ": "application/at+JWT"}}, {"header": {"typ": "JWT"}}),
        ({"require": {"typ": "Bearer"}}, {"typ": "Bearer"}, {"typ": "ID"}),
        ({"require": {"scp": "chat"}}, {"scp": "openid chat"}, {"scp": "chatter"}),
        ({"require": {"scp": "chat"}}, {"scp": ["chat"]}, {}),
    ],
)
def test_an_id_token_is_refused_where_an_access_token_is_meant(provider, setting, access, identity):
    assert asyncio.run(
        create_verifier(provider, **setting).identify_caller(provider.create_token(**access))
    )
    with pytest.raises(RequestError, match="must"):
        asyncio.run(
            create_verifier(provider, **setting).identify_caller(provider.create_token(**identity))
        )


def test_a_caller_whose_bucket_is_full_again_is_evicted(monkeypatch):
    limits, rated = RateLimiter(1), RateLimitConfig(requests_per_minute=60)
    for now, subject in ((0.0, "ann"), (5.0, "bob")):
        monkeypatch.setattr("time.monotonic", lambda now=now: now)
        with limits.admit_request(Caller("staff", subject=subject, limits=rated)):
            pass
    assert list(limits._bucket_full_at) == ["staff\nbob"]


def test_subject_claim_names_the_claim_that_separates_callers(provider):
    verifier = create_verifier(provider, subject_claim="uid")

    def identify_caller(**claims):
        return asyncio.run(verifier.identify_caller(provider.create_token(**claims)))

    callers = [identify_caller(uid="bo"), identify_caller(sub=None, uid=7)]
    assert [caller.subject for caller in callers] == ["bo", "7"]
    assert callers[0].identity != callers[1].identity
    for value in (None, "", " ", True, 1.5, ["bo"], {"id": "bo"}):
        with pytest.raises(RequestError, match="`uid` must be"):
            identify_caller(uid=value)


def test_issuers_with_one_name_do_not_share_an_identity(provider):
    issuers = ["https://a.example.com", "https://b.example.com"]
    verifier = tokens.TokenVerifier(
        [IssuerConfig(**provider.config | {"issuer": url, "name": "staff"}) for url in issuers]
    )
    first, second = (
        asyncio.run(verifier.identify_caller(provider.create_token(iss=url))) for url in issuers
    )
    assert (first.name, first.subject) == (second.name, second.subject)
    assert first.identity != second.identity


def create_config(directory, **settings):
    hosts = {"a": {"kind": "answer", "model": "m"}}
    return Config(hosts=hosts, state_dir=directory, **settings)


def get_role(authenticator, key):
    try:
        return asyncio.run(authenticator.identify_caller(key)).role
    except RequestError:
        return None


def test_a_refused_config_revokes_missing_keys_and_grants_nothing(tmp_path):
    kept, dropped, added, moved, named, old_audit, new_audit = (letter * 16 for letter in "abcdefg")
    before = create_config(
        tmp_path,
        api_keys=[kept, dropped],
        callers={"ann": {"key": moved}, "bo": {"key": named}},
        audit_key=old_audit,
    )
    after = create_config(
        tmp_path,
        api_keys=[kept, added, moved],
        callers={"bo": {"key": named, "role": "auditor"}},
        audit_key=new_audit,
    )
    original = Authenticator(before, b"")
    remaining = original.revoke_missing(after)
    expected = dict.fromkeys([dropped, added, moved, old_audit])
    expected |= {kept: "caller", named: "caller", new_audit: "auditor"}
    assert {key: get_role(remaining, key) for key in expected} == expected
    assert get_role(original, dropped) == "caller"
    locked = original.revoke_missing(create_config(tmp_path))
    assert [get_role(locked, key) for key in ("", kept, old_audit)] == [None] * 3
    assert get_role(original.revoke_missing(create_config(tmp_path, audit_key=kept)), kept) is None


def test_an_empty_key_file_revokes_its_keys_and_an_unreadable_one_keeps_them(tmp_path, provider):
    key_file, jwks_file = tmp_path / "api.keys", tmp_path / "jwks.json"
    key_file.write_text("k" * 16)
    jwks_file.write_text(provider.jwks)
    issuer = provider.config | {"jwks": str(jwks_file)}
    config = create_config(tmp_path, api_keys_file=key_file, issuers=[issuer])
    original = Authenticator(config, b"")
    keys = ["k" * 16, provider.create_token(), (tmp_path / "audit.key").read_text().strip()]

    def get_roles(config):
        return [get_role(original.revoke_missing(config), key) for key in keys]

    assert get_roles(config) == ["caller", "caller", "auditor"]
    assert get_roles(create_config(tmp_path)) == [None, None, "auditor"]
    key_file.write_text("")
    provider.rotate_keys()
    jwks_file.write_text(provider.jwks)
    assert get_roles(config) == [None, None, "auditor"]
    key_file.unlink()
    jwks_file.unlink()
    assert get_roles(config) == ["caller", "caller", "auditor"]
