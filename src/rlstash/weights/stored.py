"""Finding the weights in a source, and reading only those."""

import math
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from rlstash import tree
from rlstash.errors import StateMismatch
from rlstash.readers import Reader
from rlstash.weights import names
from rlstash.weights.names import Rename, Shapes, some

Entries = dict[str, tree.Entry]  # by their names within a part; their own paths start at the root

_NUMERIC = re.compile(r"bool_?|(u?int|b?float|complex)(\d\w*)?")
_EXTRA_STATE = re.compile(r"(.*?\b_extra_state)(/.*)?")  # what a torch module's `get_extra_state` gave
_OPTIMIZER = re.compile(r"(^|[/._])(opt|optim|optimi[sz]ers?|slots)\d*($|[/._])", re.IGNORECASE)
_PARAMETER = re.compile(r"(^|[/.,_])(weights?|bias(es)?|kernel|embedding|[wb]\d*)(:0)?$", re.IGNORECASE)
_MODEL = re.compile(
    r"(^|_)(model|policy|params|parameters|weights|state_dict|net|network|agent|actor|critic|online|target)$", re.I
)


class Stored:
    """The numbers in a checkpoint, or in one part of it. Only `values` reads arrays."""

    def __init__(self, reader: Reader, part: str | None) -> None:
        if part is not None and not isinstance(part, str):
            raise TypeError(f'part is a path such as "model/encoder", not {part!r}.')
        self.reader = reader
        self.part = None if part is None else part.strip("/")
        self.hint = reader.weights_part()
        self.entries = self._under(self.part or "")

    def where(self, part: str | None) -> str:
        return f"{self.reader.where}, part {part!r}" if part else self.reader.where

    def _under(self, part: str) -> Entries:
        found = [entry._replace(path=f"{part}/{entry.path}".strip("/")) for entry in self.reader.outline(part or None)]
        entries = {}
        for entry in found:
            if extra := _EXTRA_STATE.fullmatch(entry.path):
                entry = tree.Entry(extra[1], "object", None, None, "")
            if extra or _NUMERIC.fullmatch(entry.kind):
                entries[entry.path[len(part) + bool(part) :].lstrip("/")] = entry
        return entries

    def parts(self) -> dict[str, Entries]:
        parts: dict[str, Entries] = {"": self.entries}
        for path, entry in self.entries.items():
            for cut in re.finditer("/+", path):
                parts.setdefault(path[: cut.start()], {})[path[cut.end() :]] = entry
        return parts

    def fitting(self, wanted: Shapes, rename: Rename) -> tuple[str, Entries]:
        """Return the part whose names and shapes are clearly the nearest to a target's."""
        if self.part is not None or not wanted:
            return self.part or "", self.entries
        parts, matcher, scores = self.parts(), names.Matcher(wanted), {}
        if "" in wanted:  # the target is one array
            parts = {path: {"": entry} for path, entry in _arrays(self.entries).items()} or parts
        for part, entries in parts.items():
            try:
                new, problems = names.renamed(entries, rename)
            except (LookupError, ValueError, AttributeError):  # a function that knows only the right part's names
                continue
            pairs = matcher.pairs(new)
            fit = sum(wanted[name] in (None, entries[new[found]].shape or ()) for name, found in pairs.items())
            if pairs:
                hinted = self.hint is not None and f"{part}/".startswith(f"{self.hint}/".lstrip("/"))
                spare = len(_arrays(entries)) - sum(entries[new[found]].shape is not None for found in pairs.values())
                scores[part] = (len(pairs), fit, not problems, not _OPTIMIZER.search(part), hinted, -spare)
        if not scores:
            part = self._by_shapes(parts := self.parts(), wanted)
            return part, parts[part]
        top = max(scores.values())
        best = _distinct({part: parts[part] for part, score in scores.items() if score == top})
        if len(best) > 1:
            raise self._ambiguous(best, "fit the target equally well")
        return best[0], parts[best[0]]

    def _by_shapes(self, parts: dict[str, Entries], wanted: Shapes) -> str:
        """No name fits. Choose the part to compare with in the error."""
        shapes = sorted(map(str, wanted.values()))
        alike = [
            part
            for part, entries in parts.items()
            if sorted(str(each.shape) for each in _arrays(entries).values()) == shapes and not _OPTIMIZER.search(part)
        ]
        try:
            likely = self.likely()[0]
        except StateMismatch:
            if len(alike) != 1:
                raise
            return alike[0]
        return alike[0] if len(alike) == 1 and likely not in alike else likely

    def likely(self) -> tuple[str, Entries]:
        """With no target to go by: the part that the format names, or else the only one that looks like a model."""
        if self.part is not None:
            return self.part, self.entries
        parts, part = self.parts(), ""
        if self.hint is not None and self.hint in parts:
            return self.hint, parts[self.hint]
        while not part.endswith("params"):
            here = _arrays(parts[part])
            keys = dict.fromkeys(name.partition("/")[0] for name in here if "/" in name[1:])
            below = {key: _arrays(parts.get(f"{part}/{key}".strip("/"), {})) for key in keys}
            below = {key: arrays for key, arrays in below.items() if not _OPTIMIZER.search(key)}
            layers = {key: [name for name in arrays if _PARAMETER.search(name)] for key, arrays in below.items()}
            models = [key for key in below if _MODEL.search(key) or any("." in name for name in layers[key])]
            if not models and len(below) < len(keys):  # what lies beside an optimizer
                models = [key for key in below if layers[key]]
            if not models or "batch_stats" in keys or any("/" not in name and _PARAMETER.search(name) for name in here):
                break
            rivals = [f"{part}/{key}".strip("/") for key in below if key in models or layers[key]]
            rivals = _distinct({rival: parts[rival] for rival in rivals})
            if len(rivals) > 1:
                raise self._ambiguous(rivals, "look like a model's weights")
            part = rivals[0]
        return part, parts[part]

    def _ambiguous(self, parts: list[str], why: str) -> StateMismatch:
        return StateMismatch(
            f"{self.reader.where} has {len(parts)} parts that {why}: {some(parts, 50)}. "
            f"Choose one, as in part={parts[0]!r}."
        )

    def values(self, part: str, entries: Entries, needed: Collection[str]) -> dict[str, Any]:
        """Read the `needed` of a part's entries: at one go if they are most of it, else one by one."""
        sizes = {name: math.prod(entry.shape or ()) for name, entry in entries.items()}
        if sum(sizes.values()) <= 1.5 * sum(sizes[name] for name in needed):
            try:
                data = self.reader.load(part or None)
                flat = tree.arrays(data)
                return {name: flat[name] if name in flat else tree.select(data, name) for name in needed}
            except KeyError:
                pass  # some of its names lie beside it, as "a/y" does beside "a"
        return {name: self.reader.load(entries[name].path) for name in needed}


def read(reader: Reader, part: str | None = None, rename: Rename = None) -> dict[str, np.ndarray]:
    """Find the weights in a source, and return them under their new names."""
    names.check_rename(rename)
    stored = Stored(reader, part)
    part, entries = stored.likely()
    # HDF5 files keep an array with no axes, such as a batch norm's count, as a plain number.
    entries = {name: entry for name, entry in entries.items() if entry.kind[-1].isdigit() or entry.shape is not None}
    if not _arrays(entries):
        raise StateMismatch(f"{stored.where(part)} holds no arrays. `rlstash show` lists what it holds.")
    new, problems = names.renamed(entries, rename)
    if problems:
        raise names.refuse(stored.where(part), problems)
    values = stored.values(part, entries, new.values())
    return {name: np.asarray(values[old]) for name, old in new.items()}


def _arrays(entries: Entries) -> Entries:
    return {name: entry for name, entry in entries.items() if entry.shape is not None}


def _distinct(parts: dict[str, Entries]) -> list[str]:
    """One model that a state holds under several paths counts once."""
    seen: dict[object, str] = {}
    for part, entries in parts.items():
        seen.setdefault(tuple(e.path if e.blob is None else e.blob for e in _arrays(entries).values()) or part, part)
    return list(seen.values())
