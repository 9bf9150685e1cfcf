"""One `Reader` for each kind of source. `Checkpoint` stands on them, and knows no more than their interface."""

from rlstash.readers.base import Reader, TreeReader
from rlstash.readers.foreign import ForeignReader, foreign_readers, foreign_steps
from rlstash.readers.member import MemberReader
from rlstash.readers.memory import MemoryReader
from rlstash.readers.run import RunReader

__all__ = [
    "ForeignReader",
    "MemberReader",
    "MemoryReader",
    "Reader",
    "RunReader",
    "TreeReader",
    "foreign_readers",
    "foreign_steps",
]
