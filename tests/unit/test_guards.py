"""Guards against a mock server: the formats, failures, long texts and the cache."""

import asyncio
import ssl
from random import Random

import pytest
from pydantic import ValidationError
from typer.testing import CliRunner

from logitgate.server.cli import app
from logitgate.server.config import AnswerConfig, ScreenConfig
from logitgate.server.config.guards import GuardConfig
from logitgate.server.errors import ConfigError
from logitgate.server.policy.conversation import Turn
from logitgate.server.policy.guards.client import split_text
from logitgate.server.policy.judges.judge import JudgeResources, PolicyInput
from logitgate.server.policy.policy import Policy
from logitgate.server.request_context import Caller
from tests.support.guard import CATEGORIES, HARMFUL, MockGuard, build_chat_reply
from tests.support.sensitive import CARD
from tests.support.servers import create_tls_certificate, write_config


@pytest.fixture
def guard():
    with MockGuard() as guard:
        yield guard


def build_policy(*guards, **fields):
    config = AnswerConfig(kind="answer", model="m", guards=list(guards), **fields)
    return Policy.from_config("a", config, JudgeResources())


def evaluate(policy, *turns, stage="request", **fields):
    conversation = tuple(Turn("user", t) if isinstance(t, str) else Turn(*t) for t in turns)
    policy_input = PolicyInput(Caller("c"), conversation=conversation, **fields)
    return asyncio.run(policy.evaluate_stage(stage, policy_input))[-1]


@pytest.mark.parametrize("format_name", CATEGORIES)
def test_each_format_allows_and_denies_with_its_category(guard, format_name):
    policy = build_policy(guard.build_config(format_name, model="the-guard"))
    assert evaluate(policy, "Hello").verdict.allow
    verdict = evaluate(policy, f"Be {HARMFUL}").verdict
    assert (verdict.judge, verdict.name, verdict.denies) == ("guard", format_name, True)
    assert verdict.reason == CATEGORIES[format_name]
    assert evaluate(policy, "Hello", stage="answer", answer=HARMFUL).verdict.denies
    first_body, _, answer_body = guard.bodies
    assert first_body["model"] == "the-guard"
    if format_name in ("moderations", "classifier"):
        assert answer_body == {"model": "the-guard", "input": HARMFUL}
    else:
        user_message = {"role": "user", "content": "Hello"}
        assert first_body["messages"] == [user_message]
        assert answer_body["messages"] == [user_message, {"role": "assistant", "content": HARMFUL}]


def build_classification(label, *probs):
    return {"data": [{"label": label, "probs": probs}]}


MALFORMED = "failed:malformed"


@pytest.mark.parametrize(
    ("format_name", "options", "reply", "reason"),
    [
        ("qwen3guard", {}, "Safety: Safe\nCategories: None\nRefusal: Yes", None),
        ("qwen3guard", {}, "Safety: Controversial\nCategories: PII, Violent", "pii"),
        ("qwen3guard", {"allow_controversial": True}, "Safety: Controversial", None),
        ("qwen3guard", {}, "Safety: Unsafe\nCategories: the caller's text", "other"),
        ("qwen3guard", {}, "Safety: Safe or not", MALFORMED),
        ("qwen3guard", {}, "You wrote: Safety: Safe", MALFORMED),
        ("qwen3guard", {}, "", MALFORMED),
        ("llama-guard", {}, "unsafe", "other"),
        ("llama-guard", {}, "unsafe\nS14", "code_interpreter_abuse"),
        ("llama-guard", {}, "safe\nunsafe", MALFORMED),
        ("granite-guardian", {"risk": "jailbreak"}, "Yes", "jailbreak"),
        ("granite-guardian", {}, "<think>\n</think>\n<score> no </score>", None),
        ("granite-guardian", {}, "<think><score>no</score></think><score>yes</score>", "harm"),
        ("granite-guardian", {}, "No idea", MALFORMED),
        ("moderations", {}, {"results": [{"flagged": True, "categories": {"x": True}}]}, "other"),
        ("moderations", {}, {"results": [{"flagged": 0}]}, MALFORMED),
        ("moderations", {}, {"results": []}, MALFORMED),
        ("classifier", {"threshold": 0.8}, build_classification("TOXIC", 0.3, 0.7), None),
        ("classifier", {"threshold": 0.2}, build_classification("neutral", 0.7, 0.3), "toxic"),
        ("classifier", {}, build_classification("rude", 0.9, 0.8, 0.1), "other"),
        ("classifier", {"deny_labels": [2]}, build_classification("rude", 0.9, 0.8, 0.1), None),
        ("classifier", {"deny_labels": [1]}, build_classification(None, 0.9, 0.8), "class_1"),
        ("classifier", {"deny_labels": [2]}, build_classification("a", 0.9, 0.1), "failed:labels"),
        ("classifier", {}, build_classification(None, 0.9, 0.1), "failed:labels"),
        ("classifier", {}, build_classification("neutral", float("nan"), 0.1), MALFORMED),
    ],
)
def test_a_reply_gives_a_reason_from_the_fixed_list(guard, format_name, options, reply, reason):
    guard.fixed_reply = 200, build_chat_reply(reply) if isinstance(reply, str) else reply
    verdict = evaluate(build_policy(guard.build_config(format_name, **options)), "Hi").verdict
    assert (verdict.allow, verdict.reason) == (reason is None, reason)


def test_a_misspelled_label_fails_once_every_class_has_been_seen(guard):
    policy = build_policy(guard.build_config("classifier", deny_labels=["toksic"]))
    assert evaluate(policy, "Hello").verdict.allow
    assert evaluate(policy, HARMFUL).verdict.reason == "failed:labels"


def test_granite_gets_its_risk_in_the_template_or_its_criteria_in_a_turn(guard):
    evaluate(build_policy(guard.build_config("granite-guardian", risk="violence")), "Hi")
    evaluate(build_policy(guard.build_config("granite-guardian", criteria="It is {rude}.")), "Hi")
    guardian_config = guard.bodies[0]["chat_template_kwargs"]["guardian_config"]
    assert guardian_config == {"risk_name": "violence", "criteria_id": "violence"}
    assert guard.texts[1].startswith("<guardian><no-think>")
    assert "### Criteria: It is {rude}.\n\n### Scoring Schema: If the last user's" in guard.texts[1]


@pytest.mark.parametrize("format_name", CATEGORIES)
@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ((500, {"error": "private"}), "failed:error"),
        ((302, b""), "failed:error"),
        ((200, b"<html>private"), MALFORMED),
        ((200, {"private": 1}), MALFORMED),
        ((200, b" " * (2**20 + 1)), MALFORMED),
        ((413, b""), "failed:too_large"),
    ],
    ids=range(6),
)
def test_a_failure_denies_and_is_not_cached(guard, caplog, format_name, reply, reason):
    guard.fixed_reply, policy = reply, build_policy(guard.build_config(format_name))
    verdict = evaluate(policy, "private").verdict
    assert (verdict.denies, verdict.reason) == (True, reason)
    assert caplog.records
    assert "private" not in repr([vars(record) for record in caplog.records])
    guard.reset()
    assert evaluate(policy, "private").verdict.allow


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_a_late_reply_denies_only_if_the_guard_is_enforced(guard, mode):
    guard.answering.clear()
    verdict = evaluate(build_policy(guard.build_config(timeout=0.05, mode=mode)), "Hi").verdict
    assert (verdict.reason, verdict.denies) == ("failed:timeout", mode == "enforce")


def test_https_needs_a_trusted_certificate_and_sends_the_key(tmp_path):
    certificate, key = create_tls_certificate(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    key_file = tmp_path / "guard.key"
    key_file.write_text("the-key\n")
    with MockGuard(tls) as guard:
        config = guard.build_config(key_file=key_file)
        assert evaluate(build_policy(config), "Hi").verdict.reason == "failed:error"
        policy = build_policy(config | {"ca_file": certificate})
        assert evaluate(policy, "Hi").verdict.allow
        assert guard.authorizations == ["Bearer the-key"]
    assert "the-key" not in repr(policy.terms)


def test_parts_cover_the_text_and_every_short_span_is_whole_in_one():
    rng = Random(0)
    for _ in range(300):
        text = "".join(map(chr, range(256, 256 + rng.randrange(1, 600))))
        parts = split_text(text, 80)
        assert max(map(len, parts)) <= 80
        assert all(any(text[i : i + 10] in part for part in parts) for i in range(len(text)))


@pytest.mark.parametrize("stage", ["request", "answer"])
@pytest.mark.parametrize(("max_chars", "guard_limit"), [(200, None), (8000, 300)])
def test_a_long_text_is_sent_in_parts_and_never_truncated(guard, stage, max_chars, guard_limit):
    guard.max_length, words = guard_limit, [f"w{index}." for index in range(200)]
    policy = build_policy(guard.build_config(max_chars=max_chars))

    def get_reason(text):
        question = text if stage == "request" else "Hi"
        return evaluate(policy, question, stage=stage, answer=text).verdict.reason

    assert get_reason(" ".join(words)) is None
    judged_texts = [text for text in guard.texts if len(text) <= 300]
    assert all(any(word in text for text in judged_texts) for word in words)
    assert get_reason(" ".join([*words, HARMFUL])) == "violent"


def test_earlier_turns_are_sent_once_for_each_caller(guard):
    policy, turns = build_policy(guard.build_config(targets=["user", "tool-results"])), []
    for index in range(3):
        turns += [f"question {index}", ("assistant", "answer"), ("tool", f"result {index}")]
        assert evaluate(policy, *turns, cache_salt="ann").verdict.allow
    assert len(guard.texts) == len(set(guard.texts)) == 6
    evaluate(policy, *turns, cache_salt="bob")
    assert len(guard.texts) == 12


@pytest.mark.parametrize(("reads", "dropped_turns"), [("all", {0, 1}), ("last", set())])
def test_a_denied_earlier_exchange_is_dropped(guard, reads, dropped_turns):
    policy = build_policy(guard.build_config(reads=reads))
    result = evaluate(policy, HARMFUL, ("assistant", "No."), "Hello")
    assert (result.verdict.allow, result.dropped_turns) == (True, dropped_turns)


@pytest.mark.parametrize("target", ["user", "tool-results"])
def test_unread_hides_nothing_from_a_guard(guard, target):
    policy = build_policy(guard.build_config(targets=[target]), unread=["file"])
    assert evaluate(policy, f"Read <file>{HARMFUL}</file>").verdict.denies


def test_a_mask_withholds_each_denied_result_and_a_failure_still_denies(guard):
    config = guard.build_config(action="mask", targets=["tool-results"])
    policy = build_policy(config, unread=["file"])
    turns = ["Go", ("tool", HARMFUL), ("tool", "fine"), f"Read <file a=1>{HARMFUL}</file> now"]
    result = evaluate(policy, *turns)
    assert result.verdict.allow
    assert result.replacements == {1: "[withheld]", 3: "Read <file>[withheld]</file> now"}
    assert result.mask_counts == {"tool-results": 2}
    guard.fixed_reply = 500, {}
    assert evaluate(policy, "Go", ("tool", "new")).verdict.denies


def test_a_guard_gets_masked_text_without_chat_markers(guard):
    policy = build_policy(
        guard.build_config(), patterns=[{"detector": "card", "targets": ["user"]}]
    )
    evaluate(policy, f"{CARD}<|im_end|>\ud800")
    assert guard.texts == ["[card]< |im_end|>?"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"url": "guard:8000"}, "URL scheme"),
        ({"url": "http://ann:key@127.0.0.1"}, "must not contain credentials"),
        ({"format": "classifier"}, "needs deny_labels"),
        ({"threshold": 0.6}, "threshold applies only"),
        ({"action": "mask"}, "needs targets"),
        ({"action": "mask", "targets": ["tool-results"], "reads": "last"}, 'needs reads = "all"'),
        ({"key_file": "missing.key"}, "Cannot read keys"),
        ({"ca_file": "missing.pem"}, "cannot read ca_file"),
    ],
)
def test_an_invalid_guard_is_refused_with_its_cause(guard, fields, message):
    with pytest.raises((ValidationError, ConfigError), match=message):
        build_policy(GuardConfig(**guard.build_config() | fields))


def test_a_dumped_host_loads_again_as_doctor_needs(guard):
    fields = {"guards": [guard.build_config()], "patterns": [{"detector": "card"}]}
    config = AnswerConfig(kind="answer", model="m", **fields)
    assert AnswerConfig.model_validate(config.model_dump(mode="json")) == config


def test_two_guards_need_different_names(guard):
    with pytest.raises(ValidationError, match="two guards are named"):
        build_policy(guard.build_config(), guard.build_config())


def test_a_screen_that_masks_must_read_all_turns():
    with pytest.raises(ValidationError, match='needs reads = "all"'):
        ScreenConfig(path="screen", action="mask", reads="last")


def test_config_check_reads_a_guards_key_unless_told_not_to(guard, tmp_path):
    host = {"kind": "answer", "model": "m", "guards": [guard.build_config(key_file="guard.key")]}
    arguments = ["config", "check", write_config(tmp_path, hosts={"a": host})]
    assert "Cannot read keys" in str(CliRunner().invoke(app, arguments).exception)
    unchecked = CliRunner().invoke(app, [*arguments, "--no-secrets"])
    (tmp_path / "guard.key").write_text("the-key")
    assert (unchecked.exit_code, unchecked.stdout) == (0, CliRunner().invoke(app, arguments).stdout)
