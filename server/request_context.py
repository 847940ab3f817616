"""The state of one HTTP request. `RequestMiddleware` creates it, and later logs and counts it."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.grants import Grant
from logitgate.server.config import RateLimitConfig, Role


@dataclass(frozen=True)
class Caller:
    """The authenticated key or token that sent a request."""

    name: str
    role: Role = "caller"
    claims: Mapping[str, Any] = field(default_factory=dict)
    subject: str | None = None
    """A token's `sub`."""
    limits: RateLimitConfig = field(default_factory=RateLimitConfig)
    issuer: str | None = None
    """A token's `iss`. Two issuers may have the same `name`."""

    @property
    def identity(self) -> str:
        """The key of its limits and caches. Each subject of an issuer has its own."""
        return f"{self.issuer or self.name}\n{self.subject or ''}"

    @property
    def is_auditor(self) -> bool:
        return self.role == "auditor"


ANONYMOUS = Caller("anonymous")


class RequestSlot:
    """One unit of a host's or a caller's `max_requests`."""

    def __init__(self, has_capacity: Callable[[], bool], add_usage: Callable[[int], None]) -> None:
        self._has_capacity, self._add_usage = has_capacity, add_usage
        self._is_held = False

    def try_acquire(self) -> bool:
        """Take the slot if one is free, and return whether it is held."""
        if not self._is_held and self._has_capacity():
            self._is_held = True
            self._add_usage(1)
        return self._is_held

    def release(self) -> None:
        if self._is_held:
            self._is_held = False
            self._add_usage(-1)


@dataclass(eq=False)
class RequestContext:
    """One request's state, shared by the handlers, the receipt, the access log and the metrics."""

    route: str = ""
    caller: Caller = ANONYMOUS
    body: Any = None
    body_size: int | None = None
    """None until the whole body has been read."""
    request_sha256: str = ""
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    started: float = field(default_factory=time.monotonic)
    subject: str | None = None
    subject_verified: bool = False
    """Whether `subject` comes from a token or a grant."""
    end_users: tuple[str, ...] = ()
    """The body's `user` and the grant's `sub`. Retained text is indexed by them too."""
    trace_id: str | None = None
    host: str = "none"
    policy_sha256: str | None = None
    decision: str = "none"
    outcome: str = "cancelled"
    """`ok`, `edit_failed`, `cancelled`, or an error's code."""
    task: asyncio.Task[None] | None = None
    interrupted: bool = False
    interruption: RequestError | None = None
    deadline: float = math.inf
    """The value of `time.monotonic()` at which `request_timeout` interrupts the request."""
    slots: list[RequestSlot] = field(default_factory=list)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def release_slots(self) -> None:
        """Stop counting toward `max_requests`, for a wait that uses no engine."""
        for slot in self.slots:
            slot.release()

    def reacquire_slots(self) -> bool:
        """Return whether the request holds all its slots again."""
        return all(slot.try_acquire() for slot in self.slots)

    def set_end_user(self, user: str | None) -> None:
        """Record the body's unverified `user`. It is the subject only if there is no other."""
        self.subject = self.subject or user
        self._add_end_user(user)

    def interrupt(self, reason: RequestError | None = None) -> None:
        """Cancel the request's task. `reason` is None if the caller has disconnected."""
        if self.task and not self.interrupted and self.task.cancel():
            self.interrupted, self.interruption = True, reason

    def set_subject(self, grant: Grant | None) -> None:
        """Prefer the token's subject, then that of `grant`, then the body's unverified one."""
        grant_subject = grant.sub if grant else None
        self.subject = self.caller.subject or grant_subject or self.subject
        self.subject_verified = bool(self.caller.subject or grant_subject)
        self._add_end_user(grant_subject)

    def build_receipt_fields(self) -> dict[str, Any]:
        """Return the fields that every receipt has."""
        return {
            "id": self.id,
            "created": int(time.time()),
            "host": self.host,
            "route": self.route,
            "caller": self.caller.name,
            "subject": self.subject,
            "trace_id": self.trace_id,
            "policy_sha256": self.policy_sha256,
            "request_sha256": self.request_sha256,
        }

    def _add_end_user(self, name: str | None) -> None:
        if name and name not in self.end_users:
            self.end_users += (name,)
