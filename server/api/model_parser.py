"""vLLM's reasoning and tool parsers, as the `ModelParser` of one choice."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from vllm.renderers.chat_utils import make_tool_call_id
from vllm.tool_parsers.lfm2_tool_parser import Lfm2ToolParser

from logitgate.server.output.call_syntaxes import PythonListSyntax
from logitgate.server.output.parser import ParsedOutput
from logitgate.server.output.segments import ReasoningSegment, Segment, TextSegment, ToolCallSegment
from logitgate.server.output.syntax import (
    RawCall,
    ToolCallSyntax,
    WrittenCall,
    build_malformed_call,
    verify_calls,
)
from logitgate.server.output.unicode import replace_surrogates
from logitgate.server.policy.calls import parse_tool_call
from logitgate.server.policy.conversation import OfferedTool, ToolCall

_MAX_BACKTRACKING_STEPS = 50_000_000


@dataclass(frozen=True)
class ParserSetup:
    """What the parsers of one request's choices have in common."""

    create_parser: Callable[[], Any]
    """Returns a new `vllm.parser.Parser`."""
    request: Any
    """vLLM's chat or Responses request."""
    syntax: ToolCallSyntax | None
    tools: Sequence[OfferedTool]
    prefill: str
    qualified_names: Mapping[str, str]
    """By vLLM's flat name for a tool in a namespace, `namespace.name`."""
    marker_pattern: re.Pattern[str] | None
    """Matches a delta on which the parser may act. None if its markers are unknown."""
    marker_ids: frozenset[int]
    eos_token_ids: frozenset[int]
    counts_reasoning: bool
    """Whether the reply reports the number of reasoning tokens."""


class DividedOutput(NamedTuple):
    """A choice's whole output, in parts."""

    reasoning: str | None
    content: str | None
    prose: str
    """The part of the answer that comes before the first call."""
    delivered_calls: Sequence[WrittenCall]
    """The calls that the client gets if they are allowed."""
    written_calls: Sequence[WrittenCall]
    """The calls that are judged: all that the model wrote."""


class VllmParser:
    """Adapts vLLM's `Parser`, and bypasses it for the deltas that it would pass through."""

    def __init__(self, setup: ParserSetup, choice_index: int, prompt: list[int]) -> None:
        self._setup, self._choice_index, self._prompt = setup, choice_index, prompt
        self.syntax = setup.syntax
        self._parser: Any = None
        self._passthrough: type[TextSegment | ReasoningSegment] | None = None
        """The kind of segment as which the parser returned the last delta unchanged."""
        self._bypassed_texts: list[str] = []
        self._bypassed_ids: list[int] = []
        self._call_without_arguments: int | None = None

    def parse_delta(self, text: str, token_ids: Sequence[int], is_last: bool) -> list[Segment]:
        pattern = self._setup.marker_pattern
        is_plain = bool(pattern and text and not pattern.search(text))
        is_plain = is_plain and self._setup.marker_ids.isdisjoint(token_ids)
        # Parsers hold back the whitespace at the end of reasoning.
        is_deferred = self._passthrough is ReasoningSegment and text[-1:].isspace()
        if self._passthrough and is_plain and not is_deferred and not is_last:
            self._bypassed_texts.append(text)
            self._bypassed_ids += token_ids
            return [self._passthrough(self._choice_index, text=text)]
        if self._bypassed_texts:
            self._feed_parser("".join(self._bypassed_texts), self._bypassed_ids, is_last=False)
            self._bypassed_texts, self._bypassed_ids = [], []
        segments = self._convert_delta(self._feed_parser(text, list(token_ids), is_last=is_last))
        match segments:
            case [TextSegment() | ReasoningSegment() as only] if is_plain and only.text == text:
                self._passthrough = type(only)
            case _:
                self._passthrough = None
        return segments + self._close_call() if is_last else segments

    def parse_output(self, text: str, token_ids: Sequence[int], is_cut: bool) -> ParsedOutput:
        request = self._setup.request
        self._parser = self._create_one_shot_parser()
        if self.syntax:
            output = self._verify_output(self.syntax, text, token_ids)
        else:
            output = self._run_parser(text, token_ids)
        delivered = output.delivered_calls
        if request.parallel_tool_calls is False:
            delivered = delivered[:1]
        calls = [self._convert_call(call) for call in output.written_calls]
        if is_cut and calls and calls[-1].fault:
            calls[-1] = replace(calls[-1], fault="cut_short")
        return ParsedOutput(
            output.reasoning if request.include_reasoning else None,
            output.content,
            _get_prose_length(output.content or "", output.prose),
            [self._build_call_segment(index, call) for index, call in enumerate(delivered)],
            calls,
        )

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        if not self._setup.counts_reasoning:
            return 0
        return int(self._parser.count_reasoning_tokens(token_ids))

    def _create_one_shot_parser(self) -> Any:
        """Return a new vLLM parser for a whole output."""
        parser = self._setup.create_parser()
        parser.set_prompt_token_ids(self._prompt)
        for part in parser.tool_parser, parser.reasoning_parser:
            if engine := getattr(part, "_parser_engine", None):
                # For deltas that nobody reads, it would convert all the arguments again at each
                # `>`, and emit an event for each character of JSON.
                engine._stream_arg_deltas = False
                engine._engine.config = replace(engine._engine.config, tool_args_json=False)
        if engine := getattr(parser.reasoning_parser, "_parser_engine", None):
            # To count reasoning tokens it parses the output again, and needs no call's arguments.
            engine._arg_converter = None
            parser.reasoning_parser._counting_parser_engine = engine
        if isinstance(self.syntax, PythonListSyntax):
            # vLLM's pattern backtracks until it times out. `ast.parse` follows it in any case.
            parser.tool_parser.TOOL_CALL_REGEX = Lfm2ToolParser.TOOL_CALL_REGEX
        return parser

    def _run_parser(self, text: str, token_ids: Sequence[int]) -> DividedOutput:
        """Return the result of vLLM's parser, unverified."""
        reasoning, content, function_calls = self._parser.parse(
            text, self._setup.request, enable_auto_tools=True, model_output_token_ids=token_ids
        )
        calls = [WrittenCall(call.name, call.arguments, call.id) for call in function_calls or ()]
        return DividedOutput(reasoning, content, content or "", calls, calls)

    def _verify_output(
        self, syntax: ToolCallSyntax, text: str, token_ids: Sequence[int]
    ) -> DividedOutput:
        request, prefill = self._setup.request, self._setup.prefill
        call_in_prefill = prefill[syntax.find_call(prefill)[0] :]
        full_text = self._restore_markers(text, token_ids) if request.skip_special_tokens else text
        reasoning, raw_content = self._parser.extract_reasoning(full_text, request)
        raw_content = call_in_prefill + (raw_content or "")
        raw_calls = list(syntax.read_calls(raw_content, self._setup.tools))
        prose = raw_content[: syntax.find_call(raw_content)[0]]
        if _is_slow_to_parse(syntax, raw_calls):
            written = verify_calls(raw_calls, [], raw_content)
            content = raw_content.removeprefix(call_in_prefill)
            return DividedOutput(reasoning, content, prose, [], written)

        output = self._run_parser(text, token_ids)
        parsed_calls = output.delivered_calls
        if raw_calls and (call_in_prefill or request.tool_choice == "none"):
            parsed_calls = self._extract_calls(raw_content)
        written = verify_calls(raw_calls, parsed_calls, raw_content)
        if not written and is_call_forced(request):
            written = [build_malformed_call(raw_content)]
        if not written:
            return output
        # A reasoning parser deletes its markers and special tokens, even inside an argument.
        if not _contains_in_order(call_in_prefill + full_text, written):
            written = [call._replace(is_malformed=True) for call in written]
        output = output._replace(prose=prose, written_calls=written)
        is_valid = not any(call.is_malformed for call in written)
        is_unparsed = bool(call_in_prefill) or not output.delivered_calls
        if is_valid and is_unparsed and request.tool_choice != "none":
            return output._replace(content=prose or None, delivered_calls=written)
        return output

    def _restore_markers(self, text: str, token_ids: Sequence[int]) -> str:
        """Return `text` with the special tokens that the engine's detokenizer left out."""
        # The token that ended the output is not part of it.
        if token_ids and token_ids[-1] in self._setup.eos_token_ids:
            token_ids = token_ids[:-1]
        if self._setup.marker_ids.isdisjoint(token_ids):
            return text
        return str(self._parser.model_tokenizer.decode(list(token_ids), skip_special_tokens=False))

    def _extract_calls(self, content: str) -> list[WrittenCall]:
        """Return the calls that vLLM's parser finds in `content` where `tool_choice` is "auto"."""
        request = self._setup.request.model_copy(update={"tool_choice": "auto"})
        calls = self._create_one_shot_parser().extract_tool_calls(content, request).tool_calls
        return [WrittenCall(call.function.name, call.function.arguments, call.id) for call in calls]

    def _feed_parser(self, text: str, token_ids: list[int], *, is_last: bool) -> Any:
        self._parser = self._parser or self._setup.create_parser()
        return self._parser.parse_delta(
            text, token_ids, self._setup.request, self._prompt, finished=is_last
        )

    def _convert_delta(self, delta: Any) -> list[Segment]:
        segments: list[Segment] = []
        if delta is None:
            return segments
        if delta.reasoning:
            segments.append(ReasoningSegment(self._choice_index, text=delta.reasoning))
        if delta.content:
            segments += [*self._close_call(), TextSegment(self._choice_index, text=delta.content)]
        for call in delta.tool_calls:
            if not call.function or (
                call.index and self._setup.request.parallel_tool_calls is False
            ):
                continue
            name, arguments = call.function.name, call.function.arguments or ""
            if name:
                segments += self._close_call()
            if name or arguments:
                self._call_without_arguments = None if arguments else call.index
                segments.append(
                    ToolCallSegment(
                        self._choice_index,
                        call_index=call.index,
                        call_id=(call.id or make_tool_call_id()) if name else None,
                        name=name,
                        arguments=arguments,
                    )
                )
        return segments

    def _close_call(self) -> list[Segment]:
        """Give a streamed call that had no arguments an empty object, which clients can parse."""
        call_index, self._call_without_arguments = self._call_without_arguments, None
        if call_index is None:
            return []
        return [ToolCallSegment(self._choice_index, call_index=call_index, arguments="{}")]

    def _convert_call(self, call: WrittenCall) -> ToolCall:
        name = self._setup.qualified_names.get(call.name, call.name)
        tool_call = parse_tool_call(name, call.arguments)
        fault = "malformed" if call.is_malformed else tool_call.fault
        return replace(tool_call, fault=fault, raw_text=replace_surrogates(call.raw_text))

    def _build_call_segment(self, call_index: int, call: WrittenCall) -> ToolCallSegment:
        return ToolCallSegment(
            self._choice_index,
            call_index=call_index,
            call_id=call.call_id or make_tool_call_id(),
            name=replace_surrogates(call.name),
            arguments=replace_surrogates(call.arguments) or "{}",
        )


def is_call_forced(request: Any) -> bool:
    """Return whether the `tool_choice` of vLLM's `request` requires a call."""
    return bool(request.tools) and request.tool_choice not in (None, "auto", "none")


def _is_slow_to_parse(syntax: ToolCallSyntax, raw_calls: Sequence[RawCall]) -> bool:
    """vLLM's patterns backtrack on unclosed tags: for each pair of them, over the whole text."""
    if not raw_calls or raw_calls[-1].arguments is not None:
        return False
    text = raw_calls[-1].raw_text
    step_count = text.count("<") ** 2 * len(text)
    return not syntax.parses_malformed_calls or step_count > _MAX_BACKTRACKING_STEPS


def _contains_in_order(text: str, calls: Sequence[WrittenCall]) -> bool:
    offset = 0
    for call in calls:
        offset = text.find(call.raw_text.strip(), offset)
        if offset < 0:
            return False
    return True


def _get_prose_length(content: str, prose: str) -> int:
    """Return how much of `content` is `prose`, whose leading whitespace a parser may strip."""
    texts = prose, prose.lstrip()
    return max(len(os.path.commonprefix([content, text])) for text in texts)  # noqa: RUF071
