"""Appending to this process's hash chain."""

import itertools
import json
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from logitgate.gate.protocol import chain, keys
from logitgate.server.audit import approvals, encryption, grants
from logitgate.server.audit.database import (
    BATCH_SIZE,
    IGNORE_CONFLICT,
    Database,
    LogReplacedError,
    insert_rows,
)
from logitgate.server.audit.entries import COLUMNS, EntryRow
from logitgate.server.audit.high_water_mark import (
    SQLITE,
    HighWaterMark,
    find_marks,
    list_mark_directories,
)
from logitgate.server.config import Config
from logitgate.server.errors import ConfigError

# A running replica updates its head every few seconds.
RUNNING_SECONDS = 10
_TABLE = f"entries ({', '.join(COLUMNS)})"

log = logging.getLogger(__name__)


class ChainWriter:
    """Opens the log, and appends signed entries to one replica's chain."""

    _mark: HighWaterMark

    def __init__(
        self, db: Database, key: Ed25519PrivateKey, config: Config, address: str, process: int = 0
    ) -> None:
        """Create or upgrade the tables, and detect a log that has been restored from a backup."""
        self._db, self._key = db, key
        self._key_id = keys.get_key_id(key.public_key())
        with db.transaction():
            version_1_bodies = db.upgrade_schema()
            # A dump keeps its origin at any address. A configured audience outlasts a lost log.
            names = [grants.initialize_identity(db), *filter(None, [config.audience])]
            replicas = {replica for (replica,) in db.execute("SELECT replica FROM heads")}
            # Entries are appended to the chain that is joined last.
            for directory in reversed(list_mark_directories(config.state_dir, process)):
                for mark in reversed(find_marks(directory, address, names, replicas)):
                    self._join_chain(mark, config.audience)
            if not config.signing_key_file and address != SQLITE:
                self._require_one_key()
            self.cipher = encryption.open_cipher(db, config, key)
            for bodies in itertools.batched(version_1_bodies, BATCH_SIZE):
                self.append_entries(
                    EntryRow(body, chain.get_index_values(json.loads(body))) for body in bodies
                )
            self._write_head(*self._head)
        self._mark.move_to(*self._head)

    def close(self) -> None:
        self._mark.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Lock the chain's head, and raise `LogReplacedError` if it is behind the mark."""
        with self._db.transaction():
            self._head = self._read_head()
            if self._head[0] < self._mark.sequence:
                raise LogReplacedError(f"{self._db.name} has lost entries that it had")
            yield
        self._mark.move_to(*self._head)

    def append_entries(self, entries: Iterable[EntryRow]) -> None:
        """Inside `transaction`. With no entries it still writes the head, as a health check."""
        replica, rows = self._mark.replica, []
        sequence, link = self._head
        for body, index_values, *subject_values in entries:
            sequence += 1
            previous, link = link, chain.compute_link(replica, sequence, link, body)
            signature = keys.sign_message(link.encode(), self._key)
            link_values = (replica, sequence, previous, self._key_id, signature)
            rows.append((*link_values, body, *index_values.values(), *subject_values))
        insert_rows(self._db, _TABLE, rows)
        self._write_head(sequence, link)

    def _join_chain(self, mark: HighWaterMark, configured_audience: str | None) -> None:
        new_head = [mark.replica, 0, chain.GENESIS]
        insert_rows(self._db, "heads (replica, sequence, link)", [new_head], IGNORE_CONFLICT)
        self._mark = mark
        self._head = self._read_head()
        lost_count = mark.sequence - self._head[0]
        if lost_count > 0:
            message = "The log lacks its last entries, so earlier grants are void."
            log.error(message, extra={"lost": lost_count})
            # The chain continues from the mark, so that `log verify` reports the gap.
            self._write_head(mark.sequence, mark.link)
            grants.retire_audience(self._db, configured_audience)
            approvals.cancel_approved(self._db)

    def _require_one_key(self) -> None:
        """Raise if a running replica signs with another key, which verifiers would not have."""
        statement = "SELECT max(seen) FROM heads WHERE key_id <> ? AND replica <> ?"
        ((last_seen,),) = self._db.execute(statement, [self._key_id, self._mark.replica])
        advice = "Make one with `logitgate keygen`, and make it every replica's signing_key_file."
        if last_seen and time.time() - last_seen < RUNNING_SECONDS:
            raise ConfigError(
                f"Another replica on {self._db.name} signs with another key. {advice}"
            )
        if last_seen:
            log.warning(f"Earlier entries of this log are signed with another key. {advice}")

    def _read_head(self) -> tuple[int, str]:
        statement = f"SELECT sequence, link FROM heads WHERE replica = ? {self._db.for_update}"
        rows = self._db.execute(statement, [self._mark.replica])
        return (rows[0][0], rows[0][1]) if rows else (-1, "")

    def _write_head(self, sequence: int, link: str) -> None:
        self._head = sequence, link
        self._db.execute(
            "UPDATE heads SET sequence = ?, link = ?, seen = ?, key_id = ? WHERE replica = ?",
            [sequence, link, time.time(), self._key_id, self._mark.replica],
        )
