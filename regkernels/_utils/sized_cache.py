"""A cache whose limit is in bytes, for values that differ widely in size."""

import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")

_ENTRY_BYTES = 8192  # an allowance for an entry's Python objects, which also bounds the entry count


class SizedCache(Generic[Value]):
    """Evicts the oldest entries beyond `max_bytes`, but never the newest."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.byte_count = max_bytes, 0
        self._entries: dict[Hashable, tuple[Value, int]] = {}
        self._lock = threading.Lock()

    def get_value(self, key: Hashable) -> Value | None:
        entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def add_value(self, key: Hashable, value: Value, byte_count: int) -> None:
        # Never waits: in a forked worker, the thread that has the lock may not exist.
        if not self._lock.acquire(blocking=False):
            return
        try:
            if key not in self._entries:
                self._entries[key] = value, byte_count + _ENTRY_BYTES
                self.byte_count += byte_count + _ENTRY_BYTES
            while self.byte_count > self.max_bytes and len(self._entries) > 1:
                self.byte_count -= self._entries.pop(next(iter(self._entries)))[1]
        finally:
            self._lock.release()
