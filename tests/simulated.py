"""Ranks as threads of one process, with a key-value store in memory. Everything else is as in a real job."""

import threading
from collections import Counter

from rlstash.ranks.job import Group

current = threading.local()  # `current.rank` is set in a rank's own thread


class MemoryMailbox:
    """One rank's end. Each call goes through `hook(call, key, do)`."""

    def __init__(self, values):
        self.values = values
        self.calls = Counter()
        self.hook = lambda call, key, do: do()

    def put(self, key, value):
        self._call("put", key, lambda: self.values.__setitem__(key, value))

    def get(self, key):
        return self._call("get", key, lambda: self.values.get(key))

    def delete(self, key):
        self._call("delete", key, lambda: self.values.pop(key, None))

    def _call(self, call, key, do):
        self.calls[call] += 1
        return self.hook(call, key, do)


def groups(size, patience=120):
    values = {}
    return [Group(rank, range(size), MemoryMailbox(values), patience) for rank in range(size)]


def on_all(work, ranks):
    """Run `work(rank)` on all these ranks at once. Return each one's result, or its error."""
    outcomes = {}

    def as_rank(rank):
        current.rank = rank
        try:
            outcomes[rank] = work(rank)
        except Exception as error:
            outcomes[rank] = error

    threads = [threading.Thread(target=as_rank, args=[rank], daemon=True) for rank in ranks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [outcomes[rank] for rank in ranks]


def without_errors(outcomes):
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes
