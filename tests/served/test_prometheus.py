import json
import shutil
import time
import tomllib
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import yaml

from logitgate.server.process.launch import ServerProcess, find_free_port
from tests.served.conftest import get_caller_key
from tests.support.guard import MockGuard
from tests.support.sensitive import CARD
from tests.support.servers import ALLOW, DENY, ROOT, require_program, wait_until


@pytest.fixture
def query(tiny, secure, tmp_path):
    """The shipped config, pointed at the test servers."""
    shutil.copy(ROOT / "deploy/prometheus/rules.yml", tmp_path)
    config = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())
    (tmp_path / "key").write_text(f"{get_caller_key('scraper')}\n")
    config["global"]["scrape_interval"] = "250ms"
    (job,) = config["scrape_configs"]
    job["authorization"]["credentials_file"] = str(tmp_path / "key")
    del job["dns_sd_configs"]
    job["static_configs"] = [{"targets": [s.url.removeprefix("http://") for s in (tiny, secure)]}]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    port = find_free_port()
    options = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    run = [require_program("prometheus"), *options, f"--web.listen-address=127.0.0.1:{port}"]
    with ServerProcess(run, port, tmp_path / "log", {}) as prometheus:
        prometheus.wait_for_path("/-/ready")

        def run_query(expression):
            reply = httpx.get(f"{prometheus.url}/api/v1/query", params={"query": expression}).json()
            return [float(row["value"][1]) for row in reply["data"]["result"]]

        yield run_query


@pytest.fixture
def policy_series(tiny):
    """The series that only a host with a limit, a pattern and a guard has."""
    original = tomllib.loads(Path(tiny.config).read_text())
    limit = {"group_by": "args.customer", "window": "1h", "max_calls": 1}
    with MockGuard() as guard:
        host = original["hosts"]["apis"] | {
            "tools": {"refund": {"allow": "true", "limits": [limit]}},
            "patterns": [{"detector": "card", "targets": ["user"]}],
            "guards": [guard.build_config()],
        }
        tiny.reload_config(**original | {"hosts": original["hosts"] | {"apis": host}})
        try:
            tiny.caller.generate(f"My card is {CARD}.", model="apis")
        finally:
            tiny.reload_config(**original)


@pytest.mark.usefixtures("policy_series")
def test_prometheus_counts_what_was_sent_and_answers_every_dashboard_query(tiny, query):
    sent = {
        'logitgate_requests_total{host="rigged",decision="allow",outcome="ok"}': 3,
        'logitgate_requests_total{host="rigged",decision="deny",outcome="ok"}': 5,
        'logitgate_requests_total{host="rigged",outcome="invalid_condition"}': 2,
        'logitgate_request_seconds_count{host="rigged"}': 8,
        'logitgate_requests_total{host="dense",decision="keep"}': 1,
        'vllm:request_success_total{model_name="rigged"}': 8,
        'vllm:request_success_total{model_name="dense"}': 1,
        'vllm:request_success_total{model_name="qwen3"}': 0,
    }

    def read_counts():
        now = time.time()
        wait_until(lambda: query("sum(up)") == [2] and query("min(timestamp(up))")[0] > now)
        return {series: sum(query(series)) for series in sent}

    tiny.wait_until_idle()
    before = read_counts()
    for condition in [ALLOW] * 3 + [DENY] * 5 + ["EQ(1,1)"] * 2:
        tiny.http.post(
            "/generate", json={"question": "Hi", "model": "rigged", "condition": condition}
        )
    tiny.auditor.revise("a", "b", intervention="keep")
    assert {series: count - before[series] for series, count in read_counts().items()} == sent

    dashboard = json.loads((ROOT / "deploy/grafana/dashboards/logitgate.json").read_text())
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        expression = target["expr"].replace("$__rate_interval", "1m").replace("$__range", "1h")
        with suppress(AssertionError):
            wait_until(lambda expression=expression: query(expression), 5)
        assert query(expression), expression


def test_a_caller_cannot_make_a_label(tiny):
    tiny.http.post("/generate", json={"question": "Hi", "model": "made-up-label"})
    tiny.http.get("/made-up-label")
    assert "made-up-label" not in tiny.http.get("/metrics").text
