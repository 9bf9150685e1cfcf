"""What stays as the script built it, along with the places that a rank cannot take.

Such a place takes with it all that goes with it: a buffer's counter, an env's clock. So the largest thing around it
starts afresh, short of the root and of whatever holds a model.
"""

from collections.abc import Collection
from typing import NamedTuple

from rlstash.tree.nodes import ObjectNode
from rlstash.tree.regrouping import signs
from rlstash.tree.regrouping.kinds import Kinds
from rlstash.tree.regrouping.places import Link, Place, outermost
from rlstash.tree.targets import is_blank


class Afresh(NamedTuple):
    links: list[Link]
    paths: list[str]  # for a warning


def afresh(kinds: Kinds, own: set[Place], misfits: Collection[Place] = (), shared: Collection[Place] = ()) -> Afresh:
    """Return what is left, if `own` and `misfits` cannot come back, and the `shared` arrays must."""
    lacking = {place for place in own if place in kinds.with_models and is_blank(place.target)}  # as on rank 0 only
    never = lacking.union(misfits)
    if kinds.root in never:
        return Afresh([], [])  # the restore says what does not fit
    with_own = kinds.leading_to((own - kinds.trained) | never, stop_at=kinds.whole)
    opened = {place for place in _opened(kinds, with_own) - never if not is_blank(place.target)}

    links = []
    visited = [kinds.root]
    seen = set(visited)
    for holder in visited:  # grows as it goes
        left = [link for link in holder.links if link.place in with_own and link.place not in opened]
        links += left + _rest_of_buffer(kinds, holder, left)
        for link in holder.links:
            if link.place in opened and link.place not in seen:
                seen.add(link.place)
                visited.append(link.place)

    restored = {link.place for holder in visited for link in holder.links} - {link.place for link in links}
    wanted = _wanted_anywhere(kinds, with_own).union(shared) - restored - never
    named = [link for link in links if link.place not in shared or link.place in never]
    return Afresh(_around(kinds, links, wanted, never), _paths(named, with_own))


def _opened(kinds: Kinds, with_own: set[Place]) -> set[Place]:
    """Return the places of which some parts come back, and others not."""
    opened = with_own & kinds.with_models
    opened.update(place for place in with_own if place.node in kinds.places.changed_settings)
    with_weights = _with_bare_weights(kinds, with_own)
    for place in reversed(kinds.all):
        if place not in with_own or place in kinds.envs or place in kinds.buffers:
            continue
        has_progress = any(inner not in with_own and signs.is_progress(inner) for inner in place.inner)
        if has_progress or place in with_weights or _only_draws(place, with_own) or opened.intersection(place.inner):
            opened.add(place)
    return opened


def _with_bare_weights(kinds: Kinds, with_own: set[Place]) -> set[Place]:
    """Return the holders of floats that all ranks have alike, unless those may be a column of a rank's own rows."""
    found = set()
    common_rows: dict[Place, set[int | None]] = {}
    own_rows: dict[Place, set[int | None]] = {}
    for place in reversed(kinds.all):
        common = common_rows[place] = set()
        own = own_rows[place] = set()
        if place in kinds.envs or place in kinds.buffers or not signs.may_hold_weights(place):
            continue
        if place in with_own:
            own.add(signs.rows(place))
        elif signs.is_float_array(place):
            common.add(signs.rows(place))
        for inner in place.inner:
            common |= common_rows.pop(inner)
            own |= own_rows.pop(inner)
        is_an_agent = common and not kinds.envs.isdisjoint(place.inner)
        if is_an_agent or (common - own and not kinds.trained):  # else the weights are known to lie elsewhere
            found.add(place)
    return found


def _only_draws(holder: Place, with_own: set[Place]) -> bool:
    """Say whether only its generators are a rank's own, as in an agent that explores. Those take nothing with them."""
    own = [link.place for link in holder.links if link.place in with_own]
    return 0 < len(own) < len(holder.links) and all(map(signs.is_generator, own)) and not signs.is_generator(holder)


def _rest_of_buffer(kinds: Kinds, holder: Place, left: list[Link]) -> list[Link]:
    """If these are a buffer that lies loose in the holder, return its counters and its other columns."""
    tables = [link.place for link in left if not isinstance(link.place.node, ObjectNode)]
    rows = signs.most_rows(each for table in tables for each in (table, *table.inner))
    counters = kinds.row_counters(holder, rows) if rows else []
    if not counters:
        return []
    columns = [link for link in holder.links if signs.rows(link.place) == rows and link.place not in kinds.trained]
    return [link for link in counters + columns if link not in left]


def _wanted_anywhere(kinds: Kinds, with_own: set[Place]) -> set[Place]:
    """Return what comes back even out of an env that starts afresh."""
    normalizers = set(filter(signs.is_normalizer, kinds.all)) - with_own
    return {place for place in kinds.trained | normalizers if not is_blank(place.target)}


def _around(kinds: Kinds, links: list[Link], wanted: set[Place], never: set[Place]) -> list[Link]:
    """Replace each link that leads to a wanted place with those beside the way there."""
    on_the_way: set[Place] = set()
    for place in reversed(kinds.all[1:]):
        if place not in never and (place in wanted or not on_the_way.isdisjoint(place.inner)):
            on_the_way.add(place)
    found = []
    todo = list(links)
    for link in todo:  # grows as it goes
        place = link.place
        if place not in on_the_way or link.holder is not place.holder:
            found.append(link)
        elif place not in wanted:
            on_the_way.remove(place)  # a second link to it leaves the target's own, which this one fills
            todo += place.links
    return found


def _paths(links: list[Link], with_own: set[Place]) -> list[str]:
    """Name each place once. A normalizer is named even inside an env, since the policy depends on it."""
    first_paths: dict[Place, str] = {}
    for link in links:
        if not link.place.is_as_built():
            first_paths.setdefault(link.place, link.path)
    paths = outermost(list(first_paths.values()))
    for place in first_paths:  # a vector env may have hundreds, and the first tells enough
        paths += [each.path for each in place.below() if each in with_own and signs.is_normalizer(each)][:1]
    return paths
