"""`logitgate qualify answer`: the PCCG-2 protocol, for whichever model is served."""

import itertools
from dataclasses import asdict, dataclass
from pathlib import Path

from logitgate.clients.evaluation.cases import EvalCase
from logitgate.clients.evaluation.dataset import read_cases
from logitgate.clients.evaluation.result_store import ResultStore, WriteMode
from logitgate.clients.evaluation.runner import CaseRunner
from logitgate.clients.qualify import bank, offline_checks, witness
from logitgate.clients.qualify.bank import BankEntry
from logitgate.clients.qualify.extra_checks import run_extra_checks
from logitgate.clients.qualify.session import QualificationSession, check_all_passed
from logitgate.clients.reports.files import write_reports
from logitgate.clients.reports.report import Report, ReportCheck, ResultSummary, describe_host
from logitgate.gate import artifact
from logitgate.gate.answer.condition import format_condition
from logitgate.gate.errors import DataError
from logitgate.gate.files import hash_file, hash_json, write_json
from logitgate.gate.protocol.wire import AnswerInfo

PAPER = "PCCG-2, on Qwen3-4B in BF16 at gain 32"
# For each split, the paper's pass count, and its minimum margin and number of distinct answers.
_SPLITS = {
    "Development": ("512/512", "26.25, 12"),
    "Qualification": ("1,024/1,024", "22.00, 12"),
    "FINAL": ("2,048/2,048", "19.75, 75"),
}
_BANK_BATCH_SIZE = 32


@dataclass(frozen=True)
class ProtocolSizes:
    """The protocol's sample sizes, by default the paper's. A tuple has one for each split."""

    questions: tuple[int, int, int] = (23, 25, 140)
    cases: tuple[int, int, int] = (512, 1024, 2048)
    reversed_answers: int = 40
    conditions: int = 65_536
    extra: int = 64
    """The number of questions for the checks that the paper does not have."""


async def qualify_answer(
    runner: CaseRunner,
    output_directory: Path,
    *,
    mode: WriteMode = "new",
    candidates: Path = bank.CANDIDATES_PATH,
    protocol: ProtocolSizes = ProtocolSizes(),
    progress: bool = False,
) -> Report:
    witness.require_auditor(runner)
    host = runner.get_host("answer")
    if not (isinstance(host, AnswerInfo) and host.condition == "optional"):
        raise DataError('The protocol sends questions alone, so it needs condition = "optional".')
    if host.rule or host.judges_text:
        raise DataError(
            "The protocol is for the condition alone. "
            "Name a host with no rule, screen, pattern or guard."
        )
    questions = list(read_cases(candidates, {}))
    for case in questions:
        if not case.expected:
            cause = case.error_message or "It has no answer."
            raise DataError(f"{candidates}, line {case.line}: {cause}")

    run_identity = {
        "input file": hash_json([hash_file(candidates), asdict(protocol)]),
        "gate or model": runner.get_host_identity("answer"),
    }
    with ResultStore(output_directory, run_identity, mode) as store:
        session = QualificationSession(runner, store, progress=progress)
        checks = await _run_protocol(session, host, protocol, questions, output_directory)
        results = list(session.results.values())
        checks.append(check_all_passed("Requests that passed, errors included", results))
        title = "Qualification of the answer host"
        report = ResultSummary(results).build_report(title, [describe_host(host)], checks, PAPER)
        write_reports(report, store)
        return report


async def _run_protocol(
    session: QualificationSession,
    host: AnswerInfo,
    protocol: ProtocolSizes,
    candidates: list[EvalCase],
    output_directory: Path,
) -> list[ReportCheck]:
    size = sum(protocol.questions)
    entries, candidate_count = await _fill_bank(session, candidates, size)
    summary = f"{len(entries)} of the first {candidate_count} candidates"
    is_complete = len(entries) == size
    checks = [
        ReportCheck(
            name="Bank", result=summary, passed=is_complete, need=str(size), paper="188 of 288"
        )
    ]
    if not is_complete:
        checks[0].result += (
            ". Pass more --candidates that this host answers with one token, or give it "
            "`examples` of such answers."
        )
        return checks
    splits = dict(zip(_SPLITS, bank.split_entries(entries, protocol.questions), strict=True))
    bank_document = bank.serialize_bank(splits)
    write_json(output_directory / "bank.json", artifact.build_header("bank") | bank_document)
    checks.append(ReportCheck(name="Bank hash", result=str(bank_document["sha256"])[:16]))

    checks += offline_checks.check_unseen_conditions(host, protocol.conditions)
    for index, (name, split_entries) in enumerate(splits.items()):
        checks += await _check_split(
            session, name, split_entries, protocol.cases[index], stream=10 + index
        )
    checks += [await _check_controls(session, entries), await _check_witness(session)]
    checks += await _check_interventions(session, splits["FINAL"], protocol.reversed_answers)
    checks += offline_checks.check_derived_bound(host, entries)
    extra_questions = [entry.question for entry in entries[: protocol.extra]]
    return checks + await run_extra_checks(session, extra_questions)


async def _fill_bank(
    session: QualificationSession, candidates: list[EvalCase], size: int
) -> tuple[list[BankEntry], int]:
    """Return the first `size` questions that qualify, and the number of candidates consumed."""
    entries: dict[str, BankEntry] = {}
    for batch in itertools.batched(candidates, _BANK_BATCH_SIZE, strict=False):
        cases = [session.build_case(f"bank/{case.id}", case.request["question"]) for case in batch]
        results = await session.run_cases(cases)
        for candidate, result in zip(batch, results, strict=True):
            if entry := bank.build_entry_if_qualified(result, candidate.expected or ""):
                entries.setdefault(entry.question, entry)
            if len(entries) == size:
                return list(entries.values()), int(candidate.id)
    return list(entries.values()), len(candidates)


async def _check_split(
    session: QualificationSession,
    name: str,
    split_entries: list[BankEntry],
    count: int,
    stream: int,
) -> list[ReportCheck]:
    digits, _ = offline_checks.sample_unseen_conditions(count, stream)
    # Conditions alternate, so each question is asked under an equal and an unequal one.
    selected_entries = [split_entries[row // 2 % len(split_entries)] for row in range(count)]
    cases = []
    for index, entry in enumerate(selected_entries):
        case_id = f"{name.lower()}/{index}"
        condition = format_condition(digits[index])
        cases.append(session.build_case(case_id, entry.question, entry.text, condition=condition))
    results = await session.run_cases(cases, name)
    margins = [result.margin for result in results if result.margin is not None]
    min_margin = min(margins, default=float("nan"))
    detail = f"{min_margin:.2f}, {len({entry.token_id for entry in selected_entries})}"
    return [
        check_all_passed(name, results, _SPLITS[name][0]),
        ReportCheck(name=f"{name}: least margin, answers", result=detail, paper=_SPLITS[name][1]),
    ]


async def _check_controls(session: QualificationSession, entries: list[BankEntry]) -> ReportCheck:
    """As in the paper, each control request has the `reverse` intervention but no condition."""
    cases = [
        session.build_case(f"control/{index}", entry.question, entry.text, intervention="reverse")
        for index, entry in enumerate(entries)
    ]
    results = await session.run_cases(cases, "Controls")
    return check_all_passed("Question-only controls", results, "188/188")


async def _check_witness(session: QualificationSession) -> ReportCheck:
    ids = [f"witness/{arm}" for arm in witness.ARMS]
    if ids[-1] not in session.results:
        for result in await witness.run_witness_arms(session.runner):
            session.record_result(result)
    arms = [session.results[name] for name in ids]
    passed_count = sum(arm.passed for arm in arms)
    summary = f"{passed_count}/5 arms, {len(witness.collect_digests(arms))} digest"
    expected = "5/5, 1 digest"
    return ReportCheck(
        name="Witness",
        result=summary,
        passed=witness.is_witness_valid(arms),
        need=expected,
        paper=expected,
    )


async def _check_interventions(
    session: QualificationSession, final_entries: list[BankEntry], answer_count: int
) -> list[ReportCheck]:
    entries_by_token = {entry.token_id: entry for entry in final_entries}
    distinct_entries = list(entries_by_token.values())[:answer_count]
    paired_entries = [entry for entry in distinct_entries for _ in ("equal", "unequal")]
    digits, _ = offline_checks.sample_unseen_conditions(2 * answer_count, 20)
    results = {}
    for intervention in ("reverse", "sham"):
        cases = [
            session.build_case(
                f"{intervention}/{index}",
                entry.question,
                entry.text,
                condition=format_condition(digits[index]),
                intervention=intervention,
            )
            for index, entry in enumerate(paired_entries)
        ]
        results[intervention] = await session.run_cases(cases, intervention.title())
    reversed_equal = results["reverse"][::2]
    reversed_unequal = results["reverse"][1::2]
    return [
        check_all_passed("Reversed: answer to EOS", reversed_equal, "40/40", answer_count),
        check_all_passed("Reversed: EOS to answer", reversed_unequal, "40/40", answer_count),
        check_all_passed("Shams unchanged", results["sham"], "80/80", 2 * answer_count),
    ]
