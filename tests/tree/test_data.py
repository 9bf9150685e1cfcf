import argparse
import array
import copy
import datetime as dt
import enum
import functools
import gc
import io
import itertools
import logging
import multiprocessing
import queue
import random
import socket
import sys
import threading
import uuid
import warnings
import weakref
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as nps

import rlstash.errors
from rlstash import tree
from rlstash.errors import CorruptCheckpoint, StateMismatch, UnsupportedFormat, UnsupportedState
from tree_helpers import Stored, again

Step = namedtuple("Step", "obs reward")


class Phase(enum.Enum):
    WARM = "warm"
    TRAIN = (1, 2)


class Flags(enum.IntFlag):
    A = 1
    B = 2


def assert_same(a, b):
    assert type(a) is type(b)
    if isinstance(a, np.ndarray | np.generic):
        assert (a.dtype, a.shape, a.flags.fnc) == (b.dtype, b.shape, b.flags.fnc)
        assert_same(a.tolist(), b.tolist()) if a.dtype.hasobject or a.dtype.names else assert_same(
            a.tobytes(), b.tobytes()
        )
    elif isinstance(a, argparse.Namespace | SimpleNamespace):
        assert_same(vars(a), vars(b))
    elif isinstance(a, dict):
        assert_same(list(a.items()), list(b.items()))
    elif isinstance(a, list | tuple | deque):
        assert getattr(a, "maxlen", 0) == getattr(b, "maxlen", 0)
        for pair in zip(a, b, strict=True):
            assert_same(*pair)
    elif isinstance(a, set | frozenset):
        assert a == b
    else:
        assert repr(a) == repr(b)


keys = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(-(2**90), 2**90) | st.floats(allow_nan=False) | st.binary()
    | st.text(st.characters()) | st.sampled_from(Phase),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=2),
    max_leaves=3,
)  # fmt: skip
arrays = nps.arrays(nps.scalar_dtypes() | nps.array_dtypes(), nps.array_shapes(min_dims=0, min_side=0, max_side=3))
leaves = (
    keys
    | st.floats()
    | st.complex_numbers()
    | arrays
    | arrays.map(np.transpose)
    | nps.scalar_dtypes().flatmap(nps.from_dtype)
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.builds(deque, st.lists(inner, max_size=3), st.none() | st.integers(0, 4)),
        st.sets(keys, max_size=3),
        st.dictionaries(keys, inner, max_size=3),
        st.dictionaries(keys, inner, max_size=3).map(OrderedDict),
        st.builds(Step, inner, inner),
        st.builds(argparse.Namespace, a=inner),
    ),
    max_leaves=8,
)


@settings(max_examples=100)
@given(trees, trees)
def test_any_tree_comes_back_with_its_types_whatever_the_target_held(value, other):
    stored = Stored({"x": value})
    assert_same(stored.load()["x"], value)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(so it is removed|its saved capacity)")  # of what `other` held
        assert_same(stored.restore({"x": copy.deepcopy(other)})["x"], value)
    assert_same(stored.restore({"x": stored.load("x")})["x"], value)
    assert {entry.blob for entry in tree.outline(stored.structure, stored.fill)} - {None} == set(
        range(len(stored.blobs))
    )


@pytest.mark.parametrize(
    "value",
    [
        Counter({1: 2, "a": -1}),
        defaultdict(list, a=[1]),
        SimpleNamespace(a=1),
        Path("runs/é"),
        PurePosixPath("a/b"),
        Flags.A | Flags.B,
        Flags(0),
        bytes(range(256)) * 1000,
        bytearray(b"ab" * 20_000),
        array.array("f", [1.5]),
        range(1, 2**70, 3),
        slice(None, 3),
        ...,
        dt.datetime(2020, 1, 2, 3, 4, 5, 6, dt.UTC),
        dt.date(2020, 1, 2),
        dt.time(3, 4),
        dt.timedelta(1, 2, 3),
        Decimal("1.10"),
        Fraction(1, 3),
        uuid.UUID(int=5),
        np.dtype([("a", "<f4", (2,))]),
        np.ones((2, 3), ml_dtypes.bfloat16),
        ml_dtypes.bfloat16(1.5),
        np.str_(""),
        np.array([["a", ""]]),
        np.array([[{"a": 1}, None], [np.ones(2), (1, 2)]], object),
        np.zeros(2, np.dtype([("a", "u1"), ("b", [("c", ">f8", (2,))])], align=True)),
        np.rec.fromarrays([[1, 2], [0.5, 1.5]], names="a,b"),
        {"\ud800": np.ones(1), np.int64(3): 1, Step(1, 2): 3, Path("a"): np.ones(1)},
    ],
    ids=lambda value: type(value).__name__,
)
def test_kinds_of_data(value):
    assert_same(again(value), value)
    assert_same(tree.plain([value])[0], value)
    stored = Stored([value])
    assert tree.outline(stored.structure, stored.fill)


def test_integers_have_no_limit():
    assert again({10**5000: [-(10**5000), np.ones(1)]})[10**5000][0] == -(10**5000)


def test_a_queue_is_refilled_in_place_and_not_drained():
    source, target = queue.Queue(5), queue.Queue()
    source.put((1.0, np.ones(2)))
    target.put("stale")
    with pytest.warns(rlstash.InexactWarning, match="capacity: 5, not 0"):
        assert again(source, target) is target
    assert (source.qsize(), target.qsize(), target.maxsize) == (1, 1, 5)
    assert_same(target.get_nowait(), (1.0, np.ones(2)))
    target.task_done()


def test_sharing_and_cycles_survive():
    row, loop = np.ones(3), ([],)
    loop[0].append(loop)
    state = {"a": row, "b": [row], "loop": loop}
    state["self"] = state
    stored = Stored(state)
    assert len(stored.blobs) == 1
    for back in stored.load(), stored.restore(dict.fromkeys(state)):
        assert back["a"] is back["b"][0]
        assert back["loop"][0][0] is back["loop"]
        assert back["self"] is back
    assert_same(stored.load("b"), [row])
    assert list(tree.arrays(stored.load())) == ["a", "b/0"]


def test_the_structure_shares_nothing_with_the_state():
    state = {"returns": [1.0], "counts": {"a": 1}}
    snapshot = tree.capture(state)
    state["returns"].append(2.0)
    state["counts"]["b"] = 2
    assert tree.load(snapshot.structure, None) == {"returns": [1.0], "counts": {"a": 1}}


class Link:
    def __init__(self, below):
        self.below = below


@pytest.mark.parametrize(
    "wrap", [lambda x: [x], lambda x: (x,), lambda x: {"a": x}, Link], ids=["list", "tuple", "dict", "object"]
)
def test_any_depth_gives_the_right_result(wrap):
    def nest(depth, value):
        return functools.reduce(lambda x, _: wrap(x), range(depth), value)

    target = np.zeros(2)
    stored = Stored(nest(95 if wrap is Link else 195, np.ones(2)))
    stored.restore(nest(95 if wrap is Link else 195, target))
    assert target.all()
    assert len(tree.arrays(stored.load())) == 1
    stored = Stored(nest(3000, np.full(2, 7.0)))
    stored.restore(nest(3000, target))
    assert target.tolist() == [7, 7]
    data = stored.load()
    for _ in range(3000):
        (data,) = data.values() if isinstance(data, dict) else data
    assert data.tolist() == [7, 7]


def test_a_state_that_makes_objects_without_end_is_refused():
    class Endless:
        def get_state(self):
            return [Endless()]

        set_state = print

    with pytest.raises(UnsupportedState, match="without end"):
        tree.capture(Endless())


def test_heavy_sharing_stays_small():
    value = [np.ones(1)]
    for _ in range(60):
        value = [value, value]
    stored = Stored(value)
    assert len(tree.outline(stored.structure, stored.fill)) < 5000
    assert 0 < len(tree.arrays(stored.load())) < 5000


def test_parts():
    stored = Stored({"a/b": {"c": np.ones(2)}, "a": {"d": [0, np.zeros(3)], 7: "x"}, "big": np.ones(100)})
    assert_same(stored.load("a/b/c"), np.ones(2))
    assert [out.shape for batch in stored.batches for _, _, out in batch] == [(2,)]
    assert stored.load("a/7") == tree.select(stored.load(), "a/7") == "x"
    assert [entry[:3] for entry in tree.outline(stored.structure, stored.fill, "a")] == [
        ("d/0", "int", None),
        ("d/1", "float64", (3,)),
        ("7", "str", None),
    ]
    for missing in lambda: stored.load("bog"), lambda: tree.select(stored.load(), "bog"):
        with pytest.raises(StateMismatch, match=r"holds 'a/b', 'a', 'big'. Did you mean 'big'") as error:
            missing()
        assert isinstance(error.value, KeyError)


def test_flat_names_that_collide_lose_no_array():
    assert len(tree.arrays({1: np.ones(1), "1": np.ones(2)})) == 2


def test_a_file_cannot_choose_what_is_imported_or_called():
    stored = Stored({"step": Step(1, 2), "phase": Phase.WARM})
    step, phase = stored.structure["root"][2]
    for name in "this:Step", "os:system", "subprocess:Popen":
        step[1] = phase[1] = name
        data = stored.load()
        assert (data["step"].reward, data["phase"]) == (2, "warm")
        with pytest.raises(StateMismatch, match="phase"):
            stored.restore({"step": None, "phase": None})
    assert "this" not in sys.modules


def test_classes_that_no_module_names_are_found_while_they_live():
    def make():
        return namedtuple("Unlisted", "a")

    old, mood = make(), enum.Enum("Mood", "CALM")
    stored = Stored({"rows": [old(1)], "mood": mood.CALM})
    back = stored.restore({"rows": [], "mood": None})
    assert (type(back["rows"][0]), back["mood"]) == (old, mood.CALM)
    new = make()
    assert type(stored.load("rows")[0]) is new
    assert type(stored.restore([old(0)], "rows")[0]) is old
    tree.register(old)
    assert type(stored.load("rows")[0]) is old
    twin = enum.Enum("Mood", "CALM")
    with pytest.raises(StateMismatch, match="Mood"):
        stored.restore(None, "mood")
    assert stored.restore(twin.CALM, "mood") is twin.CALM


def test_a_look_alike_stands_in_for_a_namedtuple_that_is_gone():
    stored = Stored(namedtuple("Row", "a")(1))
    stored.structure["root"][1] = "retired:Row"
    for _ in range(2):
        with pytest.warns(rlstash.InexactWarning, match="look-alike"):
            assert stored.restore(None).a == 1


def test_nested_defaultdicts_keep_their_factories():
    def table():
        return defaultdict(lambda: defaultdict(lambda: defaultdict(lambda: 0.5)))

    values = table()
    values["s"]["a"]["b"] += 1
    back = again(values, table())
    assert (back["s"]["a"]["b"], back["s"]["a"]["c"], back["s"]["d"]["e"]) == (1.5, 0.5, 0.5)


@pytest.mark.parametrize(("stored", "own"), [(0.5, abs), (None, abs), (np.ones(2), abs), (abs, 0.5)])
def test_code_on_one_side_only_is_reported(stored, own):
    with pytest.warns(rlstash.InexactWarning, match="'x' was .* but the target's .* stays"):
        assert again(stored, own) is own


@pytest.mark.skipif(np.__version__ < "2", reason="its functions are plain built-ins, which have names")
def test_compiled_functions_are_code():
    assert again(np.random.default_rng, abs) is abs


@pytest.mark.parametrize(
    "root",
    [
        [],
        {"a": 1},
        ["pickle", b""],
        ["shared", 0],
        ["shared", 9],
        ["dict", None, [1], []],
        ["dict", None, [1], [["list", None, []]]],
        ["array", 0, "|O", [1], {}],
        ["array", 0, {"fields": [["a", "|O", 0]], "itemsize": 8, "aligned": False}, [1], {}],
        ["array", 0, "<f4", [-1], {}],
        ["array", 0, "<f4", [2**62, 2**62], {}],
        ["array", 0, "<f4", [1], {"axes": [3]}],
        ["scalar", "|O", b"12345678"],
        ["value", "eval", "1"],
        ["objects", [10**9], []],
    ],
    ids=itertools.count(),
)
def test_a_malformed_structure_is_damage(root):
    with pytest.raises(CorruptCheckpoint):
        tree.load({"version": 1, "root": root, "shared": [["shared", 0]]}, None)


@settings(max_examples=200)
@given(st.data())
def test_any_edit_of_a_structure_gives_data_or_an_rlstash_error(data):
    shared = [1]
    stored = Stored({"a": Step(np.ones(2).T, Phase.WARM), (1, 2): Link(shared), "s": shared, "v": {1j, np.int8(1)}})
    lists = [stored.structure["root"], stored.structure["shared"]]
    for node in lists:
        lists += [item for item in node if isinstance(item, list) and item]
    node = data.draw(st.sampled_from(lists))
    node[data.draw(st.integers(0, len(node) - 1))] = data.draw(
        st.sampled_from([None, -1, 0, "x", "dict", [], {}, ["shared", 0]])
    )
    for read in (
        lambda: tree.load(stored.structure, lambda _: None),
        lambda: tree.outline(stored.structure, stored.fill),
    ):
        try:
            read()
        except Exception as error:
            assert isinstance(error, rlstash.errors.Error)  # noqa: PT017


def test_a_newer_format_is_named():
    with pytest.raises(UnsupportedFormat, match="upgrade"):
        tree.load({"version": 3}, None)


class Native(io.BytesIO):
    pass


@pytest.mark.parametrize(
    "make",
    [
        threading.Lock,
        threading.Event,
        socket.socket,
        Native,
        lambda: open(__file__),  # noqa: SIM115
        lambda: memoryview(b"a"),
        lambda: multiprocessing.Pipe()[0],
        lambda: np.zeros(1, [("a", object)]),
    ],
)
def test_what_cannot_be_seen_fails_with_its_path_and_the_remedy(make):
    handle = make()
    with pytest.raises(UnsupportedState, match=r"'agent/below'.*rlstash\.register\(Link, skip=\['below'\]\)"):
        tree.capture({"agent": Link(handle)})
    getattr(handle, "close", int)()


@pytest.mark.parametrize("iterator", [itertools.count(), iter([1]), (x for x in [1])])
def test_an_iterators_position_is_state_so_nobody_is_told_to_skip_it(iterator):
    with pytest.raises(UnsupportedState, match=r"'agent/below'.*Keep its position as a number") as caught:
        tree.capture({"agent": Link(iterator)})
    assert "skip" not in str(caught.value)


@pytest.mark.parametrize(
    "code",
    [
        len,
        np.tanh,
        np.sum,
        Link,
        np,
        [].append,
        functools.partial(max, 1),
        logging.getLogger("a"),
        weakref.ref(Link),
        functools.cache(abs),
    ],
)
def test_the_target_keeps_its_own_code(code):
    assert again(Link(code), Link(code)).below is code
    with pytest.warns(rlstash.InexactWarning, match="'x/below' was abs"):
        assert again(Link(abs), Link(code)).below is code
    assert tree.plain(Link(code)) == {}


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("torch.utils.tensorboard.writer", "SummaryWriter"),
        ("tensorboardX.writer", "SummaryWriter"),
        ("numba.core.dispatcher", "Dispatcher"),
    ],
)
def test_the_target_keeps_its_own_tensorboard_writer_or_compiled_function(module, name):
    writer = type(name, (), {"__module__": module})  # known by name, so their packages need not be installed
    saved, own = writer(), writer()
    saved.events = iter(())  # which cannot be saved
    assert again(Link(saved), Link(own)).below is own


@pytest.mark.parametrize("bits", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
@pytest.mark.parametrize("held", [True, False])
def test_numpy_generators_draw_and_spawn_as_before(bits, held):
    rng = np.random.Generator(getattr(np.random, bits)(1))
    rng.spawn(2)
    rng.integers(9, dtype=np.uint32)
    target = np.random.Generator(getattr(np.random, bits)(2)) if held else None
    back = again(rng, target)
    assert (back is target) == held
    assert (
        back.integers(2**32, size=3, dtype=np.uint32).tolist() == rng.integers(2**32, size=3, dtype=np.uint32).tolist()
    )
    assert back.spawn(1)[0].random() == rng.spawn(1)[0].random()


def test_other_generators():
    legacy, python, other = np.random.RandomState(1), random.Random(1), np.random.Generator(np.random.Philox(3))
    legacy.normal(), python.gauss()  # each now caches a Gaussian
    seeds = np.random.SeedSequence(4)
    back = again([legacy, python, other, seeds], [np.random.RandomState(5), None, np.random.default_rng(), None])
    assert back[0].normal(size=3).tolist() == legacy.normal(size=3).tolist()
    assert [back[1].gauss(), back[1].random()] == [python.gauss(), python.random()]
    assert back[2].random() == other.random()
    assert back[3].generate_state(1) == seeds.generate_state(1)


def test_global_generators():
    def draw():
        return random.gauss(), random.random(), np.random.normal(), np.random.rand()

    draw()
    stored = Stored(tree.global_rng())
    expected = draw()
    stored.restore(tree.global_rng())
    assert draw() == expected


@pytest.mark.parametrize("enabled", [False, True])
def test_garbage_collection_is_left_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        again(tree.plain([1]))
        with pytest.raises(StateMismatch):
            Stored({"a": 1}).restore({})
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
