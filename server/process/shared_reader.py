"""The supervisor's side of the reader: one engine, which it starts for all HTTP processes."""

import multiprocessing
import threading
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING

from logitgate.server.config import READER_NAME, Config
from logitgate.server.peers import mark_engine_exit
from logitgate.server.reader.loading import load_reader_model, prepare_reader_spec

if TYPE_CHECKING:
    from logitgate.server.engine.cores import SharedEngine
    from logitgate.server.engine.messages import ReaderSpec


class SharedReader:
    """Starts the reader's engine at most once, and hands its sockets to each HTTP process."""

    def __init__(self, config: Config, socket_directory: Path, exit_stack: ExitStack) -> None:
        self._config, self._socket_directory = config, socket_directory
        self._exit_stack = exit_stack
        self._lock = threading.Lock()
        self._running: tuple[ReaderSpec, SharedEngine] | None = None

    def start_engine(self) -> "tuple[ReaderSpec, SharedEngine]":
        from logitgate.server.engine.cores import READER_NAMES, SharedEngine

        with self._lock:
            if not self._running:
                spec = prepare_reader_spec(self._config, load_reader_model(self._config.reader))
                engine = SharedEngine(READER_NAMES, spec, self._config.processes, self._exit_stack)
                threading.Thread(target=self._report_exit, args=[engine], daemon=True).start()
                self._running = spec, engine
            return self._running

    def open_connection(self, index: int) -> Connection:
        """Return the pipe on which HTTP process `index` asks for the reader."""
        supervisor_end, frontend_end = multiprocessing.Pipe()
        arguments = [supervisor_end, index]
        threading.Thread(target=self._serve_requests, args=arguments, daemon=True).start()
        return frontend_end

    def _serve_requests(self, connection: Connection, index: int) -> None:
        """Reply to each message with the engine's spec and sockets, or with an error message."""
        with suppress(EOFError, OSError):
            while connection.recv():
                try:
                    spec, engine = self.start_engine()
                except Exception as error:
                    connection.send(str(error))
                else:
                    connection.send((spec, engine.get_sockets(index)))

    def _report_exit(self, engine: "SharedEngine") -> None:
        wait([process.sentinel for process in engine.processes])
        # At shutdown the directory may already be deleted.
        with suppress(OSError):
            mark_engine_exit(self._socket_directory, READER_NAME)
