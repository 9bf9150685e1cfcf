"""What a save says of the values that it cannot store: all of them at once, each with a remedy that loses nothing."""

from typing import NamedTuple

from rlstash import containers
from rlstash.errors import UnsupportedState
from rlstash.text import listed
from rlstash.tree.adapter import Adapter, attributes
from rlstash.tree.nodes import show
from rlstash.tree.registry import is_service

_PATHS_SHOWN = 100  # for each reason


class Holder(NamedTuple):
    """A live object around the place that is being saved."""

    adapter: Adapter
    obj: object
    path: str


class Refusals:
    def __init__(self) -> None:
        self._paths: dict[str, list[str]] = {}  # by reason
        self._first_cause: BaseException | None = None

    def add(self, value: object, path: str, error: Exception, above: list[Holder], own: Adapter | None) -> None:
        """`own` is the value's adapter, if it is a live object."""
        why = str(error)
        if above and (own is None or own.suggests_skip):
            why += _how_to_skip(above[-1], value, path)
        around = [adapter for adapter, _, _ in above]
        if own is not None:
            around.append(own)
        advice = filter(None, [adapter.advice(why) for adapter in around])
        self._paths.setdefault(why + next(advice, ""), []).append(path)
        self._first_cause = self._first_cause or error.__cause__ or error

    def raise_if_any(self) -> None:
        if not self._paths:
            return
        lines = [f"cannot save {listed(map(show, paths), _PATHS_SHOWN)}: {why}" for why, paths in self._paths.items()]
        raise UnsupportedState("\n".join(lines)) from self._first_cause


def _how_to_skip(holder: Holder, value: object, path: str) -> str:
    """Return the advice to leave out an attribute, if nothing else would go with it."""
    adapter, obj, holder_path = holder
    if path == holder_path or not adapter.suggests_skip:
        return ""
    within = path[len(holder_path) :].lstrip("/").removeprefix("~/")
    first, _, deeper = within.partition("/")
    owner, name = _owner(obj, first)
    if hasattr(type(value), "__next__") and not is_service(type(value)):
        return ""  # its position is state
    if deeper and not _holds_only(attributes(owner).get(name), type(value)):
        return f". If it holds no state, move it out of {name!r} into an attribute of its own, and skip that"
    return f". If it holds no state, leave it out: rlstash.register({type(owner).__name__}, skip=[{name!r}])"


def _holds_only(container: object, cls: type) -> bool:
    children = containers.children(container)
    return children is not None and all(type(child) is cls for _, child in children)


def _owner(obj: object, name: str) -> tuple[object, str]:
    """Return the object that holds the attribute, and its name there, where a dotted name leads into a submodule."""
    *parents, last = name.split(".")
    for parent in parents:
        if not hasattr(obj, parent):
            return obj, name
        obj = getattr(obj, parent)
    return obj, last
