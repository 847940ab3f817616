import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from logitgate.server.audit.log import get_log_location
from logitgate.server.auth.callers import Authenticator
from logitgate.server.auth.secrets import load_signing_key
from logitgate.server.config import load_config
from tests.support.servers import ROOT, require_program

DEPLOY = ROOT / "deploy"


def find_compose_command():
    plugin = ["docker", "compose"]
    if (
        shutil.which("docker")
        and not subprocess.run([*plugin, "version"], capture_output=True).returncode
    ):
        return plugin
    return [require_program("docker-compose")]


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keys")
    for name in ("server", "prometheus", "grafana", "postgres"):
        (directory / name).mkdir()
    # The script must remove Prometheus's key from the API keys.
    (directory / "prometheus/scrape.key").write_text("the-key-that-prometheus-has\n")
    (directory / "server/api.keys").write_text("a-callers-own-key\n\nthe-key-that-prometheus-has\n")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    contents = []
    for _ in range(2):
        subprocess.run(["sh", DEPLOY / "make-keys.sh", directory], env=env, check=True)
        contents.append({path: path.read_bytes() for path in directory.rglob("*.*")})
    assert contents[0] == contents[1]
    return directory


@pytest.mark.parametrize(("choice", "model"), [("", "granite"), ("qwen3.6", "Qwen3.6-35B-A3B")])
def test_compose_accepts_the_file_and_the_product_loads_what_it_mounts(
    secrets, monkeypatch, choice, model
):
    env = os.environ | {"REVISE": choice, "LISTEN": "", "HF_TOKEN": "t", "https_proxy": "p"}
    env["VLLM_ENABLE_CUDA_COMPATIBILITY"] = "1"
    output = subprocess.check_output(
        [*find_compose_command(), "--profile=*", "config", "--format=json"], cwd=DEPLOY, env=env
    )
    services = json.loads(output)["services"]
    assert {port["host_ip"] for s in services.values() for port in s.get("ports", [])} == {
        "127.0.0.1"
    }

    assert [name for name, service in services.items() if "build" in service] == ["keys"]

    for name, expected in (("answer", "Qwen3-4B"), ("revise", model), ("replica-2", "Qwen3-4B")):
        mounts = {v["target"]: v["source"] for v in services[name]["volumes"]} | {
            "/keys/server": str(secrets / "server")
        }
        passed = services[name]["environment"]
        assert [
            passed[v] for v in ("HF_TOKEN", "https_proxy", "VLLM_ENABLE_CUDA_COMPATIBILITY")
        ] == [*"tp1"]
        for variable, path in ((v, p) for v, p in passed.items() if v.startswith("LOGITGATE_")):
            directory = mounts.get(str(Path(path).parent), "")
            monkeypatch.setenv(variable, str(Path(directory) / Path(path).name))
        monkeypatch.setenv("LOGITGATE_BIND", "0.0.0.0")
        config = load_config(os.environ["LOGITGATE_CONFIG"])
        assert expected in next(iter(config.hosts.values())).model
        assert str(get_log_location(config)).startswith("postgresql://") == (name == "replica-2")
        assert load_signing_key(config)
        assert len(config.encryption_key_file.read_text().strip()) >= 32
        scraper = (secrets / "prometheus/scrape.key").read_text().strip()
        assert asyncio.run(Authenticator(config, b"").identify_caller(scraper)).role == "monitor"


def test_the_gpu_preset_is_the_two_compose_hosts():
    mounted = [
        load_config(str(DEPLOY / f"hosts/{name}.toml")).hosts
        for name in ("answer", "revise-granite")
    ]
    assert load_config("gpu").hosts == mounted[0] | mounted[1]


def test_promtool_accepts_the_config_and_the_rules_pass_their_tests(secrets, tmp_path):
    directory = shutil.copytree(DEPLOY / "prometheus", tmp_path / "prometheus")
    config = directory / "prometheus.yml"
    config.write_text(config.read_text().replace("/keys/", f"{secrets}/"))
    for arguments in (["check", "config", "prometheus.yml"], ["test", "rules", "rules.test.yml"]):
        result = subprocess.run(
            [require_program("promtool"), *arguments], cwd=directory, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr


def test_haproxy_accepts_the_proxys_config(tmp_path):
    """With loopback for the replicas' names, which only Compose can look up."""
    (tmp_path / "haproxy.cfg").write_text(
        re.sub(r"replica-\d:", "127.0.0.1:", (DEPLOY / "haproxy.cfg").read_text())
    )
    subprocess.run([require_program("haproxy"), "-c", "-f", tmp_path / "haproxy.cfg"], check=True)
