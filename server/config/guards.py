"""The `guards` list of an answer host."""

from typing import Annotated, Literal, Self

from pydantic import Field, HttpUrl, JsonValue, field_validator, model_validator

from logitgate.server.config.modes import EnforcementMode, check_mask_reads_all
from logitgate.server.config.paths import FilePath
from logitgate.server.config.section import ConfigSection, Name

GuardFormatName = Literal[
    "qwen3guard", "llama-guard", "granite-guardian", "moderations", "classifier"
]
GuardTarget = Literal["user", "tool-results", "answer"]

_FORMAT_BY_OPTION = {
    "deny_labels": "classifier",
    "threshold": "classifier",
    "allow_controversial": "qwen3guard",
    "risk": "granite-guardian",
    "criteria": "granite-guardian",
}


class GuardConfig(ConfigSection):
    """One entry of `guards`: a guard model that is called over HTTP."""

    format: GuardFormatName
    url: HttpUrl
    model: str | None = Field(None, min_length=1)
    name: Name | None = None
    targets: list[GuardTarget] = Field(["user", "answer"], min_length=1)
    action: Literal["deny", "mask"] = "deny"
    mode: EnforcementMode = "enforce"
    reads: Literal["all", "last"] = "all"
    timeout: float = Field(10, gt=0, le=600)
    key_file: FilePath | None = None
    ca_file: FilePath | None = None
    max_chars: int = Field(8000, ge=200)

    deny_labels: list[
        Annotated[str, Field(min_length=1, max_length=64)] | Annotated[int, Field(ge=0)]
    ] = []
    threshold: float = Field(0.5, gt=0, le=1)
    allow_controversial: bool = False
    risk: Name = "harm"
    criteria: str | None = Field(None, min_length=1)

    @property
    def label(self) -> str:
        """The name in verdicts."""
        return self.name or self.format

    @property
    def identity(self) -> str:
        return self.label

    def to_terms(self) -> dict[str, JsonValue]:
        """Return the settings that `policy_sha256` hashes. Paths differ between replicas."""
        return self.model_dump(mode="json", exclude={"key_file", "ca_file"}, exclude_defaults=True)

    @field_validator("url")
    @classmethod
    def _reject_credentials(cls, url: HttpUrl) -> HttpUrl:
        if url.username or url.password:
            raise ValueError("must not contain credentials. Put the key in key_file")
        return url

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        for option, format_name in _FORMAT_BY_OPTION.items():
            is_default = getattr(self, option) == type(self).model_fields[option].default
            if not is_default and self.format != format_name:
                raise ValueError(f'{option} applies only to format = "{format_name}"')
        if self.format == "classifier" and not self.deny_labels:
            raise ValueError('format = "classifier" needs deny_labels')
        if self.action == "mask" and set(self.targets) != {"tool-results"}:
            raise ValueError('action = "mask" needs targets = ["tool-results"]')
        check_mask_reads_all(self.action, self.reads)
        return self


def validate_guard_names(guards: list[GuardConfig]) -> list[GuardConfig]:
    labels = [guard.label for guard in guards]
    for label in labels:
        if labels.count(label) > 1:
            raise ValueError(f'two guards are named "{label}". Give one a different `name`')
    return guards
