"""A one-layer model whose weights make it write a fixed text and then a fixed tool call.

The layer adds nothing to the residual stream, so each token follows from the one before it. No
grammar or plug-in is involved, and stock vLLM runs the same weights.
"""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import torch

from bench import thin
from logitgate.server.config import AnswerConfig

TEXT_TOKENS, CALL_TOKENS = 80, 166
TOOL_NAME, NOTES_PATH = "write_file", "/notes/today.txt"
_MIN_WORD_LENGTH = 7
_CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nYou may call these tools.\n"
    "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class ToolParserName(StrEnum):
    hermes = "hermes"
    qwen3_coder = "qwen3_coder"


# The markup before and after the words of `text`. A token has one successor, so each piece is added
# to the vocabulary as a token of its own.
_CALL_MARKUP = {
    ToolParserName.hermes: (
        [
            "<tool_call>",
            f'\n{{"name": "{TOOL_NAME}", ',
            f'"arguments": {{"path": "{NOTES_PATH}", ',
            '"text": "Note:',
        ],
        ['!"}}\n', "</tool_call>"],
    ),
    ToolParserName.qwen3_coder: (
        [
            "<tool_call>",
            f"\n<function={TOOL_NAME}>\n",
            f"<parameter=path>\n{NOTES_PATH}\n</parameter>\n",
            "<parameter=text>\nNote:",
        ],
        ["!\n</parameter>\n</function>\n", "</tool_call>"],
    ),
}


@dataclass(frozen=True)
class ScriptedModel:
    """The model's directory, and what it writes after any chat prompt."""

    directory: str
    parser: ToolParserName
    text_words: list[str]
    arguments: dict[str, str]
    prompt_words: list[str]
    """Words of one token each, with their leading space, that the model never writes."""

    def build_host(self, **settings: Any) -> AnswerConfig:
        host = {"kind": "answer", "model": self.directory, "tool_parser": self.parser.value}
        return AnswerConfig.model_validate(host | {"context": 16_384} | settings)


@contextmanager
def build_scripted_model(tokenizer_model: str, parser: ToolParserName) -> Iterator[ScriptedModel]:
    tokenizer = thin.load_tokenizer(tokenizer_model)
    tokenizer.chat_template = _CHAT_TEMPLATE
    words = _list_words(tokenizer)
    opening, closing = _CALL_MARKUP[parser]
    word_count = TEXT_TOKENS + CALL_TOKENS - len(opening) - len(closing)
    text_words, call_words = words[:TEXT_TOKENS], words[TEXT_TOKENS:word_count]
    tokenizer.add_tokens([*opening, *closing])
    pieces = ["\n", *text_words, *opening, *call_words, *closing, tokenizer.eos_token]
    script = [token for piece in pieces for token in tokenizer.encode(piece)]
    if not len(set(script)) == len(script) == len(pieces):
        raise ValueError(f"{tokenizer_model} does not encode each piece as one distinct token.")

    model = thin.create_random_model(tokenizer, len(tokenizer))
    with torch.no_grad():
        (layer,) = model.model.layers
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
        embeddings = model.model.embed_tokens.weight.normal_()
        model.lm_head.weight.zero_()
        model.lm_head.weight[script[1:]] = torch.nn.functional.normalize(embeddings[script[:-1]])
    arguments = {"path": NOTES_PATH, "text": f"Note:{''.join(call_words)}!"}
    with tempfile.TemporaryDirectory() as directory:
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        yield ScriptedModel(directory, parser, text_words, arguments, words[word_count:])


def _list_words(tokenizer: Any) -> list[str]:
    """Return words of one token, of which none begins another, so that each can be searched for."""
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    words = sorted(
        text
        for text in texts
        if len(text) > _MIN_WORD_LENGTH and text[0] == " " and text.isascii() and text[1:].isalpha()
    )
    return [word for word, following in itertools.pairwise(words) if not following.startswith(word)]
