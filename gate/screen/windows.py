"""Turns a text into the reader's prompts: windows of tokens at fixed offsets from its start."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, pre_tokenizers

from logitgate.gate.screen.normalization import normalize_text
from logitgate.gate.screen.token_screen import WINDOW_TOKENS

PROMPT_PREFIX = "user:"
"""A model's first position has an atypical state, so no token of the text may be there."""
CONTEXT_TOKENS = 24
"""The number of earlier tokens that a window reads again, and does not score."""
_SYMBOL = r" ?(?!'\p{L})[^\p{L}\p{M}\p{N} ]"


class Window(NamedTuple):
    """One prompt for the reader. The screen scores the states from `start` on."""

    token_ids: list[int]
    start: int


class ScreenTokenizer:
    """Tokenizes so that the tokens of a text are a prefix of those of any continuation.

    Only letters or digits that are joined to the last word can change a token, with that word.
    """

    def __init__(self, tokenizer_file: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(tokenizer_file))
        self._tokenizer.encode_special_tokens = True
        # Otherwise "?" and a "," that is appended to it would become one token.
        split_symbols = pre_tokenizers.Split(Regex(_SYMBOL), "isolated")
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [split_symbols, self._tokenizer.pre_tokenizer]
        )
        self._prefix_ids = self._encode_normalized(PROMPT_PREFIX)

    def encode_text(self, text: str) -> list[int]:
        """Return the tokens of `text` after normalization. Invisible or blank text has none."""
        normalized = normalize_text(text)
        return self._encode_normalized(f" {normalized}") if normalized else []

    def split_windows(self, token_ids: Sequence[int], start: int = 0) -> list[Window]:
        """Return windows that together score each token of `token_ids[start:]` once."""
        windows = []
        for offset in range(start, len(token_ids), WINDOW_TOKENS):
            context_ids = token_ids[max(offset - CONTEXT_TOKENS, 0) : offset]
            unscored_ids = [*self._prefix_ids, *context_ids]
            scored_ids = token_ids[offset : offset + WINDOW_TOKENS]
            windows.append(Window([*unscored_ids, *scored_ids], len(unscored_ids)))
        return windows

    def _encode_normalized(self, text: str) -> list[int]:
        # The batch method releases the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return list(encoding.ids)
