"""Forces the fault gate's action as the first token, without synchronizing with the device."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logitgate.gate.device import copy_to_device
from logitgate.gate.revise.fault import KEEP, REPLACE, FaultGate


@dataclass(frozen=True)
class ReviseResult:
    """The fault gate's two logits for one request, and the state that it scored."""

    keep_logit: float
    replace_logit: float
    state: bytes
    """The final hidden state, as little-endian float32."""


@dataclass(frozen=True)
class PendingReviseResults:
    """Action logits [n, 2] and states [n, width] that stay on the device until `read`."""

    actions: Tensor
    states: Tensor

    def read(self) -> list[ReviseResult]:
        rows = zip(self.actions.tolist(), self.states.cpu().numpy(), strict=True)
        return [ReviseResult(keep, replace, state.tobytes()) for (keep, replace), state in rows]


def choose_action(
    logits: Tensor,
    hidden_states: Tensor,
    rows: NDArray[np.int64],
    thresholds: NDArray[np.float64],
    gate: FaultGate,
    action_tokens: tuple[int, int],
) -> PendingReviseResults:
    """Mask `logits` in each of `rows` to one of `action_tokens`, which are (KEEP, REPLACE).

    REPLACE is selected if the margin exceeds the row's entry in `thresholds`. An infinite threshold
    forces an action.
    """
    index = copy_to_device(rows, logits.device)
    states = hidden_states.index_select(0, index).float()
    actions = gate(states)
    # Subtract in float64, as the server and the verifier do.
    margins = actions[:, REPLACE].double() - actions[:, KEEP].double()
    is_replace = margins > copy_to_device(thresholds, logits.device)
    selected_tokens = torch.where(~is_replace, *action_tokens)
    logits.index_fill_(0, index, -torch.inf)
    logits.index_put_((index, selected_tokens), logits.new_zeros(len(rows)))
    return PendingReviseResults(actions, states)
