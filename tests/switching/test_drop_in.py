"""Command lines of the kinds in vLLM's own docs, with one word changed."""

import json
import os
import shlex
import ssl
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest

from logitgate.gate.adapter import Adapter
from logitgate.gate.checkpoint import Checkpoint
from logitgate.server.engine.environment import get_vllm_distribution, is_gpu_build
from tests.support import apis
from tests.support.apis import CHAT, build_body
from tests.support.servers import (
    DENY,
    SMOL,
    ServerUnderTest,
    create_tls_certificate,
    get_status_and_code,
    parse_response,
    wait_until,
)

KEY = "token-abc123"
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096}
ROPE_OVERRIDES = {"rope_parameters": YARN | {"rope_theta": 1e4}, "max_position_embeddings": 8192}


@pytest.fixture(scope="module")
def servers(tmp_path_factory, dense, high_margin_model, qwen3, dense_run):
    """Started together, since each takes a while."""
    directory = tmp_path_factory.mktemp("drop-in")
    Checkpoint.fetch(SMOL)
    (directory / "chat.jinja").write_text(
        "{{ greeting }}{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    (directory / "vllm.yaml").write_text(
        f"model: {qwen3}\nhost: 127.0.0.1\nuvicorn-log-level: info\n"
    )
    cert, key = create_tls_certificate(directory)
    lines = {
        "plain": f"{SMOL} --dtype auto",
        "agent": f"""{high_margin_model} --served-model-name Org/Agent other --max-model-len 8192
            --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3
            --hf-overrides '{json.dumps(ROPE_OVERRIDES)}'
            --allowed-origins '["https://app.example"]'""",
        "lora": f"""{dense} --enable-lora --lora-modules sql-lora={dense_run}/editor
            --max-lora-rank 64 --dtype bfloat16 --generation-config vllm""",
        "template": f"""{dense} --chat-template {directory}/chat.jinja --tensor-parallel-size 1
            --default-chat-template-kwargs '{{"greeting": "Ahoy "}}' --gpu-memory-utilization 0.1
            --ssl-certfile {cert} --ssl-keyfile {key}""",
        "yaml": f"--config {directory}/vllm.yaml",
    }
    policy = {"hosts": {"support": {"kind": "answer", "rule": "request.max_tokens != 7"}}}
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(cert))
        started = {}
        for name, line in lines.items():
            words = [*shlex.split(line), "--api-key", KEY]
            settings = policy | {"public_load": True} if name == "lora" else {}
            started[name] = ServerUnderTest(directory / name, words=words, key=KEY, **settings)
            stack.push(started[name])
        secure = started["template"]
        secure.url = secure.url.replace("http:", "https:")
        tls_context = ssl.create_default_context(cafile=cert)
        headers = {"Authorization": f"Bearer {KEY}"}
        secure.http = httpx.Client(
            base_url=secure.url, headers=headers, verify=tls_context, timeout=300
        )
        stack.enter_context(secure.http)
        for server in started.values():
            server.health_statuses = set()
        wait_until(lambda: all([is_healthy(server) for server in started.values()]), 600)  # noqa: C419
        yield started
        for server in started.values():
            server.process.terminate()


def is_healthy(server):
    assert server.process.poll() is None, server.log.read_text()
    try:
        status = server.http.get("/health").status_code
    except httpx.TransportError:
        return False
    server.health_statuses.add(status)
    return status == 200


def post_chat(server, model=None, headers=None, **fields):
    return server.http.post(CHAT, json=build_body(CHAT, model=model, **fields), headers=headers)


@pytest.mark.parametrize("name", ["plain", "agent", "lora", "template", "yaml"])
def test_a_command_line_starts_unchanged_takes_its_key_and_has_the_gate(servers, name):
    server = servers[name]
    assert server.health_statuses == {503, 200}
    model = server.http.get("/v1/models").json()["data"][0]["id"]
    allowed, denied = (
        parse_response(post_chat(server, model, h)) for h in (None, {"X-Condition": DENY})
    )
    assert allowed["model"] == denied["model"] == model
    assert apis.find_model_output(allowed)
    assert not apis.find_model_output(denied)
    for path in (CHAT, "/tokenize", "/ping"):
        assert server.http.post(path, json={}, headers={"Authorization": ""}).status_code == 401


def test_the_context_is_all_that_the_model_or_the_scaled_rope_allows(servers):
    def get_context_lengths(name):
        return {
            m["id"]: m["max_model_len"] for m in servers[name].http.get("/v1/models").json()["data"]
        }

    assert get_context_lengths("plain") == {SMOL: 8192}
    assert get_context_lengths("agent") == {"Org/Agent": 8192, "other": 8192}
    assert (
        parse_response(post_chat(servers["agent"], "other", question="7" * 5000))["model"]
        == "Org/Agent"
    )
    assert servers["agent"].get_metric("vllm:prompt_tokens_total", model_name="Org/Agent") > 5000


def test_the_models_generation_config_counts(servers):
    texts = {
        apis.get_text(parse_response(post_chat(servers["yaml"], seed=seed))) for seed in range(5)
    }
    assert len(texts) > 1


def test_an_adapter_is_served_by_name_under_its_hosts_policy(servers, dense_run):
    server = servers["lora"]
    base, adapted = (
        parse_response(post_chat(server, model, temperature=0)) for model in (None, "sql-lora")
    )
    assert adapted["model"] == "sql-lora"
    assert adapted["receipt"]["lora_sha256"] == Adapter.open(dense_run / "editor").sha256
    assert base["receipt"]["lora_sha256"] is None
    assert base["receipt"]["non_eos_sha256"] != adapted["receipt"]["non_eos_sha256"]
    denied = parse_response(post_chat(server, "sql-lora", tokens=7))
    assert (denied["receipt"]["decision"], denied["receipt"]["host"]) == ("deny", "support")
    assert get_status_and_code(post_chat(server, "other-lora")) == (404, "unknown_model")


def test_the_operators_template_and_its_arguments_make_the_prompt(servers):
    http = servers["template"].http
    ids = parse_response(post_chat(servers["template"], question="there", return_token_ids=True))[
        "prompt_token_ids"
    ]
    assert http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": "Ahoy there"}


def test_pages_of_the_allowed_origins_may_call(servers):
    def is_allowed(name, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        headers["Access-Control-Request-Headers"] = "authorization"
        return httpx.options(servers[name].url + CHAT, headers=headers).is_success

    assert is_allowed("agent", "https://app.example")
    assert not is_allowed("agent", "https://other.example")
    assert is_allowed("plain", "https://other.example")


def test_a_router_reads_the_load_with_no_key_only_where_the_operator_says_so(servers):
    lines = httpx.get(f"{servers['lora'].url}/metrics").text.splitlines()
    assert {line.partition("{")[0] for line in lines if not line.startswith("#")} == {
        "vllm:num_requests_running",
        "vllm:num_requests_waiting",
        "vllm:kv_cache_usage_perc",
    }
    assert httpx.get(f"{servers['plain'].url}/metrics").status_code == 401


def test_vllms_own_benchmark_runs_against_it(servers, tmp_path):
    # The `vllm` command needs a distribution named vllm, which the CPU build is not. Without
    # "+cpu" in its version, vLLM detects no platform and imports the AVX-512 kernels.
    version = get_vllm_distribution().version + ("" if is_gpu_build() else "+cpu")
    metadata_directory = tmp_path / "vllm-0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    arguments = f"""bench serve --base-url {servers["plain"].url} --model {SMOL} --num-prompts 4
        --tokenizer {Checkpoint.fetch(SMOL).directory} --dataset-name random --random-input-len 16
        --random-output-len 4 --save-result --result-filename {tmp_path}/result.json"""
    env = os.environ | {"PYTHONPATH": str(tmp_path), "OPENAI_API_KEY": KEY}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", *arguments.split()]
    subprocess.run(command, env=env, check=True)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (4, 16)
