import asyncio

import pytest

from logitgate.server.config import load_config
from logitgate.server.errors import ConfigError
from logitgate.server.policy.calls import parse_tool_call
from logitgate.server.policy.check import build_offline_policies
from logitgate.server.policy.conversation import (
    ToolCall,
    Turn,
    group_exchanges,
    strip_unread_blocks,
)
from logitgate.server.policy.judges.judge import PolicyInput
from logitgate.server.policy.rules import RequestFacts
from logitgate.server.request_context import Caller
from logitgate.server.snapshot import find_restart_keys
from tests.support.servers import API_KEY, make_answer_config, run_cli, write_config


@pytest.mark.parametrize(
    "arguments",
    ['{"a": 1, "a": 2}', '{"a": NaN}', '{"a": 1e999}', '{"a": 1', "[1]", "{} {}", "[" * 9999],
)
def test_arguments_that_two_readers_could_read_differently_are_malformed(arguments):
    assert parse_tool_call("f", arguments).fault == "malformed"


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("<context>a</context> mine", "mine"),
        ('<context id="1">a</context> sing </context> mine', "mine"),
        ("my <note>a<context></note>b</context> own", "my own"),
        ("<context> never closed", "<context> never closed"),
        ("</context> mine <context>", "</context> mine <context>"),
        ("<contexts>mine</context>", "<contexts>mine</context>"),
    ],
)
def test_unread_runs_from_a_tags_first_opening_to_its_last_closing(text, read):
    user, tool = strip_unread_blocks((Turn("user", text), Turn("tool", text)), ["context", "note"])
    assert (" ".join(user.text.split()), tool.text) == (read, text)


def test_a_user_turn_that_only_brings_results_continues_its_exchange():
    roles = ["system", "assistant", "user", "assistant", "tool", "user", "system", "user"]
    turns = tuple(Turn(role, "" if index > 4 else "Hi") for index, role in enumerate(roles))
    assert group_exchanges(turns) == [[1], [2, 3, 4, 5], [7]]


def load_host_config(directory, **fields):
    return load_config(
        write_config(directory, hosts={"a": make_answer_config("m", tool_parser="hermes") | fields})
    )


def build_policy(directory, **fields):
    return build_offline_policies(load_host_config(directory, **fields))["a"]


def test_a_hosts_rule_reads_the_claims_and_the_request_of_each_request(tmp_path):
    policy = build_policy(tmp_path, rule="claims.level == 1 && request.max_tokens < 9")

    def is_allowed(level, tokens):
        policy_input = PolicyInput(
            Caller("same", claims={"level": level}), RequestFacts(max_tokens=tokens)
        )
        (result,) = asyncio.run(policy.evaluate_stage("request", policy_input))
        return result.verdict.allow

    cases = [(1, 8), (1, 9), (1, 8), ("1", 8), (2, 8), (1, 8), ([1], 8)]
    assert [is_allowed(*case) for case in cases] == [case == (1, 8) for case in cases]


def test_a_tools_rule_reads_its_arguments_the_user_and_earlier_calls(tmp_path):
    tools = {
        "refund": "args.amount + 1 <= 101 && !called.exists(c, c.name == 'refund')",
        "mail": "user_said(args.to)",
    }
    turns = (Turn("user", "Tell a@b.c"), Turn("user", "and d@e.f"), Turn("tool", "g@h.i"))

    def get_reasons(*calls, conversation=turns, **more):
        policy_input = PolicyInput(
            Caller("c"), conversation=conversation, dropped_turns=frozenset([1]), calls=calls
        )
        results = asyncio.run(
            build_policy(tmp_path, tools=tools | more).evaluate_stage("tool_call", policy_input)
        )
        return [(result.verdict.name, result.verdict.reason) for result in results]

    refund = parse_tool_call("refund", '{"amount": 100.0}')
    assert get_reasons(refund, refund) == [("refund", None), ("refund", "false")]
    assert get_reasons(refund, conversation=(Turn("assistant", "", (refund,)),)) == [
        ("refund", "false")
    ]
    mails = [ToolCall("mail", {"to": to}) for to in ("a@b.c", "d@e.f", "g@h.i")]
    assert [reason for _, reason in get_reasons(*mails)] == [None, "false", "false"]
    assert get_reasons(ToolCall("made up", {})) == [("*", "unlisted")]
    assert get_reasons(ToolCall("made up", {}), **{"*": "true"}) == [("*", "not_offered")]


def test_every_setting_is_in_the_hash(tmp_path, numbers_screen):
    screen = {"path": str(numbers_screen)}
    base = {"rule": "true", "condition": "required", "screens": [screen], "tools": {"f": "true"}}
    changes = [
        {},
        {"rule": "false"},
        {"on_denial": "error"},
        {"on_denial": {"say": "No."}},
        {"keep_denied_days": 1},
        {"keep_tool_calls_days": 1},
        {"shadow_tools": {}},
        {"screens": [screen | {"threshold": 1}]},
        {"screens": [screen | {"reads": "last"}]},
        {"screens": [screen | {"mode": "shadow"}]},
        {"screens": []},
        {"tools": {}},
        {"tools": {"f": {"allow": "true", "allowed_args": []}}},
        {"condition": "optional"},
    ]
    hashes = [build_policy(tmp_path, **base | change).sha256 for change in changes]
    assert len(set(hashes)) == len(changes)
    assert build_policy(tmp_path, **base | {"tools": {"f": {"allow": "true"}}}).sha256 == hashes[0]


def test_a_policy_keeps_the_hash_that_earlier_receipts_recorded(tmp_path):
    policy = build_policy(
        tmp_path,
        rule="claims.level >= 3",
        on_denial={"say": "No."},
        keep_denied_days=2,
        unread=["context"],
        tools={"find": "true", "*": "false", "refund": "args.amount <= 100"},
        shadow_tools={"find": "false"},
    )
    assert [policy.sha256, build_policy(tmp_path).sha256] == [
        "0bab6d18eff712785c6aa8f57f46e762651eeaa211b08087fe33d44bac50fc8e",
        "71f93fcd3337c6e533fd7aab0d469475b4410b0a2b81dc993f7ee9bab74bd92c",
    ]


def test_what_no_reload_changes_is_named(tmp_path):
    running = load_host_config(tmp_path)
    hosts = {"a": make_answer_config("m", context=64, rule="true"), "b": make_answer_config("m")}
    loaded = load_config(write_config(tmp_path, hosts=hosts, port=1, api_keys=[API_KEY]))
    named = ["port", "hosts.a.context", "hosts.a.tool_parser", "hosts.b"]
    assert find_restart_keys(running, loaded) == named


def test_a_policy_that_cannot_hold_is_refused_with_no_model(
    tmp_path, numbers_screen, answers_screen
):
    user, answers = ({"path": str(path)} for path in (numbers_screen, answers_screen))
    for fields, cause in (
        ({"tools": {"f": "arg.a"}}, r"hosts\.a: tools\.f: The rule reads `arg`"),
        ({"screens": [user, user]}, "same name"),
        ({"screens": [user | {"runs_on": "b"}]}, "no answer host"),
        ({"screens": [{"path": "nowhere"}]}, "missing"),
        ({"screens": [user], "unread": ["context"]}, "enforced answer screen"),
        ({"screens": [user, answers | {"mode": "shadow"}], "unread": ["c"]}, "enforced answer"),
        ({"on_denial": "say"}, "on_denial: must be"),
    ):
        with pytest.raises(ConfigError, match=cause):
            build_policy(tmp_path, **fields)
    assert build_policy(tmp_path, screens=[user, answers], unread=["context"]).unread


def test_rule_check_takes_every_variable_and_prints_the_reason():
    rule = "claims.a && request.stream && user_said(args.to) && called[0].args.n == 1"
    options = [
        "--claims",
        '{"a": true}',
        "--request",
        '{"stream": true}',
        "--user-said",
        "Tell Bo.",
    ]
    options += ["--called", '[{"name": "f", "args": {"n": 1}}]', "--args"]
    results = [
        run_cli("rule", "check", rule, *options, args) for args in ('{"to": "Bo"}', "{}", "{")
    ]
    assert [(r.returncode, r.stdout.strip()) for r in results] == [
        (0, "allow"),
        (1, "deny: 'to' is missing (failed:missing:to)"),
        (2, ""),
    ]
    assert (
        "--request: steam" in run_cli("rule", "check", "true", "--request", '{"steam": 1}').stderr
    )


def test_config_check_reads_the_keys_unless_told_not_to_and_leaves_no_state(tmp_path):
    settings = {"api_keys_file": "absent", "state_dir": "state"}
    file = write_config(
        tmp_path, hosts={"a": make_answer_config("nobody/no-model", rule="true")}, **settings
    )
    assert "Cannot read keys" in run_cli("config", "check", file).stderr
    assert "a: policy_sha256 " in run_cli("config", "check", file, "--no-secrets").stdout
    (tmp_path / "absent").write_text(API_KEY)
    assert (run_cli("config", "check", file).returncode, (tmp_path / "state").exists()) == (
        0,
        False,
    )


def test_config_check_refuses_tool_rules_on_a_host_with_no_tool_parser(tmp_path):
    file = write_config(tmp_path, hosts={"a": make_answer_config("m", tools={"f": "true"})})
    result = run_cli("config", "check", file)
    assert (result.returncode, "tool_parser" in result.stderr) == (2, True)
