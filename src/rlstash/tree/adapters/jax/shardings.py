"""How an array is laid over devices: as flags, and as the boxes that this process holds.

`jit` chooses the sharding of what it returns, so a trained array often lies otherwise than the fresh one. Sums depend
on that, so a save records it.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rlstash.tree.nodes import Flags

FLAGS = "mesh", "spec", "memory"
UNNAMED = "unnamed"  # the "mesh" of several devices whose sharding cannot be made again


class Box(NamedTuple):
    start: tuple[int, ...]
    shape: tuple[int, ...]
    device: Any  # one of this process's that holds it
    twin: int | None  # the lowest process that holds it, if several do


def chosen(array: Any) -> Any:
    """Return the sharding of an array that was put somewhere on purpose, and else None."""
    if isinstance(array, jax.ShapeDtypeStruct):
        is_abstract = isinstance(array.sharding, NamedSharding) and not isinstance(array.sharding.mesh, Mesh)
        return None if is_abstract else array.sharding
    if isinstance(array, jax.core.Tracer) or not getattr(array, "_committed", False):
        return None
    return array.sharding


@functools.lru_cache(maxsize=256)
def described(sharding: Any) -> Flags:
    """Return its flags, which must not be changed."""
    if not isinstance(sharding, NamedSharding) or any(type(name) is not str for name in sharding.mesh.axis_names):
        return {"mesh": UNNAMED} if sharding is not None and len(sharding.device_set) > 1 else {}
    flags: Flags = {
        "mesh": _described_mesh(sharding.mesh),
        "spec": [list(axes) if isinstance(axes, tuple) else axes for axes in sharding.spec],
    }
    if sharding.memory_kind != NamedSharding(sharding.mesh, PartitionSpec()).memory_kind:
        flags["memory"] = sharding.memory_kind
    return flags


def _described_mesh(mesh: Any) -> dict[str, Any]:
    description = {"names": list(mesh.axis_names), "shape": list(mesh.devices.shape), "job": _job(mesh.devices.flat[0])}
    devices = list(mesh.devices.flat)
    if devices != jax.devices():
        description["ids"] = [device.id for device in devices]
    if isinstance(types := getattr(mesh, "axis_types", None), tuple):  # from 0.6
        description["types"] = [each.name for each in types]
    return description


def _job(device: Any) -> list[Any]:
    return [device.platform, jax.process_count(), jax.device_count(device.platform)]


@functools.lru_cache(maxsize=256)
def text_of(sharding: Any) -> str | None:
    return str(flags) if (flags := described(sharding)) else None


def is_as_saved(sharding: Any, flags: Flags) -> bool:
    return flags.get("mesh") == UNNAMED or described(sharding) == {name: flags[name] for name in FLAGS if name in flags}


def as_saved(flags: Flags, shape: tuple[int, ...]) -> Any:
    """Return the saved sharding, or None unless this job has the same devices, and this process one of the mesh's."""
    saved = flags.get("mesh")
    if not isinstance(saved, dict) or saved["job"] != _job(jax.devices()[0]):
        return None
    by_id = {device.id: device for device in jax.devices()}
    devices = [by_id.get(number) for number in saved.get("ids", by_id)]
    if None in devices:
        return None
    options = {}
    if "types" in saved and hasattr(jax.sharding, "AxisType"):
        options["axis_types"] = tuple(jax.sharding.AxisType[name] for name in saved["types"])
    mesh = Mesh(np.array(devices).reshape(saved["shape"]), tuple(saved["names"]), **options)
    is_another_ranks = not mesh.local_devices and len({device.process_index for device in mesh.devices.flat}) == 1
    return None if is_another_ranks else _on_mesh(mesh, flags, shape)


def like(relative: Any, flags: Flags, shape: tuple[int, ...]) -> Any:
    """Return a sharding that can be used in one computation with another array's, or None."""
    is_named = isinstance(relative, NamedSharding) and "spec" in flags
    return _on_mesh(relative.mesh, flags, shape) if is_named else None


def _on_mesh(mesh: Any, flags: Flags, shape: tuple[int, ...]) -> Any:
    """Return the saved way of cutting, on this mesh. An axis that it cannot cut so stays whole."""
    spec = []
    for axes, length in zip(flags.get("spec", ()), shape, strict=False):
        names = [axes] if isinstance(axes, str) else axes or []
        fits = set(names) <= set(mesh.shape) and length % math.prod(mesh.shape[name] for name in names) == 0
        spec.append(None if not fits else tuple(axes) if isinstance(axes, list) else axes)
    memory = flags.get("memory")
    has_memory = memory and memory in [each.kind for each in jax.local_devices()[0].addressable_memories()]
    return NamedSharding(mesh, PartitionSpec(*spec), memory_kind=memory if has_memory else None)


def is_whole_here(sharding: Any) -> bool:
    """Say whether the array is this process's own, or one that is replicated over all processes."""
    if sharding is None or sharding.is_fully_addressable:
        return True
    return bool(sharding.is_fully_replicated) and not group(sharding)


@functools.lru_cache(maxsize=256)
def group(sharding: Any) -> str:
    """Name the processes that hold the array, unless all do."""
    processes = sorted({device.process_index for device in sharding.device_set})
    return "" if len(processes) == jax.process_count() else str(processes)


@functools.lru_cache(maxsize=4096)
def local_boxes(sharding: Any, shape: tuple[int, ...]) -> list[Box]:
    """Return each box that this process holds, once."""
    holders: dict[tuple[int, ...], list[Any]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        holders.setdefault(corner(index), []).append(device)
    boxes = []
    for start, devices in sorted(holders.items()):
        processes = {device.process_index for device in devices}
        if local := [device for device in devices if device in sharding.addressable_devices]:
            boxes.append(
                Box(start, sharding.shard_shape(shape), local[0], min(processes) if len(processes) > 1 else None)
            )
    return boxes


def corner(index: tuple[slice, ...]) -> tuple[int, ...]:
    return tuple(axis.start or 0 for axis in index)
