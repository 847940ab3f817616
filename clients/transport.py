"""HTTP calls as values, and the blocking and asyncio transports that send them."""

import json
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, Self

import httpx
from httpx_sse import EventSource, ServerSentEvent
from pydantic import ValidationError

from logitgate.clients.errors import APIError, TransportError
from logitgate.gate.protocol import wire

DEFAULT_TIMEOUT = 300


@dataclass(frozen=True)
class HttpRequest:
    """A request whose `path` is relative to the server's URL. With a `body` it is a POST."""

    path: str
    body: Mapping[str, Any] | None = None
    query: Mapping[str, Any] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)

    def to_httpx_arguments(self) -> dict[str, Any]:
        arguments = {"url": self.path, "params": self.query or None, "headers": self.headers}
        if self.body is None:
            return arguments | {"method": "GET"}
        headers = {"Content-Type": "application/json", **self.headers}
        return arguments | {"method": "POST", "content": json.dumps(self.body), "headers": headers}


@dataclass(frozen=True)
class SingleCall[Result]:
    """One request, and the function that parses its response body."""

    request: HttpRequest
    parse_body: Callable[[bytes], Result]
    accept_denial: bool = False
    """Parse a 403 that has a receipt like a success, instead of raising `APIError`."""

    def parse_response(self, response: httpx.Response) -> Result:
        if not response.is_success:
            error = _build_api_error(response)
            is_denial = error.status == 403 and error.receipt is not None
            if not (is_denial and self.accept_denial):
                raise error
        return self.parse_body(response.content)


@dataclass(frozen=True)
class ResultPage[Item]:
    """The items of one response, and the call for the next page, or None after the last."""

    items: list[Item]
    next_call: "PagedCall[Item] | None"


type PagedCall[Item] = SingleCall[ResultPage[Item]]


@dataclass(frozen=True)
class StreamCall[Item]:
    """A request that is answered with server-sent events, the last of which is named `done`."""

    request: HttpRequest
    parse_event: Callable[[ServerSentEvent], Item]


class SyncTransport:
    """Sends calls over a blocking connection pool."""

    def __init__(
        self, url: str = wire.DEFAULT_URL, key: str | None = None, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self._http = httpx.Client(**_build_http_settings(url, key, timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def _send_call[Result](self, call: SingleCall[Result]) -> Result:
        with _translate_errors(self._http.base_url):
            response = self._http.request(**call.request.to_httpx_arguments())
            return call.parse_response(response)

    def _iter_pages[Item](self, call: PagedCall[Item] | None) -> Iterator[Item]:
        while call is not None:
            page = self._send_call(call)
            yield from page.items
            call = page.next_call

    def _iter_events[Item](self, call: StreamCall[Item]) -> Iterator[Item]:
        arguments = call.request.to_httpx_arguments()
        with _translate_errors(self._http.base_url), self._http.stream(**arguments) as response:
            if not response.is_success:
                response.read()
                raise _build_api_error(response)
            event = None
            for event in EventSource(response).iter_sse():
                yield call.parse_event(event)
            _require_final_event(event)


class AsyncTransport:
    """Sends calls over an asyncio connection pool."""

    def __init__(
        self, url: str = wire.DEFAULT_URL, key: str | None = None, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self._http = httpx.AsyncClient(**_build_http_settings(url, key, timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def _send_call[Result](self, call: SingleCall[Result]) -> Result:
        with _translate_errors(self._http.base_url):
            response = await self._http.request(**call.request.to_httpx_arguments())
            return call.parse_response(response)

    async def _iter_pages[Item](self, call: PagedCall[Item] | None) -> AsyncIterator[Item]:
        while call is not None:
            page = await self._send_call(call)
            for item in page.items:
                yield item
            call = page.next_call

    async def _iter_events[Item](self, call: StreamCall[Item]) -> AsyncIterator[Item]:
        with _translate_errors(self._http.base_url):
            async with self._http.stream(**call.request.to_httpx_arguments()) as response:
                if not response.is_success:
                    await response.aread()
                    raise _build_api_error(response)
                event = None
                async for event in EventSource(response).aiter_sse():
                    yield call.parse_event(event)
                _require_final_event(event)


def _require_final_event(last_event: ServerSentEvent | None) -> None:
    if last_event is None or last_event.event != "done":
        raise TransportError("The stream ended before its receipt.")


def _build_http_settings(url: str, key: str | None, timeout: float) -> dict[str, Any]:
    if key and not (key.isascii() and key.isprintable()):
        raise TransportError("The key contains characters that cannot be sent in a header.")
    with _translate_errors(url):
        base_url = httpx.URL(url if "://" in url else f"http://{url}")
    return {
        "base_url": base_url,
        "headers": {"Authorization": f"Bearer {key}"} if key else {},
        "timeout": timeout,
        # Ignore HTTP_PROXY for a loopback address, so that the key never reaches a proxy.
        "trust_env": not wire.is_loopback(base_url.host),
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=256),
    }


def _build_api_error(response: httpx.Response) -> APIError:
    status = response.status_code
    retry_after = _parse_retry_after(response.headers.get("Retry-After", ""))
    try:
        body = wire.ErrorResponse.model_validate_json(response.content)
    except ValidationError:
        return APIError(status, "http_error", f"{response.url} returned {status}.", retry_after)
    return APIError(status, body.error.code, body.error.message, retry_after, body.receipt)


def _parse_retry_after(header: str) -> float | None:
    """Return the seconds to wait, from either form of the header: seconds or an HTTP date."""
    if header.isdecimal():
        return float(header)
    with suppress(ValueError, TypeError):
        delay = parsedate_to_datetime(header) - datetime.now(UTC)
        return max(0.0, delay.total_seconds())
    return None


@contextmanager
def _translate_errors(url: httpx.URL | str) -> Iterator[None]:
    try:
        yield
    except (httpx.ReadTimeout, httpx.WriteTimeout) as error:
        raise TransportError(f"The request to {url} timed out.", timed_out=True) from error
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause = str(error) or type(error).__name__
        raise TransportError(f"Cannot reach a server at {url}: {cause}") from error
    except ValidationError as error:
        message = f"The response from {url} does not match logitgate's schema."
        raise APIError(502, "invalid_response", message) from error
