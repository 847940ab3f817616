"""How each model family writes tool calls and reasoning."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from tests.support.tokenizer_modes import BAR, SPACE

_MARKER = re.compile(r"<[^<>= ]+>|\[[A-Z_/]{4,}\]")
_PLAIN_TAGS = re.compile(r"</(?:function|parameter|invoke)>|.*DSML")


@dataclass(frozen=True)
class CallFormat:
    """A family's syntax. `call` has the placeholders NAME, INDEX and §ARGS, `section` §CALLS."""

    call: str
    format_arguments: Callable
    section: str = "§CALLS"
    separator: str = ""
    reasoning_parser: str | None = None
    reasoning: str = "<think>TEXT</think>"
    extra_markers: str = ""
    allows_prose: bool = True

    def format_calls(self, *calls):
        """Each call is a name and a list of key-value pairs, in which a key may repeat."""
        texts = [
            self.call.replace("NAME", name)
            .replace("INDEX", str(index))
            .replace("§ARGS", self.format_arguments(pairs))
            for index, (name, pairs) in enumerate(calls)
        ]
        return self.section.replace("§CALLS", self.separator.join(texts))

    def format_reasoning(self, text):
        return self.reasoning.replace("TEXT", text)

    @property
    def markers(self):
        """The added tokens of the family's tokenizer."""
        sample = self.format_calls(("a", [("b", "c")])) + self.reasoning + self.extra_markers
        tags = dict.fromkeys(_MARKER.findall(sample))
        return [tag for tag in tags if not _PLAIN_TAGS.match(tag)]


def dump_json(value):
    return json.dumps(value, ensure_ascii=False)


def format_json(pairs):
    return "{" + ", ".join(f"{dump_json(key)}: {dump_json(value)}" for key, value in pairs) + "}"


def format_python(pairs):
    return ", ".join(f"{key}={value!r}" for key, value in pairs)


def format_gemma(value):
    if isinstance(value, dict):
        return "{" + format_gemma_pairs(value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(format_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dump_json(value)


def format_gemma_pairs(pairs):
    return ",".join(f"{key}:{format_gemma(value)}" for key, value in pairs)


def build_tag_formatter(template):
    def format_tags(pairs):
        return "".join(
            template.replace("KEY", key)
            .replace("IS_STRING", dump_json(isinstance(value, str)))
            .replace("VALUE", value if isinstance(value, str) else dump_json(value))
            for key, value in pairs
        )

    return format_tags


def build_dsml_format(section, space, reasoning_parser):
    tag = f"{BAR}DSML{BAR}{space}"
    return CallFormat(
        f'<{tag}invoke name="NAME">\n§ARGS</{tag}invoke>\n',
        build_tag_formatter(
            f'<{tag}parameter name="KEY" string="IS_STRING">VALUE</{tag}parameter>\n'
        ),
        f"<{tag}{section}>\n§CALLS</{tag}{section}>",
        reasoning_parser=reasoning_parser,
    )


def build_deepseek_format(body, reasoning_parser):
    def tag(name):
        return f"<{BAR}tool{SPACE}{name.replace(' ', SPACE)}{BAR}>"

    return CallFormat(
        tag("call begin") + body.replace("SEP", tag("sep")) + tag("call end"),
        format_json,
        f"{tag('calls begin')}§CALLS{tag('calls end')}",
        separator="\n" if "\n" in body else "",
        reasoning_parser=reasoning_parser,
    )


_JSON_CALL = '{"name": "NAME", "arguments": §ARGS}'
_HERMES = CallFormat(
    f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
    format_json,
    separator="\n",
    reasoning_parser="qwen3",
)
_QWEN = CallFormat(
    "<tool_call>\n<function=NAME>\n§ARGS</function>\n</tool_call>",
    build_tag_formatter("<parameter=KEY>\nVALUE\n</parameter>\n"),
    separator="\n",
    reasoning_parser="qwen3",
)
_GLM = CallFormat(
    "<tool_call>NAME§ARGS</tool_call>",
    build_tag_formatter("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"),
    reasoning_parser="glm47",
)
_LLAMA = CallFormat(
    '{"name": "NAME", "parameters": §ARGS}',
    format_json,
    separator="; ",
    extra_markers="<|python_tag|>",
)
_PYTHONIC = CallFormat("NAME(§ARGS)", format_python, "[§CALLS]", ", ", allows_prose=False)

FORMATS = {
    "hermes": _HERMES,
    "qwen3_json": replace(_HERMES, reasoning_parser="deepseek_r1"),
    "longcat": CallFormat(f"<longcat_tool_call>{_JSON_CALL}</longcat_tool_call>", format_json),
    "granite": CallFormat(_JSON_CALL, format_json, "<|tool_call|>[§CALLS]", ", "),
    "granite4": replace(_HERMES, reasoning_parser="granite_thinking_parser"),
    "qwen3_coder": _QWEN,
    "qwen3_xml": replace(_QWEN, reasoning_parser="nemotron_v3"),
    "step3p5": replace(_QWEN, reasoning_parser="step3p5"),
    "mimo": CallFormat(
        "<tool_call><function=NAME>§ARGS</function></tool_call>",
        build_tag_formatter("<parameter=KEY>VALUE</parameter>"),
        reasoning_parser="mimo",
    ),
    "seed_oss": replace(
        _QWEN,
        call=_QWEN.call.replace("tool_call", "seed:tool_call"),
        reasoning_parser="seed_oss",
        reasoning="<seed:think>TEXT</seed:think>",
    ),
    "minimax_m2": CallFormat(
        '<invoke name="NAME">\n§ARGS</invoke>\n',
        build_tag_formatter('<parameter name="KEY">VALUE</parameter>\n'),
        "<minimax:tool_call>\n§CALLS</minimax:tool_call>",
        reasoning_parser="minimax_m2",
    ),
    "deepseek_v3": build_deepseek_format("functionSEPNAME\n```json\n§ARGS\n```", "deepseek_r1"),
    "deepseek_v31": build_deepseek_format("NAMESEP§ARGS", "deepseek_v3"),
    "deepseek_v32": build_dsml_format("function_calls", "", "deepseek_v3"),
    "deepseek_v4": build_dsml_format("tool_calls", "", "deepseek_v4"),
    "deepseek_v41": build_dsml_format("calls", " ", "deepseek_v41"),
    "glm47": _GLM,
    "glm45": CallFormat(
        "<tool_call>NAME\n§ARGS</tool_call>",
        build_tag_formatter("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n"),
        separator="\n",
        reasoning_parser="glm45",
    ),
    "ling3": replace(_GLM, reasoning_parser="ling3"),
    "poolside_v1": replace(_GLM, reasoning_parser="poolside_v1", extra_markers="<assistant>"),
    "k2_horizon": CallFormat(
        "<ifm|tool_call>NAME\n§ARGS</ifm|tool_call>\n",
        build_tag_formatter("<ifm|arg_key>KEY</ifm|arg_key><ifm|arg_value>VALUE</ifm|arg_value>\n"),
        "<ifm|tool_calls>\n§CALLS</ifm|tool_calls>",
        reasoning_parser="k2_horizon",
        reasoning="<ifm|think>TEXT</ifm|think>",
    ),
    "kimi_k2": CallFormat(
        "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>§ARGS<|tool_call_end|>",
        format_json,
        "<|tool_calls_section_begin|>§CALLS<|tool_calls_section_end|>",
        reasoning_parser="kimi_k2",
    ),
    "gemma4": CallFormat(
        "<|tool_call>call:NAME{§ARGS}<tool_call|>",
        format_gemma_pairs,
        reasoning_parser="gemma4",
        reasoning="<|channel>thought\nTEXT<channel|>",
    ),
    "mistral": CallFormat(
        "[TOOL_CALLS]NAME[ARGS]§ARGS",
        format_json,
        reasoning_parser="mistral",
        reasoning="[THINK]TEXT[/THINK]",
    ),
    "mistral-v7": CallFormat(_JSON_CALL, format_json, "[TOOL_CALLS][§CALLS]", ", "),
    "llama3_json": _LLAMA,
    "llama4_json": replace(_LLAMA, section="<|python_tag|>§CALLS"),
    "pythonic": _PYTHONIC,
    "lfm2": replace(
        _PYTHONIC,
        section="<|tool_call_start|>[§CALLS]<|tool_call_end|>",
        reasoning_parser="qwen3",
        allows_prose=True,
    ),
}
"""By the name of the tool parser. A suffix after "-" names a variant of its syntax."""
