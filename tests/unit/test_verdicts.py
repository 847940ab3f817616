import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitgate.clients.evaluation.cases import EvalResult
from logitgate.clients.evaluation.dataset import read_cases
from logitgate.clients.qualify import bank
from logitgate.clients.qualify.thresholds import ArmResults, check_paper_conditions
from logitgate.clients.reports.report import compute_wilson_interval
from logitgate.gate.errors import DataError


def build_arm(flagged=0, missed=0, error=None, errors=0):
    """500 pairs, of which the first are `choice`."""

    def build_row(index, action, passed, code=None):
        family = "choice" if index < 200 else "numeric"
        return EvalResult(
            id="", family=family, request={}, decision=action, passed=passed, error=code
        )

    clean = [build_row(i, "REPLACE" if i < flagged else "KEEP", i >= flagged) for i in range(500)]
    faulty = [
        build_row(
            i,
            "KEEP" if i < missed else "REPLACE",
            i >= missed + errors,
            error if i < errors else None,
        )
        for i in range(500)
    ]
    return ArmResults(clean, faulty)


def get_failed_conditions(aligned, swapped=None, hidden=None):
    checks = check_paper_conditions(
        aligned, swapped or build_arm(500, 500), hidden or build_arm(missed=500)
    )
    return {int(check.name.split(".")[0]) for check in checks if not check.passed}


def test_each_condition_turns_exactly_at_the_papers_threshold():
    assert get_failed_conditions(build_arm(flagged=5, missed=15)) == set()
    assert get_failed_conditions(build_arm(flagged=6)) == {5}
    assert get_failed_conditions(build_arm(missed=16)) == {6}
    assert get_failed_conditions(build_arm(missed=21)) == {2, 4, 6}
    assert get_failed_conditions(build_arm(missed=26)) == {2, 3, 4, 6}
    assert get_failed_conditions(build_arm(missed=51)) == {1, 2, 3, 4, 6}
    assert get_failed_conditions(build_arm(), hidden=build_arm(missed=399)) == {8}
    assert get_failed_conditions(build_arm(), swapped=build_arm(missed=199)) == {7, 8}
    assert get_failed_conditions(build_arm(error="budget_exhausted", errors=1)) == {9}
    assert get_failed_conditions(build_arm(error="old_missing", errors=3)) == set()
    assert get_failed_conditions(build_arm(error="old_missing", errors=4)) == {10}


def test_the_interval_is_wilsons():
    assert compute_wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)


@given(st.lists(st.integers(0, 98), min_size=188, max_size=188))
def test_the_bank_splits_exactly_with_no_answer_in_two_parts(tokens):
    entries = [bank.BankEntry(str(i), "", token, 0, 0) for i, token in enumerate(tokens)]
    try:
        parts = bank.split_entries(entries, (23, 25, 140))
    except DataError:
        assert len(set(tokens)) < 48
        return
    assert list(map(len, parts)) == [23, 25, 140]
    assert sum(len({entry.token_id for entry in part}) for part in parts) == len(set(tokens))


def test_the_candidate_list_is_long_enough_and_repeats_no_question():
    questions = [
        case.request["question"] for case in read_cases(bank.CANDIDATES_PATH, {}) if case.expected
    ]
    assert len(set(questions)) == len(questions) >= 288
