"""The interface to SQLite or PostgreSQL that the audit log uses."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from logitgate.gate.errors import LogitgateError

BATCH_SIZE = 1000
IGNORE_CONFLICT = "ON CONFLICT DO NOTHING"


class LogReplacedError(LogitgateError):
    """The log is no longer the one that this server has been writing. The server must restart."""


class Database(Protocol):
    """One connection, used by one thread. It reconnects automatically."""

    name: str
    """Its location, without a password."""
    for_update: str
    """The clause that makes a SELECT lock its rows."""
    regex_operator: str
    in_json_array: str
    """An `IN` clause whose one parameter is a JSON array of strings."""

    def transaction(self) -> AbstractContextManager[None]:
        """Return a context manager whose changes are on disk when it exits."""

    def execute(self, statement: str, values: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        """Run `statement`, whose placeholders are `?`, and return its rows."""

    def lock_shared_state(self) -> None:
        """Block other transactions that call this method, until this transaction ends."""

    def upgrade_schema(self) -> Iterable[str]:
        """In a transaction, migrate to `schema.VERSION`. Return the receipts of a version 1 log."""

    def purge_deleted(self) -> bool:
        """Outside a transaction, overwrite deleted rows. Return False if it must be retried."""

    def rewrite_table(self, table: str) -> None:
        """Outside a transaction, remove the earlier versions of updated rows from `table`."""

    def close(self) -> None: ...


def insert_rows(
    db: Database, table: str, rows: Iterable[Sequence[Any]], on_conflict: str = ""
) -> None:
    for batch in itertools.batched(rows, BATCH_SIZE):
        placeholders = ", ".join([f"({', '.join('?' * len(batch[0]))})"] * len(batch))
        values = [value for row in batch for value in row]
        db.execute(f"INSERT INTO {table} VALUES {placeholders} {on_conflict}", values)


class Conditions:
    """The terms of a WHERE clause, and their parameter values."""

    def __init__(self) -> None:
        self._terms: list[str] = []
        self.values: list[Any] = []

    def add_term(self, term: str, *values: Any) -> None:
        self._terms.append(term)
        self.values += values

    @property
    def sql(self) -> str:
        return " AND ".join(self._terms) or "TRUE"
