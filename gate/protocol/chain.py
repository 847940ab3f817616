"""The audit log's hash chain. Each replica writes its own, and signs every link."""

import hashlib
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from logitgate.gate.protocol.receipts import FrozenModel
from logitgate.gate.protocol.subjects import Disclosures

GENESIS = "0" * 64
INDEXED = ("id", "created", "outcome", "decision", "caller", "subject", "host", "trace_id")


class ChainEntry(FrozenModel):
    """One receipt, at its position in a replica's chain."""

    replica: str
    sequence: int
    previous: str
    body: str
    """The receipt as JSON. From version 4 it has no subject, only subjects' hashes."""
    key_id: str
    signature: str
    """Over `link`."""
    index: dict[str, str | int | None]
    """The values of the columns that queries filter by."""
    disclosures: Disclosures = Field(default_factory=dict)

    @property
    def link(self) -> str:
        return compute_link(self.replica, self.sequence, self.previous, self.body)


class ChainExpiry(FrozenModel):
    """A signed statement that a replica's entries up to `sequence` have expired."""

    version: Literal[2] = 2
    kind: Literal["expiry"] = "expiry"
    replica: str
    sequence: int
    link: str
    newest: int
    """The latest `created` among them."""
    key_id: str = ""
    signature: str = ""


class ChainHead(FrozenModel):
    """A replica's last sequence number, and the statement of its expired entries."""

    replica: str
    sequence: int
    expiry: ChainExpiry | None


class ChainPage(FrozenModel):
    """The response of `GET /chain`."""

    heads: list[ChainHead]
    entries: list[ChainEntry]


def compute_link(replica: str, sequence: int, previous: str, body: str) -> str:
    return hashlib.sha256(f"{replica}\n{sequence}\n{previous}\n{body}".encode()).hexdigest()


def get_index_values(receipt: Mapping[str, Any]) -> dict[str, str | int | None]:
    """Return the `INDEXED` values. A revise receipt's decision is `keep` or `replace`."""
    values = {name: replace_nul(receipt.get(name)) for name in INDEXED}
    if action := receipt.get("action"):
        values["decision"] = action.lower()
    return values


def replace_nul(value: Any) -> Any:
    """Replace NUL in a string with U+FFFD, since PostgreSQL's text cannot hold it."""
    return value.replace("\0", "\ufffd") if isinstance(value, str) else value
