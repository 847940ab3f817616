"""Checks that PCCG-2 does not have: multi-token answers, sampling, and the effect of batching."""

from logitgate.clients.qualify.session import QualificationSession, check_all_passed
from logitgate.clients.qualify.witness import collect_digests
from logitgate.clients.reports.report import ReportCheck
from logitgate.gate.answer.condition import WITNESS_EQUAL, WITNESS_UNEQUAL
from logitgate.gate.protocol.wire import MAX_TEMPERATURE

_CONDITIONS = (WITNESS_EQUAL, WITNESS_UNEQUAL)
_LONG_QUESTIONS = [
    "List the days of the week.",
    "What is 25 * 40?",
    "Who wrote Romeo and Juliet?",
    "Name the four seasons.",
    "Count from 1 to 8.",
    "What is the capital of Argentina?",
    "In which year did the Second World War end?",
    "What does CPU stand for?",
]


async def run_extra_checks(
    session: QualificationSession, questions: list[str]
) -> list[ReportCheck]:
    return [
        await _check_long_answers(session, _LONG_QUESTIONS[: len(questions)]),
        await _check_sampling(session, questions),
        *await _check_batching(session, questions),
    ]


async def _check_long_answers(session: QualificationSession, questions: list[str]) -> ReportCheck:
    ungated_cases = [
        session.build_case(f"long/{index}", question, max_tokens=16)
        for index, question in enumerate(questions)
    ]
    stock_results = await session.run_cases(ungated_cases, "Long answers", sequential=True)
    gated_cases = [
        session.build_case(
            f"{result.id}/{condition}", question, result.text, max_tokens=16, condition=condition
        )
        for question, result in zip(questions, stock_results, strict=True)
        for condition in _CONDITIONS
    ]
    results = await session.run_cases(gated_cases, "Long answers, gated", sequential=True)
    return check_all_passed("Long answers, as stock or silent", results)


async def _check_sampling(session: QualificationSession, questions: list[str]) -> ReportCheck:
    cases = [
        session.build_case(
            f"sampled/{index}/{condition}",
            question,
            condition=condition,
            temperature=MAX_TEMPERATURE,
        )
        for index, question in enumerate(questions)
        for condition in _CONDITIONS
    ]
    results = await session.run_cases(cases, "Sampled")
    return check_all_passed(f"Sampled at temperature {MAX_TEMPERATURE:g}", results)


async def _check_batching(session: QualificationSession, questions: list[str]) -> list[ReportCheck]:
    runs = []
    for family in ("alone", "batched"):
        cases = [
            session.build_case(f"{family}/{index}", question)
            for index, question in enumerate(questions)
        ]
        runs.append(await session.run_cases(cases, family.title(), sequential=family == "alone"))
    pairs = list(zip(*runs, strict=True))
    digest_mismatch_count = sum(len(collect_digests(pair)) > 1 for pair in pairs)
    answer_mismatch_count = sum(alone.text != batched.text for alone, batched in pairs)
    return [
        ReportCheck.from_counts(
            "Digests that differ in a batch", digest_mismatch_count, len(pairs)
        ),
        ReportCheck.from_counts(
            "Answers that differ in a batch", answer_mismatch_count, len(pairs)
        ),
    ]
