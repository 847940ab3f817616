"""`PoolingEngine` gets the state of every token of a prompt from a stock vLLM pooling engine."""

import asyncio
import uuid
from typing import Self

from vllm import PoolingParams
from vllm.inputs import tokens_input

from logitgate.gate.screen.token_screen import Array
from logitgate.server.engine import cores, failures
from logitgate.server.engine.base import EngineConnection
from logitgate.server.engine.layout import EngineLayout, FrontendInfo
from logitgate.server.engine.messages import ReaderSpec


class PoolingEngine(EngineConnection):
    """One HTTP process's connection to the reader's engine, which generates no token."""

    @classmethod
    async def start(cls, spec: ReaderSpec, frontend: FrontendInfo, stall_timeout: float) -> Self:
        llm = await asyncio.to_thread(cores.connect_engine, cores.READER_NAMES, spec, frontend)
        layout = EngineLayout.from_engine_args(spec.engine_args)
        engine = cls(llm, layout, frontend, lambda: True, stall_timeout)
        await engine._connect_workers()
        engine._start_heartbeat()
        return engine

    @property
    def max_step_tokens(self) -> int:
        return int(self.llm.vllm_config.scheduler_config.max_num_batched_tokens)

    async def compute_states(self, token_ids: list[int], queue_id: str) -> Array:
        """Return the states [len(token_ids), width]. Each `queue_id` gets an equal share."""
        request_id, is_finished = uuid.uuid4().hex, False
        # The activation would be an L2 normalization.
        params = PoolingParams(task="token_embed", use_activation=False)
        async with self._queue.acquire_slot(queue_id) as priority:
            try:
                collector = await self.llm.add_request(
                    request_id, tokens_input(token_ids), params, priority=priority
                )
                while not is_finished:
                    output = await collector.get()
                    is_finished = output.finished
            except Exception as error:
                raise failures.translate_error(error, engine_dead=self.dead) from None
            finally:
                if not is_finished:
                    await self._abort_request(request_id)
            self._queue.mark_served(priority)
        states: Array = output.outputs.data.float().numpy()
        # A request that the engine's shutdown aborts finishes with an empty tensor.
        if len(states) != len(token_ids):
            raise failures.make_engine_stopped_error()
        self._record_response()
        return states
