"""Processes that serve no HTTP: the parent of several HTTP processes, and a headless node."""

import contextlib
import logging
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

import psutil

from logitgate.server.config import Config
from logitgate.server.engine.layout import EngineLayout, FrontendInfo
from logitgate.server.errors import ConfigError, EngineError
from logitgate.server.hosts.loader import load_hosts
from logitgate.server.peers import mark_engine_exit
from logitgate.server.process.shared_reader import SharedReader
from logitgate.server.reader.loading import needs_reader

# Time after drain_timeout for the last receipts and errors to be written.
SHUTDOWN_GRACE_SECONDS = 20
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
log = logging.getLogger(__name__)


def supervise_frontends(config: Config, serve: Callable[[FrontendInfo, Path], None]) -> None:
    """Start the engines and the HTTP processes, which run `serve`. If one exits, all stop."""
    _install_exit_handlers()
    with_reader = needs_reader(config.hosts.values())
    _, engine_groups = load_hosts(config, with_reader=with_reader)
    from logitgate.server.engine.cores import SharedEngine

    count, spawn = config.processes, multiprocessing.get_context("spawn").Process
    with contextlib.ExitStack() as exit_stack:
        exit_stack.callback(kill_children)
        socket_directory = Path(
            exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="logitgate-"))
        )
        reader = SharedReader(config, socket_directory, exit_stack)
        if with_reader:
            reader.start_engine()
        engines = {
            group.names.host: SharedEngine(group.names, group.spec, count, exit_stack)
            for group in engine_groups
        }
        frontends = [
            FrontendInfo(
                index,
                count,
                {name: engine.get_sockets(index) for name, engine in engines.items()},
                reader.open_connection(index),
            )
            for index in range(count)
        ]
        children = [spawn(target=serve, args=(info, socket_directory)) for info in frontends]
        for child in children:
            child.start()
        engine_names = {
            process.sentinel: name
            for name, engine in engines.items()
            for process in engine.processes
        }
        grace_seconds = config.drain_timeout + SHUTDOWN_GRACE_SECONDS
        _wait_for_exit(children, engine_names, socket_directory, grace_seconds)


def _wait_for_exit(
    children: Sequence[BaseProcess],
    engine_names: Mapping[int, str],
    socket_directory: Path,
    grace_seconds: float,
) -> None:
    """`engine_names` maps the sentinel of each engine process to the name of its engine."""
    received: list[int] = []
    running_engines = dict(engine_names)

    def forward_signal(number: int, _: object = None) -> None:
        received.append(number)
        for child in children:
            if child.pid and child.is_alive():
                os.kill(child.pid, signal.SIGHUP if number == signal.SIGHUP else signal.SIGTERM)

    def wait_for_process(processes: Sequence[BaseProcess], timeout: float | None) -> None:
        for sentinel in wait([*(p.sentinel for p in processes), *running_engines], timeout):
            if sentinel in running_engines:
                mark_engine_exit(socket_directory, running_engines.pop(sentinel))

    for number in (signal.SIGHUP, *_STOP_SIGNALS):
        signal.signal(number, forward_signal)
    wait_for_process(children, None)
    is_requested = any(number in received for number in _STOP_SIGNALS)
    if not is_requested:
        forward_signal(signal.SIGTERM)
    deadline = time.monotonic() + grace_seconds
    while time.monotonic() < deadline:
        running_children = [child for child in children if child.is_alive()]
        if not running_children:
            break
        wait_for_process(running_children, deadline - time.monotonic())
    if not is_requested:
        raise EngineError("A process of the server died. Exiting so that the server is restarted.")


def run_headless(config: Config) -> NoReturn:
    layouts = map(EngineLayout.from_engine_args, config.distinct_engine_args)
    if not all(layout.is_multi_node for layout in layouts):
        raise ConfigError("--headless needs a multi-node engine. Set --nnodes and --node-rank.")
    _install_exit_handlers()
    _, (engine_group,) = load_hosts(config)
    from logitgate.server.engine import cores

    log.info("Joining the first node.", extra={"host": engine_group.names.host})
    try:
        cores.run_headless(engine_group.names, engine_group.spec)
    finally:
        kill_children()
    raise EngineError("A worker or the first node has exited. Exiting so that all are restarted.")


def _install_exit_handlers() -> None:
    def exit_immediately(*_: object) -> None:
        kill_children()
        os._exit(0)

    for number in _STOP_SIGNALS:
        signal.signal(number, exit_immediately)


def kill_children() -> None:
    for child in psutil.Process().children(recursive=True):
        # The resource tracker frees shared memory after the others, and ends when we do.
        with contextlib.suppress(psutil.Error):
            if "resource_tracker" not in " ".join(child.cmdline()):
                child.kill()
