"""The names of weights: which spellings mean the same, and the user's rules for the rest."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache

from rlstash.errors import StateMismatch

Rename = Mapping[str, str] | Callable[[str], str | None] | None
Shapes = Mapping[str, tuple[int, ...] | None]

_TENSORFLOW = re.compile(r"(:0|/\.ATTRIBUTES/VARIABLE_VALUE)$")
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+|(?<=[./])(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")


def tidy(name: str) -> str:
    """Drop what wrappers and TensorFlow add to a name."""
    return re.sub("//+", "/", _WRAPPERS.sub("", _TENSORFLOW.sub("", name)))


@lru_cache(maxsize=1 << 14)
def _spellings(name: str) -> tuple[str, ...]:
    """From the name itself to its loosest form. A layer may really be called `module`, so that word goes last."""
    words = [word for word in re.split("[/.,]|_dot_", tidy(name)) if word]
    loosest = [word for word in words[words[:1] == ["params"] :] if word != "module"]
    return name, re.sub("[/.,]+", ".", _TENSORFLOW.sub("", name)), ".".join(words), ".".join(loosest)


class Matcher:
    """Pairs stored names with a target's, by the strictest spelling that is the same for one of each."""

    def __init__(self, wanted: Collection[str]) -> None:
        self._levels = [_unique(wanted, level) for level in range(len(_spellings("")))]

    def pairs(self, stored: Iterable[str]) -> dict[str, str]:
        """Return {the target's name: the stored name}."""
        pairs: dict[str, str] = {}
        left = set(stored)
        for level, wanted in enumerate(self._levels):
            for spelling, name in _unique(left, level).items():
                if spelling in wanted and wanted[spelling] not in pairs:
                    pairs[wanted[spelling]] = name
                    left.remove(name)
        return pairs


def _unique(names: Collection[str], level: int) -> dict[str, str]:
    counts = Counter(_spellings(name)[level] for name in names)
    return {spelling: name for name in names if counts[spelling := _spellings(name)[level]] == 1}


def matches(name: str, glob: str) -> bool:
    dotted = _spellings(name)[2]
    return any(form == glob or fnmatchcase(form, glob) for form in (name, tidy(name), dotted, dotted.replace(".", "/")))


def check_rename(rename: Rename) -> None:
    if isinstance(rename, Mapping):
        for pattern, replacement in rename.items():
            try:
                re.compile(pattern).sub(replacement, "")
            except (re.error, IndexError) as error:
                raise ValueError(f"The rename rule {pattern!r}: {replacement!r} is not valid: {error}.") from None
    elif rename is not None and not callable(rename):
        raise TypeError(f"rename is {{regex: replacement}} or a function, not {rename!r}.")


def renamed(names: Iterable[str], rename: Rename) -> tuple[dict[str, str], list[str]]:
    """Return {new name: stored name}, and what is wrong with the rules."""
    new: dict[str, str] = {name: name for name in names}
    problems = []
    if isinstance(rename, Mapping):
        for pattern, replacement in rename.items():
            rule = re.compile(pattern)
            spell = next((way for way in (str, tidy) if any(rule.search(way(name)) for name in new.values())), None)
            if spell is None:
                problems.append(f"the rename rule {pattern!r} matches none of these names: {some(new.values())}")
            else:
                new = {old: rule.sub(replacement, spell(name)) for old, name in new.items()}
    elif rename is not None:
        new = {old: name for old in new if (name := rename(old)) is not None}
        if not all(isinstance(name, str) for name in new.values()):
            raise TypeError("A rename function returns the new name, or None to leave the weight out.")
    result: dict[str, str] = {}
    for old, name in new.items():
        if result.setdefault(name, old) != old:
            problems.append(f"rename turns both {result[name]!r} and {old!r} into {name!r}")
    return result, problems


def suggest(unexpected: Shapes, missing: Shapes, stored: Collection[str]) -> dict[str, str]:
    """Return rules that turn unexpected names into missing ones of the same shape, and leave other names alone."""
    pairs: dict[str, str] = {}
    free = dict(missing)
    for same_words in (3, 2, 1, 0):  # first those that end alike
        ends: dict[object, list[str]] = {}
        for name, shape in free.items():
            ends.setdefault((shape, *_words(name)[::-1][:same_words]), []).append(name)
        for name, shape in unexpected.items():
            if name not in pairs and (found := ends.get((shape, *_words(name)[::-1][:same_words]))):
                pairs[name] = found.pop(0)
                del free[pairs[name]]
    wanted = {_spellings(pairs.get(name, name))[1]: name for name in stored}
    for rule in (_start_rule, _end_rule):
        rules = dict(rule(_split(old), _split(new)) for old, new in pairs.items())
        if {_spellings(new)[1]: old for new, old in renamed(stored, rules)[0].items()} == wanted:
            return rules
    return {f"^{re.escape(old)}$": _literal(new) for old, new in pairs.items()}


def _words(name: str) -> list[str]:
    return _spellings(name)[2].split(".")


def _split(name: str) -> list[str]:
    """Cut a name after each separator."""
    return re.split("(?<=[/.,])(?![/.,])", name)


def _start_rule(old: list[str], new: list[str]) -> tuple[str, str]:
    while old and new and _words(old[-1]) == _words(new[-1]):
        old, new = old[:-1], new[:-1]
    return f"^{re.escape(''.join(old))}", _literal("".join(new))


def _end_rule(old: list[str], new: list[str]) -> tuple[str, str]:
    while old[1:] and new[1:] and _words(old[0]) == _words(new[0]):
        old, new = old[1:], new[1:]
    return rf"\b{re.escape(''.join(old))}$", _literal("".join(new))


def _literal(replacement: str) -> str:
    return replacement.replace("\\", r"\\")


def some(names: Iterable[str], limit: int = 12) -> str:
    names = list(names)
    return (", ".join(map(repr, names[:limit])) or "none") + (f" and {len(names) - limit} more" * (len(names) > limit))


def refuse(heading: str, problems: list[str]) -> StateMismatch:
    return StateMismatch("\n  ".join([f"{heading}:", *problems]))
