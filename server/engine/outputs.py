"""Patches that shorten vLLM's output processing, which runs on the server's event loop."""

import asyncio
import time
from functools import cache
from typing import Any

import msgspec
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens
from vllm.v1.engine import logprobs
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

MAX_BLOCKING_SECONDS = 0.005
LONG_PROMPT_TOKENS, PROMPT_SUFFIX_TOKENS = 256, 32


def limit_output_blocking(engine_core: Any) -> None:
    """Yield to the event loop every `MAX_BLOCKING_SECONDS` while vLLM processes a backlog."""
    get_output = engine_core.get_output_async
    last_yield_time = time.monotonic()

    async def get_output_fairly() -> Any:
        nonlocal last_yield_time
        if engine_core.outputs_queue.empty():
            outputs = await get_output()
        elif time.monotonic() - last_yield_time < MAX_BLOCKING_SECONDS:
            return await get_output()
        else:
            await asyncio.sleep(0)
            outputs = await get_output()
        last_yield_time = time.monotonic()
        return outputs

    engine_core.get_output_async = get_output_fairly


def cache_token_texts() -> None:
    """Cache each token's text, which vLLM would decode again for every log-probability."""

    @cache
    def decode_token(tokenizer: Any, token_id: int) -> str:
        return str(convert_ids_list_to_tokens(tokenizer, [token_id])[0])

    def decode_tokens(tokenizer: Any, token_ids: list[int]) -> list[str]:
        return [decode_token(tokenizer, token_id) for token_id in token_ids]

    logprobs.convert_ids_list_to_tokens = decode_tokens


def shorten_detokenizer_prompts() -> None:
    """Prime the detokenizer with a prompt's suffix. vLLM would decode the whole prompt twice."""
    original = IncrementalDetokenizer.from_new_request

    def create_detokenizer(tokenizer: Any, request: Any) -> Any:
        if tokenizer is not None and len(request.prompt_token_ids) > LONG_PROMPT_TOKENS:
            suffix = request.prompt_token_ids[-PROMPT_SUFFIX_TOKENS:]
            text = tokenizer.decode(suffix, skip_special_tokens=True)
            # A suffix that is empty or splits a character could change the first token's text.
            if text and "\ufffd" not in text:
                request = msgspec.structs.replace(request, prompt_token_ids=suffix)
        return original(tokenizer, request)

    IncrementalDetokenizer.from_new_request = staticmethod(create_detokenizer)
