"""The base class of the config's tables."""

from collections.abc import Hashable
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9._-]*$", max_length=64)]


class ConfigSection(BaseModel):
    """A TOML table in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid")

    @property
    def identity(self) -> Hashable:
        """What matches this entry of a list with its edited version in a reloaded config.

        Entries with the same identity are matched in order.
        """
        return None
