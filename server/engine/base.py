"""What a host's engine and the reader's share: the connection, the queue and the health check."""

import asyncio
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from logitgate.server.engine import fast_sockets, outputs
from logitgate.server.engine.channel import ResultReceiver
from logitgate.server.engine.layout import EngineLayout, FrontendInfo
from logitgate.server.engine.queue import FairQueue
from logitgate.server.engine.stats import EngineStatLogger

HEARTBEAT_SECONDS = 1.0


class EngineConnection:
    """One HTTP process's connection to a vLLM engine."""

    _heartbeat_task: asyncio.Task[None]

    def __init__(
        self,
        llm: AsyncLLM,
        layout: EngineLayout,
        frontend: FrontendInfo,
        is_fair: Callable[[], bool],
        stall_timeout: float,
    ) -> None:
        self.llm, self.layout = llm, layout
        fast_sockets.replace_send(llm.engine_core.resources.input_socket)
        fast_sockets.replace_receive(llm.engine_core.resources.output_socket)
        outputs.limit_output_blocking(llm.engine_core)
        self.dtype = str(llm.model_config.dtype).removeprefix("torch.")
        total_sequences = llm.vllm_config.scheduler_config.max_num_seqs * layout.replicas
        self.max_sequences: int = math.ceil(total_sequences / frontend.count)
        self.registry = next(
            logger.registry
            for logger in llm.logger_manager.stat_loggers
            if isinstance(logger, EngineStatLogger)
        )
        address = os.environ["VLLM_HOST_IP"] if layout.is_multi_node else None
        self._receiver = ResultReceiver(frontend.index, frontend.count, address)
        self._queue = FairQueue(self.max_sequences, is_fair)
        self._stall_timeout = stall_timeout
        self._last_response_time = time.monotonic()

    @property
    def dead(self) -> bool:
        """Whether the engine has failed for good. A stall is the only sign of a lost node."""
        lost_node = self.layout.is_multi_node and self._stalled
        return bool(self.llm.errored) or self._receiver.dead or lost_node

    @property
    def _stalled(self) -> bool:
        return time.monotonic() - self._last_response_time > self._stall_timeout

    @property
    def health_error(self) -> str | None:
        if self.dead:
            return "has died"
        if self._stalled:
            return f"has not answered for {self._stall_timeout:g} seconds"
        return None

    async def close(self) -> None:
        self._heartbeat_task.cancel()
        await asyncio.to_thread(self.llm.shutdown)
        self._receiver.close()

    async def _connect_workers(self) -> None:
        route = msgspec.json.encode(self._receiver.route).decode()
        await self._call_workers("logitgate_connect", route)

    async def _abort_request(self, request_id: str) -> None:
        """Free the request in vLLM, which registers it even if sending it then fails."""
        with suppress(EngineDeadError):
            await self.llm.abort(request_id)

    def _record_response(self) -> None:
        """Count an output as a heartbeat, unless other data-parallel ranks could be stalled."""
        if self.layout.replicas == 1:
            self._last_response_time = time.monotonic()

    async def _call_workers(self, method: str, *args: object) -> list[Any]:
        """Call `method` on every worker. `collective_rpc` alone returns only the first rank's."""
        if self.layout.replicas == 1:
            return list(await self.llm.collective_rpc(method, args=args))
        call_all_ranks = self.llm.engine_core.call_utility_all_async
        results_by_rank = await call_all_ranks("collective_rpc", method, None, args, None)
        return [result for results in results_by_rank for result in results]

    def _start_heartbeat(self) -> None:
        self._last_response_time = time.monotonic()
        self._heartbeat_task = asyncio.create_task(self._run_heartbeat())

    async def _run_heartbeat(self) -> None:
        """Ping the workers while there is no output, so that a stall shows without traffic."""
        max_idle_seconds = min(5.0, self._stall_timeout / 4)
        with suppress(EngineDeadError):
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                if time.monotonic() - self._last_response_time > max_idle_seconds:
                    await self._call_workers("logitgate_ping")
                    self._last_response_time = time.monotonic()
