"""Limits on sampling parameters, past which a request could stall or kill an engine."""

from collections.abc import Iterator
from typing import Any

import msgspec

from logitgate.gate.protocol.errors import RequestError
from logitgate.gate.protocol.wire import MAX_TEMPERATURE
from logitgate.server.api.grammar_limits import check_grammar

MAX_CHOICES = 16
MAX_SEQUENCES = 128
MAX_BAD_WORDS_BYTES = 400
MAX_LOGPROBS = 32_768
_MAX_ENTRIES = {
    "logit_bias": 1024,
    "allowed_token_ids": 1024,
    "stop_token_ids": 64,
    "bad_words": 32,
}
_MAX_INT32 = 2**31 - 1
_MAX_VALUES = {
    "n": MAX_CHOICES,
    "temperature": MAX_TEMPERATURE,
    "top_k": _MAX_INT32,
    "thinking_token_budget": _MAX_INT32,
    "stream_interval": _MAX_INT32,
}


def is_steered(params: Any) -> bool:
    """Whether the caller's own mask or bias may change the first token."""
    masks = (params.structured_outputs, params.allowed_token_ids, params.bad_words)
    return (
        any((*masks, params.logit_bias, params.min_tokens))
        or params.repetition_penalty != 1
        or params.thinking_token_budget is not None
    )


def check_sampling_params(params: Any, prompt_count: int, vocabulary_size: int) -> None:
    """Raise `RequestError` if vLLM's `SamplingParams` exceed a limit.

    Checking a new grammar can take a few tenths of a second. Where `is_steered(params)`, call this
    off the event loop.
    """
    if violations := list(_iter_violations(params, prompt_count, vocabulary_size)):
        raise RequestError("invalid_request", f"{'; '.join(violations)}.")
    _check_integer_widths(params)
    if params.structured_outputs:
        check_grammar(params.structured_outputs)


def _iter_violations(params: Any, prompt_count: int, vocabulary_size: int) -> Iterator[str]:
    for name, max_value in _MAX_VALUES.items():
        if (getattr(params, name) or 0) > max_value:
            yield f"{name}: at most {max_value:,.0f}"
    for name, max_entries in _MAX_ENTRIES.items():
        if len(getattr(params, name) or ()) > max_entries:
            yield f"{name}: at most {max_entries} entries"
    if params.n * prompt_count > MAX_SEQUENCES:
        yield f"prompt: at most {MAX_SEQUENCES} prompts times n"
    if not -(2**63) <= (params.seed or 0) < 2**63:
        yield "seed: must fit 64 bits"
    if not 0.01 <= params.repetition_penalty <= 100:
        yield "repetition_penalty: from 0.01 to 100"
    if not all(0 <= token < vocabulary_size for token in params.stop_token_ids or ()):
        yield "stop_token_ids: not in the vocabulary"
    if len("".join(params.bad_words or ()).encode()) > MAX_BAD_WORDS_BYTES:
        yield f"bad_words: at most {MAX_BAD_WORDS_BYTES} bytes in all"
    # Together they can mask every token.
    if params.structured_outputs and (params.allowed_token_ids or params.bad_words):
        yield "structured output cannot be combined with allowed_token_ids or bad_words"


def _check_integer_widths(params: Any) -> None:
    """Reject an integer, at any depth, that MessagePack cannot carry to the engine."""
    if _fits_msgpack(params):
        return
    fields = msgspec.structs.asdict(params)
    names = ", ".join(name for name, value in fields.items() if not _fits_msgpack(value))
    raise RequestError("invalid_request", f"{names}: every integer must fit 64 bits.")


def _fits_msgpack(value: Any) -> bool:
    try:
        msgspec.msgpack.encode(value)
    except OverflowError:
        return False
    return True


def fit_logprobs(params: Any, prompts: list[list[int]]) -> None:
    """Lower `params.max_tokens` so that the reply has at most `MAX_LOGPROBS` log-probabilities.

    Raise `RequestError` if those of `prompts` leave too few.
    """
    budget = MAX_LOGPROBS // params.n
    if params.prompt_logprobs is not None:
        budget -= sum(map(len, prompts)) * _count_logprobs_per_token(params.prompt_logprobs)
    if params.num_logprobs is not None:
        budget //= len(prompts) * _count_logprobs_per_token(params.num_logprobs)
        params.max_tokens = min(params.max_tokens, budget)
    if budget < max(1, params.min_tokens):
        message = f"logprobs: a reply may hold {MAX_LOGPROBS:,}, those of the prompt included."
        raise RequestError("invalid_request", message)


def _count_logprobs_per_token(alternative_count: int) -> int:
    """An `alternative_count` of -1 requests the whole vocabulary."""
    return 1 + (alternative_count if alternative_count >= 0 else MAX_LOGPROBS)
