"""Models with no chat template, served in real vLLM with `tokenizer_mode`."""

import pytest
import torch
import transformers
from vllm.tokenizers import get_tokenizer

from tests.support import apis
from tests.support.apis import CHAT, build_body
from tests.support.families import HEAD, TEXT
from tests.support.models import build_tokenizer
from tests.support.servers import DENY, FORKED, ServerUnderTest, make_answer_config, parse_response
from tests.support.tokenizer_modes import write_deepseek_tokenizer, write_mistral_tokenizer

MODES = {"mistral": write_mistral_tokenizer, "deepseek_v4": write_deepseek_tokenizer}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directories = {mode: tmp_path_factory.mktemp(mode) for mode in MODES}
    for mode, directory in directories.items():
        build_tokenizer().save_pretrained(directory)
        MODES[mode](directory)
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory, mistral_format=False)
        vocabulary = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
        config = transformers.MistralConfig(**TEXT | HEAD | vocabulary, sliding_window=None)
        torch.manual_seed(0)
        transformers.MistralForCausalLM(config).save_pretrained(directory)
    return directories


@pytest.fixture(scope="module")
def server(tmp_path_factory, models):
    hosts = {
        mode: make_answer_config(model, tokenizer_mode=mode, tool_parser="hermes", context=1024)
        for mode, model in models.items()
    }
    with ServerUnderTest(tmp_path_factory.mktemp("modes"), env=FORKED, hosts=hosts) as server:
        yield server


@pytest.mark.parametrize("mode", MODES)
def test_the_prompt_is_that_of_stock_vllm_and_a_denial_is_empty(server, models, mode):
    body = build_body(CHAT, model=mode, return_token_ids=True, tools=TOOLS)
    allowed = parse_response(server.http.post(CHAT, json=body))
    stock = get_tokenizer(models[mode], tokenizer_mode=mode)
    prompt = stock.decode(allowed["prompt_token_ids"], skip_special_tokens=False)
    assert "weather" in prompt
    assert apis.find_model_output(allowed)

    del body["tools"]
    allowed = parse_response(server.http.post(CHAT, json=body))
    expected_ids = stock.apply_chat_template(body["messages"], enable_thinking=False)
    assert allowed["prompt_token_ids"] == expected_ids
    denied = parse_response(server.http.post(CHAT, json=body, headers={"X-Condition": DENY}))
    assert not apis.find_model_output(denied)
