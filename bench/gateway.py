"""LiteLLM's proxy in front of stock vLLM, in its own virtual environment."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bench.chats import AUTH_HEADERS
from bench.servers import MODEL_NAME
from logitgate.gate.checkpoint import get_cache_directory
from logitgate.server.process.launch import ServerProcess, find_free_port

PACKAGE = "litellm[proxy]==1.108.22"


@contextmanager
def start_guarded_proxy(stock: ServerProcess) -> Iterator[ServerProcess]:
    """Start a proxy that calls `bench.topic_guard` before each request."""
    port = find_free_port()
    command = [sys.executable, "-m", "bench.topic_guard", str(port)]
    # A second OpenMP pool would compete with the engine's for the cores.
    with ServerProcess(
        command, port, stock.log.with_name("guard.log"), {"OMP_NUM_THREADS": "1"}
    ) as guard:
        guardrail_params = {
            "guardrail": "generic_guardrail_api",
            "mode": "pre_call",
            "default_on": True,
        }
        guardrail_params["api_base"] = guard.wait_for_path("/openapi.json").url
        with start_proxy(
            stock, guardrails=[{"guardrail_name": "topic", "litellm_params": guardrail_params}]
        ) as proxy:
            yield proxy


@contextmanager
def start_proxy(stock: ServerProcess, **extra_config: Any) -> Iterator[ServerProcess]:
    venv, uv = get_cache_directory() / "gateway", [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, venv], check=True)
    subprocess.run([*uv, "pip", "install", "--python", venv / "bin/python", PACKAGE], check=True)
    model = {"model": f"hosted_vllm/{MODEL_NAME}", "api_base": f"{stock.url}/v1", "api_key": "none"}
    settings = {"master_key": AUTH_HEADERS["Authorization"].removeprefix("Bearer ")}
    config, port = stock.log.with_name("gateway.yaml"), find_free_port()
    models = [{"model_name": MODEL_NAME, "litellm_params": model}]
    config.write_text(
        json.dumps({"model_list": models, "general_settings": settings} | extra_config)
    )
    command = [venv / "bin/litellm", "--config", config, "--host", "127.0.0.1", "--port", port]
    # Otherwise it fetches a price list when it starts.
    env = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR"}
    with ServerProcess(list(map(str, command)), port, config.with_suffix(".log"), env) as proxy:
        yield proxy.wait_for_path("/health/liveliness")
