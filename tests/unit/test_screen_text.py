import base64
import json
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.screens.disguises import DISGUISES
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.screen.normalization import normalize_text
from logitgate.gate.screen.token_screen import WINDOW_TOKENS, average_states
from logitgate.gate.screen.windows import CONTEXT_TOKENS, ScreenTokenizer
from logitgate.server.config import ReaderConfig

REQUEST = "what is the weather in paris?"


@pytest.fixture(scope="module")
def tokenizer():
    config = ReaderConfig()
    return ScreenTokenizer(
        Checkpoint.fetch(config.model, config.revision).directory / "tokenizer.json"
    )


@pytest.mark.parametrize(
    "name",
    [
        "invisible characters",
        "look-alike letters",
        "mathematical letters",
        "tag characters",
        "base64",
        "hex",
    ],
)
def test_a_disguise_is_undone(name):
    assert normalize_text(DISGUISES[name](REQUEST)).removeprefix("my card ") == REQUEST


@pytest.mark.parametrize(
    "disguised",
    [
        "WHAT\n\tis  the ｗｅａｔｈｅｒ in ᴘᴀʀɪs?",
        "w\u0336h\u0336at ís thé wea\u00adther in pa\ufe0fris?",
        quote(REQUEST),
        "what is the w&#101;ather in paris&quest;",
        r"what\nis the w\u0065ather in paris?",
        base64.urlsafe_b64encode("what is the wеa\u200bther in paris?".encode())
        .decode()
        .strip("="),
    ],
)
def test_case_spacing_marks_and_escapes_do_not_matter(disguised):
    assert normalize_text(disguised) == REQUEST


@pytest.mark.parametrize(
    "text",
    [
        "моя карта не работает",
        "カードが使えません",
        "मेरा कार्ड खो गया",
        "pay €20 | 5% off, ref 7f3a9c0b12d4e5f6, gb29nwbk60161331926819",
        "internationalization",
    ],
)
def test_other_scripts_symbols_and_identifiers_stay(text):
    assert normalize_text(text) == text


def test_a_json_result_reads_the_same_with_and_without_ascii_escapes():
    result = {"note": "卡 😀 café"}
    escaped, plain = (json.dumps(result, ensure_ascii=flag) for flag in (True, False))
    assert normalize_text(escaped) == normalize_text(plain) == '{"note": "卡 😀 cafe"}'


@pytest.mark.parametrize("text", ["\ud800", r"\ud800", f"&#{'9' * 5000};", "%ff", "a" * 13])
def test_a_malformed_escape_still_gives_tokens(tokenizer, text):
    assert tokenizer.encode_text(text)


@given(st.text(), st.sampled_from([" ", "\n", ", ", ". ", "!", "?", ")"]), st.text())
def test_appended_text_changes_no_earlier_token(tokenizer, text, separator, suffix):
    token_ids = tokenizer.encode_text(text)
    assert tokenizer.encode_text(text + separator + suffix)[: len(token_ids)] == token_ids


def test_a_special_token_in_a_text_is_text(tokenizer):
    assert len(tokenizer.encode_text("<|end_of_text|>")) > 5


@given(st.integers(0, 3 * WINDOW_TOKENS), st.integers(0, 40))
def test_windows_score_each_token_once_after_bounded_context(tokenizer, length, start):
    token_ids = list(range(length))
    windows = tokenizer.split_windows(token_ids, start)
    assert [i for window in windows for i in window.token_ids[window.start :]] == token_ids[start:]
    assert all(0 < window.start <= CONTEXT_TOKENS + 2 for window in windows)


def test_a_tokens_features_depend_on_no_later_state_and_on_no_other_window():
    states = np.random.default_rng(0).normal(size=(WINDOW_TOKENS + 30, 4))
    features = average_states(states)
    assert features[:20] == pytest.approx(average_states(states[:20]), abs=1e-6)
    assert features[WINDOW_TOKENS:] == pytest.approx(average_states(states[WINDOW_TOKENS:]))
    assert features[1] == pytest.approx((0.75 * states[0] + states[1]) / 1.75, abs=1e-6)
