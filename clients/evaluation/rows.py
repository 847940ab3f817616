"""Reads JSONL, JSON, CSV and TSV files as people save them, one row at a time."""

import csv
import itertools
import json
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import ijson

from logitgate.gate.errors import DataError

MAX_ROW_LENGTH = 2**21
_MAX_TITLE_LINES = 50
_JSON_CHUNK_LENGTH = 65_536
_SEPARATORS = ",\t;|"
_UNUSED_SEPARATOR = "\x1f"
_SPLIT_CONDITION = re.compile(r"\s*EQ\s*\(\s*\d*\s*", re.IGNORECASE)

type NumberedLines = Iterator[tuple[int, str]]
type HeaderInference = Callable[[list[str]], list[str] | None]


@dataclass(frozen=True)
class InputRow:
    """One row of an input file: its fields by column name, or why it could not be parsed."""

    line: int
    fields: dict[str, Any] = field(default_factory=dict)
    error_message: str | None = None


@dataclass(frozen=True)
class _TableHeader:
    titles: list[str]
    separator: str = ","
    skip_initial_space: bool = False


def read_rows(
    path: Path,
    known_columns: Collection[str],
    required_columns: Collection[str],
    infer_header: HeaderInference | None = None,
) -> Iterator[InputRow]:
    """Yield the rows of `path`, with `known_columns` recognized in any letter case.

    A table's header is its first line that names one of `required_columns`. If there is none,
    `infer_header` gets the first row's cells, and returns column names or None.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            starts_like_json = file.read(4096).lstrip().startswith(("{", "["))
            file.seek(0)
            suffix = path.suffix.lower()
            is_json = starts_like_json and suffix not in (".csv", ".tsv")
            if is_json and _is_json_document(file, path, required_columns):
                rows = _read_json_document(file, path)
            elif is_json or suffix == ".jsonl":
                rows = _read_json_lines(file)
            else:
                rows = _read_table(file, known_columns, required_columns, infer_header)
            for row in rows:
                yield row if row.error_message else _normalize_field_names(row, known_columns)
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8)."
        ) from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error


def normalize_column_name(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().casefold())


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def decode_json_cell(column: str, cell: object) -> object:
    """Parse a text cell that starts like a JSON array or object. Return any other unchanged."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError) as error:
        raise DataError(f"`{column}` is not valid JSON: {error}.") from None
    if _has_lone_surrogate(value):
        raise DataError(f"`{column}` contains a lone Unicode surrogate.")
    return value


def _has_lone_surrogate(value: object) -> bool:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return True
    return False


def _resolve_column_name(column: str, known_columns: Collection[str]) -> str:
    normalized = normalize_column_name(column)
    return normalized if normalized in known_columns else column


def _has_any_column(names: Collection[str], columns: Collection[str]) -> bool:
    return any(normalize_column_name(name) in columns for name in names)


def _build_error_row(line: int, message: str) -> InputRow:
    return InputRow(line, error_message=message)


def _normalize_field_names(row: InputRow, known_columns: Collection[str]) -> InputRow:
    fields = {
        _resolve_column_name(name, known_columns): value for name, value in row.fields.items()
    }
    if len(fields) < len(row.fields):
        return _build_error_row(row.line, "Two fields have the same name, apart from letter case.")
    return InputRow(row.line, fields)


def _build_json_row(line: int, value: object) -> InputRow:
    if not isinstance(value, dict):
        return _build_error_row(line, "A row must be a JSON object.")
    if _has_lone_surrogate(value):
        return _build_error_row(line, "The row contains a lone Unicode surrogate.")
    return InputRow(line, value)


def _is_json_document(file: TextIO, path: Path, required_columns: Collection[str]) -> bool:
    """Whether the file is one JSON value that contains the rows, and not one row per line."""
    lines = iter(lambda: file.readline(MAX_ROW_LENGTH), "")
    first_line = next(line for line in lines if line.strip())
    file.seek(0)
    is_named_jsonl = path.suffix.lower() == ".jsonl"
    try:
        value = json.loads(first_line)
    except (ValueError, RecursionError):
        return not is_named_jsonl or first_line.strip() in ("[", "{")
    if isinstance(value, list):
        return any(isinstance(item, dict) for item in value)
    return not is_named_jsonl and not _has_any_column(value, required_columns)


def _read_json_lines(file: TextIO) -> Iterator[InputRow]:
    for line_number, line in enumerate(file, 1):
        if len(line) > MAX_ROW_LENGTH:
            yield _build_error_row(line_number, "The row is over the limit of 2 MiB.")
        elif line.strip():
            try:
                yield _build_json_row(line_number, json.loads(line))
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                yield _build_error_row(line_number, f"Not valid JSON: {cause}.")


def _read_json_document(file: TextIO, path: Path) -> Iterator[InputRow]:
    """Yield the items of a top-level array or of a top-level object's arrays, else that object."""
    events = ijson.sendable_list()
    parser = ijson.parse_coro(events, use_float=True)
    root_builder = ijson.ObjectBuilder()
    item_builder = None
    item_prefix = ""
    line_number = item_line_number = 1
    has_items = False
    try:
        for chunk in iter(lambda: file.readline(_JSON_CHUNK_LENGTH), ""):
            parser.send(chunk.encode())
            for prefix, event, value in events:
                starts_nested_item = event == "start_map" and re.fullmatch(r"[^.]+\.item", prefix)
                if item_builder is None and (prefix == "item" or starts_nested_item):
                    item_builder = ijson.ObjectBuilder()
                    item_prefix = prefix
                    item_line_number = line_number
                (item_builder or root_builder).event(event, value)
                ends_value = event not in ("start_map", "start_array", "map_key")
                if item_builder and prefix == item_prefix and ends_value:
                    yield _build_json_row(item_line_number, item_builder.value)
                    item_builder = None
                    has_items = True
            events.clear()
            line_number += chunk.endswith(("\n", "\r"))
        parser.close()
    except ijson.JSONError as error:
        cause = str(error).splitlines()[0]
        raise DataError(f"{path} is not valid JSON near line {line_number}: {cause}") from error
    if not has_items and root_builder.value:
        yield _build_json_row(1, root_builder.value)


def _read_table(
    file: TextIO,
    known_columns: Collection[str],
    required_columns: Collection[str],
    infer_header: HeaderInference | None,
) -> Iterator[InputRow]:
    csv.field_size_limit(MAX_ROW_LENGTH)
    lines = enumerate(file, 1)
    header = _find_header(lines, required_columns)
    if header is None and infer_header:
        header = _infer_table_header(file, infer_header)
        lines = enumerate(file, 1)
    if header is None:
        examples = " or ".join(itertools.islice(required_columns, 2))
        raise DataError(f"No header row was found. It must name a column: {examples}.")
    names = [
        _resolve_column_name(title, known_columns) if title.strip() else f"column {number}"
        for number, title in enumerate(header.titles, 1)
    ]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise DataError(f"The header names the column {duplicates[0]!r} twice.")

    for line, cells in _read_records(lines, header):
        if cells is None:
            message = 'A quoted cell is not closed properly. Write a quote in one as "".'
            yield _build_error_row(line, message)
        elif not all(map(is_blank, cells)) and cells not in (header.titles, ["```"]):
            yield _build_table_row(line, cells, names, header)


def _build_table_row(
    line: int, cells: list[str], names: list[str], header: _TableHeader
) -> InputRow:
    if header.separator == "," and any(map(_SPLIT_CONDITION.fullmatch, cells[:-1])):
        message = 'The comma in EQ(a,b) split the cell. Put it in quotes: "EQ(a,b)".'
        return _build_error_row(line, message)
    if not all(map(is_blank, cells[len(names) :])):
        message = f"The row has {len(cells)} cells and the header {len(names)}. "
        message += f"Put quotes around a cell that contains {header.separator!r}."
        return _build_error_row(line, message)
    padded_cells = cells + [""] * len(names)
    columns = zip(names, header.titles, padded_cells, strict=False)
    return InputRow(line, {name: cell for name, title, cell in columns if title.strip() or cell})


def _find_header(lines: NumberedLines, required_columns: Collection[str]) -> _TableHeader | None:
    """Consume `lines` up to the first that names one of `required_columns`, and parse that one."""
    nonblank_lines = (line for _, line in lines if line.strip())
    for line in itertools.islice(nonblank_lines, _MAX_TITLE_LINES):
        candidates = [
            (separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
            for separator in _SEPARATORS
        ]
        for separator, titles in sorted(candidates, key=lambda candidate: -len(candidate[1])):
            if _has_any_column(titles, required_columns):
                skip_initial_space = f"{separator} " in line
                # In a table of one column, commas are part of the text.
                row_separator = separator if len(titles) > 1 else _UNUSED_SEPARATOR
                return _TableHeader(titles, row_separator, skip_initial_space)
    return None


def _infer_table_header(file: TextIO, infer_header: HeaderInference) -> _TableHeader | None:
    """Pass the first row's cells to `infer_header`, and rewind `file`."""
    file.seek(0)
    _, first_row = next(_read_records(enumerate(file, 1), _TableHeader([])), (0, None))
    file.seek(0)
    titles = infer_header(first_row or [])
    return _TableHeader(titles) if titles else None


def _read_records(
    lines: NumberedLines, header: _TableHeader
) -> Iterator[tuple[int, list[str] | None]]:
    """Yield each record's first line number and its cells, or None for invalid quoting.

    An unclosed quote invalidates only its own line: the lines that it consumed are parsed again.
    """
    replay_queue: deque[tuple[int, str]] = deque()
    consumed_lines: list[tuple[int, str]] = []

    def iter_lines() -> Iterator[str]:
        while True:
            numbered_line = replay_queue.popleft() if replay_queue else next(lines, None)
            if numbered_line is None:
                return
            consumed_lines.append(numbered_line)
            yield numbered_line[1]

    def read_record(source: Iterator[str], *, skip_initial_space: bool) -> list[str] | None:
        reader = csv.reader(
            source, delimiter=header.separator, strict=True, skipinitialspace=skip_initial_space
        )
        return next(reader, None)

    while True:
        consumed_lines.clear()
        try:
            cells = read_record(iter_lines(), skip_initial_space=header.skip_initial_space)
            if cells is None:
                return
            if any(re.match(' +"', cell) for cell in cells):
                # The row has a space between a separator and an opening quote.
                source = itertools.chain([line for _, line in consumed_lines], iter_lines())
                cells = read_record(source, skip_initial_space=True)
        except csv.Error:
            cells = None
            replay_queue.extendleft(reversed(consumed_lines[1:]))
        yield consumed_lines[0][0], cells
