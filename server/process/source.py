"""Where a server's config comes from: a file, the command line, or both."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from logitgate.server.config import (
    PRESETS_DIRECTORY,
    CommandLine,
    Config,
    get_config_path,
    load_config,
)
from logitgate.server.engine.environment import import_vllm
from logitgate.server.errors import ConfigError


@dataclass
class ConfigSource:
    """The arguments of `logitgate serve`, from which the config can be loaded repeatedly."""

    name: str | None
    """A preset, or a TOML file."""
    vllm_args: Sequence[str] = ()
    """The arguments of `vllm serve`."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """The values of `--bind` and `--port`."""
    _command_line: CommandLine | None = None

    @classmethod
    def from_arguments(
        cls, configs: Sequence[str], vllm_args: Sequence[str], overrides: Mapping[str, Any]
    ) -> Self:
        yaml_names = [name for name in configs if name.lower().endswith((".yaml", ".yml"))]
        toml_names = [name for name in configs if name not in yaml_names]
        if len(yaml_names) > 1 or len(toml_names) > 1:
            raise ConfigError("--config takes one TOML file and one YAML file at most.")
        vllm_args = [*vllm_args, "--config", *yaml_names] if yaml_names else vllm_args
        name = toml_names[0] if toml_names else os.environ.get("LOGITGATE_CONFIG") or "cpu"
        ignore_preset = (
            vllm_args and not toml_names and get_config_path(name).parent == PRESETS_DIRECTORY
        )
        return cls(None if ignore_preset else name, vllm_args, overrides)

    @property
    def path(self) -> Path | None:
        return get_config_path(self.name) if self.name else None

    def load_config(self) -> Config:
        if self.vllm_args and not self._command_line:
            import_vllm()
            from logitgate.server.engine import flags

            self._command_line = flags.parse_command_line(self.vllm_args)
        return load_config(self.name, self._command_line).model_copy(update=self.overrides)

    def copy_unparsed(self) -> "ConfigSource":
        """Return a copy that another process can unpickle without importing vLLM."""
        return ConfigSource(self.name, self.vllm_args, self.overrides)
