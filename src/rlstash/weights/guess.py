"""Guessing which part of a checkpoint holds the weights, for a caller who names none."""

import re
from collections import defaultdict
from typing import NamedTuple

from rlstash.errors import StateMismatch
from rlstash.readers import Reader
from rlstash.text import quoted
from rlstash.weights import names
from rlstash.weights.names import Rename, Shapes
from rlstash.weights.stored import Entries, StoredWeights

Parts = dict[str, StoredWeights]  # by path

_OPTIMIZER = re.compile(r"(^|[/._])(opt|optim|optimi[sz]ers?|slots)\d*($|[/._])", re.IGNORECASE)
_PARAMETER = re.compile(r"(^|[/.,_])(weights?|bias(es)?|kernel|embedding|[wb]\d*)(:0)?$", re.IGNORECASE)
_MODEL = re.compile(
    r"(^|_)(model|policy|params|parameters|weights|state_dict|net|network|agent|actor|critic|online|target)$",
    re.IGNORECASE,
)
_PARTS_LISTED = 50


class _Fit(NamedTuple):
    """How well a part fits a target. More is better, and earlier fields count first."""

    same_names: int
    same_shapes: int
    rename_works: bool
    not_an_optimizer: bool
    nothing_spare: bool
    named_by_the_format: bool
    minus_spare_arrays: int


def best_fit(reader: Reader, wanted: Shapes, rename: Rename) -> StoredWeights:
    """Return the part whose names and shapes are clearly the nearest to a target's."""
    whole = StoredWeights.at(reader, None)
    if not wanted:
        return whole
    parts = _parts(whole)
    target_is_one_array = "" in wanted
    candidates = parts
    if target_is_one_array and whole.arrays():
        candidates = {path: StoredWeights(reader, path, {"": entry}) for path, entry in whole.arrays().items()}
    fits = _fits(candidates, wanted, rename)
    if not fits:
        return _nearest_by_shapes(parts, wanted)
    best = max(fits.values())
    return _only_one([candidates[path] for path, fit in fits.items() if fit == best], "fit the target equally well")


def likely_model(reader: Reader) -> StoredWeights:
    """With no target to go by, return the part that the format names, or else the only one that looks like a model."""
    return _likely_model(_parts(StoredWeights.at(reader, None)))


def _parts(whole: StoredWeights) -> Parts:
    """Return the whole under "", and every part on the way to a weight."""
    below: dict[str, Entries] = defaultdict(dict)
    for path, entry in whole.entries.items():
        for slash in re.finditer("/+", path):
            below[path[: slash.start()]][path[slash.end() :]] = entry
    parts = {"": whole}
    for path, entries in below.items():
        parts[path] = StoredWeights(whole.reader, path, entries)
    return parts


def _fits(candidates: Parts, wanted: Shapes, rename: Rename) -> dict[str, _Fit]:
    """Return the fit of each candidate that has a name in common with the target."""
    matcher = names.Matcher(wanted)
    fits = {}
    for path, stored in candidates.items():
        try:
            renamed = names.renamed(stored.entries, rename)
        except (LookupError, ValueError, AttributeError):  # a function that knows only the right part's names
            continue
        pairs = {name: renamed.stored[new] for name, new in matcher.pairs(renamed.stored).items()}
        if pairs:
            spare_arrays = len(stored.arrays().keys() - pairs.values())
            fits[path] = _Fit(
                same_names=len(pairs),
                same_shapes=sum(wanted[name] in (None, stored.shape(old)) for name, old in pairs.items()),
                rename_works=not renamed.problems,
                not_an_optimizer=not _OPTIMIZER.search(path),
                nothing_spare=not spare_arrays,
                named_by_the_format=_is_named_by_the_format(stored),
                minus_spare_arrays=-spare_arrays,
            )
    return fits


def _is_named_by_the_format(stored: StoredWeights) -> bool:
    named = stored.reader.weights_part()
    if named is None:
        return False
    names_the_whole = named == ""
    return names_the_whole or f"{stored.part}/".startswith(f"{named}/")


def _nearest_by_shapes(parts: Parts, wanted: Shapes) -> StoredWeights:
    """No name fits. Choose the part to compare with in the error."""
    shapes = sorted(map(str, wanted.values()))
    alike = []
    for path, stored in parts.items():
        stored_shapes = sorted(str(entry.shape) for entry in stored.arrays().values())
        if stored_shapes == shapes and not _OPTIMIZER.search(path):
            alike.append(stored)
    return alike[0] if len(alike) == 1 else _likely_model(parts)


def _likely_model(parts: Parts) -> StoredWeights:
    stored = parts[""]
    named = stored.reader.weights_part()
    if named is not None and named in parts:
        return parts[named]
    while not _is_a_model(stored) and (inside := _models_inside(stored, parts)):
        stored = _only_one(inside, "look like a model's weights")
    return stored


def _is_a_model(stored: StoredWeights) -> bool:
    """Say whether it is flax's variables, or holds parameters itself, so that going deeper would lose some."""
    if stored.part.endswith("params") or "batch_stats" in _branches(stored):
        return True
    return any("/" not in name for name in _parameters(stored))


def _branches(stored: StoredWeights) -> list[str]:
    """Return the keys of the parts just below it that hold arrays."""
    return list(dict.fromkeys(name.partition("/")[0] for name in stored.arrays() if "/" in name))


def _models_inside(stored: StoredWeights, parts: Parts) -> list[StoredWeights]:
    """Return the parts just below it that may be models. There are none if they look like the layers of one."""
    holds_models = False
    candidates = []
    for key in _branches(stored):
        branch = parts.get(f"{stored.part}/{key}".strip("/"))  # None below a doubled slash
        if _OPTIMIZER.search(key):
            holds_models = True  # what lies beside an optimizer is no mere layer
        elif branch is None:
            continue
        elif _MODEL.search(key) or _is_a_state_dict(branch):
            holds_models = True
            candidates.append(branch)
        elif _parameters(branch):
            candidates.append(branch)
    return candidates if holds_models else []


def _parameters(stored: StoredWeights) -> list[str]:
    return [name for name in stored.arrays() if _PARAMETER.search(name)]


def _is_a_state_dict(stored: StoredWeights) -> bool:
    return any("." in name for name in _parameters(stored))


def _only_one(candidates: list[StoredWeights], why: str) -> StoredWeights:
    """Refuse to choose between several. One model that a state holds under several paths counts once."""
    distinct: dict[object, StoredWeights] = {}
    for stored in candidates:
        arrays = tuple(entry.path if entry.blob is None else entry.blob for entry in stored.arrays().values())
        distinct.setdefault(arrays or stored.part, stored)
    first = candidates[0]
    if len(distinct) > 1:
        paths = [stored.part for stored in distinct.values()]
        raise StateMismatch(
            f"{first.reader.where} has {len(paths)} parts that {why}: {quoted(paths, _PARTS_LISTED)}. "
            f"Choose one, as in part={first.part!r}."
        )
    return first
