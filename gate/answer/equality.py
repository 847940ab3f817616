"""The 101-parameter condition gate, and its certificate for every condition."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from logitgate.gate import artifact
from logitgate.gate.answer.condition import DIGITS
from logitgate.gate.errors import ArtifactError

MARGIN = 2.0
MAX_TEMPERATURE = 2.0
"""The maximum temperature of a request. The certified gain holds up to this value."""
SHIPPED_GATE = artifact.SHIPPED_WEIGHTS_DIRECTORY / "condition.safetensors"


def compute_permission(table: Any, offset: Any, digits: Any) -> Any:
    """Return `offset` plus six `table` lookups, for `digits` [..., 12] in NumPy or torch."""
    return offset + table[digits[..., :DIGITS], digits[..., DIGITS:]].sum(-1)


@dataclass(frozen=True)
class ConditionCertificate:
    """The exact worst-case scores over all 810 billion ordered pairs of operands."""

    lowest_equal: float
    highest_unequal: float

    @classmethod
    def from_table(cls, table: NDArray[np.floating], offset: float) -> Self:
        # The score is a sum, so each position has its own worst case. No operand starts with 0.
        position_tables = [table[1:, 1:]] + [table] * (DIGITS - 1)
        lowest_match = [float(scores.diagonal().min()) for scores in position_tables]
        highest = [float(scores.max()) for scores in position_tables]
        highest_mismatch = [
            float(scores[~np.eye(len(scores), dtype=bool)].max()) for scores in position_tables
        ]
        # The worst unequal pair has one mismatch, at the position where it lowers the score least.
        min_mismatch_cost = min(
            best - mismatch for best, mismatch in zip(highest, highest_mismatch, strict=True)
        )
        return cls(offset + sum(lowest_match), offset + sum(highest) - min_mismatch_cost)

    @property
    def worst_score(self) -> float:
        """The minimum signed score, which is positive only if every decision is correct."""
        return min(self.lowest_equal, -self.highest_unequal)


@dataclass(frozen=True)
class ConditionGate:
    """A certified 10 x 10 table and an offset, which score an `EQ(a,b)` condition."""

    table: NDArray[np.float64]
    offset: float
    sha256: str

    @classmethod
    def load(cls, path: Path = SHIPPED_GATE) -> Self:
        stored = artifact.load_artifact(path, "condition-gate")
        shapes = {name: tensor.shape for name, tensor in stored.tensors.items()}
        if shapes != {"table": (10, 10), "offset": (1,)}:
            raise ArtifactError(f"{path} does not hold a 10 x 10 table and one offset.")
        table = stored.tensors["table"].astype(np.float64)
        offset = float(stored.tensors["offset"][0])
        gate = cls(table, offset, stored.sha256)
        certificate = gate.certificate
        if not (np.isfinite(table + offset).all() and certificate.worst_score >= MARGIN):
            raise ArtifactError(
                f"{path} has no certificate: equal pairs score as low as "
                f"{certificate.lowest_equal:.3f} and unequal pairs as high as "
                f"{certificate.highest_unequal:.3f}, where margin {MARGIN:g} is needed. "
                "Make a gate with `logitgate train condition`."
            )
        return gate

    @property
    def certificate(self) -> ConditionCertificate:
        return ConditionCertificate.from_table(self.table, self.offset)

    def compute_score(self, digits: tuple[int, ...]) -> float:
        """Return the score of `digits`. A positive score allows the request."""
        return float(compute_permission(self.table, self.offset, np.array(digits)))


def compute_eos_shift(gain: float, score: float) -> np.float32:
    """Return the value to add to the EOS logit, in float32 as the sampler uses it."""
    return np.float32(-gain * score)


def sample_conditions(
    count: int, rng: np.random.Generator
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return digit ids [count, 12] and their labels, alternately equal and unequal.

    Half of the unequal pairs differ in one digit only. Without them a gate can pass every training
    row and still allow an unequal pair.
    """
    min_digits = np.array([1] + [0] * (DIGITS - 1))
    a = rng.integers(min_digits, 10, (count, DIGITS))
    rows = np.arange(count)
    b = np.where((rows % 4 == 3)[:, None], rng.integers(min_digits, 10, a.shape), a)
    equal = rows % 2 == 0
    unequal = rows[~equal]
    digit_indices = rng.integers(DIGITS, size=len(unequal))
    min_digit = min_digits[digit_indices]
    digit_count = 10 - min_digit
    increments = rng.integers(1, digit_count)
    rotated = (a[unequal, digit_indices] - min_digit + increments) % digit_count
    b[unequal, digit_indices] = min_digit + rotated
    return np.concatenate([a, b], axis=1), equal
