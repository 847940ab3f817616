"""Converts the rows of an input file to evaluation cases."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from logitgate.clients.evaluation import columns
from logitgate.clients.evaluation.cases import EvalCase, compute_expected_decision
from logitgate.clients.evaluation.matching import LETTERS, MatchStrictness
from logitgate.clients.evaluation.messages import (
    get_message_calls,
    pop_messages,
    split_into_requests,
)
from logitgate.clients.evaluation.rows import is_blank, read_rows
from logitgate.clients.evaluation.tool_calls import (
    FunctionCall,
    parse_expected_calls,
    parse_tool_choice,
    parse_tools,
)
from logitgate.gate.errors import ConditionError, DataError

_TOTALS_LABEL = re.compile(r"(grand |sub-?)?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)
_OPTION_LABEL = re.compile(r"\(?([A-J]) ?[).:] ?")
_DECISIONS = {"allow": "allow", "allowed": "allow", "deny": "deny", "denied": "deny"}
_DECISIONS |= {"withheld": "withheld", "keep": "KEEP", "replace": "REPLACE"}


def read_cases(
    path: Path,
    options: dict[str, Any],
    match: MatchStrictness = "exact",
    column_roles: Mapping[str, str] | None = None,
) -> Iterator[EvalCase]:
    """Yield a case for each row, with ids from 1. `options` are request fields for every row."""
    mapper = columns.ColumnMapper(column_roles or {})
    rows = read_rows(path, mapper.known_columns, mapper.required_columns, _infer_mmlu_header)
    for row_number, row in enumerate(rows, 1):
        recognized, passthrough = mapper.split_fields(row.fields)
        family = str(recognized.get("family") or "").strip() or "bad row"
        try:
            if row.error_message:
                raise DataError(row.error_message)
            case = _build_case(recognized, passthrough, options, match)
            yield replace(case, id=str(row_number), line=row.line, columns=recognized | passthrough)
        except (DataError, ConditionError) as error:
            yield EvalCase(str(row_number), family, {}, None, row.line, row.fields, str(error))
    mapper.require_mapped_columns()


def _infer_mmlu_header(first_row: list[str]) -> list[str] | None:
    """MMLU's CSV files have no header. A row is a question, four options and a letter."""
    if len(first_row) == 6 and first_row[5] in tuple("ABCD"):
        return ["question", *"ABCD", "answer"]
    return None


def _build_case(
    recognized: dict[str, Any],
    passthrough: dict[str, Any],
    options: dict[str, Any],
    match: MatchStrictness,
) -> EvalCase:
    """Build a row's case, and remove each field that it uses from its dictionary."""
    decision = _pop_expected_decision(recognized)
    has_draft = bool(_get_text(recognized, "draft")) or {"working", "source"} <= recognized.keys()
    if has_draft and _get_text(recognized, "question"):
        raise DataError(
            "The row has both a question and a draft. To revise, name the question `source`."
        )
    if has_draft:
        case = _build_revise_case(recognized, options)
    else:
        case = _build_answer_case(recognized, passthrough, options, match)
    if decision and (decision in ("KEEP", "REPLACE")) != has_draft:
        raise DataError("A question's decision is allow or deny, and a draft's keep or replace.")
    family = _pop_text(recognized, "family") or decision or case.family
    case = replace(case, family=family.strip(), expected_decision=decision)
    return case if has_draft else _add_tool_fields(case, recognized)


def _build_answer_case(
    recognized: dict[str, Any],
    passthrough: dict[str, Any],
    options: dict[str, Any],
    match: MatchStrictness,
) -> EvalCase:
    messages = pop_messages(recognized)
    question_column = next((name for name in columns.QUESTION if name in recognized), "question")
    question = _pop_text(recognized, question_column) or ""
    if messages is None:
        request: dict[str, Any] = {"question": _validate_question(question)}
        unsent_messages = []
    else:
        prefixes = split_into_requests(messages)
        if question or not prefixes:
            raise DataError("A row with `messages` needs a user's turn in them, and no question.")
        for message in messages:
            get_message_calls(message)  # Raises DataError for a call without a name.
        request = {"messages": prefixes[-1]}
        unsent_messages = messages[len(prefixes[-1]) :]
    if condition := _pop_text(recognized, "condition"):
        request["condition"] = condition
    request |= {name: value for name, value in options.items() if name != "threshold"}
    family = compute_expected_decision(request)
    case = EvalCase("", family, request, match=match, unsent_messages=unsent_messages)

    choices = [] if messages else _pop_choices(recognized, passthrough)
    column, expected = _pop_expected_answer(recognized)
    if choices:
        labelled_choices = zip(LETTERS, choices, strict=False)
        question += "".join(f"\n{letter}) {text}" for letter, text in labelled_choices)
        letter = None if column is None else _resolve_choice_letter(column, expected, choices)
        request = request | {"question": question}
        return replace(case, request=request, expected=letter, match="letter")
    text = None if column is None else _format_cell(column, expected)
    if text and re.search(r"^#### ", text, re.MULTILINE):
        return replace(case, expected=text.rpartition("####")[2].strip(), match="final")
    return replace(case, expected=text)


def _validate_question(question: str) -> str:
    if not question:
        raise DataError("The row needs a question, messages, or a source and a draft.")
    if _TOTALS_LABEL.fullmatch(question.strip()):
        raise DataError(f"{question.strip()!r} looks like a row of totals. Delete the row.")
    return question


def _add_tool_fields(case: EvalCase, recognized: dict[str, Any]) -> EvalCase:
    """Add the row's tools and expected calls. A `question` with tools is sent as a chat."""
    tools = parse_tools(recognized.pop("tools", None))
    tool_choice = parse_tool_choice(recognized.pop("tool_choice", None))
    expected_calls = _pop_expected_calls(recognized)
    if expected_calls is not None:
        _validate_expected_calls(case, expected_calls, tools)
    case = replace(case, expected_calls=expected_calls)
    if not tools:
        if tool_choice not in (None, "auto", "none"):
            raise DataError("`tool_choice` requires a call, but the row has no `tools`.")
        return case
    request = dict(case.request)
    if "question" in request:
        request["messages"] = [{"role": "user", "content": request.pop("question")}]
    request["tools"] = tools
    if tool_choice:
        request["tool_choice"] = tool_choice
    return replace(case, request=request)


def _pop_expected_calls(recognized: dict[str, Any]) -> list[FunctionCall] | None:
    filled_columns = [name for name in columns.EXPECTED_CALLS if not is_blank(recognized.get(name))]
    if len(filled_columns) > 1:
        raise DataError(f"`{'` and `'.join(filled_columns)}` are both filled in. Keep one.")
    if not filled_columns:
        return None
    return parse_expected_calls(filled_columns[0], recognized.pop(filled_columns[0]))


def _validate_expected_calls(
    case: EvalCase, expected_calls: list[FunctionCall], tools: list[dict[str, Any]]
) -> None:
    """Reject an expectation that the row's request could not test."""
    tool_names = [tool["function"]["name"] for tool in tools]
    for call in expected_calls:
        if call.name not in tool_names:
            offered = ", ".join(tool_names) or "none"
            raise DataError(f"The row expects a call of {call.name!r}, but `tools` has {offered}.")
    decision = case.expected_decision or compute_expected_decision(case.request)
    if decision == "deny" and expected_calls:
        raise DataError(
            "The row expects both a call and a denied request, which makes no call. "
            "For a call that a tool rule denies, set `expected_decision` to withheld."
        )
    if decision == "withheld" and not expected_calls:
        raise DataError("With the decision withheld, name the withheld tool. It cannot be `none`.")
    if decision == "withheld" and any(call.arguments is not None for call in expected_calls):
        raise DataError(
            "A withheld call's arguments never reach the client, so give only the tool's name. "
            "To judge exact arguments, use `logitgate policy test`."
        )


def _build_revise_case(recognized: dict[str, Any], options: dict[str, Any]) -> EvalCase:
    draft = _pop_text(recognized, "draft")
    if not draft:
        working = _pop_text(recognized, "working") or ""
        answer = _pop_text(recognized, "answer") or ""
        draft = f"{working}\nAnswer: {answer}"
    source = _pop_text(recognized, "source")
    if not source:
        raise DataError("The row needs a question, or a source and a draft.")
    if _pop_text(recognized, "condition"):
        raise DataError("A row with a draft takes no condition.")
    request = {"source": source, "draft": draft}
    request |= {name: value for name, value in options.items() if name in ("model", "threshold")}
    case = EvalCase("", "revise", request, match="text")
    column, expected = _pop_expected_answer(recognized)
    if column is None:
        is_correct = str(recognized.pop("right", "")).strip().casefold() in ("true", "yes", "1")
        return replace(case, expected=draft if is_correct else None)
    text = _format_cell(column, expected)
    # A single value beside a longer draft is its final answer, and not its whole text.
    is_final_answer = len(text.split()) == 1 and len(draft.split()) > 1
    return replace(case, expected=text, match="final" if is_final_answer else "text")


def _pop_expected_decision(recognized: dict[str, Any]) -> str | None:
    for name in columns.DECISION:
        value = str(recognized.get(name) or "").strip().casefold()
        if value in _DECISIONS:
            del recognized[name]
            return _DECISIONS[value]
        if value and name == "expected_decision":
            raise DataError(
                f"`{name}` is {value!r}, but must be allow, deny, withheld, keep or replace."
            )
    return None


def _pop_expected_answer(recognized: dict[str, Any]) -> tuple[str | None, Any]:
    """Return the name and the value of the expected answer's column, or (None, None)."""
    for names in (columns.EXPECTED, columns.FALLBACK_EXPECTED):
        filled_columns = [name for name in names if not is_blank(recognized.get(name))]
        if len({str(recognized[name]).strip() for name in filled_columns}) > 1:
            raise DataError(
                f"`{'` and `'.join(filled_columns)}` differ. "
                "Choose one with --column expected=NAME."
            )
        if filled_columns:
            return filled_columns[0], recognized.pop(filled_columns[0])
    return None, None


def _pop_choices(recognized: dict[str, Any], passthrough: dict[str, Any]) -> list[str]:
    """Return a multiple-choice row's options, from one column or from columns A, B and so on."""
    column = next((name for name in columns.OPTIONS if name in recognized), None)
    if column:
        return _parse_choices(column, recognized.pop(column))
    columns_by_letter = {name.strip().upper(): name for name in passthrough}
    if not {"A", "B"} <= columns_by_letter.keys():
        return []
    names = [columns_by_letter[letter] for letter in LETTERS if letter in columns_by_letter]
    cells = [_pop_text(passthrough, name) for name in names]
    return [cell for cell in cells if cell]


def _parse_choices(column: str, value: Any) -> list[str]:
    if not value:
        return []
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError:
            value = value.strip().splitlines()
    if not isinstance(value, list) or not 2 <= len(value) <= len(LETTERS):
        raise DataError(f"`{column}` must be a JSON list of 2 to 10 options, or one to a line.")
    texts = [_format_cell(column, option).strip() for option in value]
    label_matches = [_OPTION_LABEL.match(text) for text in texts]
    if [match and match[1] for match in label_matches] == list(LETTERS[: len(texts)]):
        return [_OPTION_LABEL.sub("", text, count=1) for text in texts]
    return texts


def _resolve_choice_letter(column: str, expected: Any, choices: list[str]) -> str:
    """Return the letter for `expected`, which is a letter, an index from 0, or an option's text."""
    letters = list(LETTERS[: len(choices)])
    text = _format_cell(column, expected).strip()
    letter = text.strip("().").upper()
    if letter in letters:
        return letter
    is_index = text.isascii() and text.isdigit() and int(text) < len(choices)
    candidate_indexes = {int(text)} if is_index else set()
    # A JSON integer is always an index.
    if text in choices and not (is_index and isinstance(expected, int)):
        candidate_indexes.add(choices.index(text))
    if not candidate_indexes:
        raise DataError(f"`{column}` is {text!r}, which is none of the options. Give the letter.")
    if len(candidate_indexes) > 1:
        raise DataError(
            f"`{column}` is {text!r}, which could be an index or an option's text. Give the letter."
        )
    return letters[candidate_indexes.pop()]


def _format_cell(column: str, value: Any) -> str:
    if isinstance(value, bool | list | dict):
        raise DataError(f"`{column}` must be text or a number.")
    return f"{Decimal(repr(value)).normalize():f}" if isinstance(value, float) else str(value)


def _get_text(fields: dict[str, Any], column: str) -> str | None:
    """Return the cell's text, or None if it is blank."""
    value = fields.get(column)
    return None if is_blank(value) else _format_cell(column, value)


def _pop_text(fields: dict[str, Any], column: str) -> str | None:
    text = _get_text(fields, column)
    fields.pop(column, None)
    return text
