"""Real servers in child processes, and small helpers for talking to them."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from logitgate.clients import Client, keys
from logitgate.clients.verification.verifier import Verifier
from logitgate.gate.answer.equality import ConditionGate
from logitgate.server.process.launch import LogitgateProcess

ROOT = Path(__file__).parent.parent.parent
SITE = ROOT / "tests/support/site"
ALLOW, DENY = "EQ(485487,485487)", "EQ(485487,485489)"
API_KEY = "a-caller-key-for-the-tests"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORKED = {"TEST_FORK_ENGINES": "1"}
STOCK_FORKED = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
WITH_PLUGINS = {"PYTHONPATH": os.pathsep.join([str(SITE), str(ROOT)])}
SMALL_CACHE = {"kv_cache_memory_bytes": 2**26}


def make_answer_config(model, engine=None, **fields):
    engine = {"dtype": "float32"} | SMALL_CACHE | (engine or {})
    host = {"kind": "answer", "model": str(model), "system": "", "max_tokens": 6, "context": 512}
    return host | fields | {"engine": engine}


def make_revise_config(model, run, engine=None, **fields):
    engine = {"dtype": "float32"} | SMALL_CACHE | (engine or {})
    host = {"kind": "revise", "model": str(model), "editor": str(run / "editor"), "context": 512}
    return host | fields | {"engine": engine}


def format_toml(value):
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{json.dumps(k)} = {format_toml(v)}" for k, v in value.items()) + "}"
        )
    return (
        f"[{', '.join(map(format_toml, value))}]" if isinstance(value, list) else json.dumps(value)
    )


def write_config(directory, **settings):
    directory.mkdir(exist_ok=True)
    path = directory / "config.toml"
    path.write_text("".join(f"{name} = {format_toml(value)}\n" for name, value in settings.items()))
    return str(path)


class ServerUnderTest(LogitgateProcess):
    """A server in a child process, with clients for a caller and for an auditor."""

    def __init__(self, directory, config=None, env=None, words=(), key=None, **settings):
        self.config = config or write_config(directory, **settings)
        self.key = API_KEY if settings.get("api_keys") else key
        self.outside_calls = directory / "outside-calls"
        self.entry_count_file = directory / "entry-count"
        self.script = directory / "script.json"
        test_env = WITH_PLUGINS | {
            "TEST_OUTSIDE_CALLS": str(self.outside_calls),
            "TEST_SCRIPT": str(self.script),
            "TEST_CENSUS": str(self.entry_count_file),
            # Users need no compiler, so no test server has one, nor anything compiled before.
            "CXX": str(directory / "no-compiler"),
            "TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor"),
            "TRITON_INTERPRET": "1" if settings.get("runner") == "v2" else "0",
        }
        super().__init__(self.config, directory, test_env | (env or {}), list(map(str, words)))
        self.url = (
            f"http://127.0.0.1:{(env or {}).get('LOGITGATE_PORT', self.url.rpartition(':')[2])}"
        )
        self._clients = ExitStack()
        self.caller = self._clients.enter_context(Client(self.url, self.key))
        self.auditor = self._clients.enter_context(Client(self.url, self.audit_key))
        self.http = self.make_http_client(self.key)
        self.audit = self.make_http_client(self.audit_key)

    def __enter__(self):
        return self.wait_until_started(600)

    def __exit__(self, *_):
        self._clients.close()
        self.stop()

    def make_http_client(self, key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return self._clients.enter_context(
            httpx.Client(base_url=self.url, headers=headers, timeout=300)
        )

    def open_socket(self):
        return socket.create_connection(("127.0.0.1", httpx.URL(self.url).port))

    def make_verifier(self):
        return Verifier([keys.load_public(self.state / "receipts.pub")], ConditionGate.load())

    def get_metric(self, name, **labels):
        families = text_string_to_metric_families(self.audit.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            sample.value
            for sample in samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def reload_config(self, *, signalled=True, **settings):
        """Write `settings` as the config, and return the server's log entry for the reload."""

        def read_reload_lines():
            return [line for line in self.log.read_text().splitlines() if "eloaded" in line]

        previous_count = len(read_reload_lines())
        if settings:
            write_config(Path(self.config).parent, **settings)
        if signalled:
            self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(read_reload_lines()) > previous_count)
        return json.loads(read_reload_lines()[-1])

    def wait_until_idle(self):
        gauges = ("logitgate_in_flight", "logitgate_queued", "vllm:num_requests_running")
        wait_until(lambda: not any(self.get_metric(name) for name in gauges))

    def run_cli(self, *args, **options):
        env = {"LOGITGATE_URL": self.url, "LOGITGATE_AUDIT_KEY": self.audit_key}
        env |= {"LOGITGATE_STATE_DIR": str(self.state), "LOGITGATE_API_KEY": self.key or ""}
        return run_cli(*args, env=env, **options)


def build_command(*args):
    return [sys.executable, "-m", "logitgate.server.cli", *map(str, args)]


def run_cli(*args, env=None, **options):
    options = {"capture_output": True, "text": True, "timeout": 600} | options
    return subprocess.run(build_command(*args), env=os.environ | (env or {}), **options)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition was still false at the timeout."
        time.sleep(0.02)
    return value


def require_program(name):
    if path := shutil.which(name):
        return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed.")


def get_status_and_code(response):
    return response.status_code, response.json()["error"]["code"]


def parse_response(response):
    """Return a response's JSON, or the list of its server-sent events."""
    assert response.status_code == 200, response.text
    if "event-stream" not in response.headers["content-type"]:
        return response.json()
    return [
        json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")
    ]


def create_tls_certificate(directory):
    """Create a self-signed certificate for 127.0.0.1. Return its path and its key's."""
    cert, key = directory / "tls.crt", directory / "tls.key"
    arguments = (
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    command = [require_program("openssl"), *arguments.split(), "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key
