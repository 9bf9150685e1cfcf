"""Replay buffers, with their storages, samplers and writers."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import torch
from tensordict import TensorDict

from rlstash.tree import registry
from rlstash.tree.adapter import Adapter, Extra, Ring, Saved, attributes, set_attributes
from rlstash.tree.adapters.torch.tensors import dtype_name, torch_dtype
from rlstash.tree.adapters.torchrl import counters, rows
from rlstash.tree.general import STATE_DICT


class Part(Adapter):
    """Its attributes, less its locks."""

    former = STATE_DICT
    when_registered = "never"
    holds_weights = False
    skip = frozenset({"_attached_entities_list", "_checkpointer", "_write_lock"})

    def get(self, obj: Any) -> Any:
        parts = counters.as_values(attributes(obj, self.skip))
        return {name: part for name, part in parts.items() if not registry.holds_no_state(part)}

    def set(self, obj: Any, state: Any) -> None:
        if "_write_count_value" in state:
            getattr(obj, "_write_count", None)  # some writers make that counter when it is first read
        set_attributes(obj, counters.put_back(vars(obj), state))


class Buffer(Part):
    """Batches that were sampled ahead are state."""

    skip = Part.skip | {"_prefetch_queue", "_pending_update_futures", "_sample_dependency", "_update_executor"}
    skip |= {"_prefetch", "_prefetch_cap"}  # they go with its threads, so they are the script's

    def get(self, obj: Any) -> Any:
        if obj._initialized:
            obj.synchronize()
        return super().get(obj)

    def extra(self, obj: Any) -> Extra:
        return {"prefetched": [future.result() for future in obj._prefetch_queue]}

    def why_inexact(self, obj: Any) -> str | None:
        if not obj._prefetch or obj._rng is not None:
            return None
        return (
            "is a replay buffer whose threads draw from the global generator while training does, so no two runs are "
            "alike. For an exact resume, leave out prefetch"
        )

    def needs_preparing(self, obj: Any, saved: Saved) -> bool:
        return not obj._initialized and "_sampler" in saved.keys

    def prepare(self, obj: Any, saved: Saved) -> None:
        obj._init()  # which `delayed_init` puts off

    def set_extra(self, obj: Any, extra: Extra) -> None:
        obj._prefetch_queue.clear()
        for batch in extra["prefetched"] if obj._prefetch else ():
            future: Future[Any] = Future()
            future.set_result(batch)
            obj._prefetch_queue.append(future)

    def rings(self, obj: Any) -> list[Ring]:
        return rows.rings_of(obj)

    def done(self, obj: Any) -> None:
        rows.rings_of(obj)  # the restore counts as an edit of old rows: note it now, and not at the next save


class Rows(Part):
    """A storage of tensors. A lazy one has none until its first write."""

    skip = Part.skip | {"_storage_keys", "_total_shape_value"}  # which it works out again
    skip |= {"scratch_dir", "_init_directory", "_scratch_dir_is_temp", "existsok", "_auto_cleanup", "_cleaned_up"}

    def info(self, obj: Any) -> Any:
        """Return its capacity, and how many items are in a row: it rounds the capacity up to whole rows."""
        first = next(iter(rows.tensors_of(obj).values()), None)
        return {"capacity": obj.max_size, "in_a_row": 1 if first is None else first.shape[1 : obj.ndim].numel()}

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        if not 0 <= saved.info["capacity"] - obj.max_size < saved.info["in_a_row"]:
            yield f"stored a storage for {saved.info['capacity']} items, but the target's is for {obj.max_size}"

    def done(self, obj: Any) -> None:
        vars(obj).update(_storage_keys=None, _total_shape_value=None)


class MappedRows(Rows):
    """Its files are made first, so that the rows are read straight into them."""

    def info(self, obj: Any) -> Any:
        tensors = rows.tensors_of(obj).items()
        columns = [[list(key), dtype_name(tensor.dtype), list(tensor.shape[1:])] for key, tensor in tensors]
        return super().info(obj) | {"columns": columns}

    def extra(self, obj: Any) -> Extra:
        return {".".join(key): tensor for key, tensor in rows.tensors_of(obj).items()}

    def needs_preparing(self, obj: Any, saved: Saved) -> bool:
        return not obj.initialized and bool(saved.info["columns"])

    def prepare(self, obj: Any, saved: Saved) -> None:
        columns = saved.info["columns"]
        row = {tuple(key): torch.zeros(shape, dtype=torch_dtype(dtype)) for key, dtype, shape in columns}
        _, _, shape = columns[0]
        may_exist, obj.existsok = obj.existsok, True  # a killed process leaves its files behind
        obj._init(TensorDict(row, shape[: obj.ndim - 1]))
        obj.existsok = may_exist


class Priorities(Adapter):
    """A prioritized sampler's tree, which is native. Its inner nodes follow from its leaves."""

    kind = "torchrl.SegmentTree"
    when_registered = "never"
    holds_weights = False

    def info(self, obj: Any) -> Any:
        return len(obj)

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        if saved.info != len(obj):
            yield f"stored {saved.info} priorities, but the target has {len(obj)}"

    def get(self, obj: Any) -> Any:
        (leaves,) = obj.__getstate__()
        return leaves

    def set(self, obj: Any, state: Any) -> None:
        leaves = torch.as_tensor(state)
        obj.update(torch.arange(len(leaves), device=leaves.device), leaves)
