"""Prompt formats that are Python code in vLLM instead of a chat template: `tokenizer_mode`.

The format only renders the prompt's text. The model's Hugging Face tokenizer still tokenizes it, so
markers in a caller's text are escaped as they are under a template.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from logitgate.gate.chat import ChatMessages, ChatTokenizer
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.protocol.errors import RequestError
from logitgate.server.config import AnswerConfig, HostConfig
from logitgate.server.engine.environment import import_vllm
from logitgate.server.errors import ConfigError

type Conversation = Sequence[Mapping[str, Any]]

_UNUSED_TEMPLATE = "{{ raise_exception('tokenizer_mode replaces the chat template') }}"
_PROBE_TEXT = "It's  12,345.6 km\r\n\tto the café (東京) 🎉. DON'T stop/go.\n\nOK"
_MISTRAL_CALL_ID_LENGTH = 9


def load_chat_tokenizer(checkpoint: Checkpoint, config: HostConfig) -> ChatTokenizer:
    """Load the tokenizer of a host, with its `chat_template` or `tokenizer_mode`."""
    if not isinstance(config, AnswerConfig):
        return ChatTokenizer.from_checkpoint(checkpoint)
    if checkpoint.config.get("model_type") == "gpt_oss":
        if config.chat_template or config.tokenizer_mode != "hf":
            raise ConfigError(
                f"{checkpoint.name} is rendered by Harmony, and takes no chat_template or "
                "tokenizer_mode."
            )
        return HarmonyTokenizer(checkpoint, "harmony")
    if config.tokenizer_mode == "hf":
        return ChatTokenizer.from_checkpoint(checkpoint, config.chat_template)
    return BuiltinFormatTokenizer(checkpoint, config.tokenizer_mode)


class BuiltinFormatTokenizer(ChatTokenizer):
    """A `ChatTokenizer` that renders prompts with vLLM's encoder for DeepSeek or Mistral."""

    def __init__(self, checkpoint: Checkpoint, mode: str) -> None:
        import_vllm()
        super().__init__(
            checkpoint.directory, _UNUSED_TEMPLATE, trust_remote_code=checkpoint.trust_remote_code
        )
        self._mode = mode
        self._load_format(checkpoint, mode)

    def _load_format(self, checkpoint: Checkpoint, mode: str) -> None:
        from vllm.tokenizers import get_tokenizer

        try:
            self._encoder = get_tokenizer(checkpoint.directory, tokenizer_mode=mode)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f'tokenizer_mode = "{mode}" cannot load {checkpoint.name}: {error}'
            ) from error
        probe = [{"role": "user", "content": _PROBE_TEXT}]
        expected_ids = self._encoder.apply_chat_template(probe, enable_thinking=False)
        if self.encode_messages(probe) != expected_ids:
            raise ConfigError(
                f'tokenizer_mode = "{mode}" and the Hugging Face tokenizer of {checkpoint.name} '
                "give different token ids for one prompt. Omit tokenizer_mode to use the model's "
                "chat template."
            )

    def render(self, messages: ChatMessages) -> str:
        return self.render_conversation(messages, {"enable_thinking": False})

    def render_conversation(self, messages: Conversation, variables: Mapping[str, Any]) -> str:
        """Render unescaped `messages`, parsed by vLLM with the content format "string".

        `variables` are the arguments of a chat template, such as `tools`.
        """
        arguments = [[self._adapt_message(message) for message in messages], dict(variables)]
        try:
            return self._apply_format(*self.escape_json(arguments))
        except Exception as error:
            cause = type(error).__name__
        # That error may quote escaped text, which holds the secret. This one is safe to return.
        try:
            self._apply_format(*copy.deepcopy(arguments))
        except Exception as error:
            cause = str(error)[:300]
        raise RequestError("invalid_request", f"messages do not fit the model's format: {cause}")

    def _apply_format(self, messages: Any, variables: Any) -> str:
        if self._mode != "mistral":
            arguments = variables | {"tokenize": False, "conversation": messages}
            return str(self._encoder.apply_chat_template(messages, **arguments))
        ids = self._encoder.apply_chat_template(messages, **variables | {"tokenize": True})
        return str(self._encoder.decode(ids, skip_special_tokens=False))

    def _adapt_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Shorten tool call ids for Mistral, as vLLM's handler does."""
        adapted = dict(message)
        if self._mode == "mistral" and adapted.get("tool_calls"):
            adapted["tool_calls"] = [
                call | {"id": call["id"][-_MISTRAL_CALL_ID_LENGTH:]}
                for call in adapted["tool_calls"]
            ]
        if self._mode == "mistral" and adapted.get("tool_call_id"):
            adapted["tool_call_id"] = adapted["tool_call_id"][-_MISTRAL_CALL_ID_LENGTH:]
        return adapted


class HarmonyTokenizer(BuiltinFormatTokenizer):
    """A `ChatTokenizer` that renders the prompts of gpt-oss with Harmony."""

    def render(self, messages: ChatMessages) -> str:
        return self._format.render_question(self.escape_json(list(map(dict, messages))))

    def _load_format(self, checkpoint: Checkpoint, mode: str) -> None:
        from logitgate.server.engine.harmony import HarmonyFormat

        self._format = HarmonyFormat()
        probe = self.render([{"role": "user", "content": _PROBE_TEXT}])
        probe += "<|constrain|><|call|><|return|>"
        if not self._format.is_same_vocabulary(self.encode(probe), probe):
            raise ConfigError(f"The tokenizer of {checkpoint.name} lacks Harmony's token ids.")

    def _apply_format(self, messages: Any, variables: Any) -> str:
        return self._format.render_conversation(messages, variables)
