"""Checks that a prompt fits a host's context, and keeps long texts off the event loop."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass

from logitgate.gate.protocol.errors import ContextExceededError

MAX_INLINE_CHARACTERS = 4096


def is_short_text(character_count: int) -> bool:
    return character_count < MAX_INLINE_CHARACTERS


async def offload_if_large[T](character_count: int, function: Callable[[], T]) -> T:
    """Call `function`, in a thread if its text has `MAX_INLINE_CHARACTERS` or more."""
    return function() if is_short_text(character_count) else await asyncio.to_thread(function)


@dataclass(frozen=True)
class ContextLimit:
    """A host's context length, with checks that raise `ContextExceededError`."""

    max_tokens: int
    max_token_length: int
    """The length of the longest token, in characters."""

    async def tokenize_text[T](self, character_count: int, tokenize: Callable[[], T]) -> T:
        self.check_text_length(character_count)
        return await offload_if_large(character_count, tokenize)

    def check_text_length(self, character_count: int) -> None:
        if character_count > self.max_tokens * self.max_token_length:
            min_token_count = math.ceil(character_count / self.max_token_length)
            raise ContextExceededError(
                f"has {character_count} characters", min_token_count, self.max_tokens
            )

    def check_prompt_length(self, prompt: list[int], output_token_count: int) -> None:
        token_count = len(prompt) + output_token_count
        if token_count > self.max_tokens:
            description = f"has {len(prompt)} tokens, with {output_token_count} to be generated"
            raise ContextExceededError(description, token_count, self.max_tokens)
