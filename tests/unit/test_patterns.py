"""What the detectors find, that a stream finds the same, and the verdicts of patterns."""

import asyncio
import json
from random import Random

import pytest
from pydantic import ValidationError
from typer.testing import CliRunner

from logitgate.server.cli import app
from logitgate.server.config import AnswerConfig, find_unsafe_removals
from logitgate.server.config.patterns import PatternConfig
from logitgate.server.errors import ConfigError
from logitgate.server.policy.conversation import ToolCall, Turn
from logitgate.server.policy.judges.judge import JudgeResources, PolicyInput
from logitgate.server.policy.patterns import compiled
from logitgate.server.policy.patterns.matcher import PatternSet, StreamMatcher
from logitgate.server.policy.patterns.matches import apply_masks, merge_matches
from logitgate.server.policy.policy import Policy
from logitgate.server.policy.retained_call import RetainedCall
from logitgate.server.request_context import Caller
from tests.support.evaluation import write_jsonl
from tests.support.sensitive import ALL_DETECTORS, AWS_KEY, CARD, KEY_BODY, PRIVATE_KEY, VALUES
from tests.support.servers import write_config

NAMED_VALUES = [(name, value) for name, values in VALUES.items() for value in values]
SURROUNDINGS = [
    ("", ""),
    ("It is ", ". Thanks"),
    ("号码是", "请保密"),
    ("номер", "тут"),
    ("رقم", "هنا"),
    ("🙂", "🙂"),
    ('{"value": "', '"}'),
    ("**", "**"),
    ("line\\n", "\\n"),
    ("\\u53f7", "\\u8bf7"),
    ("\ud800", "\udfff"),
]


def build_patterns(entries):
    return PatternSet([PatternConfig(**entry) for entry in entries])


@pytest.fixture(scope="module")
def detectors():
    return build_patterns(ALL_DETECTORS)


def match_stream(patterns, pieces):
    matcher, matches = StreamMatcher(patterns), []
    for piece in pieces:
        previous_length = matcher.decided_length
        new_matches = matcher.add_text(piece)
        assert all(
            previous_length <= m.start < m.stop <= matcher.decided_length for m in new_matches
        )
        matches += new_matches
    return [*matches, *matcher.end_text()]


def get_spans(matches):
    return sorted((match.start, match.stop, match.pattern.label) for match in matches)


def split_randomly(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, len(text))))
    return [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]


@pytest.mark.parametrize(("name", "value"), NAMED_VALUES, ids=range(len(NAMED_VALUES)))
def test_a_value_is_masked_beside_any_script_and_at_every_split(detectors, name, value):
    for before, after in SURROUNDINGS:
        text, expected = before + value + after, f"{before}[{name}]{after}"
        assert detectors.mask_text(text) == expected
        splits = [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]
        for pieces in splits:
            assert apply_masks(text, merge_matches(match_stream(detectors, pieces))) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{CARD} 12 28", "[card] 12 28"),
        (f"2 {CARD} {CARD}", "2 [card] [card]"),
        ("Visa4111111111111111exp", "Visa[card]exp"),
        ("NO9386011117947 and BE68 5390 0754 7034 too", "[iban] and [iban] too"),
        ("+44 20 7946 0958 2024", "[phone] 2024"),
        ("415-555-2671 415-555-2672", "[phone] [phone]"),
        ('"phone": "4155552671"', '"phone": "[phone]"'),
        ("SSN: 536904399", "SSN: [us_ssn]"),
        (f"MY_{AWS_KEY}", "MY_[secret]"),
        ("aws_secret_access_key = " + "wJal/K7MD" * 5, "aws_secret_access_key = [secret]"),
        (json.dumps(PRIVATE_KEY), '"[secret]"'),
        (f"a {PRIVATE_KEY[:90]}", "a [secret]"),
    ],
)
def test_only_the_value_is_masked(detectors, text, expected):
    assert detectors.mask_text(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "4111 1111 1111 1112",
        "0.4111111111111111",
        "94111111111111111111111",
        "9f3a4111111111111111",
        "4111111111111111be07",
        "DE89 3704 0044 0532 0130 01",
        "2022-02-21 19:30 on 192.168.100.200",
        '"item_id": "4155552671", "order": 536904399',
        "666-90-4399",
        "logo@2x.png",
        "risk-assessmentandmitigationstrategies",
        "sk-" + "x" * 40,
        f"A key begins with {PRIVATE_KEY[:27]}, and must stay on your machine.",
    ],
)
def test_a_lookalike_is_not_masked(detectors, text):
    assert detectors.mask_text(text) == text


def test_national_phone_numbers_follow_regions():
    text = "020 7946 0958, 01 42 68 53 00"
    patterns = build_patterns([{"detector": "phone", "regions": ["GB", "FR"]}])
    assert patterns.mask_text(text) == "[phone], [phone]"
    assert build_patterns([{"detector": "phone"}]).mask_text(text) == text


def test_a_long_match_is_masked_to_its_end(detectors):
    text = PRIVATE_KEY.replace(KEY_BODY, KEY_BODY * 1000) + " Done."
    pieces = [text[start : start + 3] for start in range(0, len(text), 3)]
    assert apply_masks(text, merge_matches(match_stream(detectors, pieces))) == "[secret] Done."


@pytest.mark.parametrize(
    ("entries", "text", "undecided"),
    [
        ([{"detector": "card"}], "The number is", ""),
        ([{"detector": "card"}], "It is 4111 11", "4111 11"),
        ([{"detector": "card"}], "It is 4111, or", ""),
        (ALL_DETECTORS, "The number is", "is"),
        (ALL_DETECTORS, f"{PRIVATE_KEY}, ", ""),
        ([{"name": "x", "regex": r"ACME-\d{6}"}], "ACME-12 or ACM", "ACM"),
        ([{"name": "x", "regex": "(?s)<a>.*?</a>"}], "<a>1</a> and", ""),
    ],
)
def test_only_what_may_become_a_match_is_undecided(entries, text, undecided):
    matcher = StreamMatcher(build_patterns(entries))
    for character in text:
        matcher.add_text(character)
    assert text[matcher.decided_length :] == undecided


def test_mixed_values_match_in_a_stream_as_in_the_whole_text(detectors):
    rng = Random(0)
    fragments = [" ", " ", "-", ".", "\n", "1", "x", "@", "号", "call ", "SSN ", "\\n", "_"]
    fragments += [part for _, value in NAMED_VALUES for part in (value, value[: len(value) // 2])]
    for _ in range(500):
        text = "".join(rng.choices(fragments, k=6))
        matches = match_stream(detectors, split_randomly(text, rng))
        assert get_spans(matches) == get_spans(detectors.find_matches(text)), text


def make_random_regex(rng, depth=0):
    atoms = ["a", "b", "é", ".", "[ab]", "[^a]", r"[]a]", r"\pL", r"\x61", r"\Qa.\E", "[[:space:]]"]
    parts = []
    for _ in range(rng.randint(1, 3)):
        part = rng.choice(atoms)
        if depth < 2 and rng.random() < 0.3:
            alternatives = [make_random_regex(rng, depth + 1) for _ in range(rng.randint(1, 2))]
            part = f"{rng.choice(['(', '(?:', '(?i:', '(?s:'])}{'|'.join(alternatives)})"
        parts.append(part + rng.choice(["", "", "", "*", "+", "?", "+?", "*?", "{2}", "{1,2}"]))
        parts.append(rng.choice([""] * 12 + [r"\b", r"\B", "$", "^", "(?m:$)", "(?m:^)", "(?i)"]))
    return "".join(parts)


@pytest.mark.parametrize("max_prefix_scan_length", [0, 512])
def test_random_regexes_match_in_a_stream_as_in_the_whole_text(monkeypatch, max_prefix_scan_length):
    monkeypatch.setattr(compiled, "_MAX_PREFIX_SCAN_LENGTH", max_prefix_scan_length)
    rng, match_count = Random(0), 0
    for _ in range(400):
        # The literal keeps a regex from matching the empty string.
        regexes = [make_random_regex(rng) + rng.choice("ab"), "a" + make_random_regex(rng)]
        patterns = build_patterns({"name": f"p{i}", "regex": r} for i, r in enumerate(regexes))
        for _ in range(8):
            text = "".join(rng.choices("aaabbAé. \n", k=rng.choice([8, 50])))
            expected = get_spans(patterns.find_matches(text))
            matches = match_stream(patterns, split_randomly(text, rng))
            assert get_spans(matches) == expected, (regexes, text)
            match_count += len(expected)
    assert match_count > 1000


def build_config(patterns, **fields):
    return AnswerConfig(kind="answer", model="m", patterns=patterns, **fields)


def evaluate_stage(stage, patterns, turns=(), calls=(), **fields):
    policy = Policy.from_config("a", build_config(patterns, **fields), JudgeResources())
    conversation = tuple(Turn(*turn) for turn in turns)
    policy_input = PolicyInput(Caller("c"), conversation=conversation, calls=calls)
    results = asyncio.run(policy.evaluate_stage(stage, policy_input))
    return results, policy_input.apply_edits(results)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{}], "either detector or regex"),
        ([{"detector": "card", "regex": "a"}], "either detector or regex"),
        ([{"regex": "a"}], "needs a name"),
        ([{"detector": "card", "targets": ["tool-calls"]}], 'needs action = "deny"'),
        ([{"detector": "card", "targets": []}], "at least 1"),
        ([{"detector": "card", "regions": ["DE"]}], "regions applies only"),
        ([{"detector": "card"}, {"detector": "card"}], "two patterns named"),
        ([{"detector": "phone", "regions": ["UK"]}], "unknown country code UK"),
        ([{"name": "x", "regex": "(a"}], r'"x" is invalid: missing \)'),
        ([{"name": "x", "regex": r"(a)\1"}], "invalid escape"),
        ([{"name": "x", "regex": "a*"}], "matches the empty string"),
        ([{"name": "x", "regex": r"\C"}], "part of a character"),
    ],
)
def test_an_invalid_pattern_is_refused_with_its_cause(entries, message):
    with pytest.raises((ValidationError, ConfigError), match=message):
        evaluate_stage("request", entries)


def test_every_targeted_turn_is_masked_and_counted():
    turns = [(role, f"{CARD}!") for role in ("system", "user", "assistant", "tool", "user")]
    entry = {"detector": "card", "targets": ["user", "tool-results"]}
    (result,), edited = evaluate_stage("request", [entry], turns)
    assert result.verdict.allow
    assert result.mask_counts == {"user": 2, "tool-results": 1}
    assert edited.replacements == dict.fromkeys([1, 3, 4], "[card]!")
    assert edited.conversation[1].text == f"{CARD}!"


@pytest.mark.parametrize(
    ("targets", "expected", "counts"),
    [
        (["user"], "[card] <file>[card]</file>", {"user": 2}),
        (["tool-results"], f"{CARD} <file>[card]</file>", {"tool-results": 1}),
        (["user", "tool-results"], "[card] <file>[card]</file>", {"user": 2}),
    ],
)
def test_unread_hides_nothing_from_a_pattern(targets, expected, counts):
    turns, entry = (
        [("user", f"{CARD} <file>{CARD}</file>")],
        {"detector": "card", "targets": targets},
    )
    (result,), edited = evaluate_stage("request", [entry], turns, unread=["file"])
    assert (edited.replacements, result.mask_counts) == ({0: expected}, counts)


def test_a_denying_match_denies_the_last_exchange_and_drops_an_earlier_one():
    entry = {"detector": "secret", "action": "deny", "targets": ["user"]}
    turns = [("user", f"Use {AWS_KEY}")]
    (result,), _ = evaluate_stage("request", [entry], turns, keep_denied_days=1)
    assert (result.verdict.denies, result.verdict.reason, result.verdict.turn) == (True, "match", 0)
    assert result.text == "Use [secret]"
    (result,), edited = evaluate_stage(
        "request", [entry], [*turns, ("assistant", ""), ("user", "Hi")]
    )
    assert result.verdict.allow
    assert edited.dropped_turns == {0, 1}


def test_a_mask_does_not_hide_a_denying_match():
    entries = [
        {"detector": "email", "targets": ["user"]},
        {"name": "internal", "regex": r"@corp\.acme", "action": "deny", "targets": ["user"]},
    ]
    results, _ = evaluate_stage("request", entries, [("user", "ann@corp.acme.com")])
    assert [result.verdict.name for result in results if result.verdict.denies] == ["internal"]


def test_a_shadow_pattern_reports_a_match_and_changes_nothing():
    entry = {"detector": "card", "targets": ["user"], "mode": "shadow"}
    (result,), edited = evaluate_stage("request", [entry], [("user", CARD)])
    assert (result.verdict.allow, result.verdict.enforced) == (False, False)
    assert not edited.replacements


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (ToolCall("f", {"note": "hello", "amount": 1.5, "cc": None}), None),
        (ToolCall("f", {"a": [{"b": f"x\n{CARD}"}]}), "match"),
        (ToolCall("f", {"number": 4111111111111111}), "match"),
        (ToolCall("f", {CARD: True}), "match"),
        (ToolCall(CARD, {}), "match"),
        (ToolCall("", {}, "malformed", f"<tool_call>{CARD}"), "match"),
        (ToolCall("", {}, "malformed", "<tool_call>{"), "malformed"),
    ],
)
def test_a_match_anywhere_in_a_call_denies_it(call, reason):
    entry = {"detector": "card", "action": "deny", "targets": ["tool-calls"]}
    results, _ = evaluate_stage("tool_call", [entry], calls=[call], keep_denied_days=1)
    assert next((r.verdict.reason for r in results if r.verdict.denies), None) == reason
    assert "1111" not in "".join(result.text for result in results)


def test_user_said_reads_the_unmasked_turn_and_the_retained_call_is_masked():
    (result,), _ = evaluate_stage(
        "tool_call",
        [{"detector": "card", "targets": ["user"]}],
        [("user", "Pay with 4111111111111111")],
        [ToolCall("pay", {"card": 4111111111111111})],
        tools={"pay": "user_said(args.card)"},
        keep_tool_calls_days=1,
    )
    assert result.verdict.allow
    record = RetainedCall.parse_text(result.text)
    assert (record.arguments, record.user_said) == ({"card": "[card]"}, ["Pay with [card]"])


@pytest.mark.parametrize(
    ("old", "new", "removals"),
    [
        ([{"detector": "card"}], [], ["patterns[0]"]),
        ([{"detector": "card", "mode": "shadow"}], [], []),
        ([{"detector": "card", "action": "deny"}], [{"detector": "card"}], ["patterns[0].action"]),
        (
            [{"detector": "card", "targets": ["user", "answer"]}],
            [{"detector": "card", "targets": ["user"]}],
            ["patterns[0].targets[1]"],
        ),
    ],
)
def test_a_reload_that_loses_an_enforced_pattern_needs_a_signal(old, new, removals):
    assert find_unsafe_removals(build_config(old), build_config(new)) == removals


def test_patterns_without_a_match_share_one_verdict():
    entries = [entry | {"targets": ["user"]} for entry in ALL_DETECTORS]
    for text, name in (("Hello", "patterns"), (CARD, "card")):
        (result,), _ = evaluate_stage("request", entries, [("user", text)])
        assert (result.verdict.name, result.verdict.allow) == (name, True)


def test_policy_test_applies_the_patterns_of_tool_calls(tmp_path):
    pattern = {"detector": "secret", "action": "deny", "targets": ["tool-calls"]}
    host = {"kind": "answer", "tools": {"f": "true"}, "patterns": [pattern]}
    cases = [
        {"call": {"name": "f", "arguments": {"note": note}}, "expected": expected}
        for note, expected in (("hello", "allow"), (AWS_KEY, "deny"))
    ]
    paths = write_config(tmp_path, hosts={"a": host}), write_jsonl(tmp_path / "cases.jsonl", cases)
    result = CliRunner().invoke(app, ["policy", "test", *map(str, paths)])
    assert (result.exit_code, result.stdout) == (0, "2 of 2 cases passed.\n")
