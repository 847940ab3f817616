"""Calibration of the margin above which the gate selects REPLACE."""

import math
from collections.abc import Sequence

import torch

from logitgate.gate.training.revise.arms import train_arm
from logitgate.gate.training.revise.recipe import EditorRecipe
from logitgate.gate.training.revise.states import StatesByRole, concatenate_shards

FOLD_COUNT = 5


def calibrate_threshold(shards: Sequence[StatesByRole], recipe: EditorRecipe) -> dict[str, float]:
    """Return the threshold for `recipe.false_edit_rate` and its counts, by cross-validation."""
    if len(shards) < 2:
        return {"threshold": 0.0}
    clean_margins = []
    fault_margins = []
    for fold in range(min(FOLD_COUNT, len(shards))):
        training_shards = [
            shard for index, shard in enumerate(shards) if index % FOLD_COUNT != fold
        ]
        gate = train_arm("aligned", concatenate_shards(training_shards), recipe)
        held_out = concatenate_shards(shards[fold::FOLD_COUNT])
        with torch.no_grad():
            clean_states = torch.cat([held_out["clean"], held_out["unpaired"]])
            clean_margins += gate.compute_margin(clean_states[:, 0]).tolist()
            fault_margins += gate.compute_margin(held_out["fault"][:, 0]).tolist()
    max_false_edits = math.floor(recipe.false_edit_rate * len(clean_margins))
    max_false_edits = min(max_false_edits, len(clean_margins) - 1)
    threshold = max(0.0, sorted(clean_margins, reverse=True)[max_false_edits])
    return {
        "threshold": threshold,
        "right_drafts": len(clean_margins),
        "right_drafts_flagged": sum(margin > threshold for margin in clean_margins),
        "slips": len(fault_margins),
        "slips_flagged": sum(margin > threshold for margin in fault_margins),
    }
