"""The matches of patterns, and how they are merged and masked."""

from collections.abc import Iterable
from typing import NamedTuple

from logitgate.server.config.patterns import PatternConfig

type Span = tuple[int, int]

CONTEXT_LENGTH = 32
"""How many characters before a candidate its check may read."""


class PatternMatch(NamedTuple):
    """One value in a text."""

    start: int
    stop: int
    pattern: PatternConfig


def merge_matches(matches: Iterable[PatternMatch]) -> list[PatternMatch]:
    """Sort `matches`, and join those that overlap under the name of the first and longest."""
    merged: list[PatternMatch] = []
    for match in sorted(matches, key=lambda match: (match.start, -match.stop)):
        if merged and match.start < merged[-1].stop:
            merged[-1] = merged[-1]._replace(stop=max(match.stop, merged[-1].stop))
        else:
            merged.append(match)
    return merged


def apply_masks(text: str, matches: Iterable[PatternMatch], offset: int = 0) -> str:
    """Mask the merged `matches` in `text`, which is the piece of a stream that starts at `offset`.

    The piece in which a match starts gets its mask, and later pieces lose their part of it.
    """
    pieces: list[str] = []
    position = 0
    for start, stop, pattern in matches:
        if start >= offset:
            pieces += text[position : start - offset], f"[{pattern.label}]"
        position = stop - offset
    return "".join(pieces) + text[position:]
