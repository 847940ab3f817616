"""Loading of a config. Flags override the environment, which overrides the file."""

import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource, SettingsError

from logitgate.server.config.command_line import (
    PLACEHOLDER_MODEL,
    CommandLine,
    select_answer_tables,
)
from logitgate.server.config.environment import find_source_variable, unset_service_link_variables
from logitgate.server.config.hosts import AnswerConfig
from logitgate.server.config.paths import get_config_path, use_config_directory
from logitgate.server.config.server import Config
from logitgate.server.errors import ConfigError, format_validation_errors

type HostTables = Mapping[str, Any]


class InconsistentConfigError(ConfigError):
    """Each setting is valid, but they conflict. A reload still revokes the keys it lacks."""

    def __init__(self, message: str, config: Config) -> None:
        super().__init__(message)
        self.config = config


def load_config(name: str | None, command_line: CommandLine | None = None) -> Config:
    """Load the preset or TOML file `name`, which may be None if there is a `command_line`."""
    if command_line:
        config = command_line.apply_server_flags(_load_settings(name, command_line.merge_hosts))
    else:
        config = _load_settings(name, dict)
    for host_name, host in config.hosts.items():
        if isinstance(host, AnswerConfig) and host.condition == "signed" and not config.grant_keys:
            message = f'In {name}: hosts.{host_name} is "signed", so grant_keys needs a key.'
            raise InconsistentConfigError(message, config)
    return config


def load_policy_file(name: str) -> Config:
    """Load a config whose policies will be evaluated but not served.

    An answer host may omit `model` and `tool_parser`, which a command line would supply.
    """

    def add_placeholders(hosts: HostTables) -> HostTables:
        placeholders = {"model": PLACEHOLDER_MODEL, "tool_parser": "hermes"}
        answer_tables = select_answer_tables(hosts).items()
        return {**hosts, **{host: placeholders | table for host, table in answer_tables}}

    return _load_settings(name, add_placeholders)


def _load_settings(name: str | None, complete_hosts: Callable[[HostTables], HostTables]) -> Config:
    unset_service_link_variables()
    path = get_config_path(name) if name else None
    try:
        with use_config_directory(path.resolve().parent if path else Path()):
            file_settings = tomllib.loads(path.read_text("utf-8-sig")) if path else {}
            settings = _merge_tables(file_settings, EnvSettingsSource(Config)())
            if isinstance(settings.setdefault("hosts", {}), dict):
                settings["hosts"] = complete_hosts(settings["hosts"])
            return Config(**settings)
    except ValidationError as error:
        problems = error.errors()
        default_source = name or "the command line"
        sources = [find_source_variable(problem["loc"]) or default_source for problem in problems]
        source = " and ".join(dict.fromkeys(sources))
        raise ConfigError(f"In {source}: {format_validation_errors(problems)}") from error
    except SettingsError as error:
        field_name = str(error).split('"')[1]
        raise ConfigError(f"{find_source_variable([field_name])} must be JSON.") from error
    except (OSError, TypeError, ValueError) as error:
        raise ConfigError(f"Cannot read the config {name}: {error}") from error


def _merge_tables(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merge_tables(merged[key], value)
        else:
            merged[key] = value
    return merged
