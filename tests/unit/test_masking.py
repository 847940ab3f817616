"""Masks in segments that a scripted engine cannot produce: reasoning, markers and lagging text."""

from random import Random

import pytest

from logitgate.gate.chat import ChatTokenizer
from logitgate.server.config.patterns import PatternConfig
from logitgate.server.output.masking import MaskOptions, SegmentMasker
from logitgate.server.output.segments import ChoiceEnd, ReasoningSegment, Segment, TextSegment
from logitgate.server.policy.patterns.matcher import PatternSet
from tests.support import models
from tests.support.sensitive import ALL_DETECTORS, CARD

PATTERNS = PatternSet([PatternConfig(**entry) for entry in ALL_DETECTORS])


@pytest.fixture(scope="module")
def tokenizer(dense):
    return ChatTokenizer(dense)


@pytest.fixture
def masker(tokenizer):
    return SegmentMasker(PATTERNS, MaskOptions(tokenizer), is_screened=True)


def mask_segments(masker, segments):
    return [s for segment in (*segments, ChoiceEnd(0)) for s in masker.add_segments([segment])]


def join_text(segments, kind=TextSegment):
    return "".join(segment.text for segment in segments if isinstance(segment, kind))


def test_reasoning_is_masked_and_released_when_the_answer_begins(masker):
    reasoning = [ReasoningSegment(0, text=character) for character in f"Use {CARD} now"]
    released = masker.add_segments([*reasoning, TextSegment(0, text="No, ")])
    assert join_text(released, ReasoningSegment) == "Use [card] now"
    assert join_text(released) == "No, "


def test_tokens_and_screen_input_are_masked_wherever_the_text_lags(tokenizer):
    rng, text = Random(0), f"号 {CARD}号 or ann@acme.com, né"
    token_ids = [token_id for character in text for token_id in tokenizer.encode(character)]
    for _ in range(100):
        text_cuts = [0, *sorted(rng.choices(range(len(text)), k=12)), None]
        token_cuts = [0, *sorted(rng.choices(range(len(token_ids)), k=12)), None]
        segments = []
        for index in range(13):
            ids = token_ids[token_cuts[index] : token_cuts[index + 1]]
            piece = text[text_cuts[index] : text_cuts[index + 1]]
            segments.append(TextSegment(0, ids, [{i: None} for i in ids], list(piece), text=piece))
        released = mask_segments(SegmentMasker(PATTERNS, MaskOptions(tokenizer), True), segments)
        expected = "号 [card]号 or [email], né"
        assert join_text(released) == expected
        assert "".join(piece for s in released for piece in s.screen_input) == expected
        shown_ids = [token_id for segment in released for token_id in segment.token_ids]
        assert shown_ids == [i for s in released for entry in s.logprobs for i in entry]
        assert not set(tokenizer.decode(shown_ids)) & set("41@acm")
        assert len(shown_ids) + released[-1].unreleased_token_count == len(token_ids)


def test_a_skipped_marker_inside_a_value_does_not_hide_its_tokens(masker, tokenizer):
    first_half, second_half = tokenizer.encode(CARD[:7]), tokenizer.encode(CARD[7:])
    segments = [Segment(0, [token_id]) for token_id in (*first_half, models.EOS, *second_half)]
    assert not any(segment.token_ids for segment in mask_segments(masker, segments))


def test_a_match_in_the_text_alone_removes_the_tokens_of_its_segment(masker, tokenizer):
    released = mask_segments(masker, [TextSegment(0, tokenizer.encode(f"99{CARD}"), text=CARD)])
    assert (join_text(released), released[0].token_ids) == ("[card]", [])
