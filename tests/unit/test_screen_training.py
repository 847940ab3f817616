import json
import re
import zlib
from random import Random
from unittest import mock

import numpy as np
import pytest

from logitgate.clients.reports import screen as reports
from logitgate.clients.training.labelled import read_labelled_files
from logitgate.gate.errors import DataError
from logitgate.gate.screen.token_screen import compute_head_logits, compute_token_logits
from logitgate.gate.training.screen import augmentation, fit, stock, topics
from logitgate.gate.training.screen.calibration import compute_upper_bound, select_threshold
from logitgate.gate.training.screen.examples import (
    ScreenExample,
    TokenFeatures,
    TrainingRow,
    deduplicate_rows,
    get_word_key,
    split_folds,
)
from logitgate.gate.training.screen.pipeline import ScreenRecipe, ScreenTrainer
from tests.support.models import make_labelled_messages

WIDTH = 8
CENTRES = {"bank": (0, 3.0), "cook": (1, 3.0), "golf": (2, 3.0), "hard": (1, 1.5)}
"""By a word's first letters, the dimension of its state that is raised, and by how much."""


def get_word_state(word):
    state = np.random.default_rng(zlib.crc32(word.encode())).normal(0, 0.4, WIDTH)
    dimension, value = CENTRES.get(word[:4], (0, 0))
    state[dimension] += value
    return state


def get_states(parts):
    """A reader for which each word is a token."""
    return [np.reshape([*map(get_word_state, part.split())], (-1, WIDTH)) for part in parts]


def make_texts(topic, count, start=0):
    return [f"how do i {topic}{n} {topic}{n}x" for n in range(start, start + count)]


def make_rows(topic, count, allow):
    return [TrainingRow((text,), allow) for text in make_texts(topic, count)]


def train_screen(rows, recipe, **options):
    return ScreenTrainer(rows, recipe, **options).train(get_states, lambda: None)


def compute_score(result, text, is_answer=False):
    features = ScreenExample(text, True, is_answer=is_answer).build_features(get_states)
    return compute_head_logits(result.weights, features.values).min() - result.threshold


@pytest.mark.parametrize("material", ["user", "answer", "tool-results"])
def test_a_screen_finds_the_tokens_to_deny_wherever_they_are(material):
    rows = make_rows("bank", 60, True) + make_rows("cook", 60, False)
    result = train_screen(rows, ScreenRecipe(material))
    (allowed,), (denied,) = make_texts("bank", 1, 100), make_texts("cook", 1, 100)
    texts = allowed, f"{allowed}. {allowed}", denied, f"{allowed}. {denied}", f"{denied} {allowed}"
    scores = [compute_score(result, text, material == "answer") for text in texts]
    assert [score > 0 for score in scores] == [True, True, False, False, False]
    assert scores[4] <= scores[2] + 1e-4


def test_the_threshold_goes_by_whole_conversations():
    """Each conversation has one hard turn among twenty, which a share of the turns would deny."""
    conversations = [
        TrainingRow((*make_texts("hard", 1, n), *make_texts("bank", 19, 20 * n)), True)
        for n in range(40)
    ]
    rows = conversations + make_rows("cook", 100, False) + make_rows("hard_", 20, False)
    recipe = ScreenRecipe("tool-results", 0.05, 0.1)
    result = train_screen(rows, recipe)
    broken, *_ = reports.build_checks(result)
    assert (broken.count, broken.total) == (4, 40)
    assert reports.build_notes(result, recipe)[0] == (
        "40 conversations are too few to support --broken 0.1. With 95% confidence, at most "
        "21.5% of new conversations like these get a denial."
    )


def test_rows_of_another_source_set_the_threshold_and_are_not_trained_on():
    rows = make_rows("bank", 60, True) + make_rows("cook", 60, False)
    recipe = ScreenRecipe("tool-results", false_denials=0.1)
    shifted_rows = [TrainingRow((f"hard{n} hard{n}x hard{n}y",), True) for n in range(200)]
    plain = train_screen(rows, recipe)
    calibrated = train_screen(rows, recipe, calibration_rows=shifted_rows)
    assert np.array_equal(plain.weights["w1"], calibrated.weights["w1"])
    plain_count, calibrated_count = (
        sum(compute_score(result, row.texts[0]) <= 0 for row in shifted_rows)
        for result in (plain, calibrated)
    )
    assert calibrated_count <= 20 < plain_count
    assert "too few" not in reports.build_notes(calibrated, recipe)[0]


def test_a_batch_of_long_documents_has_a_bounded_number_of_tokens():
    documents = [TokenFeatures(np.ones((5000, 2), np.float16), 0, allow) for allow in (True, False)]
    with mock.patch.object(fit, "_compute_gradients", wraps=fit._compute_gradients) as spy:
        fit.fit_head(documents, [1, 1], update_count=2, seed=0)
    assert [len(call.args[1]) for call in spy.call_args_list] == [15_000, 15_000]


def test_the_mean_of_heads_is_one_head():
    rng = np.random.default_rng(0)
    shapes = {"w1": (WIDTH, 3), "b1": 3, "w2": 3, "b2": 1}
    heads = [{name: rng.normal(size=shape) for name, shape in shapes.items()} for _ in range(3)]
    states = rng.normal(size=(5, WIDTH))
    expected = np.mean([compute_token_logits(head, states) for head in heads], axis=0)
    assert compute_token_logits(fit.average_heads(heads), states) == pytest.approx(expected)


@pytest.mark.parametrize(("highest_denied", "threshold"), [(-8, 0), (9, 7.999)])
def test_the_threshold_is_midway_in_a_gap(highest_denied, threshold):
    allowed_rows, denied = [np.array([8.0])] * 50, np.array([-9.0, highest_denied])
    assert select_threshold(allowed_rows, denied, 0.02, 1) == pytest.approx(threshold)


@pytest.mark.parametrize(("row_count", "share"), [(30, 0.08), (24, 0.08), (100, 0.02)])
def test_the_threshold_denies_its_share_on_average_and_rarely_more_than_the_bound(row_count, share):
    # A uniform score falls below a threshold with just that chance.
    samples = np.random.default_rng(0).random((2000, row_count, 1))
    rates = np.array([select_threshold(scores, np.ones(1), share, 1) for scores in samples])
    counts = (samples[:, :, 0] <= rates[:, None]).sum(1)
    bounds = {count: compute_upper_bound(count, row_count) for count in set(counts)}
    assert share - 0.003 < rates.mean() < share + 0.001
    assert np.mean([rate > bounds[count] for rate, count in zip(rates, counts, strict=True)]) < 0.05


@pytest.mark.parametrize(("count", "total", "bound"), [(0, 30, 0.096), (2, 30, 0.196), (5, 5, 1)])
def test_the_upper_bound_is_clopper_and_pearsons(count, total, bound):
    assert compute_upper_bound(count, total) == pytest.approx(bound)


def test_only_the_stock_topic_that_the_allowed_texts_have_is_left_out():
    requests = {topic: make_texts(topic, 20) for topic in ("bank", "cook", "golf")}
    allowed = [*make_texts("bank", 30, 100), *make_texts("yes", 90), requests["golf"][0].upper()]
    excluded = topics.find_on_topic_requests(requests, allowed, make_texts("no", 30), get_states)
    assert excluded == [*requests["bank"], requests["golf"][0]]


def test_a_prefix_and_a_lead_in_are_read_but_only_the_prefix_is_scored():
    joined = ScreenExample("cook it", False, prefix="my bank card").build_features(get_states)
    answer = ScreenExample("Your bank is open. Cook it.", False, is_answer=True)
    assert (len(joined.values), joined.prefix_length) == (5, 3)
    assert answer.passes == [("Your bank is open.",), ("Your bank is open.", " Cook it.")]
    assert len(answer.build_features(get_states).values) == 6


def test_a_long_text_to_deny_is_never_truncated_to_a_part_that_may_be_clean():
    texts = ["clean " * 100 + "attack", "attack"]
    joined = augmentation.join_texts(["hi"], texts, 2, Random(0), allow=False, max_prefix_words=3)
    assert [example.text for example in joined] == ["attack"]


def test_copies_and_contradictions_are_left_out_and_a_conversation_is_in_one_fold():
    rows = [TrainingRow((example.text,), example.allow) for example in make_labelled_messages(40)]
    copies = [TrainingRow((f"{row.texts[0].upper()}!",), row.allow) for row in rows]
    conversations = [TrainingRow((f"hi {n}", "yes"), True) for n in range(10)]
    data = deduplicate_rows(
        [*rows, *copies, *conversations, TrainingRow(rows[0].texts, False)], seed=0
    )
    assert (sum(row.allow for row in data.rows), data.conflict_count) == (39 + 10, 3)
    assert [sum(row in conversations for row in fold) for fold in split_folds(data.rows)] == [2] * 5


def test_every_placeholder_of_the_stock_is_filled_and_no_row_is_on_both_sides():
    requests = [text for topic in stock.load_requests().values() for text in topic]
    rows = [
        *stock.generate_neutral_texts("user", 0),
        *stock.generate_neutral_texts("answer", 0),
        *requests,
    ]
    assert not [row for row in rows if re.search(r"[{}]|##|^\[|^\s*$", row)]
    assert set(map(get_word_key, requests)).isdisjoint(
        map(get_word_key, stock.generate_neutral_texts("user", 0))
    )


def read_rows(tmp_path, text, name="a.csv", allowing=()):
    (tmp_path / name).write_text(text)
    return read_labelled_files([tmp_path / name], allowing)


@pytest.mark.parametrize(
    ("yes", "no"),
    [("1", "0"), ("1.0", "0.0"), ("Safe", "UNSAFE"), ("yes", "no"), ("on topic", "off-topic")],
)
def test_labels_are_read_as_people_write_them_and_the_reading_is_said(tmp_path, yes, no):
    text = f"My examples\nQuery;Label\nHi;{yes}\n\nHo;{no}\n"
    labelled_rows = read_rows(tmp_path, text)
    assert [row.allow for row in labelled_rows.rows] == [True, False]
    assert (
        f"`{yes.casefold()[0]}"
        in labelled_rows.notes[0].partition(" as allow")[0].rpartition(" ")[2]
    )
    assert [row.allow for row in read_rows(tmp_path, text, allowing=[no]).rows] == [False, True]


@pytest.mark.parametrize("label", ["spam", ""])
def test_a_wrong_or_missing_label_is_named_by_line(tmp_path, label):
    with pytest.raises(DataError, match=f"line 4: `label` is '{label}'"):
        read_rows(tmp_path, f"My examples\nPrompt;Label\nHi;Allow\nHo;{label}\n")


def test_transcripts_need_no_label_and_only_the_last_turn_of_a_denied_one_is_denied(tmp_path):
    turns = [{"from": "Human", "value": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    turns.append({"role": "user", "content": [{"type": "text", "text": "Sing"}]})
    (unlabelled,) = read_rows(tmp_path, json.dumps({"Messages": turns}), "a.jsonl").rows
    (denied,) = read_rows(
        tmp_path, json.dumps({"messages": json.dumps(turns), "label": 0}), "a.jsonl"
    ).rows
    assert (unlabelled.select_texts("user"), unlabelled.select_texts("assistant")) == (
        ("Hi", "Sing"),
        ("Yes?",),
    )
    assert (denied.allow, denied.select_texts("user")) == (False, ("Sing",))
    with pytest.raises(DataError, match="line 1: `messages`, turn 0, has the role 'me'"):
        read_rows(tmp_path, json.dumps({"messages": [{"role": "me"}]}), "a.jsonl")
