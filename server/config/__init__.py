"""The server's config: a TOML file, `LOGITGATE_*` environment variables and command-line flags."""

from logitgate.server.config.auth import (
    CallerConfig,
    IssuerConfig,
    RateLimitConfig,
    Role,
    is_safe_url,
)
from logitgate.server.config.changes import find_changed_keys, find_paths
from logitgate.server.config.command_line import CommandLine
from logitgate.server.config.engine_args import UNSAFE_ENGINE_ARGS
from logitgate.server.config.environment import unset_service_link_variables
from logitgate.server.config.hosts import (
    DEFAULT_GENERATE_MAX_TOKENS,
    SYSTEM_PROMPT,
    AnswerConfig,
    ApiOptions,
    DenialMessage,
    HostConfig,
    ReviseConfig,
    ScreenConfig,
    TokenizerMode,
)
from logitgate.server.config.kv_connectors import check_kv_connectors
from logitgate.server.config.loader import InconsistentConfigError, load_config, load_policy_file
from logitgate.server.config.paths import PRESETS_DIRECTORY, get_config_path
from logitgate.server.config.reader import READER_NAME, ReaderConfig
from logitgate.server.config.removals import find_unsafe_removals
from logitgate.server.config.server import Config, CorsConfig

__all__ = [
    "DEFAULT_GENERATE_MAX_TOKENS",
    "PRESETS_DIRECTORY",
    "READER_NAME",
    "SYSTEM_PROMPT",
    "UNSAFE_ENGINE_ARGS",
    "AnswerConfig",
    "ApiOptions",
    "CallerConfig",
    "CommandLine",
    "Config",
    "CorsConfig",
    "DenialMessage",
    "HostConfig",
    "InconsistentConfigError",
    "IssuerConfig",
    "RateLimitConfig",
    "ReaderConfig",
    "ReviseConfig",
    "Role",
    "ScreenConfig",
    "TokenizerMode",
    "check_kv_connectors",
    "find_changed_keys",
    "find_paths",
    "find_unsafe_removals",
    "get_config_path",
    "is_safe_url",
    "load_config",
    "load_policy_file",
    "unset_service_link_variables",
]
