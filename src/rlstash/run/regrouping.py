"""Restoring a checkpoint that another number of ranks saved, and the one warning that says what that cost."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from rlstash import tree
from rlstash.errors import InexactWarning, StateMismatch, about, warn
from rlstash.ranks.team import Team
from rlstash.readers import RunReader
from rlstash.run.config import config_changes
from rlstash.store.format import Body, read_bodies
from rlstash.text import listed
from rlstash.tree.nodes import no_gc, show
from rlstash.tree.regrouping import editing, own
from rlstash.tree.regrouping.afresh import afresh
from rlstash.tree.regrouping.kinds import Kinds
from rlstash.tree.regrouping.places import Place, Places, lies_in
from rlstash.tree.regrouping.signs import Scaling

_PATHS_SHOWN = 20

_Digests = dict[str, bytes]  # by a place's key


class _Cost(msgspec.Struct):
    """What the warning names."""

    dropped: list[str] = []  # the own values of ranks that are gone
    differing: list[str] = []  # models of which those ranks had other copies
    afresh: list[str] = []  # on new ranks
    borrowed: list[str] = []  # rank 0's own, which new ranks get all the same
    reshaped: list[str] = []  # afresh on any rank
    resized: list[str] = []
    config: list[str] = []  # changes, in words


class Regrouping:
    """One rank's part in it. All ranks call `choose`, and then restore as usual, inside `restoring`.

    Args:
        reader: of this rank's own body, or of rank 0's if it had none. `choose` edits its trees.
    """

    def __init__(self, team: Team, reader: RunReader) -> None:
        self._team = team
        self._reader = reader
        self._checkpoint = reader.stored
        self._before = reader.stored.ranks
        self._is_new = team.rank >= self._before
        self._names_dropped = team.rank == 0 and team.size < self._before
        self._cost = _Cost()

    def choose(
        self, targets: dict[str, Any], fresh: tree.FreshState, unbound: Collection[str], config: tree.Snapshot | None
    ) -> None:
        """Mark in the stored trees what this rank leaves as its script built it.

        Args:
            targets: what each tree will be restored into, by its name.
            unbound: the root's entries that stand for variables with no value yet.
        """
        with self._together("look at the state"):
            stored = self._checkpoint.body.trees
            trees = {name: Kinds(stored[name].structure, each) for name, each in targets.items() if name in stored}
            if config is not None and "config" in stored and not self._is_new:
                self._cost.config = config_changes(self._reader, config)
        keys = self._compare_ranks(trees)
        has_its_layout = fresh.known and trees["state"].places.layout == fresh.layout
        is_built_as_before = all(self._gather("compare layouts", has_its_layout, bool)[: self._before])

        with self._together("choose what to restore"):
            self._choose_state(trees["state"], keys["state"], unbound, is_built_as_before)
            if self._is_new:
                editing.fit_to_new_rank(trees["state"].places, fresh)
            if "rng" in trees:
                self._choose_generators(trees["rng"], keys["rng"])
        costs = self._gather("share what was chosen", self._cost, _Cost)
        self._cost = _Cost(*(_merged(each) for each in zip(*map(msgspec.structs.astuple, costs), strict=True)))

    @contextmanager
    def restoring(self) -> Iterator[None]:
        with self._team.together("restore"):
            try:
                yield
            except StateMismatch as error:
                error.args = (f"{error}\n{self._advice()}",)
                raise
        self._warn()

    @contextmanager
    def _together(self, doing: str) -> Iterator[None]:
        with self._team.together(doing), about(self._checkpoint.where), no_gc():
            yield

    def _gather(self, doing: str, value: Any, kind: Any) -> list[Any]:
        plain = msgspec.to_builtins(value, builtin_types=[bytes])
        return [msgspec.convert(each, kind) for each in self._team.gather(doing, plain)]

    def _compare_ranks(self, trees: dict[str, Kinds]) -> dict[str, list[str]]:
        """Return the keys of the places that differ between ranks, by the tree's name.

        Rank 0 compares what the former ranks saved. Each new rank compares its fresh state with theirs.
        """
        rank, size = self._team.rank, self._team.size
        last_former = self._before - 1
        keys: dict[str, list[str]] = {}
        digests: dict[str, _Digests] = {}
        with self._together("compare the ranks' states"):
            if rank == 0 and self._before > 1:
                bodies = read_bodies(self._checkpoint.storage, self._checkpoint.manifest.name)
                keys = {name: _saved_otherwise(bodies, name, size) for name in trees}
            if size > self._before and (rank == 0 or rank >= last_former):
                digests = {name: own.fresh_digests(kinds) for name, kinds in trees.items()}
        fresh = self._gather("share the fresh states", {} if self._is_new else digests, dict[str, _Digests])
        if self._is_new:
            for name, each in digests.items():
                keys[name] = _built_otherwise(each, fresh[0].get(name, {}), fresh[last_former].get(name, {}))
        all_keys = self._gather("share the comparison", keys, dict[str, list[str]])
        return {name: _merged(each.get(name, []) for each in all_keys) for name in trees}

    def _choose_state(self, kinds: Kinds, keys: list[str], unbound: Collection[str], is_built_as_before: bool) -> None:
        cost = self._cost
        differing = _places_at(kinds, keys)
        differing_models = own.differing_models(kinds, differing) if self._before > 1 else []
        not_stored = own.not_stored(kinds, keys)
        if self._names_dropped:
            cost.dropped += map(show, [*afresh(kinds, differing).paths, *not_stored])
            cost.differing += map(show, differing_models)

        scaling = Scaling(self._before, self._team.size)
        misfits = own.reshaped(kinds, scaling, is_built_as_before)
        links, paths = afresh(kinds, set(), misfits)
        cost.reshaped += map(show, paths)
        if self._is_new:
            if self._before == 1:
                differing = own.guess(kinds, built_otherwise=differing)
            shared = kinds.global_arrays - differing  # the other ranks restore their shares, so this one must too
            own_links, paths = afresh(kinds, own.with_episodes(kinds, differing) - shared, misfits, shared)
            links += own_links
        resized = own.resized(kinds, scaling)
        cost.resized += [show(link.path) for link in resized if not lies_in(link.path, paths)]

        copied = editing.leave(links + resized, unbound)
        if self._is_new:
            others = {*copied, *unbound}
            cost.afresh += [show(path) for path in paths + not_stored if not (path in others or lies_in(path, others))]
            cost.borrowed += map(show, differing_models + copied)
            if self._before == 1:  # which does not show whether ranks that are seeded alike should go on alike
                cost.borrowed += map(show, own.generators_beside(kinds, links))

    def _choose_generators(self, kinds: Kinds, keys: list[str]) -> None:
        links, paths = afresh(kinds, _places_at(kinds, keys))
        if self._names_dropped:
            self._cost.dropped += _global_generators(paths)
        if self._is_new:
            editing.leave(links)
            self._cost.afresh += _global_generators(paths)
            if self._before == 1:
                copied = [link.name for link in kinds.root.links if link.name not in paths]
                self._cost.borrowed += _global_generators(copied)

    def _warn(self) -> None:
        cost = self._cost
        size = self._team.size
        others = _ranks(*sorted([self._before, size]))
        on_new_ranks = [each for each in cost.afresh if each not in cost.reshaped + cost.resized]
        sentences = {
            f"These were the own values of {others}, and are dropped": cost.dropped,
            f"These come back, but without what differed on {others}, such as BatchNorm's statistics": cost.differing,
            f"On {others}, these start afresh, as the script builds them": on_new_ranks,
            f"These were rank 0's own, and {others} got a copy": cost.borrowed,
            "These have shapes that follow the number of ranks, so they start afresh on every rank": cost.reshaped,
            "These follow the number of ranks, and keep the script's values": cost.resized,
        }
        said = [f"{text}: {listed(names, _PATHS_SHOWN)}." for text, names in sentences.items() if names]
        rest = "All else comes back." if said else "The whole state comes back."
        if cost.config:
            rest += f" The config differs too: {listed(cost.config, separator='; ')}. "
            rest += "A restored copy of a setting, such as an optimizer's learning rate, keeps its stored value."
        warn(f"{self._counts()}, so it will not go on bit for bit. {' '.join([*said, rest])}", InexactWarning)

    def _counts(self) -> str:
        plural = "s" if self._before > 1 else ""
        where = self._checkpoint.of_rank(0).where  # so that all ranks say the same
        return f"{where} was saved by {self._before} rank{plural}, and goes on with {self._team.size}"

    def _advice(self) -> str:
        advice = (
            f"{self._counts()}. If the state depends on that number, build it as before: write {self._before} in "
            f"place of world_size, as in `num_envs // {self._before}`. Or start the job with as many ranks as it had."
        )
        if devices := self._checkpoint.body.versions.get("jax devices"):
            advice += f" Its JAX devices were {devices} in all. For pmap, each process needs as many as it had."
        return advice


def _built_otherwise(new: _Digests, first: _Digests, last_former: _Digests) -> list[str]:
    """If the former ranks are built differently themselves, what they saved tells whether they stay so."""
    return [key for key, digest in first.items() if digest == last_former.get(key) and digest != new.get(key)]


def _saved_otherwise(bodies: list[Body], name: str, size: int) -> list[str]:
    """Return the keys at which the former ranks differ. If some are gone, only those whose values go with them."""
    grows = size > len(bodies)
    first = _digests(bodies[0], name)
    staying = set(first.items())
    found: dict[str, None] = {}
    for rank, body in enumerate(bodies[1:], 1):
        digests = _digests(body, name)
        if grows:
            found |= {key: None for key in first | digests if first.get(key) != digests.get(key)}
        elif rank < size:
            staying.update(digests.items())
        else:
            found |= {key: None for key, digest in digests.items() if (key, digest) not in staying}
    return list(found)


def _digests(body: Body, name: str) -> _Digests:
    if name not in body.trees:
        return {}
    stored = body.trees[name]

    def of_blob(blob: int) -> bytes:
        """Equal blobs are cut into the same chunks on every rank."""
        return b"".join(chunk.digest for chunk in body.contents.blobs[stored.first_blob + blob].chunks)

    with tree.distrust():
        return Places(stored.structure).digests(of_blob)


def _places_at(kinds: Kinds, keys: Iterable[str]) -> set[Place]:
    wanted = set(keys)
    return {place for place in kinds.all if place.key in wanted}


def _global_generators(paths: list[str]) -> list[str]:
    return [f"the global generators ({listed(paths)})"] if paths else []


def _merged(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(each for names in lists for each in names))


def _ranks(start: int, stop: int) -> str:
    if stop - start == 1:
        return f"rank {start}"
    return f"ranks {start} {'and' if stop - start == 2 else 'to'} {stop - 1}"
