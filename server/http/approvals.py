"""The routes on which a person decides tool calls."""

from fastapi import APIRouter, Depends

from logitgate.gate.protocol.approvals import Approval, ApprovalAnswer, ApprovalList
from logitgate.gate.protocol.errors import RequestError
from logitgate.server.audit.approvals import ApprovalDecision, StoredApproval
from logitgate.server.http.depends import ContextDependency, ServiceDependency, SnapshotDependency
from logitgate.server.service import Service


async def _require_approver(snapshot: SnapshotDependency, context: ContextDependency) -> None:
    if not await snapshot.is_approver(context.caller):
        message = 'This route needs the audit key, or a key or token with the role "approver".'
        raise RequestError("approver_only", message)


router = APIRouter(dependencies=[Depends(_require_approver)])


@router.get("/approvals")
async def list_approvals(service: ServiceDependency, context: ContextDependency) -> ApprovalList:
    """The calls that are still pending, oldest first."""
    pending, identity = await service.audit_log.list_pending_approvals(), context.caller.identity
    return ApprovalList(approvals=[approval.to_wire(identity) for approval in pending])


@router.get("/approvals/{approval_id}")
async def get_approval(
    approval_id: str, service: ServiceDependency, context: ContextDependency
) -> Approval:
    """One approval, pending or decided, until it expires."""
    return (await _load_approval(service, approval_id)).to_wire(context.caller.identity)


@router.post("/approvals/{approval_id}")
async def decide_approval(
    approval_id: str, body: ApprovalAnswer, service: ServiceDependency, context: ContextDependency
) -> Approval:
    """Approve or reject a pending call. The first decision is final."""
    caller = context.caller
    decision = ApprovalDecision(
        approve=body.approve,
        approver=caller.name,
        identity=caller.identity,
        subject=caller.subject,
        note=body.note,
    )
    result = await service.approvals.decide_approval(approval_id, decision)
    if isinstance(result, StoredApproval):
        return result.to_wire(caller.identity)
    if result == "own_call":
        raise RequestError("own_call", "This key or token made the call, and cannot approve it.")
    approval = await _load_approval(service, approval_id)
    action = "rejected" if approval.status == "rejected" else "approved"
    approver = approval.approver_subject or approval.approver
    raise RequestError("already_decided", f"{approver} has already {action} this call.")


async def _load_approval(service: Service, approval_id: str) -> StoredApproval:
    if approval := await service.audit_log.get_approval(approval_id):
        return approval
    raise RequestError("unknown_approval", "No approval has this id, or it has expired.")
