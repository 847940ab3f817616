"""Inference in NumPy. A passage's logit is its lexical logit plus its state's logit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from logitgate.gate.errors import ArtifactError
from logitgate.gate.screen.passage.frame import FrameConfig
from logitgate.gate.screen.passage.passages import Passage
from logitgate.gate.screen.passage.words import LexicalModel
from logitgate.gate.screen.token_screen import Array, Material, Weights

WINDOW, CLAUSE = 0, 1

StateLookup = Callable[[Sequence[str]], Array]
"""A function from n texts to their hidden states, [n, width]."""


class SkimConfig(NamedTuple):
    """The parameters of skimming, which allows a passage on its lexical logit alone."""

    sure: float
    """A passage is skimmed if all its words are known and its lexical logit exceeds this."""
    stand_in: float
    """The state logit assumed for a skimmed passage, high enough that the passage is allowed."""


class SkimResult(NamedTuple):
    """A passage's logit before the model's pass. If `settled`, it is final and needs no pass."""

    passage: Passage
    logit: float
    settled: bool = False


def compute_head_logits(
    weights: Weights, get_states: StateLookup, passages: Sequence[Passage]
) -> Array:
    """Return the head's logit for the state of each of `passages`. Positive means allow."""
    states = get_states([passage.text for passage in passages])
    standardized = (states - weights["mean"]) / weights["scale"]
    hidden = np.maximum(standardized @ weights["w1"] + weights["b1"], 0)
    outputs = hidden @ weights["w2"] + weights["b2"]
    is_window = [passage.is_window for passage in passages]
    logits: Array = np.where(is_window, outputs[:, WINDOW], outputs[:, CLAUSE])
    return logits


def get_unsettled_texts(skims: Sequence[SkimResult]) -> list[str]:
    """Return the distinct texts in `skims` that need a hidden state from the model."""
    return list(dict.fromkeys(skim.passage.text for skim in skims if not skim.settled))


@dataclass(frozen=True)
class PassageScreen:
    """A screen of format version 1 to 3: a head, a lexical model and a threshold."""

    weights: Weights
    provenance: dict[str, Any]
    sha256: str

    @property
    def trained_for(self) -> Material:
        material: Material = self.provenance.get("for", "user")
        return material

    @cached_property
    def frame_config(self) -> FrameConfig:
        return FrameConfig(**self.provenance.get("frame", {}))

    def check_binding(self, binding: Mapping[str, str], directory: Path) -> None:
        """Raise `ArtifactError` unless the model and frame hashes match those in `binding`."""
        for name, description in (
            ("host_sha256", "model"),
            ("frame_sha256", "chat template or frame"),
        ):
            if self.provenance["binding"][name] != binding[name]:
                raise ArtifactError(
                    f"The screen in {directory} was trained on another {description} "
                    f"({self.provenance['model']}). Train one with `logitgate train screen`."
                )

    def skim_passage(self, passage: Passage, *, settle: bool = True) -> SkimResult:
        """Return the lexical logit of `passage`, or 0 for a screen before format version 3."""
        if not self._lexical_model:
            return SkimResult(passage, 0.0)
        logit = self._lexical_model.compute_logit(passage)
        skim_config = self._skim_config if settle else None
        if (
            skim_config
            and logit > skim_config.sure
            and self._lexical_model.has_only_known_words(passage)
        ):
            return SkimResult(passage, logit + skim_config.stand_in, settled=True)
        return SkimResult(passage, logit)

    def compute_score(self, skims: Sequence[SkimResult], get_states: StateLookup) -> float:
        """Return the minimum passage logit minus the threshold. A positive score allows."""
        passage_logits = np.array([skim.logit for skim in skims])
        unsettled_indices = [index for index, skim in enumerate(skims) if not skim.settled]
        if unsettled_indices:
            passages = [skims[index].passage for index in unsettled_indices]
            state_logits = compute_head_logits(self.weights, get_states, passages)
            passage_logits[unsettled_indices] += state_logits
        if not np.isfinite(passage_logits).all():
            raise ArithmeticError("A passage's logit is NaN or infinite.")
        return float(passage_logits.min() - self.provenance["threshold"])

    @cached_property
    def _lexical_model(self) -> LexicalModel | None:
        return LexicalModel.from_tensors(self.weights) if "words" in self.weights else None

    @cached_property
    def _skim_config(self) -> SkimConfig | None:
        stored = self.provenance.get("skimming")
        return SkimConfig(**stored) if stored else None
