"""OpenAI's Completions."""

from collections.abc import Sequence
from typing import Any

from logitgate.gate.protocol import wire
from logitgate.server.api.encoders.base import ChoiceState, EncoderOptions, Event
from logitgate.server.api.encoders.chunks import ChunkEncoder
from logitgate.server.api.encoders.logprobs import LogprobFormatter, format_prompt_logprobs
from logitgate.server.output.segments import (
    DENIED,
    ChoiceEnd,
    ChoiceStart,
    Logprobs,
    Segment,
    TextSegment,
)


class CompletionsEncoder(ChunkEncoder):
    path = wire.COMPLETIONS_PATH
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"

    def __init__(self, options: EncoderOptions, request: Any, prompt_texts: Sequence[str]) -> None:
        super().__init__(options, request)
        self._prompt_texts, self._echoes = prompt_texts, bool(request.echo)
        self._is_echo_only = self._echoes and request.max_tokens == 0
        self._text_offsets = [0] * options.choice_count
        self._formatter = None
        if request.logprobs is not None:
            returns_all = request.logprob_token_ids or request.logprobs == -1
            top_count = None if returns_all else request.logprobs + 1
            self._formatter = LogprobFormatter(options, top_count)

    def build_reply(self) -> Event:
        choices = [self._build_choice(choice, choice.end) for choice in self._choices if choice.end]
        return self._build_envelope(choices)

    def _build_choice(self, choice: ChoiceState, end: ChoiceEnd) -> Event:
        start, text = choice.start, choice.join_text() or ""
        output = TextSegment(end.choice_index, choice.token_ids, choice.logprobs, text=text)
        fields = self._build_fields(end.choice_index, start, output if start.prompt else None)
        fields["prompt_logprobs"] = format_prompt_logprobs(start.prompt_logprobs)
        return fields | {"routed_experts": None} | self._end_choice(choice, end)

    def _encode_segment(self, segment: Segment, choice: ChoiceState) -> list[Event]:
        index = segment.choice_index
        match segment:
            case TextSegment():
                fields = self._build_fields(index, None, segment)
            case ChoiceStart() if segment.prompt and (self._echoes or self._includes_token_ids):
                fields = self._build_fields(index, segment, TextSegment(index))
            case ChoiceEnd():
                fields = self._build_fields(index, None, None) | self._end_choice(choice, segment)
                return self._build_last_chunks(fields, choice)
            case _:
                return []
        if fields["text"] or self._formatter or self._includes_token_ids:
            return [self._build_chunk(fields, choice)]
        return []

    def _build_fields(
        self, index: int, start: ChoiceStart | None, output: TextSegment | None
    ) -> Event:
        """Return a choice's fields, with the prompt of `start` where the request asks for it."""
        fields: Event = {"index": index, "text": "", "logprobs": None, "finish_reason": None}
        fields |= {"stop_reason": None, "prompt_token_ids": None, "token_ids": None}
        if output is None:
            return fields
        token_ids: list[int] = []
        logprobs: list[Logprobs | None] = []
        if start and start.prompt and self._echoes:
            prompt_text = self._prompt_texts[index // self._options.choices_per_prompt]
            fields["text"] = "" if self._includes_token_ids else prompt_text
            token_ids += start.prompt
            logprobs += start.prompt_logprobs or ()
        if not self._is_echo_only:
            fields["text"] += output.text
            token_ids += output.token_ids
            logprobs += output.logprobs
        if self._formatter:
            columns = self._formatter.format_columns(token_ids, logprobs, self._text_offsets[index])
            self._text_offsets[index] += sum(map(len, columns["tokens"]))
            fields["logprobs"] = columns
        if self._includes_token_ids:
            fields["token_ids"] = output.token_ids
        if start and (self._includes_token_ids or (self._echoes and self._options.stream)):
            fields["prompt_token_ids"] = start.prompt
        return fields

    def _end_choice(self, choice: ChoiceState, end: ChoiceEnd) -> Event:
        if end.finish_reason != DENIED:
            return {"finish_reason": end.finish_reason, "stop_reason": end.stop_reason}
        text = "" if self._options.has_format else self._append_denial_text(choice)
        return {"text": text, "finish_reason": "stop" if text else "content_filter"}

    def _build_cache_details(self) -> Event | None:
        details = super()._build_cache_details()
        return details and details | {"created_cache_tokens": None}
