"""A measured ratio with its target, and the JSON file and plot of a run's ratios."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from logitgate.gate import artifact
from logitgate.gate.files import write_json

# Student's t at 97.5%, by degrees of freedom. The last entry is an upper bound for the rest.
_T_QUANTILES = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)


@dataclass(frozen=True)
class Ratio:
    """Our measurement and the baseline's in each round, and the target for their ratio."""

    name: str
    ours: list[float]
    baseline: list[float]
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    notes: dict[str, float] = field(default_factory=dict)

    @property
    def _log_ratios(self) -> list[float]:
        """Each round is paired with the baseline's, so that the machine's drift cancels."""
        return [math.log(a / b) for a, b in zip(self.ours, self.baseline, strict=True)]

    @property
    def value(self) -> float:
        return math.exp(statistics.fmean(self._log_ratios))

    @property
    def interval(self) -> tuple[float, float]:
        rounds = len(self.ours)
        if rounds < 2:
            return self.value, self.value
        half = (
            _T_QUANTILES[min(rounds - 2, len(_T_QUANTILES) - 1)]
            * statistics.stdev(self._log_ratios)
            / math.sqrt(rounds)
        )
        return self.value / math.exp(half), self.value * math.exp(half)

    @property
    def target(self) -> str:
        bounds = ((">=", self.at_least), ("<=", self.at_most))
        return next((f"{sign} {bound}" for sign, bound in bounds if bound), "none")

    @property
    def met(self) -> bool:
        return (self.at_least or 0) <= self.value <= (self.at_most or math.inf)

    def __str__(self) -> str:
        ours, baseline = (statistics.fmean(side) for side in (self.ours, self.baseline))
        low, high = self.interval
        notes = "".join(f"; {name} {value:.3g}" for name, value in self.notes.items())
        return (
            f"{self.name}: {ours:.4g} against {baseline:.4g} {self.unit}, {self.value:.3f}x "
            f"({low:.2f} to {high:.2f}), target {self.target}{'' if self.met else ' MISSED'}{notes}"
        )


def print_ratios(ratios: Iterable[Ratio]) -> list[Ratio]:
    """Print each of `ratios` as soon as it is measured, and return them all."""
    printed = []
    for ratio in ratios:
        print(ratio, flush=True)
        printed.append(ratio)
    return printed


def save_results(ratios: list[Ratio], machine: dict[str, Any], directory: Path) -> None:
    rows = [
        {"work": ratio.name}
        | {name: value for name, value in asdict(ratio).items() if name != "name"}
        | {"ratio": ratio.value, "interval": ratio.interval, "met": ratio.met}
        for ratio in ratios
    ]
    write_json(
        directory / "bench.json",
        artifact.build_header("bench") | {"machine": machine, "rows": rows},
    )

    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for row, ratio in enumerate(ratios):
        colour = "tab:blue" if ratio.met else "tab:red"
        axes.plot(ratio.interval, [row, row], color=colour)
        axes.plot(ratio.value, row, "o", color=colour)
        axes.plot(ratio.at_least or ratio.at_most or 1, row, "k>" if ratio.at_least else "k<")
    axes.set_yticks(range(len(ratios)), [ratio.name for ratio in ratios])
    axes.axvline(1, color="grey", linewidth=0.5)
    axes.set(xscale="log", xlabel="ours / baseline, with 95% interval and target")
    axes.invert_yaxis()
    figure.savefig(directory / "bench.png")
