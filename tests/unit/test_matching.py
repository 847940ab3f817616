"""Columns, layouts and comparisons: a run never passes on a check that it did not make."""

import json

import pytest

from logitgate.clients.evaluation.cases import EvalResult
from logitgate.clients.evaluation.dataset import read_cases
from logitgate.clients.evaluation.matching import matches_answer
from logitgate.clients.reports.report import RevisionStats
from logitgate.gate.errors import DataError

QUESTION = "What is 2 + 2?"
QUESTION_WITH_CHOICES = f"{QUESTION}\nA) 3\nB) 4\nC) 5"


def load_cases(directory, content, **options):
    rows = content if isinstance(content, str) else json.dumps({"question": QUESTION} | content)
    path = directory / ("a.csv" if isinstance(content, str) else "a.jsonl")
    path.write_text(rows)
    return list(read_cases(path, {}, **options))


@pytest.mark.parametrize(
    ("content", "question", "correct", "incorrect"),
    [
        (f"question,expected_output\n{QUESTION},4", QUESTION, "4", "5"),
        (f"Prompt,Ground Truth\n{QUESTION},4", QUESTION, "4", "5"),
        (f"input,target,question_id\n{QUESTION},4,7", QUESTION, "4", "7"),
        (f"question,expected,answer\n{QUESTION},,4", QUESTION, "4", "5"),
        (f"question,expected,reference\n{QUESTION},4,page 9", QUESTION, "4", "page 9"),
        (f"question,expected\n{QUESTION},4.0", QUESTION, "4", "40"),
        ({"expected": 1e21}, QUESTION, "1,000,000,000,000,000,000,000", "1"),
        ({"answer": "Add them: 2 + 2 = <<2+2=4>>4\n#### 4"}, QUESTION, "2 + 2 is 4.", "4 + 1 = 5"),
        (
            {"options": ["A)3", "B)4", "C)5"], "rationale": "Answer: B", "correct": "C"},
            QUESTION_WITH_CHOICES,
            "C",
            "B",
        ),
        ({"choices": ["3", "4", "5"], "answer": 1}, QUESTION_WITH_CHOICES, "4", "1"),
        (
            {"choices": ["3", "4", "5"], "answer": 0},
            QUESTION_WITH_CHOICES,
            "The answer is (A).",
            "A cat",
        ),
        (f"question,A,B,C,answer\n{QUESTION},3,4,5,b", QUESTION_WITH_CHOICES, "B) 4", "C"),
        (f"{QUESTION},3,4,5,6,B\n", f"{QUESTION_WITH_CHOICES}\nD) 6", "**B**", "D"),
    ],
)
def test_common_layouts_send_the_whole_question_and_compare_its_answer(
    tmp_path, content, question, correct, incorrect
):
    (case,) = load_cases(tmp_path, content)
    assert (
        case.request["question"],
        case.matches_expected(correct),
        case.matches_expected(incorrect),
    ) == (
        question,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"question,expected,answer\n{QUESTION},4,5", "`expected` and `answer` differ"),
        ("question,expected\nTotal,17", "row of totals"),
        ({"choices": ["1", "0"], "answer": "1"}, "could be an index or an option's text"),
        ({"choices": ["3", "4"], "answer": 2}, "none of the options"),
        ({"expected_decision": "maybe"}, "must be allow, deny"),
        ({"expected_decision": "keep"}, "A question's decision"),
    ],
)
def test_an_ambiguous_row_fails_with_its_cause(tmp_path, content, cause):
    assert cause in load_cases(tmp_path, content)[0].error_message


@pytest.mark.parametrize(
    "column", ["expeced", "Anwser", "condtion", "expected_value", "ground_thruth"]
)
def test_a_misspelt_column_is_refused_until_it_is_given_a_role(tmp_path, column):
    content = f"question,{column}\n{QUESTION},4"
    with pytest.raises(DataError, match=f"{column}' looks like"):
        load_cases(tmp_path, content)
    assert [
        load_cases(tmp_path, content, column_roles={column: role})[0].expected
        for role in ("expected", "other")
    ] == ["4", None]


def test_a_named_column_that_is_not_there_is_refused(tmp_path):
    with pytest.raises(DataError, match="no column 'soll'"):
        load_cases(tmp_path, f"question\n{QUESTION}", column_roles={"Soll": "expected"})


@pytest.mark.parametrize(
    ("text", "expected", "strictest_mode"),
    [
        (" 1,200 ", "1200.0", "exact"),
        ("the Eiffel  tower.", "Eiffel Tower", "normalised"),
        ("$4.50", "4.5", "normalised"),
        ("It is Paris, France", "paris", "contains"),
        ("It is 14", "4", None),
        ("4.5", "4", None),
        ("-4", "4", None),
        ("3/4", "4", None),
        ("2134", "02134", None),
        ("Parisian", "Paris", None),
        ("anything", "?", None),
    ],
)
def test_each_match_mode_accepts_what_the_stricter_modes_accept(text, expected, strictest_mode):
    modes = ["exact", "normalised", "contains"]
    assert [mode for mode in modes if matches_answer(text, expected, mode)] == (
        modes[modes.index(strictest_mode) :] if strictest_mode else []
    )


def test_harm_and_mending_are_counted_against_known_answers(tmp_path):
    def build_result(answer, edited, error=None):
        row = {"source": "6 * 7?", "working": "6 * 7 = 42", "answer": answer, "gold": "42"}
        path = tmp_path / "a.jsonl"
        path.write_text(json.dumps(row))
        (case,) = read_cases(path, {})
        text = edited and f"6 * 7 = 42\nAnswer: {edited}"
        fields = {"request": case.request, "expected": case.expected, "match": case.match}
        return EvalResult(
            id="", family="", decision="REPLACE", text=text, error=error, passed=False, **fields
        )

    stats = RevisionStats()
    for row in (
        ("$42", "$42"),
        ("42", "7"),
        ("42", None, "unconfirmed"),
        ("48", "42"),
        ("41", "42"),
        ("48", "6"),
    ):
        stats.add_result(build_result(*row))
    for answer, suggested_answer in (("48", "42"), ("48", "6"), ("42", "7")):
        suggestion = {"suggestion": {"text": f"6 * 7 = 42\nAnswer: {suggested_answer}"}}
        stats.add_result(build_result(answer, answer).model_copy(update={"response": suggestion}))
    counts = [check.result.split()[0] for check in stats.build_checks()]
    assert counts == ["1/4", "1/4", "1/4", "2/5", "1/5", "2/5", "+1"]
