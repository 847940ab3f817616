"""Starts vLLM's engine processes: for one HTTP process, for several, or as a headless node."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from vllm.usage.usage_lib import UsageContext
from vllm.utils.network_utils import get_tcp_uri
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.utils import (
    CoreEngineProcManager,
    bind_engine_zmq_listeners,
    launch_core_engines,
)
from vllm.v1.executor import Executor
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from logitgate.gate.errors import LogitgateError
from logitgate.server.config import READER_NAME
from logitgate.server.engine import settings
from logitgate.server.engine.layout import FrontendInfo
from logitgate.server.engine.messages import EngineSpec, ReaderSpec
from logitgate.server.engine.stats import GLOBAL_STATE_LOCK, EngineStatLogger
from logitgate.server.errors import EngineError


class EngineNames(NamedTuple):
    """The names that identify an engine in errors and metrics."""

    host: str
    """The first host that the engine serves."""
    model: str
    """The `model_name` label of vLLM's metrics."""


READER_NAMES = EngineNames(READER_NAME, READER_NAME)


def connect_engine(
    names: EngineNames, spec: EngineSpec | ReaderSpec, frontend: FrontendInfo
) -> AsyncLLM:
    """Connect to the shared engine in `frontend.sockets`, or start one if there is none."""
    with _translate_start_errors(names):
        return AsyncLLM.from_vllm_config(
            build_vllm_config(names, spec, frontend),
            stat_loggers=[EngineStatLogger],
            client_addresses=dict(frontend.sockets.get(names.host, {})),
            client_count=frontend.count,
            client_index=frontend.index,
        )


class SharedEngine:
    """An engine that the supervisor starts and monitors, and that HTTP processes connect to."""

    def __init__(
        self, names: EngineNames, spec: EngineSpec | ReaderSpec, count: int, exit_stack: ExitStack
    ) -> None:
        """Block until the model has loaded. Closing `exit_stack` stops the engine."""
        with _translate_start_errors(names):
            config = build_vllm_config(names, spec, FrontendInfo(-1, count))
            self._listeners = bind_engine_zmq_listeners(config, count)
            for listener in (*self._listeners.inputs, *self._listeners.outputs):
                exit_stack.callback(listener.cleanup)
            executor = Executor.get_class(config)
            with launch_core_engines(config, executor, True, self._listeners.addresses) as launch:
                for manager in filter(None, [launch.engine_manager, launch.coordinator]):
                    exit_stack.callback(manager.shutdown)
        self._stats_address = launch.addresses.frontend_stats_publish_address
        self.processes = [*launch.engine_manager.processes] if launch.engine_manager else []
        self.processes += [launch.coordinator.proc] if launch.coordinator else []

    def get_sockets(self, index: int) -> dict[str, Any]:
        inputs, outputs = self._listeners.inputs[index], self._listeners.outputs[index]
        return {
            "input_address": inputs.address,
            "input_listener": inputs.socket,
            "output_address": outputs.address,
            "output_listener": outputs.socket,
            "stats_update_address": self._stats_address,
        }


def run_headless(names: EngineNames, spec: EngineSpec) -> None:
    """Run this node's workers of a multi-node engine, until one of their processes exits."""
    with _translate_start_errors(names):
        config = build_vllm_config(names, spec, FrontendInfo(), headless=True)
        parallel = config.parallel_config
        if parallel.node_rank_within_dp > 0:
            MultiprocExecutor(config, monitor_workers=False).start_worker_monitor(inline=True)
            return
        first_node = get_tcp_uri(parallel.data_parallel_master_ip, parallel.data_parallel_rpc_port)
        CoreEngineProcManager(
            local_engine_count=parallel.data_parallel_size_local,
            start_index=parallel.data_parallel_rank,
            local_start_index=0,
            vllm_config=config,
            local_client=False,
            handshake_address=first_node,
            executor_class=Executor.get_class(config),
            log_stats=True,
        ).monitor_engine_liveness()


def build_vllm_config(
    names: EngineNames,
    spec: EngineSpec | ReaderSpec,
    frontend: FrontendInfo,
    *,
    headless: bool = False,
) -> Any:
    if isinstance(spec, ReaderSpec):
        arguments = settings.build_reader_engine_args(spec)
    else:
        arguments = settings.build_async_engine_args(names.host, spec, names.model)
    arguments._api_process_count = frontend.count
    arguments._api_process_rank = frontend.index
    with GLOBAL_STATE_LOCK:
        # The same usage context as `vllm serve`, because it selects the default batch limits.
        return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=headless)


@contextmanager
def _translate_start_errors(names: EngineNames) -> Iterator[None]:
    try:
        yield
    except LogitgateError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:600]
        raise EngineError(f"The engine of {names.host} did not start: {cause}") from error
