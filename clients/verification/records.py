"""Reading files of receipts. Each kind of record has one shape, and nothing is skipped."""

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from logitgate.clients.evaluation.cases import EvalResult
from logitgate.gate import artifact
from logitgate.gate.errors import DataError

Object = dict[str, Any]
CheckResults = dict[str, bool]
"""The result of each check, keyed by the problem to report if it is false."""


@dataclass(frozen=True)
class Record:
    """One receipt from a file, with whatever was saved around it."""

    location: str
    receipt: Object | None
    """None for a result row that had no response."""
    request: Object | None = None
    response: Object | None = None
    """The object that carried the receipt."""
    events: list[Object] | None = None
    row: EvalResult | None = None
    file: Path | None = None


def read_records(path: Path) -> Iterator[Record]:
    """Read a file with one JSON value, one value per line, or a stream as `curl` saves it."""
    try:
        with path.open(encoding="utf-8-sig", newline="\n") as file:
            first = file.readline()
            lines: Iterable[str] = itertools.chain([first], file)
            if first.strip() in ("{", "["):
                lines = [first + file.read()]
            elif first.startswith(("data:", "event:", ":")):
                data = [line[5:].strip() for line in lines if line.startswith("data:")]
                lines = [f"[{','.join(part for part in data if part != '[DONE]')}]"]
            for number, line in enumerate(lines, 1):
                if line.strip():
                    records = _parse_line(
                        f"{path}, line {number}", line, path if number == 1 else None
                    )
                    yield from (replace(record, file=path) for record in records)
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"Cannot read {path}: {error}") from error


def _parse_line(location: str, line: str, header_path: Path | None) -> list[Record]:
    try:
        value = json.loads(line, object_pairs_hook=_reject_duplicate_keys)
        if (
            header_path
            and isinstance(value, dict)
            and value.keys() == {"format", "version", "subject"}
        ):
            artifact.check_header(value, "results", header_path)
            return []
        if isinstance(value, dict) and value.keys() == {"receipts", "next"}:
            return [
                Record(f"{location}, receipt {n}", dict(r))
                for n, r in enumerate(value["receipts"], 1)
            ]
        return [parse_record(location, value)]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{location} is not a receipt, a response, a stream or a result row."
        ) from error


def parse_record(location: str, value: Any) -> Record:
    if isinstance(value, list):
        (carrier,) = filter(None, map(find_receipt_carrier, value))
        return Record(location, dict(carrier["receipt"]), response=carrier, events=value)
    if "passed" in value:
        row = EvalResult.model_validate(value, strict=True)
        receipt = None if row.response is None else dict(row.response["receipt"])
        return Record(location, receipt, row.case.body, row.response, row=row)
    if value.keys() in ({"request", "response"}, {"response"}):
        inner = parse_record(location, value["response"])
        if not inner.response or inner.request:
            raise ValueError("no response")
        return replace(inner, request=dict(value["request"]) if "request" in value else None)
    if "receipt" not in value and "response" in value:
        if value.keys() - {"type", "sequence_number", "response"}:
            raise ValueError("not the last event of a Responses stream")
        value = value["response"]
    if "receipt" in value:
        return Record(location, dict(value["receipt"]), response=value)
    return Record(location, dict(value))


def find_receipt_carrier(event: Object) -> Object | None:
    """Return the object that holds the receipt. The Responses API nests it in `response`."""
    inner = event if "receipt" in event else event.get("response") or {}
    return inner if "receipt" in inner else None


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> Object:
    """Raise ValueError for a repeated key, since JSON parsers disagree on its value."""
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("a key is repeated")
    return value
