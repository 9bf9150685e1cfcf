"""`load_weights`: settle every name, shape and dtype first, and only then touch the target."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlstash import sources, tree
from rlstash.errors import warn
from rlstash.readers import MemoryReader
from rlstash.sources import Source
from rlstash.weights import names
from rlstash.weights.names import Rename, some
from rlstash.weights.stored import Entries, Stored
from rlstash.weights.target import Leaf, assign, leaves

Mismatch = str | Callable[[str, np.ndarray, np.ndarray], Any]


@dataclass(frozen=True)
class Report:
    """What `load_weights` did. No name is in two of the lists, and skipped ones are in none."""

    target: Any = field(repr=False)  # the one to use from now on, where it is immutable
    loaded: list[str]
    missing: list[str]  # the target's, which the source lacks
    unexpected: list[str]  # the source's, after `rename`, which the target lacks
    mismatched: list[str]  # those that `mismatch` dealt with


def load_weights(
    target: Any,
    source: Source | Mapping[str, Any],
    *,
    part: str | None = None,
    rename: Rename = None,
    skip: Iterable[str] = (),
    missing: str = "error",
    unexpected: str = "error",
    mismatch: Mismatch = "error",
) -> Report:
    """Load weights by name. On any error the target is untouched.

    Args:
        target: a torch module, a pytree, a flax nnx module, or anything with `get_weights` and `set_weights`.
        source: whatever `rlstash.open` takes, or a mapping of arrays.
        part: where the weights lie in the source. Without it, the one part that fits the target best.
        rename: `{regex: replacement}`, applied in order to the stored names within the part; or a function.
        skip: globs of names to leave out, on both sides.
        missing: "error", or "keep" the target's value where the source has none.
        unexpected: "error", or "ignore" stored weights that the target lacks.
        mismatch: where shapes differ: "error"; "keep"; "overlap", to copy the leading corner; "zero", to zero the
            rest as well; or `f(name, stored, current)`, which takes NumPy arrays and returns the one to load.
    """
    _check("missing", missing, "error", "keep")
    _check("unexpected", unexpected, "error", "ignore")
    if not callable(mismatch):
        _check("mismatch", mismatch, "error", "keep", "overlap", "zero")
    names.check_rename(rename)
    globs = [skip] if isinstance(skip, str) else list(skip)
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"skip takes globs such as 'head.*', not {skip!r}.")

    own = leaves(target)
    reader = MemoryReader(source, "the given mapping") if isinstance(source, Mapping) else sources.reader(source)
    stored = Stored(reader, part)
    shapes = {name: leaf.shape for name, leaf in own.items()}
    arrays = {name: shapes[name] for name, leaf in own.items() if leaf.arrays}
    part, entries = stored.fitting(arrays or shapes, rename)
    new, problems = names.renamed(entries, rename)
    pairs = names.Matcher(own).pairs(new)
    skipped = {glob: {name for name in (*own, *new) if names.matches(name, glob)} for glob in globs}
    left_out = set().union(*skipped.values())
    left_out |= {name for pair in pairs.items() if not left_out.isdisjoint(pair) for name in pair}

    given = {name: new[pairs[name]] for name in own if name in pairs and name not in left_out}
    tied = {_identity(own[name]) for name in given} - {None}
    used = left_out | set(pairs.values())
    spare = {
        name: entries[old].shape for name, old in new.items() if name not in used and entries[old].shape is not None
    }
    absent = {
        name: shapes[name]
        for name, leaf in own.items()
        if name not in given and name not in left_out and type(leaf.value) not in (int, float)
    }
    covered = [name for name in absent if _identity(own[name]) in tied]
    absent = {name: shape for name, shape in absent.items() if name not in covered}
    unfit = [name for name, old in given.items() if shapes[name] not in (None, entries[old].shape or ())]

    nothing = not given and bool(absent)
    if absent and (missing == "error" or nothing):
        problems += [f"missing: {name!r} {shape or ()}" for name, shape in absent.items()]
    if spare and (unexpected == "error" or nothing):
        problems += [f"unexpected: {name!r} {shape}" for name, shape in spare.items()]
    for name in unfit:
        old, shape = entries[given[name]].shape or (), shapes[name] or ()
        if mismatch == "error" or (mismatch in ("overlap", "zero") and len(old) != len(shape)):
            hint = " (its transpose)" * (old[::-1] == shape)
            problems.append(f"shape: {name!r} is stored as {old}, but the target's is {shape}{hint}")
    heading = f"The weights of {stored.where(part)} do not fit the target"
    if problems:
        raise names.refuse(heading, problems + _advice(problems, names.suggest(spare, absent, new), rename, nothing))

    if mismatch == "keep":
        given = {name: old for name, old in given.items() if name not in unfit}
    values, rounded = _prepare(stored, part, entries, given, own, unfit, mismatch, problems)
    if problems:
        raise names.refuse(heading, problems)
    if rounded:
        warn(f"Weights of {stored.where(part)} are rounded to the target's dtype: {some(rounded, 4)}.")
    if idle := [glob for glob, found in skipped.items() if not found]:
        warn(f"skip: {some(idle)} matches none of these names: {some(own)}.")
    loaded = [name for name in own if (name in given and name not in unfit) or name in covered]
    return Report(assign(target, own, values), loaded, list(absent), list(spare), unfit)


def _check(name: str, value: object, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is one of {some(choices)}{' or a function' * (name == 'mismatch')}, not {value!r}.")


def _identity(leaf: Leaf) -> int | None:
    """The same for the names of one tied weight. Immutable arrays are not tied by being the same object."""
    return id(leaf.value) if leaf.arrays and leaf.arrays.kind != "jax" else None


def _advice(problems: list[str], rules: dict[str, str], rename: Rename, nothing: bool) -> list[str]:
    kinds = {problem.partition(":")[0] for problem in problems}
    advice = []
    if rules:
        both = {**rename, **rules} if isinstance(rename, Mapping) and not kinds - {"missing", "unexpected"} else rules
        advice.append(f"Going by their shapes, this would pair them up: rename={both!r}")
    if nothing:
        return [*advice, "No name fits, so nothing would be loaded. Check part= and rename=."]
    ways = {
        "missing": 'missing="keep" leaves the missing ones as they are',
        "unexpected": 'unexpected="ignore" drops the unexpected ones',
        "shape": 'mismatch="keep", "overlap", "zero" or a function deals with shapes',
    }
    return advice + [f"{way}." for kind, way in ways.items() if kind in kinds]


def _prepare(
    stored: Stored,
    part: str,
    entries: Entries,
    given: dict[str, str],
    own: dict[str, Leaf],
    unfit: list[str],
    mismatch: Mismatch,
    problems: list[str],
) -> tuple[dict[str, Any], list[str]]:
    """Return the new values in the target's shapes and dtypes, and which of them lost precision."""
    read = stored.values(part, entries, given.values())
    values: dict[str, Any] = {}
    first: dict[int, str] = {}
    rounded = []
    for name, old in given.items():
        leaf, value = own[name], read[old]
        if entries[old].kind == "object" and leaf.arrays is None:
            values[name] = value
            continue
        value = np.asarray(value)
        if name in unfit:
            value = _reshape(name, value, leaf.read(), mismatch)
            if value.shape != leaf.shape:
                problems.append(f"the mismatch function made {name!r} {value.shape}, but the target's is {leaf.shape}")
                continue
        values[name], loss = _cast(value, leaf.dtype)
        if loss == "rounded":
            rounded.append(f"{name}: {value.dtype} to {leaf.dtype}")
        elif loss:
            problems.append(f"dtype: {name!r} holds {value.dtype} values that the target's {leaf.dtype} cannot hold")
        twin = name if (key := _identity(leaf)) is None else first.setdefault(key, name)
        if twin != name and values[twin].tobytes() != values[name].tobytes():
            problems.append(f"{twin!r} and {name!r} are one tied weight here, but differ there: skip= one of them")
    return values, rounded


def _reshape(name: str, stored: np.ndarray, current: np.ndarray, mismatch: Mismatch) -> np.ndarray:
    if callable(mismatch):
        return np.asarray(tree.plain(mismatch(name, stored, current)))
    # A dtype that holds both, so that the usual check sees any loss.
    result = (
        current if stored.dtype == current.dtype else current.astype(complex if stored.dtype.kind == "c" else float)
    )
    if mismatch == "zero":
        result[...] = 0
    corner = tuple(map(slice, map(min, stored.shape, current.shape)))
    result[corner] = stored[corner]
    return result


def _cast(value: np.ndarray, dtype: np.dtype[Any]) -> tuple[np.ndarray, str | None]:
    """Return the array in `dtype`, and None if it is exact, "rounded" for floats that are near, or else "wrong"."""
    if value.dtype == dtype:
        return np.require(value, requirements=["C", "W"]), None
    if value.dtype.kind in "OSU" or (value.dtype.kind == "c" and dtype.kind != "c"):
        return value, "wrong"
    with np.errstate(all="ignore"):
        result = value.astype(dtype, order="C")
        wide = np.complex128 if dtype.kind == "c" else np.float64
        before, after = value.astype(wide), result.astype(wide)
    if np.array_equal(before, after, equal_nan=True):
        return result, None
    floating = "float" in dtype.name or dtype.kind == "c"
    return result, "rounded" if floating and np.array_equal(np.isfinite(before), np.isfinite(after)) else "wrong"
