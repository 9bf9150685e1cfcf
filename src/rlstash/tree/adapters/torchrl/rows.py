"""A tensor storage as a ring buffer, for as long as it is written to only as one."""

from typing import Any, NamedTuple

import torch
from tensordict import is_tensor_collection
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary
from torchrl.data import LazyTensorStorage, RoundRobinWriter, TensorStorage

from rlstash.tree.adapter import Ring

_BLOCK = 1 << 20  # bytes


class _Look(NamedTuple):
    version: int  # torch's count of the writes to a tensor
    written: int  # the writer's count of rows
    laps: int  # added to that count after an edit, so that another run's saves look at every row too


_last_looks: Any = WeakIdKeyDictionary()  # by tensor


def tensors_of(storage: Any) -> dict[tuple[str, ...], Any]:
    data = storage._storage
    if is_tensor_collection(data):
        leaves = {key if type(key) is tuple else (key,): leaf for key, leaf in data.items(True, True)}
    else:
        leaves = {(str(index),): leaf for index, leaf in enumerate(tree_leaves(data))}
    return {key: leaf for key, leaf in leaves.items() if torch.is_tensor(leaf)}


def rings_of(buffer: Any) -> list[Ring]:
    storage = vars(buffer).get("_storage")  # a buffer may put off making it
    if not isinstance(storage, TensorStorage) or not isinstance(buffer._writer, RoundRobinWriter):
        return []
    rings = []
    with buffer._replay_lock:
        for tensor in tensors_of(storage).values():
            if tensor.is_inference():  # torch does not count its writes
                continue
            if type(storage) is LazyTensorStorage and tensor not in _last_looks and not tensor.is_shared():
                _clear(tensor[storage._len_along_dim0 :])
            added = _rows_added(tensor, buffer._writer._write_count, _size_of(storage._last_cursor))
            if added is not None and added % len(tensor) == buffer._writer._cursor:
                rings.append(Ring(tensor, added))
    return rings


def _rows_added(tensor: Any, written: int, rows_per_write: int) -> int | None:
    """Return None if new rows do not explain all writes since the last look: a script may edit old rows too."""
    last: _Look = _last_looks.get(tensor, _Look(tensor._version, written, 0))
    if (tensor._version - last.version) * rows_per_write == written - last.written:
        _last_looks[tensor] = _Look(tensor._version, written, last.laps)
        return written + last.laps * len(tensor)
    lost_laps = max(0, last.written - written) // len(tensor)  # an emptied buffer counts from 0 again
    _last_looks[tensor] = _Look(tensor._version, written, last.laps + lost_laps + 2)
    return None


def _size_of(cursor: Any) -> int:
    return len(cursor) if torch.is_tensor(cursor) and cursor.ndim else 1


def _clear(unused: Any) -> None:
    """Unused rows hold whatever was in memory, which differs from run to run. Pages that are blank stay untouched."""
    if unused.is_contiguous() and unused.numel():
        for block in unused.view(-1).view(torch.uint8).split(_BLOCK):
            if block.any():
                block.zero_()
