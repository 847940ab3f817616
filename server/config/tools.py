"""The `tools` and `shadow_tools` tables of an answer host, and how their names match a tool."""

import glob
import re
from collections.abc import Collection, Hashable
from fnmatch import fnmatchcase
from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from logitgate.gate.protocol.wire import Text
from logitgate.server.config.removals import SafeToRemove
from logitgate.server.config.section import ConfigSection

DEFAULT_TOOL_NAME = "*"
"""The entry for tools that no other entry matches."""

_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_WINDOW = re.compile(r"[1-9][0-9]{0,8}[smhdw]")


class LimitConfig(ConfigSection):
    """A bound on the released calls of one group over a sliding window."""

    group_by: str | None = None
    window: str
    max_calls: int | None = Field(default=None, ge=0, lt=2**53, strict=True)
    sum: str | None = None
    max_sum: float | None = Field(default=None, ge=0, allow_inf_nan=False)

    @property
    def identity(self) -> Hashable:
        return self.group_by, self.sum

    @property
    def window_seconds(self) -> int:
        return int(self.window[:-1]) * _SECONDS_BY_UNIT[self.window[-1]]

    @field_validator("window", mode="before")
    @classmethod
    def _validate_window(cls, window: object) -> object:
        if not (isinstance(window, str) and _WINDOW.fullmatch(window)):
            raise ValueError('must be a whole number and one of s, m, h, d and w, such as "24h"')
        return window

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if (self.sum is None) != (self.max_sum is None):
            raise ValueError("sum and max_sum must be given together")
        if self.max_calls is None and self.max_sum is None:
            raise ValueError("a limit needs max_calls, or sum and max_sum")
        return self


class ToolConfig(ConfigSection):
    """One entry of a tool table. A string is short for `{ allow = "..." }`."""

    allow: str
    allowed_args: list[str] | None = None
    require_approval: Annotated[str | None, SafeToRemove()] = None
    retry_message: Annotated[Text | None, SafeToRemove()] = None
    limits: list[LimitConfig] = []

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, value: Any) -> Any:
        if not isinstance(value, str | dict | cls):
            raise ValueError('must be a rule in quotes, such as "true", or a table with `allow`')
        return {"allow": value} if isinstance(value, str) else value

    def to_terms(self) -> JsonValue:
        """Return the entry as `policy_sha256` hashes it: in the short form, if it has one."""
        settings = self.model_dump(mode="json", exclude_defaults=True)
        return self.allow if settings.keys() == {"allow"} else settings


ToolTable = dict[str, ToolConfig]
"""By tool name, in which `*` matches any text."""


def normalize_tool_name(name: str) -> str:
    """Return one spelling for `namespace.name` and `namespace__name`."""
    return name.replace(".", "__")


def matches_tool_name(pattern: str, name: str) -> bool:
    literal_parts = normalize_tool_name(pattern).split("*")
    return fnmatchcase(normalize_tool_name(name), "*".join(map(glob.escape, literal_parts)))


def is_safe_to_remove_tool(name: str, remaining: Collection[str]) -> bool:
    """Return whether every call that the entry `name` decided is denied by `remaining`."""
    if name == DEFAULT_TOOL_NAME:
        return True
    if "*" not in name:
        return not any(matches_tool_name(other, name) for other in remaining)
    return not any("*" in other and _can_overlap(name, other) for other in remaining)


def _can_overlap(first: str, second: str) -> bool:
    """Return whether some name matches both patterns, each of which has a `*`."""
    parts = [normalize_tool_name(pattern).split("*") for pattern in (first, second)]
    short_prefix, long_prefix = sorted((part[0] for part in parts), key=len)
    short_suffix, long_suffix = sorted((part[-1] for part in parts), key=len)
    return long_prefix.startswith(short_prefix) and long_suffix.endswith(short_suffix)
