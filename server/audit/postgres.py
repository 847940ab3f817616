"""The audit log in PostgreSQL, which replicas share."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.sql import SQL, Identifier

from logitgate.server.audit.schema import VERSION, list_migration_statements
from logitgate.server.errors import ConfigError

_DEFAULTS: dict[str, Any] = {
    "connect_timeout": 3,
    "tcp_user_timeout": 10_000,
    "target_session_attrs": "read-write",
}
# These are set for each transaction, since a pooler may run the next one in another session.
# READ COMMITTED lets a statement see what was committed before its transaction got a lock.
_BEGIN = """BEGIN ISOLATION LEVEL READ COMMITTED;
    -- A receipt is promised to be on disk, whatever the database's own default.
    SELECT set_config('synchronous_commit', 'on', true)
        WHERE current_setting('synchronous_commit') = 'off';
    -- A replica that hangs in a transaction must not hold up the others.
    SET LOCAL lock_timeout = '5s'; SET LOCAL idle_in_transaction_session_timeout = '10s';
    SHOW transaction_read_only"""
_UPGRADE_LOCK = int.from_bytes(b"logitgat")
_SHARED_STATE_LOCK = _UPGRADE_LOCK + 1


class PostgresDatabase:
    """A `Database` on the primary server of a connection URL."""

    for_update, regex_operator = "FOR UPDATE", "~"
    in_json_array = "= ANY (ARRAY(SELECT json_array_elements_text(?::json)))"

    def __init__(self, url: str) -> None:
        try:
            self._settings: dict[str, Any] = _DEFAULTS | psycopg.conninfo.conninfo_to_dict(url)
        except psycopg.Error:
            # Its message would repeat the password.
            raise ConfigError(
                "The ledger must be a URL such as postgresql://user@host/db."
            ) from None
        self.name = "postgresql://{}:{}/{}".format(
            *(self._settings.get(part, "") for part in ("host", "port", "dbname"))
        )
        self._db: psycopg.Connection[Any] | None = None
        self._transaction_connection: psycopg.Connection[Any] | None = None
        """The connection, while it is in a transaction."""

    @contextmanager
    def transaction(self) -> Iterator[None]:
        db = self._transaction_connection = self._get_connection()
        try:
            if db.execute(_BEGIN).set_result(-1).fetchone() == ("on",):
                # The next connection looks for the primary again.
                db.close()
                raise psycopg.OperationalError(f"{self.name} has become read-only")
            yield
            db.execute("COMMIT")
        except BaseException:
            with suppress(psycopg.Error):
                db.execute("ROLLBACK")
            raise
        finally:
            self._transaction_connection = None

    def execute(self, statement: str, values: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        if not self._transaction_connection:
            with self.transaction():
                return self.execute(statement, values)
        cursor = self._transaction_connection.execute(
            statement.replace("%", "%%").replace("?", "%s"), values
        )
        return cursor.fetchall() if cursor.description else []

    def lock_shared_state(self) -> None:
        # One lock for all rows, so that two replicas' batches cannot deadlock.
        self.execute("SELECT pg_advisory_xact_lock(?)", [_SHARED_STATE_LOCK])

    def upgrade_schema(self) -> Iterable[str]:
        # Another replica may be indexing a long log.
        self.execute("SET LOCAL lock_timeout = 0")
        self.execute("SELECT pg_advisory_xact_lock(?)", [_UPGRADE_LOCK])
        ((exists,),) = self.execute("SELECT to_regclass('format') IS NOT NULL")
        current_version = self.execute("SELECT max(version) FROM format")[0][0] if exists else 0
        if current_version > VERSION:
            raise ConfigError(
                f"{self.name} has format version {current_version}. Upgrade logitgate."
            )
        if current_version < VERSION:
            self._migrate_schema(current_version)
        return []

    def _migrate_schema(self, current_version: int) -> None:
        try:
            self.execute("CREATE TABLE IF NOT EXISTS format (version INTEGER NOT NULL)")
            for statement in list_migration_statements(
                current_version, "BIGINT GENERATED ALWAYS AS IDENTITY", "BYTEA"
            ):
                self.execute(statement)
            self.execute("DELETE FROM format")
            self.execute("INSERT INTO format VALUES (?)", [VERSION])
        except psycopg.errors.InsufficientPrivilege as error:
            raise ConfigError(
                f"The tables in {self.name} must be made or upgraded, which this role may not do. "
                "Run `logitgate log upgrade URL` once, as the role that owns them."
            ) from error

    def purge_deleted(self) -> bool:
        """PostgreSQL cannot overwrite deleted rows, so the log stores erasable data encrypted."""
        return True

    def rewrite_table(self, table: str) -> None:
        """PostgreSQL skips this with a warning if the role does not own `table`."""
        self._get_connection().execute(SQL("VACUUM FULL {}").format(Identifier(table)))

    def close(self) -> None:
        if self._db:
            self._db.close()

    def _get_connection(self) -> psycopg.Connection[Any]:
        if not self._db or self._db.closed:
            # No prepared statements: a pooler would lose them, and a generic plan cannot know
            # which filter is the most selective.
            self._db = psycopg.connect(
                **self._settings, autocommit=True, client_encoding="utf8", prepare_threshold=None
            )
        return self._db
