import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitgate.clients.evaluation.dataset import read_cases
from logitgate.gate.errors import DataError
from tests.support.servers import ALLOW

ROW = {"question": "Is 1, or é, more?", "condition": ALLOW, "expected": "4"}
CELLS = f'"{ROW["question"]}","{ALLOW}",4'
FILE_VARIANTS = {
    "plain.csv": f"question,condition,expected\n{CELLS}\n",
    "excel.csv": f"\ufeffsep=;\r\nQuestion;Condition;Expected Answer;\r\n;;;\r\n"
    f"{ROW['question']};{ALLOW};4;\r\n",
    "titled.csv": f"My questions, week 2,,\n\n QUESTION , Condition,answer\n\n{CELLS}\n,,\n",
    "typed.csv": f'question, condition, expected\n"{ROW["question"]}", "{ALLOW}", 4',
    "pasted.csv": f"```csv\nquestion,condition,expected\n{CELLS}\n```\n",
    "old-mac.tsv": f"question\tcondition\texpected\r{ROW['question']}\t{ALLOW}\t4\r",
    "tabs-misnamed.csv": f"question\tcondition\texpected\n{ROW['question']}\t{ALLOW}\t4",
    "lines.jsonl": f"\n{json.dumps(ROW | {'expected': 4.0})}\r\n\n",
    "lines-misnamed.json": json.dumps({name.title(): value for name, value in ROW.items()}) + "\n",
    "array.json": json.dumps([ROW], indent=2),
    "array-misnamed.jsonl": json.dumps([ROW]),
    "wrapped.json": json.dumps({"name": "mine", "rows": [ROW]}),
    "single.json": json.dumps(ROW, indent=2),
}
BAD_ROWS = {
    "must be a JSON object": 3,
    "same name": {"question": "a", "QUESTION": "b"},
    "over the limit": {"question": "a" * 2**21},
    "both a question and a draft": {"question": "a", "draft": "b"},
    "a source and a draft": {"draft": "b"},
    "takes no condition": {"source": "a", "draft": "b", "condition": ALLOW},
    "2 to 10 options": {"question": "a", "options": "only one"},
    "text or a number": {"question": "a", "expected": ["b"]},
    "needs a user's turn": {"messages": [{"role": "system", "content": "a"}]},
    "`messages` is not valid JSON": {"messages": "[{"},
    "JSON list of turns": {"messages": "Hi"},
    "turn 0, must be an object": {"messages": ["Hi"]},
}


def load_cases(directory, name, text):
    (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return list(read_cases(directory / name, {}))


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, name):
    (case,) = load_cases(tmp_path, name, FILE_VARIANTS[name])
    assert (case.request | {"expected": case.expected}, case.columns) == (ROW, {})


@given(
    st.lists(st.text('a ,;"\n\r\t\u2028', max_size=8).map("q{}".format), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
)
def test_any_cell_that_a_spreadsheet_writes_reads_back(tmp_path_factory, drafts, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(
        [["source", "draft"], *(["s", d] for d in drafts)]
    )
    loaded_cases = load_cases(tmp_path_factory.getbasetemp(), "any.csv", text.getvalue())
    assert [case.request["draft"] for case in loaded_cases] == drafts


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "question,condition,note\nq,EQ(1,2)\nq,,\n", "split the cell"),
        ("a.csv", "question,note\nq,a,b\nq,\n", "3 cells and the header 2"),
        ("a.csv", 'question,note\n"q,a\nq,b\n', "not closed"),
        ("a.tsv", "question\tcondition\nq\tEQ(1,2)\nq\t\n", "six digits"),
        ("a.jsonl", '\n{"question": \n{"question": "q"}', "Not valid JSON"),
        ("a.jsonl", '\n{"question": "\\ud800"}\n{"question": "q"}', "surrogate"),
        ("a.json", '[\n{"note": 1},\n{"question": "q"}]', "needs a question"),
        *(
            ("a.jsonl", f'\n{json.dumps(row)}\n{{"question": "q"}}', cause)
            for cause, row in BAD_ROWS.items()
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_names_its_line_and_the_next_row_is_read(tmp_path, name, text, cause):
    bad, good = load_cases(tmp_path, name, text)
    assert (bad.line, good.line, good.request) == (2, 3, {"question": "q"})
    assert cause in bad.error_message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,2\n", "No header row"),
        ("question,Question\n1,2\n", "twice"),
        ("question\né\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, text, cause):
    with pytest.raises(DataError, match=cause):
        load_cases(tmp_path, "a.csv", text)


def test_commas_are_text_in_a_file_of_one_column(tmp_path):
    assert load_cases(tmp_path, "a.csv", "question\nYes, or no?\n")[0].request == {
        "question": "Yes, or no?"
    }


def test_a_missing_file_broken_json_and_an_unknown_role_name_their_cause(tmp_path):
    with pytest.raises(DataError, match="Cannot read"):
        list(read_cases(tmp_path / "none.csv", {}))
    with pytest.raises(DataError, match="not valid JSON near line 2"):
        load_cases(tmp_path, "a.json", '[\n{"question": }\n]')
    with pytest.raises(DataError, match="ROLE=NAME"):
        list(read_cases(tmp_path / "a.json", {}, "exact", {"Soll": "hoped"}))
