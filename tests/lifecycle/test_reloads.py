"""A policy that changes under a running server."""

import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from logitgate.server.config import READER_NAME
from tests.support import screens, servers
from tests.support.apis import CHAT, build_body, get_receipt
from tests.support.servers import (
    FORKED,
    ServerUnderTest,
    get_status_and_code,
    parse_response,
    wait_until,
    write_config,
)

PROMPT = "green tall soft cold red"


def make_host(model, **fields):
    return servers.make_answer_config(model, tool_parser="hermes", **fields)


@pytest.fixture(scope="module")
def running(tmp_path_factory, dense, reader_source):
    """Its config is behind a symlink, as that of a Kubernetes ConfigMap is."""
    directory = tmp_path_factory.mktemp("reloads")
    write_config(directory / "first", hosts={"a": make_host(dense, rule="true")})
    (directory / "data").symlink_to("first")
    env = FORKED | {"LOGITGATE_READER": json.dumps(screens.make_reader_config(reader_source))}
    with ServerUnderTest(directory, str(directory / "data/config.toml"), env) as server:
        yield server


@pytest.fixture
def server(running, dense):
    running.reload_config(hosts={"a": make_host(dense, rule="true")})
    return running


def get_decision(server):
    return server.caller.generate(PROMPT, max_tokens=1).receipt.decision


def get_policy_sha256(server):
    return server.caller.info().hosts[0].policy_sha256


def test_200_reloads_under_load_drop_nothing_and_each_receipt_names_its_policy(server, dense):
    seen, stop, decision_by_policy = Counter(), threading.Event(), {}

    def send_requests(stream):
        while not stop.is_set():
            reply = server.http.post(
                CHAT, json=build_body(CHAT, model="a", tokens=3, stream=stream)
            )
            receipt = get_receipt(parse_response(reply))
            seen[receipt["policy_sha256"], receipt["decision"]] += 1

    with ThreadPoolExecutor() as threads:
        senders = [threads.submit(send_requests, stream) for stream in (False, True) * 2]
        try:
            for rule, verdict in [("false", "deny"), ("true", "allow")] * 100:
                entry = server.reload_config(hosts={"a": make_host(dense, rule=rule)})
                assert entry["levelname"] == "INFO"
                decision_by_policy[get_policy_sha256(server)] = verdict
        finally:
            stop.set()
    assert [sender.exception() for sender in senders] == [None] * 4
    assert (len(decision_by_policy), set(seen)) == (2, set(decision_by_policy.items()))


def test_a_swapped_symlink_is_noticed_with_no_signal(server, dense):
    directory = Path(server.config).parent.parent
    write_config(directory / "second", hosts={"a": make_host(dense, rule="false")})
    (directory / "next").symlink_to("second")
    (directory / "next").replace(directory / "data")
    wait_until(lambda: get_decision(server) == "deny")


def test_a_wrong_file_leaves_the_old_policy_and_shows_in_the_log_and_a_metric(server, dense):
    before = get_policy_sha256(server)
    entry = server.reload_config(hosts={"a": make_host(dense, rule="clams.level > 3")})
    assert (entry["levelname"], "clams" in entry["cause"]) == ("ERROR", True)
    assert (get_policy_sha256(server), server.get_metric("logitgate_config_up")) == (before, 0)
    server.reload_config(hosts={"a": make_host(dense, rule="1 == 1")})
    assert get_policy_sha256(server) != before
    assert server.get_metric("logitgate_config_up") == 1


def test_only_a_signal_removes_a_judge_or_its_enforcement(server, dense, numbers_screen):
    def make_hosts(mode):
        return {
            "a": make_host(
                dense, rule="true", screens=[{"path": str(numbers_screen), "mode": mode}]
            )
        }

    server.reload_config(signalled=False, hosts=make_hosts("enforce"))
    assert get_decision(server) == "deny"
    entry = server.reload_config(signalled=False, hosts=make_hosts("shadow"))
    assert ("SIGHUP" in entry["cause"], get_decision(server)) == (True, "deny")
    server.reload_config()
    assert get_decision(server) == "allow"


def test_what_needs_a_restart_is_named_and_the_policy_beside_it_applies(server, dense):
    entry = server.reload_config(
        hosts={"a": make_host(dense, rule="false", context=256)}, receipt_days=1
    )
    assert entry["needs_restart"] == ["receipt_days", "hosts.a.context"]
    assert (get_decision(server), server.get_metric("logitgate_restart_needed")) == ("deny", 1)


def test_shadow_tools_are_enforced_and_a_truncated_file_is_refused_with_no_signal(server, dense):
    def reload_host(**fields):
        host = make_host(dense, rule="true", **fields)
        return server.reload_config(signalled=False, hosts={"a": host})

    tools = {"find": "true", "refund": "false"}
    assert reload_host(shadow_tools=tools, unread=["context"])["levelname"] == "INFO"
    entry = reload_host(tools=tools, unread=["context"])
    assert entry["changed"] == ["hosts.a.tools", "hosts.a.shadow_tools"]
    entry = reload_host(tools={"find": "true"}, unread=["context"])
    assert entry["changed"] == ["hosts.a.tools.refund"]
    before = get_policy_sha256(server)
    assert "no longer has hosts.a.unread" in reload_host(tools={"find": "true"})["cause"]
    assert get_policy_sha256(server) == before


def test_the_reload_command_says_whether_the_change_took_effect(server, dense):
    directory = Path(server.config).parent
    assert get_status_and_code(server.http.post("/reload")) == (403, "auditor_only")
    assert server.audit.post("/reload").json()["changed"] == []

    # Removing the rule needs confirmation, so the file watcher cannot apply it first.
    write_config(directory, hosts={"a": make_host(dense, context=256)})
    applied = server.run_cli("policy", "reload")
    assert (applied.returncode, applied.stdout.splitlines()) == (
        0,
        [
            "Changed: hosts.a.rule",
            "Not applied until a restart: hosts.a.context",
            f"a: policy_sha256 {get_policy_sha256(server)}",
        ],
    )

    write_config(directory, hosts={"a": make_host(dense, rule="clams.level > 3")})
    assert get_status_and_code(server.audit.post("/reload")) == (409, "reload_rejected")
    refused = server.run_cli("policy", "reload")
    assert (refused.returncode, "clams" in refused.stderr) == (1, True)


def find_engines(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    return {child for child in children if "EngineCore" in " ".join(child.cmdline())}


def test_a_reload_starts_the_reader_and_its_death_releases_nothing(
    server, dense, reader_source, token_screen, tmp_path
):
    """It ends the server, so it must be the module's last test."""

    def make_hosts(screen):
        return {"a": make_host(dense, rule="true", screens=[{"path": str(screen)}])}

    assert READER_NAME not in server.log.read_text()
    host_engines = find_engines(server)
    other_screen = screens.build_token_screen(reader_source, tmp_path, layers=1)
    with ThreadPoolExecutor() as threads:
        reload = threads.submit(server.reload_config, hosts=make_hosts(other_screen))
        wait_until(lambda: READER_NAME in server.log.read_text())
        assert (get_decision(server), reload.done()) == ("allow", False)
        assert "needs a [reader]" in reload.result()["cause"]
        assert server.reload_config(hosts=make_hosts(token_screen))["levelname"] == "INFO"
        assert get_decision(server) == "deny"
        assert server.caller.generate("1 2", max_tokens=1).receipt.decision == "allow"
        assert server.get_metric("logitgate_engine_up", host=READER_NAME) == 1

        (reader_engine,) = find_engines(server) - host_engines
        reader_engine.suspend()
        request = threads.submit(server.http.post, "/generate", json={"question": "3 4"})
        wait_until(lambda: server.get_metric("logitgate_in_flight") == 1)
        reader_engine.kill()
    # The judge's failure and the server's health check race.
    reply = request.result()
    if reply.is_success:
        assert (reply.json()["receipt"]["decision"], reply.json()["text"]) == ("deny", "")
    else:
        assert get_status_and_code(reply) == (503, "engine_failed")
    assert server.process.wait(60) == 2
    assert "The engine of [reader] died" in server.log.read_text()
