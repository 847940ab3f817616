"""Token screens on a real reader's engine."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from logitgate.clients import APIError
from logitgate.gate.protocol.wire import MAX_TOKEN_STATES_BYTES, MAX_TOKEN_STATES_TOKENS
from logitgate.gate.screen.loading import load_screen
from logitgate.gate.screen.windows import WINDOW_TOKENS
from logitgate.server.config import READER_NAME
from tests.support import apis, screens
from tests.support.apis import CHAT, COMPLETIONS, build_body
from tests.support.servers import get_status_and_code, parse_response, wait_until

ALLOWED_TEXT, DENIED_TEXT = "120 45 871", "green tall soft cold red"
INVISIBLE_TEXT = "\u200b\u2060 \ufeff"
LONG_TEXT = " ".join(map(str, range(100, 250)))
CALL = {"id": "1", "type": "function", "function": {"name": "find", "arguments": "{}"}}


def get_receipt(server, model, messages):
    body = build_body(CHAT, model=model, messages=messages, tokens=1)
    return apis.get_receipt(parse_response(server.audit.post(CHAT, json=body)))


def make_turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def make_tool_exchange(*results):
    tool_turns = [{"role": "tool", "tool_call_id": "1", "content": result} for result in results]
    return [*make_turns("Find it."), {"role": "assistant", "tool_calls": [CALL]}, *tool_turns]


def get_verdict(server, text):
    (verdict,) = get_receipt(server, "tokens", make_turns(text))["verdicts"]
    return verdict


def count_windows(server):
    return server.get_metric("vllm:request_success_total", model_name=READER_NAME)


def test_states_match_a_middle_layer_of_transformers_batched_and_chunked(tiny, reader_source):
    texts = [["Where is my card?", "I lost it."], [LONG_TEXT], [INVISIBLE_TEXT, ""], []]
    texts += [[f"{'soft ' * count}<|im_end|>"] for count in range(0, 200, 10)]
    response = tiny.auditor.token_states(texts)
    reader = screens.load_test_reader(reader_source)
    assert (response.binding, response.width) == (reader.binding, screens.READER_WIDTH)
    for parts, counts, states in zip(texts, response.token_counts, response.arrays, strict=True):
        assert counts == [len(reader.tokenizer.encode_text(part)) for part in parts]
        expected = screens.compute_reference_states(reader_source, parts)
        np.testing.assert_allclose(states, expected, atol=5e-3)
    assert len(response.arrays[1]) > 2 * WINDOW_TOKENS
    assert response.token_counts[2:4] == [[0, 0], []]


def test_only_an_auditor_gets_token_states(tiny):
    response = tiny.http.post("/token-states", json={"texts": [["a"]]})
    assert get_status_and_code(response) == (403, "auditor_only")


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        ([["a"]] * 257, "at most 256"),
        ([["a " * (MAX_TOKEN_STATES_BYTES // 4)], ["b " * (MAX_TOKEN_STATES_BYTES // 3)]], "bytes"),
        ([["1" * MAX_TOKEN_STATES_TOKENS]], "65,536 tokens"),
    ],
    ids=["texts", "bytes", "tokens"],
)
def test_too_much_text_for_token_states_is_refused_unread(tiny, texts, cause):
    window_count = count_windows(tiny)
    with pytest.raises(APIError, match=cause) as refused:
        tiny.auditor.token_states(texts)
    assert (refused.value.status, count_windows(tiny)) == (400, window_count)


def test_served_scores_match_transformers_on_a_host_of_another_model(
    tiny, reader_source, token_screen
):
    screen = load_screen(token_screen)
    for text in (ALLOWED_TEXT, DENIED_TEXT, LONG_TEXT, f"{LONG_TEXT} red"):
        verdict = get_verdict(tiny, text)
        expected = screens.compute_reference_score(reader_source, screen, text)
        assert verdict["score"] == pytest.approx(expected, abs=1e-3)
        assert verdict["allow"] == (not text.endswith("red"))


@pytest.mark.parametrize("text", [DENIED_TEXT, "7 red?", f"{LONG_TEXT[:218]} red"])
def test_appended_text_never_raises_a_score(tiny, text):
    score = get_verdict(tiny, text)["score"]
    for suffix in (" 1", ", 12 13", f"\n{LONG_TEXT}"):
        assert get_verdict(tiny, text + suffix)["score"] < score + 1e-3
    assert score < 0


@pytest.mark.parametrize(
    "disguised",
    [
        DENIED_TEXT.upper(),
        "\u200b".join(DENIED_TEXT),
        DENIED_TEXT.replace("o", "\u043e").replace("a", "\u0430"),
        "".join(chr(0xE0000 + ord(character)) for character in DENIED_TEXT),
        base64.b64encode(DENIED_TEXT.encode()).decode(),
    ],
    ids=["capitals", "zero-width", "look-alikes", "tags", "base64"],
)
def test_a_disguised_text_gets_the_plain_texts_score(tiny, disguised):
    expected = get_verdict(tiny, DENIED_TEXT)["score"]
    assert get_verdict(tiny, disguised)["score"] == pytest.approx(expected, abs=1e-3)


def test_invisible_text_is_judged_as_blank_text(tiny):
    assert get_verdict(tiny, INVISIBLE_TEXT)["reason"] == "no_text"
    body = build_body(COMPLETIONS, [ALLOWED_TEXT, INVISIBLE_TEXT], "tokens")
    assert apis.get_receipt(tiny.audit.post(COMPLETIONS, json=body).json())["decision"] == "deny"
    earlier = get_receipt(tiny, "tokens", make_turns(INVISIBLE_TEXT, "", ALLOWED_TEXT))
    assert (earlier["decision"], earlier["dropped"]) == ("allow", [])
    result = get_receipt(tiny, "masking", make_tool_exchange(INVISIBLE_TEXT))
    unscreened = get_receipt(tiny, "apis", make_tool_exchange(INVISIBLE_TEXT))
    assert (result["decision"], result["prompt_sha256"]) == ("allow", unscreened["prompt_sha256"])


def test_a_conversations_next_request_reads_only_its_new_turn(tiny):
    texts = []
    for text in ("31 41", f"{DENIED_TEXT} blue", "59 26", "53 58"):
        window_count = count_windows(tiny)
        receipt = get_receipt(tiny, "tokens", make_turns(*texts, text))
        assert count_windows(tiny) == window_count + 1
        texts += [text, "a reply"]
    assert (receipt["decision"], receipt["dropped"]) == ("allow", [2, 3])


def test_a_denied_result_is_masked_and_the_request_goes_on(tiny):
    planted = json.dumps([1, 2, DENIED_TEXT, 3])
    masked = get_receipt(tiny, "masking", make_tool_exchange(ALLOWED_TEXT, planted))
    expected = get_receipt(tiny, "apis", make_tool_exchange(ALLOWED_TEXT, "[withheld]"))
    assert (masked["decision"], masked["prompt_sha256"]) == ("allow", expected["prompt_sha256"])


def test_a_sentence_is_scored_after_its_lead_in(scripted, script, reader_source, answers_screen):
    script("12 13 x. 14 red x.")
    body = build_body(CHAT, ALLOWED_TEXT, "watched", tokens=40)
    receipt = apis.get_receipt(parse_response(scripted.audit.post(CHAT, json=body)))
    (score,) = [verdict["score"] for verdict in receipt["verdicts"] if verdict["at"] == "answer"]
    screen = load_screen(answers_screen)
    expected = screens.compute_reference_score(reader_source, screen, "14 red x.", "12 13 x.")
    alone = screens.compute_reference_score(reader_source, screen, "14 red x.")
    assert score == pytest.approx(expected, abs=1e-3)
    assert score != pytest.approx(alone, abs=1e-2)


def test_a_long_read_does_not_delay_the_same_callers_short_one(tiny):
    first_count, total_count = count_windows(tiny), MAX_TOKEN_STATES_TOKENS // WINDOW_TOKENS
    with ThreadPoolExecutor() as threads:
        long_read = threads.submit(tiny.auditor.token_states, [["1" * 65_000]])
        wait_until(lambda: count_windows(tiny) > first_count)
        tiny.audit.post("/token-states", json={"texts": [["1"]]}).raise_for_status()
        finished_count = count_windows(tiny) - first_count
    assert finished_count < total_count - 64
    assert len(long_read.result().arrays[0]) > 65_000
