"""Checks that a receipt's attempts, approvals and limits agree with its verdicts and decision."""

from logitgate.clients.verification.records import CheckResults
from logitgate.gate.protocol.receipts import AnswerReceipt, ApprovalRecord, LimitRecord, Verdict


def check_call_records(receipt: AnswerReceipt) -> CheckResults:
    indices = set(range(len(receipt.attempts)))
    records: list[Verdict | ApprovalRecord | LimitRecord]
    records = [*receipt.verdicts, *receipt.approvals, *receipt.limits]
    named_indices = {record.attempt for record in records if record.attempt is not None}
    denied_indices = {
        verdict.attempt
        for verdict in receipt.verdicts
        if verdict.at == "tool_call" and verdict.enforced and not verdict.allow
    }
    checks = {
        "a record names an attempt that it does not have": named_indices <= indices,
        "an attempt was retried without a denied call": indices <= denied_indices,
        "an approval's decision lacks its approver or its time": all(
            map(_is_consistent_approval, receipt.approvals)
        ),
        "a limit's count is above max_calls, and it is not marked as exceeded": all(
            limit.exceeded or limit.max_calls is None or limit.call_count <= limit.max_calls
            for limit in receipt.limits
        ),
    }
    if receipt.outcome == "complete" and receipt.decision in ("allow", "ungated"):
        checks |= _check_released_calls(receipt)
    return checks


def _is_consistent_approval(approval: ApprovalRecord) -> bool:
    is_pending = approval.approved is None
    return is_pending == (approval.approver is None) == (approval.decided is None)


def _check_released_calls(receipt: AnswerReceipt) -> CheckResults:
    approvals = [approval for approval in receipt.approvals if approval.attempt is None]
    approved_calls = {approval.call for approval in approvals if approval.approved}
    requested_calls = {approval.call for approval in approvals}
    excess_calls = {
        limit.call for limit in receipt.limits if limit.attempt is None and limit.exceeded
    }
    approved_ids = [approval.id for approval in approvals if approval.approved]
    return {
        "a call was released without its approval": requested_calls <= approved_calls,
        "a call past a limit was released without an approval": excess_calls <= approved_calls,
        "one approval released two calls": len(set(approved_ids)) == len(approved_ids),
    }
