"""What a `part` means. Every source and every call resolves it here, in stored nodes and in plain data alike.

A part is a path of keys, joined by "/". If nothing lies at exactly that path, "/", "." and "," all count as
separators, since torch and TensorFlow keep a whole model under flat names. So "model/head" is the group of
"head.weight" and "head.bias" in "model", and "model/head/bias" is one of them. The "module." that parallel
training puts into such names may be left out.
"""

import difflib
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rlstash.containers import Children
from rlstash.errors import StateMismatch
from rlstash.text import quoted
from rlstash.tree.nodes import join, show

_SEPARATORS = "[/.,]+"
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")

ChildrenOf = Callable[[Any], Children | None]


class MissingPart(StateMismatch, KeyError):
    __str__ = Exception.__str__  # KeyError would quote the message


class Group(NamedTuple):
    """The entries of `parent` whose flat names start with `prefix`, under the rest of their names."""

    parent: Any
    prefix: str
    entries: dict[str, Any]


class _Reached(NamedTuple):
    """A place on the way to a part."""

    value: Any
    path: str
    rest: str  # of the part


def find(root: Any, part: str | None, children: ChildrenOf) -> Any:
    """Return what lies at `part`, or a `Group`."""
    if part is not None and not isinstance(part, str):
        raise TypeError(f'part must be a path such as "model/encoder", not {part!r}')
    if not part or not part.strip("/"):
        return root
    nearest = _Reached(root, "", part)
    for place in _walk(root, part, children, format):
        if not place.rest:
            return place.value
        if len(place.path) >= len(nearest.path):
            nearest = place

    found = _find_loosely(root, _loosely(part), children)
    if found is None:
        found = _find_loosely(root, _loosely(part), lambda value: unwrapped(children(value) or []))
    if found is None:
        raise _missing(part, nearest, children)
    return found.value


def _find_loosely(root: Any, part: str, children: ChildrenOf) -> _Reached | None:
    if not part:
        return None
    places = _walk(root, part, children, _loosely)
    for place in sorted(places, key=lambda place: len(place.rest)):
        if not place.rest:
            return place
        if entries := starting_with(place.rest, children(place.value) or []):
            return _Reached(Group(place.value, place.rest, entries), part, "")
    return None


def starting_with(prefix: str, entries: Children) -> dict[str, Any]:
    """Return the entries whose flat names go on from `prefix`, under the rest of their names."""
    words = [re.escape(word) for word in prefix.split("/")]
    start = re.compile(f"/*{_SEPARATORS.join(words)}{_SEPARATORS}(?=.)")
    found: dict[str, Any] = {}
    for key, child in entries:
        if isinstance(key, str) and (match := start.match(key)):
            found[free_name(key[match.end() :], found)] = child
    return found


def unwrapped(entries: Children) -> Children:
    """Return the entries under their flat names, less the levels that wrappers of a model add."""
    return [(unwrapped_name(key), child) for key, child in entries]


def unwrapped_name(key: Any) -> Any:
    return _WRAPPERS.sub("", key) if isinstance(key, str) else key


def free_name(name: str, taken: dict[str, Any]) -> str:
    """Different keys can spell one path, as 1 and "1" do. The later ones get a prime."""
    while name in taken:
        name += "'"
    return name


def _walk(root: Any, part: str, children: ChildrenOf, spell: Callable[[Any], str]) -> Iterator[_Reached]:
    """Yield each place that a start of `part` leads to. Keys may contain "/", so the longest is tried first."""
    todo = [_Reached(root, "", part)]
    tried = {}  # it holds each value, so that no id is used twice
    while todo:
        place = todo.pop()
        if (id(place.value), place.rest) in tried:
            continue
        tried[id(place.value), place.rest] = place.value
        yield place
        onward = []
        for key, child in reversed(children(place.value) or []):
            name = spell(key)
            if f"{place.rest}/".startswith(f"{name}/"):
                onward.append(_Reached(child, join(place.path, name), place.rest[len(name) + 1 :]))
        todo += sorted(onward, key=lambda each: -len(each.rest))


def _loosely(key: Any) -> str:
    """Spell a name with "/" for every separator. The point in a number is none."""
    if not isinstance(key, str):
        return format(key)
    return re.sub(_SEPARATORS, "/", key).strip("/")


def _missing(part: str, nearest: _Reached, children: ChildrenOf) -> MissingPart:
    keys = [format(key) for key, _ in children(nearest.value) or []]
    message = f"there is no part {part!r}: {show(nearest.path)} holds {quoted(keys, 20) if keys else 'no parts'}."
    for key in difflib.get_close_matches(nearest.rest, keys[:1000], 1):
        message += f" Did you mean {join(nearest.path, key)!r}?"
    return MissingPart(message)
