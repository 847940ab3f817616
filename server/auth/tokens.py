"""Verification of bearer tokens (JWTs) from an identity provider."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jwt

from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.wire import MAX_SUBJECT_LENGTH
from logitgate.server.auth.jwks import RSA_ALGORITHMS, JwksCache
from logitgate.server.config import IssuerConfig
from logitgate.server.errors import ConfigError
from logitgate.server.request_context import Caller

ALGORITHMS = (*RSA_ALGORITHMS, "ES256", "ES384", "ES512", "EdDSA")
CLOCK_SKEW_SECONDS = 30
_UNSTORABLE_CHARACTER = re.compile("[\0\ud800-\udfff]")


class TokenVerifier:
    """Verifies a JWT against the configured issuers, and returns its caller."""

    def __init__(self, configs: Sequence[IssuerConfig], previous: Self | None = None) -> None:
        """Keep the keys that `previous` fetched, so that a reload sends no request."""
        self._caches: dict[str, JwksCache] = {}
        for config in configs:
            if config.issuer in self._caches:
                raise ConfigError(
                    f"The issuer {config.issuer} is listed twice. "
                    "Give it one entry, with all its audiences."
                )
            cache = JwksCache(config)
            if previous and config.issuer in previous._caches:
                cache.inherit_keys(previous._caches[config.issuer])
            self._caches[config.issuer] = cache

    def revoke_missing(self, configs: Sequence[IssuerConfig]) -> Self:
        """Return a copy without the issuers that `configs` lacks, or their JWKS files' old keys."""
        remaining = type(self)([])
        for config in configs:
            current = self._caches.get(config.issuer)
            cache = current.reread_file(config.jwks) if current else None
            if cache:
                remaining._caches[config.issuer] = cache
        return remaining

    def __bool__(self) -> bool:
        return bool(self._caches)

    async def identify_caller(self, token: str) -> Caller:
        """Return the caller of `token`, or raise `unauthorized` or `issuer_unavailable`."""
        try:
            return await self._verify_token(token)
        except jwt.PyJWTError as error:
            raise RequestError("unauthorized", f"The bearer token is not valid: {error}.") from None

    async def _verify_token(self, token: str) -> Caller:
        unverified = jwt.decode_complete(token, options={"verify_signature": False})
        header = unverified["header"]
        issuer = unverified["payload"].get("iss")
        if not isinstance(issuer, str) or issuer not in self._caches:
            raise jwt.InvalidIssuerError("its `iss` is not among this server's issuers")
        algorithm = header.get("alg")
        if algorithm not in ALGORITHMS:
            raise jwt.InvalidAlgorithmError(f"its `alg` must be one of {', '.join(ALGORITHMS)}")
        cache = self._caches[issuer]
        config = cache.config
        for key in await cache.get_candidate_keys(header.get("kid"), algorithm):
            try:
                claims = jwt.decode(
                    token,
                    key,
                    [algorithm],
                    {"require": ["exp"]},
                    audience=config.audience,
                    leeway=CLOCK_SKEW_SECONDS,
                )
            except jwt.InvalidSignatureError:
                continue
            _require_access_token(config, header, claims)
            subject = _get_subject(claims, config.subject_claim)
            return Caller(config.name or issuer, "caller", claims, subject, config, issuer)
        raise jwt.InvalidSignatureError("none of the issuer's keys has signed it")


def _get_subject(claims: Mapping[str, Any], claim_name: str) -> str:
    """Return the subject, which selects the caller's prefix cache and rate limit."""
    value = claims.get(claim_name)
    subject = str(value) if type(value) is int else value
    if not isinstance(subject, str) or not subject.strip():
        raise jwt.InvalidTokenError(
            f"its `{claim_name}` must be a non-blank string or an integer. "
            "To identify callers by another claim, set the issuer's subject_claim"
        )
    if len(subject) > MAX_SUBJECT_LENGTH:
        raise jwt.InvalidTokenError(
            f"its `{claim_name}` is too long: the limit is {MAX_SUBJECT_LENGTH} characters"
        )
    if _UNSTORABLE_CHARACTER.search(subject):
        raise jwt.InvalidTokenError(f"its `{claim_name}` contains a NUL or a lone surrogate")
    return subject


def _require_access_token(
    config: IssuerConfig, header: Mapping[str, Any], claims: Mapping[str, Any]
) -> None:
    """Check `config.typ` and `config.require`, which reject ID tokens signed by the same key."""
    if config.typ and _normalize_media_type(header.get("typ")) != _normalize_media_type(config.typ):
        raise jwt.InvalidTokenError(f"its `typ` must be {config.typ}")
    for claim_name, expected in config.require.items():
        if not _contains_value(claims.get(claim_name), expected):
            raise jwt.InvalidTokenError(f"its `{claim_name}` must have {expected}")


def _normalize_media_type(media_type: object) -> str:
    return str(media_type).lower().removeprefix("application/")


def _contains_value(claim: object, expected: str) -> bool:
    """Return whether `claim` is `expected`, or has it in a list or a space-separated string."""
    if isinstance(claim, str):
        return expected == claim or expected in claim.split()
    return isinstance(claim, list) and expected in claim
