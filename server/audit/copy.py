"""Setting up PostgreSQL, and copying a SQLite log there. Chains keep their signatures."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import psycopg

from logitgate.gate.errors import DataError
from logitgate.server.audit import entries
from logitgate.server.audit.database import BATCH_SIZE, IGNORE_CONFLICT, Database, insert_rows
from logitgate.server.audit.postgres import PostgresDatabase
from logitgate.server.audit.schema import VERSION
from logitgate.server.audit.sqlite import SqliteDatabase

_TABLES = (
    "data_keys", "spent", "revoked", "retired", "expiries", "kept", "kept_subjects",
    "counted_calls", "approvals",
)  # fmt: skip
_BOOLEAN_COLUMNS = ("enforced", "over_limit")
"""SQLite returns these as integers, which PostgreSQL does not convert."""
_UPDATE_HEAD = (
    "ON CONFLICT (replica) DO UPDATE SET sequence = excluded.sequence, link = excluded.link"
)


def copy_log(path: Path, url: str) -> int:
    """Return the number of entries in the source. Running it again adds only what is missing."""
    if not path.is_file():
        raise DataError(f"There is no log at {path}.")
    try:
        with closing(SqliteDatabase(path)) as source, closing(PostgresDatabase(url)) as target:
            if source.execute("PRAGMA user_version") != [(VERSION,)]:
                raise DataError(f"Start the server on {path} once, so that it upgrades the log.")
            return _copy_tables(source, target)
    except (sqlite3.Error, psycopg.Error) as error:
        raise DataError(f"Cannot copy the log: {' '.join(str(error).split())}") from error


def upgrade_log(url: str) -> None:
    """Create or upgrade the tables, for servers whose own role may not."""
    try:
        with closing(PostgresDatabase(url)) as db, db.transaction():
            db.upgrade_schema()
    except psycopg.Error as error:
        raise DataError(f"Cannot upgrade the log: {' '.join(str(error).split())}") from error


def _copy_tables(source: Database, target: Database) -> int:
    with target.transaction():
        target.upgrade_schema()
    # One transaction, so that every table is copied as it was at the same time.
    with source.transaction():
        _check_mergeable(source, target)
        for table in _TABLES:
            _copy_rows(source, target, table, _list_columns(source, table), IGNORE_CONFLICT)
        entry_count = _copy_rows(source, target, "entries", entries.COLUMNS, IGNORE_CONFLICT)
        _copy_rows(source, target, "heads", _list_columns(source, "heads"), _UPDATE_HEAD)
    return entry_count


def _check_mergeable(source: Database, target: Database) -> None:
    statement = "SELECT key_id FROM data_keys"
    if set(target.execute(statement)) - set(source.execute(statement)):
        raise DataError(
            f"{target.name} is encrypted with another key than {source.name}. "
            "Copy the log into a database that no server has used."
        )
    # Running totals from two logs cannot be interleaved.
    copied_replicas = set(source.execute("SELECT replica FROM heads"))
    has_own_chain = set(target.execute("SELECT replica FROM heads")) - copied_replicas
    statement = "SELECT 1 FROM counted_calls LIMIT 1"
    if has_own_chain and source.execute(statement) and target.execute(statement):
        raise DataError(
            f"{target.name} and {source.name} have both counted calls for limits. "
            "Copy the log into a database that no server has used."
        )


def _list_columns(source: Database, table: str) -> list[str]:
    return [name for (name,) in source.execute("SELECT name FROM pragma_table_info(?)", [table])]


def _copy_rows(
    source: Database, target: Database, table: str, columns: Sequence[str], on_conflict: str
) -> int:
    """Copy `table` with one transaction for each batch, and return its number of rows."""
    names, last_rowid, row_count = ", ".join(columns), 0, 0
    statement = f"SELECT rowid, {names} FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT ?"
    while rows := source.execute(statement, [last_rowid, BATCH_SIZE]):
        converted_rows = [
            [
                bool(value) if column in _BOOLEAN_COLUMNS else value
                for column, value in zip(columns, row[1:], strict=True)
            ]
            for row in rows
        ]
        with target.transaction():
            insert_rows(target, f"{table} ({names})", converted_rows, on_conflict)
        last_rowid, row_count = rows[-1][0], row_count + len(rows)
    return row_count
