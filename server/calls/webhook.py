"""Announces each new approval at a host's `webhook_url`."""

import asyncio
import logging
from functools import cached_property

import httpx
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from logitgate.gate.protocol.approvals import ApprovalEvent, sign_webhook
from logitgate.server.audit.approvals import StoredApproval
from logitgate.server.metrics import Metrics

DELIVERY_TIMEOUT = 10
DELIVERY_DELAYS = (0, 1, 5, 30)
"""The seconds before each try."""
MAX_DELIVERIES = 1024
"""Past this many in progress, a new one fails at once."""

log = logging.getLogger(__name__)


class WebhookSender:
    """Delivers in the background, so that a slow or broken receiver delays no reply."""

    def __init__(self, key: Ed25519PrivateKey, metrics: Metrics) -> None:
        self._key, self._metrics = key, metrics
        self._tasks: set[asyncio.Task[None]] = set()

    def send_approval(self, url: str, approval: StoredApproval) -> None:
        if len(self._tasks) >= MAX_DELIVERIES:
            self._record_failure(approval, "too many deliveries are in progress")
            return
        task = asyncio.create_task(self._deliver_approval(url, approval))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        """Give the deliveries in progress one second, and cancel the rest."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)
        for task in self._tasks:
            task.cancel()
        if "_client" in vars(self):
            await self._client.aclose()

    @cached_property
    def _client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(timeout=None, headers={"content-type": "application/json"})

    async def _deliver_approval(self, url: str, approval: StoredApproval) -> None:
        body = ApprovalEvent(data=approval.to_wire()).model_dump_json().encode()
        for delay in DELIVERY_DELAYS:
            await asyncio.sleep(delay)
            cause = await self._post_body(url, approval.id, body)
            if cause is None:
                self._metrics.webhooks.labels(approval.call.host, "delivered").inc()
                return
        self._record_failure(approval, cause)

    async def _post_body(self, url: str, message_id: str, body: bytes) -> str | None:
        """Return the cause of a failure, without `url`, which may hold a secret."""
        headers = sign_webhook(message_id, body, self._key)
        try:
            async with (
                asyncio.timeout(DELIVERY_TIMEOUT),
                self._client.stream("POST", url, content=body, headers=headers) as response,
            ):
                return None if response.is_success else f"status {response.status_code}"
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
            return type(error).__name__

    def _record_failure(self, approval: StoredApproval, cause: str | None) -> None:
        self._metrics.webhooks.labels(approval.call.host, "failed").inc()
        fields = {"host": approval.call.host, "approval_id": approval.id, "cause": cause}
        log.warning("An approval's webhook was not delivered.", extra=fields)
