"""Restrict a request's content to text and to tools that the client runs."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

from logitgate.gate.protocol.errors import RequestError
from logitgate.server.api.json_depth import MAX_DEPTH, is_nested_too_deeply

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
ITEM_TYPES = (
    "message", "function_call", "function_call_output", "custom_tool_call",
    "custom_tool_call_output", "reasoning",
)  # fmt: skip
_PART_TYPES = (
    "text", "input_text", "output_text", "refusal", "thinking", "redacted_thinking",
    "reasoning_text", "summary_text", "tool_use", "tool_result", "tool_reference",
)  # fmt: skip
_PART_FIELDS = frozenset({
    "type", "text", "refusal", "thinking", "signature", "data", "id", "name", "input", "content",
    "tool_use_id", "is_error", "annotations", "logprobs", "citations", "cache_control", "index",
    "caller", "parsed", "parsed_output", "tool_name",
})  # fmt: skip
_MEDIA_FIELD = re.compile(r".*(image|audio|video|embeds|file|source|uuid).*")
_CLIENT_TOOL_TYPES = ("function", "custom", "namespace")
_TOOL_CHOICES = ("none", "auto", "required")
_HOSTED_TOOL_CAUSE = "a hosted tool would reach outside, and cannot be demanded"
_RESERVED_VARIABLE = re.compile(
    r"chat_template|tokenize.*|tools|documents|messages|conversation|return_.*|.*_token|padding"
    r"|truncation|max_length"
)


def sanitize_body(body: Mapping[str, Any]) -> dict[str, Any]:
    """Return `body` without hosted tools and unknown part fields, or raise `RequestError`.

    This runs before vLLM's request models, which would fetch media and are slow to reject.
    """
    fields = dict(body)
    for name in ("messages", "input"):
        if isinstance(body.get(name), list):
            fields[name] = sanitize_turns(body[name], name)
    if "system" in body:
        fields["system"] = _sanitize_parts(body["system"], "system")
    if isinstance(body.get("tool_choice"), str) and body["tool_choice"] not in _TOOL_CHOICES:
        _reject_field("tool_choice", f"must be {', '.join(_TOOL_CHOICES)} or an object")
    if isinstance(body.get("tools"), list):
        fields["tools"] = _remove_hosted_tools(body["tools"], body.get("tool_choice"))
        if not fields["tools"]:
            del fields["tools"]
    if "tools" not in fields and _get_choice_type(fields.get("tool_choice")) in ("auto", "none"):
        del fields["tool_choice"]
    if isinstance(body.get("chat_template_kwargs"), dict):
        _check_template_variables(body["chat_template_kwargs"])
    for name in ("json", "structural_tag"):
        _check_embedded_json(body.get("structured_outputs"), name, "structured_outputs")
    return fields


def _check_template_variables(variables: dict[str, Any]) -> None:
    for name, value in variables.items():
        is_word = isinstance(value, str) and re.fullmatch(r"[\w-]{0,32}", value)
        if _RESERVED_VARIABLE.fullmatch(name) or not (is_word or isinstance(value, int | float)):
            cause = "only a template's own variable may be set, to a boolean, a number or one word"
            _reject_field(f"chat_template_kwargs.{name[:64]}", cause)


def _check_embedded_json(parent: Any, name: str, path: str) -> None:
    """Apply the body's depth limit to `parent[name]`, a string that vLLM parses as JSON."""
    text = parent.get(name) if isinstance(parent, dict) else None
    if isinstance(text, str) and is_nested_too_deeply(text):
        _reject_field(f"{path}.{name}", f"the JSON is nested more than {MAX_DEPTH} deep")


def sanitize_turns(turns: list[Any], field_name: str) -> list[dict[str, Any]]:
    return [_sanitize_turn(turn, f"{field_name}.{index}") for index, turn in enumerate(turns)]


def _sanitize_turn(turn: Any, path: str) -> dict[str, Any]:
    if not isinstance(turn, dict):
        _reject_field(path, "must be an object")
    kind = turn.get("type") or "message"
    if kind not in ITEM_TYPES:
        _reject_field(path, f"{str(kind)[:64]} items are not served. Send text and tool calls")
    if kind == "message" and turn.get("role") not in _ROLES:
        _reject_field(f"{path}.role", f"must be one of {', '.join(_ROLES)}")
    _check_embedded_json(turn, "arguments", path)
    _check_embedded_json(turn.get("function_call"), "arguments", f"{path}.function_call")
    if isinstance(turn.get("tool_calls"), list):
        for index, call in enumerate(turn["tool_calls"]):
            function = call.get("function") if isinstance(call, dict) else None
            _check_embedded_json(function, "arguments", f"{path}.tool_calls.{index}.function")
    text_fields = turn.keys() & {"content", "output"}
    return turn | {name: _sanitize_parts(turn[name], f"{path}.{name}") for name in text_fields}


def _sanitize_parts(parts: Any, path: str) -> Any:
    if parts is None or isinstance(parts, str):
        return parts
    if not isinstance(parts, list):
        _reject_field(path, "must be text or a list of parts")
    return [_sanitize_part(part, f"{path}.{index}") for index, part in enumerate(parts)]


def _sanitize_part(part: Any, path: str) -> Any:
    """Drop unknown fields, which a chat template could render although no screen reads them."""
    if isinstance(part, str):
        return part
    if not isinstance(part, dict) or part.get("type") not in _PART_TYPES:
        kind = str(part.get("type") if isinstance(part, dict) else None)[:64]
        _reject_field(path, f"only text is served, and this part's type is {kind}")
    for name in part.keys() - _PART_FIELDS:
        if part[name] is not None and _MEDIA_FIELD.fullmatch(name[:64]):
            _reject_field(f"{path}.{name[:64]}", "only text is served")
    sanitized = {name: value for name, value in part.items() if name in _PART_FIELDS}
    if "content" in sanitized:
        sanitized["content"] = _sanitize_parts(sanitized["content"], f"{path}.content")
    return sanitized


def _remove_hosted_tools(tools: list[Any], choice: Any) -> list[Any]:
    """Drop the tools that the server would have to run, such as web search."""
    client_tools, choice_type = [], _get_choice_type(choice)
    choice_name = choice.get("name") if isinstance(choice, dict) else None
    for index, tool in enumerate(tools):
        if not isinstance(tool, dict):
            _reject_field(f"tools.{index}", "must be an object")
        tool_type = tool.get("type", "function")
        is_named = choice_type == "tool" and choice_name == tool.get("name")
        if tool_type in _CLIENT_TOOL_TYPES or "input_schema" in tool or "function" in tool:
            client_tools.append(tool)
        elif is_named or choice_type == tool_type:
            _reject_field(f"tools.{index}", _HOSTED_TOOL_CAUSE)
    if not client_tools and choice_type in ("required", "any"):
        _reject_field("tools", _HOSTED_TOOL_CAUSE)
    return client_tools


def _get_choice_type(choice: Any) -> Any:
    return choice.get("type") if isinstance(choice, dict) else choice


def _reject_field(path: str, cause: str) -> NoReturn:
    raise RequestError("invalid_request", f"{path}: {cause}.")
