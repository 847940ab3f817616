"""Maps a file's column names, as common harnesses spell them, to their roles."""

import difflib
from collections.abc import Mapping
from functools import lru_cache

from logitgate.clients.evaluation import messages
from logitgate.clients.evaluation.rows import normalize_column_name
from logitgate.gate.errors import DataError

QUESTION = ("question", "prompt", "input", "query", "problem")
EXPECTED = ("expected", "expected_answer", "expected_text", "answer")
FALLBACK_EXPECTED = (
    "expected_output", "expected_response", "expected_result", "ground_truth", "groundtruth",
    "gold", "gold_answer", "reference", "reference_answer", "target", "ideal", "correct",
    "correct_answer", "answer_key", "answerkey", "label",
)  # fmt: skip
"""Used only if every column of `EXPECTED` is blank."""
EXPECTED_CALLS = (
    "expected_call", "expected_calls", "expected_tool", "expected_tools", "expected_tool_call",
    "expected_tool_calls",
)  # fmt: skip
DECISION = ("expected_decision", "decision", "label")
OPTIONS = ("options", "choices")
ROLES = (
    "question", "messages", "tools", "tool_choice", "condition", "expected", "expected_decision",
    "expected_call", "options", "source", "draft", "family",
)  # fmt: skip
KNOWN = (
    *QUESTION, *EXPECTED, *FALLBACK_EXPECTED, *EXPECTED_CALLS, *DECISION, *OPTIONS, *ROLES,
    *messages.COLUMNS, "working", "right",
)  # fmt: skip
_SPELL_CHECKED = (
    "question", "condition", "ground_truth", "expected_output", "expected_call", *EXPECTED,
    *OPTIONS,
)  # fmt: skip
_MIN_SIMILARITY = 0.82


class ColumnMapper:
    """Splits a row's fields into those that have a role and those that are passed through.

    `column_roles` maps a column of any name to a role, or to `other` to pass it through.
    """

    def __init__(self, column_roles: Mapping[str, str]) -> None:
        valid_roles = (*ROLES, "other")
        for name, role in column_roles.items():
            if role not in valid_roles or not name:
                raise DataError(
                    f"--column {role}={name} must be ROLE=NAME, "
                    f"where ROLE is one of: {', '.join(valid_roles)}."
                )
        self._roles = {normalize_column_name(name): role for name, role in column_roles.items()}
        self._unseen_columns = set(self._roles)
        self._overridden_columns = set(self._roles.values())
        if "expected" in self._overridden_columns:
            self._overridden_columns |= {*EXPECTED, *FALLBACK_EXPECTED}
        if "expected_call" in self._overridden_columns:
            self._overridden_columns |= set(EXPECTED_CALLS)
        input_roles = ("question", "draft", "messages")
        input_columns = [name for name, role in self._roles.items() if role in input_roles]
        self.known_columns = (*KNOWN, *self._roles)
        self.required_columns = (*input_roles, *QUESTION[1:], "working", *input_columns)

    def split_fields(
        self, fields: Mapping[str, object]
    ) -> tuple[dict[str, object], dict[str, object]]:
        """Return the recognized fields, with mapped columns under their role, and all others."""
        self._unseen_columns -= fields.keys()
        recognized = {}
        passthrough = {}
        for name, value in fields.items():
            role = self._roles.get(name, "")
            if role in ROLES:
                recognized[role] = value
            elif role or name in self._overridden_columns:
                passthrough[name] = value
            elif name in KNOWN:
                recognized[name] = value
            else:
                _reject_misspelled_column(name)
                passthrough[name] = value
        return recognized, passthrough

    def require_mapped_columns(self) -> None:
        """Raise `DataError` if a column in `column_roles` was in no row."""
        if self._unseen_columns:
            raise DataError(f"The file has no column {min(self._unseen_columns)!r}.")


@lru_cache(1024)
def _reject_misspelled_column(name: str) -> None:
    normalized = normalize_column_name(name)
    similar_names = difflib.get_close_matches(normalized, _SPELL_CHECKED, 1, _MIN_SIMILARITY)
    suggestion = similar_names[0] if similar_names else "expected"
    # A name with a suffix, such as `question_id`, is metadata and not a misspelling.
    is_misspelled = bool(similar_names) and not normalized.startswith(f"{suggestion}_")
    if is_misspelled or normalized.startswith("expect"):
        raise DataError(
            f"The column {name!r} looks like `{suggestion}`, but would be ignored. Rename it, "
            f"or pass --column ROLE={name} with its role, or with `other` if it has none."
        )
