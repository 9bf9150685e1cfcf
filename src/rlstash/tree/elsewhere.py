"""The mark for a part of an object's state that only another rank holds. `shards/fetching.py` reads such parts."""

from typing import NamedTuple


class Elsewhere:
    """An adapter that has `holder` puts it into the state. A restore passes over such places in a target."""

    def __init__(self, rank: int) -> None:
        self.rank = rank  # in the whole job


class Holding(NamedTuple):
    """What `Adapter.holder` gives."""

    rank: int  # this process's, in the whole job
    whole_class: type  # of an object that holds all parts itself, which is stored and restored alike
