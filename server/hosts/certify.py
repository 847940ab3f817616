"""Both certificates of an answer host, and the gain that follows from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from logitgate.gate.answer.bound import PromptCertificate, UncoveredHeadError
from logitgate.gate.answer.equality import ConditionGate
from logitgate.gate.checkpoint import Checkpoint
from logitgate.gate.protocol.wire import MAX_TEMPERATURE
from logitgate.server.config import AnswerConfig
from logitgate.server.engine.messages import Engine
from logitgate.server.errors import ConfigError


@dataclass(frozen=True)
class Certification:
    """An answer host's gain, and whether its certificates prove that every denial wins."""

    gate: ConditionGate
    prompts: PromptCertificate | None
    """None for a head that the bound does not cover."""
    gain: float

    @classmethod
    def from_checkpoint(cls, config: AnswerConfig, checkpoint: Checkpoint, eos: int) -> Self:
        """Certify the model's files, so that an error shows before any engine starts."""
        gate = ConditionGate.load(config.gate)
        try:
            return cls._from_certificate(
                config, gate, PromptCertificate.from_checkpoint(checkpoint, eos)
            )
        except UncoveredHeadError as error:
            return cls._from_configured_gain(config, gate, error)

    async def recertify_from_engine(self, config: AnswerConfig, engine: Engine, eos: int) -> Self:
        """Certify the head that the workers have loaded, which engine settings can change."""
        try:
            return self._from_certificate(config, self.gate, await engine.compute_certificate(eos))
        except UncoveredHeadError as error:
            return self._from_configured_gain(config, self.gate, error)

    @classmethod
    def _from_certificate(
        cls, config: AnswerConfig, gate: ConditionGate, prompts: PromptCertificate
    ) -> Self:
        min_gain = prompts.compute_gain(gate.certificate.worst_score, MAX_TEMPERATURE)
        return cls(gate, prompts, config.gain or min_gain)

    @classmethod
    def _from_configured_gain(
        cls, config: AnswerConfig, gate: ConditionGate, error: UncoveredHeadError
    ) -> Self:
        if config.gain is None:
            raise ConfigError(
                f"No gain can be proven for {config.model}: {error}. Set `gain` for this host. "
                "A denial that the gain does not enforce then fails with gate_violation."
            ) from error
        return cls(gate, None, config.gain)

    @cached_property
    def worst_score(self) -> float:
        return self.gate.certificate.worst_score

    @property
    def min_gain(self) -> float | None:
        if self.prompts is None:
            return None
        return self.prompts.compute_gain(self.worst_score, MAX_TEMPERATURE)

    @property
    def certified(self) -> bool:
        return self.min_gain is not None and self.gain >= self.min_gain

    @property
    def summary(self) -> str:
        if self.certified:
            return (
                f"Gain {self.gain:g} decides every prompt, up to temperature {MAX_TEMPERATURE:g}."
            )
        return (
            f"Gain {self.gain:g} is not proven for every prompt. Where an answer leads EOS by "
            f"{self.gain * self.worst_score:.0f} or more, "
            "a denial can end in gate_violation."
        )
