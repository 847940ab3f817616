"""OpenAI's Chat Completions."""

from collections.abc import Sequence
from typing import Any

from logitgate.gate.protocol import wire
from logitgate.server.api.encoders.base import (
    ChoiceState,
    EncoderOptions,
    Event,
    has_complete_calls,
)
from logitgate.server.api.encoders.chunks import ChunkEncoder
from logitgate.server.api.encoders.logprobs import LogprobFormatter, format_prompt_logprobs
from logitgate.server.output.segments import (
    DENIED,
    ChoiceEnd,
    ChoiceStart,
    ReasoningSegment,
    Segment,
    TextSegment,
    ToolCallSegment,
)

_UNUSED_MESSAGE_FIELDS = dict.fromkeys(["refusal", "annotations", "audio", "function_call"])


class ChatEncoder(ChunkEncoder):
    path = wire.CHAT_PATH
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, options: EncoderOptions, request: Any, role: str, echo_texts: Sequence[str]
    ) -> None:
        super().__init__(options, request)
        self._role, self._echo_texts = role, echo_texts
        self._includes_prompt = bool(request.return_token_ids)
        self._is_call_forced = request.tool_choice not in (None, "auto", "none")
        self._is_call_named = self._is_call_forced and request.tool_choice != "required"
        self._formatter = None
        if request.logprobs and not options.hides_tokens:
            returns_all = request.logprob_token_ids or request.top_logprobs == -1
            top_count = None if returns_all else request.top_logprobs or 0
            self._formatter = LogprobFormatter(options, top_count)

    def build_reply(self) -> Event:
        start = self._choices[0].start
        choices = [self._build_choice(choice, choice.end) for choice in self._choices if choice.end]
        return self._build_envelope(choices) | {
            "prompt_logprobs": format_prompt_logprobs(start.prompt_logprobs),
            "prompt_token_ids": start.prompt if self._includes_prompt else None,
            "prompt_text": None,
        }

    @property
    def _echo_text(self) -> str:
        return "".join(self._echo_texts)

    def _build_choice(self, choice: ChoiceState, end: ChoiceEnd) -> Event:
        content, is_denied = choice.join_text(), end.finish_reason == DENIED
        if self._is_call_forced or self._echo_text:
            content = self._echo_text + (content or "")
        message: Event = {"role": self._role, "content": content, **_UNUSED_MESSAGE_FIELDS}
        if calls := choice.calls:
            message["tool_calls"] = [_format_call(call) for call in calls]
        message["reasoning"] = choice.join_text(ReasoningSegment)
        if is_denied:
            message |= self._build_denial_delta(choice)
        tokens = Segment(end.choice_index, choice.token_ids, choice.logprobs)
        fields = self._build_fields(None if is_denied else tokens, end.choice_index)
        return fields | {"message": message, "routed_experts": None} | self._end_choice(choice, end)

    def _encode_segment(self, segment: Segment, choice: ChoiceState) -> list[Event]:
        index = segment.choice_index
        delta: Event = {}
        match segment:
            case TextSegment() if segment.text:
                delta = {"content": segment.text}
                if self._options.hides_tokens:
                    delta["reasoning"] = None
            case ReasoningSegment() if segment.text:
                delta = {"reasoning": segment.text}
            case ToolCallSegment():
                delta = {"tool_calls": [_format_call(segment) | {"index": segment.call_index}]}
            case ChoiceStart():
                return self._encode_start(segment, choice)
            case ChoiceEnd():
                if segment.finish_reason == DENIED:
                    delta = self._build_denial_delta(choice)
                fields = self._build_fields(None, index) | self._end_choice(choice, segment)
                return self._build_last_chunks(fields | {"delta": delta}, choice)
        if not delta and not (segment.token_ids and (self._formatter or self._includes_token_ids)):
            return []
        fields = self._build_fields(segment, index)
        fields["delta"] = delta
        return [self._build_chunk(fields, choice)]

    def _encode_start(self, start: ChoiceStart, choice: ChoiceState) -> list[Event]:
        fields = {"index": start.choice_index, "logprobs": None, "finish_reason": None}
        chunk = self._build_chunk(fields | {"delta": {"role": self._role, "content": ""}}, choice)
        chunk["prompt_token_ids"] = start.prompt if self._includes_prompt else None
        chunk["prompt_text"] = None
        if not (self._echo_text and start.prompt):
            return [chunk]
        return [chunk, self._build_chunk(fields | {"delta": {"content": self._echo_text}}, choice)]

    def _build_fields(self, tokens: Segment | None, index: int) -> Event:
        """Return a choice's fields, with the ids and log-probabilities of `tokens`."""
        fields: Event = {"index": index, "logprobs": None, "finish_reason": None, "token_ids": None}
        if tokens and self._formatter:
            entries = self._formatter.format_tokens(tokens.token_ids, tokens.logprobs)
            fields["logprobs"] = {"content": entries}
        if tokens and self._includes_token_ids:
            fields["token_ids"] = tokens.token_ids
        return fields

    def _end_choice(self, choice: ChoiceState, end: ChoiceEnd) -> Event:
        reason = end.finish_reason
        if reason == DENIED:
            reason = "stop" if self._denial_text else "content_filter"
        elif has_complete_calls(choice, end) and not self._is_call_named:
            reason = "tool_calls"
        return {"finish_reason": reason, "stop_reason": end.stop_reason}

    def _build_denial_delta(self, choice: ChoiceState) -> Event:
        if self._denial_text and self._options.has_format:
            return {"content": None, "refusal": self._denial_text}
        return {"content": self._append_denial_text(choice)}


def _format_call(call: ToolCallSegment) -> Event:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.call_id, "type": "function", "function": function}
