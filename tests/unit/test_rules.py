"""CEL rules: their verdicts, their arithmetic and the bounds on their cost."""

import asyncio
import subprocess
import sys
import threading
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitgate.server.errors import ConfigError
from logitgate.server.policy.budget import offload_if_expensive
from logitgate.server.policy.cel import program
from logitgate.server.policy.rules import Rule

NESTED_LOOPS = "claims.a.all(x, claims.a.all(y, x + y >= 0))"


def get_reason(expression, **claims):
    denial = Rule(expression).evaluate({"claims": claims})
    return denial and denial.reason


@pytest.mark.parametrize(
    ("expression", "claims", "reason"),
    [
        ('claims.tenant == "acme" && claims.level >= 3', {"tenant": "acme", "level": 3}, None),
        ('"staff" in (claims.groups) && has(claims.groups)', {"groups": ["staff"]}, None),
        ('claims.mail.lowerAscii().split("@")[1].trim() == "a.b"', {"mail": "X@A.B "}, None),
        ("strings.quote(claims.a) == '\"(nope(\"' // nor(", {"a": "(nope("}, None),
        ("type(claims.a) == list && claims.a.exists(args, args > 1e0)", {"a": [2]}, None),
        ("timestamp(claims.a).getHours() / 2 == 1.5", {"a": "2020-01-01T03:00:00Z"}, None),
        ("claims.a.exists_one(x, x == 1) && size(claims.a) < 2.5", {"a": [1, 2]}, None),
        ("claims.a.map(x, x > 1, x * 2) + claims.a == [4, 1, 2]", {"a": [1, 2]}, None),
        ("claims.a.replace('a', 'b', 1) + 'c' == ['b', 'c'].join('a')", {"a": "aa"}, None),
        ("timestamp(claims.a) + duration('1h') > timestamp(3600)", {"a": 1}, None),
        (r"claims.a.matches('^\\w{1,255}$') && !'٣'.matches('\\d')", {"a": "a"}, None),
        ("claims.a.matches(claims.b) && size(claims.a) == 2", {"a": "éé", "b": "^é+$"}, None),
        ("claims.level >= 3", {"level": 2.5}, "false"),
        ("claims.levle != 3", {"level": 1}, "failed:missing:levle"),
        ("claims[claims.a] == 1", {"a": "a caller's text"}, "failed:missing"),
        ("claims.level >= 3", {"level": "9"}, "failed:type"),
        ("claims.level * 2 >= 3", {"level": "9"}, "failed:type"),
        ("claims.level + 1 >= 1", {"level": True}, "failed:type"),
        ("claims.a.b == 1", {"a": "text"}, "failed:type"),
        ("[timestamp(0)].all(t, t + claims.a > t)", {"a": 1}, "failed:type"),
        ("claims.level", {"level": 1}, "failed:not_boolean"),
        ("1 / claims.level == 1", {"level": 0}, "failed:error"),
        ("claims.a * claims.a > 0", {"a": 2**62}, "failed:error"),
        ("claims.a * claims.a > 0", {"a": 1e300}, "failed:error"),
        ("claims.a.matches(claims.b)", {"a": "a", "b": "("}, "failed:error"),
        ("claims.a == 'ok'", {"a": "ok\0rest"}, "failed:invalid_text"),
        ("'ok' in claims.a", {"a": {"ok\0": 1}}, "failed:invalid_text"),
        ("claims.a != 'x'", {"a": "\ud800"}, "failed:invalid_text"),
        ("claims.a == 1", {"a": 1, "unread": "\0" * 2**21}, None),
        (NESTED_LOOPS, {"a": [1] * 99}, None),
        (NESTED_LOOPS, {"a": [1] * 100}, "failed:too_large"),
        ("claims.a > 0", {"a": 2**64}, "failed:too_large"),
        ("size(claims.a) > 0", {"a": "x" * 2**21}, "failed:too_large"),
        ("size(claims.a) > 0", {"a": [1] * 40_000}, "failed:too_large"),
        ('claims.a.split("").all(x, true)', {"a": "x" * 10_000}, "failed:too_large"),
        ("claims.a.replace('x', claims.a) != ''", {"a": "x" * 500_000}, "failed:too_large"),
        ("claims.a.split('').join(claims.a) != ''", {"a": "x" * 50_000}, "failed:too_large"),
        ("claims.a.all(x, claims.b.lowerAscii() != x)",
         {"a": ["x"] * 5000, "b": "B" * 10**6}, "failed:too_large"),
        ("claims.a.all(x, x.lowerAscii() != 'y')", {"a": ["X" * 200] * 5000}, None),
    ],
    ids=lambda value: ascii(value)[:30],
)  # fmt: skip
def test_a_rule_allows_only_when_it_is_true_and_its_reason_quotes_no_value(
    expression, claims, reason
):
    assert get_reason(expression, **claims) == reason


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("claims.level >=", "not valid CEL: line 1, column 16"),
        ("clams.level > 1", "reads `clams`"),
        ("args.amount > 1", "reads `args`"),
        ("[1].all(x, true) && x", "reads `x`"),
        ("claims.a.lowercase()", "calls `lowercase`"),
        ('user_said("a")', "calls `user_said`"),
        ("is_subpath(claims.a)", "calls `is_subpath`"),
        ("get_url_host(1) == ''", "no matching overload for 'get_url_host'"),
        ("[duration('1s')].all(d, dyn(d) * 2 > 0)", "takes no timestamp, duration or type"),
        ("claims.a.map(x, type(x)).map(t, dyn(t)).join() == ''", "takes no timestamp"),
        ("claims.a.matches('(')", "invalid regular expression"),
        ("request.max_token < 5", "`request` has no `max_token`"),
        ("(" * 33 + "true" + ")" * 33, "nested 32 deep"),
        ("true || " * 3000 + "true", "16,384 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_a_rule_that_could_never_work_is_refused_when_it_loads(expression, cause):
    with pytest.raises(ConfigError, match=cause):
        Rule(expression)


@pytest.mark.parametrize(
    ("expression", "a", "b"),
    [
        ("claims.a / claims.b == 0.99", 99, 100),
        ("claims.a / claims.b > 0.2", 99.0, 100.0),
        ("claims.a * claims.b == 25", 12.5, 2),
        ("claims.a * claims.b == 59.97", 19.99, 3),
        ("claims.a + claims.b <= 0.3", 0.1, 0.2),
        ("claims.a - claims.b == -0.5", 1, 1.5),
        ("claims.a % claims.b == -1 && 7.5 % claims.b == 1.5", -7, 2),
        ("int(claims.a / claims.b) == 3 && [5, 6][claims.a / 7] == 6", 7, 2),
        ("claims.a != claims.b && claims.a - claims.b == 1", 2**53 + 1, 2**53),
        ("string(claims.a) == '1234567890123456789' && claims.b > 0", 1234567890123456789, 2**63),
    ],
)
def test_arithmetic_gives_what_a_person_computes(expression, a, b):
    assert get_reason(expression, a=a, b=b) is None


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 10**7), st.integers(1, 10**4))
def test_a_price_times_a_quantity_is_exact_to_the_cent(cents, quantity):
    total = float(Fraction(cents * quantity, 100))
    expression = "claims.a * claims.b == claims.c && claims.c / claims.b == claims.a"
    assert get_reason(expression, a=cents / 100, b=quantity, c=total) is None


JSON_VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, "a", "b"]),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from("ab"), values),
    max_leaves=8,
)
PATH_EXPRESSIONS = [
    "has(claims.a.b)",
    "claims.a['b'] == claims.b",
    "claims.a[0].a == 1",
    "claims.a[claims.b].a == 1",
    "'a' in claims.a",
    "size(claims.a) == 1",
    "claims.a.exists(x, x == 'a')",
    "claims.a.all(x, has(x.a))",
    "claims.a.exists(x, claims.a[x] == 1)",
    "size(claims.a.filter(x, x.a == 1)) == 1",
    "claims.a.filter(x, true) == claims.b",
    "claims.a.filter(x, has(x.a)).exists(y, y.b == 1)",
    "claims.a.filter(x, true)[0] == 'a'",
    "'a' in claims.a.filter(x, true)",
    "claims.a.map(x, true, x.a) == [1]",
    "claims.a.exists(claims, claims == 1)",
    "claims.a.exists(claims, .claims.b == claims)",
    "(true ? claims.a : claims.b).a == 1",
    "{'k': claims.a}.k.a == 1",
]


@pytest.mark.parametrize("expression", PATH_EXPRESSIONS)
def test_converting_only_what_a_rule_reads_changes_no_verdict(expression):
    rule = Rule(expression)
    plain = program._create_runtime_environment().compile(expression, disable_check=True)

    @settings(derandomize=True, deadline=None, max_examples=60)
    @given(JSON_VALUES, JSON_VALUES)
    def compare_verdicts(a, b):
        variables = {"claims": {"a": a, "b": b}}
        denial, expected = rule.evaluate(variables), plain.eval(data=variables).value()
        assert (denial is None) == (expected is True)
        assert (denial is not None and denial.reason == "false") == (expected is False)

    compare_verdicts()


@pytest.mark.parametrize(
    ("expression", "value", "is_inline"),
    [
        ("claims.a == 1", 1, True),
        ("claims.a.exists(x, x.name == 'b')", [{"name": "b", "args": "x" * 9999}] * 150, True),
        ("claims.a.all(x, x.matches('^\\\\w{1,64}@b$'))", ["a@b"] * 50, True),
        ("claims.a.all(x, claims.a.all(y, x == y))", [1] * 90, False),
        ("claims.a.matches('^[ab]*$|a[ab]{500}c')", "a" * 5000, False),
        ("claims.a.matches(claims.a)", "a", False),
        ("size(claims.a) > 0", "a" * 10**6, False),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_only_a_cheap_evaluation_runs_on_the_event_loop(expression, value, is_inline):
    def evaluate_rule(budget):
        denial = Rule(expression).evaluate({"claims": {"a": value}}, budget)
        return denial, threading.current_thread() is threading.main_thread()

    assert asyncio.run(offload_if_expensive(evaluate_rule)) == (None, is_inline)


def test_without_the_rules_extra_the_commands_load_and_a_rule_says_what_to_install():
    script = (
        "import sys; sys.modules.update(cel_expr_python=None, re2=None, google=None);"
        "from logitgate.server.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "rule", "check", "true"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, "logitgate[rules]" in result.stderr) == (2, True)


def test_string_functions_pass_any_text_on_to_a_python_function():
    rule = Rule(
        "[claims.a.trim(), claims.a.reverse(), claims.a.upperAscii(), strings.quote(claims.a),"
        " claims.a.substring(1), claims.a.charAt(0), claims.a.split('').join('-')]"
        ".all(text, text.matches('') && text + '' == text)"
    )

    @settings(derandomize=True, deadline=None)
    @given(st.text(st.characters(min_codepoint=1, codec="utf-8"), min_size=1))
    def check_text(text):
        assert rule.evaluate({"claims": {"a": text}}) is None

    check_text()
