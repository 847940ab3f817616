"""The bodies of the `/approvals` routes and of the webhook, and the webhook's signature."""

import time
from collections.abc import Mapping
from typing import Literal

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import BaseModel, Field, JsonValue

from logitgate.gate.protocol import keys
from logitgate.gate.protocol.wire import StrictModel

MAX_NOTE_LENGTH = 2000
WEBHOOK_TOLERANCE_SECONDS = 300
_SIGNATURE_PREFIX = "v1a,"

ApprovalStatus = Literal["pending", "approved", "rejected", "consumed"]


class Approval(BaseModel):
    """A tool call that a person is asked about. Times are Unix time, in seconds."""

    id: str
    host: str
    tool: str
    args: JsonValue
    caller: str
    subject: str | None
    subject_verified: bool = Field(description="False for a subject from the request's `user`.")
    over_limit: bool = Field(description="Approving it lets the call exceed one of its limits.")
    created: int
    expires: int
    status: ApprovalStatus = Field(description="`consumed` is approved, and has released its call.")
    own_call: bool = Field(description="The reader's key or token made it, and cannot approve it.")
    approver: str | None = Field(description="The name of the key or issuer that decided.")
    approver_subject: str | None
    decided: int | None
    note: str | None


class ApprovalList(BaseModel):
    """The response of `GET /approvals`, oldest first."""

    approvals: list[Approval]


class ApprovalAnswer(StrictModel):
    """The body of `POST /approvals/{id}`."""

    approve: bool
    note: str | None = Field(
        default=None, max_length=MAX_NOTE_LENGTH, description="The model reads a rejection's note."
    )


class ApprovalEvent(BaseModel):
    """The body of the webhook."""

    type: Literal["approval.requested"] = "approval.requested"
    data: Approval


def sign_webhook(message_id: str, body: bytes, key: Ed25519PrivateKey) -> dict[str, str]:
    """Return the headers of a delivery, in the asymmetric scheme of Standard Webhooks."""
    timestamp = str(int(time.time()))
    signature = keys.sign_message(_encode_signed_content(message_id, timestamp, body), key)
    return {
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": _SIGNATURE_PREFIX + signature,
    }


def verify_webhook(headers: Mapping[str, str], body: bytes, key: Ed25519PublicKey) -> bool:
    """Return whether `key` signed this delivery within `WEBHOOK_TOLERANCE_SECONDS` of now."""
    values = {name.lower(): value for name, value in headers.items()}
    try:
        timestamp = values["webhook-timestamp"]
        age = time.time() - int(timestamp)
        content = _encode_signed_content(values["webhook-id"], timestamp, body)
        signature = values["webhook-signature"].removeprefix(_SIGNATURE_PREFIX)
    except (KeyError, OverflowError, ValueError):
        return False
    return abs(age) <= WEBHOOK_TOLERANCE_SECONDS and keys.verify_message(signature, content, key)


def _encode_signed_content(message_id: str, timestamp: str, body: bytes) -> bytes:
    return f"{message_id}.{timestamp}.".encode() + body
