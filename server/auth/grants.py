"""Resolution of a request's condition from its header, its body or a signed grant."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import ValidationError

from logitgate.gate.answer import condition
from logitgate.gate.errors import ConditionError
from logitgate.gate.protocol import hashing
from logitgate.gate.protocol.errors import ErrorCode, RequestError
from logitgate.gate.protocol.grants import Grant
from logitgate.gate.protocol.keys import get_key_id
from logitgate.gate.protocol.wire import ConditionMode
from logitgate.server.auth.tokens import CLOCK_SKEW_SECONDS
from logitgate.server.errors import format_validation_errors
from logitgate.server.request_context import RequestContext

GRANT_ERROR_MESSAGES: dict[ErrorCode, str] = {
    "grant_missing": "This host needs a signed grant in the X-Grant header.",
    "grant_malformed": "X-Grant must be one JWT with the claims that `logitgate grant` writes.",
    "grant_algorithm": "The grant's `alg` must be EdDSA.",
    "grant_unknown_key": "The grant's key is not among this server's grant_keys.",
    "grant_bad_signature": "The grant's signature does not match its contents.",
    "grant_expired": "The grant's `exp` has passed. Ask for a new one.",
    "grant_wrong_audience": "The grant's `aud` is not this server's. GET /info gives it.",
    "grant_wrong_request": "The grant's `request_sha256` does not match this body and route.",
    "grant_reused": "The grant has been used. Each grant is valid for one request.",
    "grant_revoked": "The grant has been revoked.",
}


class GrantError(RequestError):
    """A request error for a missing or invalid grant."""

    def __init__(self, code: ErrorCode, grant: Grant | None = None, detail: str = "") -> None:
        """Pass `grant` only after its signature is verified, since the audit log records it."""
        super().__init__(code, f"{GRANT_ERROR_MESSAGES[code]} {detail}".strip())
        self.grant = grant


@dataclass(frozen=True)
class Permission:
    """The digits of a request's condition and its verified grant. Either may be absent."""

    digits: tuple[int, ...] | None = None
    grant: Grant | None = None


@dataclass(frozen=True)
class PermissionInputs:
    """The unverified conditions and grants that a request contains."""

    header_conditions: Sequence[str] = ()
    body_condition: str | None = None
    grants: Sequence[str] = ()


class GrantVerifier:
    """Verifies grants against the public keys in `grant_keys`."""

    def __init__(self, keys: Iterable[Ed25519PublicKey]) -> None:
        self._keys = {get_key_id(key): jwt.Key.load(key, "EdDSA") for key in keys}

    def resolve_permission(
        self, context: RequestContext, mode: ConditionMode, inputs: PermissionInputs, audience: str
    ) -> Permission:
        """Validate `inputs` for `mode`. The grant is spent later, once the request is queued."""
        if len(inputs.header_conditions) > 1:
            raise RequestError("repeated_condition", "Send the X-Condition header once.")
        if len(inputs.grants) > 1:
            raise GrantError("grant_malformed")
        grant = self._verify_grant(context, inputs.grants[0], audience) if inputs.grants else None
        if mode == "signed" and not grant:
            raise GrantError("grant_missing")

        condition_texts = (
            *inputs.header_conditions,
            inputs.body_condition,
            grant.condition if grant else None,
        )
        try:
            conditions = {
                condition.parse_condition(text) for text in condition_texts if text is not None
            }
        except ConditionError as error:
            raise RequestError("invalid_condition", str(error)) from error
        if len(conditions) > 1:
            message = "The conditions in the header, the body and the grant disagree. Send one."
            raise RequestError("conflicting_condition", message)
        if mode == "required" and not conditions:
            raise RequestError("condition_required", "This host needs a condition in X-Condition.")
        return Permission(next(iter(conditions), None), grant)

    def _verify_grant(self, context: RequestContext, token: str, audience: str) -> Grant:
        try:
            grant = Grant.model_validate(self._decode_claims(token))
        except ValidationError as error:
            detail = format_validation_errors(error.errors())
            raise GrantError("grant_malformed", detail=f"{detail}.") from None
        except jwt.InvalidTokenError as error:
            raise GrantError("grant_malformed", detail=f"{error}.") from None
        if grant.exp < time.time() - CLOCK_SKEW_SECONDS:
            raise GrantError("grant_expired", grant)
        if grant.aud != audience:
            raise GrantError("grant_wrong_audience", grant)
        if grant.version == 2 and hashing.has_large_integer(context.body):
            detail = "Only a version 3 grant binds a number beyond 2^53."
            raise GrantError("grant_wrong_request", grant, detail)
        if grant.request_sha256 != context.request_sha256:
            raise GrantError("grant_wrong_request", grant)
        return grant

    def _decode_claims(self, token: str) -> dict[str, Any]:
        """Verify the signature with the key named by `kid`, or with each key if none is."""
        header = jwt.get_unverified_header(token)
        if header.get("alg") != "EdDSA":
            raise GrantError("grant_algorithm")
        named_key = self._keys.get(header.get("kid", ""))
        candidate_keys = [named_key] if named_key else list(self._keys.values())
        for key in candidate_keys:
            try:
                # Expiry and audience are checked later, so that their errors carry the grant.
                return jwt.decode(
                    token,
                    key,
                    ["EdDSA"],
                    {"verify_exp": False, "verify_aud": False},
                    leeway=CLOCK_SKEW_SECONDS,
                )
            except jwt.InvalidSignatureError:
                continue
        raise GrantError("grant_bad_signature" if named_key else "grant_unknown_key")
