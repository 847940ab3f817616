"""The middleware around every route: authentication, limits, timeouts and the request log."""

import asyncio
import logging
import math
import re
from contextlib import nullcontext, suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.wire import is_loopback
from logitgate.server.api.encoders.errors import build_error_body
from logitgate.server.api.paths import GENERATION_PATHS, TOKEN_PATHS
from logitgate.server.auth.callers import Authenticator
from logitgate.server.config import Config
from logitgate.server.http import body
from logitgate.server.http.operations import PAGES
from logitgate.server.http.statuses import SLOW_BODY_STATUS, STATUS_BY_CODE
from logitgate.server.http.writer import serialize_end
from logitgate.server.request_context import RequestContext
from logitgate.server.service import Service

OPEN_PATHS = frozenset({"/alive", "/health", "/ready", *PAGES})
MODEL_PATHS = frozenset({"/generate", "/revise", *GENERATION_PATHS})
_BODYLESS_PATHS = ("/ping", "/reload")
# Seconds to wait for a peer that has stopped reading, before its error is dropped.
ERROR_SEND_TIMEOUT = 5
_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
)

log = logging.getLogger(__name__)


def build_error_response(
    context: RequestContext, error: RequestError, status: int | None = None
) -> JSONResponse:
    context.outcome, status = error.code, status or STATUS_BY_CODE[error.code]
    headers = {"Retry-After": str(math.ceil(error.retry_after))} if error.retry_after else {}
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse(build_error_body(context.route, error, status), status, headers)


class _ResponseSender:
    """Adds the common headers to a response, and tracks how much of it has been sent."""

    def __init__(self, context: RequestContext, send: Send) -> None:
        self._context, self._send = context, send
        self.status, self.finished = 0, False

    async def send(self, message: Message) -> None:
        is_start = message["type"] == "http.response.start"
        if is_start:
            request_id = self._context.id.encode()
            # OpenAI's SDK reads the first, and Anthropic's the second.
            id_headers = [(b"x-request-id", request_id), (b"request-id", request_id)]
            message["headers"] = [
                *message["headers"],
                *id_headers,
                (b"x-content-type-options", b"nosniff"),
                # A cache must not serve one key's response to another key.
                (b"cache-control", b"no-store"),
            ]
        await self._send(message)
        if is_start:
            self.status = message["status"]
        else:
            self.finished = not message.get("more_body")

    async def send_error(self, error: RequestError, scope: Scope, receive: Receive) -> None:
        context, encoder = self._context, scope.get("encoder")
        if not self.status:
            is_reading_body = scope["method"] == "POST" and context.body_size is None
            status = SLOW_BODY_STATUS if error.code == "timeout" and is_reading_body else None
            await build_error_response(context, error, status)(scope, receive, self.send)
        elif encoder and not self.finished:
            context.outcome = error.code
            events = encoder.encode_error(error, STATUS_BY_CODE[error.code])
            await self.send({"type": "http.response.body", "body": serialize_end(encoder, events)})


class RequestMiddleware:
    """Authenticates a request, reads its body, enforces its deadline, and logs it."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = scope["context"] = RequestContext(scope["path"])
        scope["snapshot"] = self._service.snapshot
        sender = _ResponseSender(context, send)
        try:
            if error := await self._supervise_request(context, scope, receive, sender):
                with suppress(TimeoutError):
                    async with asyncio.timeout(ERROR_SEND_TIMEOUT):
                        await sender.send_error(error, scope, receive)
        finally:
            self._record_request(context, sender.status)

    async def _supervise_request(
        self, context: RequestContext, scope: Scope, receive: Receive, sender: _ResponseSender
    ) -> RequestError | None:
        """Run the request as a task that its deadline, its caller or a shutdown can cancel."""
        task = context.task = asyncio.create_task(
            self._serve_request(context, scope, receive, sender)
        )
        timeout_error = RequestError(
            "timeout", "The request ran past the server's request_timeout."
        )
        seconds = self._service.config.request_timeout
        context.deadline = context.started + seconds
        deadline = asyncio.get_running_loop().call_later(seconds, context.interrupt, timeout_error)
        self._service.active_requests.add(context)
        try:
            await task
        except asyncio.CancelledError:
            if not context.interrupted:
                raise
        except RequestError as error:
            if not context.interrupted:
                return error
        except ClientDisconnect:
            pass
        except Exception:
            log.exception("Unexpected error.", extra={"request_id": context.id})
            return RequestError(
                "internal_error", f"Unexpected error. The log has it under {context.id}."
            )
        finally:
            deadline.cancel()
            self._service.active_requests.discard(context)
        return context.interruption

    async def _serve_request(
        self, context: RequestContext, scope: Scope, receive: Receive, sender: _ResponseSender
    ) -> None:
        config, headers = self._service.config, Headers(scope=scope)
        callers = scope["snapshot"].callers
        is_public = context.route == "/metrics" and config.public_load
        is_public = is_public and not (callers.keyless or _get_api_key(headers))
        needs_auth = context.route not in OPEN_PATHS and not is_public
        if needs_auth:
            await _authenticate_request(context, callers, headers, config)
        is_limited = context.route in MODEL_PATHS or context.route in TOKEN_PATHS
        admission = (
            self._service.limits.admit_request(context.caller) if is_limited else nullcontext()
        )
        with admission as slot:
            if slot:
                context.slots.append(slot)
            pending: list[Message] = [{"type": "http.request", "body": b""}]
            if needs_auth and scope["method"] == "POST" and context.route not in _BODYLESS_PATHS:
                request = Request(scope, receive)
                pending[0]["body"] = await body.read_body(
                    context, request, self._service.max_body_bytes
                )
                # `curl -d` sends JSON with a form's Content-Type.
                MutableHeaders(scope=scope)["content-type"] = "application/json"

            async def replay_body() -> Message:
                return pending.pop() if pending else await asyncio.Future()

            async def watch_disconnect() -> None:
                while (await receive())["type"] != "http.disconnect":
                    pass
                if not sender.finished:
                    context.interrupt()

            watcher = asyncio.create_task(watch_disconnect())
            try:
                await self._app(scope, replay_body, sender.send)
            finally:
                watcher.cancel()

    def _record_request(self, context: RequestContext, status: int) -> None:
        if context.route not in MODEL_PATHS:
            return
        metrics, seconds = self._service.metrics, context.elapsed
        metrics.requests.labels(context.host, context.decision, context.outcome).inc()
        if context.outcome in ("ok", "edit_failed"):
            metrics.latency.labels(context.host).observe(seconds)
        log_fields = {
            "request_id": context.id,
            "path": context.route,
            "status": status,
            "host": context.host,
        }
        log_fields |= {
            "caller": context.caller.name,
            "decision": context.decision,
            "outcome": context.outcome,
        }
        log_fields |= {"trace_id": context.trace_id, "policy_sha256": context.policy_sha256}
        log.info("Request.", extra=log_fields | {"seconds": round(seconds, 4)})


async def _authenticate_request(
    context: RequestContext, callers: Authenticator, headers: Headers, config: Config
) -> None:
    if callers.keyless and not _has_allowed_origin(headers, config):
        message = (
            "Without API keys the server takes only loopback names, and no other site's pages."
        )
        raise RequestError("foreign_origin", message)
    context.caller = await callers.identify_caller(_get_api_key(headers))
    context.subject = context.caller.subject
    if match := _TRACEPARENT.match(headers.get("traceparent", "")):
        context.trace_id = match[1]
    if context.caller.role == "monitor" and context.route != "/metrics":
        raise RequestError("monitor_only", "A monitor's key is for /metrics alone.")


def _get_api_key(headers: Headers) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return (key if scheme.lower() == "bearer" else headers.get("x-api-key", "")).strip()


def _has_allowed_origin(headers: Headers, config: Config) -> bool:
    """Check `Origin` and `Sec-Fetch-Site`, and `Host` to prevent DNS rebinding."""
    host, origin = headers.get("host", ""), headers.get("origin")
    try:
        is_allowed_host = config.allow_keyless or is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
    if origin and {origin, "*"}.intersection(config.cors.origins):
        return is_allowed_host
    fetch_site = headers.get("sec-fetch-site", "none")
    is_same_origin = origin in (None, f"http://{host}", f"https://{host}")
    return is_allowed_host and is_same_origin and fetch_site in ("none", "same-origin")
