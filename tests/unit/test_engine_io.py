"""The batched metrics and the fast sockets behave like the library code that they replace."""

import asyncio
from random import Random
from types import SimpleNamespace as Fake

import pytest
import zmq
import zmq.asyncio
from prometheus_client import REGISTRY
from vllm.config import VllmConfig
from vllm.v1.engine import FinishReason
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.prometheus import unregister_vllm_metrics
from vllm.v1.metrics.stats import IterationStats, RequestStateStats, SchedulerStats

from logitgate.server.engine import fast_sockets
from logitgate.server.engine.stats import EngineStatLogger


def make_random_step(rng):
    scheduler = SchedulerStats(rng.randrange(9), rng.randrange(9), kv_cache_usage=rng.random())
    iteration = IterationStats()
    iteration.num_generation_tokens = rng.choice([1, 8, 9, 16, 20_000])
    iteration.inter_token_latencies_iter = rng.choices([0.01, 0.025, 0.03, 500.0], k=5)
    if rng.random() < 0.2:
        scheduler.prefix_cache_stats.queries, scheduler.prefix_cache_stats.hits = 40, 32
        iteration.time_to_first_tokens_iter.append(rng.random())
        iteration.prompt_token_stats.total, iteration.prompt_token_stats.computed = 40, 8
    if rng.random() < 0.2:
        request_stats = RequestStateStats(num_generation_tokens=7)
        iteration.update_from_finished_request(FinishReason.STOP, "id", 40, 16, request_stats)
    iteration.num_preempted_reqs = int(rng.random() < 0.1)
    return (None if rng.random() < 0.1 else stats for stats in (scheduler, iteration))


def get_vllm_samples(registry):
    return {
        (sample.name, *sorted(sample.labels.items())): sample.value
        for family in registry.collect()
        for sample in family.samples
        if sample.name.startswith("vllm:") and not sample.name.endswith("_created")
    }


def test_batched_metrics_equal_those_of_vllms_logger_at_every_scrape():
    config = VllmConfig()
    config.model_config = Fake(served_model_name="a", max_model_len=512, is_diffusion=False)
    batched, stock = EngineStatLogger(config, [0, 1]), PrometheusStatLogger(config, [0, 1])
    rng = Random(0)
    try:
        for step_count in (1, 2, 30, 400):
            for _ in range(step_count):
                (scheduler, iteration), rank = make_random_step(rng), rng.randrange(2)
                batched.record(scheduler, iteration, engine_idx=rank)
                stock.record(scheduler, iteration, engine_idx=rank)
            expected = get_vllm_samples(REGISTRY)
            assert len(expected) > 100
            assert get_vllm_samples(batched.registry) == pytest.approx(expected)
    finally:
        unregister_vllm_metrics()


def test_fast_sockets_deliver_multipart_messages_in_order_and_closing_cancels_a_read():
    rng = Random(0)
    messages = [
        [rng.randbytes(rng.choice([0, 9, 2**17])) for _ in range(1 + i % 3)] for i in range(60)
    ]

    async def send_messages(socket):
        for message in messages:
            await socket.send_multipart(message, copy=False)
            if rng.random() < 0.3:
                await asyncio.sleep(0.002)

    async def run_scenario():
        with (
            zmq.asyncio.Context() as context,
            context.socket(zmq.PULL) as receiver,
            context.socket(zmq.PUSH) as sender,
        ):
            receiver.bind("inproc://test")
            sender.connect("inproc://test")
            fast_sockets.replace_receive(receiver)
            fast_sockets.replace_send(sender)
            async with asyncio.timeout(30), asyncio.TaskGroup() as tasks:
                tasks.create_task(send_messages(sender))
                for expected in messages:
                    frames = await receiver.recv_multipart(copy=False)
                    assert [frame.bytes for frame in frames] == expected
            pending_read = asyncio.create_task(receiver.recv_multipart(copy=False))
            await asyncio.sleep(0)
            descriptor = receiver.fileno()
        await asyncio.wait([pending_read], timeout=30)
        assert pending_read.cancelled()
        assert not asyncio.get_running_loop().remove_reader(descriptor)

    asyncio.run(run_scenario())
