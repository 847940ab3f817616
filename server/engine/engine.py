"""`VllmEngine` runs requests on one `AsyncLLM`, and joins each first token to its gate result."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import suppress
from typing import Any, Self

import msgspec
from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import DPLBAsyncMPClient
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.engine.output_processor import RequestOutputCollector

from logitgate.gate.adapter import WEIGHTS_FILE
from logitgate.gate.answer.bound import PromptCertificate, UncoveredHeadError
from logitgate.gate.answer.boundary import EosResult
from logitgate.gate.checkpoint import hash_model_files
from logitgate.gate.revise.action import ReviseResult
from logitgate.gate.screen.passage.states import HiddenStateResult
from logitgate.server.engine import cores, failures, outputs, settings
from logitgate.server.engine.base import EngineConnection
from logitgate.server.engine.cores import EngineNames
from logitgate.server.engine.environment import is_gpu_build
from logitgate.server.engine.layout import EngineLayout, FrontendInfo
from logitgate.server.engine.messages import (
    GATE_PARAMS_KEY,
    EngineOutput,
    EngineRequest,
    EngineSpec,
    EosShiftParams,
    GateResult,
    HiddenStateParams,
    ReviseParams,
)
from logitgate.server.errors import EngineError

RESULT_TIMEOUT_SECONDS = 10.0
_RESULT_TYPES: dict[type, type[GateResult]] = {
    EosShiftParams: EosResult,
    HiddenStateParams: HiddenStateResult,
    ReviseParams: ReviseResult,
}

outputs.cache_token_texts()
outputs.shorten_detokenizer_prompts()


class VllmEngine(EngineConnection):
    """One HTTP process's connection to a vLLM engine whose workers apply the gates."""

    def __init__(
        self,
        llm: AsyncLLM,
        spec: EngineSpec,
        frontend: FrontendInfo,
        is_fair: Callable[[], bool],
        stall_timeout: float,
    ) -> None:
        layout = EngineLayout.from_engine_args(spec.engine_args)
        super().__init__(llm, layout, frontend, is_fair, stall_timeout)
        self.context: int = llm.model_config.max_model_len
        self._adapters = {
            adapter: LoRARequest(adapter.sha256, number, str(adapter.directory))
            for number, adapter in enumerate(spec.adapters, 1)
        }
        self._pinned_rank: int | None = None
        # Pausing to fill a batch pays off only on a CPU, where an extra step is expensive.
        self._can_pause = not is_gpu_build() and self.layout.replicas == frontend.count == 1

    @classmethod
    async def start(
        cls,
        names: EngineNames,
        spec: EngineSpec,
        frontend: FrontendInfo,
        is_fair: Callable[[], bool],
        stall_timeout: float,
    ) -> Self:
        llm = await asyncio.to_thread(cores.connect_engine, names, spec, frontend)
        engine = cls(llm, spec, frontend, is_fair, stall_timeout)
        setup = msgspec.json.encode(spec.setup).decode()
        await engine._connect_workers()
        await engine._call_workers("logitgate_attach", setup, settings.get_runner_module())
        if engine.layout.is_multi_node:
            await engine._check_node_weights(names.host, spec)
        for adapter in engine._adapters.values():
            await llm.add_lora(adapter)
        engine._start_heartbeat()
        return engine

    def iterate_ranks(self) -> Iterator[int]:
        """Pin all requests to each data-parallel rank in turn. Only for the start-up self-test."""
        try:
            for rank in range(self.layout.replicas):
                self._pinned_rank = rank
                yield rank
        finally:
            self._pinned_rank = None

    @property
    def resolved_settings(self) -> dict[str, Any]:
        """The effective settings, after vLLM has applied its defaults."""
        config = self.llm.vllm_config
        return {
            "dtype": self.dtype,
            "runner": settings.get_runner_module()[-2:],
            "cuda_graphs": str(config.compilation_config.cudagraph_mode),
            "async_scheduling": bool(config.scheduler_config.async_scheduling),
            "live_lora": config.lora_config is not None,
            "speculation": config.speculative_config is not None,
            "max_num_seqs": self.max_sequences,
            "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
        }

    async def compute_certificate(self, eos: int) -> PromptCertificate:
        engine_eos = self.llm.renderer.get_eos_token_id()
        if engine_eos != eos:
            raise EngineError(
                f"vLLM's EOS token id is {engine_eos}, but the model's tokenizer has {eos}, so a "
                "denial would not end the sequence."
            )
        results = list(filter(None, await self._call_workers("logitgate_compute_certificate", eos)))
        if errors := [result for result in results if isinstance(result, str)]:
            raise UncoveredHeadError(errors[0])
        return PromptCertificate(*map(max, zip(*results, strict=True)))

    async def run_request(self, request: EngineRequest) -> AsyncGenerator[EngineOutput]:
        result_type = _RESULT_TYPES[type(request.gate_params)]
        async with self._queue.acquire_slot(request.caller_id) as priority:
            with self._receiver.expect_result(result_type) as (nonce, result_future):
                result_future.add_done_callback(lambda _: self._on_first_token(request, priority))
                is_first, finished = True, False
                try:
                    collector = await self._submit_request(request, nonce, priority)
                    # This loop runs for every token, so it replaces `AsyncLLM.generate`.
                    while not finished:
                        output = await collector.get()
                        finished, choice = output.finished, output.outputs[0]
                        if choice.finish_reason in ("error", "abort"):
                            raise failures.make_finish_error(choice.finish_reason, request)
                        result = await _wait_for_result(result_future) if is_first else None
                        is_first = False
                        self._record_response()
                        yield EngineOutput(
                            result,
                            list(choice.token_ids),
                            choice.text,
                            choice.finish_reason,
                            choice.logprobs or (),
                            choice.stop_reason,
                            output.prompt_logprobs,
                            output.num_cached_tokens,
                            output.num_cache_creation_tokens,
                        )
                except Exception as error:
                    # The cause is not chained, because its message can quote the request.
                    raise failures.translate_error(error, engine_dead=self.dead) from None
                finally:
                    if not finished:
                        await self._abort_request(str(nonce))

    async def pause_for_batch(self) -> None:
        if not self._can_pause or self.llm.output_processor.has_unfinished_requests():
            return
        # The engine reads its messages in order, and the requests are sent between these two.
        with suppress(EngineDeadError):
            try:
                await self.llm.engine_core.pause_scheduler_async("keep", clear_cache=False)
            finally:
                await self.llm.resume_generation()

    async def _submit_request(
        self, request: EngineRequest, nonce: int, priority: int
    ) -> RequestOutputCollector:
        if isinstance(request.sampling_params, SamplingParams):
            params = copy.copy(request.sampling_params)
        else:
            params = SamplingParams(**request.sampling_params, output_kind=RequestOutputKind.DELTA)
        # Without this, vLLM makes a deep copy of `params`.
        params.skip_clone = True
        gate_params = msgspec.structs.replace(request.gate_params, nonce=nonce)
        params.extra_args = {GATE_PARAMS_KEY: msgspec.to_builtins(gate_params)}
        prompt = tokens_input(request.prompt, cache_salt=request.cache_salt)
        try:
            return await self.llm.add_request(
                str(nonce),
                prompt,
                params,
                lora_request=self._adapters[request.adapter] if request.adapter else None,
                data_parallel_rank=self._pinned_rank,
                priority=priority,
                **request.generate_kwargs,
            )
        except Exception:
            if isinstance(self.llm.engine_core, DPLBAsyncMPClient):
                # The load balancer counts a request until a rank reports that it has finished.
                unsent_ids = self.llm.output_processor.external_req_ids.get(str(nonce), ())
                finished = EngineCoreOutputs(finished_requests=set(unsent_ids))
                await DPLBAsyncMPClient.process_engine_outputs(self.llm.engine_core, finished)
            raise

    def _on_first_token(self, request: EngineRequest, priority: int) -> None:
        self._record_response()
        self._queue.mark_served(priority)
        if request.on_first_token:
            request.on_first_token()

    async def _check_node_weights(self, host_name: str, spec: EngineSpec) -> None:
        paths = [str(adapter.directory / WEIGHTS_FILE) for adapter in spec.adapters]
        if spec.setup.editor:
            paths.append(spec.setup.editor.gate_path)
        local_digest = await asyncio.to_thread(hash_model_files, spec.model_directory, paths)
        if set(await self._call_workers("logitgate_hash_files", paths)) != {local_digest}:
            raise EngineError(
                f"The nodes of {host_name} hold different weights. Give each the same model and "
                "revision, and any adapter or editor at the same path."
            )


async def _wait_for_result(result_future: asyncio.Future[GateResult]) -> GateResult | None:
    if not result_future.done():
        await asyncio.wait([result_future], timeout=RESULT_TIMEOUT_SECONDS)
    return result_future.result() if result_future.done() else None
