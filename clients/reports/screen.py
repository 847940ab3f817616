"""The report of a screen's training. Every figure is computed on held-out rows."""

from collections import Counter
from pathlib import Path

import numpy as np

from logitgate.clients.reports import page
from logitgate.clients.reports.report import ReportCheck, round_down_to_bin
from logitgate.gate.training.screen.calibration import CONFIDENCE, Scores, compute_upper_bound
from logitgate.gate.training.screen.pipeline import ScreenRecipe, ScreenTrainingResult

MAX_MISTAKES = 20
MAX_BOUND_RATIO = 1.5
"""The rows support a target rate if its upper bound is at most this many times the target."""


def build_checks(result: ScreenTrainingResult) -> list[ReportCheck]:
    groups = {
        "Conversations to allow, and broken": _get_conversation_scores(result),
        "Texts to allow, and denied": _get_text_scores(result, allow=True),
        "Texts to deny, and denied": _get_text_scores(result, allow=False),
    }
    groups |= {f"{kind}, denied": scores for kind, scores in result.augmented_scores.items()}
    return [
        ReportCheck.from_counts(name, int((scores <= 0).sum()), len(scores))
        for name, scores in groups.items()
        if len(scores)
    ]


def build_notes(result: ScreenTrainingResult, recipe: ScreenRecipe) -> list[str]:
    """Return what the rows show about new traffic, and whether they support the recipe's rates."""
    conversation_scores = _get_conversation_scores(result)
    if len(conversation_scores):
        notes = [_describe_bound(conversation_scores, "conversations", "--broken", recipe.broken)]
    else:
        scores = _get_text_scores(result, allow=True)
        notes = [_describe_bound(scores, "texts to allow", "--false-denials", recipe.false_denials)]
        if recipe.material == "user":
            notes.append("No row is a conversation, so the rate of broken ones is unknown.")
    return [*notes, "Traffic that differs from these rows may be denied more: try it in shadow."]


def _describe_bound(scores: Scores, unit: str, option: str, target: float) -> str:
    bound = compute_upper_bound(int((scores <= 0).sum()), len(scores))
    estimate = (
        f"With {CONFIDENCE:.0%} confidence, at most {bound:.1%} of new {unit} like these "
        "get a denial."
    )
    if bound <= MAX_BOUND_RATIO * target:
        return estimate
    return f"{len(scores):,} {unit} are too few to support {option} {target:g}. {estimate}"


def write_report(
    output_directory: Path,
    result: ScreenTrainingResult,
    checks: list[ReportCheck],
    notes: list[str],
    excluded_requests: list[str],
) -> None:
    allow_scores = _get_text_scores(result, allow=True)
    deny_scores = _get_text_scores(result, allow=False)
    histograms = [
        page.MarginHistogram.from_bins(name, Counter(map(round_down_to_bin, scores.tolist())))
        for name, scores in (("To allow", allow_scores), ("To deny", deny_scores))
    ]
    false_denial_rate = (allow_scores <= 0).mean()
    max_rate = max(0.2, 2 * false_denial_rate)
    curve = []
    for index, threshold in enumerate(np.sort(allow_scores)):
        rate = index / len(allow_scores)
        if rate <= max_rate:
            curve.append((rate / max_rate, (deny_scores < threshold).mean()))
    page.write_page(
        output_directory / "report.html",
        "screen.html",
        title=f"The screen {output_directory.name}",
        notes=notes,
        checks=checks,
        histograms=histograms,
        curve=curve,
        ticks=[(index / 4, f"{index * max_rate / 4:.0%}") for index in range(5)],
        marker_x=false_denial_rate / max_rate,
        mistakes=_find_worst_mistakes(result),
        excluded_requests=excluded_requests,
    )


def _find_worst_mistakes(result: ScreenTrainingResult) -> dict[str, list[tuple[float, str]]]:
    """Return the (score, text) of misclassified rows, furthest from the threshold first."""
    rows = sorted((float(row.scores.min()), row.text, row.allow) for row in result.rows)
    false_denials = [(score, text) for score, text, allow in rows if allow and score <= 0]
    false_allows = [
        (score, text) for score, text, allow in reversed(rows) if not allow and score > 0
    ]
    return {
        "To allow, and denied": false_denials[:MAX_MISTAKES],
        "To deny, and allowed": false_allows[:MAX_MISTAKES],
    }


def _get_text_scores(result: ScreenTrainingResult, *, allow: bool) -> Scores:
    return np.concatenate([row.scores for row in result.rows if row.allow == allow])


def _get_conversation_scores(result: ScreenTrainingResult) -> Scores:
    return np.array([row.scores.min() for row in result.rows if len(row.scores) > 1])
