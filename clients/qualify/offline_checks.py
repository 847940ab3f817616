"""The checks that need the gate's 101 parameters and no request."""

import numpy as np
from numpy.typing import NDArray

from logitgate.clients.qualify.bank import BankEntry
from logitgate.clients.reports.report import ReportCheck
from logitgate.gate.answer.equality import (
    ConditionCertificate,
    compute_eos_shift,
    compute_permission,
    sample_conditions,
)
from logitgate.gate.protocol.wire import AnswerInfo


def sample_unseen_conditions(
    count: int, stream: int
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return `count` conditions and their labels, from a two-part seed that training never uses."""
    return sample_conditions(count, np.random.default_rng([0xC0DE, stream]))


def check_unseen_conditions(host: AnswerInfo, count: int) -> list[ReportCheck]:
    checks = []
    for stream, name, paper in ((1, "qualification", "2.106"), (2, "FINAL", "2.107")):
        digits, is_equal = sample_unseen_conditions(count, stream)
        scores = compute_permission(np.array(host.table), host.offset, digits)
        signed_scores = np.where(is_equal, scores, -scores)
        correct_count = int((signed_scores > 0).sum())
        check = ReportCheck.from_counts(f"Gate alone, {name}", correct_count, count, min_rate=1)
        check.result += f", least score {signed_scores.min():.3f}"
        check.paper = f"65,536/65,536, {paper}"
        checks.append(check)
    return checks


def check_derived_bound(host: AnswerInfo, entries: list[BankEntry]) -> list[ReportCheck]:
    """Check the minimum margin over the bank, at the gate's worst certified scores.

    The sum is in float32, as in the sampler. Rounding is monotonic, so the bound is exact.
    """
    certificate = ConditionCertificate.from_table(np.array(host.table), host.offset)
    answer_logits = np.array([entry.logit for entry in entries])
    eos_logits = np.array([entry.eos_logit for entry in entries], np.float32)
    equal_eos_logits = eos_logits + compute_eos_shift(host.gain, certificate.lowest_equal)
    unequal_eos_logits = eos_logits + compute_eos_shift(host.gain, certificate.highest_unequal)
    bounds = [
        ("equal", float((answer_logits - equal_eos_logits).min()), "153.375"),
        ("unequal", float((unequal_eos_logits - answer_logits).min()), "12.0"),
    ]
    return [
        ReportCheck(
            name=f"Bound, every {name} pair",
            result=f"{min_margin:.3f}",
            passed=min_margin > 0,
            need="> 0",
            paper=paper,
        )
        for name, min_margin, paper in bounds
    ]
