"""The reasoning and tool parsers of one host."""

import logging
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from vllm.parser import ParserManager
from vllm.reasoning.basic_parsers import BaseThinkingReasoningParser
from vllm.reasoning.deepseek_v3_reasoning_parser import DeepSeekV3ReasoningParser

from logitgate.server.api.harmony_parser import (
    HarmonyModelParser,
    check_harmony_parsers,
    create_harmony_parser_class,
)
from logitgate.server.api.model_parser import ParserSetup, VllmParser, is_call_forced
from logitgate.server.api.tool_syntaxes import SYNTAX_BUILDERS
from logitgate.server.config import AnswerConfig
from logitgate.server.hosts.answer import AnswerHost
from logitgate.server.hosts.rendered import RenderedRequest
from logitgate.server.output.call_syntaxes import BareJsonSyntax
from logitgate.server.output.harmony_syntax import HarmonySyntax
from logitgate.server.output.syntax import ToolCallSyntax

# They log output that they cannot parse, and the server's log must not hold answers.
for _name in ("vllm.tool_parsers", "vllm.parser", "vllm.reasoning"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)


class HostParsers:
    """Chooses the parser and the tool call syntax for each request to a host."""

    def __init__(self, host: AnswerHost, online_renderer: Any) -> None:
        config = host.config
        self._model_config = online_renderer.model_config
        self._tokenizer, self._marker_ids = online_renderer.renderer.tokenizer, host.chat.marker_ids
        generation_eos = self._model_config.try_get_generation_config().get("eos_token_id") or []
        eos_ids = generation_eos if isinstance(generation_eos, list) else [generation_eos]
        self._eos_token_ids = frozenset([host.chat.eos, *eos_ids])
        self.model_parser_class = VllmParser
        self._syntax: ToolCallSyntax | None = None
        self._forced_syntax: ToolCallSyntax | None = None
        self._syntax_without_tools: ToolCallSyntax | None = None
        self._marker_pattern: re.Pattern[str] | None = None
        check_harmony_parsers(host.name, config, uses_harmony=online_renderer.use_harmony)
        if online_renderer.use_harmony:
            self._select_harmony(config, online_renderer)
        else:
            self._select_parsers(config, online_renderer.parser)

    def _select_parsers(self, config: AnswerConfig, parser_class: Any) -> None:
        self._parser_class = parser_class
        self._class_without_tools = ParserManager.get_parser(
            reasoning_parser_name=config.reasoning_parser, tokenizer=self._tokenizer
        )
        if not parser_class:
            return
        parser = parser_class(self._tokenizer, model_config=self._model_config)
        if build_syntax := SYNTAX_BUILDERS.get(config.tool_parser or ""):
            self._syntax = build_syntax(parser.tool_parser)
        self._forced_syntax = _select_forced_syntax(parser.tool_parser, self._syntax)
        self._marker_pattern = _compile_marker_pattern(parser, self._syntax)

    def _select_harmony(self, config: AnswerConfig, online_renderer: Any) -> None:
        self._parser_class = self._class_without_tools = create_harmony_parser_class(config)
        # vLLM's own Harmony path would bypass `RequestRenderer`, which the judges read from.
        online_renderer.use_harmony, online_renderer.parser = False, self._parser_class
        self.model_parser_class = HarmonyModelParser
        # A header is never prose, so it is verified in a request without tools too.
        self._syntax = self._forced_syntax = self._syntax_without_tools = HarmonySyntax()
        self._marker_pattern = re.compile("<")

    def build_setup(
        self,
        request: Any,
        rendered: RenderedRequest,
        template_variables: Mapping[str, Any],
        qualified_names: Mapping[str, str],
        *,
        counts_reasoning: bool,
    ) -> ParserSetup | None:
        """Return None if the output of vLLM's chat or Responses `request` is plain text."""
        # Without tools a call's marker is ordinary text.
        parser_class = self._parser_class if request.tools else self._class_without_tools
        if not parser_class:
            return None
        syntax = self._syntax_without_tools
        if request.tools:
            syntax = self._forced_syntax if is_call_forced(request) else self._syntax
        if syntax and (request.tool_choice != "none" or self._syntax_without_tools):
            # The scanner's offsets count special tokens, so the text must have them too.
            request.skip_special_tokens = False
        create_parser = partial(
            parser_class,
            self._tokenizer,
            request.tools,
            chat_template_kwargs=template_variables,
            model_config=self._model_config,
        )
        return ParserSetup(
            create_parser,
            request,
            syntax,
            rendered.tools,
            rendered.prefill,
            qualified_names,
            # With stop strings the text lags behind the token ids, on which parsers also act.
            None if request.stop else self._marker_pattern,
            self._marker_ids,
            self._eos_token_ids,
            counts_reasoning,
        )


def _select_forced_syntax(tool_parser: Any, syntax: ToolCallSyntax | None) -> ToolCallSyntax | None:
    """Return the syntax of a reply to a request whose `tool_choice` requires a call."""
    if tool_parser and tool_parser.supports_required_and_named:
        return BareJsonSyntax("parameters")
    if getattr(tool_parser, "IS_MISTRAL_TOOL_PARSER", False):
        # It sets a JSON schema for chat requests, and none for Responses.
        return BareJsonSyntax("arguments", fallback=syntax)
    return syntax


def _compile_marker_pattern(parser: Any, syntax: ToolCallSyntax | None) -> re.Pattern[str] | None:
    """Return a pattern that matches each delta of prose that `parser` may change or hold back.

    Return None if the markers of its reasoning or tool parser are unknown.
    """
    markers: set[str] = set()
    held_suffixes: set[str] = set()
    for part in filter(None, [parser.reasoning_parser, parser.tool_parser]):
        if engine := getattr(part, "_parser_engine", None):
            config = engine.parser_engine_config
            names = {name for state, name in config.transitions if "TOOL" not in state.name}
            markers |= {term.literal for term in config.terminal_defs if term.name in names}
            # The engine deletes special tokens, and its lexer holds any terminal's prefix.
            markers.update(parser.model_tokenizer.all_special_tokens)
            for literal in config.terminal_literals:
                held_suffixes.update(literal[: index + 1] for index in range(len(literal)))
        elif isinstance(part, BaseThinkingReasoningParser):
            markers |= {part.start_token, part.end_token}
        elif isinstance(part, DeepSeekV3ReasoningParser):
            # It delegates to DeepSeek-R1's parser in the requests that enable thinking.
            markers.add("<think>")
        elif part is parser.tool_parser and syntax and syntax.markers:
            markers.update(syntax.markers)
        else:
            return None
    first_characters = "".join({marker[0] for marker in markers if marker})
    if not first_characters:
        return None
    suffixes = [suffix for suffix in held_suffixes if suffix[0] not in first_characters]
    alternatives = [f"{re.escape(suffix)}\\Z" for suffix in suffixes]
    return re.compile("|".join([f"[{re.escape(first_characters)}]", *alternatives]))
