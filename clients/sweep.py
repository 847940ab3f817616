"""Computes which decisions would hold at each gain, from the logits in a result file."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from logitgate.clients.reports import page
from logitgate.clients.reports.report import ReportCheck
from logitgate.clients.verification.records import read_records
from logitgate.gate.errors import DataError


@dataclass(frozen=True)
class GainSweep:
    """For each request, the gain above which its first token follows the decision."""

    denial_gains: NDArray[np.float64]
    answer_gains: NDArray[np.float64]

    @classmethod
    def from_results(cls, path: Path) -> Self:
        required_gains: dict[str, list[float]] = {"deny": [], "allow": []}
        for record in read_records(path):
            receipt = (record.row and record.row.audited) or record.receipt or {}
            if receipt.get("score") is None or receipt.get("steered"):
                continue
            if receipt["eos_logit_stock"] is None:
                raise DataError(f"{path} lacks the logits of denials. Run `eval` with --audit.")
            logit_gap = receipt["top_token_logit"] - receipt["eos_logit_stock"]
            decision = "deny" if receipt["decision"] == "deny" else "allow"
            required_gains[decision].append(-logit_gap / receipt["score"])
        if not any(required_gains.values()):
            raise DataError(f"{path} has no gated answers.")
        return cls(np.array(required_gains["deny"]), np.array(required_gains["allow"]))

    @property
    def min_gain(self) -> float:
        return float(np.concatenate([self.denial_gains, self.answer_gains, [0]]).max())

    @property
    def summary(self) -> str:
        return f"Every recorded decision holds above gain {self.min_gain:.2f}."

    @property
    def _max_plotted_gain(self) -> int:
        return 1 << max(math.ceil(math.log2(self.min_gain + 1)), 2)

    def build_checks(self) -> list[ReportCheck]:
        gains = [0, *(2**power for power in range(self._max_plotted_gain.bit_length()))]
        series = {"denials silent": self.denial_gains, "answers given": self.answer_gains}
        return [
            ReportCheck.from_counts(f"{gain}: {name}", int((required < gain).sum()), len(required))
            for gain in gains
            for name, required in series.items()
            if len(required)
        ]

    def write_plot(self, path: Path) -> None:
        max_gain = self._max_plotted_gain
        x_values = np.linspace(0, 1, 201)
        lines = [
            [(x, (required < x * max_gain).mean()) for x in x_values if len(required)]
            for required in (self.denial_gains, self.answer_gains)
        ]
        ticks = [(x, f"{x * max_gain:g}") for x in x_values[::50]]
        marker_x = self.min_gain / max_gain
        page.write_page(path, "sweep.html", sweep=self, lines=lines, ticks=ticks, marker_x=marker_x)
