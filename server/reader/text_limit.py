"""Bounds the text that one request gives the reader, and tokenizes it off the event loop."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from logitgate.gate.protocol.errors import RequestError
from logitgate.server.engine.context import offload_if_large

if TYPE_CHECKING:
    from logitgate.gate.screen.windows import ScreenTokenizer


@dataclass(frozen=True)
class TextLimit:
    """The size of the texts of one read. More is refused, and never truncated."""

    max_bytes: int
    """In UTF-8. A character that NFKC expands counts as its expansion."""
    max_tokens: int

    async def encode_texts(
        self, tokenizer: "ScreenTokenizer", texts: Sequence[str]
    ) -> list[list[int]]:
        """Return the tokens of each of `texts`, or raise `context_exceeded`."""
        character_count = sum(map(len, texts))
        _check_count(character_count, self.max_bytes, "bytes")
        byte_count = await offload_if_large(character_count, lambda: _count_bytes("".join(texts)))
        _check_count(byte_count, self.max_bytes, "bytes")
        token_lists = await offload_if_large(
            byte_count, lambda: list(map(tokenizer.encode_text, texts))
        )
        _check_count(sum(map(len, token_lists)), self.max_tokens, "tokens")
        return token_lists


def _count_bytes(text: str) -> int:
    """NFKC can turn one character into 18, so its result is measured without being built."""
    if text.isascii():
        return len(text)
    byte_count = 0
    for character, count in Counter(text).items():
        forms = character, unicodedata.normalize("NFKC", character)
        byte_count += count * max(len(form.encode(errors="replace")) for form in forms)
    return byte_count


def _check_count(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise RequestError(
            "context_exceeded",
            f"A screen reads {limit:,} {unit} of new text in one request, and this has "
            f"{count:,} or more. Send less.",
        )
