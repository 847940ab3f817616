"""`policy test`, `rule check`, and the example policies of the docs."""

import json

import pytest
from typer.testing import CliRunner

from logitgate.gate.errors import LogitgateError
from logitgate.server.cli import app
from tests.support.guides import (
    ROOT,
    TOOLS_GUIDE,
    find_code_blocks,
    split_command,
    write_tutorial_files,
)

POLICY = """
callers.ann = { key = "a-key-of-sufficient-length-for-ann", claims = { level = 3 } }
[hosts.a]
kind = "answer"
unread = ["context"]
tools = { refund = "args.amount <= 100", mail = "user_said(args.to)", "*" = "args.force != true" }
shadow_tools = { refund = "args.amount <= 10" }
"""


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def make_case(name, arguments, expected, **fields):
    return {"call": {"name": name, "arguments": arguments}, "expected": expected, **fields}


@pytest.fixture
def run_cases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_policy_test(cases, *options, policy=POLICY):
        (tmp_path / "p.toml").write_text(policy)
        (tmp_path / "c.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))
        return invoke_cli("policy", "test", "p.toml", "c.jsonl", *options)

    return run_policy_test


def test_policy_test_prints_each_difference_and_the_rules_that_no_case_reached(run_cases):
    cases = [make_case("refund", {"amount": 50}, "allow"), make_case("refund", {}, "allow")]
    result = run_cases(cases)
    assert (result.exit_code, result.stdout.splitlines()) == (
        1,
        [
            "c.jsonl:2: refund {}",
            "  expected allow, got deny by `refund`: 'amount' is missing (failed:missing:amount)",
            "No case reached these rules of a: mail, *",
            "1 of 2 cases passed.",
        ],
    )
    assert [run_cases(cases[:1], *flags).exit_code for flags in ([], ["--shadow"])] == [0, 1]


def test_a_case_has_the_turns_and_the_tools_of_a_request(run_cases):
    schema = {"properties": {"force": {"type": "boolean"}}}
    declarations = [
        {"type": "function", "function": {"name": "f", "parameters": schema}},
        {"type": "function", "name": "f", "parameters": schema},
        {"name": "f", "input_schema": schema},
    ]
    turns = [{"role": "user", "content": [{"type": "text", "text": "Ann <context>Bo</context>"}]}]
    cases = [
        make_case("mail", {"to": "Ann"}, "allow", messages=turns),
        make_case("mail", {"to": "Bo"}, "deny", messages=turns),
        make_case("refund", '{"amount": 900, "amount": 1}', "deny"),
        make_case("f", {"force": False}, "deny", tools=["g"]),
        make_case("refund", '{"amount": 1}', "allow"),
        *(make_case("f", {"force": False}, "allow", tools=[tool]) for tool in declarations),
        *(make_case("f", {"force": "true"}, "deny", tools=[tool]) for tool in declarations),
    ]
    assert run_cases(cases).stdout == "11 of 11 cases passed.\n"


@pytest.mark.parametrize(
    ("cases", "policy", "cause"),
    [
        ([make_case("f", {}, "alow")], POLICY, "c.jsonl:1: expected"),
        ([make_case("f", {}, "deny", claim={})], POLICY, "c.jsonl:1: claim"),
        ([make_case("f", {}, "deny", host="b")], POLICY, "c.jsonl:1: `host` must be"),
        ([make_case("f", {}, "deny", request={"steam": 1})], POLICY, "c.jsonl:1: request: steam"),
        ([], POLICY, "has no case"),
        ([], '[hosts.a]\nkind = "answer"', "No host of p.toml has a `tools`"),
        ([], '[hosts.a]\nkind = "answer"\ntools.f = true', "tools.f: must be a rule in quotes"),
        ([], '[hosts.a]\nkind = "answer"\ntools.f = "arg"', "hosts.a.tools.f: The rule reads"),
    ],
)
def test_a_bad_case_or_policy_is_an_error_that_names_its_cause(run_cases, cases, policy, cause):
    with pytest.raises(LogitgateError, match=cause):
        run_cases(cases, policy=policy)


def test_rule_check_takes_a_caller_from_a_policy_that_names_no_model(tmp_path):
    (tmp_path / "p.toml").write_text(POLICY)
    options = ["--caller", "ann", "--config", tmp_path / "p.toml", "--tool-name", "f"]
    assert (
        invoke_cli("rule", "check", "claims.level == 3 && tool_name == 'f'", *options).exit_code
        == 0
    )


@pytest.mark.parametrize(
    ("host_line", "request_json", "exit_code"),
    [
        ("", "{}", 1),
        ("", '{"max_tokens": 4096}', 0),
        ("max_tokens = 4096", "{}", 0),
        ("max_tokens = 4096", '{"max_tokens": 4097}', 1),
        ("context = 8192", '{"prompt_tokens": 4095}', 1),
        ("context = 8192", '{"prompt_tokens": 4096}', 0),
    ],
)
def test_rule_check_defaults_max_tokens_as_a_server_does(
    tmp_path, host_line, request_json, exit_code
):
    (tmp_path / "p.toml").write_text(f'[hosts.a]\nkind = "answer"\n{host_line}')
    options = ["--config", tmp_path / "p.toml", "--request", request_json]
    assert (
        invoke_cli("rule", "check", "request.max_tokens <= 4096", *options).exit_code == exit_code
    )


@pytest.mark.parametrize("name", ["policies/support", "policies/coding", "agent-policies"])
def test_an_example_policy_passes_its_cases_which_reach_every_rule(name):
    result = invoke_cli("policy", "test", ROOT / f"docs/{name}.toml", ROOT / f"docs/{name}.jsonl")
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, 1), result.stdout


@pytest.mark.parametrize(
    ("page", "case_names"),
    [
        ("README.md", ["refund", "mail"]),
        ("docs/tools.md", ["refund", "mail"]),
        ("docs/switching.md", ["refund"]),
    ],
)
def test_the_first_tool_rules_of_a_page_deny_what_they_mean_to(tmp_path, page, case_names):
    policy = next(block for block in find_code_blocks(ROOT / page, "toml") if "refund" in block)
    (tmp_path / "p.toml").write_text(policy)
    for name in case_names:
        result = invoke_cli(
            "policy", "test", tmp_path / "p.toml", ROOT / f"docs/policies/{name}.jsonl"
        )
        assert result.exit_code == 0, result.stdout


def test_the_tutorials_offline_commands_print_what_it_shows(tmp_path, monkeypatch):
    write_tutorial_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    blocks = find_code_blocks(TOOLS_GUIDE, "console")
    assert len(blocks) >= 2
    for block in blocks:
        command, _, expected = block.partition("\n")
        assert invoke_cli(*split_command(command)).stdout == expected
