"""`load_weights`: settle every name, shape and dtype first, and only then touch the target.

Its steps: find the part (guess.py), pair the names (pairing.py), refuse what the options do not allow (here), read
(stored.py), reshape and cast (convert.py), and assign (target.py).
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlstash import sources
from rlstash.errors import StateMismatch, warn
from rlstash.readers import MemoryReader, Reader
from rlstash.sources import Source
from rlstash.text import listed, quoted
from rlstash.tree import releases
from rlstash.weights import guess, names, pretrained
from rlstash.weights.convert import Converter, Mismatch
from rlstash.weights.names import Rename
from rlstash.weights.pairing import Pairing, pair
from rlstash.weights.stored import StoredWeights
from rlstash.weights.suggest import suggest_rename
from rlstash.weights.target import Leaf, adapter_names, assign, leaves, make_late_parts

_ROUNDED_LISTED = 4


@dataclass(frozen=True)
class Report:
    """What `load_weights` did. No name is in two of the lists, and skipped ones are in none.

    Attributes:
        target: the one to use from now on, where it is immutable.
        loaded: the names that fitted.
        missing: the target's, which the source lacks.
        unexpected: the source's, after `rename`, which the target lacks.
        mismatched: those that `mismatch` dealt with.
    """

    target: Any = field(repr=False)
    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]


@releases.explained()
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

    Example:
        rlstash.load_weights(model, "runs/ppo@best")
        rlstash.load_weights(encoder, "old.pt", part="model/encoder", skip=["head.*"])
    """
    options = Options(rename, [skip] if isinstance(skip, str) else list(skip), missing, unexpected, mismatch)
    reader = MemoryReader(source, "the given mapping") if isinstance(source, Mapping) else sources.reader(source)
    own, stored, pairing = match(target, reader, part, options)
    for difference in pretrained.check_adapters(target, stored, pairing.found):
        pretrained.warn_of_scale(stored, difference)
    values, rounded = new_values(pairing, own, stored, mismatch)
    if rounded:
        warn(f"Weights of {stored.where} are rounded to the target's dtype: {listed(rounded, _ROUNDED_LISTED)}.")
    if pairing.unused_globs:
        warn(f"skip: {quoted(pairing.unused_globs)} matches none of these names: {quoted(own)}.")
    loaded = {*pairing.found, *pairing.tied}.difference(pairing.mismatched)
    return Report(
        target=assign(target, own, values),
        loaded=[name for name in own if name in loaded],
        missing=list(pairing.missing),
        unexpected=list(pairing.unexpected),
        mismatched=pairing.mismatched,
    )


def read(reader: Reader, part: str | None = None, rename: Rename = None) -> dict[str, np.ndarray]:
    """Find the weights in a source with no target to go by, and return them under their new names."""
    names.check_rename(rename)
    stored = guess.likely_model(reader) if part is None else StoredWeights.at(reader, part)
    if not stored.arrays():
        raise StateMismatch(f"{stored.where} holds no arrays. `rlstash show` lists what it holds.")
    entries = stored.arrays_and_numpy_numbers()
    renamed = names.renamed(entries, rename)
    if renamed.problems:
        raise _refusal(stored.where, renamed.problems)
    values = stored._replace(entries=entries).read(renamed.stored.values())
    return {name: np.asarray(values[old]) for name, old in renamed.stored.items()}


@dataclass(frozen=True)
class Options:
    rename: Rename = None
    skip: list[str] = field(default_factory=list)
    missing: str = "error"
    unexpected: str = "error"
    mismatch: Mismatch = "error"
    has_tables: bool = False  # the caller fills those, so the target needs no weights by name

    def __post_init__(self) -> None:
        _check_choice("missing", self.missing, ["error", "keep"])
        _check_choice("unexpected", self.unexpected, ["error", "ignore"])
        if not callable(self.mismatch):
            _check_choice("mismatch", self.mismatch, ["error", "keep", "overlap", "zero"], " or a function")
        names.check_rename(self.rename)
        if not all(isinstance(glob, str) for glob in self.skip):
            raise TypeError(f"skip takes globs such as 'head.*', not {self.skip!r}.")


def _check_choice(name: str, value: object, choices: list[str], or_else: str = "") -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is one of {quoted(choices)}{or_else}, not {value!r}.")


def match(
    target: Any, reader: Reader, part: str | None, options: Options
) -> tuple[dict[str, Leaf], StoredWeights, Pairing]:
    """Return the target's weights, the stored ones, and how they pair up; or raise. It reads no array."""
    own = leaves(target, may_be_none=options.has_tables)
    stored = _find_part(reader, part, own, options.rename)
    of_adapter = adapter_names(target, own)
    pairing = pair(own, stored, options.rename, options.skip, of_adapter)
    if make_late_parts(target, list(pairing.unexpected)):
        own = leaves(target)
        pairing = pair(own, stored, options.rename, options.skip, of_adapter)
    _check_fit(pairing, own, stored, options)
    return own, stored, pairing


def _find_part(reader: Reader, part: str | None, own: dict[str, Leaf], rename: Rename) -> StoredWeights:
    if part is not None:
        return StoredWeights.at(reader, part)
    arrays = {name: leaf for name, leaf in own.items() if leaf.adapter}
    to_go_by = arrays or own
    return guess.best_fit(reader, {name: leaf.shape for name, leaf in to_go_by.items()}, rename)


@dataclass(frozen=True)
class _Problems:
    """The lines of an error, by their kind."""

    rename: list[str]
    missing: list[str]
    unexpected: list[str]
    shapes: list[str]


def _check_fit(pairing: Pairing, own: dict[str, Leaf], stored: StoredWeights, options: Options) -> None:
    """Raise one error for all the differences that the options do not allow. Loading nothing is never allowed."""
    nothing_fits = bool(pairing.missing) and not pairing.found
    missing = pairing.missing if options.missing == "error" or nothing_fits else {}
    unexpected = pairing.unexpected if options.unexpected == "error" or nothing_fits else {}
    problems = _Problems(
        rename=pairing.renamed.problems,
        missing=_name_problems("missing", missing),
        unexpected=_name_problems("unexpected", unexpected),
        shapes=_shape_problems(pairing, own, stored, options.mismatch),
    )
    lines = [*problems.rename, *problems.missing, *problems.unexpected, *problems.shapes]
    if not lines:
        return
    lines += _rename_advice(pairing, problems, options.rename)
    if missing and unexpected:
        lines += pretrained.advice(stored.reader)
    if nothing_fits:
        lines.append("No name fits, so nothing would be loaded. Check part= and rename=.")
    else:
        lines += _option_advice(problems)
    raise _does_not_fit(stored, lines)


def _name_problems(kind: str, shapes: names.Shapes) -> list[str]:
    return [f"{kind}: {name!r} {shape or ()}" for name, shape in shapes.items()]


def _shape_problems(pairing: Pairing, own: dict[str, Leaf], stored: StoredWeights, mismatch: Mismatch) -> list[str]:
    problems = []
    for name in pairing.mismatched:
        old = stored.shape(pairing.found[name])
        new = own[name].shape or ()
        needs_a_corner = mismatch in ("overlap", "zero")
        if mismatch == "error" or (needs_a_corner and len(old) != len(new)):
            hint = " (its transpose)" if old[::-1] == new else ""
            problems.append(f"shape: {name!r} is stored as {old}, but the target's is {new}{hint}")
    return problems


def _rename_advice(pairing: Pairing, problems: _Problems, rename: Rename) -> list[str]:
    rules = suggest_rename(pairing.unexpected, pairing.missing, pairing.renamed.stored)
    if not rules:
        return []
    if isinstance(rename, Mapping) and not problems.rename:
        rules = {**rename, **rules}
    return [f"Going by their shapes, this would pair them up: rename={rules!r}"]


def _option_advice(problems: _Problems) -> list[str]:
    advice = []
    if problems.missing:
        advice.append('missing="keep" leaves the missing ones as they are.')
    if problems.unexpected:
        advice.append('unexpected="ignore" drops the unexpected ones.')
    if problems.shapes:
        advice.append('mismatch="keep", "overlap", "zero" or a function deals with shapes.')
    return advice


def new_values(
    pairing: Pairing, own: dict[str, Leaf], stored: StoredWeights, mismatch: Mismatch
) -> tuple[dict[str, Any], list[str]]:
    """Read the values, and return them in the target's shapes and dtypes, with a line for each that was rounded."""
    mismatched = set(pairing.mismatched)
    kept = mismatched if mismatch == "keep" else set()
    to_load = {name: old for name, old in pairing.found.items() if name not in kept}
    layouts = {name: layout for name in to_load if name not in mismatched and (layout := own[name].layout)}
    read = stored.read_pieces([(to_load[name], layout) for name, layout in layouts.items()])
    in_pieces = dict(zip(layouts, read, strict=True))
    values = stored.read([old for name, old in to_load.items() if name not in in_pieces])
    extra_states = {}
    converter = Converter(mismatch)
    for name, old in to_load.items():
        if name in in_pieces:
            converter.add_pieces(name, own[name], in_pieces[name])
        elif stored.entries[old].kind == "object" and own[name].adapter is None:
            extra_states[name] = values[old]
        else:
            converter.add(name, own[name], np.asarray(values[old]), reshape=name in mismatched)
    if converter.problems:
        raise _does_not_fit(stored, converter.problems)
    return converter.values | extra_states, converter.rounded


def _does_not_fit(stored: StoredWeights, lines: list[str]) -> StateMismatch:
    return _refusal(f"The weights of {stored.where} do not fit the target", lines)


def _refusal(heading: str, lines: list[str]) -> StateMismatch:
    return StateMismatch("\n  ".join([f"{heading}:", *lines]))
