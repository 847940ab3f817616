"""`VllmEngine`'s error paths. The engine process is faked, because a real one cannot show them."""

import asyncio
import logging
import threading
from collections import Counter
from contextlib import aclosing, closing
from functools import partial
from types import SimpleNamespace as Fake
from unittest.mock import AsyncMock, MagicMock

import pytest
import torch
from vllm import SamplingParams
from vllm.exceptions import QueueOverflowError, VLLMClientError
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import DPLBAsyncMPClient
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector
from vllm.v1.serial_utils import MsgpackEncoder

from logitgate.gate.answer.bound import UncoveredHeadError
from logitgate.gate.protocol.errors import RequestError
from logitgate.server.engine import channel, engine, worker
from logitgate.server.engine.engine import VllmEngine
from logitgate.server.engine.layout import EngineLayout
from logitgate.server.engine.messages import EngineRequest, EosShiftParams
from logitgate.server.engine.queue import FairQueue
from logitgate.server.errors import EngineError


class FakeLlm:
    """vLLM's own request bookkeeping and encoder, with `on_send` in place of the engine process."""

    log_requests = errored = False
    _add_request = AsyncLLM._add_request
    abort = AsyncLLM.abort

    def __init__(self, on_send):
        self.on_send = on_send
        self.output_processor = OutputProcessor(None, log_stats=False)
        self.engine_core = MagicMock(
            DPLBAsyncMPClient, reqs_in_flight={}, engine_inflight=Counter()
        )
        self.engine_core.add_request_async = self.send_request
        self.engine_core.abort_requests_async = AsyncMock()

    def check_admission(self, request_id):
        pass

    async def add_request(self, request_id, prompt, params, **_):
        unused = ["mm_features", "pooling_params", "lora_request", "cache_salt"]
        request = EngineCoreRequest(
            request_id=f"{request_id}-internal",
            prompt_token_ids=prompt["prompt_token_ids"],
            sampling_params=params,
            arrival_time=0.0,
            data_parallel_rank=None,
            **dict.fromkeys(unused),
        )
        request.external_req_id = request_id
        collector = RequestOutputCollector(params.output_kind, request.request_id)
        await self._add_request(request, None, None, 0, collector)
        return collector

    async def send_request(self, request):
        self.engine_core.reqs_in_flight[request.request_id] = "rank"
        MsgpackEncoder().encode(request)
        self.on_send(self, request.request_id)


def emit_output(finish_reason, llm, request_id):
    output = EngineCoreOutput(request_id, [7], finish_reason=finish_reason)
    llm.output_processor.process_outputs([output])


def raise_error(error, *_):
    raise error


def read_first_output(llm, sampling_params):
    async def run_scenario():
        instance = VllmEngine.__new__(VllmEngine)
        with closing(channel.ResultReceiver()) as receiver:
            instance.llm, instance._receiver = llm, receiver
            instance.layout = EngineLayout.from_engine_args({})
            instance._queue, instance._pinned_rank = FairQueue(1, bool), None
            request = EngineRequest([1], EosShiftParams(0.0), sampling_params, "", "")
            async with aclosing(instance.run_request(request)) as outputs:
                return await anext(outputs)

    return asyncio.run(run_scenario())


def assert_no_request_state(llm):
    assert not llm.output_processor.request_states
    assert not llm.output_processor.external_req_ids


@pytest.mark.parametrize(
    ("on_send", "has_grammar", "expected_code"),
    [
        (partial(emit_output, FinishReason.ABORT), False, "engine_failed"),
        (partial(emit_output, FinishReason.ERROR), False, "internal_error"),
        (partial(emit_output, FinishReason.ERROR), True, "invalid_request"),
        (partial(raise_error, VLLMClientError("It is too long.")), False, "invalid_request"),
        (partial(raise_error, QueueOverflowError()), False, "overloaded"),
        (partial(raise_error, EngineDeadError()), False, "engine_failed"),
    ],
)
def test_a_request_that_vllm_rejects_or_fails_raises_and_is_freed(
    on_send, has_grammar, expected_code
):
    params = SamplingParams()
    if has_grammar:
        params.structured_outputs = {"regex": "a"}
    llm = FakeLlm(on_send)
    with pytest.raises(RequestError) as raised:
        read_first_output(llm, params)
    assert raised.value.code == expected_code
    assert_no_request_state(llm)


def test_a_request_that_cannot_be_encoded_is_logged_and_freed(caplog):
    llm = FakeLlm(on_send=None)
    with caplog.at_level(logging.ERROR), pytest.raises(RequestError) as raised:
        read_first_output(llm, SamplingParams(stream_interval=2**64))
    assert raised.value.code == "internal_error"
    assert "stopped" not in str(raised.value)
    (record,) = caplog.records
    assert record.cause == "OverflowError"
    assert record.stack[-1].startswith("serial_utils.py")
    assert_no_request_state(llm)
    assert not llm.engine_core.reqs_in_flight


def test_an_unexpected_errors_message_reaches_neither_the_log_nor_the_caller(caplog):
    llm = FakeLlm(partial(raise_error, ValueError("the caller's text")))
    with caplog.at_level(logging.ERROR), pytest.raises(RequestError) as raised:
        read_first_output(llm, SamplingParams())
    (record,) = caplog.records
    assert "caller's text" not in f"{raised.value} {vars(record)}"
    assert (raised.value.__cause__, raised.value.__suppress_context__) == (None, True)


def test_any_error_from_a_dead_engine_is_engine_failed():
    llm = FakeLlm(partial(raise_error, RuntimeError()))
    llm.errored = True
    with pytest.raises(RequestError, match="engine stopped"):
        read_first_output(llm, SamplingParams())


def test_a_missing_gate_result_is_none_and_closing_aborts_the_request(monkeypatch):
    monkeypatch.setattr(engine, "RESULT_TIMEOUT_SECONDS", 0.01)
    llm = FakeLlm(partial(emit_output, None))
    output = read_first_output(llm, {"max_tokens": 5})
    assert (output.gate_result, output.token_ids) == (None, [7])
    llm.engine_core.abort_requests_async.assert_awaited_once_with(["1-internal"])
    assert_no_request_state(llm)


@pytest.mark.parametrize(
    ("eos", "error", "cause"), [(1, EngineError, "would not end"), (0, UncoveredHeadError, "bias")]
)
def test_an_engine_with_another_eos_or_an_uncovered_head_is_not_certified(eos, error, cause):
    llm = Fake(renderer=Fake(get_eos_token_id=lambda: 0))
    fake = Fake(llm=llm, _call_workers=AsyncMock(return_value=[None, "it has a bias"]))
    with pytest.raises(error, match=cause):
        asyncio.run(VllmEngine.compute_certificate(fake, eos))


def test_a_worker_that_cannot_send_results_exits(monkeypatch):
    exited = threading.Event()
    monkeypatch.setattr("os._exit", lambda code: exited.set())
    monkeypatch.setattr(torch, "Event", lambda device: Fake(record=int, synchronize=lambda: 1 / 0))
    channel.ResultSender(None, max_pending_rows=1).send_pending([1], None, torch.device("cuda"))
    assert exited.wait(60)


def test_a_dead_engine_has_a_health_error():
    assert VllmEngine.health_error.fget(Fake(dead=True)) == "has died"


def test_a_worker_returns_the_reason_why_its_head_is_not_covered(monkeypatch):
    monkeypatch.setattr(worker, "get_pp_group", lambda: Fake(is_last_rank=True))
    model = Fake(lm_head=Fake(bias=1), logits_processor=Fake(scale=1.0, soft_cap=None))
    config = Fake(hf_text_config=Fake(model_type="llama"))
    fake = Fake(get_model=lambda: model, model_config=config)
    assert "has a bias" in worker.WorkerExtension.logitgate_compute_certificate(fake, 0)
