"""The HTTP client of one guard: its timeout, its key, and the splitting of long texts."""

import asyncio
import re
import ssl
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from pathlib import Path

import httpx

from logitgate.server.auth.secrets import read_keys
from logitgate.server.config.guards import GuardConfig
from logitgate.server.errors import ConfigError
from logitgate.server.policy.guards.formats import GUARD_FORMATS, GuardError, JsonObject

MAX_CONCURRENT_CALLS = 8
"""For the turns of one request, and for the parts of one text."""
MAX_REPLY_BYTES = 2**20
MIN_PART_LENGTH = 64

_CONTEXT_ERROR = re.compile(
    rb"(?i)maximum (?:context|model|input) length|context.(?:length|size|window)|too (?:long|large)"
)


class GuardClient:
    """Gets a guard's verdict on a text of any length."""

    def __init__(self, config: GuardConfig) -> None:
        self._config, self._format = config, GUARD_FORMATS[config.format](config)
        self._headers = {}
        if config.key_file:
            key = read_keys(config.key_file)[0]
            if not (key.isascii() and key.isprintable()):
                raise ConfigError(f"key_file {config.key_file} must hold printable ASCII")
            self._headers["authorization"] = f"Bearer {key}"
        self._ca_certificates = _read_certificates(config.ca_file) if config.ca_file else None

    async def classify_text(self, text: str, question: str | None = None) -> str | None:
        """Return the denied category, or None if every part of `text` is allowed.

        `question` is the user's turn if `text` is an answer. It is only context, so its end is
        sent where the whole does not fit. Raise GuardError if a part gets no verdict.
        """
        text = text.encode(errors="replace").decode()
        if question is not None:
            question = question.encode(errors="replace").decode()
        return await self._classify_parts(text, question, self._config.max_chars)

    async def _classify_parts(self, text: str, question: str | None, max_length: int) -> str | None:
        question = question and question[-(max_length // 2) :]

        async def classify_part(part: str) -> str | None:
            try:
                return await self._fetch_verdict(part, question)
            except GuardError as error:
                question_length = len(question or "") if self._format.reads_question else 0
                shorter_length = max(len(part), 2 * question_length) * 5 // 8
                if error.code != "too_large" or shorter_length < MIN_PART_LENGTH:
                    raise
            return await self._classify_parts(part, question, shorter_length)

        categories = await map_concurrently(classify_part, split_text(text, max_length))
        return next(filter(None, categories), None)

    async def _fetch_verdict(self, text: str, question: str | None) -> str | None:
        config, request = self._config, self._format.build_request(text, question)
        if config.model:
            request["model"] = config.model
        try:
            async with asyncio.timeout(config.timeout):
                status, body = await self._post_json(request)
        except TimeoutError:
            raise GuardError("timeout", f"no reply within timeout = {config.timeout:g} s") from None
        except httpx.HTTPError as error:
            raise GuardError("error", f"the request failed with {type(error).__name__}") from None
        if status == 413 or (status in (400, 422) and _CONTEXT_ERROR.search(body)):
            raise GuardError("too_large", f"{len(text)} characters exceed the guard's context")
        if status != 200:
            raise GuardError("error", f"the reply has HTTP status {status}")
        try:
            return self._format.parse_reply(body)
        except ValueError:
            # The cause would quote the reply, which may quote the text.
            raise GuardError("malformed", f"the reply is not a {config.format} verdict") from None

    async def _post_json(self, request: JsonObject) -> tuple[int, bytes]:
        loop, is_https = asyncio.get_running_loop(), self._config.url.scheme == "https"
        client = _get_http_client(loop, self._ca_certificates, is_https)
        url, body = str(self._config.url), b""
        async with client.stream("POST", url, json=request, headers=self._headers) as response:
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    raise GuardError("malformed", f"the reply exceeds {MAX_REPLY_BYTES} bytes")
        return response.status_code, body


def split_text(text: str, max_length: int) -> list[str]:
    """Split `text` into parts of up to `max_length` characters that overlap by an eighth."""
    overlap = max_length // 8
    starts = range(0, max(1, len(text) - overlap), max_length - overlap)
    return [text[start : start + max_length] for start in starts]


async def map_concurrently[T](
    function: Callable[[str], Awaitable[T]], texts: Sequence[str]
) -> list[T]:
    """Return the result for each of `texts`. The first error cancels the other calls."""
    if len(texts) == 1:
        return [await function(texts[0])]
    semaphore = asyncio.Semaphore(MAX_CONCURRENT_CALLS)

    async def call_function(text: str) -> T:
        async with semaphore:
            return await function(text)

    tasks = [asyncio.create_task(call_function(text)) for text in texts]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _read_certificates(ca_file: Path) -> str:
    try:
        certificates = ca_file.read_text("ascii", errors="ignore")
        ssl.create_default_context().load_verify_locations(cadata=certificates)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read ca_file {ca_file}: {error}") from error
    return certificates


@cache
def _get_http_client(
    loop: asyncio.AbstractEventLoop, ca_certificates: str | None, is_https: bool
) -> httpx.AsyncClient:
    """Return a connection pool of `loop`. It outlives reloads, which replace every judge."""
    return httpx.AsyncClient(
        verify=ssl.create_default_context(cadata=ca_certificates),
        timeout=None,
        # A proxy from the environment would read the text of a plain HTTP request.
        trust_env=is_https,
        # Below uvicorn's 5 s, so that vLLM does not close a connection that is being reused.
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=4),
    )
