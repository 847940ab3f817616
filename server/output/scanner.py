"""Find the token at which a tool call begins.

vLLM's parsers give no token offsets, and its text lags behind the tokens where a request has stop
strings. Token ids and log-probabilities are released with the text, so the tokens are decoded here.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from logitgate.gate.screen.sentences import split_pseudo_tokens
from logitgate.server.output.syntax import ToolCallSyntax

if TYPE_CHECKING:
    from logitgate.gate.chat import ChatTokenizer


class TokenScanner:
    """Decodes one choice's tokens, and counts those that hold no part of a tool call."""

    def __init__(
        self, tokenizer: ChatTokenizer, syntax: ToolCallSyntax | None, prefill: str
    ) -> None:
        self._decode, self._marker_ids = tokenizer.create_stream_decoder(), tokenizer.marker_ids
        self._syntax = syntax
        self._pieces: list[str] = []
        """The text of each token that has been decoded."""
        self._partial_marker = ""
        self._length = 0
        self._prefill = list(split_pseudo_tokens(prefill))
        self._screened_count = 0
        self.in_call = False
        self.prose_token_count = self.prose_length = 0
        """How many tokens, and how many of their characters, come before any call."""
        self._find_marker(prefill)

    def scan_tokens(self, token_ids: Sequence[int]) -> None:
        """`token_ids` are all of the choice's so far. Those inside a call are not decoded."""
        while len(self._pieces) < len(token_ids) and not self.in_call:
            piece = self._decode(token_ids[len(self._pieces)])
            self._pieces.append(piece or "")
            if piece is None:
                # The token ends inside a character, which may begin a marker.
                continue
            self._length += len(piece)
            self._find_marker(piece)
            if not self._partial_marker and not self.in_call:
                self.prose_token_count, self.prose_length = len(self._pieces), self._length

    def take_prose(self, token_ids: Sequence[int]) -> list[str]:
        """Return the input for answer screens that is new since the last call of this method."""
        indices = range(self._screened_count, self.prose_token_count)
        pieces = self._get_screen_input(token_ids, indices)
        self._screened_count = self.prose_token_count
        # A line break ends the sentence, so that it can be released while the call is written.
        return [*pieces, "\n"] if self.in_call else pieces

    def take_remainder(self, token_ids: Sequence[int], call_texts: Iterable[str]) -> list[str]:
        """Return the rest of the input for answer screens, without the spans `call_texts`."""
        self._pieces += (self._decode(token) or "" for token in token_ids[len(self._pieces) :])
        pieces = self._pieces[self._screened_count :]
        text, stop = "".join(pieces), 0
        in_call = bytearray(len(text))
        for call_text in call_texts:
            if (start := text.find(call_text, stop)) >= 0:
                stop = start + len(call_text)
                in_call[start:stop] = b"\1" * len(call_text)
        spans = itertools.pairwise(itertools.accumulate(map(len, pieces), initial=0))
        indices = [
            index
            for index, (start, stop) in enumerate(spans, self._screened_count)
            if 0 in in_call[start:stop]
        ]
        return self._get_screen_input(token_ids, indices)

    def _get_screen_input(self, token_ids: Sequence[int], indices: Iterable[int]) -> list[str]:
        pieces, self._prefill = self._prefill, []
        for index in indices:
            pieces.append("\n" if token_ids[index] in self._marker_ids else self._pieces[index])
        return pieces

    def _find_marker(self, piece: str) -> None:
        if self._syntax:
            text = self._partial_marker + piece
            offset, self.in_call = self._syntax.find_call(text)
            self._partial_marker = text[offset:]
