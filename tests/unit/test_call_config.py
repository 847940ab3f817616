"""`require_approval`, `retry_message` and `limits`: their config, decisions and `policy test`."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from logitgate.server.config import AnswerConfig, Config, find_unsafe_removals
from logitgate.server.errors import ConfigError
from logitgate.server.policy.check import build_offline_policies
from logitgate.server.policy.conversation import OfferedTool, ToolCall
from logitgate.server.policy.tool_rules import CallContext, CompiledToolTable
from tests.unit.test_policy_commands import invoke_cli

EXAMPLES = Path(__file__).parent.parent.parent / "docs/policies"
LIMIT = {"group_by": "args.who", "window": "24h", "max_calls": 3}
ENTRY = {"allow": "false", "require_approval": "true", "retry_message": "No.", "limits": [LIMIT]}


def make_host(**fields):
    return AnswerConfig(kind="answer", model="m", **fields)


def build_policy(**fields):
    return build_offline_policies(Config(hosts={"a": make_host(**fields)}))["a"]


def decide_call(tools, name="f", **args):
    table = CompiledToolTable("tools", make_host(tools=tools).tools)
    return table.evaluate_call(ToolCall(name, args), CallContext(offered_tools=[OfferedTool(name)]))


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"allow": "true", "require_approval": "args.missing"}, None),
        ({"allow": "false", "require_approval": "true"}, "require_approval"),
        ({"allow": "false", "require_approval": "false"}, "false"),
        ({"allow": "false", "require_approval": "args.missing"}, "failed:missing:missing"),
        ({"allow": "args.missing", "require_approval": "true"}, "failed:missing:missing"),
        ({"allow": "false", "require_approval": "true", "allowed_args": []}, "unlisted_argument"),
    ],
)
def test_only_a_false_allow_leads_to_an_approval(entry, reason):
    assert decide_call({"f": entry}, x=1).reason == reason


@given(st.lists(st.sampled_from(["allow", "require_approval", "deny"]), min_size=3, max_size=3))
def test_the_strictest_wildcard_applies_and_all_their_limits_count(actions):
    tools = {
        name: {
            "allow": str(action == "allow").lower(),
            "require_approval": str(action != "deny").lower(),
            "limits": [LIMIT],
        }
        for name, action in zip(("a*", "*b*", "*c"), actions, strict=True)
    }
    decision = decide_call(tools, "abc", who="ann")
    expected = next(action for action in ("deny", "require_approval", "allow") if action in actions)
    assert (decision.action, len(decision.limits)) == (expected, 0 if expected == "deny" else 3)


def test_a_limit_needs_a_group_and_an_amount_that_is_not_negative():
    limit = LIMIT | {"group_by": "[args.who, tool_name]", "sum": "args.amount", "max_sum": 5}
    tools = {"f": {"allow": "true", "limits": [limit]}}
    for who in (17, 17.0, "17"):
        (evaluated,) = decide_call(tools, who=who, amount=0.5).limits
        assert (evaluated.group, evaluated.amount) == (["17", "f"], 0.5)
    for amount in (-1, "1", True, [1]):
        assert decide_call(tools, who="ann", amount=amount).reason == "failed:limit_amount"
    for who in ([None], {"a": 1}):
        assert decide_call(tools, who=who, amount=1).reason == "failed:limit_group"
    assert decide_call(tools, who="ann", amount=None).reason == "failed:missing:amount"


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        (LIMIT | {"window": "0h"}, "whole number"),
        (LIMIT | {"window": 60}, "whole number"),
        ({"window": "1h"}, "needs max_calls"),
        (LIMIT | {"sum": "args.amount"}, "together"),
        (LIMIT | {"group_by": "customer"}, r"tools\.f: limits\[0\]\.group_by: The rule reads"),
    ],
)
def test_a_bad_limit_is_refused_at_load(limit, message):
    with pytest.raises((ValidationError, ConfigError), match=message):
        build_policy(tools={"f": {"allow": "true", "limits": [limit]}})


def test_a_bad_webhook_url_or_approver_rule_is_refused_at_load():
    with pytest.raises(ValidationError, match="http or https"):
        make_host(approvals={"webhook_url": "hooks/approvals"})
    issuer = {"issuer": "https://id.example.com", "audience": "a", "approver": "args.x"}
    with pytest.raises(ConfigError, match=r"issuers\[0\]\.approver"):
        build_offline_policies(Config(hosts={"a": make_host()}, issuers=[issuer]))


def test_each_new_key_changes_the_hash_only_when_it_is_set_and_the_url_is_not_logged():
    base = build_policy(tools={"f": "false"})
    url = {"webhook_url": "http://127.0.0.1/secret", "wait_timeout": 120}
    same = build_policy(tools={"f": {"allow": "false", "limits": []}}, approvals=url)
    assert (same.terms, "approvals" in base.terms) == (base.terms, False)
    changed = [{"tools": {"f": {"allow": "false", key: ENTRY[key]}}} for key in ENTRY]
    changed += [
        {"tools": {"f": "false"}} | setting
        for setting in ({"max_tool_retries": 1}, {"approvals": {"max_pending": 1}})
    ]
    assert len({build_policy(**fields).sha256 for fields in changed}) == len(changed)


def test_a_limit_that_has_gone_needs_a_signal_and_an_approval_rule_does_not():
    def find_removals(entry):
        return find_unsafe_removals(make_host(tools={"f": ENTRY}), make_host(tools={"f": entry}))

    assert find_removals({"allow": "false", "limits": [LIMIT | {"max_calls": 9}]}) == []
    assert find_removals("false") == ["tools.f.limits"]
    assert find_removals(ENTRY | {"limits": []}) == ["tools.f.limits[0]"]


def test_policy_test_checks_approvals_limits_and_retry_messages(tmp_path):
    policy, cases = tmp_path / "p.toml", EXAMPLES / "refunds.jsonl"
    text = (EXAMPLES / "refunds.toml").read_text()
    for old, new, output in [
        ("", "", "9 of 9 cases passed"),
        ("max_calls = 2", "max_calls = 3", "expected deny, got allow"),
        ("max_calls = 2", 'sum = "args.amount", max_sum = 29', "exceeds limits[0]"),
        ("args.amount > 100", "true", "expected deny, got require_approval"),
        ("a manager must", "nobody can", "expected retry_message"),
    ]:
        policy.write_text(text.replace(old, new))
        result = invoke_cli("policy", "test", policy, cases)
        assert (result.exit_code, output in result.stdout) == (int(bool(old)), True), result.stdout
