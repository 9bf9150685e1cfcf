"""The root of a state: the dict, list or object whose entries `Run.steps` rebinds when it resumes."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from rlstash.tree.adapter import attributes
from rlstash.tree.registry import is_frozen_dataclass


def entries(root: Any) -> dict[Any, Any]:
    if isinstance(root, Mapping):
        return dict(root)
    if isinstance(root, list):
        return dict(enumerate(root))
    return attributes(root)


def check_mutable(root: Any) -> None:
    if not _is_mutable(root):
        raise TypeError(
            f"steps() rebinds the entries of `state` when it resumes, which a {type(root).__name__} does not allow. "
            "Put it in a dict, a SimpleNamespace or a dataclass: state = SimpleNamespace(train=...)."
        )


def copy_entries(source: Any, root: Any) -> None:
    """Give the caller's root the entries of the one that a restore or a warm start returned."""
    if source is root:
        return
    for name, value in entries(source).items():
        if isinstance(root, MutableMapping | list):
            root[name] = value
        else:
            setattr(root, name, value)


def _is_mutable(root: Any) -> bool:
    if isinstance(root, tuple | type) or is_frozen_dataclass(type(root)):
        return False
    return isinstance(root, MutableMapping | list) or hasattr(root, "__dict__") or bool(attributes(root))
