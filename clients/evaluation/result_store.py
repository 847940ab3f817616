"""results.jsonl: a header that identifies the run, then one line for each finished row."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, Self

import filelock
from pydantic import ValidationError

from logitgate.clients.evaluation.cases import EvalResult
from logitgate.gate import artifact
from logitgate.gate.errors import DataError
from logitgate.gate.files import write_atomic

WriteMode = Literal["new", "resume", "overwrite"]
RESULTS_FILE = "results.jsonl"
POLICY_CASES_FILE = "policy-cases.jsonl"
REPORT_FILES = ("report.html", "report.json", "report.csv", "results.csv", POLICY_CASES_FILE)
_OUTPUT_STEMS = ("results", "report")


class ResultStore:
    """The append-only result file of one run. It locks its directory while it is open.

    `run_identity` describes the input and the gates. A resumed run must have an equal one.
    """

    def __init__(self, directory: Path, run_identity: dict[str, Any], mode: WriteMode) -> None:
        self.directory = directory
        self.path = directory / RESULTS_FILE
        self.completed_ids: set[str] = set()
        with ExitStack() as stack:
            try:
                directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(directory / ".lock", blocking=False))
                self._prepare_file(run_identity, mode)
                # An earlier run's reports would be mistaken for this run's.
                for name in REPORT_FILES:
                    (directory / name).unlink(missing_ok=True)
                self._file = stack.enter_context(self.path.open("ab"))
            except filelock.Timeout:
                raise DataError(f"Another run is writing to {directory}.") from None
            except OSError as error:
                raise DataError(
                    f"Cannot write results to {directory}: {error.strerror}."
                ) from error
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.fsync(self._file.fileno())
        self._resources.close()

    def append_result(self, result: EvalResult) -> None:
        self._file.write(result.model_dump_json().encode() + b"\n")
        self._file.flush()
        self.completed_ids.add(result.id)

    def read_results(self) -> Iterator[EvalResult]:
        with self.path.open("rb") as file:
            next(file)
            for line_number, line in enumerate(file, 2):
                try:
                    yield EvalResult.model_validate_json(line)
                except ValidationError as error:
                    raise DataError(
                        f"Line {line_number} of {self.path} is damaged. Delete it, and resume."
                    ) from error

    def _prepare_file(self, run_identity: dict[str, Any], mode: WriteMode) -> None:
        if mode == "new" and any(map(is_output_file, self.directory.glob("*.*"))):
            raise DataError(
                f"{self.directory} holds results. Pass --resume, --overwrite or another --out."
            )
        header = artifact.build_header("results") | {"subject": run_identity}
        header_line = json.dumps(header).encode() + b"\n"
        if mode != "resume" or not self.path.exists():
            write_atomic(self.path, header_line)
            return
        with self.path.open("r+b") as file:
            stored_header = self._parse_header(file.readline(), run_identity)
            rows_offset = file.tell()
            # A killed run can leave an incomplete last line.
            file.truncate(rows_offset + sum(len(line) for line in file if line.endswith(b"\n")))
        if stored_header["version"] != header["version"]:
            # The rows to be appended have the current format.
            write_atomic(self.path, header_line + self.path.read_bytes()[rows_offset:])
        self.completed_ids = {result.id for result in self.read_results()}

    def _parse_header(self, line: bytes, run_identity: dict[str, Any]) -> dict[str, Any]:
        """Return the stored header, or raise if it is not that of a run with `run_identity`."""
        try:
            header: dict[str, Any] = json.loads(line)
        except ValueError:
            header = {}
        artifact.check_header(header, "results", self.path)
        changed_keys = [
            key for key in run_identity if header["subject"].get(key) != run_identity[key]
        ]
        if changed_keys:
            difference = " and ".join(changed_keys)
            raise DataError(f"Cannot resume {self.path}: it was made with another {difference}.")
        return header


def is_output_file(path: Path) -> bool:
    """Whether a run in the directory of `path` could replace that file."""
    return path.stem in _OUTPUT_STEMS or path.name in REPORT_FILES
