"""Which of a stored state's places a rank leaves as its script built them.

A value that is one rank's own takes with it all that goes with it: a buffer's counter, an env's clock. So the largest
thing around it starts afresh, short of the root and of whatever holds a model.
"""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from rlstash.tree import digests
from rlstash.tree.fresh import FreshState
from rlstash.tree.nodes import SCALARS, KeptNode, LeftOutNode, MapNode, ObjectNode, SequenceNode, distrust, has_tag
from rlstash.tree.regrouping import signs
from rlstash.tree.regrouping.places import Link, Place, Places
from rlstash.tree.targets import ABSENT, entries_of, is_blank


class Afresh(NamedTuple):
    """What stays as the script built it."""

    links: list[Link]
    paths: list[str]  # for a warning


class Choice:
    """It answers for one stored state and one target."""

    def __init__(self, structure: Any, target: Any) -> None:
        with distrust():  # and no further: a resume sets aside what it takes for damaged
            self.places = places = Places(structure)
        places.find_targets(target)
        self._all = places.all
        self._holders: dict[Place, list[Place]] = {place: [] for place in places.all}
        for place in places.all:
            for link in place.links:
                self._holders[link.place].append(place)

        optimizers = set(filter(signs.is_optimizer, places.all))
        trainers = {holder for place in optimizers for holder in self._holders[place]}
        for place in reversed(places.all):
            if place in trainers and place.holder:
                trainers.add(place.holder)
        others = [place for place in places.all[1:] if place not in trainers and place not in optimizers]
        self._envs = set(filter(signs.is_env, others))
        self._models = {place for place in places.all if signs.is_model(place)} - self._envs
        self._buffers = set(filter(signs.is_buffer, others)) - self._models
        self._whole = optimizers | set(filter(signs.is_weights, others)) - self._models  # they come back as they are
        self._trained = self._whole | self._models
        self._with_models = self._spread(self._trained, stop_at=self._envs | self._buffers)
        self._global = signs.global_arrays(places.all)
        self._local = {place for place in self._envs | self._buffers if not self._is_global(place)}

    def _spread(self, start: Iterable[Place], stop_at: Collection[Place]) -> set[Place]:
        """Return these places, and all that lead to them."""
        found = set(start)
        todo = list(found)
        while todo:
            for holder in self._holders[todo.pop()]:
                if holder not in found and holder not in stop_at:
                    found.add(holder)
                    todo.append(holder)
        return found

    # Which places are one rank's own.

    def with_keys(self, keys: Collection[str]) -> set[Place]:
        return {place for place in self._all if place.key in keys}

    def fresh_digests(self) -> dict[str, bytes]:
        """Return by key a digest of the target's value, to compare with another rank's."""
        found = {}
        passed = self._local | self._whole
        for place in self._all:
            if place.holder in passed:
                passed.add(place)
            elif place.links or place in passed or place in self._models or place.target is ABSENT:
                found[place.key] = type(place.target).__name__.encode()
            else:
                found[place.key] = digests.digest(place.target).value
        return found

    def likely_own(self, built_otherwise: set[Place]) -> set[Place]:
        """Return what would differ between ranks, for a checkpoint that has only one.

        Args:
            built_otherwise: the places at which the new ranks' targets differ.
        """
        own = set(self._local)
        for place in self._all:
            if place not in self._with_models and (signs.is_of_episode(place) or signs.came_later(place)):
                own.add(place)
            rows = max(filter(None, map(signs.rows, place.inner)), default=0)
            if rows and self._row_counters(place, rows):
                own.update(inner for inner in place.inner if signs.rows(inner) == rows)
        own = {place for place in own - self._trained if not self._is_global(place)}
        # The policy was trained with these, whatever each rank's first observations have made of its own.
        statistics = {inner for place in filter(signs.is_normalizer, self._all) for inner in place.inner}
        return (own | built_otherwise) - statistics

    def _is_global(self, place: Place) -> bool:
        """Say whether it has arrays, and each of them lies on all ranks."""
        arrays = [each for each in (place, *place.below()) if each.array is not None]
        return bool(arrays) and self._global.issuperset(arrays)

    def reshaped(self, scaling: signs.Scaling, is_built_as_before: bool) -> set[Place]:
        """Return the places whose shapes follow the number of ranks. Weights must fit, or the restore raises.

        If the script builds all shapes as before, another shape is training's doing, as with a population that grows.
        """
        places = self._envs if is_built_as_before else self._outside_weights()
        return self._with_episodes(set(filter(scaling.changed_shape, places)))

    def _with_episodes(self, places: set[Place]) -> set[Place]:
        """If these restart an env, add what the script keeps of its episode, although that was alike on all ranks."""
        if self._envs.isdisjoint(self._spread(places - self._trained, stop_at=self._with_models)):
            return places
        holders = self._with_models | {self.places.root}
        loose = {place for place in self._all if place.holder in holders} - self._with_models
        return places.union(filter(signs.is_of_episode, loose))

    def resized(self, scaling: signs.Scaling) -> list[Link]:
        """Return the settings that follow the number of ranks, such as a `world_size` or a `batch_size`."""
        links = [link for place in self._outside_weights() for link in place.links]
        return [link for link in links if scaling.changed_setting(link.place)]

    def _outside_weights(self) -> list[Place]:
        passed = {place for place in self._whole if not signs.is_sharded(place)}
        for place in self._all:
            if place.holder in passed:
                passed.add(place)
        return [place for place in self._all if place not in passed]

    def _row_counters(self, holder: Place, rows: int) -> list[Link]:
        beside_model = holder is self.places.root or holder in self._with_models
        return [link for link in holder.links if signs.counts_rows(link.place, rows, beside_model)]

    # What starts afresh with them.

    def afresh_on_new_rank(self, own: set[Place], misfits: Collection[Place]) -> Afresh:
        """The other ranks restore their replicas of an array, so this one must too, whatever lies around it."""
        shared = self._global - own
        return self.afresh(self._with_episodes(own) - shared, misfits, shared)

    def afresh(self, own: set[Place], misfits: Collection[Place] = (), shared: Collection[Place] = ()) -> Afresh:
        """Return what stays as the script built it, if these places cannot come back, and the `shared` ones must."""
        lacking = {place for place in own if place in self._with_models and is_blank(place.target)}  # as on rank 0 only
        never = lacking.union(misfits)
        with_own = self._spread((own - self._trained) | never, stop_at=self._whole)
        opened = {place for place in self._opened(with_own) - never if not is_blank(place.target)}
        if self.places.root in never:
            return Afresh([], [])  # the restore says what does not fit

        links = []
        visited = [self.places.root]
        seen = set(visited)
        for holder in visited:  # grows as it goes
            left = [link for link in holder.links if link.place in with_own and link.place not in opened]
            links += left + self._rest_of_buffer(holder, left)
            for link in holder.links:
                if link.place in opened and link.place not in seen:
                    seen.add(link.place)
                    visited.append(link.place)

        restored = {link.place for holder in visited for link in holder.links} - {link.place for link in links}
        wanted = {place for place in self._all if self._is_wanted_anywhere(place, with_own)}.union(shared)
        named = [link for link in links if link.place not in shared or link.place in never]
        return Afresh(self._around(links, wanted - restored - never, never), _paths(named, with_own))

    def paths_it_lacks(self, keys: Iterable[str]) -> list[str]:
        """Return what the target or other ranks have, at the root or beside a model, and the stored state has not."""
        keys = [*keys, *map(format, entries_of(self.places.root.target) or ())]
        known = {place.key for place in self._all} | {link.name for link in self.places.root.links}
        holders = {place.key for place in self._with_models - self._whole} | {""}
        return [key.replace("~", "") for key in keys if key not in known and key.rpartition("/")[0] in holders]

    def _opened(self, with_own: set[Place]) -> set[Place]:
        """Return the places of which some parts come back, and others not."""
        opened = with_own & self._with_models
        opened.update(place for place in with_own if place.node in self.places.changed_settings)
        with_weights = self._with_bare_weights(with_own)
        for place in reversed(self._all):
            if place not in with_own or place in self._envs or place in self._buffers:
                continue
            has_progress = any(inner not in with_own and signs.is_progress(inner) for inner in place.inner)
            if has_progress or place in with_weights or _only_draws(place, with_own) or opened & set(place.inner):
                opened.add(place)
        return opened

    def _with_bare_weights(self, with_own: set[Place]) -> set[Place]:
        """Return the holders of floats that all ranks have alike, unless those may be a column of a rank's own rows."""
        found = set()
        common_rows: dict[Place, set[int | None]] = {}
        own_rows: dict[Place, set[int | None]] = {}
        for place in reversed(self._all):
            common = common_rows[place] = set()
            own = own_rows[place] = set()
            if place in self._envs or place in self._buffers or not signs.may_hold_weights(place):
                continue
            if place in with_own:
                own.add(signs.rows(place))
            elif signs.is_float_array(place):
                common.add(signs.rows(place))
            for inner in place.inner:
                common |= common_rows.pop(inner)
                own |= own_rows.pop(inner)
            is_an_agent = common and not self._envs.isdisjoint(place.inner)
            if is_an_agent or (common - own and not self._trained):  # else the weights are known to lie elsewhere
                found.add(place)
        return found

    def _rest_of_buffer(self, holder: Place, left: list[Link]) -> list[Link]:
        """If these are a buffer that lies loose in the holder, return its counters and its other columns."""
        tables = [link.place for link in left if not isinstance(link.place.node, ObjectNode)]
        arrays = [each for table in tables for each in (table, *table.inner)]
        rows = max(filter(None, map(signs.rows, arrays)), default=0)
        counters = self._row_counters(holder, rows) if rows else []
        if not counters:
            return []
        columns = [link for link in holder.links if signs.rows(link.place) == rows and link.place not in self._trained]
        return [link for link in counters + columns if link not in left]

    def _is_wanted_anywhere(self, place: Place, with_own: set[Place]) -> bool:
        """Say whether it comes back even out of an env that starts afresh."""
        if is_blank(place.target):
            return False
        return place in self._trained or (signs.is_normalizer(place) and place not in with_own)

    def _around(self, links: list[Link], wanted: set[Place], never: set[Place]) -> list[Link]:
        """Replace each link that leads to a wanted place with those beside the way there."""
        on_the_way: set[Place] = set()
        for place in reversed(self._all[1:]):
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

    def differing_models(self, own: set[Place]) -> list[str]:
        """Return the paths of what comes back although it differed between ranks."""
        root = self.places.root
        whole = [place for place in self._all if place in self._trained or (place is root and not root.links)]
        return _outermost([place.path for place in whole if not is_blank(place.target) and self._differs(place, own)])

    def generators_beside(self, left: Afresh) -> list[str]:
        """Return the paths of the generators that come back, unless all ranks hold them together."""
        afresh = {link.place for link in left.links}
        passed = set(afresh)
        found = []
        for place in self._all:
            if place in afresh or place.holder in passed:
                passed.add(place)
            elif signs.is_generator(place) and not self._is_global(place):
                found.append(place.path)
        return _outermost(found)

    def _differs(self, place: Place, own: set[Place]) -> bool:
        return place in own or (place in self._whole and not own.isdisjoint(place.below()))

    # Changing the stored state, so that a restore does as was chosen.

    def leave(self, links: Iterable[Link]) -> None:
        for link in links:
            if not _is_as_built(link.place):  # an adapter's check may ask for it
                link.slot.put(KeptNode("kept"))

    def fit_to_new_rank(self, fresh: FreshState) -> None:
        """Call it last. Ranks may differ in their root's keys, and in the parts that training left unchanged."""
        for place in self._all:
            if isinstance(place.node, ObjectNode):
                self._forget_unchanged(place, place.node, fresh)
        root = self.places.root
        entries = entries_of(root.target)
        if entries is None or not isinstance(root.node, MapNode) or not SCALARS.issuperset(map(type, root.node.keys)):
            return
        _, _, values, keys, *_ = self._stored(root.encoded)
        fitted = {key: value for key, value in zip(keys, values, strict=True) if key in entries}
        fitted |= {key: KeptNode("kept") for key in entries if key not in fitted}
        keys[:] = fitted
        values[:] = fitted.values()

    def _forget_unchanged(self, place: Place, node: ObjectNode, fresh: FreshState) -> None:
        if isinstance(left_out := self.places.graph.read(node.left_out), LeftOutNode):
            _, _, unchanged, *_ = self._stored(node.left_out)
            for name, digest in left_out.unchanged.items():
                if fresh.baseline.first_digest(place.target, name) != digest:
                    del unchanged[name]

    def _stored(self, encoded: Any) -> Any:
        return self.places.structure["shared"][encoded[1]] if has_tag(encoded, "shared") else encoded


def _only_draws(holder: Place, with_own: set[Place]) -> bool:
    """Say whether only its generators are a rank's own, as in an agent that explores. Those take nothing with them."""
    own = [link.place for link in holder.links if link.place in with_own]
    return 0 < len(own) < len(holder.links) and all(map(signs.is_generator, own)) and not signs.is_generator(holder)


def without_values(links: list[Link], unbound: Collection[str]) -> dict[Link, str]:
    """Return those that cannot be left, since the script has built nothing there, each with a path for a warning.

    Args:
        unbound: the root's entries that stand for variables with no value yet.
    """
    found = {}
    for link in links:
        holder = link.holder
        if link.path in unbound:
            found[link] = link.path
        elif link.place.target is ABSENT and (is_blank(holder.target) or isinstance(holder.node, SequenceNode)):
            while holder.target is ABSENT and holder.holder:
                holder = holder.holder
            found[link] = holder.path
    return found


def _is_as_built(place: Place) -> bool:
    return place.node is None and type(place.target) is type(place.encoded) and place.target == place.encoded


def _paths(links: list[Link], with_own: set[Place]) -> list[str]:
    """Name each place once. A normalizer is named even inside an env, since the policy depends on it."""
    first_paths: dict[Place, str] = {}
    for link in links:
        if not _is_as_built(link.place):
            first_paths.setdefault(link.place, link.path)
    paths = _outermost(list(first_paths.values()))
    for place in first_paths:  # a vector env may have hundreds, and the first tells enough
        paths += [each.path for each in place.below() if each in with_own and signs.is_normalizer(each)][:1]
    return paths


def _outermost(paths: list[str]) -> list[str]:
    holders = set(paths)
    return [path for path in paths if not lies_in(path, holders)]


def lies_in(path: str, holders: Collection[str]) -> bool:
    return any(path[:index] in holders for index, letter in enumerate(path) if letter == "/")
