"""Training of a screen's head, in NumPy. A text has one label, and its worst token must earn it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from logitgate.gate.screen.token_screen import Array, Weights
from logitgate.gate.training.screen.examples import TokenFeatures

HIDDEN_SIZE = 128
BATCH_SIZE = 48
MAX_MEAN_TOKENS = 256
"""A batch of longer examples has fewer of them, which bounds its time and memory."""
LEARNING_RATE = 1.5e-3
WEIGHT_DECAY = 1.0
DROPOUT = 0.4
_STANDARDIZATION_SAMPLE_SIZE = 600
_DROPOUT_MASK_COUNT = 4096


@dataclass(frozen=True)
class _Batch:
    """The tokens of several examples, in spans. Each span has one label."""

    inputs: Array
    span_lengths: NDArray[np.int64]
    span_allow: NDArray[np.bool_]


def fit_head(
    examples: Sequence[TokenFeatures], shares: Sequence[float], update_count: int, seed: int
) -> Weights:
    """Minimize the logistic loss with AdamW, and sample each example in proportion to its share."""
    rng = np.random.default_rng(seed)
    probabilities = np.array(shares) / sum(shares)
    token_counts = np.array([len(example.values) for example in examples])

    def sample_batch(size: int) -> _Batch:
        indices = rng.choice(len(examples), size, p=probabilities)
        count = 1 + np.searchsorted(np.cumsum(token_counts[indices]), size * MAX_MEAN_TOKENS)
        return _build_batch([examples[index] for index in indices[:count]])

    sample = sample_batch(_STANDARDIZATION_SAMPLE_SIZE).inputs
    mean, scale = sample.mean(0), sample.std(0) + np.float32(1e-3)
    width = len(mean)
    # Drawing a new mask for each token would take longer than the matrix products.
    is_kept = rng.random((_DROPOUT_MASK_COUNT, width)) > DROPOUT
    masks = is_kept / (scale * (1 - DROPOUT))
    parameters = {
        "w1": rng.standard_normal((width, HIDDEN_SIZE), np.float32) * (0.3 * width**-0.5),
        "b1": np.zeros(HIDDEN_SIZE, np.float32),
        "w2": rng.standard_normal(HIDDEN_SIZE, np.float32) * HIDDEN_SIZE**-0.5,
        "b2": np.zeros(1, np.float32),
    }
    moments = {name: np.zeros((2, *value.shape), np.float32) for name, value in parameters.items()}
    for update in range(1, update_count + 1):
        batch = sample_batch(BATCH_SIZE)
        inputs = batch.inputs - mean
        inputs *= masks[rng.integers(len(masks), size=len(inputs))]
        learning_rate = LEARNING_RATE * min(update / 30, 1 - update / update_count)
        for name, gradient in _compute_gradients(parameters, inputs, batch).items():
            first, second = moments[name]
            first += 0.1 * (gradient - first)
            second += 0.01 * (gradient**2 - second)
            step = first / (np.sqrt(second / (1 - 0.99**update)) + 1e-8)
            parameters[name] -= learning_rate * (step + WEIGHT_DECAY * parameters[name])
    # Fold the standardization into the first layer.
    w1 = parameters["w1"] / scale[:, None]
    return parameters | {"w1": w1, "b1": parameters["b1"] - mean @ w1}


def average_heads(heads: Sequence[Weights]) -> Weights:
    """Return one wider head whose logit is the mean of the logits of `heads`."""
    return {
        "w1": np.concatenate([head["w1"] for head in heads], axis=1),
        "b1": np.concatenate([head["b1"] for head in heads]),
        "w2": np.concatenate([head["w2"] for head in heads]) / np.float32(len(heads)),
        "b2": np.mean([head["b2"] for head in heads], axis=0),
    }


def _build_batch(examples: Sequence[TokenFeatures]) -> _Batch:
    spans = []
    for values, prefix_length, allow in examples:
        allowed_length = len(values) if allow else prefix_length
        spans += [(allowed_length, True), (len(values) - allowed_length, False)]
    lengths, labels = zip(*(span for span in spans if span[0]), strict=True)
    inputs = np.concatenate([example.values for example in examples], dtype=np.float32)
    return _Batch(inputs, np.array(lengths), np.array(labels))


def _compute_gradients(parameters: Weights, inputs: Array, batch: _Batch) -> Weights:
    """A span's logit is a soft minimum: -log sum exp(-logit), with a mean in a span to deny."""
    hidden = np.maximum(inputs @ parameters["w1"] + parameters["b1"], 0)
    logits = hidden @ parameters["w2"] + parameters["b2"]
    lengths = batch.span_lengths
    starts = np.cumsum(lengths) - lengths
    minima = np.minimum.reduceat(logits, starts)
    exponentials = np.exp(np.repeat(minima, lengths) - logits)
    sums = np.add.reduceat(exponentials, starts)
    span_logits = minima - np.log(sums / np.where(batch.span_allow, 1, lengths))
    # The sigmoid, in a form that cannot overflow.
    span_errors = 0.5 + np.tanh(span_logits / 2) / 2 - batch.span_allow
    logit_gradient = exponentials * np.repeat(span_errors / sums, lengths).astype(np.float32)
    hidden_gradient = logit_gradient[:, None] * parameters["w2"] * (hidden > 0)
    return {
        "w1": inputs.T @ hidden_gradient,
        "b1": hidden_gradient.sum(0),
        "w2": logit_gradient @ hidden,
        "b2": logit_gradient.sum(keepdims=True),
    }
