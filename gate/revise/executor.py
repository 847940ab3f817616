"""The executor: replace the last whole occurrence of `old`, and change no other byte."""

from dataclasses import dataclass
from typing import Literal

from logitgate.gate.errors import LogitgateError
from logitgate.gate.revise import values

EditErrorCode = Literal[
    "old_missing", "old_empty", "malformed_script", "budget_exhausted", "partial_value",
    "no_change", "unconfirmed",
]  # fmt: skip


class EditError(LogitgateError):
    """An edit script is malformed or cannot be applied. `code` is reported to the caller."""

    def __init__(self, code: EditErrorCode, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class EditScript:
    """An instruction to replace the text `old` with `new`."""

    old: str
    new: str


def apply_script(draft: str, script: EditScript) -> tuple[str, int]:
    """Return the edited draft and the offset, in characters, at which `old` began."""
    old = script.old
    new = script.new
    if not old:
        raise EditError("old_empty", "The edit's `old` text is empty.")
    start = draft.rfind(old)
    if start < 0:
        raise EditError("old_missing", "The edit's `old` text does not occur in the draft.")
    if new == old:
        raise EditError("no_change", "The edit's `new` text equals its `old` text.")
    interior_offsets = values.find_interior_offsets(draft)
    while start >= 0 and not interior_offsets.isdisjoint((start, start + len(old))):
        start = draft.rfind(old, 0, start + len(old) - 1)
    edited = draft[:start] + new + draft[start + len(old) :]
    unbalances_braces = values.has_balanced_braces(draft) and not values.has_balanced_braces(edited)
    if start < 0 or values.ends_with_truncated_number(new) or unbalances_braces:
        raise EditError(
            "partial_value", "The edit would split a value or unbalance the draft's braces."
        )
    return edited, start
