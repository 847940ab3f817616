"""Data-parallel ranks behind several HTTP processes."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support import apis, checks, screens
from tests.support.apis import APIS, build_body
from tests.support.servers import (
    ALLOW,
    DENY,
    FORKED,
    ServerUnderTest,
    get_status_and_code,
    make_answer_config,
    make_revise_config,
    parse_response,
    wait_until,
    write_config,
)

TWO_RANKS = {"data_parallel_size": 2}
UNBOUND_THREADS = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def settings(dense, dense_run, reader_source):
    hosts = {
        "apis": make_answer_config(dense, TWO_RANKS),
        "revise": make_revise_config(dense, dense_run, TWO_RANKS, adapter="merged"),
    }
    timeouts = {"stall_timeout": 8, "drain_timeout": 60}
    reader = screens.make_reader_config(reader_source)
    return {"hosts": hosts, "reader": reader, "processes": 2} | timeouts


@pytest.fixture(scope="module")
def server(tmp_path_factory, settings):
    with ServerUnderTest(
        tmp_path_factory.mktemp("processes"), env=UNBOUND_THREADS | FORKED, **settings
    ) as server:
        yield server


def send_concurrently(server, requests):
    """Each on a connection of its own, which any process may take."""

    def send_request(request):
        path, body, condition = request
        headers = {"X-Condition": condition} if condition else {}
        return parse_response(
            httpx.post(server.url + path, json=body, headers=headers, timeout=300)
        )

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(send_request, requests))


def test_every_rank_and_process_takes_work_and_nothing_leaks(server):
    def count_tokens():
        return [
            server.get_metric("vllm:generation_tokens_total", model_name=name, engine=rank)
            for name in ("apis", "revise")
            for rank in "01"
        ]

    before = count_tokens()
    assert all(before), "The self-test has not reached every rank."
    mixed = [
        (path, build_body(path, f"Question {n}", stream=n % 3 == 0), (ALLOW, DENY)[n % 2])
        for n in range(24)
        for path in (*APIS, "/generate")
    ]
    for (_, _, condition), reply in zip(mixed, send_concurrently(server, mixed), strict=True):
        assert bool(apis.find_model_output(reply)) == (condition == ALLOW)
    send_concurrently(
        server, [("/revise", {"source": "6 * 7?", "draft": f"#### {n}"}, None) for n in range(16)]
    )
    assert all(current > previous for current, previous in zip(count_tokens(), before, strict=True))
    counts = [server.get_metric("logitgate_requests_total", process=process) for process in "01"]
    assert (all(counts), sum(counts)) == (True, len(mixed) + 16)
    assert server.get_metric("logitgate_violations_total") == 0
    server.wait_until_idle()

    assert len(server.audit.get("/chain").json()["heads"]) == 2
    assert len(list(server.state.rglob("*.mark"))) == 2
    verified = server.run_cli("log", "verify")
    assert verified.returncode == 0, verified.stdout + verified.stderr
    checks.assert_receipts_match_transformers(checks.HostUnderTest(server, "apis"))


def test_a_reload_reaches_every_process(server, settings):
    hosts = settings["hosts"] | {"apis": settings["hosts"]["apis"] | {"rule": "false"}}
    server.reload_config(**settings | {"hosts": hosts})
    wait_until(lambda: server.get_metric("logitgate_reloads_total", result="applied") == 2)
    replies = send_concurrently(server, [(apis.CHAT, build_body(apis.CHAT), None)] * 32)
    assert {reply["receipt"]["decision"] for reply in replies} == {"deny"}


def test_a_requested_reload_returns_once_every_process_has_applied_it(server, settings):
    directory = Path(server.config).parent
    write_config(directory, **settings | {"api_keys_file": "missing"})
    assert get_status_and_code(server.audit.post("/reload", json={})) == (409, "reload_rejected")
    write_config(directory, **settings)
    result = server.auditor.reload()
    assert result.changed == ["hosts.apis.rule"]
    replies = send_concurrently(server, [(apis.CHAT, build_body(apis.CHAT), None)] * 32)
    assert {reply["receipt"]["policy_sha256"] for reply in replies} == {result.policies["apis"]}


def test_a_reload_starts_one_reader_for_every_process(server, settings, token_screen):
    def count_engines():
        descendants = psutil.Process(server.process.pid).children(recursive=True)
        return sum("EngineCore" in " ".join(process.cmdline()) for process in descendants)

    engine_count = count_engines()
    screened_host = settings["hosts"]["apis"] | {"screens": [{"path": str(token_screen)}]}
    hosts = settings["hosts"] | {"apis": screened_host}
    write_config(Path(server.config).parent, **settings | {"hosts": hosts})
    server.auditor.reload()
    assert count_engines() == engine_count + 1
    texts = [f"{number}{suffix}" for number in range(16) for suffix in ("", " red")]
    replies = send_concurrently(
        server, [(apis.CHAT, build_body(apis.CHAT, t), None) for t in texts]
    )
    assert [reply["receipt"]["decision"] for reply in replies] == ["allow", "deny"] * 16
    for process in "01":
        assert server.get_metric("vllm:prompt_tokens_total", model_name="[reader]", process=process)
    write_config(Path(server.config).parent, **settings)
    server.auditor.reload()


def test_one_frozen_rank_shows_and_its_death_fails_requests_and_ends_every_process(server):
    descendants = psutil.Process(server.process.pid).children(recursive=True)
    ranks = [process for process in descendants if "DP1" in " ".join(process.cmdline())]
    for rank in ranks:
        rank.send_signal(signal.SIGSTOP)
    wait_until(lambda: server.http.get("/ready").status_code == 503)
    with ThreadPoolExecutor(16) as pool:
        body = build_body(apis.CHAT, model="apis")
        requests = [
            pool.submit(httpx.post, server.url + apis.CHAT, json=body, timeout=300)
            for _ in range(16)
        ]

        def have_all_arrived():
            finished_count = sum(request.done() for request in requests)
            return server.get_metric("logitgate_in_flight") + finished_count == len(requests)

        wait_until(have_all_arrived)
        for rank in ranks:
            rank.kill()
    replies = [request.result() for request in requests]
    errors = {get_status_and_code(reply) for reply in replies if reply.is_error}
    assert errors == {(503, "engine_failed")}
    assert server.process.wait(120) == 2
    wait_until(
        lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in descendants)
    )
