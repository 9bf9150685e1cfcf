"""Which device a restored array goes to, and how it is sharded.

An array of the target stays where it is, and a new one goes where it was saved. This file has the exceptions.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, cast

from rlstash.tree import adapters
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.nodes import join, show
from rlstash.tree.placement import Offer, Place
from rlstash.tree.targets import adapter_of, live_adapter

Device = str | None  # None is the CPU


def drop_placeholders(places: list[Place]) -> None:
    """For a script that builds on the same devices as before: what lies elsewhere than it was saved, training moved."""
    for place in places:
        if "kind" in place.flags:
            place.offers = [offer for offer in place.offers if offer.pinned or not _lies_elsewhere(offer, place)]
            if place.model and _lies_elsewhere(place.model, place):
                place.model = None
            if place.adapter.is_sharded and place.target() is None:
                place.adapter = adapters.array_adapter_for_kind(place.flags["kind"])


def _lies_elsewhere(offer: Offer, place: Place) -> bool:
    return offer.adapter.kind == place.flags["kind"] and not offer.adapter.lies_as_saved(offer.array, place.flags)


def settle_new_arrays(
    places: list[Place], earlier: list[Place], objects: Iterable[tuple[Any, str]], same_devices: bool
) -> None:
    """Send each device array that the target lacks beside its owner, or else after the others from its device.

    Args:
        earlier: the places of earlier rounds.
        objects: the target's live objects, each with its path.
        same_devices: the script builds on the same devices as before.
    """
    new = [place for place in places if "device" in place.flags and place.target() is None]
    if not new:
        return
    owners = _owners(places, objects)
    moves = {} if same_devices else _moves([*earlier, *places])
    for place in new:
        path = _owned_at(place.path, owners)
        saved_on = place.flags["device"]
        device = _device_of(owners[path]) if path else moves.get(saved_on, saved_on)
        place.flags = place.flags | {"device": device or "cpu"}


def shard_new_arrays(places: list[Place], earlier: list[Place], objects: Iterable[tuple[Any, str]]) -> list[str]:
    """Cut each array that has no place yet as its owner is cut, or else like the others from its mesh of devices.

    Name those that come back whole for want of any such relative.
    """
    new = [place for place in places if _placed_target(place) is None]
    if not new:
        return []
    owners = _owners(places, objects)
    has_sharded_owners = any(map(_is_sharded, owners.values()))
    on_meshes = [place for place in (*earlier, *places) if "mesh" in place.flags]
    alike: dict[object, Any] = {}
    for place in on_meshes:
        if (target := _placed_target(place)) is not None:
            alike.update(dict.fromkeys(_likenesses(place), target))
    were_on_meshes = {id(place.target()) for place in on_meshes}
    notes = []
    for place in new:
        if not (has_sharded_owners or "mesh" in place.flags):
            continue
        path = _owned_at(place.path, owners)
        if path and "mesh" not in place.flags and id(owners[path]) in were_on_meshes:
            continue  # it lay on this rank alone, beside an owner that did not
        relative = owners[path] if path else next((alike[key] for key in _likenesses(place) if key in alike), None)
        if relative is None and "mesh" in place.flags and not place.adapter.immutable:
            notes.append(f"{show(place.path)} was sharded, but comes back whole: nothing in the target has its mesh")
        elif relative is not None and (not path or _is_sharded(relative)):
            pattern = _array_adapter(relative).pattern(relative, place.shape, place.flags, is_owner=bool(path))
            if pattern is not None:
                place.offers = []
                place.take_after(Offer(pattern, _array_adapter(pattern), place.path, False, False, False))
    return notes


def _likenesses(place: Place) -> list[object]:
    """Return what it may have in common with another, the most first. An average has its weight's name and shape."""
    mesh = repr(place.flags.get("mesh"))
    return [(mesh, place.shape, place.path.rpartition("/")[2]), (mesh, place.shape), mesh]


def _placed_target(place: Place) -> Any:
    target = place.target()
    is_loose = target is not None and "mesh" in place.flags and not _array_adapter(target).is_placed(target)
    return None if is_loose else target


def _is_sharded(array: object) -> bool:
    adapter = adapter_of(array)
    return isinstance(adapter, ArrayAdapter) and (adapter.is_sharded or adapter.sharded(array) is not None)


def _array_adapter(array: object) -> ArrayAdapter:
    return cast(ArrayAdapter, adapter_of(array))


def _owned_at(path: str, owners: dict[str, Any]) -> str:
    """Return the nearest path at or above this one that has an owner, or else an empty one."""
    while path and path not in owners:
        path, _, _ = path.rpartition("/")
    return path


def _owners(places: list[Place], objects: Iterable[tuple[Any, str]]) -> dict[str, Any]:
    """Return, by path, the target's array that all under that path belongs to."""
    owners = {}
    for place in places:
        if "grad" in place.flags and place.target() is not None:
            owners[join(place.path, "~grad")] = place.target()
    for obj, path in objects:
        if adapter := live_adapter(obj):
            owners.update({join(path, part): array for part, array in adapter.owners(obj).items()})
    return owners


def _moves(places: list[Place]) -> dict[str, Device]:
    """Return where the target keeps the arrays of each stored device, if that is clear."""
    found: dict[str, set[Device]] = defaultdict(set)
    for place in places:
        if "device" in place.flags and (target := place.target()) is not None:
            found[place.flags["device"]].add(_device_of(target))
    moves = {}
    for saved_on, devices in found.items():
        if len(devices) > 1:
            devices.discard(None)  # placeholders, or a buffer that was moved off the device
        if len(devices) == 1:
            moves[saved_on] = devices.pop()
    return moves


def _device_of(array: object) -> Device:
    adapter = adapter_of(array)
    return adapter.device(array) if isinstance(adapter, ArrayAdapter) else None
