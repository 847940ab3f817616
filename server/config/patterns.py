"""The `patterns` list of an answer host."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from logitgate.server.config.modes import EnforcementMode
from logitgate.server.config.section import ConfigSection, Name

DetectorName = Literal["card", "iban", "email", "phone", "us_ssn", "secret"]
PatternTarget = Literal["user", "tool-results", "answer", "tool-calls"]


class PatternConfig(ConfigSection):
    """One entry of `patterns`: a built-in detector or a regex, and what a match causes."""

    detector: DetectorName | None = None
    regex: str | None = Field(None, min_length=1, max_length=4096)
    name: Name | None = None
    action: Literal["mask", "deny"] = "mask"
    targets: list[PatternTarget] = Field(["answer"], min_length=1)
    mode: EnforcementMode = "enforce"
    regions: list[Annotated[str, Field(pattern="^[A-Z]{2}$")]] = ["US"]
    """For `phone`: the countries whose numbers are found without a country code."""

    @property
    def label(self) -> str:
        """The name in verdicts, and in brackets in a mask."""
        return self.name or self.detector or ""

    @property
    def identity(self) -> str:
        return self.label

    def to_terms(self) -> dict[str, JsonValue]:
        """Return the settings that `policy_sha256` hashes."""
        return self.model_dump(mode="json", exclude_defaults=True)

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if (self.detector is None) == (self.regex is None):
            raise ValueError("give either detector or regex")
        if not self.label:
            raise ValueError("a regex needs a name, which its mask and its verdicts show")
        if self.action == "mask" and "tool-calls" in self.targets:
            raise ValueError(
                'the target "tool-calls" needs action = "deny", because a tool would run with '
                "the mask as its argument"
            )
        if self.regions != ["US"] and self.detector != "phone":
            raise ValueError('regions applies only to detector = "phone"')
        return self


def validate_pattern_names(patterns: list[PatternConfig]) -> list[PatternConfig]:
    """Reject two entries that would give the same verdict name for one target."""
    seen = set()
    for pattern in patterns:
        for target in dict.fromkeys(pattern.targets):
            if (pattern.label, target) in seen:
                raise ValueError(
                    f'two patterns named "{pattern.label}" have the target "{target}". '
                    "Give one a different `name`"
                )
            seen.add((pattern.label, target))
    return patterns
