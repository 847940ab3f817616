"""Apply the answer patterns to one choice's segments, in every form that holds its text."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from logitgate.gate.chat import ChatTokenizer
from logitgate.server.output.segments import (
    ChoiceEnd,
    ChoiceStart,
    ReasoningSegment,
    Segment,
    TextSegment,
)
from logitgate.server.policy.patterns.matcher import PatternSet, StreamMatcher
from logitgate.server.policy.patterns.matches import PatternMatch, Span, apply_masks, merge_matches

_TEXT_KINDS = (TextSegment, ReasoningSegment)


@dataclass(frozen=True)
class MaskOptions:
    """Which tokens a reply shows. Matching them costs as much again as matching the text."""

    tokenizer: ChatTokenizer
    reveals_tokens: bool = True
    """Whether it has the ids or the log-probabilities of generated tokens."""
    reveals_prompt: bool = True
    """Whether it has those of the prompt."""


class TextMasker:
    """Takes the pieces of one text, and gives them back masked, in order, once they are decided."""

    def __init__(self, patterns: PatternSet, matches: list[PatternMatch]) -> None:
        """Every match is appended to `matches`."""
        self.matcher, self._matches = StreamMatcher(patterns), matches
        self._masks: deque[PatternMatch] = deque()
        self._taken_length = 0

    def add_piece(self, piece: str, is_last: bool = False) -> int:
        """Return the offset of the end of `piece`."""
        if matches := self.matcher.end_text(piece) if is_last else self.matcher.add_text(piece):
            self._matches += matches
            self._masks += merge_matches(matches)
        return self.matcher.length

    def take_piece(self, piece: str) -> str:
        start = self._taken_length
        self._taken_length += len(piece)
        masks = self._masks and piece and self.find_masks(start, self._taken_length)
        return apply_masks(piece, masks, start) if masks else piece

    def find_masks(self, start: int, stop: int) -> list[PatternMatch]:
        """Return the masks that overlap a span. `start` must not decrease from call to call."""
        while self._masks and self._masks[0].stop <= start:
            self._masks.popleft()
        return list(takewhile(lambda mask: mask.start < stop, self._masks))


class TokenMasker:
    """Finds the tokens that hold a part of a match.

    It decodes and matches them itself, because stop strings and parsers shift text against tokens.
    """

    def __init__(self, patterns: PatternSet, tokenizer: ChatTokenizer) -> None:
        self._decode, self._marker_ids = tokenizer.create_stream_decoder(), tokenizer.marker_ids
        self._text = TextMasker(patterns, [])
        self._spans: deque[Span] = deque()
        self._undecoded_count = 0
        """Tokens that end inside a character. They share the span of the one that completes it."""

    def add_tokens(self, token_ids: Sequence[int], is_last: bool = False) -> None:
        pieces, start = [], self._text.matcher.length
        for token_id in token_ids:
            piece = self._decode(token_id)
            self._undecoded_count += 1
            if piece is None:
                continue
            if token_id in self._marker_ids and self._undecoded_count == 1:
                piece = ""
            self._spans += [(start, start + len(piece))] * self._undecoded_count
            self._undecoded_count, start = 0, start + len(piece)
            pieces.append(piece)
        self._text.add_piece("".join(pieces), is_last)

    def is_decided(self, token_count: int) -> bool:
        """Return whether `take_tokens` may be called with `token_count`."""
        if token_count > len(self._spans):
            return False
        return self._spans[token_count - 1][1] <= self._text.matcher.decided_length

    def take_tokens(self, token_count: int) -> list[int]:
        """Return the indices, among the next `token_count` tokens, of those that may be shown.

        Tokens that were never decoded are left out, because their text has not been matched.
        """
        spans = [self._spans.popleft() for _ in range(min(token_count, len(self._spans)))]
        return [index for index, span in enumerate(spans) if not self._text.find_masks(*span)]


class SegmentMasker:
    """Holds each segment of a choice until no match can still include a part of it."""

    def __init__(self, patterns: PatternSet, options: MaskOptions, is_screened: bool) -> None:
        self._patterns, self._options = patterns, options
        self.matches: list[PatternMatch] = []
        """Those in the text and the reasoning."""
        self.is_denied = False
        self._text = TextMasker(patterns, self.matches)
        self._text_kind: type[Segment] = TextSegment
        self._screen_input = TextMasker(patterns, []) if is_screened else None
        self._tokens = TokenMasker(patterns, options.tokenizer) if options.reveals_tokens else None
        self._queue: deque[tuple[Segment, TextMasker, int, int]] = deque()
        """Each segment with its text's masker, and the end offsets of its text and screen input."""
        self._checked_match_count = self._removed_token_count = 0

    def add_segments(self, segments: list[Segment]) -> list[Segment]:
        """Return the masked segments that are decided. After a denying match, return none."""
        for segment in segments:
            self._add_segment(segment)
        if len(self.matches) > self._checked_match_count:
            new_matches = self.matches[self._checked_match_count :]
            self._checked_match_count = len(self.matches)
            self.is_denied |= any(match.pattern.action == "deny" for match in new_matches)
        if self.is_denied:
            return []
        released, has_ended = [], isinstance(segments[-1], ChoiceEnd)
        while self._queue and (has_ended or self._is_decided(*self._queue[0])):
            segment, text_masker, _, _ = self._queue.popleft()
            released.append(self._mask_segment(segment, text_masker))
        return released

    def _add_segment(self, segment: Segment) -> None:
        is_last, text_offset, screen_offset = type(segment) is ChoiceEnd, 0, 0
        if isinstance(segment, _TEXT_KINDS) and segment.text:
            if type(segment) is not self._text_kind:
                self._text.add_piece("", is_last=True)
                self._text, self._text_kind = (
                    TextMasker(self._patterns, self.matches),
                    type(segment),
                )
            text_offset = self._text.add_piece(segment.text)
        elif is_last:
            self._text.add_piece("", is_last=True)
        if self._screen_input and (segment.screen_input or is_last):
            screen_offset = self._screen_input.add_piece("".join(segment.screen_input), is_last)
        if self._tokens and (segment.token_ids or is_last):
            self._tokens.add_tokens(segment.token_ids, is_last)
        self._queue.append((segment, self._text, text_offset, screen_offset))

    def _is_decided(
        self, segment: Segment, text_masker: TextMasker, text_offset: int, screen_offset: int
    ) -> bool:
        if text_offset > text_masker.matcher.decided_length:
            return False
        if self._screen_input and screen_offset > self._screen_input.matcher.decided_length:
            return False
        token_count = len(segment.token_ids)
        return not (self._tokens and token_count) or self._tokens.is_decided(token_count)

    def _mask_segment(self, segment: Segment, text_masker: TextMasker) -> Segment:
        is_masked = False
        if isinstance(segment, _TEXT_KINDS):
            masked_text = text_masker.take_piece(segment.text)
            is_masked = masked_text != segment.text
            if is_masked:
                # The parser compares the text that it has streamed with the whole output.
                segment = replace(segment, text=masked_text)
        if self._screen_input:
            segment.screen_input = list(map(self._screen_input.take_piece, segment.screen_input))
        if self._tokens:
            indices = self._tokens.take_tokens(len(segment.token_ids))
            # If only the text has the match, any of the segment's tokens may hold it.
            has_all_tokens = len(indices) == len(segment.token_ids)
            self._select_tokens(segment, [] if is_masked and has_all_tokens else indices)
        else:
            segment.logprobs = ()
        if type(segment) is ChoiceEnd:
            segment.unreleased_token_count += self._removed_token_count
        elif type(segment) is ChoiceStart and self._options.reveals_prompt:
            return self._mask_prompt(segment)
        return segment

    def _select_tokens(self, segment: Segment, indices: Sequence[int]) -> None:
        self._removed_token_count += len(segment.token_ids) - len(indices)
        segment.token_ids = [segment.token_ids[index] for index in indices]
        segment.logprobs = segment.logprobs and [segment.logprobs[index] for index in indices]

    def _mask_prompt(self, start: ChoiceStart) -> ChoiceStart:
        prompt, logprobs = start.prompt or (), start.prompt_logprobs
        tokens = TokenMasker(self._patterns, self._options.tokenizer)
        tokens.add_tokens(prompt, is_last=True)
        indices = tokens.take_tokens(len(prompt))
        return replace(
            start,
            prompt=[prompt[index] for index in indices],
            prompt_logprobs=logprobs and [logprobs[index] for index in indices],
        )
