"""Which places a rank cannot take from the checkpoint: another rank's own, and those that follow the ranks' number."""

from collections.abc import Iterable

from rlstash.tree import digests
from rlstash.tree.regrouping import signs
from rlstash.tree.regrouping.kinds import Kinds
from rlstash.tree.regrouping.places import Link, Place, outermost
from rlstash.tree.targets import ABSENT, entries_of, is_blank


def fresh_digests(kinds: Kinds) -> dict[str, bytes]:
    """Return by key a digest of the target's value, to compare with another rank's."""
    known = _own_envs_and_buffers(kinds) | kinds.whole
    found = {}
    for place in kinds.outside(inner for holder in known for inner in holder.inner):
        if place.links or place in known or place in kinds.models or place.target is ABSENT:
            found[place.key] = type(place.target).__name__.encode()
        else:
            found[place.key] = digests.digest(place.target).value
    return found


def guess(kinds: Kinds, built_otherwise: set[Place]) -> set[Place]:
    """Return what would differ between ranks, for a checkpoint that has only one.

    Args:
        built_otherwise: the places at which the new ranks' targets differ.
    """
    own = kinds.envs | kinds.buffers
    for place in kinds.all:
        if place not in kinds.with_models and (signs.is_of_episode(place) or signs.came_later(place)):
            own.add(place)
        rows = signs.most_rows(place.inner)
        if rows and kinds.row_counters(place, rows):
            own.update(inner for inner in place.inner if signs.rows(inner) == rows)
    own = {place for place in own - kinds.trained if not kinds.is_global(place)}
    # The policy was trained with these, whatever each rank's first observations have made of its own.
    statistics = {inner for place in filter(signs.is_normalizer, kinds.all) for inner in place.inner}
    return (own | built_otherwise) - statistics


def with_episodes(kinds: Kinds, places: set[Place]) -> set[Place]:
    """If these restart an env, add what the script keeps of its episode, although that was alike on all ranks."""
    if kinds.envs.isdisjoint(kinds.leading_to(places - kinds.trained, stop_at=kinds.with_models)):
        return places
    holders = kinds.with_models | {kinds.root}
    loose = {place for place in kinds.all if place.holder in holders} - kinds.with_models
    return places.union(filter(signs.is_of_episode, loose))


def _own_envs_and_buffers(kinds: Kinds) -> set[Place]:
    return {place for place in kinds.envs | kinds.buffers if not kinds.is_global(place)}


# What follows the number of ranks.


def reshaped(kinds: Kinds, scaling: signs.Scaling, is_built_as_before: bool) -> set[Place]:
    """Return the places whose shapes do. Weights must fit, or the restore raises.

    If the script builds all shapes as before, another shape is training's doing, as with a population that grows.
    """
    places = kinds.envs if is_built_as_before else _outside_weights(kinds)
    return with_episodes(kinds, set(filter(scaling.changed_shape, places)))


def resized(kinds: Kinds, scaling: signs.Scaling) -> list[Link]:
    """Return the settings that do, such as a `world_size` or a `batch_size`."""
    links = [link for place in _outside_weights(kinds) for link in place.links]
    return [link for link in links if scaling.changed_setting(link.place)]


def _outside_weights(kinds: Kinds) -> list[Place]:
    return kinds.outside(place for place in kinds.whole if not signs.is_sharded(place))


# Paths for the warning.


def differing_models(kinds: Kinds, own: set[Place]) -> list[str]:
    """Return what comes back although it differed between ranks."""
    paths = []
    for place in kinds.all:
        comes_back = place in kinds.trained or (place is kinds.root and not place.links)
        differs = place in own or (place in kinds.whole and not own.isdisjoint(place.below()))
        if comes_back and differs and not is_blank(place.target):
            paths.append(place.path)
    return outermost(paths)


def generators_beside(kinds: Kinds, left: list[Link]) -> list[str]:
    """Return the generators that come back if these are left, unless the ranks hold them together."""
    places = kinds.outside(link.place for link in left)
    return outermost([place.path for place in places if signs.is_generator(place) and not kinds.is_global(place)])


def not_stored(kinds: Kinds, keys: Iterable[str]) -> list[str]:
    """Return what the target or other ranks have, at the root or beside a model, and the stored state has not."""
    keys = [*keys, *map(format, entries_of(kinds.root.target) or ())]
    known = {place.key for place in kinds.all} | {link.name for link in kinds.root.links}
    holders = {place.key for place in kinds.with_models - kinds.whole} | {""}
    return [key.replace("~", "") for key in keys if key not in known and key.rpartition("/")[0] in holders]
