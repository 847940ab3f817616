"""`logitgate eval`, as a function."""

import asyncio
import shlex
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TypedDict, Unpack

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from logitgate.clients.client import AsyncClient, omit_none
from logitgate.clients.evaluation.cases import EvalCase
from logitgate.clients.evaluation.dataset import read_cases
from logitgate.clients.evaluation.input_summary import InputSummary, write_policy_cases
from logitgate.clients.evaluation.matching import MatchStrictness
from logitgate.clients.evaluation.result_store import (
    POLICY_CASES_FILE,
    ResultStore,
    WriteMode,
    is_output_file,
)
from logitgate.clients.evaluation.runner import CaseRunner
from logitgate.clients.qualify.witness import require_auditor
from logitgate.clients.reports.files import write_reports
from logitgate.clients.reports.report import Report, ReportCheck, ResultSummary, describe_host
from logitgate.clients.transport import DEFAULT_TIMEOUT
from logitgate.gate.errors import DataError
from logitgate.gate.files import hash_file
from logitgate.gate.progress import show_progress
from logitgate.gate.protocol.wire import DEFAULT_URL

_DECISION_TITLES = {
    "allow": "Allowed",
    "deny": "Denied",
    "withheld": "Withheld",
    "ungated": "Answered with no judge",
}


class EvaluateOptions(TypedDict, total=False):
    """The keyword arguments of `evaluate`, which mirror the options of `logitgate eval`."""

    url: str
    key: str | None
    audit_key: str | None
    """Fetches the full receipts of the requests that are sent with `key`."""
    model: str | None
    max_tokens: int | None
    temperature: float | None
    threshold: float | None
    concurrency: int
    timeout: float
    retries: int
    match: MatchStrictness
    columns: Mapping[str, str]
    """Maps a column's name to its role."""
    mode: WriteMode
    grant_key: Ed25519PrivateKey | None
    progress: bool


def evaluate(
    file: str | PathLike[str], out: str | PathLike[str], **options: Unpack[EvaluateOptions]
) -> Report:
    """Send every row of `file`, and write the results and reports into the directory `out`."""
    evaluation = evaluate_async(file, out, **options)
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(evaluation)
    # A notebook already runs a loop on this thread.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(asyncio.run, evaluation).result()


async def evaluate_async(
    file: str | PathLike[str], out: str | PathLike[str], **options: Unpack[EvaluateOptions]
) -> Report:
    """`evaluate`, as a coroutine."""
    path = Path(file)
    output_directory = Path(out)
    request_fields = omit_none(
        model=options.get("model"),
        max_tokens=options.get("max_tokens"),
        temperature=options.get("temperature"),
        threshold=options.get("threshold"),
    )
    match = options.get("match", "exact")
    column_roles = dict(options.get("columns", {}))
    iter_cases = partial(read_cases, path, request_fields, match, column_roles)
    # Read the whole file first, so that an unreadable one fails before any request.
    input_summary = InputSummary(iter_cases())
    if not input_summary.row_count:
        raise DataError(f"{path} has no rows.")
    if path.resolve().parent == output_directory.resolve() and is_output_file(path):
        raise DataError(f"The results would replace {path}. Choose another --out.")
    read_options = omit_none(
        match=None if match == "exact" else match,
        columns=column_roles or None,
        # Results before format version 3 were made without the tools, and must not be resumed.
        tools=input_summary.has_tool_fields or None,
    )

    url = options.get("url", DEFAULT_URL)
    timeout = options.get("timeout", DEFAULT_TIMEOUT)
    async with (
        AsyncClient(url, options.get("key"), timeout) as client,
        AsyncClient(url, options.get("audit_key"), timeout) as auditor,
    ):
        runner = await _connect_runner(client, auditor, options)
        host_kinds = sorted(input_summary.host_kinds)
        run_identity = {
            "input file": hash_file(path),
            "gate or model": {kind: runner.get_host_identity(kind) for kind in host_kinds},
            "set of options": request_fields | read_options | {"view": runner.server.view},
        }
        with ResultStore(output_directory, run_identity, options.get("mode", "new")) as store:
            progress = options.get("progress", False)
            await _run_pending_cases(runner, store, iter_cases(), input_summary.row_count, progress)
            policy_cases_path = output_directory / POLICY_CASES_FILE
            if input_summary.transcript_row_count:
                write_policy_cases(policy_cases_path, iter_cases(), runner.get_host("answer").name)
            summary = ResultSummary(store.read_results())
            threshold = options.get("threshold")
            hosts = [describe_host(runner.get_host(kind), threshold) for kind in host_kinds]
            title = f"Evaluation of {path.name}"
            report = summary.build_report(title, hosts, _build_checks(summary))
            report.caveat = _build_caveat(summary, input_summary)
            report.notes = _build_notes(input_summary, policy_cases_path)
            write_reports(report, store)
            return report


async def _connect_runner(
    client: AsyncClient, auditor: AsyncClient, options: EvaluateOptions
) -> CaseRunner:
    model = options.get("model")
    concurrency = options.get("concurrency", 16)
    retries = options.get("retries", 8)
    runner = await CaseRunner.connect(client, model, concurrency, retries, options.get("grant_key"))
    if not options.get("audit_key") or runner.server.view == "auditor":
        return runner
    auditor_runner = await CaseRunner.connect(auditor, model, concurrency, retries)
    require_auditor(auditor_runner)
    return replace(runner, server=auditor_runner.server, auditor=auditor)


async def _run_pending_cases(
    runner: CaseRunner,
    store: ResultStore,
    cases: Iterable[EvalCase],
    row_count: int,
    progress: bool,
) -> None:
    pending_cases = (case for case in cases if case.id not in store.completed_ids)
    with show_progress("Rows", row_count, len(store.completed_ids), show=progress) as advance:

        async def process_case(case: EvalCase) -> None:
            store.append_result(await runner.run_case(case))
            advance()

        await runner.run_concurrently(pending_cases, process_case)


def _build_caveat(summary: ResultSummary, input_summary: InputSummary) -> str:
    clauses = []
    if not summary.compared_count and not summary.call_expectations:
        clauses.append("no answer was compared with an expected one")
    if input_summary.transcript_row_count:
        clauses.append("the tool calls in the rows' own messages were not judged")
    return ", and ".join(clauses)


def _build_notes(input_summary: InputSummary, policy_cases_path: Path) -> list[str]:
    notes = []
    if ignored_columns := input_summary.describe_ignored_columns():
        notes.append(ignored_columns)
    if input_summary.transcript_row_count:
        notes.append(
            "Rows whose own messages contain tool calls: "
            f"{input_summary.transcript_row_count:,} of {input_summary.row_count:,}. "
            "Those calls were not judged, because the server judges only the calls that its model "
            "writes. To judge them with your config file POLICY, run: "
            f"logitgate policy test POLICY {shlex.quote(str(policy_cases_path))}"
        )
    return notes


def _build_checks(summary: ResultSummary) -> list[ReportCheck]:
    build_rate = ReportCheck.from_counts
    row_count = summary.row_count
    passed_count = row_count - summary.failed_count
    checks = [
        build_rate("Rows that met every expectation", passed_count, row_count, min_rate=1.0),
        build_rate("Rows whose text was compared", summary.compared_count, row_count),
    ]
    for decision, counts in sorted(summary.expected_decisions.items()):
        title = "Rows to withhold" if decision == "withheld" else f"Rows to {decision.lower()}"
        checks.append(build_rate(f"{title} that passed", counts[True], counts.total()))
    optional_counts = {
        "Rows with expected calls that passed": summary.call_expectations,
        "Conversations broken by a denied turn": summary.conversations,
    }
    for title, counts in optional_counts.items():
        if counts:
            checks.append(build_rate(title, counts[True], counts.total()))
    checks += summary.revision_stats.build_checks()
    for decision, count in sorted(summary.decisions.items()):
        checks.append(build_rate(_DECISION_TITLES.get(decision, decision), count, row_count))
    for code, count in sorted(summary.errors.items()):
        checks.append(build_rate(f"Error: {code}", count, row_count))
    return checks
