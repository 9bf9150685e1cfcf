"""Which containers are worth trying to store by columns. It looks at a few items only."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from rlstash.text import below
from rlstash.tree.adapter import attributes
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.nodes import NAMESPACES, QUEUES, SCALARS, join
from rlstash.tree.refusals import Holder
from rlstash.tree.registry import is_record_class
from rlstash.tree.targets import adapter_of

ENOUGH_ROWS = 512  # fewer are quicker to walk
_ROWS_IN_A_SCALAR = 1 / 8
_SAMPLES = 4
_FIELDS_SAMPLED = 12
# Bare arrays of so many bytes keep a blob each, so that changing a few here and there rewrites no others.
_OWN_BLOB = 2048
_OWN_BLOB_IF_NAMED = 128


def may_go_by_columns(
    container: object, items: list[Any], keys: list[Any] | None, path: str, above: list[Holder], to_drop: Iterable[str]
) -> bool:
    """A short container may, if it holds episodes that are long when taken together."""
    are_named = keys is not None and type(keys[0]) is str
    if len(items) < ENOUGH_ROWS and (are_named or type(items[-1]) in SCALARS or len(set(map(type, items))) > 1):
        return False
    if _is_read_by_name(container, path, above) or below(path, to_drop):
        return False
    if not isinstance(container, deque) and _array_bytes(items) >= (_OWN_BLOB_IF_NAMED if are_named else _OWN_BLOB):
        return False
    return max(_rows_in(items, levels=2), _rows_in(keys or (), levels=0)) >= ENOUGH_ROWS


def _is_read_by_name(container: object, path: str, above: list[Holder]) -> bool:
    """The root's entries are its parts. Attributes, and a model's or an optimizer's state, must match the target's."""
    if above:
        adapter, _, holder_path = above[-1]
        if (adapter.strict or adapter.is_model or adapter.wiring) and not path.startswith(join(holder_path, "~")):
            return True
        if path == holder_path and adapter.is_ordinary:
            return True
    elif not path and isinstance(container, dict):
        return True
    has_attributes = isinstance(container, tuple(NAMESPACES.values())) or bool(getattr(container, "__dict__", None))
    return has_attributes and type(container) not in QUEUES.values()


def _samples(items: Sequence[Any]) -> list[Any]:
    return [items[index] for index in range(len(items) - 1, -1, -1 - len(items) // _SAMPLES)]


def _array_bytes(items: Sequence[Any]) -> float:
    """Return the mean size of the items, or 0 unless they are arrays."""
    samples = _samples(items)
    if not all(isinstance(adapter := adapter_of(each), ArrayAdapter) and adapter.likeness(each) for each in samples):
        return 0
    return sum(int(each.nbytes) for each in samples) / len(samples)


def _rows_in(items: Sequence[Any], levels: int) -> float:
    if not items:
        return 0
    samples = _samples(items)
    return len(items) * sum(_rows_of(sample, levels) for sample in samples) / len(samples)


def _rows_of(value: Any, levels: int) -> float:
    cls = type(value)
    if cls in SCALARS:
        return _ROWS_IN_A_SCALAR
    if not levels:
        return 1
    if cls is list or cls is deque:
        return max(1, _rows_in(list(value), levels - 1))
    if isinstance(value, tuple):
        fields = list(tuple.__iter__(value))
    elif cls is dict:
        fields = list(value.values())
    else:
        fields = list(attributes(value).values()) if is_record_class(cls) else []
    lists = [field for field in fields[:_FIELDS_SAMPLED] if type(field) is list]
    return max([1, *(len(field) for field in lists)])
