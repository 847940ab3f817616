"""Group commit: one thread runs all waiting writes in one transaction."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from logitgate.gate.protocol.errors import RequestError
from logitgate.server.audit.database import LogReplacedError

HEARTBEAT_SECONDS, COMMIT_TIMEOUT_SECONDS = 2.0, 10.0

log = logging.getLogger(__name__)


def make_unavailable_error(verb: str) -> RequestError:
    message = f"The audit log cannot be {verb}, so nothing is served. See the server's log."
    return RequestError("log_unavailable", message, 5)


class GroupCommitter[Job]:
    """Passes jobs from the event loop to a thread that commits them in batches.

    `commit_batch` returns one result for each job. While there are no jobs, it is called with an
    empty batch every `HEARTBEAT_SECONDS`.
    """

    def __init__(self, commit_batch: Callable[[list[Job]], Sequence[object]]) -> None:
        self._commit_batch = commit_batch
        self._buffer: list[tuple[Job, asyncio.Future[object]]] = []
        self._queue: queue.SimpleQueue[list[tuple[Job, asyncio.Future[object]]] | None]
        self._queue = queue.SimpleQueue()
        self._is_flush_scheduled = False
        self._flush_timer: asyncio.TimerHandle | None = None
        self._last_error: str | None = None
        self._last_heartbeat = time.monotonic()
        self.is_log_replaced = False
        self._thread = threading.Thread(target=self._run_loop, name="audit-log", daemon=True)
        self._thread.start()

    @property
    def is_healthy(self) -> bool:
        is_stalled = time.monotonic() - self._last_heartbeat > COMMIT_TIMEOUT_SECONDS
        return self._last_error is None and not is_stalled

    async def submit_job(self, job: Job, max_commit_delay: float = 0.0) -> object:
        """Return the job's result once it is on disk. Cancellation does not stop the job.

        It waits up to `max_commit_delay` seconds to share a later job's commit.
        """
        loop = asyncio.get_running_loop()
        future: asyncio.Future[object] = loop.create_future()
        self._buffer.append((job, future))
        if not max_commit_delay:
            self.flush()
        elif len(self._buffer) == 1:
            self._flush_timer = loop.call_later(max_commit_delay, self.flush)
        timer = loop.call_later(COMMIT_TIMEOUT_SECONDS, _fail_future, future)
        try:
            return await future
        finally:
            timer.cancel()

    def flush(self) -> None:
        """Commit the buffered jobs, with any others from this iteration of the event loop."""
        if self._buffer and not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            asyncio.get_running_loop().call_soon(self._enqueue_buffer)

    def stop(self) -> bool:
        """Commit the remaining jobs. Return whether the thread ended within the timeout."""
        self._enqueue_buffer()
        self._queue.put(None)
        self._thread.join(COMMIT_TIMEOUT_SECONDS)
        return not self._thread.is_alive()

    def _enqueue_buffer(self) -> None:
        self._queue.put(self._buffer)
        self._buffer, self._is_flush_scheduled = [], False
        if self._flush_timer:
            self._flush_timer.cancel()

    def _run_loop(self) -> None:
        is_stopping = False
        while not is_stopping:
            groups = []
            with suppress(queue.Empty):
                groups.append(self._queue.get(timeout=HEARTBEAT_SECONDS))
            while not self._queue.empty():
                groups.append(self._queue.get())
            is_stopping = None in groups
            batch = [pair for group in groups for pair in group or ()]
            results = self._try_commit([job for job, _ in batch])
            self._last_heartbeat = time.monotonic()
            if futures := [future for _, future in batch]:
                with suppress(RuntimeError):  # The event loop has closed.
                    futures[0].get_loop().call_soon_threadsafe(_set_results, futures, results)

    def _try_commit(self, jobs: list[Job]) -> Sequence[object] | None:
        """Return the results, or None if the batch failed."""
        if self.is_log_replaced:
            return None
        try:
            results = self._commit_batch(jobs)
        except Exception as error:
            self.is_log_replaced = isinstance(error, LogReplacedError)
            cause = str(error) or repr(error)
            if cause != self._last_error:
                log.error("The audit log cannot be written.", extra={"cause": cause})
            self._last_error = cause
            return None
        self._last_error = None
        return results


def _set_results(futures: list[asyncio.Future[object]], results: Sequence[object] | None) -> None:
    for index, future in enumerate(futures):
        if results is None:
            _fail_future(future)
        elif not future.done():
            future.set_result(results[index])


def _fail_future(future: asyncio.Future[object]) -> None:
    if not future.done():
        future.set_exception(make_unavailable_error("written"))
