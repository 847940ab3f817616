"""Constrained decoding of an edit script, without synchronizing with the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logitgate.gate.device import copy_to_device


@dataclass(frozen=True)
class ScriptTokens:
    """The ids of the tokens that the constraints on a script depend on."""

    end: int
    separator: int
    comma: int
    digits: list[int]


def constrain_script(
    logits: Tensor,
    rows: NDArray[np.int64],
    tokens: Tensor,
    spans: NDArray[np.int64],
    interior_indices: Sequence[Sequence[int]],
    script_tokens: ScriptTokens,
) -> None:
    """Mask `logits` so that `old` spans whole values and `new` cannot end in a digit group.

    `tokens` [n, length] holds the prompt and output of each of `rows`. `spans` [n, 4] gives the
    start and stop of the draft in it, then of the script so far. `interior_indices` lists, per row,
    the draft tokens that start inside a value.
    """
    device = logits.device
    vocabulary_size = logits.shape[1]
    index = copy_to_device(rows, device)
    bounds = copy_to_device(spans, device)
    max_draft_length, max_script_length = (spans[:, 1::2] - spans[:, ::2]).max(0).tolist()
    width = max_draft_length + max_script_length + 1
    is_boundary = np.ones((len(rows), width), bool)
    for row, indices in zip(is_boundary, interior_indices, strict=True):
        row[list(indices)] = False

    def gather_span(start: Tensor, stop: Tensor, width: int) -> Tensor:
        positions = start[:, None] + torch.arange(width, device=device)
        span_tokens = tokens.gather(1, positions.clamp(max=tokens.shape[1] - 1)).long()
        is_padding = (positions >= stop[:, None]) | (positions < 0)
        return span_tokens.masked_fill(is_padding, vocabulary_size)

    def gather_next(windows: Tensor) -> Tensor:
        indices = script_lengths[:, None, None].expand(-1, windows.shape[1], 1)
        return windows.gather(2, indices)[..., 0]

    draft_starts, draft_stops, script_starts, script_stops = bounds.unbind(1)
    script = gather_span(script_starts, script_stops, max_script_length + 1)
    script_lengths = script_stops - script_starts
    # Both are [n, draft positions, max_script_length + 1].
    windows = gather_span(draft_starts, draft_stops, width).unfold(1, max_script_length + 1, 1)
    boundary_windows = copy_to_device(is_boundary, device).unfold(1, max_script_length + 1, 1)
    token_matches = (windows == script[:, None]) | (script == vocabulary_size)[:, None]
    matches = token_matches.all(2) & boundary_windows[..., 0]

    # The padding id, `vocabulary_size`, is scattered into the extra column.
    allowed = torch.zeros(len(rows), vocabulary_size + 1, dtype=torch.bool, device=device)
    allowed.scatter_(1, gather_next(windows).masked_fill(~matches, vocabulary_size), True)
    allowed[:, script_tokens.separator].zero_()
    ends_at_boundary = (script_lengths > 0) & (matches & gather_next(boundary_windows)).any(1)
    # An empty `old` is allowed only when no other token is.
    allowed[:, script_tokens.separator] = ends_at_boundary | ~allowed[:, :vocabulary_size].any(1)
    allowed |= (script == script_tokens.separator).any(1, keepdim=True)
    last_tokens = gather_span(script_stops - 4, script_stops, 4)
    allowed[:, script_tokens.end] &= ~_ends_inside_digit_group(last_tokens, script_tokens)
    masked_logits = logits.index_select(0, index)
    masked_logits.masked_fill_(~allowed[:, :vocabulary_size], -torch.inf)
    logits.index_copy_(0, index, masked_logits)


def _ends_inside_digit_group(last_tokens: Tensor, script_tokens: ScriptTokens) -> Tensor:
    """Return whether each row of `last_tokens` [n, 4] ends like `1,1` or `1,12`."""
    digit_ids = copy_to_device(np.array(script_tokens.digits, np.int64), last_tokens.device)
    is_digit = (last_tokens[..., None] == digit_ids).any(2)
    is_comma = last_tokens == script_tokens.comma
    has_one_digit = is_digit[:, 1] & is_comma[:, 2] & is_digit[:, 3]
    has_two_digits = is_digit[:, 0] & is_comma[:, 1] & is_digit[:, 2] & is_digit[:, 3]
    return has_one_digit | has_two_digits
