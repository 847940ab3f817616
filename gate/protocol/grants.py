"""Signed grants. The server holds only the public key."""

import secrets
import time
from collections.abc import Mapping
from typing import Any, Literal

import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import BaseModel, Field

from logitgate.gate.answer import condition as conditions
from logitgate.gate.protocol import hashing, wire
from logitgate.gate.protocol.keys import get_key_id


class Grant(BaseModel):
    """The claims of a signed, single-use permission for one request."""

    version: Literal[2, 3]
    condition: str
    request_sha256: str
    # One audience only: a grant for several logs could be spent in each.
    aud: str
    exp: float = Field(allow_inf_nan=False)
    jti: str = Field(min_length=1, max_length=256)
    sub: str | None = Field(None, max_length=wire.MAX_SUBJECT_LENGTH)


def issue_grant(
    key: Ed25519PrivateKey,
    condition: str,
    body: Mapping[str, Any],
    *,
    audience: str,
    ttl: int = 300,
    grant_id: str | None = None,
    subject: str | None = None,
    route: str | None = None,
) -> str:
    """Return a single-use token for exactly `body`. `/v1/messages` must be named as the `route`."""
    grant = Grant(
        version=3,
        condition=conditions.format_condition(conditions.parse_condition(condition)),
        request_sha256=hashing.hash_request(route or wire.infer_route(body), dict(body)),
        aud=audience,
        exp=time.time() + ttl,
        jti=grant_id or secrets.token_hex(16),
        sub=subject,
    )
    claims = grant.model_dump(exclude_none=True) | {"exp": int(grant.exp)}
    headers = {"kid": get_key_id(key.public_key())}
    return jwt.encode(claims, jwt.Key.load(key, "EdDSA"), "EdDSA", headers)
