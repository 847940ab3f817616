"""Matching several patterns at once. A stream gives the same matches as its whole text."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from pydantic import JsonValue

from logitgate.server.config.patterns import PatternConfig
from logitgate.server.errors import build_missing_extra_error
from logitgate.server.policy.patterns.matches import (
    CONTEXT_LENGTH,
    PatternMatch,
    Span,
    apply_masks,
    merge_matches,
)

if TYPE_CHECKING:
    from logitgate.server.policy.patterns.compiled import CompiledPattern

_SURROGATE = re.compile("[\ud800-\udfff]")
_RESCAN_RATIO = 64
"""Undecided text is scanned again once it has grown by 1/64, which keeps the work linear."""


class PatternSet:
    """The patterns that read one text. Each is matched independently of the others."""

    def __init__(self, configs: Sequence[PatternConfig]) -> None:
        try:
            from logitgate.server.policy.patterns import compiled
        except ModuleNotFoundError as error:
            raise build_missing_extra_error("Matching a pattern", error) from error
        self.configs = configs
        self.patterns = [compiled.CompiledPattern(config) for config in configs]
        self.any_prefix_regex = compiled.compile_any_prefix(self.patterns)

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def find_matches(self, text: str, start: int = 0) -> list[PatternMatch]:
        """Return the matches from the offset `start` on. Those of two patterns may overlap."""
        text, matches = _replace_surrogates(text), []
        for pattern in self.patterns:
            candidates = (candidate.span() for candidate in pattern.regex.finditer(text, start))
            matches += pattern.check_candidates(text, candidates)
        return matches

    def find_names(self, texts: Iterable[str]) -> list[str]:
        """Return the sorted names of the patterns that match any of `texts`."""
        return sorted({match.pattern.label for text in texts for match in self.find_matches(text)})

    def mask_text(self, text: str) -> str:
        return apply_masks(text, merge_matches(self.find_matches(text)))

    def mask_json(self, value: JsonValue) -> JsonValue:
        """Mask the keys, strings and numbers of `value`. A masked number becomes a string."""
        if isinstance(value, dict):
            return {self.mask_text(key): self.mask_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask_json(item) for item in value]
        text = value if isinstance(value, str) else json.dumps(value)
        masked_text = self.mask_text(text)
        return value if masked_text == text else masked_text


class StreamMatcher:
    """Matches a text that arrives in pieces, and keeps only what may still become a match."""

    def __init__(self, patterns: PatternSet) -> None:
        self._patterns, self._search = patterns, patterns.any_prefix_regex.search
        self._text = ""
        """Up to `CONTEXT_LENGTH` decided characters, and then the undecided ones."""
        self._context_length = self._next_scan_length = 0
        self.length = 0
        self.decided_length = 0
        """Every match that starts before this offset has been returned, and ends by it."""

    def add_text(self, piece: str) -> Sequence[PatternMatch]:
        """Return the matches that `piece` decides, with offsets into the whole stream."""
        self._text = text = self._text + piece
        self.length += len(piece)
        if self.length < self._next_scan_length:
            return ()
        # The common case takes one search. RE2's wrapper is fastest on bytes.
        subject = text.encode() if text.isascii() else _replace_surrogates(text)
        first = self._search(subject, self._context_length)  # type: ignore[type-var]
        start, stop = first.span() if first else (len(text), len(text))
        if stop == len(text):
            return self._advance(start, ())
        return self._advance(*self._find_decided_matches())

    def end_text(self, piece: str = "") -> Sequence[PatternMatch]:
        """Add the last `piece`, and return the remaining matches."""
        self._text += piece
        self.length += len(piece)
        matches = self._patterns.find_matches(self._text, self._context_length)
        return self._advance(len(self._text), matches)

    def _find_decided_matches(self) -> tuple[int, list[PatternMatch]]:
        """Return the last offset at which every pattern can resume, and the matches before it."""
        text = _replace_surrogates(self._text)
        cut = len(text)
        candidates: list[tuple[Span, CompiledPattern]] = []
        for pattern in self._patterns.patterns:
            *complete, undecided = pattern.find_partial_candidates(text, self._context_length)
            cut = min(cut, undecided[0])
            candidates += ((span, pattern) for span in complete)
        for start, stop in sorted((span for span, _ in candidates), reverse=True):
            if start < cut < stop:
                cut = start
        decided = [(span, pattern) for span, pattern in candidates if span[1] <= cut]
        return cut, [match for span, p in decided for match in p.check_candidates(text, [span])]

    def _advance(self, cut: int, matches: Sequence[PatternMatch]) -> Sequence[PatternMatch]:
        """Discard the text before the offset `cut`, and return `matches` in stream offsets."""
        base = self.length - len(self._text)
        self.decided_length = base + cut
        self._next_scan_length = self.length + (len(self._text) - cut) // _RESCAN_RATIO
        if cut > CONTEXT_LENGTH:
            self._text, cut = self._text[cut - CONTEXT_LENGTH :], CONTEXT_LENGTH
        self._context_length = cut
        return matches and [PatternMatch(base + m.start, base + m.stop, m.pattern) for m in matches]


def _replace_surrogates(text: str) -> str:
    """RE2 reads UTF-8, which cannot encode a lone surrogate."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
