"""Two real servers on one PostgreSQL."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psycopg
import pytest

from logitgate.clients import APIError, AsyncClient, issue_grant, keys
from logitgate.server.config import load_config
from tests.served.conftest import SCRIPTED
from tests.support import refunds
from tests.support.postgres import PostgresServer
from tests.support.servers import (
    ALLOW,
    DENY,
    ServerUnderTest,
    get_status_and_code,
    make_answer_config,
    wait_until,
)

BODY = {"question": "Hi"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, dense):
    directory = tmp_path_factory.mktemp("replicas")
    public = [keys.create_key_pair(directory / name) for name in ("issuer.pem", "receipts.pem")]
    with PostgresServer() as database:
        hosts = {"a": make_answer_config(dense, SCRIPTED), **refunds.build_refund_hosts(dense)}
        settings = {"hosts": hosts, "ledger": database.create_database()}
        settings |= {
            "grant_keys": [str(public[0])],
            "signing_key_file": str(directory / "receipts.pem"),
        }
        first, second = (
            ServerUnderTest(directory / name, env={"OMP_WAIT_POLICY": "PASSIVE"}, **settings)
            for name in "ab"
        )
        with first, second:
            yield first, second, database, directory


def make_grant(cluster):
    first, *_, directory = cluster
    return issue_grant(
        keys.load_private(directory / "issuer.pem"),
        ALLOW,
        BODY,
        audience=first.caller.info().audience,
    )


@contextmanager
def generate_load(*servers):
    """Yields the receipts that callers have been given, and the errors."""
    held, errors, stop = [], set(), threading.Event()

    def send(server, condition):
        while not stop.is_set():
            try:
                reply = server.http.post("/generate", json=BODY | {"condition": condition})
            except httpx.TransportError:
                return
            if reply.is_success:
                held.append(reply.text)
            else:
                errors.add(get_status_and_code(reply))

    with ThreadPoolExecutor(8) as threads:
        lanes = [threads.submit(send, s, c) for s in servers for c in (ALLOW, DENY) * 2]
        try:
            wait_until(lambda: len(held) > 20)
            yield held, errors
        finally:
            stop.set()
    assert not any(lane.exception() for lane in lanes)


def assert_all_logged(server, directory, held):
    (directory / "held.jsonl").write_text("\n".join(held))
    result = server.run_cli(
        "log", "verify", directory / "held.jsonl", "--public-key", directory / "receipts.pub"
    )
    assert (result.returncode, "Replicas: 2" in result.stdout) == (0, True), result.stdout


def test_a_grant_sent_50_times_to_both_is_answered_once_and_either_shows_its_receipt(cluster):
    first, second, *_ = cluster

    async def race(token):
        async with AsyncClient(first.url) as one, AsyncClient(second.url) as other:
            uses = [client.generate(**BODY, grant=token) for client in (one, other) * 25]
            return await asyncio.gather(*uses, return_exceptions=True)

    results = asyncio.run(race(make_grant(cluster)))
    (answered,) = [result for result in results if not isinstance(result, APIError)]
    assert {result.code for result in results if result is not answered} == {"grant_reused"}
    assert (
        first.auditor.receipt(answered.id)
        == second.auditor.receipt(answered.id)
        == answered.receipt
    )
    assert len(list(second.auditor.receipts(decision="refused"))) == 49


def test_a_revocation_holds_on_both(cluster):
    first, second, *_ = cluster
    assert first.run_cli("revoke", token := make_grant(cluster)).returncode == 0
    for server in (first, second):
        assert get_status_and_code(
            server.http.post("/generate", json=BODY, headers={"X-Grant": token})
        ) == (
            403,
            "grant_revoked",
        )


def test_limits_and_approvals_hold_across_both(cluster, dense):
    first, second, *_ = cluster
    for server in (first, second):
        refunds.write_refund_script(server, dense)
    assert refunds.count_released_calls([first, second], "limited", 50) == 3
    refunds.assert_one_approval_releases_one_reply(first, second)


def test_with_the_database_stopped_nothing_is_served_or_lost_and_service_resumes(cluster):
    first, second, database, directory = cluster
    with generate_load(first, second) as (held, errors):
        database.stop()
        for server in (first, second):
            wait_until(lambda server=server: not server.http.get("/ready").is_success)
            assert get_status_and_code(server.http.post("/generate", json=BODY)) == (
                503,
                "log_unavailable",
            )
        database.start()
        before = len(held)
        wait_until(
            lambda: (
                len(held) > before + 20
                and all(s.http.get("/ready").is_success for s in (first, second))
            )
        )
    assert errors == {(503, "log_unavailable")}
    assert_all_logged(second, directory, held)


def test_a_replica_that_is_killed_under_load_loses_nothing_and_the_other_goes_on(cluster, dense):
    first, second, _, directory = cluster
    for server in (first, second):
        refunds.write_refund_script(server, dense)
    refunds.count_released_calls([first], "limited", 3)
    with generate_load(first, second) as (held, errors):
        refunds.kill_while_waiting(first)
        before = len(held)
        wait_until(lambda: len(held) > before + 20)
    assert not errors
    refunds.assert_counts_and_approval_survived(second)
    assert_all_logged(second, directory, held)


def test_a_replica_whose_log_is_replaced_exits_so_that_it_is_restarted(cluster):
    _, second, *_ = cluster
    with psycopg.connect(load_config(second.config).ledger.get_secret_value()) as connection:
        connection.execute("DELETE FROM entries; DELETE FROM heads")
    with suppress(httpx.TransportError):
        assert get_status_and_code(second.http.post("/generate", json=BODY)) == (
            503,
            "log_unavailable",
        )
    assert second.process.wait(60) == 2
    assert "The audit log was replaced" in second.log.read_text()
