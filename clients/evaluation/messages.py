"""A row's `messages`: a conversation in the form of the chat API."""

from typing import Any

from logitgate.clients.evaluation.rows import decode_json_cell, is_blank
from logitgate.clients.evaluation.tool_calls import FunctionCall
from logitgate.gate.errors import DataError

COLUMNS = ("messages", "conversation", "conversations")
Message = dict[str, Any]
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "customer": "user", "gpt": "assistant", "bot": "assistant"}
_ROLES |= {"agent": "assistant", "ai": "assistant"}


def pop_messages(fields: dict[str, Any]) -> list[Message] | None:
    """Remove the conversation from `fields` and return it, or None if there is none.

    In a table it is a cell of JSON. ShareGPT's keys and roles are accepted too.
    """
    for name in COLUMNS:
        value = fields.get(name)
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = decode_json_cell(name, value)
        if isinstance(value, list):
            del fields[name]
            return [_parse_message(item, name, index) for index, item in enumerate(value)]
    if fields.get("messages") and not is_blank(fields["messages"]):
        raise DataError("`messages` must be a JSON list of turns, each with `role` and `content`.")
    return None


def get_message_text(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return "\n".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return "" if content is None else str(content)


def get_message_calls(message: Message) -> list[FunctionCall]:
    """Return the calls in the message's `tool_calls`, and in its `tool_use` content blocks."""
    raw_calls = list(message.get("tool_calls") or [])
    content = message.get("content")
    if isinstance(content, list):
        blocks = [block for block in content if isinstance(block, dict)]
        raw_calls += [block for block in blocks if block.get("type") == "tool_use"]
    return [FunctionCall.from_json(raw_call, "A tool call") for raw_call in raw_calls]


def split_into_requests(messages: list[Message]) -> list[list[Message]]:
    """Return each prefix of `messages` that a client would have sent as a request.

    A prefix ends at a user turn, or at the last of consecutive tool results.
    """
    roles = [message["role"] for message in messages] + ["assistant"]
    end_indexes = [
        end
        for end in range(1, len(roles))
        if roles[end - 1] == "user" or (roles[end - 1] == "tool" and roles[end] != "tool")
    ]
    return [messages[:end] for end in end_indexes]


def _parse_message(raw_message: object, column: str, turn_index: int) -> Message:
    location = f"`{column}`, turn {turn_index},"
    if not isinstance(raw_message, dict):
        raise DataError(f"{location} must be an object with `role` and `content`.")
    fields = {name.casefold(): value for name, value in raw_message.items()}
    role = str(fields.get("role") or fields.get("from", "")).strip().casefold()
    if role not in _ROLES:
        raise DataError(f"{location} has the role {role!r}. Use system, user, assistant or tool.")
    content = fields.get("content", fields.get("value"))
    if isinstance(content, int | float):
        content = str(content)
    message = {"role": _ROLES[role], "content": content}
    message |= {name: fields[name] for name in ("tool_call_id", "name") if name in fields}
    if raw_calls := fields.get("tool_calls") or fields.get("function_call"):
        message["tool_calls"] = _parse_tool_calls(raw_calls, location, turn_index)
    return message


def _parse_tool_calls(value: object, location: str, turn_index: int) -> list[dict[str, Any]]:
    """Return the calls in the chat API's form. Many datasets omit `id`, or store an object."""
    raw_calls: list[Any] = value if isinstance(value, list) else [value]
    chat_calls = []
    for call_index, raw_call in enumerate(raw_calls):
        call = FunctionCall.from_json(raw_call, f"{location} call {call_index},")
        call_id = raw_call.get("id") or f"call_{turn_index}_{call_index}"
        chat_call = call.to_chat_call(call_id)
        # A call that already has the chat API's form is sent byte for byte.
        function = raw_call.get("function", {})
        if isinstance(function.get("arguments"), str):
            chat_call["function"]["arguments"] = function["arguments"]
        chat_calls.append(chat_call)
    return chat_calls
