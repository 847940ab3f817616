"""vLLM's chat messages, as the turns that judges read."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm.tool_parsers.utils import build_responses_tool_call_name_map, flat_namespace_tool_name

from logitgate.server.policy.calls import parse_tool_call
from logitgate.server.policy.conversation import Conversation, ToolCall, Turn, TurnRole

ROLES: dict[str, TurnRole] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


def build_turn(parsed: Mapping[str, Any], original: Mapping[str, Any]) -> Turn:
    """`parsed` is what vLLM made of the message `original`, without its legacy `function_call`."""
    functions = (call["function"] for call in parsed.get("tool_calls") or ())
    calls = [ToolCall(function["name"], function["arguments"]) for function in functions]
    legacy = original.get("function_call")
    if isinstance(legacy, Mapping):
        calls.append(parse_tool_call(str(legacy.get("name")), str(legacy.get("arguments") or "")))
    return Turn(ROLES[parsed["role"]], get_message_text(parsed), tuple(calls))


def get_message_text(message: Mapping[str, Any]) -> str:
    parts = message.get("content")
    if isinstance(parts, list):
        return "\n".join(part.get("text") or part.get("name") or "" for part in parts)
    return str(parts or "")


def find_qualified_names(request: Any) -> dict[str, str]:
    """Map vLLM's flat name for each namespaced tool of a Responses request to `namespace.name`."""
    tools = list(build_responses_tool_call_name_map(request.tools).values())
    if isinstance(request.input, list):
        tools += [item for item in request.input if getattr(item, "namespace", None)]
    return {
        flat_namespace_tool_name(tool.namespace, tool.name): f"{tool.namespace}.{tool.name}"
        for tool in tools
    }


def qualify_calls(conversation: Conversation, names: Mapping[str, str]) -> Conversation:
    """Give earlier calls the names under which they were judged."""
    return tuple(
        replace(turn, calls=tuple(replace(c, name=names.get(c.name, c.name)) for c in turn.calls))
        for turn in conversation
    )
