"""`Reader` starts the reader's engine when it is first needed, and runs windows on it."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from logitgate.gate.screen.token_screen import Array
from logitgate.server.config import READER_NAME, Config
from logitgate.server.engine.layout import FrontendInfo
from logitgate.server.errors import EngineError
from logitgate.server.metrics import Metrics
from logitgate.server.policy.score_cache import ScoreCache
from logitgate.server.reader.loading import load_reader_model, prepare_reader_spec

if TYPE_CHECKING:
    from logitgate.gate.screen.reader_model import ReaderModel
    from logitgate.gate.screen.windows import Window
    from logitgate.server.engine.messages import ReaderSpec
    from logitgate.server.engine.pooling import PoolingEngine

MAX_INLINE_TOKENS = 64
"""The states of a longer window are processed on a thread."""
MAX_SHORT_READ_TOKENS = 256
"""A caller's reads of more tokens have a separate queue, so they do not delay its short ones."""
STEPS_IN_FLIGHT = 2
"""One read submits enough windows for this many engine steps, so that the engine never idles."""

log = logging.getLogger(__name__)


class Reader:
    """One HTTP process's access to the reader. Nothing is loaded until it is used."""

    def __init__(self, config: Config, frontend: FrontendInfo, metrics: Metrics) -> None:
        self._config, self._frontend, self._metrics = config, frontend, metrics
        self._start_task: asyncio.Task[None] | None = None
        self.engine: PoolingEngine | None = None
        self.score_cache = ScoreCache()

    @cached_property
    def model(self) -> "ReaderModel":
        """The first access may download it, so that must not be on the event loop."""
        return load_reader_model(self._config.reader)

    async def start_engine(self) -> None:
        """Return once the engine runs. Callers share one start, which outlives their requests."""
        if self.engine:
            return
        if not self._start_task or self._start_task.done():
            self._start_task = asyncio.create_task(self._connect_engine())
            self._start_task.add_done_callback(_log_start_failure)
        # Unlike a plain await, `wait` does not cancel the task if this caller is cancelled.
        (finished_task,), _ = await asyncio.wait([self._start_task])
        finished_task.result()

    async def map_windows[T](
        self, windows: "Sequence[Window]", caller_id: str, process_states: Callable[[Array], T]
    ) -> list[T]:
        """Return `process_states` of each window's scored states, which are then freed."""
        engine = self.engine
        if not engine:
            raise EngineError("The reader's engine has not started.")
        if not windows:
            return []
        token_count = sum(len(window.token_ids) for window in windows)
        queue_id = repr((caller_id, token_count > MAX_SHORT_READ_TOKENS))
        results: dict[int, T] = {}
        unread_windows = enumerate(windows)

        async def read_windows() -> None:
            for index, window in unread_windows:
                states = (await engine.compute_states(window.token_ids, queue_id))[window.start :]
                if len(states) <= MAX_INLINE_TOKENS:
                    results[index] = process_states(states)
                else:
                    results[index] = await asyncio.to_thread(process_states, states)

        windows_per_step = 1 + engine.max_step_tokens * len(windows) // token_count
        task_count = min(len(windows), STEPS_IN_FLIGHT * windows_per_step)
        tasks = [asyncio.create_task(read_windows()) for _ in range(task_count)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return [results[index] for index in range(len(windows))]

    async def _connect_engine(self) -> None:
        spec, frontend = await asyncio.to_thread(self._prepare_engine)
        from logitgate.server.engine.pooling import PoolingEngine

        log.info("Starting the engine.", extra={"host": READER_NAME, "model": self.model.name})
        engine = await PoolingEngine.start(spec, frontend, self._config.stall_timeout)
        try:
            # The first step allocates the engine's buffers, which no request should wait for.
            await engine.compute_states(self.model.tokenizer.encode_text("warm-up"), "")
        except Exception:
            await engine.close()
            raise
        self.engine = engine
        self._metrics.engines.append(engine.registry)
        self._metrics.engine_up.labels(READER_NAME).set_function(lambda: not engine.health_error)
        settings = {"host": READER_NAME, "dtype": engine.dtype, **self.model.binding}
        log.info("The engine is up.", extra={"engine": settings})

    def _prepare_engine(self) -> "tuple[ReaderSpec, FrontendInfo]":
        """Load the model's files, and with several HTTP processes get their shared engine."""
        # This also loads the tokenizer, which takes too long for the event loop.
        _ = self.model.binding
        from logitgate.server.engine import pooling  # noqa: F401

        supervisor = self._frontend.supervisor
        if not supervisor:
            return prepare_reader_spec(self._config, self.model), self._frontend
        supervisor.send(READER_NAME)
        reply = supervisor.recv()
        if isinstance(reply, str):
            raise EngineError(reply)
        spec, sockets = reply
        return spec, replace(self._frontend, sockets={READER_NAME: sockets})


def _log_start_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("The reader did not start.", extra={"cause": str(error)})
