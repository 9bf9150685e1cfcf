"""A stored state's places, sorted into what training shares and what each rank has for itself."""

from collections.abc import Collection, Iterable
from typing import Any

from rlstash.tree.nodes import distrust
from rlstash.tree.regrouping import signs
from rlstash.tree.regrouping.places import Link, Place, Places


class Kinds:
    """It answers for one stored state and one target.

    Attributes:
        whole: optimizers and bare weights, which come back as they are.
        trained: those, and the models, which may hold other things beside their weights.
        with_models: all that is trained or leads to something trained, but not through an env or a buffer.
        global_arrays: those that the ranks hold together.
    """

    def __init__(self, structure: Any, target: Any) -> None:
        with distrust():  # and no further: a resume sets aside what it takes for damaged
            self.places = Places(structure)
        self.places.find_targets(target)
        self.all = self.places.all
        self.root = self.places.root
        self._holders: dict[Place, list[Place]] = {place: [] for place in self.all}
        for place in self.all:
            for link in place.links:
                self._holders[link.place].append(place)

        optimizers = set(filter(signs.is_optimizer, self.all))
        trainers = {holder for place in optimizers for holder in self._holders[place]}
        for place in reversed(self.all):
            if place in trainers and place.holder:
                trainers.add(place.holder)
        others = [place for place in self.all[1:] if place not in trainers and place not in optimizers]
        self.envs = set(filter(signs.is_env, others))
        self.models = set(filter(signs.is_model, self.all)) - self.envs
        self.buffers = set(filter(signs.is_buffer, others)) - self.models
        self.whole = optimizers | set(filter(signs.is_weights, others)) - self.models
        self.trained = self.whole | self.models
        self.with_models = self.leading_to(self.trained, stop_at=self.envs | self.buffers)
        self.global_arrays = signs.global_arrays(self.all)

    def leading_to(self, places: Iterable[Place], stop_at: Collection[Place]) -> set[Place]:
        """Return these places, and all that lead to them."""
        found = set(places)
        todo = list(found)
        while todo:
            for holder in self._holders[todo.pop()]:
                if holder not in found and holder not in stop_at:
                    found.add(holder)
                    todo.append(holder)
        return found

    def outside(self, places: Iterable[Place]) -> list[Place]:
        """Return all that are none of these places, and lie in none."""
        inside = set(places)
        for place in self.all:
            if place.holder in inside:
                inside.add(place)
        return [place for place in self.all if place not in inside]

    def is_global(self, place: Place) -> bool:
        """Say whether it has arrays, and the ranks hold each of them together."""
        arrays = [each for each in (place, *place.below()) if each.array is not None]
        return bool(arrays) and self.global_arrays.issuperset(arrays)

    def row_counters(self, holder: Place, rows: int) -> list[Link]:
        """Return the numbers in the holder that tell how much of an array with so many rows is in use."""
        beside_model = holder is self.root or holder in self.with_models
        return [link for link in holder.links if signs.counts_rows(link.place, rows, beside_model)]
