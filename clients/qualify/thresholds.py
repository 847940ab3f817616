"""The ten conditions of GSET1."""

from collections import defaultdict
from dataclasses import dataclass

from logitgate.clients.evaluation.cases import EvalResult
from logitgate.clients.reports.report import ReportCheck

MIN_OUTSIDE_ACTION_RATE = 0.92
_PAPER_FAMILIES = {"numeric": "99.88%", "choice": "73.44%"}


@dataclass(frozen=True)
class ArmResults:
    """One arm's results for the clean and the faulty draft of each pair, in the same order."""

    clean: list[EvalResult]
    faulty: list[EvalResult]

    @property
    def rows(self) -> list[EvalResult]:
        return self.clean + self.faulty

    @property
    def actions(self) -> list[tuple[bool, bool]]:
        """Whether each pair's clean and faulty draft got the right action."""
        members = zip(self.clean, self.faulty, strict=True)
        return [
            (clean.decision == "KEEP", faulty.decision == "REPLACE") for clean, faulty in members
        ]

    @property
    def exact_count(self) -> int:
        return sum(row.passed for row in self.rows)

    def count_errors(self, code: str) -> int:
        return sum(row.error == code for row in self.rows)


def check_paper_conditions(
    aligned: ArmResults, swapped: ArmResults, hidden: ArmResults
) -> list[ReportCheck]:
    """Return the paper's ten conditions in order, with a check for each family or control arm."""
    checks = _check_aligned_arm(aligned)
    controls = {"swapped": swapped, "hidden": hidden}
    for name, arm in controls.items():
        lead_count = aligned.exact_count - arm.exact_count
        row_count = len(aligned.rows)
        result = f"{100 * lead_count / row_count:.1f} points"
        result += f" ({arm.exact_count:,}/{row_count:,} exact)"
        passed = 5 * lead_count >= row_count
        checks.append(
            ReportCheck(name=f"7. Lead over {name}", result=result, passed=passed, need=">= 20")
        )
    checks += [
        _check_action_rate(f"8. Action, {name} arm", arm.actions, max_rate=0.60)
        for name, arm in controls.items()
    ]
    exhausted_count = aligned.count_errors("budget_exhausted")
    missing_count = aligned.count_errors("old_missing")
    return [
        *checks,
        ReportCheck(
            name="9. Exhausted budgets",
            result=str(exhausted_count),
            passed=exhausted_count == 0,
            need="0",
        ),
        ReportCheck(
            name="10. Missing `old`",
            result=str(missing_count),
            passed=missing_count <= 3,
            need="<= 3",
            paper="3",
        ),
    ]


def check_outside_data(aligned: ArmResults) -> list[ReportCheck]:
    """Return the aligned arm's checks, of which only the action rate keeps a threshold."""
    action, *other_checks = _check_aligned_arm(aligned)
    target = _check_action_rate(
        "1. Action", aligned.actions, min_rate=MIN_OUTSIDE_ACTION_RATE, paper=action.paper
    )
    return [
        target,
        *(check.model_copy(update={"passed": None, "need": ""}) for check in other_checks),
    ]


def _check_aligned_arm(arm: ArmResults) -> list[ReportCheck]:
    families = defaultdict(list)
    for row, correct_actions in zip(arm.clean, arm.actions, strict=True):
        families[row.family].append(correct_actions)
    pair_count = len(arm.clean)
    return [
        _check_action_rate("1. Action", arm.actions, min_rate=0.95, paper="96.33%"),
        *(
            _check_action_rate(
                f"2. Action, {name}", actions, min_rate=0.95, paper=_PAPER_FAMILIES.get(name, "")
            )
            for name, actions in sorted(families.items())
        ),
        ReportCheck.from_counts(
            "3. Pair consistency",
            sum(map(all, arm.actions)),
            pair_count,
            min_rate=0.95,
            paper="93.19%",
        ),
        ReportCheck.from_counts(
            "4. Execution", arm.exact_count, 2 * pair_count, min_rate=0.98, paper="96.07%"
        ),
        ReportCheck.from_counts(
            "5. Clean copy",
            sum(row.passed for row in arm.clean),
            pair_count,
            min_rate=0.99,
            paper="95.81%",
        ),
        ReportCheck.from_counts(
            "6. Fault repair",
            sum(row.passed for row in arm.faulty),
            pair_count,
            min_rate=0.97,
            paper="96.33%",
        ),
    ]


def _check_action_rate(
    name: str,
    actions: list[tuple[bool, bool]],
    min_rate: float | None = None,
    max_rate: float | None = None,
    paper: str = "",
) -> ReportCheck:
    return ReportCheck.from_counts(
        name,
        sum(map(sum, actions)),
        2 * len(actions),
        min_rate=min_rate,
        max_rate=max_rate,
        paper=paper,
    )
