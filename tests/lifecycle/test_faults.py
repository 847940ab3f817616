import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from logitgate.clients import APIError, LogitgateError, evaluate, issue_grant, keys
from logitgate.server.process.launch import find_free_port
from tests.support.servers import (
    ALLOW,
    DENY,
    ServerUnderTest,
    get_status_and_code,
    make_answer_config,
    require_program,
    wait_until,
)

LONG_REQUEST = {"question": "Go on", "condition": ALLOW, "max_tokens": 4000}


def make_hosts(dense):
    return {"a": make_answer_config(dense, context=4096)}


def list_descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def find_engine_process(server):
    (engine,) = [
        child for child in list_descendants(server) if "EngineCore" in " ".join(child.cmdline())
    ]
    return engine


def assert_all_exited(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(is_alive, processes)))


@pytest.mark.parametrize("runner", ["v1", "v2"])
def test_kill_9_loses_nothing_and_sigterm_drains(dense, tmp_path, runner):
    public = keys.create_key_pair(tmp_path / "issuer.pem")
    settings = {
        "hosts": make_hosts(dense),
        "runner": runner,
        "grant_keys": [str(public)],
        # No program can be found but the one that vLLM needs, so neither can a compiler.
        "env": {"LOGITGATE_PORT": str(find_free_port()), "PATH": str(tmp_path)},
    }
    (tmp_path / "lscpu").symlink_to(require_program("lscpu"))
    rows = [{"question": f"Say {i}", "condition": [ALLOW, DENY][i % 2]} for i in range(200)]
    file = tmp_path / "rows.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    journal = tmp_path / "out/results.jsonl"

    def read_results():
        return [json.loads(line) for line in journal.read_bytes().splitlines()[1:]]

    with ServerUnderTest(tmp_path, **settings) as first, ThreadPoolExecutor() as threads:
        issuer, audience = keys.load_private(tmp_path / "issuer.pem"), first.caller.info().audience
        grant = issue_grant(issuer, ALLOW, {"question": "Hi"}, audience=audience, ttl=3600)
        first.caller.generate("Hi", grant=grant)
        children = list_descendants(first)
        run = threads.submit(evaluate, file, journal.parent, url=first.url, retries=0)
        wait_until(lambda: journal.exists() and journal.read_bytes().count(b"\n") > 40)
        first.process.kill()
        with pytest.raises(LogitgateError, match="--resume"):
            run.result()
    assert_all_exited(children)

    with ServerUnderTest(tmp_path, **settings) as second:
        for result in read_results():
            assert second.auditor.receipt(result["response"]["id"]).outcome == "complete"
        with pytest.raises(APIError, match="has been used"):
            second.caller.generate("Hi", grant=grant)
        assert evaluate(file, journal.parent, url=second.url, mode="resume").passed
        assert sorted(int(result["id"]) for result in read_results()) == list(range(1, 201))

        children = list_descendants(second)
        stream = second.caller.stream("Go on", ALLOW, max_tokens=200)
        next(stream)
        second.process.terminate()
        *_, last = stream
        assert last.receipt.generated_tokens > 100
        assert second.process.wait(60) == 0
    assert_all_exited(children)


def test_past_drain_timeout_each_request_gets_an_error_and_a_receipt(dense, tmp_path):
    with (
        ServerUnderTest(tmp_path, hosts=make_hosts(dense), drain_timeout=1) as server,
        ThreadPoolExecutor() as threads,
    ):
        stream = server.caller.stream(**LONG_REQUEST)
        next(stream)
        engine = find_engine_process(server)
        engine.suspend()
        plain = threads.submit(server.http.post, "/generate", json=LONG_REQUEST)
        wait_until(lambda: server.get_metric("logitgate_in_flight") == 2)
        server.process.terminate()
        assert get_status_and_code(plain.result()) == (503, "shutting_down")
        with pytest.raises(APIError) as raised:
            list(stream)
        assert (raised.value.status, raised.value.code) == (503, "shutting_down")
        engine.resume()
        assert server.process.wait(60) == 0
    with closing(sqlite3.connect(server.state / "receipts.sqlite")) as log:
        assert sorted(log.execute("SELECT outcome FROM entries")) == [("cancelled",)] * 2 + [
            ("started",)
        ]


@pytest.mark.parametrize("runner", ["v1", "v2"])
def test_drops_and_timeouts_abort_the_work_and_a_dead_engine_ends_the_process(
    dense, tmp_path, runner
):
    settings = {"request_timeout": 5, "stall_timeout": 3, "runner": runner}
    server = ServerUnderTest(tmp_path, hosts=make_hosts(dense), **settings)
    with server, ThreadPoolExecutor() as threads:
        body = json.dumps(LONG_REQUEST).encode()
        with server.open_socket() as connection:
            head = (
                f"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            )
            connection.sendall(head.encode() + body)
            wait_until(lambda: server.get_metric("vllm:num_requests_running"))
        server.wait_until_idle()
        assert server.get_metric("logitgate_requests_total", outcome="cancelled") == 1
        assert server.get_metric("vllm:generation_tokens_total") < 4000

        children = list_descendants(server)
        engine = find_engine_process(server)
        engine.suspend()
        wait_until(lambda: "has not answered" in server.http.get("/ready").text)
        assert server.get_metric("logitgate_engine_up") == 0
        timed_out = server.http.post("/generate", json={"question": "Hi", "condition": DENY})
        assert get_status_and_code(timed_out) == (504, "timeout")
        logged = [(receipt.decision, receipt.outcome) for receipt in server.auditor.receipts()]
        assert logged == [("allow", "cancelled"), ("deny", "timeout")]
        engine.resume()
        wait_until(lambda: server.http.get("/ready").is_success)
        server.wait_until_idle()
        assert server.caller.generate("Hi").text

        stream = server.caller.stream(**LONG_REQUEST)
        next(stream)
        engine.suspend()
        denied = threads.submit(
            server.http.post, "/generate", json={"question": "Hi", "condition": DENY}
        )
        wait_until(lambda: server.get_metric("logitgate_in_flight") == 2)
        engine.kill()
        assert get_status_and_code(denied.result()) == (503, "engine_failed")
        with pytest.raises(APIError, match="engine stopped") as raised:
            list(stream)
        assert raised.value.status == 503
        assert server.process.wait(60) != 0
    assert "The engine of a died" in server.log.read_text()
    assert_all_exited(children)
