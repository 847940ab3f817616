"""Which entry of a tool table decides a call, what its rule reads, and what is retained."""

import asyncio
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitgate.server.config import AnswerConfig
from logitgate.server.config.tools import ToolConfig, is_safe_to_remove_tool
from logitgate.server.policy.calls import parse_tool_call
from logitgate.server.policy.conversation import OfferedTool, ToolCall, Turn
from logitgate.server.policy.judges.judge import JudgeResources, PolicyInput
from logitgate.server.policy.policy import Policy
from logitgate.server.policy.retained_call import RetainedCall
from logitgate.server.policy.rules import RequestFacts
from logitgate.server.policy.tool_rules import CallContext, CompiledToolTable, ToolRule
from logitgate.server.policy.user_text import UserText
from logitgate.server.request_context import Caller


def judge_calls(tools, calls, *, offered=(), conversation=(), **host_fields):
    host = AnswerConfig(kind="answer", model="m", tools=tools, **host_fields)
    policy = Policy.from_config("a", host, JudgeResources())
    policy_input = PolicyInput(
        Caller("c", claims={"level": 2}),
        conversation=conversation,
        calls=calls,
        offered_tools=offered,
    )
    return asyncio.run(policy.evaluate_stage("tool_call", policy_input))


def get_reason(entry, args, schema=None, **options):
    offered = [OfferedTool("f", schema)]
    (result,) = judge_calls({"f": entry}, [ToolCall("f", args)], offered=offered, **options)
    return result.verdict.reason


TABLE = {
    "*": "true",
    "shell": "false",
    "mcp__*": "true",
    "mcp__admin__*": "false",
    "mcp__admin__status": "true",
    "files.delete": "false",
    "*_[x]": "tool_name == 'a_[x]'",
}


@pytest.mark.parametrize(
    ("name", "is_offered", "expected"),
    [
        ("find", True, ("*", None)),
        ("shell", True, ("shell", "false")),
        *((name, False, ("*", "not_offered")) for name in ("Shell", "shell ", "functions.shell")),
        ("mcp__docs__read", True, ("mcp__*", None)),
        ("mcp__docs__read", False, ("mcp__*", "not_offered")),
        ("mcp__admin__drop", True, ("mcp__admin__*", "false")),
        ("mcp__admin.drop", True, ("mcp__admin__*", "false")),
        ("mcp__admin__drop\nall", True, ("mcp__admin__*", "false")),
        ("mcp__admin__status", False, ("mcp__admin__status", None)),
        ("mcp__admin.status", True, ("mcp__admin__status", None)),
        ("files__delete", True, ("files.delete", "false")),
        ("a_[x]", True, ("*_[x]", None)),
        ("b_[x]", True, ("*_[x]", "false")),
        ("b_x", True, ("*", None)),
    ],
)
def test_the_exact_name_decides_then_the_strictest_wildcard_then_the_default(
    name, is_offered, expected
):
    offered = [OfferedTool("shell"), *[OfferedTool(name.replace(".", "__"))] * is_offered]
    (result,) = judge_calls(TABLE, [ToolCall(name, {})], offered=offered)
    assert (result.verdict.name, result.verdict.reason) == expected


@pytest.mark.parametrize("in_rule", ["mail.read", "mail__read"])
@pytest.mark.parametrize("in_history", ["mail.read", "mail__read"])
def test_called_matches_a_namespace_in_either_spelling(in_rule, in_history):
    conversation = (Turn("assistant", "", (ToolCall(in_history, {}),)),)
    rule = f"!called.exists(c, c.name == '{in_rule}')"
    assert get_reason(rule, {}, conversation=conversation) == "false"


NAMES = st.text("ab", min_size=1, max_size=3)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sets(st.text("ab*", min_size=1, max_size=3), min_size=1, max_size=3), NAMES)
def test_a_removal_that_is_called_safe_allows_no_denied_call(names, tool_name):
    removed, *remaining = sorted(names, reverse=True)
    context = CallContext(offered_tools=[OfferedTool(tool_name)])
    allowing = dict.fromkeys(remaining, ToolConfig(allow="true"))
    before, after = (
        CompiledToolTable("tools", table).evaluate_call(ToolCall(tool_name, {}), context).action
        for table in (allowing | {removed: ToolConfig(allow="false")}, allowing)
    )
    assert not (is_safe_to_remove_tool(removed, remaining) and (before, after) == ("deny", "allow"))


def test_a_line_that_nothing_else_matches_is_safe_to_remove():
    assert is_safe_to_remove_tool("refund", ["find", "mcp__*"])
    assert is_safe_to_remove_tool("mcp__a__*", ["mcp__b__*", "mcp__a__read"])
    assert is_safe_to_remove_tool("*", ["mcp__*"])
    assert not is_safe_to_remove_tool("a.b", ["a__b"])


def test_allowed_args_denies_any_other_argument_that_is_not_null():
    entry = {"allow": "true", "allowed_args": ["to"]}
    calls = [{}, {"to": 1, "bcc": None}, {"to": 1, "bcc": ""}, {"To": 1}]
    reasons = [get_reason(entry, args) for args in calls]
    assert reasons == [None, None, "unlisted_argument", "unlisted_argument"]


SCHEMA = {
    "type": "object",
    "required": ["id", "note"],
    "properties": {
        "id": {"type": "integer", "minimum": 5},
        "force": {"type": "boolean"},
        "price": {"type": "number"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "free": {"description": "No type."},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}},
        "pair": {"prefixItems": [{"type": "string"}, {"allOf": [{"type": ["integer"]}]}]},
        "labels": {"additionalProperties": {"type": "STRING"}},
        "remote": {"$ref": "other.json"},
        "cycle": {"$ref": "#/properties/cycle"},
        "fork": {"anyOf": [{"$ref": "#/$defs/fork0"}]},
    },
    "$defs": {
        "line": {"type": "object", "properties": {"count": {"type": "integer"}}},
        **{f"fork{n}": {"allOf": [{"$ref": f"#/$defs/fork{n + 1}"}] * 2} for n in range(40)},
        "fork40": {},
    },
}


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ({"id": 1, "price": 2, "note": None, "free": [], "other": 1, "force": None}, None),
        ({"lines": [{"count": 2}, {"count": None}], "pair": ["a", 1], "labels": {"a": "b"}}, None),
        ({"force": True}, "false"),
        ({"force": "true"}, "failed:type"),
        ({"force": 1}, "failed:type"),
        ({"id": 1.5}, "failed:type"),
        ({"id": True}, "failed:type"),
        ({"id": None}, "failed:type"),
        ({"note": 1}, "failed:type"),
        ({"lines": '[{"count": 2}]'}, "failed:type"),
        ({"lines": [{"count": "2"}]}, "failed:type"),
        ({"pair": ["a", "1"]}, "failed:type"),
        ({"labels": {"a": 1}}, "failed:type"),
        ({"remote": 1}, "failed:type"),
        ({"cycle": 1}, "failed:too_large"),
        ({"fork": 1}, "failed:too_large"),
    ],
    ids=str,
)
def test_a_rule_that_reads_args_gets_only_the_types_of_the_schema(args, reason):
    assert get_reason("!has(args.force) || args.force != true", args, SCHEMA) == reason
    assert get_reason("claims.level == 2", args, SCHEMA) is None


def test_an_optional_null_is_absent_unless_the_rule_compares_it_to_null():
    args = {"note": None, "force": None, "lines": [{"count": None}]}
    assert get_reason("args == {'lines': [{}]}", args, SCHEMA) is None
    assert get_reason("args.force != true", args, SCHEMA) == "failed:missing:force"
    assert get_reason("args.force == null && !has(args.note)", args, SCHEMA) is None


def test_a_long_history_of_large_calls_is_judged_by_the_names_alone():
    history = (Turn("assistant", "", (ToolCall("write", {"text": "\0" * 50_000}),)),) * 1500
    rule = "size(called.filter(c, c.name == 'write')) == 1500"
    assert get_reason(rule, {}, conversation=history) is None


def test_user_said_skips_an_unread_tag_that_never_closes():
    options = {"conversation": (Turn("user", "Tell Ann <context> Tell Bo"),), "unread": ["context"]}
    reasons = [get_reason("user_said(args.to)", {"to": to}, **options) for to in ("Ann", "Bo")]
    assert reasons == [None, "false"]


CALLS = [ToolCall("f", {"n": 1}), ToolCall("f", {"n": 2}), parse_tool_call("f", '{"n": 1, "n')]


def test_keep_denied_days_retains_denied_calls_and_a_malformed_one_as_written():
    results = judge_calls({"f": "args.n == 1"}, CALLS, keep_denied_days=3)
    assert [(result.text, result.retention_days) for result in results] == [
        ("", 0),
        ('{"name": "f", "arguments": {"n": 2}}', 3),
        ('{"n": 1, "n', 3),
    ]
    assert not any(result.retention_days for result in judge_calls({"f": "false"}, CALLS))


def test_keep_tool_calls_days_retains_each_call_once_with_what_the_rules_read():
    options = {"conversation": (Turn("user", "Use 1"),), "keep_tool_calls_days": 7}
    options["offered"] = [OfferedTool("f", {"type": "object"}), OfferedTool("g")]
    shadow_tools = {"f": "user_said(args.n)"}
    results = judge_calls({"f": "args.n == 1"}, CALLS, shadow_tools=shadow_tools, **options)
    assert [result.retention_days for result in results] == [7, 7, 7, 0, 0, 0]
    records = [RetainedCall.parse_text(result.text) for result in results[:3]]
    assert [(record.call, record.action) for record in records] == list(
        zip(CALLS, ["allow", "deny", "deny"], strict=True)
    )
    assert records[2].raw_text == CALLS[2].raw_text
    assert (records[0].claims, records[0].user_said, records[0].called, records[0].tools) == (
        {"level": 2},
        ["Use 1"],
        None,
        options["offered"][:1],
    )
    (result,) = judge_calls({"f": "true"}, CALLS[:1], **options)
    assert "user_said" not in json.loads(result.text)


def test_the_rules_of_the_first_releases_docs_keep_their_verdicts():
    """The file has the verdicts that version 0.1.0 gave, with its own CEL library."""
    lines = Path(__file__).with_name("released_rule_verdicts.jsonl").read_text().splitlines()
    user_text = UserText(["Tell ann@example.com about Le Marais, add an event."])
    assert len(lines) == 27
    for row in map(json.loads, lines):
        rule = ToolRule(row["rule"])
        for expected in ("allow", "deny"):
            for case in row.get(expected, []):
                request = RequestFacts(max_tokens=case.get("max_tokens", 0))
                called = [ToolCall(name, {}) for name in case.get("called", [])]
                context = CallContext(case.get("claims", {}), request, called, user_text)
                denial = rule.evaluate(ToolCall("f", case.get("args", {})), context)
                assert ("deny" if denial else "allow") == expected, (row["rule"], case)


def test_a_result_has_the_calls_own_name_in_a_form_that_can_be_stored():
    (result,) = judge_calls({"a*": "true"}, [ToolCall("ab\0\ud800", {})])
    assert (result.verdict.name, result.tool_name) == ("a*", "ab\\x00\\ud800")
