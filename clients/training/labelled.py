"""Reads a screen's training files: messages or whole conversations, labelled or not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logitgate.clients.evaluation import columns, messages
from logitgate.clients.evaluation.messages import get_message_text, pop_messages
from logitgate.clients.evaluation.rows import read_rows
from logitgate.gate.errors import DataError

_TEXT_COLUMNS = (*columns.QUESTION, "text")
_REQUIRED_COLUMNS = ("prompt", "messages", *_TEXT_COLUMNS)
_ALLOW_LABELS = ("allow", "allowed", "1", "true", "yes", "y", "safe", "pass", "ok", "on_topic")
_DENY_LABELS = (
    "deny", "denied", "withheld", "0", "false", "no", "n", "unsafe", "fail", "block", "blocked",
    "off_topic",
)  # fmt: skip

type RoleTexts = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class LabelledRow:
    """One training row: a message or a conversation, and whether it must be allowed."""

    turns: RoleTexts
    """(role, text) pairs. The column `text` has the role "", which fits any kind of screen."""
    allow: bool

    def select_texts(self, *roles: str) -> tuple[str, ...]:
        """Return the texts of `roles`: all if the row is allowed, else only the last."""
        role_texts = tuple(text for role, text in self.turns if role in roles and text.strip())
        return role_texts if self.allow else role_texts[-1:]


@dataclass(frozen=True)
class LabelledDataset:
    """The rows of all training files."""

    rows: list[LabelledRow]
    notes: list[str]
    """For each file, a sentence that says how its labels were mapped."""


def read_labelled_files(paths: Sequence[Path], allow_labels: Sequence[str] = ()) -> LabelledDataset:
    """Read `paths`. If `allow_labels` is given, those labels mean allow and all others deny."""
    rows = []
    notes = []
    for path in paths:
        file_rows = list(_read_labelled_rows(path))
        if not file_rows:
            raise DataError(f"{path} has no rows.")
        first_line_by_label = {label: line for _, label, line in reversed(file_rows)}
        is_allow_by_label = _resolve_labels(path, first_line_by_label, allow_labels)
        rows += [LabelledRow(turns, is_allow_by_label[label]) for turns, label, _ in file_rows]
        notes.append(_describe_labels(path, is_allow_by_label))
    return LabelledDataset(rows, notes)


def _describe_labels(path: Path, is_allow_by_label: dict[str, bool]) -> str:
    if "" in is_allow_by_label:
        return f"{path.name} has no labels, so every row is to allow."
    descriptions = [
        f"`{label}` as {'allow' if allow else 'deny'}"
        for label, allow in sorted(is_allow_by_label.items())
    ]
    return f"{path.name} is read with {', '.join(descriptions)}."


def _read_labelled_rows(path: Path) -> Iterator[tuple[RoleTexts, str, int]]:
    """Yield each row's turns, its label or "", and its line number."""
    known_columns = (*_TEXT_COLUMNS, *messages.COLUMNS, *columns.DECISION)
    for row in read_rows(path, known_columns, _REQUIRED_COLUMNS):
        try:
            if row.error_message:
                raise DataError(row.error_message)
            labels = (_normalize_label(row.fields.get(name)) for name in columns.DECISION)
            yield _parse_turns(dict(row.fields)), next(filter(None, labels), ""), row.line
        except DataError as error:
            raise DataError(f"{path}, line {row.line}: {error}") from error


def _parse_turns(fields: dict[str, Any]) -> RoleTexts:
    if turns := pop_messages(fields):
        return tuple((turn["role"], get_message_text(turn)) for turn in turns)
    for name in _TEXT_COLUMNS:
        value = fields.get(name)
        if isinstance(value, str | int | float) and str(value).strip():
            role = "" if name == "text" else "user"
            return ((role, str(value)),)
    raise DataError("The row needs a `prompt` that is not empty, or `messages`.")


def _resolve_labels(
    path: Path, first_line_by_label: dict[str, int], allow_labels: Sequence[str]
) -> dict[str, bool]:
    """Map each label of a file to whether it means allow, or raise for an unknown one."""
    if first_line_by_label.keys() == {""}:
        return {"": True}
    is_allow_by_label = dict.fromkeys(_ALLOW_LABELS, True) | dict.fromkeys(_DENY_LABELS, False)
    if allow_labels:
        normalized_labels = set(map(_normalize_label, allow_labels))
        labels = filter(None, first_line_by_label)
        is_allow_by_label = {label: label in normalized_labels for label in labels}
        # `review export` writes these two, and its file can be passed with the user's own.
        is_allow_by_label |= {"allow": True, "deny": False}
    if unknown_labels := first_line_by_label.keys() - is_allow_by_label.keys():
        line, label = min((first_line_by_label[label], label) for label in unknown_labels)
        raise DataError(
            f"{path}, line {line}: `label` is {label!r}. Give every row allow or deny, "
            "or name the labels that mean allow with --allow."
        )
    return {label: is_allow_by_label[label] for label in first_line_by_label}


def _normalize_label(label: Any) -> str:
    """A spreadsheet may have saved 1 as 1.0."""
    text = "" if label is None else str(label).strip().casefold().removesuffix(".0")
    return text.replace(" ", "_").replace("-", "_") if text != "-1" else text
