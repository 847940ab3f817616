"""One question in each API's words, and what each API's reply says."""

import json
import re
from collections import defaultdict

from logitgate.gate.protocol import wire

CHAT, COMPLETIONS = wire.CHAT_PATH, wire.COMPLETIONS_PATH
RESPONSES, MESSAGES = wire.RESPONSES_PATH, wire.MESSAGES_PATH
APIS = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
SCHEMA = {"type": "object", "properties": {"pick": {"enum": ["a", "b"]}}, "required": ["pick"]}
SCHEMA["additionalProperties"] = False
TOOL = {"name": "choose", "description": "Chooses.", "parameters": SCHEMA}
_PRODUCED = {
    "content", "text", "delta", "arguments", "partial_json", "input", "reasoning", "thinking",
    "tool_calls", "logprobs", "prompt_logprobs", "token_ids", "prompt_token_ids", "tokens",
    "output",
}  # fmt: skip
_VOLATILE = {
    "id", "created", "created_at", "call_id", "item_id", "system_fingerprint", "receipt",
    "input_tokens_details", "cache_read_input_tokens", "cache_creation_input_tokens", "store",
}  # fmt: skip


def build_body(path, question="What is 2 + 2?", model="apis", tokens=5, **fields):
    turns = [{"role": "user", "content": question}]
    bodies = {
        "/generate": {"question": question, "max_tokens": tokens},
        CHAT: {"messages": turns, "max_tokens": tokens},
        COMPLETIONS: {"prompt": question, "max_tokens": tokens},
        RESPONSES: {"input": question, "max_output_tokens": tokens},
        MESSAGES: {"messages": turns, "max_tokens": tokens},
    }
    return {"model": model} | bodies[path] | fields


def build_named_tool_fields(path, tool=TOOL):
    name = tool["name"]
    anthropic = {
        "name": name,
        "description": tool["description"],
        "input_schema": tool["parameters"],
    }
    return {
        CHAT: {
            "tools": [{"type": "function", "function": tool}],
            "tool_choice": {"type": "function", "function": {"name": name}},
        },
        RESPONSES: {
            "tools": [{"type": "function"} | tool],
            "tool_choice": {"type": "function", "name": name},
        },
        MESSAGES: {"tools": [anthropic], "tool_choice": {"type": "tool", "name": name}},
    }[path]


def find_values(value, name):
    """Every value under this key, at any depth outside the receipt."""
    if isinstance(value, list):
        return [item_value for item in value for item_value in find_values(item, name)]
    if not isinstance(value, dict):
        return []
    inner = find_values([item for key, item in value.items() if key != "receipt"], name)
    return [value[name], *inner] if name in value else inner


def get_receipt(reply):
    (receipt,) = find_values(reply, "receipt")
    return receipt


def is_marked_denied(reply):
    reasons = [
        r for name in ("finish_reason", "reason", "stop_reason") for r in find_values(reply, name)
    ]
    return bool(any(reasons)) and set(filter(None, reasons)) <= {
        "gate",
        "content_filter",
        "refusal",
    }


def find_model_output(reply):
    """Whatever in it a model could have written."""
    values = [value for name in _PRODUCED for value in find_values(reply, name)]
    return [value for value in values if value and not isinstance(value, dict)]


def join_streamed_text(events):
    deltas = [
        event.get("delta") or event.get("choices", [{}])[0].get("delta") or event.get("choices")
        for event in events
    ]
    parts = [
        [d] if isinstance(d, str) else find_values(d, "content") + find_values(d, "text")
        for d in deltas
    ]
    return "".join(text for part in parts for text in part if isinstance(text, str))


def strip_volatile_fields(value):
    """Without ids, times and what depends on the cache."""
    if isinstance(value, list):
        return list(map(strip_volatile_fields, value))
    if isinstance(value, dict):
        return {
            key: strip_volatile_fields(item) for key, item in value.items() if key not in _VOLATILE
        }
    return value


def assert_in_order(path, events):
    """Each API's own order of events, however the stream ended."""
    if path == RESPONSES:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
    kinds = " ".join(_get_event_kind(path, event) for event in events) + " "
    assert re.fullmatch(_ORDERS[path], kinds), kinds
    for index in {c["index"] for event in events for c in event.get("choices", ())}:
        choices = [c for event in events for c in event.get("choices", ()) if c["index"] == index]
        assert not any(choice.get("finish_reason") for choice in choices[:-1])
        assert choices[-1].get("finish_reason") or "error" in events[-1]
        assert path != CHAT or [bool(c["delta"].get("role")) for c in choices] == [1] + [0] * (
            len(choices) - 1
        )


def _get_event_kind(path, event):
    if "type" in event:
        return event["type"].removeprefix("response.")
    if path == "/generate":
        return "error" if "error" in event else "done" if "id" in event else "token"
    return "error" if "error" in event else "chunk" if event["choices"] else "usage"


_PART = r"content_part.added (?:\w+.delta )*\w+.done content_part.done "
_ITEM = rf"output_item.added (?:{_PART}|(?:\w+.delta )*\w+.done )output_item.done "
_BLOCK = "content_block_start (?:content_block_delta )*"
_ORDERS = dict.fromkeys([CHAT, COMPLETIONS], "(?:chunk )+(?:usage |error )?") | {
    "/generate": "(?:token )*(?:done|error) ",
    RESPONSES: rf"created in_progress (?:{_ITEM})*"
    r"(?:completed|incomplete|(?:output_item.added (?:content_part.added )?(?:\w+.delta )*)?"
    r"error failed) ",
    MESSAGES: f"message_start (?:{_BLOCK}content_block_stop )*"
    f"(?:message_delta message_stop|(?:{_BLOCK})?error) ",
}


def get_text(reply):
    """What a client shows, of a whole reply or a stream."""
    if isinstance(reply, list):
        token_texts = [event["text"] for event in reply if "tokens" in event and "id" not in event]
        text_events = [event for event in reply if "arguments" not in event.get("type", "")]
        return "".join(token_texts) or join_streamed_text(
            [e for e in text_events if e.get("choices", True)]
        )
    if "tokens" in reply:
        return reply["text"]
    bodies = reply.get("choices") or reply.get("output") or reply.get("content") or []
    texts = find_values(bodies, "text") + find_values(bodies, "content")
    return "".join(text for text in texts if isinstance(text, str))


def build_tool_fields(path, *names):
    """Tools that take anything, which the model may call or not."""
    tools = [TOOL | {"name": name, "parameters": {"type": "object"}} for name in names]
    return {"tools": [build_named_tool_fields(path, tool)["tools"][0] for tool in tools]}


def get_calls(reply):
    """Each call's name and the text of its arguments, as a client joins them."""
    calls = defaultdict(lambda: ["", ""])

    def append_call_part(key, name, arguments):
        calls[key][0] += name or ""
        calls[key][1] += arguments or ""

    for event in reply if isinstance(reply, list) else [reply]:
        for choice in event.get("choices", ()):
            tool_calls = (choice.get("delta") or choice.get("message", {})).get("tool_calls") or ()
            for call_index, call in enumerate(tool_calls):
                key = choice["index"], call.get("index", call_index)
                append_call_part(
                    key, call["function"].get("name"), call["function"].get("arguments")
                )
        for call_index, item in enumerate(event.get("output") or event.get("content") or ()):
            if "name" in item:
                append_call_part(
                    call_index, item["name"], item.get("arguments") or json.dumps(item["input"])
                )
        if event.get("type") == "response.output_item.done" and "name" in event["item"]:
            append_call_part(
                event["output_index"], event["item"]["name"], event["item"]["arguments"]
            )
        if "name" in event.get("content_block", {}):
            append_call_part(event["index"], event["content_block"]["name"], "")
        if event.get("type") == "content_block_delta" and "partial_json" in event["delta"]:
            append_call_part(event["index"], "", event["delta"]["partial_json"])
    return [tuple(calls[key]) for key in sorted(calls)]
