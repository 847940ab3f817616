"""Tool calls that wait for a person's approval. Calls and approvers' subjects are encrypted."""

import json
import secrets
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import JsonValue

from logitgate.gate.protocol import hashing
from logitgate.gate.protocol.approvals import Approval, ApprovalStatus
from logitgate.gate.protocol.chain import replace_nul
from logitgate.gate.protocol.receipts import ApprovalRecord
from logitgate.server.audit.database import BATCH_SIZE, Database, insert_rows
from logitgate.server.audit.encryption import DataCipher

DecisionFailure = Literal["unknown_approval", "already_decided", "own_call"]

_SELECT = (
    "SELECT id, status, created, expires, over_limit, call, decided, approver, decision "
    "FROM approvals"
)


@dataclass(frozen=True, kw_only=True)
class ApprovalCall:
    """A tool call, and who made it. An approval is valid only for a call that equals it."""

    host: str
    caller: str
    requester: str
    """The identity of the key or token. It cannot approve the call, and has `max_pending`."""
    subject: str | None = None
    subject_verified: bool = False
    end_users: tuple[str, ...] = ()
    """Other subjects whose erasure deletes the approval."""
    tool: str
    arguments: JsonValue
    sha256: str = field(init=False)
    """The receipt's `call_sha256`. It is computed here, so that a bad value fails in the caller."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "sha256", hashing.hash_tool_call(self.tool, self.arguments))


@dataclass(frozen=True)
class ApprovalQuery:
    """A call that needs an approval. With `over_limit`, the approver is shown that it is."""

    call: ApprovalCall
    over_limit: bool = False


@dataclass(frozen=True, kw_only=True)
class ApprovalDecision:
    """An approver's answer."""

    approve: bool
    approver: str
    """The name of the key or issuer."""
    identity: str
    """The identity of the key or token, comparable with `ApprovalCall.requester`."""
    subject: str | None = None
    note: str | None = None


@dataclass(frozen=True, kw_only=True)
class StoredApproval:
    """An approval in the log."""

    id: str
    status: ApprovalStatus
    created: float
    expires: float
    over_limit: bool
    call: ApprovalCall
    decided: int | None = None
    approver: str | None = None
    approver_subject: str | None = None
    note: str | None = None

    def to_record(self, call_index: int) -> ApprovalRecord:
        return ApprovalRecord(
            id=self.id,
            call=call_index,
            call_sha256=self.call.sha256,
            approved=None if self.status == "pending" else self.status != "rejected",
            approver=self.approver,
            subject=self.approver_subject,
            decided=self.decided,
        )

    def to_wire(self, reader_identity: str | None = None) -> Approval:
        call = self.call
        return Approval(
            id=self.id,
            host=call.host,
            tool=call.tool,
            args=call.arguments,
            caller=call.caller,
            subject=call.subject,
            subject_verified=call.subject_verified,
            over_limit=self.over_limit,
            created=int(self.created),
            expires=int(self.expires),
            status=self.status,
            own_call=call.requester == reader_identity,
            approver=self.approver,
            approver_subject=self.approver_subject,
            decided=self.decided,
            note=self.note,
        )


@dataclass(frozen=True)
class ApprovalMatch:
    """The approval of one call. `is_new` is true for the one request that created it."""

    approval: StoredApproval
    is_new: bool


def request_approvals(
    db: Database,
    cipher: DataCipher,
    queries: Sequence[ApprovalQuery],
    expiry_seconds: float,
    max_pending: int,
) -> list[ApprovalMatch] | None:
    """Find or create an approval for each call of one reply.

    Return None, and create none, if the requester would have more than `max_pending` on the host.
    """
    now = time.time()
    matches: list[ApprovalMatch] = []
    for query in queries:
        # Two identical calls in one reply need two approvals, since each is consumed once.
        used_ids = {match.approval.id for match in matches}
        usable = _find_usable(db, cipher, query)
        if existing := next((approval for approval in usable if approval.id not in used_ids), None):
            matches.append(ApprovalMatch(existing, is_new=False))
            continue
        approval = StoredApproval(
            id=secrets.token_hex(16),
            status="pending",
            created=now,
            expires=now + expiry_seconds,
            over_limit=query.over_limit,
            call=query.call,
        )
        matches.append(ApprovalMatch(approval, is_new=True))
    new_approvals = [match.approval for match in matches if match.is_new]
    if not new_approvals:
        return matches
    if _count_pending(db, cipher, new_approvals[0].call) + len(new_approvals) > max_pending:
        return None
    insert_rows(db, "approvals", [_build_row(cipher, approval) for approval in new_approvals])
    return matches


def decide_approval(
    db: Database, cipher: DataCipher, approval_id: str, decision: ApprovalDecision
) -> StoredApproval | DecisionFailure:
    """Record the first decision of a pending approval, and return the approval."""
    approval = get_approval(db, cipher, approval_id)
    if approval is None:
        return "unknown_approval"
    if approval.status != "pending":
        return "already_decided"
    if decision.approve and decision.identity == approval.call.requester:
        return "own_call"
    db.execute(
        "UPDATE approvals SET status = ?, decided = ?, approver = ?, approver_hash = ?, "
        "decision = ? WHERE id = ?",
        [
            "approved" if decision.approve else "rejected",
            int(time.time()),
            decision.approver,
            None if decision.subject is None else cipher.hash_subject(decision.subject),
            cipher.encrypt_json([decision.subject, decision.note], f"{approval.id} decision"),
            approval.id,
        ],
    )
    return get_approval(db, cipher, approval_id) or "unknown_approval"


def get_approval(db: Database, cipher: DataCipher, approval_id: str) -> StoredApproval | None:
    """Return None if it does not exist, has expired or has been erased."""
    return next(iter(_select_approvals(db, cipher, "id = ?", replace_nul(approval_id))), None)


def list_pending(db: Database, cipher: DataCipher) -> list[StoredApproval]:
    """Return the pending approvals, oldest first."""
    return _select_approvals(db, cipher, "status = 'pending'")


def poll_approvals(
    db: Database, cipher: DataCipher, approval_ids: Collection[str]
) -> dict[str, StoredApproval | None]:
    """Return those of `approval_ids` that are not pending. An expired or erased one is None."""
    has_id = f"id {db.in_json_array}"
    statement = f"SELECT id FROM approvals WHERE {has_id} AND status = 'pending' AND expires > ?"
    pending_rows = db.execute(statement, [json.dumps(list(approval_ids)), time.time()])
    ended_ids = set(approval_ids) - {approval_id for (approval_id,) in pending_rows}
    if not ended_ids:
        return {}
    decided = _select_approvals(db, cipher, has_id, json.dumps(list(ended_ids)))
    return dict.fromkeys(ended_ids) | {approval.id: approval for approval in decided}


def is_same_call(first: ApprovalCall, second: ApprovalCall) -> bool:
    """Compare canonical hashes, since Python's `==` takes `true` for `1`."""
    return _encode_call_key(first) == _encode_call_key(second)


def mark_consumed(db: Database, approval_id: str) -> None:
    db.execute("UPDATE approvals SET status = 'consumed' WHERE id = ?", [approval_id])


def cancel_approved(db: Database) -> None:
    """Delete unconsumed approvals after a restore, which may have undone their consumption."""
    db.execute("DELETE FROM approvals WHERE status = 'approved'")


def erase_subject(db: Database, cipher: DataCipher, subject: str) -> int:
    """Delete the calls of `subject`, and its name and notes as an approver. Return how many."""
    subject_hash = cipher.hash_subject(subject)
    deleted_rows = db.execute(
        "DELETE FROM approvals WHERE subject_hashes LIKE ? RETURNING id", [f"%{subject_hash}%"]
    )
    updated_rows = db.execute(
        "UPDATE approvals SET approver_hash = NULL, decision = NULL WHERE approver_hash = ? "
        "RETURNING id",
        [subject_hash],
    )
    return len(deleted_rows) + len(updated_rows)


def erase_approvals(db: Database, approval_ids: Collection[str]) -> int:
    ids_json = json.dumps([replace_nul(approval_id) for approval_id in approval_ids])
    statement = f"DELETE FROM approvals WHERE id {db.in_json_array} RETURNING id"
    return len(db.execute(statement, [ids_json]))


def delete_expired(db: Database) -> int:
    """Delete a batch of expired approvals, and return how many."""
    selection = "SELECT id FROM approvals WHERE expires <= ? LIMIT ?"
    statement = f"DELETE FROM approvals WHERE id IN ({selection}) RETURNING id"
    return len(db.execute(statement, [time.time(), BATCH_SIZE]))


def _find_usable(db: Database, cipher: DataCipher, query: ApprovalQuery) -> list[StoredApproval]:
    """Return the call's approved approvals, and then its pending ones."""
    condition = "call_hash = ? AND status IN ('approved', 'pending')"
    call_hash = cipher.hash_value("call", _encode_call_key(query.call))
    candidates = _select_approvals(db, cipher, condition, call_hash)
    usable = [approval for approval in candidates if approval.over_limit or not query.over_limit]
    return sorted(usable, key=lambda approval: approval.status == "pending")


def _count_pending(db: Database, cipher: DataCipher, call: ApprovalCall) -> int:
    ((pending_count,),) = db.execute(
        "SELECT count(*) FROM approvals "
        "WHERE requester_hash = ? AND host = ? AND status = 'pending' AND expires > ?",
        [cipher.hash_value("requester", call.requester), call.host, time.time()],
    )
    return int(pending_count)


def _encode_call_key(call: ApprovalCall) -> str:
    identity = [call.host, call.caller, call.requester, call.subject, call.subject_verified]
    return json.dumps([*identity, call.end_users, call.sha256])


def _build_row(cipher: DataCipher, approval: StoredApproval) -> list[object]:
    call = approval.call
    call_fields = {name: value for name, value in vars(call).items() if name != "sha256"}
    subjects = [name for name in (call.subject, *call.end_users) if name is not None]
    return [
        approval.id,
        approval.status,
        approval.created,
        approval.expires,
        call.host,
        cipher.hash_value("requester", call.requester),
        cipher.hash_value("call", _encode_call_key(call)),
        approval.over_limit,
        " ".join(map(cipher.hash_subject, subjects)),
        cipher.encrypt_json(call_fields, approval.id),
        *[None] * 4,
    ]


def _select_approvals(
    db: Database, cipher: DataCipher, condition: str, *values: object
) -> list[StoredApproval]:
    """Return the unexpired approvals that meet `condition`, oldest first."""
    statement = f"{_SELECT} WHERE {condition} AND expires > ? ORDER BY created, id"
    decoded = (_decode_row(cipher, row) for row in db.execute(statement, [*values, time.time()]))
    return [approval for approval in decoded if approval]


def _decode_row(cipher: DataCipher, row: tuple[Any, ...]) -> StoredApproval | None:
    approval_id, status, created, expires, over_limit, call, decided, approver, decision = row
    call_fields = cipher.decrypt_json(call, approval_id)
    if call_fields is None:
        return None
    call_fields["end_users"] = tuple(call_fields["end_users"])
    subject, note = cipher.decrypt_json(decision, f"{approval_id} decision") or (None, None)
    return StoredApproval(
        id=approval_id,
        status=status,
        created=created,
        expires=expires,
        over_limit=bool(over_limit),
        call=ApprovalCall(**call_fields),
        decided=decided,
        approver=approver,
        approver_subject=subject,
        note=note,
    )
