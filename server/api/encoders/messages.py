"""Anthropic's Messages."""

import json
import secrets
from typing import Any

from logitgate.gate.protocol import wire
from logitgate.server.api.encoders.base import (
    ChoiceState,
    EncoderOptions,
    Event,
    ResponseEncoder,
    TokenEvent,
    has_complete_calls,
)
from logitgate.server.output.segments import (
    DENIED,
    ChoiceEnd,
    ChoiceStart,
    ReasoningSegment,
    Segment,
    TextSegment,
    ToolCallSegment,
)
from logitgate.server.output.unicode import replace_surrogates
from logitgate.server.policy.calls import parse_tool_call


class MessagesEncoder(ResponseEncoder):
    path = wire.MESSAGES_PATH

    def __init__(self, options: EncoderOptions) -> None:
        super().__init__(options)
        self._block_index = -1
        self._block_type: str | None = None
        """That of the content block that is open in the stream."""

    def build_reply(self) -> Event:
        (choice,) = self._choices
        assert choice.end
        content: list[Event] = []
        if thinking := choice.join_text(ReasoningSegment):
            signature = secrets.token_hex(16)
            content.append({"type": "thinking", "thinking": thinking, "signature": signature})
        if text := choice.join_text() or self._get_denial_text():
            content.append({"type": "text", "text": text})
        tool_uses = [block for call in choice.calls if (block := _build_complete_tool_use(call))]
        content += tool_uses
        reply = self._build_message(content) | self._end_message(choice, choice.end)
        if reply["stop_reason"] == "tool_use" and not tool_uses:
            reply["stop_reason"] = "end_turn"
        if choice.end.finish_reason != DENIED:
            is_call_withheld = choice.end.has_truncated_call and not choice.calls
            if not (content or is_call_withheld):
                reply["content"] = [{"type": "text", "text": ""}]
            if reply["stop_sequence"] is None:
                del reply["stop_sequence"]
        return reply | {"usage": self._build_usage(choice)}

    def _encode_segment(self, segment: Segment, choice: ChoiceState) -> list[Event]:
        match segment:
            case TextSegment() if segment.text:
                return self._encode_text("text", segment.text)
            case ReasoningSegment() if segment.text:
                return self._encode_text("thinking", segment.text)
            case ToolCallSegment():
                events = self._open_block(_build_tool_use(segment, {})) if segment.name else []
                if segment.arguments:
                    delta = {"type": "input_json_delta", "partial_json": segment.arguments}
                    events.append(self._build_delta(delta))
                return events
            case ChoiceStart():
                usage = {"input_tokens": segment.prompt_token_count, "output_tokens": 0}
                fields = {"stop_reason": None, "stop_sequence": None, "usage": usage}
                return [{"type": "message_start", "message": self._build_message([]) | fields}]
            case ChoiceEnd():
                return self._encode_end(segment, choice)
        return []

    def _encode_text(self, block_type: str, text: str) -> list[Event]:
        events = []
        if self._block_type != block_type:
            events = self._open_block({"type": block_type, block_type: ""})
        events.append(self._build_delta({"type": f"{block_type}_delta", block_type: text}))
        return events

    def _encode_end(self, end: ChoiceEnd, choice: ChoiceState) -> list[Event]:
        events = self._close_block()
        if text := self._get_denial_text():
            events += self._encode_text("text", text) + self._close_block()
        self.carrier = {
            "type": "message_delta",
            "delta": self._end_message(choice, end),
            "usage": self._build_usage(choice),
        }
        return [*events, self.carrier, {"type": "message_stop"}]

    def _open_block(self, block: Event) -> list[Event]:
        events = self._close_block()
        self._block_index += 1
        self._block_type = block["type"]
        start = {"type": "content_block_start", "content_block": block, "index": self._block_index}
        return [*events, start]

    def _close_block(self) -> list[Event]:
        events = []
        if self._block_type == "thinking":
            delta = {"type": "signature_delta", "signature": secrets.token_hex(16)}
            events.append(self._build_delta(delta))
        if self._block_type:
            events.append({"type": "content_block_stop", "index": self._block_index})
        self._block_type = None
        return events

    def _build_delta(self, delta: Event) -> Event:
        return TokenEvent(type="content_block_delta", delta=delta, index=self._block_index)

    def _build_message(self, content: list[Event]) -> Event:
        return {
            "id": f"msg_{self._options.request_id}",
            "type": "message",
            "role": "assistant",
            "content": content,
            "model": self._options.model,
        }

    def _end_message(self, choice: ChoiceState, end: ChoiceEnd) -> Event:
        stop_reason, stop_sequence = "end_turn", None
        if end.finish_reason == DENIED:
            stop_reason = "end_turn" if self._get_denial_text() else "refusal"
        elif end.finish_reason != "stop":
            stop_reason = "max_tokens"
        elif has_complete_calls(choice, end):
            stop_reason = "tool_use"
        elif isinstance(end.stop_reason, str):
            stop_reason, stop_sequence = "stop_sequence", end.stop_reason
        return {"stop_reason": stop_reason, "stop_sequence": stop_sequence}

    def _build_usage(self, choice: ChoiceState) -> Event:
        start = choice.start
        counts = {
            "cache_creation_input_tokens": start.cache_creation_token_count,
            "cache_read_input_tokens": start.cached_token_count,
        }
        reported = counts.items() if self._options.reports_cache else ()
        cached = {name: count for name, count in reported if count is not None}
        input_count = max(0, start.prompt_token_count - sum(cached.values()))
        return {"input_tokens": input_count, "output_tokens": choice.token_count} | cached

    def _get_denial_text(self) -> str:
        return "" if self._options.has_format else self._denial_text


def _build_tool_use(call: ToolCallSegment, arguments: Event) -> Event:
    return {"type": "tool_use", "id": call.call_id, "name": call.name, "input": arguments}


def _build_complete_tool_use(call: ToolCallSegment) -> Event | None:
    """Return None if `input` cannot hold the call's arguments, as when they are truncated."""
    if call.arguments.strip() == "null":
        # As in vLLM, a null `input` is omitted.
        return {"type": "tool_use", "id": call.call_id, "name": call.name}
    if parse_tool_call("", call.arguments).fault:
        return None
    return _build_tool_use(call, _decode_arguments(call.arguments))


def _decode_arguments(arguments: str) -> Any:
    """The text may escape a lone surrogate, which the reply could not encode once decoded."""
    unescaped = json.dumps(json.loads(arguments), ensure_ascii=False)
    return json.loads(replace_surrogates(unescaped))
