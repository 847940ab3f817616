"""Reads the files that an editor is trained or checked on."""

from pathlib import Path

from logitgate.clients.evaluation.rows import read_rows
from logitgate.gate.errors import DataError
from logitgate.gate.training.revise import sources


def read_sources(file: Path) -> list[sources.TrainingSource]:
    parsed_sources = []
    for row in read_rows(file, sources.COLUMNS, ("question", "source")):
        try:
            if row.error_message:
                raise DataError(row.error_message)
            parsed_sources.append(sources.parse_source(row.fields))
        except DataError as error:
            raise DataError(f"{file}, line {row.line}: {error}") from error
    if not parsed_sources:
        raise DataError(f"{file} has no rows.")
    return parsed_sources
