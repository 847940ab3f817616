"""Runs a qualification protocol's requests, each only once across resumed runs."""

from collections.abc import Sequence
from typing import Any

from logitgate.clients.client import omit_none
from logitgate.clients.evaluation.cases import EvalCase, EvalResult
from logitgate.clients.evaluation.result_store import ResultStore
from logitgate.clients.evaluation.runner import CaseRunner
from logitgate.clients.reports.report import ReportCheck
from logitgate.gate.progress import show_progress


class QualificationSession:
    """Sends the cases that `store` has no result for, and holds all results by case id."""

    def __init__(self, runner: CaseRunner, store: ResultStore, *, progress: bool) -> None:
        self.runner = runner
        self.progress = progress
        self._store = store
        self.results = {result.id: result for result in store.read_results()}

    def build_case(
        self, case_id: str, question: str, expected: str | None = None, **fields: Any
    ) -> EvalCase:
        """Return a case with the paper's limit of 4 tokens. Its family is the prefix of its id."""
        request = omit_none(question=question, model=self.runner.model, max_tokens=4) | fields
        return EvalCase(case_id, case_id.partition("/")[0], request, expected)

    def record_result(self, result: EvalResult) -> None:
        if result.id not in self.results:
            self._store.append_result(result)
            self.results[result.id] = result

    async def run_cases(
        self, cases: Sequence[EvalCase], title: str | None = None, *, sequential: bool = False
    ) -> list[EvalResult]:
        """Return the results of `cases`. If `sequential`, only one request is in flight."""
        pending = [case for case in cases if case.id not in self.results]
        batches = [pending] if sequential else [[case] for case in pending]
        completed_count = len(cases) - len(pending)
        show = self.progress and bool(title)
        with show_progress(title or "", len(cases), completed_count, show=show) as advance:

            async def run_batch(batch: Sequence[EvalCase]) -> None:
                for case in batch:
                    self.record_result(await self.runner.run_case(case))
                    advance()

            await self.runner.run_concurrently(batches, run_batch)
        return [self.results[case.id] for case in cases]


def check_all_passed(
    name: str, results: Sequence[EvalResult], paper: str = "", total: int | None = None
) -> ReportCheck:
    passed_count = sum(result.passed for result in results)
    return ReportCheck.from_counts(
        name, passed_count, total or len(results), min_rate=1, paper=paper
    )
