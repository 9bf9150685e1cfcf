"""From values that are stored by their paths, back to dicts and lists."""

from collections.abc import Iterable, Sequence
from typing import Any

from rlstash.foreign.limits import Budget, check_depth

Path = Sequence[str | int]  # text is a dict's key, and a number a list's index


class _Branch(dict[str | int, Any]):
    """Tells what is being built from a stored value that is a dict."""


def nested(entries: Iterable[tuple[Path, Any]], budget: Budget) -> Any:
    """A list has None where no path leads."""
    top = _Branch()
    for path, value in entries:
        check_depth(len(path))
        budget.count(len(path))
        *parents, last = "root", *path
        branch = top
        for key in parents:
            branch = branch.setdefault(key, _Branch())
            if not isinstance(branch, _Branch):
                raise ValueError(f"it has both a value and a container at {key!r}")
        if last in branch:
            raise ValueError(f"it has two things at {list(path)}")
        branch[last] = value
    return _finished(top.get("root", {}), budget)


def _finished(value: Any, budget: Budget) -> Any:
    if not isinstance(value, _Branch):
        return value
    children = {key: _finished(child, budget) for key, child in value.items()}
    indexes = [key for key in children if isinstance(key, int) and key >= 0]
    if len(indexes) < len(children):
        return children
    length = max(indexes) + 1
    budget.count(length)
    return [children.get(index) for index in range(length)]
