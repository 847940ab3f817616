"""OpenAI's Responses. Items and the envelope are vLLM's models, and deltas are plain dicts."""

import secrets
from collections.abc import Iterable
from typing import Any

import msgspec
from vllm.entrypoints.generate.base.protocol import FunctionCall
from vllm.entrypoints.openai.responses import streaming_events
from vllm.entrypoints.openai.responses.protocol import ResponsesResponse
from vllm.entrypoints.openai.responses.utils import build_response_output_items

from logitgate.gate.protocol import wire
from logitgate.gate.protocol.errors import RequestError
from logitgate.server.api.encoders.base import (
    ChoiceState,
    EncoderOptions,
    Event,
    ResponseEncoder,
    TokenEvent,
)
from logitgate.server.api.encoders.logprobs import LogprobFormatter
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

_EMPTY_PARTS: dict[str, Event] = {
    "output_text": {"type": "output_text", "text": "", "annotations": [], "logprobs": []},
    "reasoning_text": {"type": "reasoning_text", "text": ""},
    "refusal": {"type": "refusal", "refusal": ""},
}


class _TextItem:
    """An output item with one part of text: a message, a refusal or reasoning."""

    def __init__(self, part_type: str, output_index: int) -> None:
        self.part_type, self._output_index = part_type, output_index
        self._texts: list[str] = []
        self._logprobs: list[Event] = []
        self._item: Event
        if part_type == "reasoning_text":
            self._item = {"id": f"rs_{secrets.token_hex(8)}", "type": "reasoning", "summary": []}
            self._item |= {"content": None, "encrypted_content": None}
        else:
            self._item = {"id": f"msg_{secrets.token_hex(8)}", "type": "message", "content": []}
            self._item |= {"role": "assistant", "phase": None}
        self._location = {"output_index": output_index, "item_id": self._item["id"]}
        self._location["content_index"] = 0

    def open(self) -> list[Event]:
        item = self._item | {"status": "in_progress"}
        part = _EMPTY_PARTS[self.part_type]
        return [
            {
                "type": "response.output_item.added",
                "output_index": self._output_index,
                "item": item,
            },
            {"type": "response.content_part.added", "part": part} | self._location,
        ]

    def append_text(self, text: str, logprobs: list[Event]) -> Event:
        self._texts.append(text)
        self._logprobs += logprobs
        event = (dict if logprobs else TokenEvent)(self._location, delta=text)
        event["type"] = f"response.{self.part_type}.delta"
        if self.part_type == "output_text":
            event["logprobs"] = [_remove_bytes(entry) for entry in logprobs]
        return event

    def close(self, status: str) -> list[Event]:
        text = {"refusal" if self.part_type == "refusal" else "text": "".join(self._texts)}
        part = _EMPTY_PARTS[self.part_type] | text
        done = {"type": f"response.{self.part_type}.done"} | text | self._location
        if self.part_type == "output_text":
            part["logprobs"], done["logprobs"] = self._logprobs or None, []
        item = self._item | {"content": [part], "status": status}
        return [
            done,
            {"type": "response.content_part.done", "part": part} | self._location,
            {"type": "response.output_item.done", "output_index": self._output_index, "item": item},
        ]


class _CallItem:
    """An output item that is a call of a function or of a free-text tool."""

    part_type = None

    def __init__(self, call: ToolCallSegment, output_index: int, tools: Any) -> None:
        self._call, self._tools = call, tools
        self._state = streaming_events.SimpleStreamingState(output_index=output_index)

    def open(self) -> list[Event]:
        (item,) = _build_items(None, None, [self._call], self._tools)
        is_custom = item["type"] == "custom_tool_call"
        name, namespace, call_id = item["name"], item["namespace"], item["call_id"]
        return _dump_models(
            streaming_events.emit_simple_tool_call_open(
                self._state, name, None, namespace, is_custom, call_id
            )
        )

    def append_arguments(self, arguments: str) -> list[Event]:
        return _dump_models(streaming_events.emit_simple_tool_call_delta(self._state, arguments))

    def close(self, status: str) -> list[Event]:
        events = _dump_models(streaming_events.emit_simple_tool_call_done(self._state))
        if status != "completed":
            events[-1]["item"]["status"] = status
        return events


class ResponsesEncoder(ResponseEncoder):
    path = wire.RESPONSES_PATH

    def __init__(self, options: EncoderOptions, request: Any, sampling_params: Any) -> None:
        """`request` and `sampling_params` are vLLM's. A reply repeats many of their fields."""
        super().__init__(options)
        self._tools = request.tools
        (self._response,) = _dump_models(
            [
                ResponsesResponse.from_request(
                    request, sampling_params, options.model, self._created, [], "in_progress"
                )
            ]
        )
        self._response |= {"id": f"resp_{options.request_id}", "store": False}
        self._formatter = None
        if request.is_include_output_logprobs() and not options.hides_tokens:
            self._formatter = LogprobFormatter(options, request.top_logprobs or 0)
        self._item: _TextItem | _CallItem | None = None
        self._output: list[Event] = []
        self._event_count = 0
        self._sent_counts: tuple[int, int] | None = None
        """The number of output items and of events before the last batch."""

    def build_reply(self) -> Event:
        (choice,) = self._choices
        assert choice.end
        reasoning, text = choice.join_text(ReasoningSegment), choice.join_text()
        self._output = _build_items(reasoning, text, choice.calls, self._tools)
        for item in self._output:
            if self._formatter and item["type"] == "message":
                logprobs = self._formatter.format_tokens(choice.token_ids, choice.logprobs)
                item["content"][0]["logprobs"] = logprobs
        if choice.calls and choice.end.has_truncated_call:
            self._output[-1]["status"] = "incomplete"
        self._encode_denial_text()
        return self._build_final_response(choice, choice.end)

    def mark_last_batch(self) -> None:
        self._sent_counts = len(self._output), self._event_count

    def encode_error(self, error: RequestError, status: int) -> list[Event]:
        if self._sent_counts:
            item_count, self._event_count = self._sent_counts
            self._output = self._output[:item_count]
        (body,) = super().encode_error(error, status)
        fields = {"code": "server_error", "message": str(error)}
        failed = self._response | {"status": "failed", "error": fields, "output": self._output}
        events = [body["error"] | body | {"type": "error"}]
        return self._number_events([*events, {"type": "response.failed", "response": failed}])

    def _encode_segment(self, segment: Segment, choice: ChoiceState) -> list[Event]:
        events: list[Event] = []
        match segment:
            case TextSegment() if segment.text:
                logprobs = []
                if self._formatter:
                    logprobs = self._formatter.format_tokens(segment.token_ids, segment.logprobs)
                events = self._encode_text("output_text", segment.text, logprobs)
            case ReasoningSegment() if segment.text:
                events = self._encode_text("reasoning_text", segment.text, [])
            case ToolCallSegment():
                events = self._encode_call(segment)
            case ChoiceStart():
                types = ("response.created", "response.in_progress")
                events = [{"type": event_type, "response": self._response} for event_type in types]
            case ChoiceEnd():
                events = self._encode_end(segment, choice)
        return self._number_events(events)

    def _encode_text(self, part_type: str, text: str, logprobs: list[Event]) -> list[Event]:
        events = []
        if not isinstance(self._item, _TextItem) or self._item.part_type != part_type:
            events = self._close_item()
            self._item = _TextItem(part_type, len(self._output))
            events += self._item.open()
        events.append(self._item.append_text(text, logprobs))
        return events

    def _encode_call(self, call: ToolCallSegment) -> list[Event]:
        events = []
        if call.name is not None:
            events = self._close_item()
            self._item = _CallItem(call, len(self._output), self._tools)
            events += self._item.open()
        if call.arguments and isinstance(self._item, _CallItem):
            events += self._item.append_arguments(call.arguments)
        return events

    def _encode_end(self, end: ChoiceEnd, choice: ChoiceState) -> list[Event]:
        is_truncated = end.has_truncated_call and isinstance(self._item, _CallItem)
        is_incomplete = is_truncated or end.finish_reason == DENIED
        events = self._close_item("incomplete" if is_incomplete else "completed")
        events += self._encode_denial_text()
        self.carrier = self._build_final_response(choice, end)
        # As in vLLM, text that ran out of tokens ends in `response.completed`, for which SDKs wait.
        is_cut = end.finish_reason == DENIED or end.has_truncated_call
        status = self.carrier["status"] if is_cut else "completed"
        return [*events, {"type": f"response.{status}", "response": self.carrier}]

    def _encode_denial_text(self) -> list[Event]:
        if not self._denial_text:
            return []
        part_type = "refusal" if self._options.has_format else "output_text"
        return self._encode_text(part_type, self._denial_text, []) + self._close_item()

    def _close_item(self, status: str = "completed") -> list[Event]:
        if not self._item:
            return []
        events, self._item = self._item.close(status), None
        self._output.append(events[-1]["item"])
        return events

    def _build_final_response(self, choice: ChoiceState, end: ChoiceEnd) -> Event:
        details: Event | None = None
        if end.finish_reason == DENIED:
            details = None if self._denial_text else {"reason": "content_filter"}
        elif end.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
        elif end.has_truncated_call:
            details = {"reason": None}
        start = choice.start
        return self._response | {
            "status": "incomplete" if details else "completed",
            "incomplete_details": details,
            "output": self._output,
            "usage": {
                "input_tokens": start.prompt_token_count,
                "input_tokens_details": {
                    "cached_tokens": start.cached_token_count or 0,
                    "cache_write_tokens": start.cache_creation_token_count or 0,
                    "input_tokens_per_turn": [],
                    "cached_tokens_per_turn": [],
                },
                "output_tokens": choice.token_count,
                "output_tokens_details": {
                    "reasoning_tokens": choice.count_reasoning_tokens(),
                    "tool_output_tokens": 0,
                    "output_tokens_per_turn": [],
                    "tool_output_tokens_per_turn": [],
                },
                "total_tokens": start.prompt_token_count + choice.token_count,
            },
        }

    def _number_events(self, events: list[Event]) -> list[Event]:
        for event in events:
            event["sequence_number"] = self._event_count
            self._event_count += 1
        return events


def _build_items(
    reasoning: str | None, text: str | None, calls: Iterable[ToolCallSegment], tools: Any
) -> list[Event]:
    functions = [FunctionCall(id=c.call_id, name=c.name, arguments=c.arguments) for c in calls]
    return _dump_models(build_response_output_items(reasoning, text, functions, tools=tools))


def _dump_models(models: Iterable[Any]) -> list[Event]:
    dumped = []
    for model in models:
        # A free-text tool's input is decoded from JSON, which may escape a lone surrogate.
        for part in (model, getattr(model, "item", None)):
            for name in vars(part).keys() & {"input", "delta"} if part else ():
                setattr(part, name, replace_surrogates(getattr(part, name)))
        dumped.append(msgspec.json.decode(model.model_dump_json(by_alias=True)))
    return dumped


def _remove_bytes(entry: Event) -> Event:
    """A delta's log-probabilities have no `bytes`."""
    fields = {"token": entry["token"], "logprob": entry["logprob"]}
    if "top_logprobs" in entry:
        fields["top_logprobs"] = [_remove_bytes(top) for top in entry["top_logprobs"]]
    return fields
