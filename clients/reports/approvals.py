"""Formats approvals for the terminal, so that a person sees every character of a call."""

import json
import re
from datetime import UTC, datetime

from pydantic import JsonValue
from rich.text import Text

from logitgate.gate.protocol.approvals import Approval

# Unicode's default-ignorable code points that `str.isprintable` accepts, and the blank braille
# cell. server/static/escaping.js escapes the same characters.
_PRINTABLE_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)
_ASCII_LETTER = re.compile(r"(?<!\\)[A-Za-z]")  # Not the letter of an escape such as \n.
_GREEK_OR_CYRILLIC = re.compile("[\u0370-\u052f]")


def escape_invisible(text: str) -> Text:
    """Return `text` with each invisible character replaced by its code point, as `<U+202E>`.

    A Greek or Cyrillic letter in a word with ASCII letters is replaced too, as it may imitate one.
    """
    escaped = Text()
    for part in re.findall(r"\S+|\s+", text):
        has_ascii_letter = _ASCII_LETTER.search(part) is not None
        for character in part:
            is_confusable = has_ascii_letter and _GREEK_OR_CYRILLIC.match(character)
            if is_confusable or not character.isprintable() or _PRINTABLE_BLANK.match(character):
                escaped.append(f"<U+{ord(character):04X}>", "reverse")
            else:
                escaped.append(character)
    return escaped


def format_approval(approval: Approval) -> Text:
    """Return the call with one argument to a line, who made it, and any warnings."""
    heading = escape_invisible(f"{approval.id}  {approval.tool}")
    heading.stylize("bold")
    origin = f"Host {approval.host}, caller {approval.caller}."
    times = f"Requested {_format_time(approval.created)}, expires {_format_time(approval.expires)}."
    lines = [heading, *map(escape_invisible, _format_arguments(approval.args))]
    lines.append(escape_invisible(f"  {origin} {times}"))
    if approval.subject is not None:
        label = "Subject" if approval.subject_verified else "Unverified subject"
        lines.append(escape_invisible(f"  {label}: {_format_json(approval.subject)}"))
    if approval.over_limit:
        lines.append(Text("  Past a limit: an approval lets this call exceed it.", "bold red"))
    if approval.own_call and approval.status == "pending":
        lines.append(Text("  Your key or token made this call, and cannot approve it.", "yellow"))
    return Text("\n").join(lines)


def _format_arguments(arguments: JsonValue) -> list[str]:
    if not isinstance(arguments, dict) or not arguments:
        return [f"    {_format_json(arguments)}"]
    return [f"    {_format_json(name)}: {_format_json(value)}" for name, value in arguments.items()]


def _format_json(value: JsonValue) -> str:
    return json.dumps(value, ensure_ascii=False)


def _format_time(unix_seconds: int) -> str:
    return datetime.fromtimestamp(unix_seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
