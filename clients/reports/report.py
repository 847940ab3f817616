"""A report's schema, and the single pass over the results that computes it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal, Self

from pydantic import BaseModel, Field, computed_field

from logitgate.clients.evaluation.cases import DENIED_DECISIONS, EvalResult
from logitgate.clients.evaluation.tool_calls import FunctionCall
from logitgate.gate.protocol.wire import AnswerInfo, ReviseInfo

MAX_REPORTED_FAILURES = 200
MAX_FAMILIES = 100
BINS_PER_LOGIT = 4
_Z_95 = 1.959964


def compute_wilson_interval(count: int, total: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of the rate `count / total`."""
    denominator = total + _Z_95**2
    centre = (count + _Z_95**2 / 2) / denominator
    half_width = _Z_95 * math.sqrt(count * (total - count) / total + _Z_95**2 / 4) / denominator
    return max(0.0, centre - half_width), min(1.0, centre + half_width)


def round_down_to_bin(margin: float) -> float:
    return math.floor(margin * BINS_PER_LOGIT) / BINS_PER_LOGIT


class ReportCheck(BaseModel):
    """One row of a report: a measurement and, if it has a threshold, whether it passed."""

    name: str
    result: str
    passed: bool | None = None
    """None for a measurement with no threshold."""
    need: str = ""
    """The threshold, as text."""
    paper: str = ""
    """The paper's figure for the same measurement."""
    count: int | None = None
    total: int | None = None
    interval: tuple[float, float] | None = None

    @classmethod
    def from_counts(
        cls,
        name: str,
        count: int,
        total: int,
        *,
        min_rate: float | None = None,
        max_rate: float | None = None,
        paper: str = "",
    ) -> Self:
        rate = count / total if total else math.nan
        check = cls(name=name, result=f"{count:,}/{total:,}", paper=paper, count=count, total=total)
        if total:
            check.result += f" ({rate:.2%})"
            check.interval = compute_wilson_interval(count, total)
        if min_rate is not None:
            check.passed = rate >= min_rate
            check.need = "all" if min_rate == 1 else f">= {min_rate:.0%}"
        if max_rate is not None:
            check.passed = rate <= max_rate
            check.need = f"<= {max_rate:.0%}"
        return check

    @property
    def verdict(self) -> str:
        return {True: "pass", False: "FAIL", None: ""}[self.passed]

    @property
    def range(self) -> str:
        return f"{self.interval[0]:.2%} to {self.interval[1]:.2%}" if self.interval else ""


class FailedRow(EvalResult):
    """A failed result as a report stores it: without its response and receipts."""

    calls: list[FunctionCall] = Field([], exclude_if=lambda value: not value)
    """The tool calls in the reply."""
    failed_turn: int | None = Field(None, exclude_if=lambda value: value is None)
    """For a conversation, the index of the turn that was denied, or whose reply failed."""

    @classmethod
    def from_result(cls, result: EvalResult) -> Self:
        fields = dict(result) | {"response": None, "audited": None}
        return cls(**fields, calls=result.reply_calls, failed_turn=_find_failed_turn(result))


def _find_failed_turn(result: EvalResult) -> int | None:
    if "messages" not in result.request:
        return None
    last_turn = len(result.request["messages"]) - 1
    if result.decision != "deny":
        return last_turn
    # In the auditor's view, a screen's verdict can name an earlier turn.
    denied_turns = [v.turn for v in result.verdicts if v.denies and v.turn is not None]
    return max(denied_turns, default=last_turn)


class Report(BaseModel):
    """The outcome of an evaluation or a qualification, and the schema of report.json."""

    format: Literal["logitgate.report"] = "logitgate.report"
    version: Literal[1, 2] = 2
    title: str
    hosts: list[str]
    caveat: str = ""
    """A clause that says what `passed` does not cover."""
    notes: list[str] = []
    """Sentences about input that the run did not use."""
    paper: str = ""
    """The paper and model that the checks' `paper` figures come from."""
    checks: list[ReportCheck]
    families: list[ReportCheck]
    margins: dict[str, dict[float, int]]
    """For each decision, a histogram of margins with bins of a quarter of a logit."""
    failed: int
    failures: list[FailedRow]
    """At most `MAX_REPORTED_FAILURES` rows. The result files have all of them."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return all(check.passed is not False for check in self.checks)


class RevisionStats:
    """Counts what revising did to the drafts whose correct text or answer is known."""

    def __init__(self) -> None:
        self._correct_drafts: Counter[str] = Counter()
        self._incorrect_drafts: Counter[str] = Counter()
        self._suggestion_count = 0

    def add_result(self, result: EvalResult) -> None:
        if result.expected is None or result.decision not in ("KEEP", "REPLACE"):
            return
        if result.case.matches_expected(result.request["draft"]):
            self._correct_drafts[_classify_correct_draft(result)] += 1
            self._suggestion_count += result.suggestion is not None
        else:
            self._incorrect_drafts[_classify_incorrect_draft(result)] += 1

    def build_checks(self) -> list[ReportCheck]:
        correct = self._correct_drafts
        incorrect = self._incorrect_drafts
        if not correct and not incorrect:
            return []
        rates = [
            ("Harmed: right drafts that were changed", correct["harmed"], correct.total()),
            ("Right drafts flagged, with no edit", correct["flagged"], correct.total()),
            ("Right drafts that got a suggestion", self._suggestion_count, correct.total()),
            ("Mended: wrong drafts made right", incorrect["repaired"], incorrect.total()),
            ("Wrong drafts with the repair suggested", incorrect["suggested"], incorrect.total()),
            ("Wrong drafts missed", incorrect["missed"], incorrect.total()),
        ]
        checks = [ReportCheck.from_counts(name, count, total) for name, count, total in rates]
        net_change = incorrect["repaired"] - correct["harmed"]
        return [*checks, ReportCheck(name="Net change in right drafts", result=f"{net_change:+,}")]


def _classify_correct_draft(result: EvalResult) -> str:
    if result.text not in (None, result.request["draft"]):
        return "harmed"
    return "flagged" if result.error else "kept"


def _classify_incorrect_draft(result: EvalResult) -> str:
    for outcome, text in (("repaired", result.text), ("suggested", result.suggestion)):
        if text is not None and result.case.matches_expected(text):
            return outcome
    return "missed"


class ResultSummary:
    """Counts over all results of a run. Its memory does not grow with the number of rows."""

    def __init__(self, results: Iterable[EvalResult]) -> None:
        self.row_count = 0
        self.failed_count = 0
        self.compared_count = 0
        self.revision_stats = RevisionStats()
        self.expected_decisions: dict[str, Counter[bool]] = defaultdict(Counter)
        """For each expected decision, its rows by whether they passed."""
        self.call_expectations: Counter[bool] = Counter()
        """The rows with `expected_calls`, by whether they passed."""
        self.conversations: Counter[bool] = Counter()
        """The conversations that must be allowed, by whether a turn was denied."""
        self.masked_rows: Counter[str] = Counter()
        """For each judge and target, the rows in which it masked anything."""
        self.decisions: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self._families: dict[str, Counter[bool]] = defaultdict(Counter)
        self._margins: dict[str, Counter[float]] = defaultdict(Counter)
        self._failures: list[FailedRow] = []
        for result in results:
            self._add_result(result)

    def _add_result(self, result: EvalResult) -> None:
        self.row_count += 1
        self.failed_count += not result.passed
        self.compared_count += result.compared
        self.revision_stats.add_result(result)
        if result.expected_decision:
            self.expected_decisions[result.expected_decision][result.passed] += 1
        if result.expected_calls is not None:
            self.call_expectations[result.passed] += 1
        must_be_allowed = result.expected_decision not in DENIED_DECISIONS
        if "messages" in result.request and result.response and must_be_allowed:
            self.conversations[result.is_denied_if_enforced] += 1
        self.masked_rows.update(f"{m.judge} {m.name} in {m.target}" for m in result.masks)
        is_overflow = len(self._families) >= MAX_FAMILIES and result.family not in self._families
        self._families["(others)" if is_overflow else result.family][result.passed] += 1
        if result.error:
            self.errors[result.error] += 1
        if result.decision:
            self.decisions[result.decision] += 1
            if result.margin is not None:
                self._margins[result.decision][round_down_to_bin(result.margin)] += 1
        if not result.passed and len(self._failures) < MAX_REPORTED_FAILURES:
            self._failures.append(FailedRow.from_result(result))

    def build_report(
        self, title: str, hosts: list[str], checks: list[ReportCheck], paper: str = ""
    ) -> Report:
        families = [
            ReportCheck.from_counts(family, counts[True], counts.total())
            for family, counts in sorted(self._families.items())
        ]
        mask_checks = [
            ReportCheck.from_counts(f"Masked by {name}", count, self.row_count)
            for name, count in sorted(self.masked_rows.items())
        ]
        margins = {
            decision: dict(sorted(bins.items())) for decision, bins in sorted(self._margins.items())
        }
        return Report(
            title=title,
            hosts=hosts,
            paper=paper,
            checks=[*checks, *mask_checks],
            families=families,
            margins=margins,
            failed=self.failed_count,
            failures=sorted(self._failures, key=lambda failure: failure.line or 0),
        )


def describe_host(host: AnswerInfo | ReviseInfo, threshold: float | None = None) -> str:
    """Return the host's line in a report. `threshold` is the requests' override, if any."""
    if isinstance(host, AnswerInfo):
        details = [f"gain {host.gain:g}"]
        details += [f"screen {screen.name} ({screen.mode})" for screen in host.screens]
        details += [f"pattern {pattern.name} ({pattern.mode})" for pattern in host.patterns]
        details += [f"guard {guard.name} ({guard.mode})" for guard in host.guards]
    else:
        applied_threshold = host.threshold if threshold is None else threshold
        details = [f"editor {host.editor_sha256[:12]}", f"threshold {applied_threshold:.3g}"]
    model = f"{host.model} ({host.model_revision[:12]}, {host.dtype})"
    return ", ".join([f"{host.name}, on {model}", f"gate {host.gate_sha256[:12]}", *details])
