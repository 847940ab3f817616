"""`logitgate qualify revise`: the three matched arms of GSET1."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Protocol

from logitgate.clients.client import omit_none
from logitgate.clients.evaluation.cases import WRONG_TEXT_REASON, EvalCase, EvalResult, build_result
from logitgate.clients.evaluation.result_store import ResultStore, WriteMode
from logitgate.clients.evaluation.runner import CaseRunner
from logitgate.clients.qualify.session import QualificationSession
from logitgate.clients.qualify.thresholds import (
    ArmResults,
    check_outside_data,
    check_paper_conditions,
)
from logitgate.clients.qualify.witness import require_auditor
from logitgate.clients.reports.files import write_reports
from logitgate.clients.reports.report import Report, ResultSummary, describe_host
from logitgate.gate.errors import DataError
from logitgate.gate.files import hash_json
from logitgate.gate.progress import show_progress
from logitgate.gate.protocol.receipts import Action
from logitgate.gate.protocol.wire import ReviseInfo
from logitgate.gate.training.revise.pairs import DraftPair
from logitgate.gate.training.revise.run import TrainingRun

PAPER = "GSET1's published run, on Qwen3.6-35B-A3B (1,908 rows)"
PAPER_THRESHOLD = 0.0
_HIDDEN_BATCH_SIZE = 128


class ControlArmRunner(Protocol):
    """Runs the two control arms locally. The implementation needs torch, so it is passed in."""

    def run_swapped(self, state: Sequence[float]) -> Action: ...

    def run_hidden(self, rows: Sequence[tuple[str, str]]) -> list[tuple[Action, str | None]]: ...


async def qualify_run(
    runner: CaseRunner,
    run: TrainingRun,
    *,
    holdout: bool,
    trust_remote_code: bool = False,
    progress: bool = False,
) -> tuple[Report, Path]:
    """Qualify a run's editor on one of its splits, and record the verdict in the run's ledger."""
    # The control arms load the host, so they need torch.
    from logitgate.gate.training.revise.controls import ControlArms

    require_auditor(runner)
    controls = ControlArms.from_directory(run.editor_directory, trust_remote_code=trust_remote_code)
    split = "holdout" if holdout else "development"
    gate = controls.served_gate
    host = runner.get_host("revise")
    if host.gate_sha256 != gate.sha256 or not isinstance(host, ReviseInfo):
        raise DataError(
            f'The server has another gate. Serve editor = "{run.editor_directory.resolve()}".'
        )
    # The suffix marks a gate that is qualified at the paper's threshold and not at its own.
    suffix = "" if gate.threshold == PAPER_THRESHOLD else "-at-0"
    candidate = gate.sha256 + suffix
    units = run.open_holdout(candidate) if holdout else run.read_split("development")
    output_directory = run.directory / f"{split}-{gate.sha256[:12]}{suffix}"
    title = f"Qualification of the revise host: {split}"
    pairs = [pair for unit in units for pair in unit]
    report = await qualify_revise(
        runner, pairs, controls, title, output_directory, mode="resume", progress=progress
    )
    failed_checks = [check.name for check in report.checks if check.passed is False]
    run.record_event(split, candidate, passed=report.passed, failed=failed_checks)
    return report, output_directory


async def qualify_revise(
    runner: CaseRunner,
    pairs: Sequence[DraftPair],
    controls: ControlArmRunner | None,
    title: str,
    output_directory: Path,
    *,
    mode: WriteMode = "new",
    progress: bool = False,
) -> Report:
    """Run the arms on `pairs`. Without `controls`, run only the aligned arm, at its threshold."""
    pairs = [pair for pair in pairs if pair.faulty]
    identity = runner.get_host_identity("revise")
    threshold = None
    if controls:
        require_auditor(runner)
        threshold = PAPER_THRESHOLD
        identity.pop("threshold", None)
    run_identity = {
        "input file": hash_json(list(map(asdict, pairs))),
        "gate or model": identity,
    }
    cases = [
        [
            EvalCase(
                f"{index}/{member}",
                pair.family,
                omit_none(source=pair.source, draft=draft, model=runner.model, threshold=threshold),
                pair.clean,
            )
            for member, draft in (("clean", pair.clean), ("faulty", pair.faulty))
        ]
        for index, pair in enumerate(pairs)
    ]
    with ResultStore(output_directory, run_identity, mode) as store:
        session = QualificationSession(runner, store, progress=progress)
        await _run_served_arms(session, cases, controls)

        def collect_arm(prefix: str) -> ArmResults:
            clean = [session.results[prefix + clean_case.id] for clean_case, _ in cases]
            faulty = [session.results[prefix + faulty_case.id] for _, faulty_case in cases]
            return ArmResults(clean, faulty)

        aligned = collect_arm("")
        summary = ResultSummary(aligned.rows)
        if controls:
            _run_hidden_arm(session, cases, controls)
            checks = check_paper_conditions(
                aligned, collect_arm("swapped/"), collect_arm("hidden/")
            )
        else:
            checks = check_outside_data(aligned) + summary.revision_stats.build_checks()
        hosts = [describe_host(runner.get_host("revise"), threshold)]
        report = summary.build_report(title, hosts, checks, PAPER)
        write_reports(report, store)
        return report


def _build_control_case(name: str, case: EvalCase) -> EvalCase:
    return replace(case, id=f"{name}/{case.id}", family=f"{name} arm")


def _build_local_result(case: EvalCase, action: Action, text: str | None) -> EvalResult:
    reason = None if text == case.expected else WRONG_TEXT_REASON
    return build_result(case, reason, decision=action, text=text)


async def _run_served_arms(
    session: QualificationSession, cases: list[list[EvalCase]], controls: ControlArmRunner | None
) -> None:
    """Run the aligned arm, and the swapped gate on the hidden states that the server returned."""
    last_arm_prefix = "swapped/" if controls else ""
    pending = [pair for pair in cases if last_arm_prefix + pair[-1].id not in session.results]

    async def run_case(case: EvalCase) -> None:
        request = case.request | ({"include_state": True} if controls else {})
        result, response = await session.runner.send_case(replace(case, request=request))
        session.record_result(result)
        if not controls:
            return
        control_case = _build_control_case("swapped", case)
        if not (response and response["state"]):
            session.record_result(build_result(control_case, result.reason, error=result.error))
        elif controls.run_swapped(response["state"]) == "KEEP":
            session.record_result(_build_local_result(control_case, "KEEP", case.request["draft"]))
        else:
            forced_case = replace(control_case, request=case.request | {"intervention": "replace"})
            session.record_result(await session.runner.run_case(forced_case))

    with show_progress(
        "Served pairs", len(cases), len(cases) - len(pending), show=session.progress
    ) as advance:

        async def run_pair(pair: list[EvalCase]) -> None:
            # Sequentially, so that the second draft finds their common prefix in the cache.
            for case in pair:
                await run_case(case)
            advance()

        await session.runner.run_concurrently(pending, run_pair)


def _run_hidden_arm(
    session: QualificationSession, cases: list[list[EvalCase]], controls: ControlArmRunner
) -> None:
    control_cases = [_build_control_case("hidden", case) for pair in cases for case in pair]
    pending = [case for case in control_cases if case.id not in session.results]
    # Sorted by length, so that a batch needs little padding.
    pending.sort(key=lambda case: len(case.request["source"]))
    batches = list(itertools.batched(pending, _HIDDEN_BATCH_SIZE, strict=False))
    with show_progress("Hidden arm", len(batches), show=session.progress) as advance:
        for batch in batches:
            outcomes = controls.run_hidden(
                [(case.request["source"], case.request["draft"]) for case in batch]
            )
            for case, (action, text) in zip(batch, outcomes, strict=True):
                session.record_result(_build_local_result(case, action, text))
            advance()
