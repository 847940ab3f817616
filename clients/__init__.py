"""HTTP client, evaluation, reports and receipt verification. Nothing here needs torch or vLLM."""

from logitgate.clients.batch import evaluate, evaluate_async
from logitgate.clients.client import AsyncClient, Client
from logitgate.clients.errors import APIError, TransportError
from logitgate.clients.grant_auth import GrantAuth
from logitgate.gate.errors import LogitgateError
from logitgate.gate.protocol import keys
from logitgate.gate.protocol.grants import issue_grant

__all__ = [
    "APIError",
    "AsyncClient",
    "Client",
    "GrantAuth",
    "LogitgateError",
    "TransportError",
    "evaluate",
    "evaluate_async",
    "issue_grant",
    "keys",
]
