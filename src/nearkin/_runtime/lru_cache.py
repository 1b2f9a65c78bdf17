"""A small, lock-free cache of the most recently used values."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class LRUCache(Generic[Key, Value]):
    """A least-recently-used cache of up to `max_size` values, searched linearly.

    Threads may race to create a value. That wastes time but is harmless, and without a lock a fork cannot deadlock.
    """

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._entries: list[tuple[Key, Value]] = []

    def get_or_create(self, key: Key, factory: Callable[[], Value]) -> Value:
        """Return the value for `key`, calling `factory()` on a miss, and mark it as the most recently used."""
        entry = next((item for item in self._entries if item[0] == key), None) or (key, factory())
        self._entries = [entry, *(item for item in self._entries if item[0] != key)][: self._max_size]
        return entry[1]
