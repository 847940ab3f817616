"""Per-caller limits on concurrency and request rate."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from logitgate.gate.protocol.errors import RequestError
from logitgate.server.request_context import Caller, RequestSlot


class RateLimiter:
    """Enforces each caller's `max_requests` and `requests_per_minute` within one process."""

    def __init__(self, process_count: int = 1) -> None:
        self._scope_suffix = (
            f" in each of the server's {process_count} processes" if process_count > 1 else ""
        )
        self._in_flight: Counter[str] = Counter()
        self._bucket_full_at: dict[str, float] = {}
        """When each caller's token bucket will be full again, least recently used first."""

    @contextmanager
    def admit_request(self, caller: Caller) -> Iterator[RequestSlot]:
        """Count a request as in flight for the block, or raise `rate_limited`."""
        identity, limits = caller.identity, caller.limits
        slot = RequestSlot(partial(self._has_capacity, caller), partial(self._add_usage, identity))
        if not slot.try_acquire():
            message = f"{caller.name} may have {limits.max_requests} requests in flight"
            raise RequestError("rate_limited", f"{message}{self._scope_suffix}.", 1)
        try:
            if limits.requests_per_minute:
                self._consume_token(caller, limits.requests_per_minute)
            yield slot
        finally:
            slot.release()

    def _has_capacity(self, caller: Caller) -> bool:
        max_requests = caller.limits.max_requests
        return not max_requests or self._in_flight[caller.identity] < max_requests

    def _add_usage(self, identity: str, count: int) -> None:
        self._in_flight[identity] += count
        if not self._in_flight[identity]:
            del self._in_flight[identity]

    def _consume_token(self, caller: Caller, requests_per_minute: float) -> None:
        """Take one token from a bucket that holds a minute's requests and refills evenly."""
        now = time.monotonic()
        token_interval = 60 / requests_per_minute
        full_at = self._bucket_full_at.get(caller.identity, now)
        refill_seconds = max(full_at - now, 0) + token_interval
        retry_after = refill_seconds - max(60, token_interval)
        if retry_after > 1e-9:
            message = f"{caller.name} may send {requests_per_minute:g} requests a minute"
            raise RequestError("rate_limited", f"{message}{self._scope_suffix}.", retry_after)
        self._bucket_full_at.pop(caller.identity, None)
        self._bucket_full_at[caller.identity] = now + refill_seconds
        self._evict_full_buckets(now)

    def _evict_full_buckets(self, now: float) -> None:
        while self._bucket_full_at:
            identity, full_at = next(iter(self._bucket_full_at.items()))
            if full_at >= now:
                break
            del self._bucket_full_at[identity]
