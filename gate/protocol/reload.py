"""The response of `POST /reload`."""

from pydantic import BaseModel


class ReloadResult(BaseModel):
    """What a reload changed. Config keys are dotted paths, such as `hosts.support.rule`."""

    changed: list[str]
    """The keys whose value, or whose file, changed and is now in force."""
    needs_restart: list[str]
    """The keys that differ from the running server's, and that only a restart applies."""
    policies: dict[str, str]
    """The `policy_sha256` now in force on each host."""
