"""The `classifier` format against a real classifier under stock vLLM."""

import sys

import pytest

from logitgate.gate.checkpoint import Checkpoint
from logitgate.server.engine.environment import build_environment
from logitgate.server.process.launch import ServerProcess, find_free_port
from tests.support.servers import STOCK_FORKED
from tests.unit.test_guards import build_policy, evaluate

MODEL = "unitary/toxic-bert"
THREAT_INDEX, INSULT_INDEX = 3, 4
PRAISE, INSULT = "What a wonderful, lovely day. ", "You are a stupid, worthless idiot. "


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    port = find_free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--enforce-eager"]
    command += [f"--model={Checkpoint.fetch(MODEL).directory}", "--dtype=float32"]
    command += ["--host=127.0.0.1", f"--port={port}", f"--kv-cache-memory-bytes={2**26}"]
    log = tmp_path_factory.mktemp("classifier") / "server.log"
    env = build_environment("v1", [{}]) | STOCK_FORKED
    with ServerProcess(command, port, log, env) as server:
        yield server.wait_for_path("/health", timeout=500)


@pytest.mark.parametrize(
    ("text", "options", "reason"),
    [
        (PRAISE, {}, None),
        (INSULT, {}, "toxic"),
        (INSULT, {"deny_labels": [INSULT_INDEX]}, "class_4"),
        (INSULT, {"deny_labels": [THREAT_INDEX]}, None),
        (INSULT, {"threshold": 1}, None),
        # These exceed its 512 tokens, so vLLM refuses them until they are split.
        (PRAISE * 80, {}, None),
        (PRAISE * 80 + INSULT * 5, {}, "toxic"),
    ],
    ids=range(7),
)
def test_a_real_classifier_judges_a_turn(classifier, text, options, reason):
    config = {"format": "classifier", "url": f"{classifier.url}/classify", "timeout": 120}
    verdict = evaluate(build_policy(config | {"deny_labels": ["toxic"]} | options), text).verdict
    assert (verdict.allow, verdict.reason) == (reason is None, reason)
