"""A server in a child process on a free loopback port, for `doctor`, tests and benchmarks."""

import json
import os
import random
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import httpx

from logitgate.gate.checkpoint import get_cache_directory
from logitgate.server.errors import EngineError

_PRIVATE_SERVER_PORTS = range(10_000, 29_000)


def find_free_port() -> int:
    """Return a port below Linux's ephemeral range, which no connection takes before it is bound."""
    for port in random.SystemRandom().sample(_PRIVATE_SERVER_PORTS, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise EngineError(f"No port in {_PRIVATE_SERVER_PORTS} is free on 127.0.0.1.")


class ServerProcess:
    """An HTTP server in a child process, whose output goes to the file `log`."""

    def __init__(
        self, command: Sequence[str], port: int, log: Path, env: Mapping[str, str]
    ) -> None:
        self.url, self.log = f"http://127.0.0.1:{port}", log
        log.parent.mkdir(parents=True, exist_ok=True)
        # The real server's settings, such as its ledger, must not reach a private server.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("LOGITGATE_")}
        inherited["LOGITGATE_CACHE_DIR"] = str(get_cache_directory())
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                command, stdout=output, stderr=output, env={**inherited, **env}
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait_for_path(
        self, path: str, headers: Mapping[str, str] | None = None, timeout: float = 3600
    ) -> Self:
        deadline = time.monotonic() + timeout
        with httpx.Client(base_url=self.url, headers=headers, trust_env=False) as http:
            while self.process.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    if http.get(path).is_success:
                        return self
                time.sleep(0.25)
        self.stop()
        raise EngineError(
            f"The server did not start. Its log ends:\n{self.log.read_text()[-4000:]}"
        )

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class LogitgateProcess(ServerProcess):
    """`logitgate serve`, with its keys, receipts and log in `directory`."""

    def __init__(
        self,
        config: str,
        directory: Path,
        env: Mapping[str, str] | None = None,
        vllm_args: Sequence[str] = (),
    ) -> None:
        """`vllm_args` are the arguments of `vllm serve`."""
        port = find_free_port()
        self.audit_key, self.state = secrets.token_urlsafe(32), directory / "state"
        settings = {
            "LOGITGATE_BIND": "127.0.0.1",
            "LOGITGATE_PORT": str(port),
            "LOGITGATE_STATE_DIR": str(self.state),
            "LOGITGATE_AUDIT_KEY": self.audit_key,
        }
        command = [sys.executable, "-m", "logitgate.server.cli", "serve", *vllm_args]
        command += ["--config", config]
        super().__init__(command, port, directory / "server.log", {**settings, **(env or {})})

    @classmethod
    def launch_private(cls, hosts: Mapping[str, Any], directory: Path, **settings: Any) -> Self:
        """Launch a server for `hosts`, with no callers and its own audit log."""
        config = directory / "empty.toml"
        config.touch()
        env = {
            f"LOGITGATE_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
            for name, value in {"hosts": hosts, **settings}.items()
        }
        return cls(str(config), directory, env)

    def wait_until_started(self, timeout: float = 3600) -> Self:
        """Wait until the engines are up and the self-tests have run, even if one failed."""
        return self.wait_for_path("/info", {"Authorization": f"Bearer {self.audit_key}"}, timeout)
