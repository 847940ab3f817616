"""Queries of the log's entries."""

import json
import math
import re
from typing import Any

from logitgate.gate.protocol import chain
from logitgate.gate.protocol.chain import ChainEntry, ChainExpiry, ChainHead, ChainPage
from logitgate.gate.protocol.wire import ReceiptQuery
from logitgate.server.audit import entries, schema
from logitgate.server.audit.database import BATCH_SIZE, Conditions, Database
from logitgate.server.audit.encryption import DataCipher

_FILTERS = ("trace_id", "subject", "caller", "decision", "host")
"""Ordered from the most selective."""
# A request can have several `started` entries, and is listed by its last entry only.
_IS_LATEST = """(outcome <> 'started' OR NOT EXISTS (
    SELECT 1 FROM entries later WHERE later.id = entries.id
    AND (later.outcome <> 'started' OR later.sequence > entries.sequence)))"""


def get_receipt(db: Database, cipher: DataCipher, receipt_id: str) -> str | None:
    statement = "SELECT id, body, disclosures FROM entries WHERE id = ? ORDER BY sequence DESC"
    rows = db.execute(f"{statement} LIMIT 1", [chain.replace_nul(receipt_id)])
    return entries.decode_receipt(cipher, *rows[0]) if rows else None


def list_receipts(
    db: Database, cipher: DataCipher, query: ReceiptQuery
) -> tuple[list[str], str | None]:
    """Return a page of receipts as JSON, and the cursor of the next page."""
    conditions = Conditions()
    _add_column_filters(conditions, db, cipher, query)
    _add_verdict_filters(conditions, db, query)
    _add_time_filters(conditions, query)
    if query.order == "logged":
        return _list_new_receipts(db, cipher, query, conditions)
    conditions.add_term(_IS_LATEST)
    order = "ASC" if query.order == "oldest" else "DESC"
    rows = db.execute(
        f"SELECT created, position, id, body, disclosures FROM entries WHERE {conditions.sql} "
        f"ORDER BY created {order}, position {order} LIMIT ?",
        [*conditions.values, query.limit + 1],
    )
    page = rows[: query.limit]
    cursor = f"{page[-1][0]}.{page[-1][1]}" if len(rows) > query.limit else None
    return [entries.decode_receipt(cipher, *row[2:]) for row in page], cursor


def get_chain_page(db: Database, cipher: DataCipher, replica: str, after: int) -> ChainPage:
    """Return the entries that follow sequence `after` of `replica`, by replica and sequence."""
    rows = db.execute(
        f"SELECT {', '.join(entries.COLUMNS)} FROM entries WHERE (replica, sequence) > (?, ?) "
        "ORDER BY replica, sequence LIMIT ?",
        [chain.replace_nul(replica), after, BATCH_SIZE],
    )
    chain_entries = [_build_chain_entry(cipher, row) for row in rows]
    # Read after the entries, so that the expiries cover every entry that was deleted by then.
    heads = [
        ChainHead(
            replica=name,
            sequence=sequence,
            expiry=ChainExpiry.model_validate_json(expiry_json) if expiry_json else None,
        )
        for name, sequence, expiry_json in db.execute(
            "SELECT replica, sequence, body FROM heads LEFT JOIN expiries USING (replica)"
        )
    ]
    return ChainPage(heads=heads, entries=chain_entries)


def _list_new_receipts(
    db: Database, cipher: DataCipher, query: ReceiptQuery, conditions: Conditions
) -> tuple[list[str], str]:
    """Return the requests that ended after the cursor, which holds a sequence for each replica.

    `position` cannot be the cursor, because two replicas may commit their positions out of order.
    """
    heads = dict(
        db.execute(
            "SELECT replica, sequence FROM heads "
            "WHERE EXISTS (SELECT 1 FROM entries WHERE entries.replica = heads.replica)"
        )
    )
    cursor = dict(heads)
    if query.after is not None:
        pairs = (part.split(".") for part in query.after.split("_")[1:])
        last_sequences = {replica: int(sequence) for replica, sequence in pairs}
        cursor = {replica: last_sequences.get(replica, 0) for replica in heads}
    bodies: list[str] = []
    for replica, head in heads.items():
        row_limit = query.limit - len(bodies)
        if cursor[replica] >= head or not row_limit:
            continue
        rows = db.execute(
            "SELECT sequence, id, body, disclosures FROM entries "
            "WHERE replica = ? AND sequence > ? AND sequence <= ? AND outcome <> 'started' "
            f"AND {conditions.sql} ORDER BY sequence LIMIT ?",
            [replica, cursor[replica], head, *conditions.values, row_limit],
        )
        bodies += [entries.decode_receipt(cipher, *row[1:]) for row in rows]
        cursor[replica] = rows[-1][0] if len(rows) == row_limit else head
    return bodies, "0" + "".join(f"_{replica}.{sequence}" for replica, sequence in cursor.items())


def _build_chain_entry(cipher: DataCipher, row: tuple[Any, ...]) -> ChainEntry:
    fields = dict(zip(entries.COLUMNS, row, strict=True))
    index = {name: fields.pop(name) for name in chain.INDEXED}
    del fields["approver_hashes"]
    disclosures = entries.decrypt_disclosures(cipher, index["id"], fields.pop("disclosures"))
    # A verifier cannot compute the keyed hash, so it gets the subject that the hash finds.
    for subject, _ in disclosures.values():
        if cipher.hash_subject(subject) == index["subject"]:
            index["subject"] = chain.replace_nul(subject)
    return ChainEntry(**fields, index=index, disclosures=disclosures)


def _add_column_filters(
    conditions: Conditions, db: Database, cipher: DataCipher, query: ReceiptQuery
) -> None:
    # A unary plus stops SQLite from using a column's index when a more selective one applies.
    no_index = "" if db.for_update else "+"
    prefix = no_index if query.order == "logged" else ""
    for name in _FILTERS:
        value = getattr(query, name)
        if value in (None, []):
            continue
        values = [chain.replace_nul(item) for item in (value if name == "decision" else [value])]
        if name == "subject":
            # Entries before version 4 hold the subject itself.
            values.append(cipher.hash_subject(value))
        conditions.add_term(f"{prefix}{name} IN ({', '.join('?' * len(values))})", *values)
        prefix = no_index


def _add_verdict_filters(conditions: Conditions, db: Database, query: ReceiptQuery) -> None:
    """Match verdicts in the receipt's JSON, whose fields have a fixed order."""
    body_matches = f"body {db.regex_operator} ?"
    if query.refused:
        conditions.add_term(schema.HAS_REFUSAL)
    if query.tool is not None:
        conditions.add_term(schema.HAS_TOOL_CALL)
        name = _escape_name(query.tool)
        conditions.add_term(body_matches, f'"judge":"tool","name":{name},')
    if query.judge is None and not query.shadow:
        return
    pattern = ""
    if query.judge is not None:
        name = _escape_name(query.judge)
        pattern = f'("judge":{name},"name":"[^"]*"|"name":{name}),'
    pattern += '"allow":true' if query.shadow == "allow" else '"allow":false'
    if query.shadow:
        pattern += ',"enforced":false'
    conditions.add_term(schema.HAS_SHADOW_VERDICT if query.shadow else schema.HAS_DENIAL)
    conditions.add_term(body_matches, pattern)


def _add_time_filters(conditions: Conditions, query: ReceiptQuery) -> None:
    start = math.ceil(query.since.timestamp()) if query.since else None
    end = math.ceil(query.until.timestamp()) if query.until else None
    if query.after and query.order != "logged":
        created, position = map(int, query.after.split("."))
        comparison = ">" if query.order == "oldest" else "<"
        conditions.add_term(f"(created, position) {comparison} (?, ?)", created, position)
        # The cursor is the tighter bound, so the index scan must start there.
        if query.order == "oldest":
            start = max(start or 0, created)
        else:
            end = created + 1 if end is None else min(end, created + 1)
    if start is not None:
        conditions.add_term("created >= ?", start)
    if end is not None:
        conditions.add_term("created < ?", end)


def _escape_name(name: str) -> str:
    return re.escape(json.dumps(name))
