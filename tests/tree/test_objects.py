import dataclasses
import functools
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

from rlstash import InexactWarning, tree
from rlstash.errors import CorruptCheckpoint, StateMismatch, UnsupportedState
from tree_helpers import Stored, again


class Thing:
    def __init__(self, **fields):
        vars(self).update(fields)


class Prioritized:
    def __init__(self, seed):
        self.obs, self.tree = np.zeros((8, 2), np.float32), np.zeros(16)
        self.cursor, self.rng, self.last = 0, np.random.default_rng(seed), None

    def add(self):
        self.last = self.obs[self.cursor] = self.rng.normal(size=2)
        node, change = 8 + self.cursor, self.rng.random() - self.tree[8 + self.cursor]
        while node:
            self.tree[node] += change
            node //= 2
        self.cursor = (self.cursor + 1) % 8

    def sample(self):
        rows = np.searchsorted(np.cumsum(self.tree[8:]), self.rng.random(4) * self.tree[1])
        return rows.tolist(), (self.tree[8 + rows] / self.tree[1]).tolist(), self.obs[rows].tolist(), self.cursor


def test_a_prioritized_buffer_needs_no_code():
    old, new = Prioritized(0), Prioritized(1)
    for _ in range(21):
        old.add()
    obs, rng = new.obs, new.rng
    assert again(old, new) is new
    assert new.obs is obs
    assert new.rng is rng
    assert new.sample() == old.sample()


@dataclasses.dataclass
class Root:
    step: int
    buffer: object


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenRoot:
    step: int
    buffer: object


ROOTS = [dict, SimpleNamespace, Root, FrozenRoot]


@pytest.mark.filterwarnings("ignore:.*with the same fields")
@pytest.mark.parametrize("saved", ROOTS)
@pytest.mark.parametrize("kind", [*ROOTS, Thing])
def test_roots_stand_in_for_each_other(saved, kind):
    buffer = Thing(n=0)
    target = kind(step=0, buffer=buffer)
    back = Stored(saved(step=3, buffer=Thing(n=5))).restore(target)
    assert type(back) is kind
    assert (back is target) == (kind is not FrozenRoot)
    assert tree.plain(back) == {"step": 3, "buffer": {"n": 5}}
    assert buffer.n == 5


@pytest.mark.parametrize("kind", [*ROOTS, Thing])
def test_root_keys_must_match_both_ways(kind):
    with pytest.raises(StateMismatch, match=r"(?s)'extra': in the checkpoint.*'buffer': in the target"):
        Stored({"step": 3, "extra": 1}).restore(kind(step=0, buffer=None))


def test_every_difference_is_listed_and_nothing_is_touched():
    target = {"a": np.zeros(2), "kind": Prioritized(0), "lost": {"buffer": Thing()}, "unset": Thing(), "lacks": {}}
    stored = Stored({"a": np.ones(2), "kind": Thing(n=1), "lost": {}, "unset": None, "lacks": {"buffer": Thing()}})
    with pytest.raises(StateMismatch) as error:
        stored.restore(target)
    for path in "kind", "lost/buffer", "unset", "lacks/buffer":
        assert f"'{path}':" in str(error.value)
    assert not target["a"].any()
    assert not stored.batches


def test_a_second_restore_mends_one_that_failed():
    old, new = Prioritized(0), Prioritized(1)
    old.add()
    stored = Stored(old)

    def damaged(requests):
        for _, _, out in requests:
            out[...] = 7
        raise CorruptCheckpoint("a bad chunk")

    with pytest.raises(CorruptCheckpoint):
        tree.restore(stored.structure, damaged, new)
    assert stored.restore(new).sample() == old.sample()


class Lazy:
    best = None

    @functools.cached_property
    def mean(self):
        return self.total


def test_attributes_that_one_side_lacks():
    old, new = Lazy(), Lazy()
    old.total, old.rows = 1, {"a": np.ones(2)}
    new.total, new.best, new.added_since = 2, 9, 4
    assert new.mean == 2
    with pytest.warns(InexactWarning, match="x/added_since"):
        again(old, new)
    assert (new.mean, new.best, new.added_since, new.rows["a"].sum()) == (1, None, 4, 2)


def test_an_object_as_the_root_may_gain_attributes():
    assert Stored(Thing(a=1, late=2)).restore(Thing(a=0)).late == 2


def test_containers_are_refilled_in_place_and_keep_their_code():
    target = {"log": [9, 9, 9], "window": deque([1], 3), "stats": {"stale": 1, "hook": len}}
    held = dict(target)
    with pytest.warns(InexactWarning, match="'stats/stale' is not in the checkpoint, so it is removed"):
        Stored({"log": [1], "window": deque([5, 6], 3), "stats": {"n": 2}}).restore(target)
    assert held == {"log": [1], "window": deque([5, 6]), "stats": {"n": 2, "hook": len}}


def test_a_container_that_the_target_holds_twice_is_split():
    one = {"n": 0}
    assert again([{"n": 1}, {"n": 2}], [one, one]) == [{"n": 1}, {"n": 2}]


def test_a_shared_object_is_found_wherever_the_target_has_it():
    agent, mine = Thing(n=1), Thing(n=0)
    agent.me = agent
    back = Stored({"best": [agent], "agent": agent}).restore({"best": [], "agent": mine})
    assert back["best"][0] is back["agent"] is mine.me is mine
    assert mine.n == 1


def test_a_shared_list_is_whole_when_a_method_gets_it():
    class Copier(Thing):
        def get_state(self):
            return {"log": self.log}

        def set_state(self, state):
            self.log = list(state["log"])

    log = [1, 2]
    assert again([Copier(log=log), log], [Copier(log=None), None])[0].log == [1, 2]


def test_two_stored_objects_do_not_go_into_one():
    one = Thing(n=0)
    with pytest.raises(StateMismatch, match="same object"):
        again([Thing(n=1), Thing(n=2)], [one, one])


def test_a_class_constant_is_not_overwritten():
    class Walker(Thing):
        START = np.zeros(2)

    assert again(Walker(at=np.ones(2)), Walker(at=Walker.START)).at.all()
    assert not Walker.START.any()


@pytest.mark.filterwarnings("ignore:.*holds Thing")
def test_load_copes_with_objects_in_sets_and_keys():
    assert tree.plain([{Thing(n=1)}, {(Thing(), 1): 2}]) == [[{"n": 1}], {"<key 0>": 2}]


def test_objects_as_keys():
    old, new = Thing(n=1), Thing(n=0)
    back = Stored({"wins": {old: 3, int: 1}, "agent": old}).restore({"wins": {new: 0, int: 0}, "agent": new})
    assert back["wins"] == {new: 3, int: 1}


def test_a_restore_rebuilds_only_with_permission():
    @dataclasses.dataclass(frozen=True)
    class Transition:
        reward: float

    stored = Stored({"memory": deque([Transition(1.0), Transition(2.0)])})
    with pytest.raises(StateMismatch, match=r"'memory/0'.*rlstash\.register\(Transition\)"):
        stored.restore({"memory": deque()})
    tree.register(Transition)
    for count in 0, 5:
        back = stored.restore({"memory": deque(Transition(0.0) for _ in range(count))})
        assert list(back["memory"]) == [Transition(1.0), Transition(2.0)]


def test_register_with_functions_and_with_skip():
    class Simulator:
        def __init__(self, at):
            self.ticks = iter(range(at, 100))

    class Logged(Thing):
        def get_state(self):
            raise AssertionError("a registered adapter comes first")

        set_state = get_state

    class Writer(Thing):
        pass

    tree.register(Simulator, get=lambda sim: sim.ticks.__reduce__()[1][0].start, set=Simulator.__init__)
    tree.register(Logged, get=lambda obj: {"n": obj.n}, set=lambda obj, state: vars(obj).update(state))
    tree.register(Writer, skip=["file"])
    with open(__file__) as file:
        back = again([Simulator(7), Logged(n=1), Writer(n=2, file=file)], [None, Logged(n=0), Writer(n=0, file="mine")])
    assert (next(back[0].ticks), back[1].n, vars(back[2])) == (7, 1, {"n": 2, "file": "mine"})


@pytest.mark.parametrize(
    ("cls", "options"), [(Thing(), {}), (dict, {}), (Thing, {"get": vars}), (Thing, {"skip": [1]})]
)
def test_bad_registrations(cls, options):
    with pytest.raises((TypeError, ValueError)):
        tree.register(cls, **options)


@pytest.mark.parametrize(
    "names", [("state_dict", "load_state_dict"), ("get_state", "set_state"), ("get_weights", "set_weights")]
)
def test_methods_get_copies_and_not_the_objects_own_parts(names):
    def put(self, state):
        self.log.clear()
        self.log += state[0]
        self.sums[:] = 0
        self.sums += state[1]

    cls = type("Own", (Thing,), dict(zip(names, (lambda self: (self.log, self.sums), put), strict=True)))
    back = again(cls(log=[1], sums=np.ones(2), handle=iter(())), cls(log=[], sums=np.zeros(2), handle=iter(())))
    assert (back.log, back.sums.tolist()) == ([1], [1, 1])


class Replay(Thing):
    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.given = state["rows"]
        if self.wipes:
            self.rows[:] = 0
        self.rows[:] = state["rows"]


@pytest.mark.parametrize("wipes", [False, True])
def test_a_huge_state_dict_costs_no_copy_unless_its_owner_wipes_it(monkeypatch, wipes):
    monkeypatch.setattr("rlstash.tree.placement.COPY_BUDGET", 10)
    back = again(Replay(rows=np.arange(9)), Replay(rows=np.zeros(9, int), wipes=wipes))
    assert back.rows.tolist() == list(range(9))
    assert (back.given is back.rows) != wipes


def test_failures_of_the_objects_own_methods_name_the_path():
    with pytest.raises(UnsupportedState, match=r"'x'.*AttributeError"):
        tree.capture({"x": Replay()})
    with pytest.raises(StateMismatch, match=r"'x'.*broadcast"):
        again(Replay(rows=np.ones(3)), Replay(rows=np.ones(2), wipes=False))


class Slots:
    __slots__ = ("__hidden", "unset")

    def __init__(self, value):
        self.__hidden = value

    def __setattr__(self, name, value):
        assert not hasattr(self, name)
        super().__setattr__(name, value)


class Config(dict):
    __getattr__ = dict.__getitem__


class Episode(list):
    pass


class Reward(float):
    pass


def test_slots_and_subclasses_of_built_ins():
    episode = Episode([1, 2])
    episode.done = True
    back = again([Slots(1), Config(a=np.ones(1)), episode, Reward(2)], [Slots(0), Config(a=1), Episode([0]), Reward()])
    assert tree.plain(back) == [{"_Slots__hidden": 1}, {"a": 1}, [1, 2], 2]
    assert [type(item) for item in back] == [Slots, Config, Episode, Reward]
    assert back[2].done


def test_a_reference_is_stored_as_its_name():
    class Pool(Thing):
        def __rlstash_reference__(self):
            return "pools/a"

    mine = Pool(n=0)
    assert again(Pool(n=1, handle=iter(())), mine) is mine
    assert mine.n == 0
    assert tree.plain({"pool": mine}) == {"pool": "pools/a"}


def test_plain_data_goes_into_live_objects():
    target = {"norm": Thing(mean=np.zeros(2), count=0)}
    tree.restore_plain({"norm": {"mean": np.ones(2), "count": 3}}, target)
    assert (target["norm"].count, target["norm"].mean.sum()) == (3, 2)


def test_a_method_may_give_a_successor():
    class Counter:
        def __init__(self, count=0):
            self.count = count

        def state_dict(self):
            return {"count": self.count}

        @classmethod
        def load_state_dict(cls, state):
            return cls(**state)

    class Sealed(Thing):
        pass

    tree.register(Sealed, get=lambda sealed: sealed.n, set=lambda _, n: Sealed(n=n))
    old, new = Counter(3), Counter()
    back = again([old, (old,), Sealed(n=7)], [new, (new,), Sealed(n=0)])
    assert (back[0].count, back[2].n) == (3, 7)
    assert back[1][0] is back[0]
