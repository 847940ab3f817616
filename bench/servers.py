"""Start our server, alone or beside stock `vllm serve` with the same engine settings."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from logitgate.server.config import AnswerConfig, HostConfig, load_config
from logitgate.server.engine.environment import build_environment
from logitgate.server.process.launch import LogitgateProcess, ServerProcess
from logitgate.server.process.stock import launch_stock_server

MODEL_NAME = "bench"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_preset_host(name: str) -> AnswerConfig:
    host = load_config("cpu").hosts[name]
    assert isinstance(host, AnswerConfig)
    return host


@contextmanager
def start_side_by_side(
    host: HostConfig, weights: Path, **settings: Any
) -> Iterator[tuple[LogitgateProcess, ServerProcess]]:
    env = build_environment("auto", [host.engine])
    with (
        start_server({MODEL_NAME: host}, **settings) as ours,
        launch_stock_server(
            MODEL_NAME, host, weights, ours.log.with_name("stock.log"), env
        ) as stock,
    ):
        yield ours.wait_until_started(), stock.wait_for_path("/health")


@contextmanager
def start_server(hosts: Mapping[str, HostConfig], **settings: Any) -> Iterator[LogitgateProcess]:
    dumped = {name: host.model_dump(mode="json") for name, host in hosts.items()}
    with (
        tempfile.TemporaryDirectory() as directory,
        LogitgateProcess.launch_private(dumped, Path(directory), **settings) as server,
    ):
        yield server
