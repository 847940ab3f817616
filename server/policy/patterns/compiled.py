"""Compiling patterns with RE2, which needs the libraries of the `rules` extra."""

from collections.abc import Generator, Iterable, Iterator, Sequence

from logitgate.server.config.patterns import PatternConfig
from logitgate.server.errors import ConfigError
from logitgate.server.policy.patterns.detectors import build_detector
from logitgate.server.policy.patterns.matches import PatternMatch, Span, merge_matches
from logitgate.server.policy.patterns.regex import Regex, build_partial_source, compile_regex

_MAX_PREFIX_SCAN_LENGTH = 512


class CompiledPattern:
    """One entry of `patterns`, ready to match."""

    def __init__(self, config: PatternConfig) -> None:
        self.config = config
        try:
            self.detector = build_detector(config)
            self.regex = compile_regex(self.detector.source)
            if self.regex.search(""):
                raise ValueError("its regex matches the empty string")
            self._partial_regex = compile_regex(build_partial_source(self.detector.source))
            prefix_source = self.detector.prefix_source or self.detector.source
            self.prefix_regex = compile_regex(build_partial_source(prefix_source))
        except ValueError as error:
            raise ConfigError(f'the pattern "{config.label}" is invalid: {error}') from error

    def find_partial_candidates(self, text: str, start: int) -> Iterator[Span]:
        """Yield the candidates from the offset `start` on. The last reaches the end of `text`."""
        if len(text) - start > _MAX_PREFIX_SCAN_LENGTH:
            spans = (match.span() for match in self._partial_regex.finditer(text, start))
        else:
            spans = self._match_at_prefixes(text, start)
        exact_spans = (match.span() for match in self.regex.finditer(text, start))
        for span in spans:
            # In a repeated group that can be empty, RE2 may prefer another end for `regex`.
            if span[1] == len(text) or span != next(exact_spans, None):
                yield span[0], len(text)
                return
            yield span

    def _match_at_prefixes(self, text: str, start: int) -> Generator[Span]:
        """Equivalent to `finditer`, with few automaton states but quadratic in the worst case."""
        while prefix := self.prefix_regex.search(text, start):
            start = prefix.start() + 1
            if candidate := self._partial_regex.match(text, prefix.start()):
                yield candidate.span()
                start = max(start, candidate.end())

    def check_candidates(self, text: str, candidates: Iterable[Span]) -> list[PatternMatch]:
        spans = [
            span
            for start, stop in candidates
            if start < stop
            for span in self.detector.find_values(text, start, stop)
        ]
        return merge_matches(PatternMatch(start, stop, self.config) for start, stop in spans)


def compile_any_prefix(patterns: Sequence[CompiledPattern]) -> Regex:
    """Return a regex that finds where a match of any of `patterns` may start."""
    try:
        return compile_regex("|".join(pattern.prefix_regex.pattern for pattern in patterns))
    except ValueError as error:
        raise ConfigError(f"the patterns cannot be compiled together: {error}") from error
