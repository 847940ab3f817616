"""A screen that scores every token. The worst token decides, so later text cannot undo a denial."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Material = Literal["user", "answer", "tool-results"]
Array = NDArray[np.float32]
States = NDArray[np.floating[Any]]
Weights = Mapping[str, Array]

WINDOW_TOKENS = 224
"""The number of tokens that one pass of the reader scores."""
DECAY = 0.75
"""In a token's features, each earlier state weighs this much of the one after it."""

_DISTANCES = np.subtract.outer(np.arange(WINDOW_TOKENS), np.arange(WINDOW_TOKENS))
_DECAYS = np.tril(DECAY ** np.abs(_DISTANCES))
_AVERAGING_MATRIX = (_DECAYS / _DECAYS.sum(1, keepdims=True)).astype(np.float32)


def average_states(states: States) -> Array:
    """Return the features of `states` [n, width]: their moving average within each window."""
    windows = np.split(states.astype(np.float32), range(WINDOW_TOKENS, len(states), WINDOW_TOKENS))
    return np.concatenate([_AVERAGING_MATRIX[: len(w), : len(w)] @ w for w in windows])


def compute_head_logits(weights: Weights, features: States) -> Array:
    hidden = np.maximum(features.astype(np.float32) @ weights["w1"] + weights["b1"], 0)
    logits: Array = hidden @ weights["w2"] + weights["b2"]
    return logits


def compute_token_logits(weights: Weights, states: States) -> Array:
    """Return the head's logit [n] for each of `states` [n, width]. Positive means allow."""
    return compute_head_logits(weights, average_states(states))


@dataclass(frozen=True)
class TokenScreen:
    """A screen of format version 4: a head on the reader's states, and its threshold."""

    weights: Weights
    provenance: dict[str, Any]
    sha256: str

    @property
    def trained_for(self) -> Material:
        material: Material = self.provenance["for"]
        return material

    def compute_score(self, logits: Array) -> float:
        """Return the score of a text from its tokens' logits, of which it needs at least one.

        A positive score allows.
        """
        if not np.isfinite(logits).all():
            raise ArithmeticError("A token's logit is NaN or infinite.")
        return float(logits.min() - self.provenance["threshold"])
