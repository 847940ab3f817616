"""One model on two nodes."""

import json
import shutil
import subprocess
import time
from contextlib import contextmanager

import psutil
import pytest
import safetensors.torch

from logitgate.server.engine.channel import HEARTBEAT_MS
from logitgate.server.process.launch import ServerProcess, find_free_port
from tests.support import apis
from tests.support.apis import CHAT, build_body
from tests.support.network import create_two_nodes
from tests.support.servers import ALLOW, DENY, build_command, wait_until

ENV = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
ENV |= {"LOGITGATE_STALL_TIMEOUT": "8", "LOGITGATE_DRAIN_TIMEOUT": "2"}


@contextmanager
def start_cluster(directory, models, split):
    """Yield both servers, and a function that sends a request to the first from its own node."""
    with create_two_nodes() as nodes:
        port = find_free_port()
        shared_flags = f"""{split} 2 --nnodes 2 --master-addr {nodes[0].address} --dtype float32
            --master-port {find_free_port()} --kv-cache-memory-bytes 64M --max-model-len 512"""

        def start_node(rank, *extra_arguments):
            arguments = build_command(
                "serve", models[rank], *shared_flags.split(), "--node-rank", rank, *extra_arguments
            )
            env = ENV | {"LOGITGATE_STATE_DIR": str(directory / f"state-{rank}")}
            return ServerProcess(
                [*nodes[rank].enter, *arguments], port, directory / f"{rank}.log", env
            )

        def send_request(path, body=None, condition=ALLOW):
            arguments = [
                "curl",
                "-s",
                "--noproxy",
                "*",
                first.url + path,
                "-H",
                f"X-Condition: {condition}",
            ]
            arguments += ["-d", json.dumps(body)] if body else []
            return json.loads(
                subprocess.run([*nodes[0].enter, *arguments], capture_output=True).stdout or "{}"
            )

        with start_node(0, "--port", port) as first, start_node(1, "--headless") as second:
            wait_until(
                lambda: first.process.poll() is not None or "ready" in send_request("/ready"), 600
            )
            yield first, second, send_request


@pytest.mark.parametrize("split", ["--tensor-parallel-size", "--pipeline-parallel-size"])
def test_two_nodes_serve_and_a_killed_one_leaks_nothing_and_ends_the_other(dense, tmp_path, split):
    body = build_body(CHAT, model=None, temperature=0)
    with start_cluster(tmp_path, [dense, dense], split) as (first, second, send_request):
        assert first.process.poll() is None, first.log.read_text()
        # A rank that sends no results makes its first contact with a heartbeat.
        time.sleep(2 * HEARTBEAT_MS / 1000)
        allowed, denied = (send_request(CHAT, body, condition) for condition in (ALLOW, DENY))
        assert apis.find_model_output(allowed), first.log.read_text()
        assert (denied["receipt"]["decision"], apis.find_model_output(denied)) == ("deny", [])

        killed_server, other_server = (second, first) if "tensor" in split else (first, second)
        parent = psutil.Process(killed_server.process.pid)
        for process in [parent, *parent.children(recursive=True)]:
            process.kill()
        assert "choices" not in send_request(CHAT, body, DENY)
        assert other_server.process.wait(120) == 2


def test_nodes_with_different_weights_do_not_serve(dense, tmp_path):
    other = shutil.copytree(dense, tmp_path / "other")
    weights = safetensors.torch.load((other / "model.safetensors").read_bytes())
    weights["model.layers.1.mlp.up_proj.weight"][0, 0] += 1
    safetensors.torch.save_file(weights, other / "model.safetensors")
    with start_cluster(tmp_path, [dense, other], "--data-parallel-size") as (first, second, _):
        assert (first.process.wait(120), second.process.wait(120)) == (2, 2)
        assert "hold different weights" in first.log.read_text()
