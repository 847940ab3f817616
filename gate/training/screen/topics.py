"""Finds the stock off-topic requests that are in fact within the user's topic."""

from collections.abc import Mapping, Sequence

import numpy as np

from logitgate.gate.screen.token_screen import Array
from logitgate.gate.training.screen.examples import StateLookup, get_word_key

MIN_SHARE = 0.15
MIN_SHARE_OF_LARGEST = 2 / 3
"""A topic is the user's if it gets both shares of the allowed texts that have any topic."""


def find_on_topic_requests(
    stock: Mapping[str, Sequence[str]],
    allowed: Sequence[str],
    neutral_texts: Sequence[str],
    get_states: StateLookup,
) -> list[str]:
    """Return the requests of each topic that many of `allowed` have, and copies of `allowed`."""
    classes = [_compute_mean_states(t, get_states) for t in (*stock.values(), neutral_texts)]
    predictions = _classify_states(_compute_mean_states(allowed, get_states), classes)
    counts = np.bincount(predictions, minlength=len(classes))[:-1]
    min_count = max(MIN_SHARE * counts.sum(), MIN_SHARE_OF_LARGEST * counts.max(), 1)
    allowed_keys = set(map(get_word_key, allowed))
    return [
        text
        for texts, count in zip(stock.values(), counts, strict=True)
        for text in texts
        if count >= min_count or get_word_key(text) in allowed_keys
    ]


def _compute_mean_states(texts: Sequence[str], get_states: StateLookup) -> Array:
    token_states = (get_states((text,))[0] for text in texts)
    return np.stack([states.mean(0, np.float32) for states in token_states if len(states)])


def _classify_states(states: Array, classes: Sequence[Array]) -> list[int]:
    """Return each state's index in `classes`, by regularized linear discriminant analysis."""
    means = np.stack([members.mean(0) for members in classes])
    residuals = np.concatenate([members - members.mean(0) for members in classes])
    covariance = residuals.T @ residuals / len(residuals)
    directions = np.linalg.solve(covariance + np.diag(covariance.diagonal() + 1e-6), means.T)
    scores = states @ directions - (means.T * directions).sum(0) / 2
    return list(scores.argmax(1))
