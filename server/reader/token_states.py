"""Answers `POST /token-states`, from which screens are trained."""

import asyncio
import base64
import itertools
from collections.abc import Iterable, Sequence

from logitgate.gate.errors import LogitgateError
from logitgate.gate.protocol import wire
from logitgate.gate.protocol.errors import RequestError
from logitgate.server.reader.reader import Reader
from logitgate.server.reader.text_limit import TextLimit

MAX_START_WAIT_SECONDS = 120
"""Below the client's default timeout, so that a slow download gives an error that it retries."""
_TEXT_LIMIT = TextLimit(wire.MAX_TOKEN_STATES_BYTES, wire.MAX_TOKEN_STATES_TOKENS)


async def read_token_states(
    reader: Reader, texts: Sequence[Sequence[str]], caller_id: str, request_timeout: float
) -> wire.TokenStatesResponse:
    await _wait_for_reader(reader, min(MAX_START_WAIT_SECONDS, request_timeout / 2))
    tokenizer = reader.model.tokenizer
    part_tokens = await _TEXT_LIMIT.encode_texts(tokenizer, _flatten_lists(texts))
    parts_by_text = _regroup_items(part_tokens, texts)
    windows_by_text = [tokenizer.split_windows(_flatten_lists(parts)) for parts in parts_by_text]
    window_states = await reader.map_windows(
        _flatten_lists(windows_by_text), caller_id, lambda states: states.astype("<f2").tobytes()
    )

    def encode_states() -> list[str]:
        states_by_text = _regroup_items(window_states, windows_by_text)
        return [base64.b64encode(b"".join(states)).decode() for states in states_by_text]

    return wire.TokenStatesResponse(
        binding=reader.model.binding,
        token_counts=[list(map(len, parts)) for parts in parts_by_text],
        states=await asyncio.to_thread(encode_states),
        width=reader.model.width,
    )


async def _wait_for_reader(reader: Reader, timeout: float) -> None:
    try:
        await asyncio.wait_for(reader.start_engine(), timeout)
    except TimeoutError:
        raise RequestError("not_ready", "The reader is still starting. Retry shortly.", 1) from None
    except LogitgateError as error:
        raise RequestError("internal_error", f"The reader did not start. {error}") from error


def _flatten_lists[T](groups: Iterable[Sequence[T]]) -> list[T]:
    return list(itertools.chain.from_iterable(groups))


def _regroup_items[T](items: list[T], groups: Iterable[Sequence[object]]) -> list[list[T]]:
    """Split `items` into lists with the lengths of `groups`."""
    remaining_items = iter(items)
    return [list(itertools.islice(remaining_items, len(group))) for group in groups]
