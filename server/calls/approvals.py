"""Creates and decides approvals, and wakes the replies of this process that wait for them."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from logitgate.gate.protocol.errors import RequestError
from logitgate.server.audit.approvals import (
    ApprovalDecision,
    ApprovalQuery,
    DecisionFailure,
    StoredApproval,
)
from logitgate.server.audit.log import AuditLog
from logitgate.server.calls.webhook import WebhookSender
from logitgate.server.config.approvals import ApprovalsConfig
from logitgate.server.metrics import Metrics
from logitgate.server.request_context import RequestContext

POLL_INTERVAL = 0.25
"""Seconds between the queries that find the decisions of other processes and replicas."""
KEEP_ALIVE_INTERVAL = 10.0

type KeepAlive = Callable[[], Awaitable[None]]
type ApprovalStates = dict[str, StoredApproval | None]
"""By id, the approvals that are no longer pending. An expired or erased one is None."""


@dataclass(eq=False)
class _Wait:
    """One reply's wait. It ends when all its calls are approved, or when one cannot be."""

    pending_ids: set[str]
    states: ApprovalStates = field(default_factory=dict)
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def set_state(self, approval_id: str, approval: StoredApproval | None) -> None:
        self.pending_ids.discard(approval_id)
        self.states[approval_id] = approval
        if not (self.pending_ids and approval and approval.status == "approved"):
            self.ended.set()


class ApprovalService:
    """One task polls the log for all waiting replies, so their number does not add queries."""

    def __init__(self, audit_log: AuditLog, webhooks: WebhookSender, metrics: Metrics) -> None:
        self._audit_log, self._webhooks, self._metrics = audit_log, webhooks, metrics
        self._waits_by_id: dict[str, set[_Wait]] = {}
        self._wait_counts: Counter[tuple[str, str]] = Counter()
        """By host and caller identity."""
        self._poll_task: asyncio.Task[None] | None = None
        self._is_stopped = False

    async def request_approvals(
        self, queries: Sequence[ApprovalQuery], config: ApprovalsConfig
    ) -> list[StoredApproval] | None:
        """Return each call's approval, or None if the caller would exceed `max_pending`."""

        async def request_and_announce() -> list[StoredApproval] | None:
            matches = await self._audit_log.request_approvals(
                queries, expiry_seconds=config.expiry_hours * 3600, max_pending=config.max_pending
            )
            for approval in (match.approval for match in matches or () if match.is_new):
                self._metrics.approvals.labels(approval.call.host, "requested").inc()
                if config.webhook_url:
                    self._webhooks.send_approval(config.webhook_url.get_secret_value(), approval)
            return None if matches is None else [match.approval for match in matches]

        # The write completes even if the caller disconnects, and only it sends the webhook.
        return await asyncio.shield(request_and_announce())

    async def decide_approval(
        self, approval_id: str, decision: ApprovalDecision
    ) -> StoredApproval | DecisionFailure:
        result = await self._audit_log.decide_approval(approval_id, decision)
        if isinstance(result, StoredApproval):
            host = result.call.host
            self._metrics.approvals.labels(host, result.status).inc()
            delay = max(0.0, (result.decided or 0) - result.created)
            self._metrics.approval_delay.labels(host).observe(delay)
            self._publish_states({result.id: result})
        return result

    async def wait_for_decisions(
        self,
        context: RequestContext,
        approval_ids: Collection[str],
        timeout: float,
        max_wait_count: int,
        keep_alive: KeepAlive,
    ) -> ApprovalStates:
        """Wait for up to `timeout` seconds, without the request's slots.

        Identical calls share one approval, so `max_wait_count` bounds a caller's waiting replies.
        """
        caller_key = context.host, context.caller.identity
        if self._is_stopped or timeout <= 0 or self._wait_counts[caller_key] >= max_wait_count:
            return {}
        loop, wait = asyncio.get_running_loop(), _Wait(set(approval_ids))
        deadline = loop.time() + timeout
        context.release_slots()
        with self._register_wait(wait, caller_key):
            while not wait.ended.is_set() and (remaining := deadline - loop.time()) > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(remaining, KEEP_ALIVE_INTERVAL)):
                        await keep_alive()
                        await wait.ended.wait()
        return wait.states

    def stop_waits(self) -> None:
        """End every wait, now and later, as its timeout would. The approvals stay pending."""
        self._is_stopped = True
        for waits in self._waits_by_id.values():
            for wait in waits:
                wait.ended.set()

    async def close(self) -> None:
        if self._poll_task:
            self._poll_task.cancel()
        await self._webhooks.close()

    @contextmanager
    def _register_wait(self, wait: _Wait, caller_key: tuple[str, str]) -> Iterator[None]:
        approval_ids = tuple(wait.pending_ids)
        for approval_id in approval_ids:
            self._waits_by_id.setdefault(approval_id, set()).add(wait)
        self._wait_counts[caller_key] += 1
        if not self._poll_task or self._poll_task.done():
            self._poll_task = asyncio.create_task(self._poll_log())
        try:
            with self._metrics.waiting_replies.labels(caller_key[0]).track_inprogress():
                yield
        finally:
            self._wait_counts[caller_key] -= 1
            if not self._wait_counts[caller_key]:
                del self._wait_counts[caller_key]
            for approval_id in approval_ids:
                self._waits_by_id[approval_id].remove(wait)
                if not self._waits_by_id[approval_id]:
                    del self._waits_by_id[approval_id]

    async def _poll_log(self) -> None:
        await asyncio.sleep(POLL_INTERVAL)
        while self._waits_by_id:
            # The log may recover before the waits end.
            with suppress(RequestError):
                self._publish_states(await self._audit_log.poll_approvals(self._waits_by_id))
            await asyncio.sleep(POLL_INTERVAL)

    def _publish_states(self, states: ApprovalStates) -> None:
        for approval_id, approval in states.items():
            for wait in self._waits_by_id.get(approval_id, ()):
                wait.set_state(approval_id, approval)
