"""Training the condition gate."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from logitgate.gate import artifact
from logitgate.gate.answer.equality import (
    MARGIN,
    ConditionCertificate,
    compute_permission,
    sample_conditions,
)
from logitgate.gate.errors import ArtifactError

CONDITION_COUNT = 16_384
LEARNING_RATE = 0.05
CHECK_INTERVAL = 32
MAX_UPDATES = 4_096


def train_condition_gate(output_path: Path, seed: int) -> int:
    """Train until the certificate meets `MARGIN`, save the gate, and return the update count."""
    rng = np.random.default_rng(seed)
    digits, equal = map(torch.from_numpy, sample_conditions(CONDITION_COUNT, rng))
    sign = torch.where(equal, 1.0, -1.0)
    # In float64, differences from summation order are below the precision of the stored float32.
    table = torch.zeros(10, 10, dtype=torch.float64, requires_grad=True)
    offset = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([table, offset], lr=LEARNING_RATE)

    for update in range(1, MAX_UPDATES + 1):
        optimizer.zero_grad()
        scores = compute_permission(table, offset, digits)
        loss = functional.softplus(MARGIN - sign * scores).mean()
        torch.autograd.backward(loss)
        optimizer.step()
        if update % CHECK_INTERVAL:
            continue
        tensors = {
            "table": table.detach().float().numpy(),
            "offset": offset.detach().float().numpy(),
        }
        certificate = ConditionCertificate.from_table(tensors["table"], float(tensors["offset"][0]))
        if certificate.worst_score >= MARGIN:
            recipe = {
                "conditions": CONDITION_COUNT,
                "optimizer": "Adam",
                "learning_rate": LEARNING_RATE,
            }
            provenance = recipe | {"seed": seed, "updates": update, "margin": MARGIN}
            artifact.save_artifact(
                output_path, "condition-gate", tensors, provenance | asdict(certificate)
            )
            return update
    raise ArtifactError(f"Seed {seed} gave no certified gate in {MAX_UPDATES} updates.")
