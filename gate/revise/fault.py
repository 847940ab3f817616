"""The paired fault gate and its objective."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from logitgate.gate import artifact

KEEP, REPLACE = 0, 1
MARGIN = 2.0


class FaultGate(nn.Sequential):
    """An MLP from a final hidden state [n, width] to KEEP and REPLACE logits [n, 2]."""

    def __init__(self, width: int) -> None:
        super().__init__(nn.LayerNorm(width), nn.Linear(width, 256), nn.SiLU(), nn.Linear(256, 2))

    def compute_margin(self, states: Tensor) -> Tensor:
        actions: Tensor = self(states)
        return actions[..., REPLACE] - actions[..., KEEP]

    def save(self, path: Path, provenance: dict[str, Any]) -> None:
        tensors = {name: value.cpu().numpy() for name, value in self.state_dict().items()}
        artifact.save_artifact(path, "fault-gate", tensors, provenance)


@dataclass(frozen=True)
class StoredGate:
    """A fault gate loaded from a file, with its provenance and the file's hash."""

    gate: FaultGate
    provenance: dict[str, Any]
    sha256: str

    @property
    def threshold(self) -> float:
        """The margin that REPLACE must exceed. Zero is the paper's argmax rule."""
        return float(self.provenance.get("threshold", 0.0))

    @classmethod
    def load(cls, path: Path) -> Self:
        stored = artifact.load_artifact(path, "fault-gate")
        gate = FaultGate(len(stored.tensors["0.weight"])).float()
        gate.load_state_dict({name: torch.tensor(array) for name, array in stored.tensors.items()})
        return cls(gate.requires_grad_(False), stored.provenance, stored.sha256)


def compute_paired_loss(clean: Tensor, fault: Tensor, unpaired: Tensor) -> Tensor:
    """Return the mean of the action cross-entropy and the margin-2 contrast.

    Each argument is [n, 2] action logits. `unpaired` are correct drafts with no faulty counterpart,
    and contribute only to the cross-entropy.
    """
    m_clean, m_fault, m_unpaired = (x[:, REPLACE] - x[:, KEEP] for x in (clean, fault, unpaired))
    cross_entropy = functional.softplus(torch.cat([m_clean, -m_fault, m_unpaired])).mean()
    contrast = functional.softplus(MARGIN - (m_fault - m_clean)).sum() / max(len(clean), 1)
    return 0.5 * cross_entropy + 0.5 * contrast
