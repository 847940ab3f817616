"""A receipt as a row of `entries`: its signed form in the chain, and its subjects beside it."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic_core import to_json

from logitgate.gate.protocol import chain, subjects
from logitgate.server.audit.database import BATCH_SIZE, Database
from logitgate.server.audit.encryption import DataCipher

LINK_COLUMNS = ("replica", "sequence", "previous", "key_id", "signature")
COLUMNS = (*LINK_COLUMNS, "body", *chain.INDEXED, "disclosures", "approver_hashes")


class EntryRow(NamedTuple):
    """The columns of an entry that do not depend on its position in a chain."""

    body: str
    index_values: dict[str, str | int | None]
    disclosures: bytes | None = None
    approver_hashes: str | None = None


def build_row(cipher: DataCipher, receipt: Mapping[str, Any]) -> EntryRow:
    """Return the row of a signed receipt's fields."""
    index_values = chain.get_index_values(receipt)
    disclosures = subjects.get_disclosures(receipt)
    if not disclosures:
        return EntryRow(_encode_body(receipt), index_values)
    if receipt["subject"] is not None:
        index_values["subject"] = cipher.hash_subject(receipt["subject"])
    approvers = [approval["subject"] for approval in receipt.get("approvals", ())]
    approver_hashes = [cipher.hash_subject(name) for name in approvers if name is not None]
    return EntryRow(
        _encode_body(subjects.replace_disclosures(receipt, {})),
        index_values,
        cipher.encrypt_json(disclosures, receipt["id"]),
        " ".join(approver_hashes) or None,
    )


def decrypt_disclosures(
    cipher: DataCipher, receipt_id: str, ciphertext: bytes | None
) -> subjects.Disclosures:
    pairs = cipher.decrypt_json(ciphertext, receipt_id) or {}
    return {sha256: (subject, salt) for sha256, (subject, salt) in pairs.items()}


def decode_receipt(cipher: DataCipher, receipt_id: str, body: str, ciphertext: bytes | None) -> str:
    """Return the receipt's JSON, with the subjects that have not been erased."""
    if disclosures := decrypt_disclosures(cipher, receipt_id, ciphertext):
        return _encode_body(subjects.replace_disclosures(json.loads(body), disclosures))
    return body


def erase_subject(db: Database, cipher: DataCipher, subject: str) -> int:
    """Remove `subject` from a batch of entries. Return how many, which is 0 when none is left."""
    subject_hash = cipher.hash_subject(subject)
    select = "SELECT replica, sequence, id, subject, disclosures, approver_hashes FROM entries"
    rows = db.execute(f"{select} WHERE subject = ? LIMIT ?", [subject_hash, BATCH_SIZE])
    rows = rows or db.execute(
        f"{select} WHERE approver_hashes IS NOT NULL AND approver_hashes LIKE ? LIMIT ?",
        [f"%{subject_hash}%", BATCH_SIZE],
    )
    for replica, sequence, receipt_id, indexed_hash, ciphertext, approver_hashes in rows:
        disclosures = decrypt_disclosures(cipher, receipt_id, ciphertext)
        remaining = {sha256: pair for sha256, pair in disclosures.items() if pair[0] != subject}
        other_approvers = [h for h in (approver_hashes or "").split() if subject_hash not in h]
        db.execute(
            "UPDATE entries SET subject = ?, disclosures = ?, approver_hashes = ? "
            "WHERE replica = ? AND sequence = ?",
            [
                None if indexed_hash == subject_hash else indexed_hash,
                cipher.encrypt_json(remaining, receipt_id) if remaining else None,
                " ".join(other_approvers) or None,
                replica,
                sequence,
            ],
        )
    return len(rows)


def _encode_body(receipt: Mapping[str, Any]) -> str:
    return to_json(receipt, ensure_ascii=True).decode()
