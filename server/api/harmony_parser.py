"""vLLM's parser for gpt-oss, which reads token ids and not text."""

from collections.abc import Sequence
from typing import Any

from vllm.parser import ParserManager
from vllm.parser.harmony import HarmonyParser
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

from logitgate.server.api.model_parser import DividedOutput, VllmParser, is_call_forced
from logitgate.server.config import AnswerConfig
from logitgate.server.errors import ConfigError
from logitgate.server.output.harmony_syntax import HarmonyMessage, split_messages
from logitgate.server.output.syntax import ToolCallSyntax, build_malformed_call, verify_calls

_TOOL_PARSER, _REASONING_PARSER = "openai", "openai_gptoss"


def check_harmony_parsers(host_name: str, config: AnswerConfig, *, uses_harmony: bool) -> None:
    """Raise `ConfigError` unless the model and its parsers agree on whether it is gpt-oss."""
    for key, harmony_name in ("tool_parser", _TOOL_PARSER), ("reasoning_parser", _REASONING_PARSER):
        name = getattr(config, key)
        if name and uses_harmony != (name == harmony_name):
            raise ConfigError(
                f'hosts.{host_name}: {key} = "{name}" does not fit the model. gpt-oss takes '
                f'"{harmony_name}", and no other model does.'
            )


def create_harmony_parser_class(config: AnswerConfig) -> Any:
    """Return a subclass for one host, since vLLM keeps these settings on `HarmonyParser` itself."""
    attributes = {
        "reasoning_parser_cls": ParserManager.get_reasoning_parser(_REASONING_PARSER),
        "tool_parser_cls": ParserManager.get_tool_parser(_TOOL_PARSER, enable_auto_tools=True),
        "tool_strict_level": ToolStrictLevel.from_name(config.api.tool_strict_level or "auto"),
    }
    return type("HostHarmonyParser", (HarmonyParser,), attributes)


class HarmonyModelParser(VllmParser):
    """Verifies calls against the decoded tokens, whose last one says how a message ended."""

    def _verify_output(
        self, syntax: ToolCallSyntax, text: str, token_ids: Sequence[int]
    ) -> DividedOutput:
        output = self._run_parser(text, token_ids)
        decoded = self._parser.model_tokenizer.decode(list(token_ids), skip_special_tokens=False)
        messages = list(split_messages(decoded))
        raw_calls = [message.call for message in messages if message.call]
        written = verify_calls(raw_calls, output.delivered_calls, decoded)
        if not written and is_call_forced(self._setup.request):
            written = [build_malformed_call(decoded)]
        if not written:
            return output
        # vLLM returns a broken header as content, and a call of a built-in tool as reasoning.
        first_call_index = next((i for i, message in enumerate(messages) if message.call), 0)
        prose = _join_bodies(messages[:first_call_index], "commentary", "final")
        reasoning = _join_bodies(messages[:first_call_index], "analysis") or None
        return output._replace(reasoning=reasoning, prose=prose, written_calls=written)


def _join_bodies(messages: Sequence[HarmonyMessage], *channels: str) -> str:
    bodies = [message.body for message in messages if message.channel in channels]
    return "\n".join(filter(None, bodies))
