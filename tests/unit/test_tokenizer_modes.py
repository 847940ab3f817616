"""DeepSeek's and Mistral's prompt formats, against vLLM's own tokenizers."""

import json
import shutil

import pytest
from transformers import AutoTokenizer
from vllm.tokenizers import get_tokenizer

from logitgate.gate.protocol.errors import RequestError
from logitgate.server.config import AnswerConfig
from logitgate.server.engine.tokenizer_modes import load_chat_tokenizer
from logitgate.server.errors import ConfigError
from tests.support.tokenizer_modes import write_deepseek_tokenizer, write_mistral_tokenizer

MODES = ["mistral", "deepseek_v32", "deepseek_v4", "deepseek_v41"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


def build_conversation(text, call_id="abcdef123"):
    function = {"name": "weather", "arguments": {"city": text}}
    call = {"id": call_id, "type": "function", "function": function}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": text},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": text, "tool_call_id": call_id},
    ]


def load_tokenizer(directory, mode):
    config = AnswerConfig(kind="answer", model=str(directory), tokenizer_mode=mode)
    return load_chat_tokenizer(config.fetch_checkpoint(), config)


@pytest.fixture(scope="module", params=MODES)
def tokenizers(request, dense, tmp_path_factory):
    """Our tokenizer and vLLM's, for one mode."""
    directory = shutil.copytree(dense, tmp_path_factory.mktemp("modes") / "model")
    (write_mistral_tokenizer if request.param == "mistral" else write_deepseek_tokenizer)(directory)
    stock = get_tokenizer(directory, tokenizer_mode=request.param)
    return load_tokenizer(directory, request.param), stock


@pytest.mark.parametrize("text", ["Oslo", ' Zürich "東京"\n\n12,345 🎉 <b> [1]'])
def test_a_prompt_has_the_token_ids_of_stock_vllm(tokenizers, text):
    chat, stock = tokenizers
    rendered = chat.render_conversation(build_conversation(text), {"tools": TOOLS})
    assert chat.encode(rendered) == stock.apply_chat_template(build_conversation(text), tools=TOOLS)


def test_a_callers_text_cannot_become_a_marker(tokenizers):
    chat, _ = tokenizers

    def get_marker_ids(text):
        conversation = build_conversation(text, call_id="chatcmpl-tool-abcdef123")
        ids = chat.encode(chat.render_conversation(conversation, {"tools": TOOLS}))
        assert chat.decode(ids).count(text) == 3
        return [token_id for token_id in ids if token_id in chat.marker_ids]

    markers = chat.decode(sorted(set(get_marker_ids("Oslo"))))
    assert markers
    assert get_marker_ids(f"x{markers}x") == get_marker_ids("Oslo")


def test_an_invalid_conversation_is_refused_without_revealing_the_escape_secret(tokenizers):
    chat, _ = tokenizers
    marker = chat.decode([chat.eos])
    with pytest.raises(RequestError, match="do not fit the model's format") as raised:
        chat.render_conversation([{"role": marker, "content": marker}], {})
    assert chat.escape(marker)[2:8] not in str(raised.value)


def test_a_mode_that_does_not_fit_the_models_files_is_refused(dense, tmp_path):
    with pytest.raises(ConfigError, match='"mistral" cannot load'):
        load_tokenizer(dense, "mistral")
    directory = shutil.copytree(dense, tmp_path / "model")
    write_mistral_tokenizer(directory)
    AutoTokenizer.from_pretrained(dense).save_pretrained(directory)
    with pytest.raises(ConfigError, match="different token ids"):
        load_tokenizer(directory, "mistral")


def test_a_models_own_code_runs_only_with_trust_remote_code(dense, tmp_path):
    directory = shutil.copytree(dense, tmp_path / "model")
    (directory / "custom.py").write_text(
        "from transformers import TokenizersBackend\n"
        "class CustomTokenizer(TokenizersBackend):\n"
        "    def apply_chat_template(self, *args, **kwargs):\n"
        "        return 'from custom code'\n"
    )
    path = directory / "tokenizer_config.json"
    auto_map = {"AutoTokenizer": [None, "custom.CustomTokenizer"]}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": auto_map}))
    for is_trusted in (False, True):
        engine = {"trust_remote_code": is_trusted}
        config = AnswerConfig(kind="answer", model=str(directory), engine=engine)
        chat = load_chat_tokenizer(config.fetch_checkpoint(), config)
        rendered = chat.render([{"role": "user", "content": "Hi"}])
        assert (rendered == "from custom code") == is_trusted
