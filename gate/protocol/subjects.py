"""Erasable subjects. From version 4, a receipt signs a salted hash in place of each subject.

The functions take a receipt's JSON fields. A receipt and each of its approvals can have a subject.
"""

import hashlib
import secrets
from collections.abc import Mapping
from typing import Any

from logitgate.gate.protocol.receipts import SubjectFields

Disclosures = dict[str, tuple[str, str]]
"""The `subject` and `subject_salt` of each `subject_sha256` that has not been erased."""


def hash_subject(subject: str, salt: str) -> str:
    return hashlib.sha256(f"{salt}\n{subject}".encode()).hexdigest()


def build_subject_fields(record: SubjectFields) -> dict[str, str]:
    """Return a new salt and hash for the record's subject, or `{}` if it needs none."""
    if record.subject is None or record.subject_sha256 is not None:
        return {}
    salt = secrets.token_hex(16)
    return {"subject_salt": salt, "subject_sha256": hash_subject(record.subject, salt)}


def get_disclosures(receipt: Mapping[str, Any]) -> Disclosures:
    return {
        part["subject_sha256"]: (part["subject"], part["subject_salt"])
        for part in (receipt, *receipt.get("approvals", ()))
        if "subject_salt" in part
    }


def replace_disclosures(receipt: Mapping[str, Any], disclosures: Disclosures) -> dict[str, Any]:
    """Return a copy that shows only the subjects in `disclosures`. `{}` gives the signed form."""
    fields = _replace_subject(receipt, disclosures)
    if "approvals" in fields:
        fields["approvals"] = [_replace_subject(part, disclosures) for part in fields["approvals"]]
    return fields


def has_valid_subjects(receipt: Mapping[str, Any]) -> bool:
    """Return whether each subject that the receipt shows matches its signed hash."""
    return all(map(_is_valid_subject, (receipt, *receipt.get("approvals", ()))))


def count_erased_subjects(receipt: Mapping[str, Any]) -> int:
    parts = (receipt, *receipt.get("approvals", ()))
    return sum("subject_sha256" in part and part["subject"] is None for part in parts)


def _replace_subject(part: Mapping[str, Any], disclosures: Disclosures) -> dict[str, Any]:
    fields = dict(part)
    # Without a hash, `subject` is signed as it is: null, or the subject of an earlier version.
    if "subject_sha256" not in fields:
        return fields
    if disclosure := disclosures.get(fields["subject_sha256"]):
        fields["subject"], fields["subject_salt"] = disclosure
    else:
        fields["subject"] = None
        fields.pop("subject_salt", None)
    return fields


def _is_valid_subject(part: Mapping[str, Any]) -> bool:
    if "subject_sha256" not in part:
        return True
    if "subject" not in part:
        return False
    subject, salt = part["subject"], part.get("subject_salt")
    if subject is None:
        return "subject_salt" not in part
    # A line feed in the salt would move the boundary between the salt and the subject.
    if not isinstance(subject, str) or not isinstance(salt, str) or "\n" in salt:
        return False
    return bool(hash_subject(subject, salt) == part["subject_sha256"])
