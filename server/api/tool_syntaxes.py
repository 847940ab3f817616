"""The tool parsers under which tool rules can be enforced, and the syntax of each.

Delimiters come from vLLM's parser objects. This module does not import vLLM, so that
`logitgate config check` starts at once.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from logitgate.server.config import AnswerConfig, HostConfig
from logitgate.server.errors import ConfigError
from logitgate.server.output.call_bodies import (
    GemmaReader,
    NamedJsonReader,
    TaggedReader,
    convert_json_calls,
    read_python_calls,
)
from logitgate.server.output.call_syntaxes import (
    DelimitedSyntax,
    JsonSyntax,
    LlamaJsonSyntax,
    PythonListSyntax,
)
from logitgate.server.output.harmony_syntax import HarmonySyntax
from logitgate.server.output.syntax import RawCall, ToolCallSyntax
from logitgate.server.policy.calls import STRICT_JSON_DECODER

_DEEPSEEK_SEPARATOR = (
    "<\N{FULLWIDTH VERTICAL LINE}tool\N{LOWER ONE EIGHTH BLOCK}sep\N{FULLWIDTH VERTICAL LINE}>"
)
_REASONING_PARSERS_THAT_READ_CALLS = frozenset(
    {"cohere_command3", "cohere_command4", "hf", "inkling", "kimi_k3", "minicpmv", "muse_glimmer"}
)


class EngineTerminals:
    """The delimiters in the configuration of one of vLLM's parser engines."""

    def __init__(self, parser: Any) -> None:
        self._config = parser._parser_engine.parser_engine_config

    def __getitem__(self, name: str) -> str:
        return str(self._config.terminal_literal(name))

    def find_markers(self) -> list[str]:
        """Return each literal that leads from prose to a call."""
        markers: list[str] = []
        for (state, name), transition in self._config.transitions.items():
            is_in_prose = not state.name.startswith("TOOL_")
            if is_in_prose and transition.next_state.name.startswith("TOOL_"):
                spellings = self._config.terminals[name]
                markers += [spellings] if isinstance(spellings, str) else spellings
        return list(dict.fromkeys(markers))


def _build_xml_syntax(
    call_start: str, call_end: str, value_end: str, parser: Any
) -> ToolCallSyntax:
    """The first three parameters are names of the engine's terminals."""
    terminals = EngineTerminals(parser)
    reader = TaggedReader(terminals["PARAM_START"], ">", terminals[value_end])
    delimiters = terminals[call_start], terminals[call_end]
    return DelimitedSyntax(terminals.find_markers(), delimiters, reader, terminals["TOOL_END"])


def _build_glm_syntax(parser: Any) -> ToolCallSyntax:
    terminals = EngineTerminals(parser)
    names = "ARG_KEY_START", "ARG_VALUE_START", "ARG_VALUE_END"
    reader = TaggedReader(*(terminals[name] for name in names))
    delimiters = terminals["TOOL_START"], terminals["TOOL_END"]
    return DelimitedSyntax(terminals.find_markers(), delimiters, reader)


def _build_kimi_syntax(parser: Any) -> ToolCallSyntax:
    terminals = EngineTerminals(parser)
    separator = re.escape(terminals["ARG_START"])
    reader = NamedJsonReader(
        rf"(?:functions\.)?(?P<name>[^\s:]++):\d++\s*+{separator}(?P<arguments>.*)"
    )
    delimiters = terminals["TOOL_START"], terminals["TOOL_END"]
    section_end = terminals["TOOL_SECTION_END"]
    return DelimitedSyntax(terminals.find_markers(), delimiters, reader, section_end)


def _build_gemma_syntax(parser: Any) -> ToolCallSyntax:
    terminals = EngineTerminals(parser)
    (quote,) = parser._parser_engine.parser_engine_config.preserve_tokens
    delimiters = terminals["TOOL_START"], terminals["TOOL_END"]
    return DelimitedSyntax(terminals.find_markers(), delimiters, GemmaReader(quote))


def _build_mistral_syntax(parser: Any) -> ToolCallSyntax:
    terminals = EngineTerminals(parser)
    if parser._parser_engine._is_pre_v11:
        return JsonSyntax(terminals.find_markers())
    separator = re.escape(terminals["ARGS"])
    reader = NamedJsonReader(rf"(?P<name>[^\s\[{{]++)\s*+(?:{separator})?(?P<arguments>\s*+\{{.*)")
    return DelimitedSyntax(terminals.find_markers(), (terminals["TOOL_CALLS"], ""), reader)


def _build_deepseek_v3_syntax(body_pattern: str, parser: Any) -> ToolCallSyntax:
    delimiters = parser.tool_call_start_token, parser.tool_call_end_token
    reader = NamedJsonReader(body_pattern)
    return DelimitedSyntax(
        [parser.tool_calls_start_token], delimiters, reader, parser.tool_calls_end_token
    )


def _build_poolside_syntax(parser: Any) -> ToolCallSyntax:
    reader = TaggedReader(parser.arg_key_start, parser.arg_val_start, parser.arg_val_end)
    return DelimitedSyntax([], (parser.tool_call_start_token, parser.tool_call_end_token), reader)


def _build_k2_horizon_syntax(parser: Any) -> ToolCallSyntax:
    read_tagged = TaggedReader(
        parser._ARG_KEY_START, parser._ARG_VALUE_START, parser._ARG_VALUE_END
    )

    def read_body(body: str) -> list[RawCall]:
        # A request's `tool_call_format` selects tags or JSON.
        if body.lstrip().startswith("{"):
            return convert_json_calls(STRICT_JSON_DECODER.decode(body))
        return read_tagged(body)

    delimiters = parser._TOOL_CALL_START, parser._TOOL_CALL_END
    return DelimitedSyntax(
        [parser._TOOL_CALLS_START], delimiters, read_body, parser._TOOL_CALLS_END
    )


def _build_lfm2_syntax(parser: Any) -> ToolCallSyntax:
    token_ids = [parser.tool_call_start_token_id, parser.tool_call_end_token_id]
    call_start, call_end = parser.model_tokenizer.convert_ids_to_tokens(token_ids)
    return DelimitedSyntax([], (call_start, call_end), read_python_calls)


def _build_hermes_syntax(parser: Any) -> ToolCallSyntax:
    return JsonSyntax([parser.tool_call_start_token], parser.tool_call_end_token)


SYNTAX_BUILDERS: dict[str, Callable[[Any], ToolCallSyntax]] = {
    **dict.fromkeys(["hermes", "qwen3_json", "longcat"], _build_hermes_syntax),
    "granite": lambda parser: JsonSyntax(EngineTerminals(parser).find_markers()),
    "granite4": lambda parser: JsonSyntax([parser.tc_start], parser.tc_end),
    **dict.fromkeys(
        ["qwen3_coder", "qwen3_xml", "mimo", "seed_oss", "step3p5"],
        partial(_build_xml_syntax, "FUNC_PREFIX", "FUNC_END", "PARAM_END"),
    ),
    "minimax_m2": partial(_build_xml_syntax, "INVOKE_PREFIX_UNQUOTED", "INVOKE_END", "PARAM_END"),
    **dict.fromkeys(
        ["deepseek_v32", "deepseek_v4", "deepseek_v41"],
        partial(_build_xml_syntax, "INVOKE_PREFIX", "INVOKE_END", "PARAM_CLOSE"),
    ),
    "deepseek_v3": partial(
        _build_deepseek_v3_syntax,
        rf"function{_DEEPSEEK_SEPARATOR}(?P<name>\S++)\n```json\n(?P<arguments>.*)\n```",
    ),
    "deepseek_v31": partial(
        _build_deepseek_v3_syntax, rf"(?P<name>[^\s<]++){_DEEPSEEK_SEPARATOR}(?P<arguments>.*)"
    ),
    **dict.fromkeys(["glm45", "glm47", "ling3"], _build_glm_syntax),
    "poolside_v1": _build_poolside_syntax,
    "k2_horizon": _build_k2_horizon_syntax,
    "kimi_k2": _build_kimi_syntax,
    "gemma4": _build_gemma_syntax,
    "mistral": _build_mistral_syntax,
    **dict.fromkeys(
        ["llama3_json", "llama4_json"], lambda parser: LlamaJsonSyntax(parser.bot_token)
    ),
    "pythonic": lambda _: PythonListSyntax(),
    "lfm2": _build_lfm2_syntax,
    "openai": lambda _: HarmonySyntax(),
}
"""By vLLM's name for a tool parser, a function of an instance of that parser."""


def check_tool_parser(host_name: str, host: HostConfig) -> None:
    """Raise `ConfigError` if a host has tool rules, and its calls cannot be verified."""
    if not isinstance(host, AnswerConfig) or (host.tools is None and host.shadow_tools is None):
        return
    if host.tool_parser not in SYNTAX_BUILDERS:
        cause = "The host has no tool_parser."
        if host.tool_parser:
            cause = f'logitgate cannot tell whether "{host.tool_parser}" repairs or drops a call.'
        raise ConfigError(
            f"hosts.{host_name}: Tool rules need a tool_parser whose calls can be checked. {cause} "
            f"The supported values are {', '.join(sorted(SYNTAX_BUILDERS))}."
        )
    if host.reasoning_parser in _REASONING_PARSERS_THAT_READ_CALLS:
        raise ConfigError(
            f"hosts.{host_name}: Tool rules cannot be used with the reasoning_parser "
            f'"{host.reasoning_parser}", which reads tool calls in a format of its own.'
        )
