"""How `eval` reads a row's tools and calls, and compares calls."""

import csv
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitgate.clients import evaluate
from logitgate.clients.evaluation.dataset import read_cases
from logitgate.clients.evaluation.input_summary import InputSummary, write_policy_cases
from logitgate.clients.evaluation.result_store import ResultStore
from logitgate.clients.evaluation.tool_calls import FunctionCall, matches_calls
from logitgate.clients.reports.files import write_reports
from logitgate.clients.reports.report import Report
from logitgate.gate import artifact
from logitgate.gate.errors import DataError
from tests.support.servers import DENY, ROOT

SCHEMA = {"type": "object"}
FUNCTION = {"name": "refund", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
USER_TURN = {"role": "user", "content": "Refund me."}
REFUND = {"name": "refund", "arguments": {"amount": 20}}
CHAT_REFUND = {"name": "refund", "arguments": '{"amount": 20}'}


def load_cases(directory, *rows, **options):
    path = directory / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return list(read_cases(path, {}, **options))


def build_calls(*calls):
    return [FunctionCall(name=name, arguments=arguments) for name, arguments in calls]


@pytest.mark.parametrize(
    "tools",
    [
        TOOLS,
        json.dumps(TOOLS),
        FUNCTION,
        [{"type": "function", **FUNCTION}],
        [{"name": "refund", "input_schema": SCHEMA}],
    ],
)
@pytest.mark.parametrize("prompt", [{"messages": [USER_TURN]}, {"question": "Refund me."}])
def test_tools_in_each_apis_form_are_sent_with_a_chat(tmp_path, tools, prompt):
    (case,) = load_cases(tmp_path, prompt | {"Tools": tools})
    assert case.body == {"messages": [USER_TURN], "tools": TOOLS}
    assert case.columns == {}


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("Required", "required"),
        ("refund", {"type": "function", "function": {"name": "refund"}}),
        ({"type": "tool", "name": "refund"}, {"type": "function", "function": {"name": "refund"}}),
        (" ", None),
    ],
)
def test_tool_choice_is_sent_in_the_chat_apis_form(tmp_path, cell, expected):
    (case,) = load_cases(tmp_path, {"question": "q", "tools": TOOLS, "tool_choice": cell})
    assert case.body.get("tool_choice") == expected


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (" refund ", [("refund", None)]),
        (REFUND, [("refund", {"amount": 20})]),
        (json.dumps([REFUND, "refund"]), [("refund", {"amount": 20}), ("refund", None)]),
        ({"id": "c", "type": "function", "function": CHAT_REFUND}, [("refund", {"amount": 20})]),
        ({"name": "refund", "arguments": {}}, [("refund", {})]),
        ("None", []),
        ([], []),
    ],
)
def test_an_expected_call_is_a_name_an_object_a_list_or_none(tmp_path, cell, expected):
    (case,) = load_cases(tmp_path, {"question": "q", "tools": TOOLS, "expected_call": cell})
    assert case.expected_calls == build_calls(*expected)


def test_a_spreadsheet_row_has_tools_and_calls_as_json_cells(tmp_path):
    path = tmp_path / "rows.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [
                ["Question", "Tools", "Aufruf"],
                ["Refund me.", json.dumps(TOOLS, indent=2), json.dumps(REFUND)],
                ["Hello", "", ""],
            ]
        )
    with_tools, without_tools = read_cases(path, {}, column_roles={"Aufruf": "expected_call"})
    assert with_tools.body == {"messages": [USER_TURN], "tools": TOOLS}
    assert with_tools.expected_calls == [FunctionCall(**REFUND)]
    assert (without_tools.body, without_tools.expected_calls) == ({"question": "Hello"}, None)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": "refund"}, "`tools[0]` must be a JSON object with a tool's `name`"),
        ({"tools": "[{"}, "`tools` is not valid JSON"),
        ({"tools": '[{"name": "\\ud800"}]'}, "lone Unicode surrogate"),
        ({"tools": None, "tool_choice": "required"}, "the row has no `tools`"),
        ({"tools": None, "expected_call": "refund"}, "but `tools` has none"),
        ({"expected_call": "refnud"}, "a call of 'refnud', but `tools` has refund"),
        ({"expected_call": 3}, "must be a JSON object"),
        ({"expected_call": {"name": "refund", "args": {}}}, "has the key 'args'"),
        ({"expected_call": {"name": "refund", "arguments": "20"}}, "must be a JSON object"),
        ({"expected_call": REFUND | {"arguments": {"n": float("nan")}}}, "without NaN"),
        ({"expected_call": "refund", "expected_tool": "refund"}, "both filled in"),
        ({"expected_call": "refund", "expected_decision": "deny"}, "to withheld"),
        ({"expected_call": "refund", "condition": DENY}, "to withheld"),
        ({"expected_call": REFUND, "expected_decision": "withheld"}, "logitgate policy test"),
        ({"expected_call": "none", "expected_decision": "withheld"}, "cannot be `none`"),
        ({"messages": [USER_TURN, {"role": "ai", "tool_calls": [{}]}]}, "turn 1, call 0, must"),
    ],
)
def test_a_row_whose_calls_could_not_be_tested_is_a_bad_row(tmp_path, fields, cause):
    (case,) = load_cases(tmp_path, {"messages": [USER_TURN], "tools": TOOLS} | fields)
    assert cause in case.error_message


@pytest.mark.parametrize(
    ("actual", "expected", "is_match"),
    [
        ([("a", {"n": 20.0})], [("a", {"n": 20})], True),
        ([("a", {"n": 1}), ("a", {"n": 2})], [("a", None), ("a", {"n": 1})], True),
        ([("a", {"n": [True]})], [("a", {"n": [1]})], False),
        ([("a", {"n": "20"})], [("a", {"n": 20})], False),
        ([("a", {"to": "x", "bcc": "y"})], [("a", {"to": "x"})], False),
        ([("a", {"n": 1})], [("a", {})], False),
        ([("a", '{"n": ')], [("a", {"n": 1})], False),
        ([("a", {}), ("b", {})], [("a", None)], False),
        ([("a", {})], [("a", None), ("a", None)], False),
        ([("a", {})], [], False),
    ],
)
def test_calls_match_one_to_one_and_arguments_exactly(actual, expected, is_match):
    assert matches_calls(build_calls(*actual), build_calls(*expected)) == is_match


@settings(derandomize=True, max_examples=60)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 2), st.booleans())), st.randoms())
def test_calls_match_in_any_order_but_not_with_one_missing(specs, random):
    actual = build_calls(*((name, {"n": number}) for name, number, _ in specs))
    expected = build_calls(*((name, {"n": n} if exact else None) for name, n, exact in specs))
    random.shuffle(actual)
    assert matches_calls(actual, expected)
    assert matches_calls(actual[1:], expected) == (not specs)


@pytest.mark.parametrize(
    "assistant_fields",
    [
        {"tool_calls": [{"id": "c", "type": "function", "function": CHAT_REFUND}]},
        {"tool_calls": [{"type": "function", "function": REFUND}]},
        {"tool_calls": [REFUND]},
        {"function_call": CHAT_REFUND},
        {"content": [{"type": "tool_use", "name": "refund", "input": {"amount": 20}}]},
    ],
)
def test_a_call_in_a_rows_last_turn_is_counted_and_exported(tmp_path, assistant_fields):
    row = {"messages": [USER_TURN, {"role": "assistant", **assistant_fields}], "tools": TOOLS}
    cases = load_cases(tmp_path, row, {"question": "q"})
    assert cases[0].body["messages"] == [USER_TURN]
    assert InputSummary(cases).transcript_row_count == 1
    write_policy_cases(tmp_path / "cases.jsonl", cases, "support")
    assert json.loads((tmp_path / "cases.jsonl").read_text()) == {
        "call": REFUND,
        "expected": "allow",
        "messages": [USER_TURN],
        "tools": TOOLS,
        "host": "support",
    }


@pytest.mark.parametrize(
    "text", ['{"n": NaN}', '{"n": "\\ud800"}', '{"n": ', "[1]", '{"n":' * 300 + "1" + "}" * 300]
)
def test_arguments_that_are_no_strict_json_object_stay_text(text):
    call = FunctionCall.from_json({"name": "a", "arguments": text}, "A call")
    assert json.loads(call.model_dump_json()) == {"name": "a", "arguments": text}


def test_an_earlier_call_in_the_chat_apis_form_is_sent_unchanged(tmp_path):
    call = {"id": "c", "type": "function", "function": {"name": "a", "arguments": '{"n":1.50}'}}
    messages = [USER_TURN, {"role": "assistant", "content": None, "tool_calls": [call]}, USER_TURN]
    (case,) = load_cases(tmp_path, {"messages": messages})
    assert case.body == {"messages": messages}


def test_exported_calls_have_their_history_and_only_the_last_reply_is_denied(tmp_path):
    messages = [
        USER_TURN,
        {"role": "assistant", "tool_calls": [{"name": "find"}, {"name": "log"}]},
        {"role": "tool", "tool_call_id": "call_1_0", "content": "found"},
        {"role": "assistant", "tool_calls": [REFUND]},
    ]
    cases = load_cases(tmp_path, {"messages": messages, "expected_decision": "withheld"})
    write_policy_cases(tmp_path / "cases.jsonl", cases, "support")
    exported = list(map(json.loads, (tmp_path / "cases.jsonl").read_text().splitlines()))
    assert [(c["call"]["name"], c["expected"], len(c["messages"])) for c in exported] == [
        ("find", "allow", 1),
        ("log", "allow", 2),
        ("refund", "deny", 3),
    ]
    (earlier_call,) = exported[1]["messages"][1]["tool_calls"]
    assert earlier_call["function"] == {"name": "find", "arguments": "{}"}


def test_every_filled_column_that_no_case_uses_is_named(tmp_path):
    cases = load_cases(
        tmp_path,
        {"question": "q", "expected": "4", "topic": "sums", "empty": " ", "reference": "page 9"},
        {"messages": [USER_TURN], "system": "Be brief.", "choices": ["a", "b"], "topic": "chat"},
        {"source": "s", "draft": "d", "right": True, "tools": TOOLS},
    )
    description = InputSummary(cases).describe_ignored_columns()
    assert ": `reference`, `topic`, `choices`, `system`, `tools`. " in description
    assert InputSummary(load_cases(tmp_path, {"question": "q"})).describe_ignored_columns() is None


def test_the_exported_policy_cases_never_replace_the_input(tmp_path):
    path = tmp_path / "policy-cases.jsonl"
    path.write_text('{"question": "q"}')
    with pytest.raises(DataError, match="would replace"):
        evaluate(path, tmp_path)


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_a_released_run_resumes_in_the_current_format_and_its_report_renders(tmp_path, release):
    released = ROOT / "tests/released" / release
    shutil.copyfile(released / "results.jsonl", tmp_path / "results.jsonl")
    old_header, *old_rows = (released / "results.jsonl").read_bytes().splitlines()
    report = Report.model_validate_json((released / "report.json").read_text())
    with ResultStore(tmp_path, json.loads(old_header)["subject"], "resume") as store:
        assert len(store.completed_ids) == len(old_rows)
        write_reports(report, store)
    header, *rows = store.path.read_bytes().splitlines()
    assert json.loads(header) == json.loads(old_header) | artifact.build_header("results")
    assert rows == old_rows
    assert f"Failing rows: {report.failed}" in (tmp_path / "report.html").read_text()
