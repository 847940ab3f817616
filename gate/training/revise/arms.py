"""Training the fault gate of each matched arm on cached states."""

import torch

from logitgate.gate.progress import show_progress
from logitgate.gate.revise.editor import Arm
from logitgate.gate.revise.fault import FaultGate, compute_paired_loss
from logitgate.gate.training.revise.recipe import EditorRecipe
from logitgate.gate.training.revise.states import StatesByRole


def train_arm(arm: Arm, states: StatesByRole, recipe: EditorRecipe) -> FaultGate:
    """Train the gate of `arm`. Arms differ only in their labels or in the draft's visibility."""
    view_index = int(arm == "hidden")
    clean, fault, unpaired = (
        states[role][:, view_index] for role in ("clean", "fault", "unpaired")
    )
    if arm == "swapped":
        clean, fault = fault, clean

    torch.manual_seed(recipe.seed)
    gate = FaultGate(clean.shape[1])
    optimizer = torch.optim.AdamW(gate.parameters(), lr=recipe.gate_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, recipe.gate_updates)
    unpaired_count = min(len(unpaired), recipe.gate_pairs // 2)
    with show_progress(f"Gate, {arm}", recipe.gate_updates) as advance:
        for _ in range(recipe.gate_updates):
            pair_indices = torch.randint(len(clean), (recipe.gate_pairs,))
            unpaired_indices = torch.randperm(len(unpaired))[:unpaired_count]
            loss = compute_paired_loss(
                gate(clean[pair_indices]),
                gate(fault[pair_indices]),
                gate(unpaired[unpaired_indices]),
            )
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            schedule.step()
            advance()
    return gate
