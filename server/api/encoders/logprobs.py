"""Log-probabilities in the formats of OpenAI's APIs."""

import itertools
from collections.abc import Sequence

from logitgate.server.api.encoders.base import EncoderOptions, Event
from logitgate.server.engine.messages import TokenLogprob
from logitgate.server.output.segments import Logprobs

MIN_LOGPROB = -9999.0
"""JSON has no negative infinity."""


class LogprobFormatter:
    """Formats each token with its first `top_count` alternatives, or with all if that is None."""

    def __init__(self, options: EncoderOptions, top_count: int | None) -> None:
        self._options, self._top_count = options, top_count

    def format_tokens(self, token_ids: Sequence[int], logprobs: Sequence[Logprobs]) -> list[Event]:
        """Return the entries of chat and Responses."""
        entries = []
        for token_id, alternatives in zip(token_ids, logprobs, strict=True):
            sampled = alternatives[token_id]
            entry = self._format_entry(token_id, sampled)
            if sampled.decoded_token is not None:
                entry["bytes"] = list(sampled.decoded_token.encode())
            top = itertools.islice(alternatives.items(), self._top_count)
            entries.append(entry | {"top_logprobs": [self._format_entry(*item) for item in top]})
        return entries

    def format_columns(
        self, token_ids: Sequence[int], logprobs: Sequence[Logprobs | None], text_offset: int
    ) -> Event:
        """Return the object of completions. A prompt's first token has no log-probability."""
        columns: Event = {"text_offset": [], "token_logprobs": [], "tokens": [], "top_logprobs": []}
        for token_id, alternatives in zip(token_ids, logprobs, strict=True):
            sampled = alternatives[token_id] if alternatives else None
            text = self._get_token_text(token_id, sampled)
            columns["text_offset"].append(text_offset)
            columns["token_logprobs"].append(sampled and _clamp_logprob(sampled))
            columns["tokens"].append(text)
            columns["top_logprobs"].append(alternatives and self._format_top(alternatives))
            text_offset += len(text)
        return columns

    def _format_top(self, alternatives: Logprobs) -> dict[str, float]:
        top = itertools.islice(alternatives.items(), self._top_count)
        return {self._get_token_text(*item): _clamp_logprob(item[1]) for item in top}

    def _format_entry(self, token_id: int, logprob: TokenLogprob) -> Event:
        text = self._get_token_text(token_id, logprob)
        return {"token": text, "logprob": _clamp_logprob(logprob), "bytes": list(text.encode())}

    def _get_token_text(self, token_id: int, logprob: TokenLogprob | None) -> str:
        if self._options.tokens_as_ids:
            return f"token_id:{token_id}"
        if logprob and logprob.decoded_token is not None:
            return logprob.decoded_token
        return self._options.decode_tokens([token_id])


def format_prompt_logprobs(logprobs: Sequence[Logprobs | None] | None) -> list[Event | None] | None:
    """Return vLLM's own field `prompt_logprobs`."""
    if logprobs is None:
        return None
    return [_format_ranks(alternatives) if alternatives else None for alternatives in logprobs]


def _format_ranks(alternatives: Logprobs) -> Event:
    return {
        str(token_id): {
            "logprob": _clamp_logprob(logprob),
            "rank": logprob.rank,
            "decoded_token": logprob.decoded_token,
        }
        for token_id, logprob in alternatives.items()
    }


def _clamp_logprob(logprob: TokenLogprob) -> float:
    return logprob.logprob if logprob.logprob > MIN_LOGPROB else MIN_LOGPROB
