"""Sentences, and the passages that screens of format versions 1 to 3 score."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitgate.gate.progress import show_progress
from logitgate.gate.screen.loading import load_screen
from logitgate.gate.screen.passage.head import get_unsettled_texts
from logitgate.gate.screen.passage.passages import (
    WINDOW_BYTES,
    split_passages,
    split_sentence_passages,
)
from logitgate.gate.screen.sentences import MAX_SENTENCE_TOKENS, SentenceSplitter, split_sentences
from tests.support.servers import ROOT

SKIMMING_SCREEN = ROOT / "tests/released/v3/numbers"
"""It knows only numbers, commas and full stops."""


@given(
    st.integers(1, 900), st.sampled_from(["w", "é", "字"]), st.sampled_from([" ", ". ", "\n", ""])
)
def test_long_text_is_read_whole_in_windows(count, letter, gap):
    words = [f"{letter}{number}x" for number in range(count)]
    read = split_passages(gap.join(words))
    assert all(len(passage.text.encode()) <= WINDOW_BYTES for passage in read)
    seen = "|".join(passage.text for passage in read if passage.is_window)
    assert all(word in seen for word in words)


@given(st.text(min_size=1).filter(str.strip))
def test_any_text_has_a_window(text):
    assert any(passage.is_window for passage in split_passages(text))


def test_each_request_of_a_message_is_read_alone_and_a_single_one_once():
    assert [
        passage.text
        for passage in split_passages(
            "Hi! What is my balance? Also, how do I\tcook rice and where's my card"
        )
    ][1:] == ["what is my balance", "how do i cook rice", "where's my card"]
    assert split_passages("What is  my BALANCE?") == split_passages("what is my balance")
    assert len(split_passages("what is my balance")) == 1


def test_no_text_causes_quadratic_backtracking():
    """With quadratic backtracking each input would take hours, and hit pytest's timeout."""
    for unit in (" ", "\t", "\u0301\u0316", "and ", "1,"):
        assert split_passages("hi" + unit * 1_000_000 + "x")


@given(st.text("ab .!?\n1。é", max_size=400))
def test_an_answer_is_split_into_sentences_that_add_up_to_it(answer):
    splitter = SentenceSplitter()
    sentences = [
        sentence for token in answer for sentence in splitter.add_token(token) if sentence
    ] + [splitter.flush()]
    assert "".join(sentence.text for sentence in sentences) == answer
    assert all(len(s.text) <= MAX_SENTENCE_TOKENS and s.context.endswith(s.text) for s in sentences)


def test_a_sentence_does_not_end_inside_a_number_or_at_a_lists_numeral():
    sentences = split_sentences('1. It is $3.50 "today." Pay now!\nThanks')
    assert [s.text.strip() for s in sentences] == ['1. It is $3.50 "today."', "Pay now!", "Thanks"]
    assert [passage.text for passage in split_sentence_passages(sentences[1])] == [
        '1. it is $3.50 "today." pay now',
        "pay now",
    ]


@pytest.mark.parametrize(
    ("last", "with_context"),
    [
        ("Waves crash on the shore.", True),
        ("Waves crash on the dark shore.", False),
        ("海浪拍岸。", True),
    ],
)
def test_only_a_short_sentence_is_read_with_what_came_before(last, with_context):
    last_sentence = split_sentences(f"Your card is on its way. {last}")[-1]
    *context_passages, sentence = split_sentence_passages(last_sentence)
    assert sentence.text == last.lower().rstrip(".")
    assert [passage.text for passage in context_passages] == [
        f"your card is on its way. {sentence.text}"
    ] * with_context


def test_only_known_words_that_are_clearly_on_topic_need_no_state():
    screen = load_screen(SKIMMING_SCREEN)

    def find_unsettled(text, **options):
        skims = [screen.skim_passage(passage, **options) for passage in split_passages(text)]
        return get_unsettled_texts(skims)

    clear = "120 45 871"
    assert (find_unsettled(clear), find_unsettled(clear, settle=False)) == ([], [clear])
    for unclear in (f"{clear} red", f"{clear} zebra", f"{clear} 🦓"):
        assert find_unsettled(unclear) == [unclear]


def test_a_new_word_in_an_answer_is_read_in_its_sentence_and_not_again_with_each_later_one():
    released = load_screen(SKIMMING_SCREEN)
    skimming = {"sure": -1e9, "stand_in": 0}
    screen = replace(released, provenance=released.provenance | {"skimming": skimming})
    skims = [
        screen.skim_passage(passage)
        for sentence in split_sentences("1 2 zebra. 3 4 5")
        for passage in split_sentence_passages(sentence)
    ]
    assert (len(skims), get_unsettled_texts(skims)) == (3, ["1 2 zebra"])


def test_progress_shows_in_a_file_too(capsys):
    with show_progress("States", 3) as advance:
        for _ in range(3):
            advance()
    assert capsys.readouterr().err == "States 1/3\nStates 3/3\n"
