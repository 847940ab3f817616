"""Caches token ids, so that only the new turns of a resent conversation are tokenized."""

import hashlib
import itertools
import threading
from array import array
from collections.abc import Sequence

from cachetools import LRUCache

from logitgate.gate.chat import ChatTokenizer

CAPACITY_BYTES = 2**25
_ENTRY_BYTES, _TOKEN_BYTES = 400, 4


class TokenCache:
    """A thread-safe LRU cache of the token ids of each text between two chat markers."""

    def __init__(self, chat: ChatTokenizer, capacity: int = CAPACITY_BYTES) -> None:
        self._chat, self._lock = chat, threading.Lock()
        self._entries: LRUCache[bytes, Sequence[int]] = LRUCache(capacity, _get_entry_size)

    def encode(self, rendered: str, salt: str) -> list[int]:
        """Return `ChatTokenizer.encode(rendered)`. Entries are shared only for the same `salt`."""
        parts = self._chat.split_at_markers(rendered)
        keys = {part: hashlib.sha256(f"{salt}\n{part}".encode()).digest() for part in parts}
        with self._lock:
            token_ids = {
                part: self._entries[key] for part, key in keys.items() if key in self._entries
            }
        missing = [part for part in keys if part not in token_ids]
        token_ids |= zip(missing, self._chat.encode_batch(missing), strict=True)
        with self._lock:
            for part in missing:
                if _get_entry_size(token_ids[part]) <= self._entries.maxsize:
                    self._entries[keys[part]] = array("I", token_ids[part])
        return list(itertools.chain.from_iterable(token_ids[part] for part in parts))


def _get_entry_size(ids: Sequence[int]) -> int:
    return _ENTRY_BYTES + _TOKEN_BYTES * len(ids)
