"""Connections to the log's database."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from logitgate.server.audit.database import Database
from logitgate.server.audit.group_commit import make_unavailable_error
from logitgate.server.audit.sqlite import SqliteDatabase

log = logging.getLogger(__name__)


def connect_database(location: str | Path) -> Database:
    if isinstance(location, Path):
        return SqliteDatabase(location)
    from logitgate.server.audit.postgres import PostgresDatabase

    return PostgresDatabase(location)


class ReadWorker:
    """A thread that runs queries on a connection of its own."""

    def __init__(self, location: str | Path) -> None:
        self._db = connect_database(location)
        self._executor = ThreadPoolExecutor(1, "audit-log-reader")

    async def run_query[T](self, query: Callable[[Database], T]) -> T:
        def run_with_retry() -> T:
            # A connection that the database has dropped fails once, and then reconnects.
            with suppress(Exception):
                return query(self._db)
            return query(self._db)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, run_with_retry)
        except Exception as error:
            log.error("The audit log cannot be read.", extra={"cause": str(error)})
            raise make_unavailable_error("read") from error

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        self._db.close()
