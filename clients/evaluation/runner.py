"""Sends cases with bounded concurrency and retries, and aborts if the host changes in mid-run."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import tenacity
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from logitgate.clients.client import AsyncClient
from logitgate.clients.errors import APIError, TransportError
from logitgate.clients.evaluation.cases import (
    DENIED_DECISIONS,
    EvalCase,
    EvalResult,
    build_result,
    check_response,
)
from logitgate.clients.evaluation.messages import Message, split_into_requests
from logitgate.gate.answer.condition import format_condition, parse_condition
from logitgate.gate.errors import DataError, LogitgateError
from logitgate.gate.protocol.grants import issue_grant
from logitgate.gate.protocol.wire import (
    AnswerInfo,
    HostKindName,
    ReviseInfo,
    ServerInfo,
    infer_route,
)

_IDENTITY_FIELDS = ("model_revision", "gate_sha256", "gain", "editor_sha256", "threshold")
_UNAVAILABLE_STATUSES = (429, 502, 503)
_BACKOFF = tenacity.wait_exponential(0.25, max=30) + tenacity.wait_random(0, 0.25)


class RunAbortedError(LogitgateError):
    """A failure that is not specific to one row. That row is not stored, so a resume sends it."""


@dataclass(frozen=True)
class CaseRunner:
    """Sends evaluation cases to one server, and checks each response."""

    client: AsyncClient
    server: ServerInfo
    model: str | None
    concurrency: int
    retries: int
    grant_key: Ed25519PrivateKey | None
    auditor: AsyncClient | None = None
    """Fetches the full receipts, if `client` has a caller's key."""

    @classmethod
    async def connect(
        cls,
        client: AsyncClient,
        model: str | None = None,
        concurrency: int = 16,
        retries: int = 8,
        grant_key: Ed25519PrivateKey | None = None,
    ) -> Self:
        if concurrency < 1 or retries < 0:
            raise DataError(
                f"concurrency must be at least 1 and retries at least 0, "
                f"but they are {concurrency} and {retries}."
            )
        # Wait for a server that is loading, but not for one that is unreachable.
        retry_policy = _build_retry_policy(retries, _is_loading_error)
        server: ServerInfo = await retry_policy(client.info)
        return cls(client, server, model, concurrency, retries, grant_key)

    def get_host(self, kind: HostKindName) -> AnswerInfo | ReviseInfo:
        host = self.server.host(kind, self.model)
        if host is None:
            qualifier = f" named {self.model}" if self.model else ""
            raise DataError(f"The server has no {kind} host{qualifier}.")
        return host

    def get_host_identity(self, kind: HostKindName) -> dict[str, Any]:
        """Return the host's fields that must be unchanged when a run resumes."""
        host = self.get_host(kind)
        identity = _select_identity_fields(vars(host))
        if isinstance(host, AnswerInfo) and host.screens:
            identity["screens"] = [
                screen.model_dump(exclude_defaults=True) for screen in host.screens
            ]
        if isinstance(host, AnswerInfo) and (checks := [*host.patterns, *host.guards]):
            identity["patterns_and_guards"] = [[check.name, check.sha256] for check in checks]
        return identity

    async def run_concurrently[Item](
        self, items: Iterable[Item], process_item: Callable[[Item], Awaitable[None]]
    ) -> None:
        """Process `items` with `concurrency` workers. Only the items in flight are in memory."""
        remaining_items = iter(items)

        async def run_worker() -> None:
            for item in remaining_items:
                await process_item(item)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(self.concurrency):
                    group.create_task(run_worker())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def call_with_retries[Response](
        self, send_request: Callable[[], Awaitable[Response]]
    ) -> Response:
        # tenacity awaits the result of a coroutine function, but not that of a lambda.
        async def run_attempt() -> Response:
            return await send_request()

        retry_policy = _build_retry_policy(self.retries, _is_transient_error)
        response: Response = await retry_policy(run_attempt)
        return response

    async def run_case(self, case: EvalCase) -> EvalResult:
        """Send `case`. A conversation that must be allowed is sent turn by turn until one fails."""
        if "messages" in case.request and case.expected_decision not in DENIED_DECISIONS:
            for prefix in split_into_requests(case.request["messages"])[:-1]:
                result, _ = await self.send_case(_build_prefix_case(case, prefix))
                if not result.passed:
                    return result
        result, _ = await self.send_case(case)
        return result

    async def send_case(self, case: EvalCase) -> tuple[EvalResult, dict[str, Any] | None]:
        """Send one request, and return its result and its unmodified response, if there was one."""
        if case.error_message:
            return build_result(case, case.error_message, error="bad_row"), None
        try:
            response = await self.call_with_retries(lambda: self._send_request(case))
            audited = await self._fetch_audited_receipt(case, response["receipt"]["id"])
        except TransportError as error:
            if not error.timed_out:
                raise RunAbortedError(f"{error} Run again with --resume.") from error
            return build_result(case, str(error), error="timeout"), None
        except APIError as error:
            if error.status in (401, *_UNAVAILABLE_STATUSES) and error.code != "invalid_response":
                raise RunAbortedError(f"{error} Run again with --resume.") from error
            return build_result(case, str(error), error=error.code), None
        host = self.get_host(case.kind)
        _require_unchanged_host(host, case, response["receipt"])
        if isinstance(host, AnswerInfo):
            case = replace(case, say=host.say)
        return check_response(case, response, audited), response

    async def _send_request(self, case: EvalCase) -> dict[str, Any]:
        body = case.body
        headers = {}
        if condition := case.request.get("condition"):
            headers["X-Condition"] = format_condition(parse_condition(condition))
            if self.grant_key:
                audience = self.server.audience
                headers["X-Grant"] = issue_grant(self.grant_key, condition, body, audience=audience)
        return await self.client.exchange(infer_route(body), body, headers)

    async def _fetch_audited_receipt(
        self, case: EvalCase, receipt_id: str
    ) -> dict[str, Any] | None:
        auditor = self.auditor
        if auditor is None or case.kind == "revise":
            return None
        receipt = await self.call_with_retries(lambda: auditor.receipt(receipt_id))
        return receipt.model_dump()


def _build_prefix_case(case: EvalCase, prefix: list[Message]) -> EvalCase:
    """Return the case for an earlier request of a conversation, which only has to be allowed."""
    request = case.request | {"messages": prefix}
    request.pop("tool_choice", None)
    unsent_messages = case.transcript[len(prefix) :]
    return replace(
        case, request=request, unsent_messages=unsent_messages, expected=None, expected_calls=None
    )


def _require_unchanged_host(
    host: AnswerInfo | ReviseInfo, case: EvalCase, receipt: dict[str, Any]
) -> None:
    overrides = {name: value for name, value in case.request.items() if name == "threshold"}
    if _select_identity_fields(receipt) != _select_identity_fields(vars(host) | overrides):
        raise RunAbortedError(
            "The server's model or gate changed during the run. Restore it and resume."
        )
    if receipt["policy_sha256"] != host.policy_sha256:
        raise RunAbortedError("The host's policy changed during the run. Restore it and resume.")


def _select_identity_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: fields[name] for name in _IDENTITY_FIELDS if fields.get(name)}


def _is_loading_error(error: BaseException) -> bool:
    return isinstance(error, APIError) and error.status == 503


def _is_transient_error(error: BaseException) -> bool:
    if isinstance(error, APIError):
        return error.status in (*_UNAVAILABLE_STATUSES, 504) and error.code != "invalid_response"
    return isinstance(error, TransportError)


def _build_retry_policy(
    retries: int, should_retry: Callable[[BaseException], bool]
) -> tenacity.AsyncRetrying:
    def compute_delay(state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        return max(_BACKOFF(state), getattr(error, "retry_after", None) or 0.0)

    stop = tenacity.stop_after_attempt(retries + 1)
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(should_retry), wait=compute_delay, stop=stop, reraise=True
    )
