"""Parsing of training rows: worked answers, multiple choice, real drafts and ready-made pairs."""

import re
from collections.abc import Mapping
from random import Random
from typing import Any

from logitgate.gate.errors import DataError
from logitgate.gate.training.revise.drafts import Draft
from logitgate.gate.training.revise.pairs import LETTERS, DraftPair, build_rationale_pair
from logitgate.gate.training.revise.worked_example import NUMBER, WorkedExample, normalize_number

TrainingSource = WorkedExample | DraftPair | Draft
COLUMNS = (
    "question",
    "answer",
    "working",
    "options",
    "rationale",
    "correct",
    "source",
    "clean",
    "faulty",
    "family",
    "right",
)

_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")
_OPTION_LABEL = re.compile(r"\(?[A-Ja-j] ?[).:]")


def parse_source(row: Mapping[str, Any]) -> TrainingSource:
    if {"source", "clean", "faulty"} <= row.keys():
        source, clean, faulty = (_get_text(row, name) for name in ("source", "clean", "faulty"))
        if clean == faulty:
            raise DataError("`clean` and `faulty` are the same text.")
        return DraftPair(str(row.get("family") or "custom"), source, clean, faulty)
    if {"source", "working", "answer", "right"} <= row.keys():
        return _parse_draft(row)
    if {"question", "options", "rationale", "correct"} <= row.keys():
        return _parse_multiple_choice(row)
    if {"question", "answer"} <= row.keys():
        return _parse_worked_example(row)
    raise DataError(
        "Expected the columns question, answer (ending in `#### N`); or question, working, answer; "
        "or question, options, rationale, correct; or source, working, answer, right; "
        "or source, clean, faulty."
    )


def get_question_key(source: TrainingSource) -> str:
    """Return a key that identifies `source` regardless of whitespace, case and options."""
    text = source.question if isinstance(source, WorkedExample) else source.source
    stem = re.split(r"\s[(\[]?A[).:\]]", text)[0].removesuffix("\nOptions:")
    return " ".join(stem.casefold().split())


def _parse_worked_example(row: Mapping[str, Any]) -> WorkedExample:
    if row.get("working"):
        working = _get_text(row, "working")
        answer = _get_text(row, "answer")
    else:
        working, _, answer = _get_text(row, "answer").rpartition("####")
    working = _CALCULATOR_NOTE.sub("", working).replace("\r\n", "\n").strip()
    if not working or not NUMBER.fullmatch(answer.strip()):
        raise DataError("`answer` must be the working followed by `#### N`, where N is a number.")
    return WorkedExample(
        _get_text(row, "question").strip(), working, normalize_number(answer.strip())
    )


def _parse_draft(row: Mapping[str, Any]) -> Draft:
    label = str(row["right"]).strip().casefold()
    if label not in ("true", "false", "yes", "no", "1", "0"):
        raise DataError(f"`right` is {row['right']!r}, and must be true or false.")
    source, working, answer = (_get_text(row, name) for name in ("source", "working", "answer"))
    return Draft(source, working.strip(), answer, is_correct=label in ("true", "yes", "1"))


def _parse_multiple_choice(row: Mapping[str, Any]) -> DraftPair:
    options = row["options"]
    correct = _get_text(row, "correct").strip().upper()
    if isinstance(options, str):
        options = options.strip().splitlines()
    if not isinstance(options, list) or not 2 <= len(options) <= len(LETTERS):
        raise DataError("`options` must be a list of 2 to 10 options, or one option per line.")
    letters = LETTERS[: len(options)]
    if len(correct) != 1 or correct not in letters:
        raise DataError(f"`correct` is {correct!r}, which is not one of the letters {letters}.")
    lines = [
        option if _OPTION_LABEL.match(option) else f"{letter}) {option}"
        for letter, option in zip(letters, map(str, options), strict=True)
    ]
    source = "\n".join([_get_text(row, "question"), *lines])
    return build_rationale_pair(
        source, _get_text(row, "rationale"), correct, letters, Random(source)
    )


def _get_text(row: Mapping[str, Any], name: str) -> str:
    value = row[name]
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise DataError(f"`{name}` must be text and must not be empty.")
    return str(value)
