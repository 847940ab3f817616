"""Every setting of a training run."""

from dataclasses import dataclass
from typing import Literal, get_args

Stage = Literal["pairs", "editor", "states", "gates"]
STAGES: tuple[Stage, ...] = get_args(Stage)


@dataclass(frozen=True)
class EditorRecipe:
    """The hyperparameters of an editor's training. The field names are keys in `run.json`."""

    seed: int = 0
    held_out: int = 500
    """The number of sources in the development split, and also in the holdout."""
    max_chars: int = 560
    """The maximum length of a question plus its working."""
    max_draft_chars: int = 1600
    """The maximum length of a real draft plus its source."""
    rank: int = 16
    editor_updates: int = 600
    editor_sources: int = 4
    """The number of sources in one update of the editor."""
    editor_rate: float = 7e-4
    gate_sources: int = 720
    """The number of training sources whose states are cached for the gate."""
    gate_updates: int = 1024
    gate_pairs: int = 256
    gate_rate: float = 3e-4
    false_edit_rate: float = 0.002
    """The fraction of the mix's correct drafts whose margin may exceed the threshold."""
