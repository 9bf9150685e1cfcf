"""The memory that a process spends on members' weights."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any


class Cache:
    """Values of a bounded total size; the least recently used go first."""

    def __init__(self, limit: int) -> None:
        self.limit, self.size, self.lock = limit, 0, threading.Lock()
        self.items: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def get(self, key: Hashable) -> Any:
        with self.lock:
            if key not in self.items:
                return None
            self.items.move_to_end(key)
            return self.items[key][0]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        with self.lock:
            self.size -= self.items.pop(key, (None, 0))[1]
            if size <= self.limit:
                self.items[key], self.size = (value, size), self.size + size
            while self.size > self.limit:
                self.size -= self.items.popitem(last=False)[1][1]
