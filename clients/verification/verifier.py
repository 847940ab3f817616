"""Checking receipts offline: signatures, commitments, bindings and the gate's arithmetic."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import TypeAdapter, ValidationError

from logitgate.clients.evaluation.cases import EvalResult
from logitgate.clients.verification import arithmetic, bindings
from logitgate.clients.verification.records import CheckResults, Record
from logitgate.gate.answer.equality import ConditionGate
from logitgate.gate.files import hash_json
from logitgate.gate.protocol import keys, subjects, views
from logitgate.gate.protocol.receipts import AnswerReceipt, AnyReceipt

_RECEIPT: TypeAdapter[AnyReceipt] = TypeAdapter(AnyReceipt)
_CHECKS_BY_KIND: dict[str, Callable[[Any, ConditionGate], CheckResults]] = {
    "answer": arithmetic.check_answer_receipt,
    "revise": arithmetic.check_revise_receipt,
    "refusal": arithmetic.check_refusal_receipt,
}
_CONTROL_ARMS = ("swapped", "hidden")


class Verifier:
    """Checks records one at a time, and remembers what later records must agree with."""

    def __init__(self, public_keys: Sequence[Ed25519PublicKey], gate: ConditionGate) -> None:
        self._keys = {keys.get_key_id(key): key for key in public_keys}
        self._gate = gate
        self._view_commitments: dict[str, str] = {}
        self._full_commitments: dict[str, str] = {}
        self._seen: set[int] = set()
        self._caveat_counts: Counter[str] = Counter()

    @property
    def caveats(self) -> list[str]:
        """The parts of the checked records that no signature covers, each with its count."""
        unopened_count = len(self._view_commitments.keys() - self._full_commitments.keys())
        counts = self._caveat_counts + Counter(
            {"commitments, whose full receipts were not given": unopened_count}
        )
        return [f"{caveat} ({count:,})" for caveat, count in counts.items()]

    def find_problems(self, record: Record) -> list[str]:
        try:
            checks = self._check_unique(record) | (
                self._check_signed_record(record, record.receipt)
                if record.receipt is not None
                else self._check_unsigned_row(record)
            )
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
            return ["it does not have the shape that the server sends"]
        return [problem for problem, passed in checks.items() if not passed]

    def _check_signed_record(self, record: Record, raw: dict[str, Any]) -> CheckResults:
        key = self._keys.get(str(raw.get("key_id")))
        if not key:
            return {"it is not signed by a trusted key": False}
        if not keys.is_signed_by(raw, key):
            return {"the signature does not match": False}
        try:
            receipt = _RECEIPT.validate_python(raw)
        except ValidationError:
            return {"this release cannot read it: upgrade logitgate": False}
        if receipt.outcome == "violation":
            return {"it is a genuine record of a gate violation": False}
        response = record.response or {}
        is_partial = bindings.is_partial(record, receipt)
        caveats = {
            "the request, where only its receipt or response was given": record.request is None,
            "the output, where only its receipt was given": not response,
            "the text of streams, where the signed events were not all given": is_partial,
            "`created` in version 1 chat responses": receipt.version == 1 and "created" in response,
            "requests that were begun and not completed, which are unproven": (
                receipt.outcome == "started"
            ),
            "subjects that have been erased or removed": subjects.count_erased_subjects(raw),
            "the `state` in responses": bool(response.get("state")),
            "rows' expectations, ids and other columns, and that no row was removed": record.row,
            "screens' and rules' verdicts, beyond the server's word": any(
                verdict.judge != "condition" for verdict in receipt.verdicts
            ),
            "masks, beyond the server's word": raw.get("masks"),
        }
        self._caveat_counts.update(caveat for caveat, applies in caveats.items() if applies)
        checks = _CHECKS_BY_KIND[receipt.kind](receipt, self._gate)
        checks |= bindings.check_bindings(record, receipt)
        if isinstance(receipt, AnswerReceipt):
            checks |= self._check_commitment(receipt, raw)
        if record.row and receipt.kind == "revise":
            self._mark_seen(record, "served", _hash_revise_request(record.row))
        return checks

    def _check_unsigned_row(self, record: Record) -> CheckResults:
        """A row without a response can only have failed, unless a control arm made it."""
        row = record.row
        assert row is not None
        arm = row.id.partition("/")[0]
        if arm in _CONTROL_ARMS and row.family == f"{arm} arm" and row.decision:
            self._caveat_counts["rows of control arms, which run outside the server"] += 1
            has_served_row = hash((record.file, "served", _hash_revise_request(row))) in self._seen
            is_exact = row.text == row.expected
            is_valid = has_served_row and row.passed == is_exact
            return {"a control arm's row does not follow a served one": is_valid}
        self._caveat_counts["failed rows that had no response"] += 1
        result = (row.passed, row.decision, row.text, row.margin)
        has_no_result = result == (False, None, None, None)
        return {"a row with no receipt claims a result": has_no_result and row.error is not None}

    def _check_unique(self, record: Record) -> CheckResults:
        signature = (record.receipt or {}).get("signature")
        return {
            "it occurs twice in its file": not signature
            or self._mark_seen(record, "receipt", str(signature)),
            "its row's id occurs twice": not record.row
            or self._mark_seen(record, "row", record.row.id),
        }

    def _mark_seen(self, record: Record, *key_parts: str) -> bool:
        """Return whether the key is new in the record's file. Without a file it always is."""
        previous_count = len(self._seen)
        self._seen.add(hash((record.file, *key_parts)))
        return record.file is None or len(self._seen) > previous_count

    def _check_commitment(self, receipt: AnswerReceipt, raw: dict[str, Any]) -> CheckResults:
        if receipt.commitment:
            self._view_commitments[receipt.id] = receipt.commitment
        elif receipt.outcome == "complete" and views.has_hidden_fields(receipt):
            self._full_commitments[receipt.id] = keys.compute_commitment(raw)
        commitments = {
            seen[receipt.id]
            for seen in (self._view_commitments, self._full_commitments)
            if receipt.id in seen
        }
        return {"the commitment is not to this full receipt": len(commitments) < 2}


def _hash_revise_request(row: EvalResult) -> str:
    return hash_json([row.request.get("source"), row.request.get("draft")])
