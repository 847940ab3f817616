"""The server's exceptions, and the formatting of validation errors."""

from collections.abc import Iterable, Mapping
from typing import Any

from logitgate.gate.errors import LogitgateError


class ConfigError(LogitgateError):
    """The configuration is wrong, or this machine cannot run it."""


class EngineError(LogitgateError):
    """An engine failed to start, or died."""


class Denied(Exception):
    """A judge has stopped the request or its answer. The reply is then made without the model."""


def format_validation_errors(problems: Iterable[Mapping[str, Any]]) -> str:
    """Format pydantic's errors as one line that names the fields and omits their values."""
    lines = []
    for problem in list(problems)[:5]:
        location = ".".join(str(part)[:64] for part in problem["loc"] if part != "body")
        unknown = problem["type"] == "extra_forbidden"
        cause = "unknown field" if unknown else problem["msg"].removeprefix("Value error, ")
        lines.append(f"{location}: {cause}" if location else cause)
    return "; ".join(lines)


def build_missing_extra_error(operation: str, error: ModuleNotFoundError) -> ConfigError:
    return ConfigError(
        f"{operation} needs the module {error.name}. Install the `rules` extra, "
        "under Python 3.12 to 3.14: pip install 'logitgate[rules]'"
    )
