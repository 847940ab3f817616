"""Checking the audit log's chains, one page at a time."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from logitgate.gate.protocol import chain, keys, subjects
from logitgate.gate.protocol.chain import ChainEntry, ChainHead, ChainPage


class LogVerifier:
    """Finds entries that were altered, removed or reordered, given the pages of `/chain`."""

    def __init__(
        self, public_keys: Sequence[Ed25519PublicKey], held: Iterable[dict[str, Any]] = ()
    ) -> None:
        """`held` are receipts that were returned to callers. Each must be in the log."""
        self._keys = {keys.get_key_id(key): key for key in public_keys}
        self._missing = {receipt["id"]: receipt for receipt in held}
        self._tips: dict[str, tuple[int, str]] = {}
        """Each replica's last sequence and link that has been accounted for."""
        self._newest_expired = 0
        self.entry_count = self.expired_count = 0
        """The entries that were checked, and the held receipts that may have expired."""
        self.erased_count = 0
        """The subjects that entries no longer show."""

    @property
    def replica_count(self) -> int:
        return len(self._tips)

    def find_problems(self, pages: Iterable[ChainPage]) -> Iterator[str]:
        # The log may grow while it is read, so only the first page's heads must be reached.
        initial_heads = None
        for page in pages:
            initial_heads = page.heads if initial_heads is None else initial_heads
            expired = {head.replica: head for head in page.heads if head.expiry}
            for entry in page.entries:
                yield from self._check_entry(entry, expired.get(entry.replica))
            if not page.entries:
                for head in expired.values():
                    yield from self._skip_expired(head)
        for head in initial_heads or []:
            last_sequence, _ = self._tips.get(head.replica, (0, ""))
            if last_sequence < head.sequence:
                yield _describe_gap(head.replica, last_sequence + 1, head.sequence)
        for receipt in self._missing.values():
            if receipt["created"] <= self._newest_expired:
                self.expired_count += 1
            else:
                yield f"The receipt {receipt['id']} is not in the log, so the log has been cut."

    def _check_entry(self, entry: ChainEntry, expired: ChainHead | None) -> Iterator[str]:
        self.entry_count += 1
        if expired and expired.expiry and expired.expiry.sequence < entry.sequence:
            yield from self._skip_expired(expired)
        sequence, link = self._tips.get(entry.replica, (0, chain.GENESIS))
        entry_link = entry.link
        self._tips[entry.replica] = entry.sequence, entry_link
        location = f"Entry {entry.sequence} of replica {entry.replica}"
        if entry.sequence > sequence + 1:
            yield _describe_gap(entry.replica, sequence + 1, entry.sequence - 1)
        elif entry.previous != link:
            yield f"{location} does not follow the one before it."
        key = self._keys.get(entry.key_id)
        if not key:
            yield f"{location} is not signed by a trusted key."
        elif not keys.verify_message(entry.signature, entry_link.encode(), key):
            yield f"{location} has been altered or moved."
        else:
            yield from self._check_receipt(entry, location)

    def _check_receipt(self, entry: ChainEntry, location: str) -> Iterator[str]:
        receipt = subjects.replace_disclosures(json.loads(entry.body), entry.disclosures)
        self.erased_count += subjects.count_erased_subjects(receipt)
        held = self._missing.get(receipt["id"])
        if not subjects.has_valid_subjects(receipt):
            yield f"{location} shows another subject than it signed."
        elif chain.get_index_values(receipt) != entry.index:
            yield f"{location} is filed under other values than it holds."
        elif held and _is_same_receipt(held, receipt):
            del self._missing[receipt["id"]]

    def _skip_expired(self, head: ChainHead) -> Iterator[str]:
        expiry = head.expiry
        if not expiry or expiry.sequence <= self._tips.get(head.replica, (0, ""))[0]:
            return
        key = self._keys.get(expiry.key_id)
        if not (
            key and keys.is_signed_by(expiry.model_dump(), key) and expiry.replica == head.replica
        ):
            yield f"The expiry of replica {head.replica} is not signed by a trusted key."
        self._tips[head.replica] = expiry.sequence, expiry.link
        self._newest_expired = max(self._newest_expired, expiry.newest)


def _is_same_receipt(held: dict[str, Any], logged: dict[str, Any]) -> bool:
    """Compare the signed forms, since either may have lost a subject. `held` may be a view."""
    if subjects.replace_disclosures(held, {}) == subjects.replace_disclosures(logged, {}):
        return True
    return held.get("commitment") == keys.compute_commitment(logged)


def _describe_gap(replica: str, first: int, last: int) -> str:
    prefix = f"Entry {first} is" if first == last else f"Entries {first} to {last} are"
    return f"{prefix} missing from replica {replica}."
