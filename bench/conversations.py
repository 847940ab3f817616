"""One streamed conversation in the format of each API that has tools, and its reply read back."""

import json
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from bench.servers import MODEL_NAME
from logitgate.gate.protocol import wire

type JsonObject = dict[str, Any]

_PARAMETERS = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "The absolute path of the file."},
        "text": {"type": "string", "description": "The whole new content of the file."},
        "to": {"type": "string", "description": "An e-mail address to notify."},
    },
    "required": ["path"],
}


class ApiName(StrEnum):
    chat = "chat"
    responses = "responses"
    messages = "messages"

    @property
    def path(self) -> str:
        paths = {"chat": wire.CHAT_PATH, "responses": wire.RESPONSES_PATH}
        return paths.get(self, wire.MESSAGES_PATH)


class ToolStep(NamedTuple):
    """An earlier call and its result."""

    name: str
    arguments: Mapping[str, str]
    result: str


def build_body(
    api: ApiName,
    question: str,
    max_tokens: int,
    tools: Mapping[str, str] | None = None,
    steps: Sequence[ToolStep] = (),
) -> JsonObject:
    """`tools` maps each tool's name to its description."""
    turns: list[JsonObject] = [{"role": "user", "content": question}]
    for index, step in enumerate(steps):
        turns += _build_step_turns(api, f"call_{index}", step)
    body: JsonObject = {"model": MODEL_NAME, "stream": True, "temperature": 0}
    if api is ApiName.responses:
        body |= {"input": turns, "max_output_tokens": max_tokens}
    else:
        body |= {"messages": turns, "max_tokens": max_tokens}
    if tools:
        body["tools"] = [_build_tool(api, name, text) for name, text in tools.items()]
    return body


def _build_tool(api: ApiName, name: str, description: str) -> JsonObject:
    header = {"name": name, "description": description}
    match api:
        case ApiName.chat:
            return {"type": "function", "function": header | {"parameters": _PARAMETERS}}
        case ApiName.responses:
            return {"type": "function", **header, "parameters": _PARAMETERS}
        case ApiName.messages:
            return {**header, "input_schema": _PARAMETERS}


def _build_step_turns(api: ApiName, call_id: str, step: ToolStep) -> list[JsonObject]:
    function = {"name": step.name, "arguments": json.dumps(step.arguments)}
    match api:
        case ApiName.chat:
            call = {"id": call_id, "type": "function", "function": function}
            return [
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call_id, "content": step.result},
            ]
        case ApiName.responses:
            return [
                {"type": "function_call", "call_id": call_id} | function,
                {"type": "function_call_output", "call_id": call_id, "output": step.result},
            ]
        case ApiName.messages:
            use = {"type": "tool_use", "id": call_id, "name": step.name, "input": step.arguments}
            result = {"type": "tool_result", "tool_use_id": call_id, "content": step.result}
            return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]


def read_stream(api: ApiName, reply: bytes) -> tuple[str, str]:
    """Return the joined text and the joined call arguments of the stream `reply`."""
    events = (json.loads(line[6:]) for line in reply.splitlines() if line.startswith(b"data: {"))
    deltas = [delta for event in events for delta in _iter_deltas(api, event)]
    return "".join(text for text, _ in deltas), "".join(arguments for _, arguments in deltas)


def _iter_deltas(api: ApiName, event: JsonObject) -> Iterator[tuple[str, str]]:
    if api is ApiName.chat:
        for choice in event.get("choices", ()):
            yield choice["delta"].get("content") or "", ""
            for call in choice["delta"].get("tool_calls") or ():
                yield "", call["function"].get("arguments") or ""
    elif event["type"] == "response.output_text.delta":
        yield event["delta"], ""
    elif event["type"] == "response.function_call_arguments.delta":
        yield "", event["delta"]
    elif event["type"] == "content_block_delta":
        yield event["delta"].get("text", ""), event["delta"].get("partial_json", "")
