"""Adds grants to the requests of an SDK, which builds their bodies itself."""

import json
from collections.abc import Callable, Generator
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from logitgate.gate.protocol import wire
from logitgate.gate.protocol.grants import issue_grant

_ROUTES = (
    wire.CHAT_PATH, wire.COMPLETIONS_PATH, wire.RESPONSES_PATH, wire.MESSAGES_PATH,
    wire.GenerateRequest.path,
)  # fmt: skip


class GrantAuth(httpx.Auth):
    """An httpx auth that signs a new grant for the body of each attempt.

    `condition` is a condition, or a function that takes the JSON body and returns one.
    """

    requires_request_body = True

    def __init__(
        self,
        key: Ed25519PrivateKey,
        condition: str | Callable[[dict[str, Any]], str],
        *,
        audience: str,
        subject: str | None = None,
        ttl: int = 300,
    ) -> None:
        self._key = key
        self._condition = condition
        self._options: dict[str, Any] = {"audience": audience, "subject": subject, "ttl": ttl}

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response]:
        yield self(request)

    def __call__(self, request: httpx.Request) -> httpx.Request:
        """Add the grant. httpx2, which newer SDKs use, accepts a callable but no `httpx.Auth`."""
        # A proxy may serve the routes under a prefix.
        route = next((route for route in _ROUTES if request.url.path.endswith(route)), None)
        if route and request.method == "POST":
            body = json.loads(request.content)
            condition = (
                self._condition if isinstance(self._condition, str) else self._condition(body)
            )
            grant = issue_grant(self._key, condition, body, route=route, **self._options)
            request.headers["X-Grant"] = grant
        return request
