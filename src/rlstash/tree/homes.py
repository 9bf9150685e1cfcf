"""Which device a restored array goes to.

An array of the target stays where it is, and a new one goes where it was saved. This file has the exceptions.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.nodes import join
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


def _lies_elsewhere(offer: Offer, place: Place) -> bool:
    return offer.adapter.kind == place.flags["kind"] and _device_of(offer.array) != place.flags.get("device")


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
        path = place.path
        while path and path not in owners:
            path, _, _ = path.rpartition("/")
        saved_on = place.flags["device"]
        device = _device_of(owners[path]) if path else moves.get(saved_on, saved_on)
        place.flags = place.flags | {"device": device or "cpu"}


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
