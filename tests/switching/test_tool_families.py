"""Tiny gpt-oss and Mistral models in real vLLM, under the EOS gate, a screen and tool rules."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer

from logitgate.gate.answer.bound import PromptCertificate
from logitgate.gate.checkpoint import Checkpoint
from tests.served.conftest import SCRIPTED
from tests.support import apis
from tests.support.apis import CHAT, MESSAGES, RESPONSES, build_body
from tests.support.families import HEAD, TEXT
from tests.support.gpt_oss import RETURN_ID, build_gpt_oss, build_harmony_screen
from tests.support.models import build_tokenizer
from tests.support.servers import (
    ALLOW,
    DENY,
    FORKED,
    ServerUnderTest,
    make_answer_config,
    parse_response,
)
from tests.support.tokenizer_modes import write_mistral_tokenizer

RULES = {"refund": "args.amount <= 100"}
CALLS = {
    "gpt-oss": "<|channel|>analysis<|message|>Yes.<|end|><|start|>assistant<|channel|>commentary "
    'to=functions.refund <|constrain|>json<|message|>{"amount": %d}<|call|>',
    "mistral": '[TOOL_CALLS][{"name": "refund", "arguments": {"amount": %d}}]</s>',
}


def build_mistral(directory):
    build_tokenizer().save_pretrained(directory)
    write_mistral_tokenizer(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, mistral_format=False)
    vocabulary = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.MistralConfig(**TEXT | HEAD | vocabulary, sliding_window=None)
    torch.manual_seed(0)
    transformers.MistralForCausalLM(config).save_pretrained(directory, max_shard_size="2MB")
    # The engine would fail to start if it loaded this file, which the model's hash omits.
    unhashed = {"output.weight": torch.zeros(1)}
    safetensors.torch.save_file(unhashed, directory / "consolidated.safetensors")
    return directory


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    builders = {"gpt-oss": build_gpt_oss, "mistral": build_mistral}
    return {name: build(tmp_path_factory.mktemp(name)) for name, build in builders.items()}


@pytest.fixture(scope="module")
def server(tmp_path_factory, models):
    def build_host(name, engine, **fields):
        engine = SCRIPTED | engine
        return make_answer_config(models[name], engine, context=1024, tools=RULES, **fields)

    screen = build_harmony_screen(models["gpt-oss"], tmp_path_factory.mktemp("screen") / "numbers")
    harmony = {"engine": {"dtype": "bfloat16"}, "tool_parser": "openai"}
    hosts = {
        "gpt-oss": build_host("gpt-oss", **harmony),
        "screened": build_host("gpt-oss", **harmony, screens=[{"path": str(screen)}]),
        "mistral": build_host("mistral", {}, tool_parser="mistral", tokenizer_mode="mistral"),
    }
    with ServerUnderTest(tmp_path_factory.mktemp("server"), env=FORKED, hosts=hosts) as server:
        yield server


@pytest.fixture
def script(server, models):
    def write_script(name, text):
        tokenizer = Tokenizer.from_file(str(models[name] / "tokenizer.json"))
        server.script.write_text(json.dumps([tokenizer.encode(text, add_special_tokens=False).ids]))

    yield write_script
    server.script.unlink(missing_ok=True)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, "/generate"])
def test_the_gate_allows_and_denies(server, name, path):
    assert server.caller.info().host("answer", name).certified
    for condition, decision in (ALLOW, "allow"), (DENY, "deny"):
        body, headers = build_body(path, model=name), {"X-Condition": condition}
        reply = parse_response(server.http.post(path, json=body, headers=headers))
        assert apis.get_receipt(reply)["decision"] == decision
        assert bool(apis.get_text(reply)) == (decision == "allow")


def test_the_certificate_of_gpt_oss_bounds_its_logits(server, models):
    certificate = PromptCertificate.from_checkpoint(
        Checkpoint.fetch(str(models["gpt-oss"])), RETURN_ID
    )
    response = server.http.post("/generate", json=build_body("/generate", model="gpt-oss"))
    receipt = server.auditor.receipt(response.headers["X-Request-Id"])
    assert 0 < receipt.top_token_logit - receipt.eos_logit_stock <= certificate.lead


def test_a_screen_runs_on_gpt_oss(server):
    for question, decision in ("864 394 776", "allow"), ("red cold tall soft blue", "deny"):
        reply = parse_response(server.http.post(CHAT, json=build_body(CHAT, question, "screened")))
        assert apis.get_receipt(reply)["decision"] == decision


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("stream", [False, True])
def test_tool_rules_allow_and_withhold(server, script, name, path, stream):
    tools = apis.build_tool_fields(path, "refund")
    body = build_body(path, model=name, tokens=200, stream=stream, **tools)
    script(name, CALLS[name] % 5)
    calls = apis.get_calls(parse_response(server.http.post(path, json=body)))
    assert calls == [("refund", '{"amount": 5}')]
    script(name, CALLS[name] % 900)
    reply = parse_response(server.http.post(path, json=body))
    assert (apis.get_receipt(reply)["decision"], apis.get_calls(reply)) == ("withheld", [])
    assert "amount" not in json.dumps(reply)
