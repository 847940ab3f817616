"""Real coding agents, through a tool call and its result. docs/switching.md says how to run it."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.support.models import EOS
from tests.support.servers import API_KEY, ServerUnderTest

AGENT_DIRECTORY = os.environ.get("CODING_AGENTS")
pytestmark = pytest.mark.skipif(
    not AGENT_DIRECTORY, reason="CODING_AGENTS names no directory of programs."
)
COMMAND, RESULT, REPLY = "expr 86753 \\* 100 + 9", "8675309", "The sum is done."


@pytest.fixture(scope="module")
def server(tmp_path_factory, dense):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Only loopback may exist."
    rope = {"max_position_embeddings": 65536}
    arguments = [dense, "--served-model-name", "coder", "--api-key", API_KEY, "--dtype", "bfloat16"]
    arguments += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    arguments += ["--hf-overrides", json.dumps(rope), "--no-async-scheduling"]
    arguments += ["--logits-processors", "tests.support.plugins:Script"]
    rules = {"exec_command": 'args.cmd.startsWith("expr ")'}
    rules["bash"] = 'args.command.startsWith("expr ")'
    hosts = {"coder": {"kind": "answer", "tools": rules}}
    with ServerUnderTest(
        tmp_path_factory.mktemp("agents"), words=arguments, key=API_KEY, hosts=hosts
    ) as server:
        yield server


def configure_codex(url, home):
    provider = f'name = "local"\nbase_url = "{url}/v1"\nenv_key = "KEY"\nwire_api = "responses"'
    (home / ".codex").mkdir()
    config = f'model = "coder"\nmodel_provider = "local"\n[model_providers.local]\n{provider}\n'
    (home / ".codex/config.toml").write_text(config)
    arguments = [
        "codex",
        "exec",
        "--skip-git-repo-check",
        "--sandbox",
        "workspace-write",
        "Do the sum.",
    ]
    return arguments, {"name": "exec_command", "arguments": {"cmd": COMMAND}}, "/v1/responses"


def configure_opencode(url, home):
    provider = {"npm": "@ai-sdk/anthropic", "options": {"baseURL": f"{url}/v1", "apiKey": API_KEY}}
    provider["models"] = {"coder": {"limit": {"context": 65536, "output": 512}}}
    (home / "opencode.json").write_text(json.dumps({"provider": {"local": provider}}))
    arguments = ["opencode", "run", "--title", "sum", "--model", "local/coder", "Do the sum."]
    call = {"name": "bash", "arguments": {"command": COMMAND, "description": "Does the sum"}}
    return arguments, call, "/v1/messages"


@pytest.mark.parametrize("agent", [configure_codex, configure_opencode])
def test_an_agents_own_requests_are_answered_through_a_call_and_its_result(
    server, dense, tmp_path, agent
):
    (name, *arguments), call, route = agent(server.url, tmp_path)
    encode = Tokenizer.from_file(str(dense / "tokenizer.json")).encode
    script = {"before": f"<tool_call>\n{json.dumps(call)}\n</tool_call>", "after": REPLY}
    ids = {name: [*encode(text).ids, EOS] for name, text in script.items()}
    server.script.write_text(json.dumps(ids | {"result": encode(RESULT).ids}))
    env = {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "KEY": API_KEY}
    options = {"cwd": tmp_path, "env": env, "stdin": subprocess.DEVNULL, "timeout": 200}
    run = subprocess.run(
        [Path(AGENT_DIRECTORY) / name, *arguments], capture_output=True, text=True, **options
    )
    assert REPLY in run.stdout, run.stdout + run.stderr
    receipts = [receipt for receipt in server.auditor.receipts() if receipt.route == route]
    assert [[(v.name, v.allow) for v in r.verdicts] for r in receipts] == [
        [(call["name"], True)],
        [],
    ]
