"""Transfers the final hidden states of a screen's pass out of the worker."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from logitgate.gate.device import copy_to_device


@dataclass(frozen=True)
class HiddenStateResult:
    """The final hidden state of one request."""

    state: bytes
    """Little-endian float32."""


@dataclass(frozen=True)
class PendingHiddenStates:
    """Hidden states [n, width] that stay on the device until `read` is called."""

    states: Tensor

    def read(self) -> list[HiddenStateResult]:
        return [HiddenStateResult(state.tobytes()) for state in self.states.cpu().numpy()]


def select_states(hidden_states: Tensor, rows: NDArray[np.int64]) -> PendingHiddenStates:
    index = copy_to_device(rows, hidden_states.device)
    return PendingHiddenStates(hidden_states.index_select(0, index).float())
