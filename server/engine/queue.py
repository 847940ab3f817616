"""Fair sharing of an engine's sequence slots between callers."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class FairCapacity:
    """Counts usage by caller, and reserves the last eighth of the capacity for light users."""

    def __init__(self, capacity: int, is_fair: Callable[[], bool]) -> None:
        self._capacity = capacity
        self._is_fair = is_fair
        self.total = 0
        self.usage: Counter[str] = Counter()

    def has_capacity(self, caller_id: str) -> bool:
        reserve = self._capacity // 8 if self._is_fair() else 0
        is_light_user = self.usage[caller_id] < max(1, reserve // 4)
        return self.total < self._capacity - (0 if is_light_user else reserve)

    def add_usage(self, caller_id: str, count: int) -> None:
        self.total += count
        self.usage[caller_id] += count
        if not self.usage[caller_id]:
            del self.usage[caller_id]


class FairQueue:
    """Queues requests for engine slots. A free slot goes to the caller with the fewest running."""

    def __init__(self, count: int, is_fair: Callable[[], bool]) -> None:
        self._capacity = FairCapacity(count, is_fair)
        self._is_fair = is_fair
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}
        self._last_priorities: dict[str, int] = {}
        self._virtual_time = 0

    @asynccontextmanager
    async def acquire_slot(self, caller_id: str) -> AsyncIterator[int]:
        """Hold a slot. Yield a vLLM priority: FIFO for one caller, round-robin across callers."""
        slot: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(caller_id, deque()).append(slot)
        self._assign_slots()
        try:
            await slot
            priority = max(self._last_priorities.get(caller_id, 0), self._virtual_time) + 1
            self._last_priorities[caller_id] = priority
            yield priority
        finally:
            if not slot.cancelled():
                self._capacity.add_usage(caller_id, -1)
            if caller_id not in self._capacity.usage:
                self._last_priorities.pop(caller_id, None)
            self._assign_slots()

    def mark_served(self, priority: int) -> None:
        self._virtual_time = max(self._virtual_time, priority)

    def _assign_slots(self) -> None:
        while self._waiting:
            caller_id = min(self._waiting, key=self._capacity.usage.__getitem__)
            # With a single caller, requests go straight to vLLM's queue, which never idles a slot.
            if self._is_fair() and not self._capacity.has_capacity(caller_id):
                return
            waiters = self._waiting.pop(caller_id)
            slot = waiters.popleft()
            if not slot.cancelled():
                self._capacity.add_usage(caller_id, 1)
                slot.set_result(None)
            if waiters:
                self._waiting[caller_id] = waiters
