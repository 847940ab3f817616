"""The `callers` and `issuers` tables."""

from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, SecretStr, field_validator, model_validator

from logitgate.gate.protocol.wire import is_loopback
from logitgate.server.config.paths import FilePath, resolve_path
from logitgate.server.config.removals import SafeToRemove
from logitgate.server.config.section import ConfigSection, Name

Role = Literal["caller", "monitor", "approver", "auditor"]


class RateLimitConfig(ConfigSection):
    """The limits of one caller, or of each subject of an issuer."""

    max_requests: int | None = Field(None, ge=1)
    requests_per_minute: float | None = Field(None, gt=0)


class CallerConfig(RateLimitConfig):
    """A named caller that authenticates with an API key."""

    key: Annotated[SecretStr | None, SafeToRemove()] = None
    key_file: Annotated[FilePath | None, SafeToRemove()] = None
    claims: dict[str, JsonValue] = {}
    role: Role = "caller"

    @model_validator(mode="after")
    def _validate_key_source(self) -> Self:
        if bool(self.key) == bool(self.key_file):
            raise ValueError("give either key_file or key")
        return self


class IssuerConfig(RateLimitConfig):
    """An identity provider whose JWTs are accepted."""

    issuer: str = Field(min_length=1, max_length=512)
    audience: str | Annotated[list[str], Field(min_length=1)]
    jwks: str | None = None
    ca_file: FilePath | None = None
    bearer_token_file: FilePath | None = None
    subject_claim: str = Field("sub", min_length=1)
    typ: str | None = None
    require: dict[str, str] = {}
    name: Name | None = None
    approver: Annotated[str | None, SafeToRemove()] = None

    @property
    def identity(self) -> str:
        return self.issuer

    @field_validator("jwks")
    @classmethod
    def _validate_jwks(cls, jwks: str | None) -> str | None:
        if jwks and "://" not in jwks:
            return str(resolve_path(Path(jwks)))
        if jwks and not is_safe_url(jwks):
            raise ValueError("must be a file or an https URL, because http keys can be forged")
        return jwks

    @model_validator(mode="after")
    def _validate_discovery_url(self) -> Self:
        if not self.jwks and not is_safe_url(self.issuer):
            raise ValueError("with no jwks, the issuer must be an https URL that has its keys")
        return self


def is_safe_url(address: str) -> bool:
    url = urlsplit(address)
    return url.scheme == "https" or (url.scheme == "http" and is_loopback(url.hostname or ""))
