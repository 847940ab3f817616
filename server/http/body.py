"""Read and parse a request's body, and enforce its size limits before any validation."""

import asyncio
from typing import Any

import jiter
from starlette.requests import Request

from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.hashing import hash_request
from logitgate.server.api.json_depth import MAX_DEPTH, iter_levels
from logitgate.server.request_context import RequestContext

MAX_LIST_LENGTH = 2048
"""Lists of token ids are exempt."""
MAX_VALUES = 32_768
LARGE_BODY_BYTES = 2**15
"""A body of at least this size is processed off the event loop."""
_ID_FIELDS = ("prompt", "tokens")


async def read_body(context: RequestContext, request: Request, max_bytes: int) -> bytes:
    """Return the raw body, and set `body`, `body_size` and `request_sha256` on `context`."""
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise _build_too_large_error(max_bytes)
    chunks = bytearray()
    async for chunk in request.stream():
        chunks += chunk
        if len(chunks) > max_bytes:
            raise _build_too_large_error(max_bytes)
    body = bytes(chunks)
    context.body_size = len(body)
    if len(body) < LARGE_BODY_BYTES:
        _parse_body(context, body)
    else:
        await asyncio.to_thread(_parse_body, context, body)
    return body


def _parse_body(context: RequestContext, body: bytes) -> None:
    # Containers are counted in the raw bytes, so that a million empty objects are never allocated.
    if len(body) > MAX_VALUES and _count_containers(body) > MAX_VALUES:
        raise _build_too_many_values_error()
    try:
        parsed = jiter.from_json(body, allow_inf_nan=False, catch_duplicate_keys=True)
        _check_size_limits(parsed)
        context.request_sha256 = hash_request(context.route, parsed)
        context.body = parsed
    except (ValueError, OverflowError) as error:
        message = f"The body is not valid JSON in valid Unicode: {str(error)[:200]}"
        raise RequestError("invalid_json", message) from error


def _count_containers(body: bytes) -> int:
    """Return the number of objects and arrays that open outside strings."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    return outside_strings.count(b"{") + outside_strings.count(b"[")


def _check_size_limits(value: Any) -> None:
    if isinstance(value, dict):
        value = value | {
            name: _collapse_token_ids(value[name]) for name in _ID_FIELDS if name in value
        }
    value_count = -1  # The body itself is not counted.
    for depth, level in enumerate(iter_levels(value)):
        value_count += len(level)
        if value_count > MAX_VALUES:
            raise _build_too_many_values_error()
        if depth == MAX_DEPTH:
            raise RequestError("invalid_request", f"The JSON is nested more than {MAX_DEPTH} deep.")
        length = max([len(item) for item in level if isinstance(item, list)], default=0)
        if length > MAX_LIST_LENGTH:
            message = f"A list has {length:,} entries, and {MAX_LIST_LENGTH:,} is the limit."
            raise RequestError("invalid_request", message)


def _collapse_token_ids(value: Any) -> Any:
    """Replace each list of token ids in `value` by None, so that it counts as one value."""
    if not isinstance(value, list):
        return value
    prompts = value if set(map(type, value)) == {list} else [value]
    has_only_ids = all(set(map(type, ids)) == {int} for ids in prompts)
    return [None] * len(prompts) if has_only_ids else value


def _build_too_large_error(max_bytes: int) -> RequestError:
    message = f"The body is over the limit of {max_bytes / 2**20:.3g} MiB."
    return RequestError("body_too_large", message)


def _build_too_many_values_error() -> RequestError:
    return RequestError("invalid_request", f"The JSON holds more than {MAX_VALUES:,} values.")
