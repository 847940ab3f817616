"""The EOS gate as a Transformers logits processor, for a notebook with no server."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from transformers import LogitsProcessor

from logitgate.gate.answer import condition
from logitgate.gate.answer.bound import PromptCertificate
from logitgate.gate.answer.boundary import EosResult, shift_eos
from logitgate.gate.answer.equality import MAX_TEMPERATURE, ConditionGate, compute_eos_shift
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.errors import ConditionError


def proven_gain(model: str, eos: int, revision: str | None = None) -> float:
    """Return the minimum gain at which the shipped gate decides every prompt of `model`."""
    bound = PromptCertificate.from_checkpoint(Checkpoint.fetch(model, revision), eos)
    return bound.compute_gain(ConditionGate.load().certificate.worst_score, MAX_TEMPERATURE)


class EosGate(LogitsProcessor):  # type: ignore[misc]
    """A logits processor for one `generate` call, with a condition or None for each prompt."""

    def __init__(
        self, input_ids: Tensor, conditions: Sequence[str | None], *, eos: int, gain: float
    ) -> None:
        if isinstance(conditions, str) or len(conditions) != len(input_ids):
            raise ConditionError(
                f"Give a list of {len(input_ids)} conditions, one for each prompt."
            )
        gate = ConditionGate.load()
        self.scores = [
            None if text is None else gate.compute_score(condition.parse_condition(text))
            for text in conditions
        ]
        self._shifts = np.array([compute_eos_shift(gain, score or 0.0) for score in self.scores])
        self._eos = eos
        self._prompt_length = input_ids.shape[1]
        self.readings: list[EosResult] = []
        """The first-token logits of each sequence, as a receipt would summarize them."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if input_ids.shape[1] != self._prompt_length:
            return scores
        shifts = self._shifts.repeat(len(scores) // len(self._shifts))
        is_eos_masked = scores[:, self._eos].isinf().cpu().numpy()
        if is_eos_masked[shifts > 0].any():
            raise ConditionError(
                "EOS is masked (for example by min_new_tokens), so a denial cannot be enforced."
            )
        gated = scores.float().clone()
        self.readings = shift_eos(gated, scores, np.arange(len(scores)), shifts, self._eos).read()
        return gated
