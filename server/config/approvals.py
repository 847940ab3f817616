"""The `approvals` table of an answer host."""

from urllib.parse import urlsplit

from pydantic import Field, JsonValue, SecretStr, field_validator

from logitgate.server.config.section import ConfigSection


class ApprovalsConfig(ConfigSection):
    """How a host asks a person about the calls that match `require_approval`."""

    wait_timeout: float = Field(default=120, ge=0, le=86_400)
    expiry_hours: float = Field(default=24, gt=0, le=24 * 365)
    max_pending: int = Field(default=100, ge=1, le=100_000)
    webhook_url: SecretStr | None = None

    @field_validator("webhook_url")
    @classmethod
    def _validate_webhook_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None:
            parts = urlsplit(url.get_secret_value())
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("must be an http or https URL")
        return url

    def to_terms(self) -> dict[str, JsonValue]:
        """Return what `policy_sha256` hashes. `webhook_url` decides nothing, and may be secret."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude={"webhook_url"})
