"""Signing receipts, logging them, and signing the view that a caller gets."""

from collections.abc import Sequence
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from logitgate.gate.protocol import keys, subjects, views
from logitgate.gate.protocol.grants import Grant
from logitgate.gate.protocol.receipts import AnswerReceipt, Receipt
from logitgate.gate.protocol.wire import RetainedText
from logitgate.server.audit.log import AuditLog
from logitgate.server.audit.release import CallRelease, ReleaseFailure, ReleaseRecords
from logitgate.server.auth.grants import GrantError


class ReceiptSigner:
    """Signs each receipt with the server's key, and returns it once it is in the audit log."""

    def __init__(self, key: Ed25519PrivateKey, audit_log: AuditLog) -> None:
        self._key, self._audit_log = key, audit_log
        self._key_id = keys.get_key_id(key.public_key())
        self.public_key = keys.encode_public_pem(key.public_key())

    async def record_receipt[R: Receipt](
        self,
        receipt: R,
        grant: Grant | None = None,
        texts: Sequence[RetainedText] = (),
        max_commit_delay: float = 0.0,
    ) -> R:
        """Log `receipt`, spend `grant` and retain `texts` in one transaction."""
        signed, fields = self._sign_receipt(receipt)
        if failure := await self._audit_log.append_receipt(fields, grant, texts, max_commit_delay):
            raise GrantError(failure, grant)
        return signed

    async def commit_calls(
        self,
        receipt: AnswerReceipt,
        calls: Sequence[CallRelease],
        texts: Sequence[RetainedText] = (),
    ) -> AnswerReceipt | ReleaseFailure:
        """Count the limits of `calls`, consume their approvals and log `receipt`, or do nothing.

        The receipt that is logged and returned has their records in `limits` and `approvals`.
        """

        def sign_with_records(records: ReleaseRecords) -> AnswerReceipt:
            limits = [*receipt.limits, *records.limits]
            approvals = [*receipt.approvals, *records.approvals]
            return self._sign_receipt(receipt.copy_with(limits=limits, approvals=approvals))[0]

        return await self._audit_log.commit_calls(receipt.host, calls, sign_with_records, texts)

    def flush(self) -> None:
        self._audit_log.flush()

    def get_caller_view(self, full: AnswerReceipt) -> AnswerReceipt:
        if not views.has_hidden_fields(full):
            return full
        view = views.build_caller_view(full, keys.compute_commitment(full.to_dict()))
        return self._sign_receipt(view)[0]

    def _sign_receipt[R: Receipt](self, receipt: R) -> tuple[R, dict[str, Any]]:
        """Return the signed receipt, and its fields."""
        if isinstance(receipt, AnswerReceipt) and (receipt.masks or receipt.approvals):
            receipt = receipt.clear_token_fields() if receipt.has_masked_answer else receipt
            approvals = [
                approval.copy_with(**subjects.build_subject_fields(approval))
                for approval in receipt.approvals
            ]
            receipt = receipt.copy_with(approvals=approvals)
        updates = subjects.build_subject_fields(receipt) | {"key_id": self._key_id}
        fields = receipt.to_dict() | updates
        fields["signature"] = updates["signature"] = keys.sign_fields(fields, self._key)
        return receipt.copy_with(**updates), fields
