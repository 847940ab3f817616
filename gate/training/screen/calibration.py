"""Sets a screen's threshold on held-out scores, and bounds its error rate on new rows."""

import bisect
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from logitgate.gate.errors import DataError

CONFIDENCE = 0.95

Scores = NDArray[np.float64]


def select_threshold(
    allowed_rows: Sequence[Scores], denied: Scores, false_denials: float, broken: float
) -> float:
    """Return a threshold just below the lowest score that must be allowed.

    Each of `allowed_rows` has the scores of one text or of a conversation's turns. If every one of
    `denied` is lower still, return the midpoint of that gap.
    """
    lowest = _compute_quantile(np.concatenate(allowed_rows), false_denials)
    conversation_scores = np.array([turns.min() for turns in allowed_rows if len(turns) > 1])
    if len(conversation_scores):
        lowest = min(lowest, _compute_quantile(conversation_scores, broken))
    return float(min(lowest - 1e-3, (lowest + denied.max()) / 2))


def compute_upper_bound(count: int, total: int) -> float:
    """Return the highest rate that gives `count` or fewer of `total` in 5% of samples.

    This is the one-sided Clopper-Pearson bound. It also holds where the threshold was set on the
    same sample, below the next lowest score.
    """
    counts = np.arange(count + 1)
    log_choices = np.cumsum(np.log([1, *((total - counts[:-1]) / counts[1:])]))

    def is_too_high(rate: float) -> bool:
        log_terms = log_choices + counts * math.log(rate) + (total - counts) * math.log1p(-rate)
        return bool(np.exp(log_terms).sum() < 1 - CONFIDENCE)

    rates = np.linspace(0, 1, 1001)[1:].tolist()
    return float(rates[bisect.bisect_left(rates, True, hi=len(rates) - 1, key=is_too_high)])


def check_auroc(allowed: Scores, denied: Scores) -> None:
    """Raise `DataError` unless the AUROC is at least three standard errors above 0.5."""
    m = len(allowed)
    n = len(denied)
    auroc = np.searchsorted(np.sort(denied), allowed).sum() / (m * n)
    standard_error = math.sqrt((m + n + 1) / (12 * m * n))
    if auroc - 0.5 < 3 * standard_error:
        raise DataError(
            f"The screen is no better than chance on the held-out examples (AUROC {auroc:.2f}), "
            "so it was not saved. Check that the labels follow from the text alone, or add "
            "examples."
        )


def _compute_quantile(scores: Scores, share: float) -> float:
    """Return the score that a new score falls below with probability `share`, on average.

    For the k-th lowest of n that probability is k / (n + 1), and between two it is interpolated.
    If even k = 1 exceeds `share`, the lowest score is returned.
    """
    return float(np.quantile(scores, share, method="weibull"))
