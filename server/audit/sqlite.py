"""The audit log in SQLite, which is the default and needs no setup."""

import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from logitgate.server.audit.database import LogReplacedError
from logitgate.server.audit.schema import VERSION, list_migration_statements
from logitgate.server.errors import ConfigError

BUSY_TIMEOUT_MS, CHECKPOINT_TIMEOUT_MS = 2000, 20


class SqliteDatabase:
    """A `Database` in one file. It raises `LogReplacedError` if that file is replaced."""

    for_update, regex_operator = "", "REGEXP"
    in_json_array = "IN (SELECT value FROM json_each(?))"

    def __init__(self, path: Path) -> None:
        self._path, self._wal, self.name = path, Path(f"{path}-wal"), str(path)
        if not path.exists():
            path.touch(0o600)
        self._db = sqlite3.connect(
            path, timeout=BUSY_TIMEOUT_MS / 1000, isolation_level=None, check_same_thread=False
        )
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
        self._db.executescript("PRAGMA secure_delete = ON; PRAGMA foreign_keys = ON;")
        # Otherwise a multi-row INSERT writes its statement journal to a temporary file.
        self._db.execute("PRAGMA temp_store = MEMORY")
        self._db.create_function("REGEXP", 2, lambda pattern, text: bool(re.search(pattern, text)))
        # The first read creates the write-ahead file.
        self._data_version = self._get_data_version()
        self._file_ids, self._modified_ns = self._stat_files()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._check_contents()
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield
        # SQLite keeps writing to a deleted file, so the path is checked after the commit too.
        file_ids, self._modified_ns = self._stat_files()
        if file_ids != self._file_ids:
            raise LogReplacedError(f"{self._path} has been replaced")

    def execute(self, statement: str, values: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        return self._db.execute(statement, values).fetchall()

    def lock_shared_state(self) -> None:
        """`BEGIN IMMEDIATE` has already excluded every other writer."""

    def upgrade_schema(self) -> Iterable[str]:
        ((current_version,),) = self.execute("PRAGMA user_version")
        if current_version > VERSION:
            raise ConfigError(
                f"{self._path} has format version {current_version}. Upgrade logitgate."
            )
        if current_version < VERSION:
            for statement in list_migration_statements(
                current_version, "INTEGER PRIMARY KEY", "BLOB"
            ):
                self.execute(statement)
            self.execute(f"PRAGMA user_version = {VERSION}")
        return self._read_version_1_receipts() if current_version == 1 else []

    def _read_version_1_receipts(self) -> Iterator[str]:
        yield from (row[0] for row in self._db.execute("SELECT body FROM receipts ORDER BY rowid"))
        self.execute("DROP TABLE receipts")

    def purge_deleted(self) -> bool:
        self._check_contents()
        # An open reader blocks the checkpoint, and no receipt is written while it waits.
        self.execute(f"PRAGMA busy_timeout = {CHECKPOINT_TIMEOUT_MS}")
        try:
            ((is_busy, _, _),) = self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            self.execute(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_MS}")
        _, self._modified_ns = self._stat_files()
        return not is_busy

    def rewrite_table(self, table: str) -> None:
        """`secure_delete` has overwritten the earlier rows, and `purge_deleted` completes that."""

    def close(self) -> None:
        self._db.close()

    def _stat_files(self) -> tuple[list[tuple[int, int]], int]:
        try:
            stats = [self._path.stat(), self._wal.stat()]
        except FileNotFoundError as error:
            raise LogReplacedError(f"{error.filename} has been removed") from None
        return [(stat.st_dev, stat.st_ino) for stat in stats], stats[0].st_mtime_ns

    def _get_data_version(self) -> int:
        """Return a number that changes when another connection commits."""
        return int(self.execute("PRAGMA data_version")[0][0])

    def _check_contents(self) -> None:
        """Raise if the file was replaced, or overwritten by a copy, which keeps its inode."""
        file_ids, modified_ns = self._stat_files()
        if file_ids != self._file_ids:
            raise LogReplacedError(f"{self._path} has been replaced")
        if modified_ns == self._modified_ns:
            return
        try:
            data_version = self._get_data_version()
            if data_version != self._data_version:
                self._data_version = data_version
                return
            with closing(sqlite3.connect(self._path)) as fresh:
                heads = "SELECT replica, sequence FROM heads ORDER BY replica"
                is_intact = fresh.execute(heads).fetchall() == self.execute(heads)
                if is_intact:
                    is_intact = fresh.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",)
        except sqlite3.DatabaseError:
            is_intact = False
        # Another writer may have moved a head between the two reads.
        if not is_intact and not self._has_new_commit():
            raise LogReplacedError(f"{self._path} has been overwritten")

    def _has_new_commit(self) -> bool:
        try:
            return self._get_data_version() != self._data_version
        except sqlite3.DatabaseError:
            return False
