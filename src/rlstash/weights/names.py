"""The names of weights: which spellings mean the same, and the user's rules for the rest."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from rlstash.text import quoted

Rename = Mapping[str, str] | Callable[[str], str | None] | None
Shapes = Mapping[str, tuple[int, ...] | None]

_TENSORFLOW = re.compile(r"(:0|/\.ATTRIBUTES/VARIABLE_VALUE)$")
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+|(?<=[./])(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")


class Spellings(NamedTuple):
    """The forms of a name, from the strictest to the loosest."""

    exact: str
    dotted: str  # with "." for every separator, and without TensorFlow's ending
    unwrapped: str  # also without what wrappers add
    loosest: str  # also without flax's leading `params`, and without `module`, which a layer may really be called


@lru_cache(maxsize=1 << 14)
def spellings(name: str) -> Spellings:
    words = [word for word in re.split("[/.,]|_dot_", _tidy(name)) if word]
    after_params = words[1:] if words[:1] == ["params"] else words
    return Spellings(
        exact=name,
        dotted=re.sub("[/.,]+", ".", _TENSORFLOW.sub("", name)),
        unwrapped=".".join(words),
        loosest=".".join(word for word in after_params if word != "module"),
    )


def _tidy(name: str) -> str:
    """Drop what wrappers and TensorFlow add to a name."""
    return re.sub("//+", "/", _WRAPPERS.sub("", _TENSORFLOW.sub("", name)))


class Matcher:
    """Pairs stored names with a target's, by the strictest spelling that is the same for one of each."""

    def __init__(self, wanted: Collection[str]) -> None:
        self._levels = [_by_spelling(wanted, level) for level in range(len(Spellings._fields))]

    def pairs(self, stored: Iterable[str]) -> dict[str, str]:
        """Return {the target's name: the stored name}."""
        pairs: dict[str, str] = {}
        unpaired = set(stored)
        for level, wanted in enumerate(self._levels):
            for spelling, name in _by_spelling(unpaired, level).items():
                if spelling in wanted and wanted[spelling] not in pairs:
                    pairs[wanted[spelling]] = name
                    unpaired.remove(name)
        return pairs


def _by_spelling(names: Collection[str], level: int) -> dict[str, str]:
    """Return {spelling: name} at one level of `Spellings`, without the names that share theirs."""
    spelled = {name: spellings(name)[level] for name in names}
    counts = Counter(spelled.values())
    return {spelling: name for name, spelling in spelled.items() if counts[spelling] == 1}


def matches(name: str, glob: str) -> bool:
    unwrapped = spellings(name).unwrapped
    forms = (name, _tidy(name), unwrapped, unwrapped.replace(".", "/"))
    return any(form == glob or fnmatchcase(form, glob) for form in forms)


def check_rename(rename: Rename) -> None:
    if isinstance(rename, Mapping):
        for pattern, replacement in rename.items():
            try:
                re.compile(pattern).sub(replacement, "")
            except (re.error, IndexError) as error:
                raise ValueError(f"The rename rule {pattern!r}: {replacement!r} is not valid: {error}.") from None
    elif rename is not None and not callable(rename):
        raise TypeError(f"rename is {{regex: replacement}} or a function, not {rename!r}.")


class Renamed(NamedTuple):
    stored: dict[str, str]  # the stored names, by their new ones
    problems: list[str]  # with the rules


def renamed(names: Iterable[str], rename: Rename) -> Renamed:
    problems: list[str] = []
    if rename is None:
        return Renamed({name: name for name in names}, problems)
    if isinstance(rename, Mapping):
        new_names, problems = _apply_rules(names, rename)
    else:
        new_names = _apply_function(names, rename)
    stored: dict[str, str] = {}
    for old, new in new_names.items():
        if new in stored:
            problems.append(f"rename turns both {stored[new]!r} and {old!r} into {new!r}")
        else:
            stored[new] = old
    return Renamed(stored, problems)


def _apply_rules(names: Iterable[str], rules: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Return {stored name: new name}, and a problem for each rule that matches no name, not even a tidied one."""
    new_names = {name: name for name in names}
    problems = []
    for pattern, replacement in rules.items():
        rule = re.compile(pattern)
        current = new_names
        if not any(map(rule.search, current.values())):
            current = {old: _tidy(name) for old, name in new_names.items()}
        if any(map(rule.search, current.values())):
            new_names = {old: rule.sub(replacement, name) for old, name in current.items()}
        else:
            problems.append(f"the rename rule {pattern!r} matches none of these names: {quoted(new_names.values())}")
    return new_names, problems


def _apply_function(names: Iterable[str], rename: Callable[[str], str | None]) -> dict[str, str]:
    new_names = {}
    for old in names:
        new = rename(old)
        if isinstance(new, str):
            new_names[old] = new
        elif new is not None:
            raise TypeError("A rename function returns the new name, or None to leave the weight out.")
    return new_names
