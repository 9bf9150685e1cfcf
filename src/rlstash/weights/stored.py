"""The weights in one part of a checkpoint: listing them, and reading only those that are needed."""

import math
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from rlstash import tree
from rlstash.errors import DroppedPart, about
from rlstash.readers import Reader
from rlstash.tree.sharded import Sharded
from rlstash.weights import pieces

Entries = dict[str, tree.Entry]  # by their names within a part; their own paths start at the root

_NUMERIC = re.compile(r"bool_?|(u?int|b?float|complex)(\d\w*)?")
# What a module's `get_extra_state` gave counts as one weight. The name is in the data, so it needs no framework.
EXTRA_STATE = "_extra_state"
_WITHIN_EXTRA_STATE = re.compile(rf"(.*?\b{EXTRA_STATE})(/.*)?")
_MOST = 2 / 3  # of a part's elements


class StoredWeights(NamedTuple):
    """The arrays, plain numbers and modules' extra states in a part. Only `read` and `read_pieces` read arrays."""

    reader: Reader
    part: str  # "" for the whole checkpoint
    entries: Entries

    @classmethod
    def at(cls, reader: Reader, part: str | None) -> "StoredWeights":
        outline = reader.outline(part)
        if outline and all(entry.kind == "dropped" for entry in outline):
            reader.load(part)  # it raises, and says why
        part = (part or "").strip("/")
        entries = {}
        for entry in outline:
            if extra := _WITHIN_EXTRA_STATE.fullmatch(entry.path):
                entry = tree.Entry(extra[1], "object", None, None, "")
            elif not _NUMERIC.fullmatch(entry.kind):
                continue
            name = entry.path.strip("/")
            entries[name] = entry._replace(path=f"{part}/{entry.path}".strip("/"))
        return cls(reader, part, entries)

    @property
    def where(self) -> str:
        return f"{self.reader.where}, part {self.part!r}" if self.part else self.reader.where

    def arrays(self) -> Entries:
        return {name: entry for name, entry in self.entries.items() if entry.shape is not None}

    def arrays_and_numpy_numbers(self) -> Entries:
        """HDF5 files keep an array with no axes, such as a batch norm's count, as a NumPy number."""
        found = {}
        for name, entry in self.entries.items():
            is_a_numpy_number = entry.kind[-1].isdigit()  # an "int64", and not an "int"
            if entry.shape is not None or is_a_numpy_number:
                found[name] = entry
        return found

    def shape(self, name: str) -> tuple[int, ...]:
        """A plain number has the shape ()."""
        return self.entries[name].shape or ()

    def read(self, names: Collection[str]) -> dict[str, Any]:
        """Read some of the entries. If they are most of the part, that is read whole."""
        if self._elements(names) >= _MOST * self._elements(self.entries):
            try:
                return self._read_at_one_go(names)
            except KeyError:
                pass  # some of its names lie beside it, as "a/y" does beside "a"
            except DroppedPart:
                pass  # the weights themselves are all there
        return dict(zip(names, self.reader.load_each([self.entries[name].path for name in names]), strict=True))

    def read_pieces(self, layouts: list[tuple[str, Sharded]]) -> list[Sharded]:
        """Read only these pieces of each entry. Another tool's arrays are read whole, one at a time."""
        wanted = [(self.entries[name].path, layout) for name, layout in layouts]
        found: list[Sharded | None] = [None] * len(wanted)
        if wanted and (encoded := self.reader.encoded()):
            from rlstash.tree.shards.loading import load_pieces  # few targets need it

            with about(self.reader.where):
                found = load_pieces(*encoded, wanted)
        return [
            values or pieces.cut(np.asarray(self.reader.load(path)), layout)
            for values, (path, layout) in zip(found, wanted, strict=True)
        ]

    def _read_at_one_go(self, names: Collection[str]) -> dict[str, Any]:
        data = self.reader.load(self.part)
        arrays = tree.arrays(data)
        return {name: arrays[name] if name in arrays else tree.select(data, name) for name in names}

    def _elements(self, names: Collection[str]) -> int:
        return sum(math.prod(self.shape(name)) for name in names)
