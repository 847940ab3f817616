"""Text and tool calls that are retained for review: encrypted, and outside the chain."""

import json
import math
import time
from collections.abc import Iterable, Mapping, Sequence

from logitgate.gate.protocol.chain import replace_nul
from logitgate.gate.protocol.wire import (
    LabelRequest,
    RetainedKind,
    RetainedText,
    RetainedTextPage,
    RetainedTextQuery,
)
from logitgate.server.audit.database import (
    BATCH_SIZE,
    IGNORE_CONFLICT,
    Conditions,
    Database,
    insert_rows,
)
from logitgate.server.audit.encryption import DataCipher

RetentionSeconds = Mapping[tuple[str, RetainedKind], int]
"""How long the config in force retains text, by host and kind."""

_PLAIN_COLUMNS = (
    "id", "created", "expires", "host", "caller", "judge", "name", "enforced", "label", "kind",
)  # fmt: skip
"""Every other field of a `RetainedText` is in `ciphertext`."""
_COLUMNS = (*_PLAIN_COLUMNS, "text", "tool_hash", "ciphertext")
MAX_PAGE_BYTES = 2**24
"""A page ends with the text that takes it past this size."""


def insert_texts(db: Database, cipher: DataCipher, texts: Sequence[RetainedText]) -> None:
    rows, subject_rows = [], []
    for text in texts:
        fields = text.model_dump()
        plain_values = [replace_nul(fields.pop(name)) for name in _PLAIN_COLUMNS]
        tool_hash = None if text.tool is None else cipher.hash_value("tool", text.tool)
        rows.append([*plain_values, "", tool_hash, cipher.encrypt_json(fields, text.id)])
        subjects = [name for name in (text.subject, *text.end_users) if name is not None]
        subject_rows += [(text.id, cipher.hash_subject(subject)) for subject in subjects]
    insert_rows(db, f"kept ({', '.join(_COLUMNS)})", rows, IGNORE_CONFLICT)
    insert_rows(db, "kept_subjects", subject_rows, IGNORE_CONFLICT)


def encrypt_plain_texts(db: Database, cipher: DataCipher) -> int:
    """Encrypt a batch of the rows that a version 3 server wrote, and return how many."""
    columns = (*_PLAIN_COLUMNS, "subject", "text")
    rows = db.execute(
        "DELETE FROM kept WHERE id IN (SELECT id FROM kept WHERE ciphertext IS NULL LIMIT ?) "
        f"RETURNING {', '.join(columns)}",
        [BATCH_SIZE],
    )
    texts = [RetainedText(**dict(zip(columns, row, strict=True))) for row in rows]
    for text in texts:
        text.kind = "denied_call" if text.judge == "tool" else "text"
    insert_texts(db, cipher, texts)
    return len(rows)


def label_text(db: Database, request: LabelRequest) -> bool:
    statement = "UPDATE kept SET label = ? WHERE id = ? RETURNING id"
    return bool(db.execute(statement, [request.label, replace_nul(request.id)]))


def erase_subject(db: Database, cipher: DataCipher, subject: str) -> int:
    """Delete a batch of the texts of `subject`. Return how many, which is 0 when none is left."""
    selection = "SELECT id FROM kept_subjects WHERE subject_hash = ?"
    return _delete_batch(db, selection, cipher.hash_subject(subject))


def erase_texts(db: Database, text_ids: Iterable[str]) -> int:
    ids_json = json.dumps([replace_nul(text_id) for text_id in text_ids])
    return len(db.execute(f"DELETE FROM kept WHERE id {db.in_json_array} RETURNING id", [ids_json]))


def delete_expired(db: Database, retention: RetentionSeconds) -> int:
    """Delete a batch of the texts that are past `expires` or `retention`, and return how many."""
    now = int(time.time())
    deleted_count = _delete_batch(db, "SELECT id FROM kept WHERE expires <= ?", now)
    selection = "SELECT id FROM kept WHERE host = ? AND kind = ? AND created <= ?"
    for (host, kind), seconds in retention.items():
        deleted_count += _delete_batch(db, selection, host, kind, _get_cutoff(seconds))
    return deleted_count


def list_texts(
    db: Database, cipher: DataCipher, retention: RetentionSeconds, query: RetainedTextQuery
) -> RetainedTextPage:
    """Return a page of texts, newest first."""
    conditions = _build_conditions(db, cipher, retention, query)
    candidates = db.execute(
        f"SELECT created, id, coalesce(length(ciphertext), 0) FROM kept WHERE {conditions.sql} "
        "ORDER BY created DESC, id DESC LIMIT ?",
        [*conditions.values, query.limit + 1],
    )
    text_ids, page_bytes, cursor = [], 0, None
    for created, text_id, size in candidates[: query.limit]:
        text_ids.append(text_id)
        page_bytes += size
        cursor = f"{created}.{text_id}"
        if page_bytes > MAX_PAGE_BYTES:
            break
    has_more = len(text_ids) < len(candidates)
    return RetainedTextPage(
        texts=_read_texts(db, cipher, text_ids), next=cursor if has_more else None
    )


def _read_texts(db: Database, cipher: DataCipher, text_ids: list[str]) -> list[RetainedText]:
    rows = db.execute(
        f"SELECT {', '.join(_PLAIN_COLUMNS)}, ciphertext FROM kept WHERE id {db.in_json_array} "
        "ORDER BY created DESC, id DESC",
        [json.dumps(text_ids)],
    )
    texts = []
    for *plain_values, ciphertext in rows:
        plain_fields = dict(zip(_PLAIN_COLUMNS, plain_values, strict=True))
        if decrypted_fields := cipher.decrypt_json(ciphertext, plain_fields["id"]):
            texts.append(RetainedText(**plain_fields, **decrypted_fields))
    return texts


def _build_conditions(
    db: Database, cipher: DataCipher, retention: RetentionSeconds, query: RetainedTextQuery
) -> Conditions:
    conditions = Conditions()
    conditions.add_term("expires > ?", int(time.time()))
    for (host, kind), seconds in retention.items():
        term = "(host <> ? OR kind <> ? OR created > ?)"
        conditions.add_term(term, host, kind, _get_cutoff(seconds))
    if query.kind:
        conditions.add_term(f"kind {db.in_json_array}", json.dumps(query.kind))
    if query.refused:
        conditions.add_term("kind <> 'allowed_call'")
    columns = {"host": query.host, "name": query.name, "coalesce(label, 'none')": query.label}
    for column, value in columns.items():
        if value is not None:
            conditions.add_term(f"{column} = ?", replace_nul(value))
    if query.subject is not None:
        term = "id IN (SELECT id FROM kept_subjects WHERE subject_hash = ?)"
        conditions.add_term(term, cipher.hash_subject(query.subject))
    if query.tool is not None:
        term = "(tool_hash = ? OR judge = 'tool' AND name = ?)"
        conditions.add_term(term, cipher.hash_value("tool", query.tool), replace_nul(query.tool))
    if query.since:
        conditions.add_term("created >= ?", math.ceil(query.since.timestamp()))
    if query.after:
        created, _, last_id = query.after.partition(".")
        conditions.add_term("(created, id) < (?, ?)", int(created), last_id)
    return conditions


def _get_cutoff(retention_seconds: int) -> int:
    """Return the latest `created` that is past retention. 0 seconds covers any replica's clock."""
    return int(time.time()) - retention_seconds if retention_seconds else 2**62


def _delete_batch(db: Database, selection: str, *values: object) -> int:
    statement = f"DELETE FROM kept WHERE id IN ({selection} LIMIT ?) RETURNING id"
    return len(db.execute(statement, [*values, BATCH_SIZE]))
