"""Changing a stored state, so that a restore leaves some of the target's values as they are."""

from collections.abc import Collection, Iterable
from typing import Any

from rlstash.tree.fresh import FreshState
from rlstash.tree.nodes import SCALARS, KeptNode, LeftOutNode, MapNode, ObjectNode, SequenceNode, has_tag
from rlstash.tree.regrouping.places import Link, Place, Places
from rlstash.tree.targets import ABSENT, entries_of, is_blank


def leave(links: Iterable[Link], unbound: Collection[str] = ()) -> list[str]:
    """Return the paths at which the stored value comes back all the same, since the script has built none there.

    Args:
        unbound: the root's entries that stand for variables with no value yet.
    """
    copied = []
    for link in links:
        if link.path in unbound:
            copied.append(link.path)
        elif _would_be_a_hole(link):
            copied.append(_nearest_built(link.holder).path)
        elif not link.place.is_as_built():  # an adapter's check may ask for it
            link.slot.put(KeptNode("kept"))
    return copied


def _would_be_a_hole(link: Link) -> bool:
    holder = link.holder
    return link.place.target is ABSENT and (is_blank(holder.target) or isinstance(holder.node, SequenceNode))


def _nearest_built(place: Place) -> Place:
    while place.target is ABSENT and place.holder:
        place = place.holder
    return place


def fit_to_new_rank(places: Places, fresh: FreshState) -> None:
    """Call it last. Ranks may differ in their root's keys, and in the parts that training left unchanged."""
    for place in places.all:
        if isinstance(place.node, ObjectNode):
            _forget_unchanged(places, place.node, place.target, fresh)
    root = places.root
    entries = entries_of(root.target)
    if entries is None or not isinstance(root.node, MapNode) or not SCALARS.issuperset(map(type, root.node.keys)):
        return
    _, _, values, keys, *_ = _stored(places, root.encoded)
    fitted = {key: value for key, value in zip(keys, values, strict=True) if key in entries}
    fitted |= {key: KeptNode("kept") for key in entries if key not in fitted}
    keys[:] = fitted
    values[:] = fitted.values()


def _forget_unchanged(places: Places, node: ObjectNode, target: object, fresh: FreshState) -> None:
    if isinstance(left_out := places.graph.read(node.left_out), LeftOutNode):
        _, _, unchanged, *_ = _stored(places, node.left_out)
        for name, digest in left_out.unchanged.items():
            if fresh.baseline.first_digest(target, name) != digest:
                del unchanged[name]


def _stored(places: Places, encoded: Any) -> Any:
    return places.structure["shared"][encoded[1]] if has_tag(encoded, "shared") else encoded
