"""What OpenAI's chat and completions share: the envelope, the usage and the last chunks."""

from typing import Any, ClassVar

from logitgate.server.api.encoders.base import (
    ChoiceState,
    EncoderOptions,
    Event,
    ResponseEncoder,
    TokenEvent,
)


class ChunkEncoder(ResponseEncoder):
    """The base of the two encoders whose streams are chunks with `choices`."""

    terminator = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, options: EncoderOptions, request: Any) -> None:
        """`request` is vLLM's model of it."""
        super().__init__(options)
        stream_options = request.stream_options
        self._includes_usage = bool(stream_options and stream_options.include_usage)
        self._repeats_usage = self._includes_usage and bool(stream_options.continuous_usage_stats)
        self._includes_token_ids = bool(request.return_token_ids) and not options.hides_tokens
        self._envelope = {
            "id": f"{self.id_prefix}-{options.request_id}",
            "object": self.chunk_object if options.stream else self.reply_object,
            "created": self._created,
            "model": options.model,
        }

    def get_event_name(self, event: Event) -> None:
        return None

    def _build_chunk(self, fields: Event, choice: ChoiceState) -> Event:
        chunk = (dict if fields["logprobs"] else TokenEvent)(self._envelope, choices=[fields])
        if self._repeats_usage:
            chunk["usage"] = self._build_usage(choice.start.prompt_token_count, [choice])
        return chunk

    def _build_last_chunks(self, fields: Event, choice: ChoiceState) -> list[Event]:
        """Return the chunk that ends `choice`, and the usage if no choice is left."""
        self.carrier = chunk = self._build_chunk(fields, choice)
        fingerprint = {"system_fingerprint": self._options.fingerprint}
        if not self._includes_usage:
            chunk |= fingerprint
        if not (self._includes_usage and self._has_ended):
            return [chunk]
        usage = self._build_usage(self._prompt_token_count, self._choices)
        if details := self._build_cache_details():
            usage["prompt_tokens_details"] = {k: v for k, v in details.items() if v is not None}
        return [chunk, self._envelope | {"choices": [], "usage": usage} | fingerprint]

    def _build_envelope(self, choices: list[Event]) -> Event:
        """Return a whole reply with `choices`."""
        usage = self._build_usage(self._prompt_token_count, self._choices)
        usage["prompt_tokens_details"] = self._build_cache_details()
        usage.setdefault("completion_tokens_details", None)
        return self._envelope | {
            "choices": choices,
            "service_tier": None,
            "system_fingerprint": self._options.fingerprint,
            "usage": usage,
            "kv_transfer_params": None,
            "ec_transfer_params": None,
            "metrics": None,
        }

    def _build_usage(self, prompt_token_count: int, choices: list[ChoiceState]) -> Event:
        token_count = sum(choice.token_count for choice in choices)
        usage: Event = {
            "prompt_tokens": prompt_token_count,
            "total_tokens": prompt_token_count + token_count,
            "completion_tokens": token_count,
        }
        if self._options.reports_reasoning:
            count = sum(choice.count_reasoning_tokens() for choice in choices)
            usage["completion_tokens_details"] = {"reasoning_tokens": count}
        return usage

    def _build_cache_details(self) -> Event | None:
        start = self._choices[0].start
        if not self._options.reports_cache or start.cached_token_count is None:
            return None
        return {
            "cached_tokens": start.cached_token_count,
            "created_cache_tokens": start.cache_creation_token_count,
            "multimodal_tokens": None,
        }
