"""The commit of a reply's tool calls: it checks their limits, asks a person, and releases them."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from logitgate.gate.protocol.receipts import FAILED, ApprovalRecord, LimitRecord
from logitgate.server.audit.approvals import ApprovalCall, ApprovalQuery, StoredApproval
from logitgate.server.audit.limits import LimitCharge
from logitgate.server.audit.log import AuditLog
from logitgate.server.audit.release import ApprovalUse, CallRelease, ReleaseFailure
from logitgate.server.calls.approvals import ApprovalService, KeepAlive
from logitgate.server.metrics import Metrics
from logitgate.server.policy.judges.judge import JudgedCall, JudgeResult
from logitgate.server.policy.policy import Policy
from logitgate.server.policy.tool_limits import EvaluatedLimit
from logitgate.server.request_context import RequestContext

DEADLINE_MARGIN = 1.0
"""A wait ends this many seconds before `request_timeout`, to leave time for the reply."""

type WriteCommit = Callable[
    [Sequence[CallRelease], Sequence[JudgeResult]], Awaitable[ReleaseFailure | None]
]
"""Counts and consumes for the calls, and logs the receipt with the results, or does nothing."""


@dataclass(frozen=True)
class CallServices:
    """The parts of the server that limits and approvals use."""

    audit_log: AuditLog
    approvals: ApprovalService


@dataclass
class _CallState:
    """One call of the attempt that is being committed."""

    index: int
    result_index: int
    judged: JudgedCall
    charges: list[LimitCharge]
    over_limit: bool = False
    approval: StoredApproval | None = None

    @property
    def needs_approval(self) -> bool:
        return self.over_limit or self.judged.decision.needs_approval

    def can_override(self, record: LimitRecord) -> bool:
        limits = self.judged.decision.limits
        return all(limit.is_approvable for limit in limits if limit.entry_name == record.tool)


@dataclass(frozen=True)
class _Denial:
    """Why one call, and with it every call of the attempt, is not released."""

    call: _CallState
    reason: str
    exceeded_limits: Sequence[LimitRecord] = ()


class CallCommitter:
    """Decides the calls of one request that a rule alone cannot. It releases all or none."""

    def __init__(
        self,
        context: RequestContext,
        policy: Policy,
        services: CallServices,
        metrics: Metrics,
        write_commit: WriteCommit,
    ) -> None:
        self._context, self._policy, self._services = context, policy, services
        self._metrics, self._write_commit = metrics, write_commit
        self._calls: list[_CallState] = []
        self._exceeded_limits: Sequence[LimitRecord] = ()
        self._rejections: dict[str, StoredApproval] = {}
        """By the call's hash. A retry that repeats a rejected call asks nobody."""
        self._has_timed_out = False

    async def commit_calls(self, results: list[JudgeResult], keep_alive: KeepAlive) -> None:
        """Replace the `tool_call` results that limits or approvals change, in place."""
        await self._check_shadow_limits(results)
        if any(result.is_final_denial for result in results):
            return
        self._calls = calls = _list_calls(results, is_shadow=False)
        if not any(call.charges or call.needs_approval for call in calls):
            return
        released = list(results)
        for call in (call for call in calls if call.judged.decision.needs_approval):
            result = results[call.result_index]
            verdict = result.verdict.copy_with(allow=True, reason=None)
            days = self._policy.keep_tool_calls_days
            released[call.result_index] = replace(result, verdict=verdict, retention_days=days)
        if denial := await self._release_calls(released, keep_alive):
            self._exceeded_limits = denial.exceeded_limits
            if denial.reason == "limit_exceeded":
                self._count_excess(denial.call, "denied")
            await self._deny_call(results, denial)
            return
        results[:], self._calls = released, []
        for call in calls:
            if call.approval:
                self._count_event("consumed")
            if call.over_limit:
                self._count_excess(call, "approved")

    def take_unreleased_records(self) -> tuple[list[ApprovalRecord], list[LimitRecord]]:
        """Return the records of an attempt that was denied or interrupted, once."""
        approvals = [call.approval.to_record(call.index) for call in self._calls if call.approval]
        limits = list(self._exceeded_limits)
        self._calls, self._exceeded_limits = [], ()
        return approvals, limits

    async def _release_calls(
        self, released: list[JudgeResult], keep_alive: KeepAlive
    ) -> _Denial | None:
        calls = self._calls
        # Each further pass is for a call that went past a limit since it was checked.
        while True:
            if any(call.needs_approval for call in calls):
                denial = await self._check_limits() or await self._obtain_approvals(keep_alive)
                if denial:
                    return denial
            # The commit adds these records itself, even if the request is cancelled meanwhile.
            self._calls = []
            failure = await self._write_commit(list(map(_build_release, calls)), released)
            self._calls = calls
            if not failure:
                return None
            call = calls[failure.call_index]
            if failure.reason != "limit_exceeded" or call.over_limit:
                return _Denial(call, failure.reason, failure.exceeded_limits)
            if denial := _mark_over_limit(call, failure.exceeded_limits):
                return denial

    async def _check_limits(self) -> _Denial | None:
        """Find the calls past a limit before anybody is asked. This counts nothing."""
        for call, records in await self._find_exceeded_limits(self._calls):
            if denial := _mark_over_limit(call, records):
                return denial
        return None

    async def _find_exceeded_limits(
        self, calls: Sequence[_CallState]
    ) -> list[tuple[_CallState, list[LimitRecord]]]:
        charges = [call.charges for call in calls]
        if not any(charges):
            return []
        records_by_call: dict[int, list[LimitRecord]] = {}
        for record in await self._services.audit_log.check_limits(self._context.host, charges):
            if record.exceeded:
                records_by_call.setdefault(record.call, []).append(record)
        return [(calls[index], records) for index, records in records_by_call.items()]

    async def _obtain_approvals(self, keep_alive: KeepAlive) -> _Denial | None:
        asked = [call for call in self._calls if call.needs_approval]
        queries = []
        for call in asked:
            try:
                approval_call = self._describe_call(call.judged)
            except (ValueError, RecursionError):
                return _Denial(call, f"{FAILED}:invalid_text")
            if rejection := self._rejections.get(approval_call.sha256):
                call.approval = rejection
                return _Denial(call, "approval_rejected")
            queries.append(ApprovalQuery(approval_call, call.over_limit))
        service = self._services.approvals
        approvals = await service.request_approvals(queries, self._policy.approvals)
        if approvals is None:
            self._count_event("max_pending")
            return _Denial(asked[0], "max_pending")
        for call, approval in zip(asked, approvals, strict=True):
            call.approval = approval
        pending = {
            approval.id: call
            for call, approval in zip(asked, approvals, strict=True)
            if approval.status == "pending"
        }
        return await self._wait_for_approvals(pending, keep_alive) if pending else None

    async def _wait_for_approvals(
        self, pending: dict[str, _CallState], keep_alive: KeepAlive
    ) -> _Denial | None:
        context, config = self._context, self._policy.approvals
        remaining = context.deadline - time.monotonic() - DEADLINE_MARGIN
        timeout = 0 if self._has_timed_out else min(config.wait_timeout, remaining)
        states = await self._services.approvals.wait_for_decisions(
            context, pending, timeout, config.max_pending, keep_alive
        )
        denial = None
        for approval_id, approval in states.items():
            call = pending.pop(approval_id)
            call.approval = approval or call.approval
            if approval is None:
                denial = _Denial(call, "approval_missing")
            elif approval.status == "rejected":
                self._rejections[approval.call.sha256] = approval
                denial = _Denial(call, "approval_rejected")
            elif approval.status == "consumed":
                denial = denial or _Denial(call, "approval_consumed")
        if pending and not denial:
            self._has_timed_out = True
            self._count_event("timeout")
            return _Denial(next(iter(pending.values())), "approval_pending")
        return denial

    async def _check_shadow_limits(self, results: list[JudgeResult]) -> None:
        """Shadow mode counts nothing, so it sees this reply's calls and the enforced counts."""
        calls = _list_calls(results, is_shadow=True)
        for call, records in await self._find_exceeded_limits(calls):
            denial = _mark_over_limit(call, records) or _Denial(call, "require_approval")
            await self._deny_call(results, denial)

    async def _deny_call(self, results: list[JudgeResult], denial: _Denial) -> None:
        call = denial.call
        result, judged = results[call.result_index], call.judged
        verdict = result.verdict.copy_with(allow=False, reason=denial.reason)
        if denial.reason == "approval_rejected" and call.approval:
            judged = replace(judged, rejection_note=call.approval.note)
        denied = replace(result, verdict=verdict, judged_call=judged)
        # Set before the await, so that a cancelled request logs the denial, without its raw text.
        results[call.result_index] = replace(denied, text="")
        results[call.result_index] = await self._policy.prepare_retention(denied)

    def _describe_call(self, judged: JudgedCall) -> ApprovalCall:
        context = self._context
        return ApprovalCall(
            host=context.host,
            caller=context.caller.name,
            requester=context.caller.identity,
            subject=context.subject,
            subject_verified=context.subject_verified,
            end_users=context.end_users,
            tool=judged.call.name,
            arguments=dict(judged.call.args),
        )

    def _count_event(self, event: str) -> None:
        self._metrics.approvals.labels(self._context.host, event).inc()

    def _count_excess(self, call: _CallState, result: str) -> None:
        entry_name = call.judged.decision.entry_name
        self._metrics.limits_exceeded.labels(self._context.host, entry_name, result).inc()


def _list_calls(results: Sequence[JudgeResult], *, is_shadow: bool) -> list[_CallState]:
    calls: list[_CallState] = []
    for result_index, result in enumerate(results):
        judged = result.judged_call
        if judged and judged.is_shadow == is_shadow:
            charges = list(map(_build_charge, judged.decision.limits))
            calls.append(_CallState(len(calls), result_index, judged, charges))
    return calls


def _mark_over_limit(call: _CallState, exceeded_limits: Sequence[LimitRecord]) -> _Denial | None:
    """Make `call` need an approval that overrides `exceeded_limits`, or return its denial."""
    if not all(map(call.can_override, exceeded_limits)):
        return _Denial(call, "limit_exceeded", exceeded_limits)
    call.over_limit = True
    return None


def _build_release(call: _CallState) -> CallRelease:
    approval = call.approval
    return CallRelease(call.charges, ApprovalUse(approval.id, approval.call) if approval else None)


def _build_charge(limit: EvaluatedLimit) -> LimitCharge:
    config = limit.config
    return LimitCharge(
        tool=limit.entry_name,
        index=limit.index,
        group_by=config.group_by or "",
        group=limit.group,
        window_seconds=config.window_seconds,
        max_calls=config.max_calls,
        sum=config.sum,
        amount=limit.amount,
        max_sum=config.max_sum,
    )
