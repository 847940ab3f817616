"""The lifecycle of a server process: listen, load, serve, drain."""

import asyncio
import contextlib
import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import threadpoolctl
import uvicorn
import uvloop
from pythonjsonlogger.json import JsonFormatter

from logitgate.gate.errors import LogitgateError
from logitgate.gate.protocol.errors import RequestError
from logitgate.server.audit.database import LogReplacedError
from logitgate.server.config import Config
from logitgate.server.engine import environment
from logitgate.server.engine.layout import FrontendInfo
from logitgate.server.errors import ConfigError, EngineError
from logitgate.server.http.app import create_app
from logitgate.server.http.connections import create_bounded_protocol
from logitgate.server.peers import PeerFrontends
from logitgate.server.policy.judges.screen import ScreenJudge
from logitgate.server.process.banner import build_banner
from logitgate.server.process.reloading import Reloader
from logitgate.server.process.source import ConfigSource
from logitgate.server.process.supervisor import (
    SHUTDOWN_GRACE_SECONDS,
    kill_children,
    run_headless,
    supervise_frontends,
)
from logitgate.server.process.url_file import write_url_file
from logitgate.server.service import Service

HEALTH_POLL_SECONDS = 0.2
# Python's default is below the objects of one request, so each would be traversed several times.
GC_GENERATION0_THRESHOLD = 50_000
log = logging.getLogger(__name__)


def run_server(source: ConfigSource) -> None:
    _initialize_process()
    reloader = Reloader(source.path, source.load_config)
    config = reloader.config
    write_url_file(config)
    if config.headless:
        run_headless(config)
    service = Service(config)
    with _create_listener(config) as listener:
        if config.processes == 1:
            uvloop.run(_run_service(service, listener, reloader))
        else:
            # Opening the log has made its tables, and has noticed if it was restored.
            service.audit_log.close()
            supervise_frontends(config, partial(_run_frontend, source.copy_unparsed(), listener))


def _run_frontend(
    source: ConfigSource, listener: socket.socket, frontend: FrontendInfo, socket_directory: Path
) -> None:
    _initialize_process()
    try:
        reloader = Reloader(source.path, source.load_config)
        peers = PeerFrontends(socket_directory, frontend.index, frontend.count)
        service = Service(reloader.config, frontend, peers)
        uvloop.run(_run_service(service, listener, reloader))
    except LogitgateError as error:
        log.error("An HTTP process has stopped.", extra={"cause": str(error)})
        sys.exit(2)


def _initialize_process() -> None:
    _configure_json_logging()
    # The default action would end the process before the event loop installs its handler.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


class _UvicornServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn would raise the signal again after draining, before the engines are stopped."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self.handle_exit, number, None)
        yield


async def _run_service(service: Service, listener: socket.socket, reloader: Reloader) -> None:
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, reloader.signalled.set)
    settings = uvicorn.Config(
        create_app(service),
        http=create_bounded_protocol(),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        # Longer than clients and load balancers keep an idle connection, so they close it first.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=service.config.drain_timeout + SHUTDOWN_GRACE_SECONDS,
        ssl_certfile=service.config.tls_cert_file,
        ssl_keyfile=service.config.tls_key_file,
    )
    try:
        settings.load()
    except OSError as error:
        raise ConfigError(f"Cannot use the TLS certificate and key: {error}") from error
    http = _UvicornServer(settings)
    serving = asyncio.create_task(http.serve([listener]))
    starting = asyncio.create_task(service.start(reloader.request_reload))
    background_tasks: list[asyncio.Task[None]] = []
    try:
        await asyncio.wait([serving, starting], return_when=asyncio.FIRST_COMPLETED)
        if http.should_exit:
            # A thread that is loading a model cannot be interrupted.
            kill_children()
            os._exit(0)
        starting.result()
        environment.cache_vllm_environment()
        # After each product of a screen's head, NumPy's other threads would spin for 0.1 seconds.
        threadpoolctl.threadpool_limits(1, "blas")
        # A full collection would walk all of torch and vLLM while requests wait.
        gc.freeze()
        gc.set_threshold(GC_GENERATION0_THRESHOLD)
        if service.not_ready_reason:
            log.error(
                "Not ready, and every response is still checked.",
                extra={"cause": service.not_ready_reason},
            )
        if service.frontend.index == 0:
            print(build_banner(service), flush=True)
        background_tasks.append(asyncio.create_task(reloader.watch_config(service)))
        await _monitor_health(service, http)
    finally:
        service.serving, service.not_ready_reason = False, "it is shutting down"
        http.should_exit = True
        service.approvals.stop_waits()
        loop.call_later(service.config.drain_timeout, _interrupt_requests, service)
        while not serving.done():
            _fail_requests_of_dead_engines(service)
            await asyncio.wait([serving], timeout=HEALTH_POLL_SECONDS)
        for task in background_tasks:
            task.cancel()
        await serving
        await service.close()
        kill_children()


async def _monitor_health(service: Service, http: _UvicornServer) -> None:
    parent = multiprocessing.parent_process()
    while not http.should_exit:
        if parent and not parent.is_alive():
            raise EngineError("The server's parent process has exited.")
        if dead := service.find_dead_engines():
            raise EngineError(
                f"The engine of {dead[0]} died. Exiting so that the server is restarted."
            )
        if service.audit_log.replaced:
            raise LogReplacedError(
                "The audit log was replaced. Exiting so that the server is restarted."
            )
        await asyncio.sleep(HEALTH_POLL_SECONDS)


def _interrupt_requests(service: Service) -> None:
    error = RequestError("shutting_down", "The server stopped before it could answer.", 1)
    for context in service.active_requests:
        context.interrupt(error)


def _fail_requests_of_dead_engines(service: Service) -> None:
    """Requests that need only healthy engines go on draining."""
    dead_names = service.find_dead_engines()
    dead_engines = [engine for name, engine in service.engines.items() if name in dead_names]
    dead_hosts = {host.name for host in service.hosts if host.engine in dead_engines}
    dependent_hosts = {
        name
        for name, policy in service.snapshot.policies.items()
        for judge in policy.judges
        if isinstance(judge, ScreenJudge) and judge.runs_on in {*dead_names, *dead_hosts}
    }
    error = RequestError("engine_failed", "The engine stopped. Retry once /ready is true.", 5)
    for context in service.active_requests:
        if context.host in dead_hosts | dependent_hosts:
            context.interrupt(error)


def _create_listener(config: Config) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.bind else socket.AF_INET
    try:
        return socket.create_server((config.bind, config.port), family=family, backlog=2048)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {config.bind} port {config.port}: {error.strerror}. "
            "Choose another with --port."
        ) from error


def _configure_json_logging() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter(["levelname", "name", "message"], timestamp=True))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("logitgate").setLevel(logging.INFO)
    # Both warn on import about GPU tools that a CPU does not need.
    for name in ("vllm.triton_utils.importing", "torch.utils.cpp_extension"):
        logging.getLogger(name).setLevel(logging.ERROR)
