"""Fetching an issuer's keys from providers on loopback."""

import asyncio
import ssl
import subprocess

import pytest

from logitgate.gate.protocol.errors import RequestError
from logitgate.server.auth import jwks, jwks_download
from logitgate.server.auth.tokens import TokenVerifier
from logitgate.server.config import IssuerConfig
from logitgate.server.errors import ConfigError
from tests.support.provider import IdentityProvider
from tests.support.servers import create_tls_certificate, require_program

SECRET = "the-service-accounts-token"


@pytest.fixture
def token_file(tmp_path):
    path = tmp_path / "token"
    path.write_text(f"{SECRET}\n")
    return path


def create_server_context(cert, key):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)
    return context


def create_verifier(provider, **fields):
    return TokenVerifier([IssuerConfig(**provider.config | fields)])


def get_subject(verifier, token):
    return asyncio.run(verifier.identify_caller(token)).subject


def get_logged_cause(verifier, token, caplog):
    with pytest.raises(RequestError) as raised:
        get_subject(verifier, token)
    assert raised.value.code == "issuer_unavailable"
    cause = caplog.records[-1].cause
    assert SECRET not in cause
    return cause


def test_a_rotated_bearer_token_is_read_at_each_fetch(token_file, monkeypatch, caplog):
    monkeypatch.setattr(jwks, "RETRY_SECONDS", 0)
    with IdentityProvider() as provider:
        verifier = create_verifier(provider, bearer_token_file=token_file)
        provider.required_token = SECRET
        assert get_subject(verifier, provider.create_token()) == "ann"
        provider.rotate_keys()
        provider.required_token = "rotated"
        assert "HTTP 401" in get_logged_cause(verifier, provider.create_token(), caplog)
        token_file.write_text(f"{SECRET}\nsecond line")
        assert "one token" in get_logged_cause(verifier, provider.create_token(), caplog)
        token_file.write_text("rotated")
        assert get_subject(verifier, provider.create_token()) == "ann"
        with pytest.raises(ConfigError, match="cannot read bearer_token_file"):
            create_verifier(provider, bearer_token_file=token_file.with_name("missing"))


def test_redirects_are_followed_and_the_token_stays_on_its_origin(token_file):
    with IdentityProvider() as provider, IdentityProvider() as other:
        provider.redirects = {"/jwks": "/moved", "/moved": f"{other.origin}/jwks"}
        other.redirects = {"/jwks": f"{provider.origin}/back"}
        verifier = create_verifier(provider, bearer_token_file=token_file)
        assert get_subject(verifier, provider.create_token()) == "ann"
    assert provider.authorizations == [f"Bearer {SECRET}"] * 2 + [None]
    assert other.authorizations == [None]


def test_neither_a_redirect_nor_discovery_downgrades_to_http(tmp_path, caplog):
    cert, key = create_tls_certificate(tmp_path)
    with (
        IdentityProvider(create_server_context(cert, key)) as provider,
        IdentityProvider() as plain,
    ):
        target = f"{plain.origin}/jwks?signature={SECRET}"
        provider.redirects["/jwks"] = provider.metadata["jwks_uri"] = target
        for fields in ({}, {"issuer": provider.metadata["issuer"], "jwks": None}):
            verifier = create_verifier(provider, ca_file=cert, **fields)
            token = plain.create_token(iss=(provider.config | fields)["issuer"])
            assert "is not https" in get_logged_cause(verifier, token, caplog)
    assert plain.fetch_count == 0


@pytest.mark.parametrize("has_ca_file", [True, False])
def test_a_jwks_uri_on_another_origin_gets_the_token_only_under_ca_file(
    tmp_path, token_file, monkeypatch, has_ca_file
):
    cert, key = create_tls_certificate(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    tls = create_server_context(cert, key)
    with IdentityProvider(tls) as provider, IdentityProvider(tls) as other:
        issuer = provider.metadata["issuer"]
        provider.metadata["jwks_uri"] = f"{other.origin}/jwks"
        fields = {"bearer_token_file": token_file, "ca_file": cert if has_ca_file else None}
        verifier = create_verifier(provider, issuer=issuer, jwks=None, **fields)
        assert get_subject(verifier, other.create_token(iss=issuer)) == "ann"
    assert other.authorizations == [f"Bearer {SECRET}" if has_ca_file else None]


def test_a_ca_without_key_identifiers_is_trusted_and_no_other_is(tmp_path, caplog):
    request = "req -x509 -newkey rsa:2048 -nodes -config /dev/null"
    request += " -addext subjectKeyIdentifier=none -addext authorityKeyIdentifier=none"
    for options in (
        "-subj /CN=ca -addext basicConstraints=critical,CA:TRUE -out ca.crt -keyout ca.key",
        "-subj /CN=api -addext subjectAltName=IP:127.0.0.1 -CA ca.crt -CAkey ca.key"
        " -out api.crt -keyout api.key",
    ):
        command = [require_program("openssl"), *request.split(), *options.split()]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    unrelated_ca, _ = create_tls_certificate(tmp_path)
    tls = create_server_context(tmp_path / "api.crt", tmp_path / "api.key")
    with IdentityProvider(tls) as provider:
        token = provider.create_token()
        assert get_subject(create_verifier(provider, ca_file=tmp_path / "ca.crt"), token) == "ann"
        verifier = create_verifier(provider, ca_file=unrelated_ca)
        assert "CERTIFICATE_VERIFY_FAILED" in get_logged_cause(verifier, token, caplog)


def test_each_failed_fetch_logs_its_cause(monkeypatch, caplog):
    with IdentityProvider() as provider:

        def get_cause(**fields):
            verifier = create_verifier(provider, **fields)
            return get_logged_cause(verifier, provider.create_token(), caplog)

        provider.redirects["/loop"] = "/loop"
        assert "more than 5 redirects" in get_cause(jwks=f"{provider.origin}/loop")
        assert "no usable key" in get_cause(jwks=provider.origin + jwks_download.DISCOVERY_PATH)
        monkeypatch.setattr(jwks_download, "MAX_DOCUMENT_BYTES", 100)
        assert "exceeds 100 bytes" in get_cause()
        monkeypatch.setattr(jwks, "FETCH_TIMEOUT_SECONDS", 0.2)
        provider.answering.clear()
        assert "within 0.2 seconds" in get_cause()
