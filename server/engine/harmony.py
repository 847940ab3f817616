"""The prompts of gpt-oss, which vLLM renders with Harmony and not with a chat template."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
from vllm.entrypoints.openai.parser import harmony_utils

from logitgate.server.errors import ConfigError

_FINAL_HEADER = "<|channel|>final<|message|>"


class HarmonyFormat:
    """Renders chat messages to text."""

    def __init__(self) -> None:
        try:
            self._encoding = harmony_utils.get_encoding()
        except Exception as error:
            raise ConfigError(f"Cannot load Harmony's vocabulary for gpt-oss: {error}") from error

    def is_same_vocabulary(self, token_ids: Sequence[int], text: str) -> bool:
        """Return whether Harmony, which parses token ids, reads `token_ids` as `text`."""
        try:
            return bool(self._encoding.decode(list(token_ids)) == text)
        except (RuntimeError, KeyError):
            return False

    def render_conversation(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> str:
        """Render as vLLM's chat API does, up to the header of the assistant's next message."""
        instructions, turns = harmony_utils.extract_instructions_from_messages(messages)
        tools = [ChatCompletionToolsParam(**tool) for tool in variables.get("tools") or ()]
        preamble = harmony_utils.build_harmony_preamble(
            instructions=instructions,
            tools=tools or None,
            reasoning_effort=variables.get("reasoning_effort"),
            with_custom_tools=bool(tools),
        )
        return self._render(preamble, turns)

    def render_question(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """Render a prompt whose continuation is the plain text of the answer.

        It has no date, because a screen is bound to the exact tokens of its frame.
        """
        system = harmony_utils.get_system_message(reasoning_effort="low")
        system.content[0].conversation_start_date = None
        return self._render([system], messages) + _FINAL_HEADER

    def _render(self, preamble: list[Any], turns: Sequence[Mapping[str, Any]]) -> str:
        converted = harmony_utils.parse_chat_inputs_to_harmony_messages(
            list(map(_serialize_arguments, turns))
        )
        token_ids = harmony_utils.render_for_completion([*preamble, *converted])
        return str(self._encoding.decode(token_ids))


def _serialize_arguments(message: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM parses the arguments of earlier calls for chat templates, and Harmony takes text."""
    calls = []
    for call in message.get("tool_calls") or ():
        function = call["function"]
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        calls.append(call | {"function": function | {"arguments": arguments}})
    return {**message, "tool_calls": calls}
