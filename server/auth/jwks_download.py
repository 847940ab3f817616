"""Downloading an issuer's JWKS: OIDC discovery, redirects, TLS and the bearer token."""

import asyncio
import json
import re
import ssl
from pathlib import Path

import httpx

from logitgate.gate.protocol.wire import is_loopback
from logitgate.server.config import IssuerConfig, is_safe_url

DISCOVERY_PATH = "/.well-known/openid-configuration"
MAX_REDIRECTS = 5
MAX_DOCUMENT_BYTES = 2**20
_BEARER_TOKEN = re.compile(rb"[!-~]+")


class JwksError(Exception):
    """A JWKS cannot be obtained. The message is the cause, and holds no credential."""


def create_tls_context(ca_file: Path | None) -> ssl.SSLContext:
    """Return a context that trusts only `ca_file`, or the system's CAs if it is None."""
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise JwksError(f"cannot read ca_file {ca_file}: {error}") from error
    # Python 3.13 and later set this flag, which rejects certificates without key identifiers, as
    # older Kubernetes clusters issue them. The chain, dates and host name are still verified.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def read_bearer_token(path: Path | None) -> str | None:
    """Return the token in `path`, or None if no file is configured."""
    if path is None:
        return None
    try:
        token = path.read_bytes().strip()
    except OSError as error:
        raise JwksError(f"cannot read bearer_token_file {path}: {error.strerror}") from error
    if not _BEARER_TOKEN.fullmatch(token):
        raise JwksError(f"bearer_token_file {path} must hold one token of printable ASCII")
    return token.decode()


async def download_jwks(config: IssuerConfig) -> bytes:
    """Return the document at `config.jwks`, or at the `jwks_uri` that discovery gives."""
    # Kubernetes rotates both files, so each download reads them again.
    tls = await asyncio.to_thread(create_tls_context, config.ca_file)
    token = await asyncio.to_thread(read_bearer_token, config.bearer_token_file)
    if config.jwks:
        document, _ = await _fetch_document(httpx.URL(config.jwks), tls, token)
        return document

    discovery_url = httpx.URL(config.issuer.rstrip("/") + DISCOVERY_PATH)
    metadata, stayed_on_origin = await _fetch_document(discovery_url, tls, token)
    jwks_url = _parse_jwks_url(metadata, config.issuer)
    _require_secure_target(discovery_url, jwks_url)
    # Kubernetes names its API server by IP address in `jwks_uri`. That is another origin, which
    # gets the token only if it must present a certificate from `ca_file`.
    has_pinned_ca = config.ca_file is not None and jwks_url.scheme == "https"
    may_send_token = stayed_on_origin and (
        has_pinned_ca or _is_same_origin(discovery_url, jwks_url)
    )
    document, _ = await _fetch_document(jwks_url, tls, token if may_send_token else None)
    return document


def _parse_jwks_url(metadata: bytes, issuer: str) -> httpx.URL:
    try:
        fields = json.loads(metadata)
        named_issuer, jwks_url = fields["issuer"], httpx.URL(fields["jwks_uri"])
    except (ValueError, TypeError, KeyError, RecursionError, httpx.InvalidURL) as error:
        raise JwksError("the discovery document is not JSON with issuer and jwks_uri") from error
    if named_issuer != issuer:
        raise JwksError(f"the discovery document's issuer is {named_issuer!r:.200}, not {issuer!r}")
    return jwks_url


async def _fetch_document(
    url: httpx.URL, tls: ssl.SSLContext, token: str | None
) -> tuple[bytes, bool]:
    """Follow redirects from `url`. Return the body, and whether all stayed on its origin.

    `token` is sent until the first redirect to another origin.
    """
    stayed_on_origin = True
    for _ in range(MAX_REDIRECTS + 1):
        result = await _send_request(url, tls, token if stayed_on_origin else None)
        if isinstance(result, bytes):
            return result, stayed_on_origin
        _require_secure_target(url, result)
        stayed_on_origin = stayed_on_origin and _is_same_origin(url, result)
        url = result
    raise JwksError(f"more than {MAX_REDIRECTS} redirects, the last to {_redact_url(url)}")


async def _send_request(
    url: httpx.URL, tls: ssl.SSLContext, token: str | None
) -> bytes | httpx.URL:
    """Send one GET. Return its body, or the URL to which it redirects."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        async with (
            httpx.AsyncClient(verify=tls, trust_env=not is_loopback(url.host)) as client,
            client.stream("GET", url, headers=headers) as response,
        ):
            if response.next_request:
                return response.next_request.url
            if not response.is_success:
                credential = "with" if token else "without"
                raise JwksError(
                    f"GET {_redact_url(url)} {credential} a token from bearer_token_file "
                    f"returned HTTP {response.status_code}"
                )
            return await _read_body(response)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise JwksError(f"GET {_redact_url(url)} failed: {error!r}") from error


async def _read_body(response: httpx.Response) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > MAX_DOCUMENT_BYTES:
            raise JwksError(f"{_redact_url(response.url)} exceeds {MAX_DOCUMENT_BYTES} bytes")
    return bytes(body)


def _require_secure_target(source: httpx.URL, target: httpx.URL) -> None:
    """Only https may follow https. Plain http may go from loopback to loopback."""
    is_downgrade = source.scheme == "https" and target.scheme != "https"
    if is_downgrade or not is_safe_url(str(target)):
        raise JwksError(
            f"{_redact_url(source)} points to {_redact_url(target)}, which is not https"
        )


def _is_same_origin(first: httpx.URL, second: httpx.URL) -> bool:
    return (first.scheme, first.host, first.port) == (second.scheme, second.host, second.port)


def _redact_url(url: httpx.URL) -> str:
    """Remove the parts that may hold a credential."""
    return str(url.copy_with(userinfo=b"", query=None, fragment=None))
