"""Deleting what has expired, and overwriting what has been deleted."""

import json
import math
import time

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from logitgate.gate.protocol import chain, keys
from logitgate.gate.protocol.chain import ChainExpiry
from logitgate.gate.protocol.wire import RetainedKind
from logitgate.server.audit import approvals, grants, limits, retained_text
from logitgate.server.audit.database import BATCH_SIZE, Database, insert_rows
from logitgate.server.audit.retained_text import RetentionSeconds
from logitgate.server.audit.writer import ChainWriter
from logitgate.server.config import AnswerConfig, Config

SWEEP_SECONDS, BACKLOG_SWEEP_SECONDS, PURGE_RETRY_SECONDS = 60.0, 0.1, 1.0
_DAY_SECONDS = 86_400


def get_retention(config: Config) -> RetentionSeconds:
    retention: dict[tuple[str, RetainedKind], int] = {}
    for name, host in config.hosts.items():
        if isinstance(host, AnswerConfig):
            text_seconds = math.ceil(host.keep_denied_days * _DAY_SECONDS)
            call_seconds = math.ceil(host.keep_tool_calls_days * _DAY_SECONDS)
            retention[name, "text"] = text_seconds
            retention[name, "allowed_call"] = call_seconds
            retention[name, "denied_call"] = max(text_seconds, call_seconds)
    return retention


class RetentionSweeper:
    """Deletes expired rows in batches. It runs on the writer thread, between commits."""

    def __init__(
        self, db: Database, writer: ChainWriter, key: Ed25519PrivateKey, config: Config
    ) -> None:
        self._db, self._writer, self._key = db, writer, key
        self._max_age, self._max_entries = config.receipt_days * _DAY_SECONDS, config.receipt_limit
        self.retention = get_retention(config)
        self._next_sweep = 0.0
        # The previous process may have stopped before its purge succeeded.
        self._next_purge = 0.0

    def set_retention(self, config: Config) -> None:
        self.retention = {**self.retention, **get_retention(config)}
        self._next_sweep = 0.0

    def request_purge(self) -> None:
        self._next_purge = 0.0

    def encrypt_plain_texts(self) -> None:
        """Encrypt every text that a version 3 server retained."""
        total_count = 0
        while True:
            with self._writer.transaction():
                self._db.lock_shared_state()
                row_count = retained_text.encrypt_plain_texts(self._db, self._writer.cipher)
            total_count += row_count
            if row_count < BATCH_SIZE:
                break
        if total_count:
            self._db.rewrite_table("kept")

    def sweep_if_due(self) -> None:
        if time.monotonic() < self._next_sweep:
            return
        db = self._db
        with self._writer.transaction():
            db.lock_shared_state()
            grants.delete_expired(db)
            erasable_counts = [
                # During a rolling upgrade, version 3 replicas still write plain text.
                retained_text.encrypt_plain_texts(db, self._writer.cipher),
                retained_text.delete_expired(db, self.retention),
                approvals.delete_expired(db),
            ]
            other_counts = [limits.delete_expired(db), self._delete_expired_entries()]
        if any(erasable_counts):
            self.request_purge()
        has_backlog = max(erasable_counts + other_counts) >= BATCH_SIZE
        delay = BACKLOG_SWEEP_SECONDS if has_backlog else SWEEP_SECONDS
        self._next_sweep = time.monotonic() + delay

    def purge_if_due(self) -> None:
        if time.monotonic() >= self._next_purge:
            is_purged = self._db.purge_deleted()
            self._next_purge = math.inf if is_purged else time.monotonic() + PURGE_RETRY_SECONDS

    def _delete_expired_entries(self) -> int:
        """Delete a batch from the start of each chain, and return the largest batch's size."""
        cutoff, max_count = time.time() - self._max_age, 0
        statement = "SELECT sequence, created FROM entries WHERE replica = ? ORDER BY sequence"
        for replica, head in self._db.execute("SELECT replica, sequence FROM heads"):
            last_excess = head - self._max_entries if self._max_entries else 0
            expired = []
            for sequence, created in self._db.execute(
                f"{statement} LIMIT ?", [replica, BATCH_SIZE]
            ):
                if created >= cutoff and sequence > last_excess:
                    break
                expired.append((sequence, created))
            if expired:
                self._delete_entries(replica, expired[-1][0], max(row[1] for row in expired))
            max_count = max(max_count, len(expired))
        return max_count

    def _delete_entries(self, replica: str, last_sequence: int, newest: int) -> None:
        """Replace the entries up to `last_sequence` with a signed `ChainExpiry`."""
        db, source = self._db, "FROM entries WHERE replica = ? AND sequence"
        position = [replica, last_sequence]
        ((previous, body),) = db.execute(f"SELECT previous, body {source} = ?", position)
        for (expiry_json,) in db.execute("SELECT body FROM expiries WHERE replica = ?", [replica]):
            newest = max(newest, json.loads(expiry_json)["newest"])
        expiry = ChainExpiry(
            replica=replica,
            sequence=last_sequence,
            link=chain.compute_link(replica, last_sequence, previous, body),
            newest=newest,
            key_id=keys.get_key_id(self._key.public_key()),
        )
        signed = expiry.copy_with(signature=keys.sign_fields(expiry.model_dump(), self._key))
        db.execute(f"DELETE {source} <= ?", position)
        on_conflict = "ON CONFLICT (replica) DO UPDATE SET body = excluded.body"
        insert_rows(db, "expiries", [[replica, signed.model_dump_json()]], on_conflict)
