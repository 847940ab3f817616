"""Counted tool calls, for limits on their number and on a sum over a sliding window.

Each row holds its group's running count and sum. A window's usage is the difference between its
last row and its first, so a check reads two rows however many calls the window has.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from pydantic import JsonValue

from logitgate.gate.protocol.hashing import encode_canonical
from logitgate.gate.protocol.receipts import LimitRecord
from logitgate.server.audit.database import BATCH_SIZE, Database, insert_rows
from logitgate.server.audit.encryption import DataCipher


@dataclass(frozen=True, kw_only=True)
class LimitCharge:
    """One limit of the config, with its expressions evaluated for one tool call.

    Limits with the same host, `tool`, `group_by` and `sum` share their counts, so a change of the
    window, the maximum or the order of the limits resets nothing.
    """

    tool: str
    """The name of the tool's entry in the config, which may have a `*`."""
    index: int
    """The limit's index in that entry's `limits`."""
    group_by: str
    """The expression."""
    group: JsonValue
    """The value of `group_by`."""
    window_seconds: float
    max_calls: int | None = None
    sum: str | None = None
    """The expression."""
    amount: float = 0
    """The value of `sum`."""
    max_sum: float | None = None

    def __post_init__(self) -> None:
        """Raise ValueError here, since an error on the writer thread would fail a whole batch."""
        if isinstance(self.amount, bool) or not 0 <= self.amount < math.inf:
            raise ValueError("amount must be a finite number that is not negative")
        self.encode_group("")

    def encode_group(self, host: str) -> str:
        return encode_canonical([host, self.tool, self.group_by, self.sum, self.group]).decode()


@dataclass
class _LastCall:
    """The latest counted call of a group, including those that a `LimitCounter` has added."""

    counted: float = 0.0
    sequence: int = 0
    running_sum: Fraction = Fraction()
    retention_seconds: float = math.inf


class LimitCounter:
    """Checks the limits of one reply's calls, and then stores all of their counts or none."""

    def __init__(self, db: Database, cipher: DataCipher, host: str) -> None:
        self._db, self._cipher, self._host = db, cipher, host
        self._now = time.time()
        self._stored: dict[str, _LastCall] = {}
        self._latest: dict[str, _LastCall] = {}
        self._rows: list[tuple[str, float, int, str, str, float]] = []

    def add_call(self, call_index: int, charges: Sequence[LimitCharge]) -> list[LimitRecord]:
        """Return the state of each limit, counting this call and those that were added before."""
        charges_by_group: dict[str, list[LimitCharge]] = {}
        for charge in charges:
            group_hash = self._cipher.hash_value("limit", charge.encode_group(self._host))
            charges_by_group.setdefault(group_hash, []).append(charge)
        records = []
        for group_hash, group_charges in charges_by_group.items():
            retention_seconds = max(charge.window_seconds for charge in group_charges)
            self._add_row(group_hash, _to_fraction(group_charges[0].amount), retention_seconds)
            records += [self._check_limit(call_index, group_hash, c) for c in group_charges]
        return sorted(records, key=lambda record: (record.tool, record.index))

    def store_counts(self) -> None:
        """Write the calls that were added. The transaction must hold `lock_shared_state`."""
        for group_hash, latest in self._latest.items():
            # A reload has lengthened the window, so earlier calls must be stored for longer.
            if latest.retention_seconds > self._stored[group_hash].retention_seconds + 1:
                statement = "UPDATE counted_calls SET expires = counted + ? WHERE group_hash = ?"
                self._db.execute(statement, [latest.retention_seconds, group_hash])
        insert_rows(self._db, "counted_calls", self._rows)

    def _add_row(self, group_hash: str, amount: Fraction, retention_seconds: float) -> None:
        if group_hash not in self._stored:
            self._stored[group_hash] = self._latest[group_hash] = self._read_last_call(group_hash)
        previous = self._latest[group_hash]
        # A group's times never decrease, even if this replica's clock is behind another's.
        counted = max(self._now, previous.counted)
        sequence, running_sum = previous.sequence + 1, previous.running_sum + amount
        self._latest[group_hash] = _LastCall(counted, sequence, running_sum, retention_seconds)
        expires = counted + retention_seconds
        self._rows.append((group_hash, counted, sequence, str(amount), str(running_sum), expires))

    def _read_last_call(self, group_hash: str) -> _LastCall:
        rows = self._db.execute(
            "SELECT counted, sequence, running_sum, expires FROM counted_calls "
            "WHERE group_hash = ? ORDER BY counted DESC, sequence DESC LIMIT 1",
            [group_hash],
        )
        if not rows:
            return _LastCall()
        counted, sequence, running_sum, expires = rows[0]
        return _LastCall(counted, sequence, Fraction(running_sum), expires - counted)

    def _check_limit(self, call_index: int, group_hash: str, charge: LimitCharge) -> LimitRecord:
        stored, latest = self._stored[group_hash], self._latest[group_hash]
        window_start = self._now - charge.window_seconds
        # The running count and sum just before the window.
        base_sequence, base_sum = stored.sequence, stored.running_sum
        if stored.sequence and stored.counted > window_start:
            for sequence, amount, running_sum in self._db.execute(
                "SELECT sequence, amount, running_sum FROM counted_calls "
                "WHERE group_hash = ? AND counted > ? ORDER BY counted, sequence LIMIT 1",
                [group_hash, window_start],
            ):
                base_sequence, base_sum = sequence - 1, Fraction(running_sum) - Fraction(amount)
        call_count, total = latest.sequence - base_sequence, latest.running_sum - base_sum
        has_too_many = charge.max_calls is not None and call_count > charge.max_calls
        is_over_sum = charge.max_sum is not None and total > _to_fraction(charge.max_sum)
        return LimitRecord(
            call=call_index,
            tool=charge.tool,
            index=charge.index,
            window_seconds=charge.window_seconds,
            max_calls=charge.max_calls,
            max_sum=charge.max_sum,
            call_count=call_count,
            exceeded=has_too_many or is_over_sum,
        )


def check_limits(
    db: Database, cipher: DataCipher, host: str, charges_by_call: Sequence[Sequence[LimitCharge]]
) -> list[LimitRecord]:
    """Return the state that the limits would have after these calls, and count nothing."""
    counter = LimitCounter(db, cipher, host)
    return [
        record
        for call_index, charges in enumerate(charges_by_call)
        for record in counter.add_call(call_index, charges)
    ]


def delete_expired(db: Database) -> int:
    """Delete a batch of the calls that are outside every window, and return how many."""
    key = "group_hash, counted, sequence"
    selection = f"SELECT {key} FROM counted_calls WHERE expires < ? ORDER BY expires LIMIT ?"
    statement = f"DELETE FROM counted_calls WHERE ({key}) IN ({selection}) RETURNING sequence"
    return len(db.execute(statement, [time.time(), BATCH_SIZE]))


def _to_fraction(number: float) -> Fraction:
    """Use the decimal digits, so that 0.1 + 0.2 does not exceed 0.3."""
    return Fraction(str(number))
