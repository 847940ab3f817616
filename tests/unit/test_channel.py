import asyncio
import threading
from types import SimpleNamespace

import msgspec
import pytest
import torch
import zmq

from logitgate.gate.revise.action import PendingReviseResults, ReviseResult
from logitgate.server.engine.channel import ResultReceiver, ResultSender, WorkerSockets


def connect_worker(*receivers):
    """Return a worker's sockets, and an event that is set when all `receivers` have closed."""
    abandoned = threading.Event()
    sockets = WorkerSockets(abandoned.set)
    for receiver in receivers:
        sockets.connect_route(receiver.route)
    return sockets, abandoned


async def close_when_abandoned(sockets, abandoned):
    assert await asyncio.to_thread(abandoned.wait, 60)
    sockets.context.destroy(linger=0)


def test_a_gpus_results_are_read_once_they_are_computed_and_the_engine_does_not_wait(monkeypatch):
    computed = threading.Event()
    event = SimpleNamespace(record=lambda: None, synchronize=lambda: computed.wait(60))
    pending_results = PendingReviseResults(torch.zeros(1, 2), torch.zeros(1, 4))

    async def run_scenario():
        receiver = ResultReceiver()
        sockets, abandoned = connect_worker(receiver)
        sender = ResultSender(sockets, max_pending_rows=1)
        monkeypatch.setattr(torch, "Event", lambda device: event)
        with receiver.expect_result(ReviseResult) as (nonce, result_future):
            sender.send_pending([nonce], pending_results, torch.device("cuda"))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(asyncio.shield(result_future), 0.1)
            pending_results.actions[0, 1] = 7
            computed.set()
            result = await asyncio.wait_for(result_future, 60)
        receiver.close()
        await close_when_abandoned(sockets, abandoned)
        return result

    assert asyncio.run(run_scenario()).replace_logit == 7


def test_an_undecodable_message_marks_the_receiver_dead():
    async def run_scenario():
        receiver = ResultReceiver()
        with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
            socket.connect(receiver.route.address)
            assert not receiver.dead
            socket.send(b"not msgpack")
            async with asyncio.timeout(60):
                while not receiver.dead:
                    await asyncio.sleep(0.01)
        receiver.close()

    asyncio.run(run_scenario())


def test_each_process_gets_its_own_results_and_the_worker_ends_with_the_last():
    async def run_scenario():
        receivers = [ResultReceiver(index, 2) for index in range(2)]
        sockets, abandoned = connect_worker(*receivers)
        with (
            receivers[0].expect_result(str) as (first_nonce, first),
            receivers[1].expect_result(str) as (second_nonce, second),
        ):
            sockets.send_results([(first_nonce, "first"), (second_nonce, "second")])
            assert await asyncio.wait_for(asyncio.gather(first, second), 60) == ["first", "second"]
        receivers[0].close()
        assert not await asyncio.to_thread(abandoned.wait, 0.3)
        receivers[1].close()
        await close_when_abandoned(sockets, abandoned)

    asyncio.run(run_scenario())


def test_over_a_network_a_result_without_the_workers_key_is_dropped():
    async def run_scenario():
        receiver = ResultReceiver(address="127.0.0.1")
        route, wrong_keys = receiver.route, zmq.curve_keypair()
        with receiver.expect_result(str) as (nonce, result_future), zmq.Context() as context:
            forged = msgspec.msgpack.encode({nonce: "forged"})
            with context.socket(zmq.PUSH) as plain, context.socket(zmq.PUSH) as keyed:
                keyed.curve_serverkey = route.keys[0].encode()
                keyed.curve_publickey, keyed.curve_secretkey = wrong_keys
                for socket in (plain, keyed):
                    socket.linger = 0
                    socket.connect(route.address)
                    socket.send(forged)
                await asyncio.wait([result_future], timeout=0.5)
            assert not result_future.done()
            assert not receiver.dead
            sockets, abandoned = connect_worker(receiver)
            sockets.send_results([(nonce, "real")])
            assert await asyncio.wait_for(result_future, 60) == "real"
        receiver.close()
        await close_when_abandoned(sockets, abandoned)

    asyncio.run(run_scenario())


def test_a_worker_that_sends_only_heartbeats_does_not_end_the_receiver(monkeypatch):
    monkeypatch.setattr("logitgate.server.engine.channel.HEARTBEAT_MS", 10)

    async def run_scenario():
        receiver = ResultReceiver(address="127.0.0.1")
        sockets, abandoned = connect_worker(receiver)
        await asyncio.sleep(0.5)
        with receiver.expect_result(str) as (nonce, result_future):
            sockets.send_results([(nonce, "late")])
            await asyncio.wait([result_future], timeout=0 if receiver.dead else 60)
        receiver.close()
        await close_when_abandoned(sockets, abandoned)
        return result_future.done() and result_future.result()

    assert asyncio.run(run_scenario()) == "late"
