"""Releasing a reply's tool calls: counting their limits and consuming their approvals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from logitgate.gate.protocol.receipts import ApprovalRecord, LimitRecord
from logitgate.server.audit import approvals
from logitgate.server.audit.approvals import ApprovalCall, StoredApproval
from logitgate.server.audit.database import Database
from logitgate.server.audit.encryption import DataCipher
from logitgate.server.audit.limits import LimitCharge, LimitCounter

ReleaseFailureReason = Literal[
    "limit_exceeded",
    "approval_pending",
    "approval_rejected",
    "approval_consumed",
    "approval_missing",
]


@dataclass(frozen=True)
class ApprovalUse:
    """An approval to consume, and the call that it must be for."""

    id: str
    call: ApprovalCall


@dataclass(frozen=True)
class CallRelease:
    """What the release of one tool call counts and consumes."""

    limits: Sequence[LimitCharge] = ()
    approval: ApprovalUse | None = None


@dataclass(frozen=True)
class ReleaseRecords:
    """The receipt's records of a release that succeeded."""

    limits: list[LimitRecord]
    approvals: list[ApprovalRecord]


@dataclass(frozen=True)
class ReleaseFailure:
    """The first call that cannot be released. Nothing was counted, consumed or logged."""

    call_index: int
    reason: ReleaseFailureReason
    exceeded_limits: list[LimitRecord]


def release_calls(
    db: Database, cipher: DataCipher, host: str, calls: Sequence[CallRelease]
) -> ReleaseRecords | ReleaseFailure:
    """Check every call before the first write. The transaction must hold `lock_shared_state`."""
    counter = LimitCounter(db, cipher, host)
    records = ReleaseRecords([], [])
    for call_index, call in enumerate(calls):
        limit_records = counter.add_call(call_index, call.limits)
        exceeded_limits = [record for record in limit_records if record.exceeded]
        may_exceed = False
        if call.approval:
            approval = _load_approved(db, cipher, call.approval, records)
            if isinstance(approval, str):
                return ReleaseFailure(call_index, approval, exceeded_limits)
            records.approvals.append(approval.to_record(call_index))
            # Only an approver who was shown that the call exceeds a limit can override it.
            may_exceed = approval.over_limit
        if exceeded_limits and not may_exceed:
            return ReleaseFailure(call_index, "limit_exceeded", exceeded_limits)
        records.limits.extend(limit_records)
    counter.store_counts()
    for record in records.approvals:
        approvals.mark_consumed(db, record.id)
    return records


def _load_approved(
    db: Database, cipher: DataCipher, use: ApprovalUse, records: ReleaseRecords
) -> StoredApproval | ReleaseFailureReason:
    """Return the approval, or why it cannot be consumed. `records` has the earlier calls."""
    approval = approvals.get_approval(db, cipher, use.id)
    if approval is None or not approvals.is_same_call(approval.call, use.call):
        return "approval_missing"
    if approval.status == "pending":
        return "approval_pending"
    if approval.status == "rejected":
        return "approval_rejected"
    if approval.status == "consumed" or any(record.id == use.id for record in records.approvals):
        return "approval_consumed"
    return approval
