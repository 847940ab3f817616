"""The top-level table of the config."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, SecretStr, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from logitgate.gate.protocol import keys
from logitgate.server.config.auth import CallerConfig, IssuerConfig
from logitgate.server.config.hosts import AnswerConfig, ReviseConfig
from logitgate.server.config.paths import FilePath
from logitgate.server.config.reader import ReaderConfig
from logitgate.server.config.removals import SafeToRemove
from logitgate.server.config.section import ConfigSection, Name


class CorsConfig(ConfigSection):
    """The cross-origin requests that browsers may make."""

    origins: list[str] = []
    methods: list[str] = ["*"]
    headers: list[str] = ["*"]
    credentials: bool = False


class Config(BaseSettings):
    """All settings of one server."""

    model_config = SettingsConfigDict(
        env_prefix="LOGITGATE_", env_nested_delimiter="__", env_ignore_empty=True, extra="forbid"
    )

    hosts: dict[Name, Annotated[AnswerConfig | ReviseConfig, Field(discriminator="kind")]] = Field(
        min_length=1
    )
    reader: ReaderConfig = ReaderConfig()
    bind: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=1, le=65535)
    allow_keyless: bool = False
    tls_cert_file: FilePath | None = None
    tls_key_file: FilePath | None = None
    cors: CorsConfig = CorsConfig()
    public_load: bool = False
    processes: int = Field(1, ge=1, le=64)
    headless: bool = False
    runner: Literal["auto", "v1", "v2"] = "auto"
    request_timeout: float = Field(300, gt=0)
    drain_timeout: int = Field(30, ge=1)
    stall_timeout: float = Field(60, gt=0)

    state_dir: FilePath = Field(default_factory=keys.get_state_directory)
    ledger: SecretStr | None = None
    ledger_file: FilePath | None = None
    callers: Annotated[dict[Name, CallerConfig], SafeToRemove()] = {}
    issuers: Annotated[list[IssuerConfig], SafeToRemove()] = []
    api_keys: Annotated[list[SecretStr], SafeToRemove()] = []
    api_keys_file: Annotated[FilePath | None, SafeToRemove()] = None
    audit_key: SecretStr | None = None
    audit_key_file: FilePath | None = None
    signing_key_file: FilePath | None = None
    encryption_key_file: FilePath | None = None
    grant_keys: Annotated[list[FilePath], SafeToRemove()] = []
    audience: str | None = None
    receipt_days: float = Field(90, gt=0)
    receipt_limit: int | None = Field(None, ge=1)

    _drop_in: bool = PrivateAttr(False)

    @property
    def drop_in(self) -> bool:
        """Whether the command line names a model, as that of `vllm serve` does."""
        return self._drop_in

    @property
    def keyless(self) -> bool:
        return not (self.api_keys or self.api_keys_file or self.callers or self.issuers)

    @property
    def distinct_engine_args(self) -> list[dict[str, Any]]:
        """The `engine` table of each engine that the hosts need."""
        args_by_engine = {
            repr((host.kind, host.model, host.context, host.engine)): host.engine
            for host in self.hosts.values()
        }
        return list(args_by_engine.values())

    @model_validator(mode="after")
    def _validate_unique_served_names(self) -> Self:
        owners = {name: name for name in self.hosts}
        for name, host in self.hosts.items():
            if not isinstance(host, AnswerConfig):
                continue
            for served in (*host.served_names, *host.loras):
                if owners.setdefault(served, name) != name:
                    raise ValueError(f"the hosts {owners[served]} and {name} both serve {served}")
            if duplicates := host.loras.keys() & {name, *host.served_names}:
                raise ValueError(f"{min(duplicates)} is the name of a host and of an adapter")
        return self

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # The loader has already merged the environment over the file, and the flags over both.
        # A second merge would reorder `hosts`, whose first entry is the default.
        return (init_settings,)
