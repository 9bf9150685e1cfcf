"""The memory that a process spends on members' weights."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

from rlstash.storage import Storage


class _Item(NamedTuple):
    value: Any
    size: int


class Cache:
    """Values of a bounded total size; the least recently used go first."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.size = 0
        self.lock = threading.Lock()
        self.items: OrderedDict[Hashable, _Item] = OrderedDict()

    def get(self, key: Hashable) -> Any:
        with self.lock:
            if key not in self.items:
                return None
            self.items.move_to_end(key)
            return self.items[key].value

    def put(self, key: Hashable, value: Any, size: int) -> None:
        with self.lock:
            if key in self.items:
                self.size -= self.items.pop(key).size
            if size <= self.limit:
                self.items[key] = _Item(value, size)
                self.size += size
            while self.size > self.limit:
                _, oldest = self.items.popitem(last=False)
                self.size -= oldest.size


class CachedStorage:
    """A pool's storage, with the cache of what this process has read from it."""

    def __init__(self, storage: Storage, cache_bytes: int) -> None:
        self.storage = storage
        self.cache = Cache(cache_bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedStorage, (self.storage, self.cache.limit)
