"""Long containers go by columns, and come back as they were."""

import copy
import functools
import itertools
import math
import random
import warnings
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from fractions import Fraction
from queue import Queue

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import rlstash
from replays import (
    ROW_TYPES,
    ROWS,
    FrozenStep,
    Move,
    Step,
    Transition,
    episodes,
    of_every_column,
    picture,
    replay,
    vector,
)
from resuming import Thing
from rlstash import tree
from rlstash.tree import _capture
from rlstash.tree.records import choosing, columns, in_use, pages, recorder, splitter
from tree_helpers import Stored


@pytest.fixture(autouse=True)
def _registered():
    rlstash.register(Step)
    rlstash.register(FrozenStep)


def by_columns(state):
    stored = Stored(state)
    assert stored.structure["version"] == 2
    assert stored.structure["columns"]
    return stored


def assert_comes_back(state, target=None):
    """Into a target that lacks it, into one that has it all, and as what the plain walk gives to readers."""
    stored = by_columns(state)
    assert picture(stored.restore(target or dict.fromkeys(state))) == picture(state)
    assert picture(stored.restore(copy.deepcopy(state))) == picture(state)
    assert_reads_as_nodes_do(stored, state)
    return stored


def assert_reads_as_nodes_do(stored, state):
    structure, blobs = tree.capture(state)
    fill = tree.fill_from([blob.data for blob in blobs])
    assert picture(stored.load()) == picture(tree.load(structure, fill))

    def listed(entries):
        return [(entry.path, entry.kind, entry.shape) for entry in entries if entry.kind != "bytes"]

    assert listed(tree.outline(stored.structure, stored.fill)) == listed(tree.outline(structure, fill))


@pytest.mark.parametrize("row", ROW_TYPES.values(), ids=ROW_TYPES)
def test_a_replay_of_each_kind_of_row(row):
    stored = assert_comes_back({"replay": replay(row)})
    assert len(stored.blobs) < 30


OBSERVATIONS = {
    "tensors": lambda rng: torch.tensor(vector(rng)).unsqueeze(0),
    "bfloat16 tensors": lambda rng: torch.tensor(vector(rng)).bfloat16(),
    "bfloat16 arrays": lambda rng: vector(rng).astype(ml_dtypes.bfloat16),
    "JAX arrays": lambda rng: jax.device_put(vector(rng)),
    "scalar arrays": lambda rng: np.array(rng.random()),
    "scalar tensors": lambda rng: torch.tensor(rng.integers(5)),
    "unequal shapes": lambda rng: rng.random((rng.integers(4), 3)),
    "unequal tensors": lambda rng: torch.tensor(rng.random((rng.integers(4), 3))),
    "unequal dtypes": lambda rng: vector(rng).astype(rng.choice(["f2", ">f8", "i1", "?", "U3"])),
    "every other": lambda rng: vector(rng)[::2],
    "dicts": lambda rng: {"image": rng.integers(9, size=(3, 3), dtype=np.uint8), "mission": "go é\ud800"},
    "numbers": lambda rng: [np.float32(1), np.bool_(True), 1, 1.0, True, -0.0, math.nan][rng.integers(7)],
    "hashes": lambda rng: int(rng.integers(1 << 62)) << 30,
    "members": lambda rng: Move(rng.integers(2)),
    "compressed": lambda rng: rng.bytes(rng.integers(40)),
    "stacks": lambda rng: deque([vector(rng)] * 2, maxlen=4),
    "legal moves": lambda rng: set(rng.integers(9, size=3).tolist()),
    "visit counts": lambda rng: defaultdict(int, {(1, int(rng.integers(9))): 2}),
    "other values": lambda rng: Fraction(int(rng.integers(9)), 7),
}


@pytest.mark.parametrize("observe", OBSERVATIONS.values(), ids=OBSERVATIONS)
def test_a_replay_of_each_kind_of_observation(observe):
    assert_comes_back({"replay": replay(observe=observe)})


def table(count=ROWS):
    return {(index % 7, (index // 7, "x"), Move(index % 2)): float(index) for index in range(count)}


def sum_tree_data():
    data = np.zeros(2 * ROWS, object)
    for index, row in enumerate(replay()):
        data[index] = row
    return data


def some_episodes(count=40):
    return list(itertools.islice(episodes(np.random.default_rng(0)), count))


CONTAINERS = {
    "list": lambda: list(replay()),
    "list with room": lambda: [*replay(), *[None] * 100],
    "array of objects": sum_tree_data,
    "episodes": some_episodes,
    "episodes by number": lambda: dict(enumerate(some_episodes())),
    "episodes by fields": lambda: [Step(*map(list, zip(*episode, strict=True))) for episode in some_episodes()],
    "a deque for each env": lambda: [replay(rows=80) for _ in range(8)],
    "floats": lambda: deque(map(float, range(5000))),
    "Q-table": table,
    "Q-table of arrays": lambda: OrderedDict((str(key), np.full(4, value)) for key, value in table().items()),
    "Q-table of dicts": lambda: defaultdict(dict, {key: {0: value, 1: -value} for key, value in table().items()}),
    "counts": lambda: Counter(dict.fromkeys(table(), 2)),
    "visited": lambda: set(table()),
}


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_each_kind_of_container(make):
    assert_comes_back({"x": make()})


def test_a_queue_keeps_its_size():
    queue = Queue(1000)
    queue.queue.extend(replay())
    back = by_columns({"x": queue}).restore({"x": None})["x"]
    assert (back.maxsize, picture(back.queue)) == (1000, picture(queue.queue))


@pytest.mark.parametrize("array_type", [np.array, torch.tensor])
def test_arrays_keep_their_order_in_memory_and_each_has_its_own(array_type):
    rows = replay(observe=lambda rng: array_type(rng.random((2, 3, 4))).swapaxes(0, 2).swapaxes(0, 1))
    back = assert_comes_back({"x": rows}).restore({"x": None})["x"]
    first, second = np.asarray(back[0].obs), np.asarray(back[1].obs)
    assert first.strides == np.asarray(rows[0].obs).strides
    assert not np.shares_memory(first.base if array_type is np.array else first, second)


def test_pages_that_are_joined_late_hold_the_same(monkeypatch):
    state = {"x": replay(), "y": replay(observe=OBSERVATIONS["tensors"])}
    at_once = by_columns(state)
    monkeypatch.setattr(pages, "_BATCH_BYTES", 10_000)
    late = assert_comes_back(state)
    assert any(isinstance(blob.data, pages.Page) for blob in late.blobs)
    assert late.bytes == at_once.bytes


# Sharing


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("row", [Transition, Step, ROW_TYPES["dict"]])
def test_what_the_rest_of_the_state_holds_stays_one_object(order, row):
    rows = replay(row)
    last_obs = rows[-1]["obs"] if isinstance(rows[-1], dict) else rows[-1].obs
    parts = {"obs": last_obs, "n_step": list(rows)[-3:], "replay": rows, "best": list(rows)[50:][::-1]}
    assert_comes_back(dict(list(parts.items())[::order]))


def test_a_part_that_repeats_another_can_be_read_alone():
    rows = replay()
    stored = by_columns({"replay": rows, "again": list(rows)[::-1]})
    assert sum(map(len, stored.bytes)) < 1.1 * sum(map(len, by_columns({"replay": rows}).bytes))
    assert picture(stored.restore([], "again")) == picture(list(rows)[::-1])


def test_paths_reach_into_records():
    state = {"replay": replay(), "episodes": some_episodes(), "q": {(index, 1): [index] for index in range(ROWS)}}
    stored = by_columns(state)
    assert np.array_equal(stored.load("replay/17/obs"), state["replay"][17].obs)
    assert picture(stored.load("episodes/3")) == picture(state["episodes"][3])
    assert stored.load("q/(5, 1)") == [5]
    assert stored.restore({}, "q") == state["q"]
    with pytest.raises(KeyError, match="Did you mean 'replay/17/obs'"):
        stored.load("replay/17/ob")


def from_a_vector_env(array_type):
    """Each row has views of its own into the batches, which nothing else holds but for the last."""
    rng = np.random.default_rng(0)
    batches = [array_type(rng.random((4, 3))) for _ in range(ROWS // 4 + 1)]
    rows = [(batch[env], after[env]) for batch, after in itertools.pairwise(batches) for env in range(4)]
    return {"replay": rows, "batch": batches[-1]}


@pytest.mark.parametrize("array_type", [np.array, torch.tensor])
@pytest.mark.parametrize("filled", [0, 6, ROWS])
def test_views_of_one_memory_stay_so(array_type, filled):
    state = from_a_vector_env(array_type)
    stored = assert_comes_back(state)
    assert sum(map(len, stored.bytes)) < 1.3 * ROWS * 3 * 8
    own = [(array_type(np.zeros(3)), array_type(np.zeros(3))) for _ in range(filled)]
    back = stored.restore({"replay": own, "batch": None})
    assert picture(back) == picture(state)
    rows = back["replay"]
    assert all(np.shares_memory(np.asarray(row[1]), np.asarray(later[0])) for row, later in zip(rows, rows[4:]))  # noqa: B905
    back["batch"][3] = 7
    assert rows[-1][1].tolist() == [7, 7, 7]


def test_a_view_into_a_record_stays_one():
    rows = replay()
    state = {"replay": rows, "position": rows[5].obs[:2], "tensor": torch.from_numpy(rows[9].obs)}
    for name, row in ("position", 5), ("tensor", 9):
        back = by_columns({"replay": rows, name: state[name]}).restore({"replay": None, name: None})
        back[name][0] = 7
        assert back["replay"][row].obs[0] == 7


def test_views_of_a_data_set_are_written_through_only_where_they_are_the_same():
    data = np.arange(2.0 * ROWS).reshape(ROWS, 2)
    shuffled = by_columns({"x": list(data[::-1])})
    assert picture(shuffled.restore({"x": list(data)})["x"]) == picture(list(data[::-1]))
    assert data[0].tolist() == [0, 1]
    by_columns({"x": Thing(rows=list(data + 1))}).restore({"x": Thing(rows=list(data))})
    assert data[0].tolist() == [1, 2]


def test_rows_that_point_at_each_other_are_walked_as_ever():
    steps = [Step(None, index, 0.0, None, False) for index in range(ROWS)]
    for step, after in itertools.pairwise(steps):
        step.next_obs = after
    stored = Stored({"x": steps})
    assert "columns" not in stored.structure
    assert not stored.blobs
    back = stored.restore({"x": None})["x"]
    assert all(step.next_obs is after for step, after in itertools.pairwise(back))


def test_a_search_tree_is_tried_only_once(monkeypatch):
    def grown(parent, depth):
        node = Step([0.5] * 80, parent, 0.0, {}, False)
        node.next_obs.update({move: grown(node, 0 if move else depth - 1) for move in range(10 if depth else 0)})
        return node

    tries = []
    monkeypatch.setattr(recorder, "Splitter", lambda *arguments: tries.append(1) or splitter.Splitter(*arguments))
    Stored({"tree": grown(None, 6)})
    assert len(tries) == 1


def test_rows_may_hold_their_container_and_live_objects():
    def build(rng):
        return {"rng": rng, "replay": []}

    state = build(np.random.default_rng(3))
    state["replay"] += [(index, state["rng"], state["replay"]) for index in range(ROWS)]
    target = build(np.random.default_rng(0))
    back = by_columns(state).restore(dict(target))
    assert all(rng is target["rng"] and rows is target["replay"] for _, rng, rows in back["replay"])
    assert (len(back["replay"]), back["rng"].random()) == (ROWS, state["rng"].random())


# The target


def test_the_targets_own_items_are_filled_in_place_and_share_with_the_new_ones():
    state = {"replay": list(replay())}
    own = [row._replace(obs=np.zeros(8, np.float32), next_obs=None) for row in state["replay"][:10]]
    arrays = [row.obs for row in own]
    back = by_columns(state).restore({"replay": own})
    assert picture(back) == picture(state)
    assert back["replay"] is own
    assert all(row.obs is array for row, array in zip(own, arrays, strict=False))


def test_a_dicts_own_values_are_filled_by_key_and_its_other_keys_go():
    state = {"q": {(index, 0): np.full(2, index) for index in range(ROWS)}}
    own = np.zeros(2, int)
    target = defaultdict(lambda: np.zeros(2), {(-1, 0): np.ones(2), (7, 0): own})
    back = by_columns({"q": defaultdict(lambda: 0, state["q"])}).restore({"q": target})["q"]
    assert back is target
    assert back[7, 0] is own
    assert picture(dict(back)) == picture(state["q"])
    assert back["new"].tolist() == [0, 0]


@pytest.mark.parametrize("make", [np.array, list])
@pytest.mark.parametrize("container", [list, deque, lambda rows: dict(enumerate(rows))])
def test_one_held_value_of_a_full_table_is_filled_in_place(make, container):
    state = {"q": container(make([index, 1.0]) for index in range(ROWS))}
    stored = by_columns(state)
    assert picture(stored.restore({"q": container(make([0.0, 0.0]) for _ in range(ROWS))})) == picture(state)
    target = container(make([0.0, 0.0]) for _ in range(ROWS))
    held = target[7]
    stored.restore({"q": target})
    assert target[7] is held
    assert list(held) == [7, 1]


def test_only_the_rows_in_use_are_filled():
    state = {"replay": replay()}
    target = replay(observe=lambda rng: np.zeros(8, np.float32))
    held = target[70].obs
    batch = np.zeros((2, 8), np.float32)
    target[90] = target[90]._replace(obs=batch[1])
    assert in_use.items_in_use(list(target)) == [69, 70, 90]
    assert picture(by_columns(state).restore({"replay": target})["replay"]) == picture(state["replay"])
    assert target[70].obs is held


def test_a_full_replay_is_not_in_memory_twice(monkeypatch):
    monkeypatch.setattr(in_use, "COPY_BUDGET", 1000)
    target = replay()
    arrays = [weakref.ref(row.obs) for row in target]
    by_columns({"replay": replay()}).restore({"replay": target})
    assert all(row.obs is array() for row, array in zip(target, arrays, strict=True))


def test_a_live_object_amid_a_deques_rows_is_filled_or_missed():
    def build(thing):
        return {"x": deque((index, thing if index in (5, 6) else None) for index in range(ROWS))}

    own = Thing(number=0)
    by_columns(build(Thing(number=3))).restore(build(own))
    assert own.number == 3
    with pytest.raises(rlstash.StateMismatch, match="'x/5/1': the target has a Thing"):
        by_columns(build(None)).restore(build(own))


@pytest.mark.parametrize("container", [list, deque, lambda rows: dict(enumerate(rows))])
def test_a_table_whose_rows_the_script_has_resized_is_named(container):
    stored = by_columns({"q": container(np.ones(18) for _ in range(ROWS))})
    with pytest.warns(rlstash.InexactWarning, match="'q/0' goes back to its saved capacity"):
        stored.restore({"q": container(np.zeros(20) for _ in range(ROWS))})


def test_a_save_warns_of_what_lies_inside_the_rows():
    with pytest.warns(rlstash.InexactWarning, match="'x/39' holds Thing instances"):
        by_columns({"x": [deque(Thing(number=index) for index in range(20)) for _ in range(40)]})
    with pytest.warns(rlstash.InexactWarning, match=r"The keys of 'x/\d+/1' are ids"):
        by_columns({"x": [(row.obs, {id(row.obs): 1}) for row in replay()]})


def test_objects_that_may_not_be_made_go_into_the_targets_or_are_refused():
    with pytest.warns(rlstash.InexactWarning, match=r"rlstash.register\(Thing\)"):
        stored = by_columns({"x": deque(Thing(number=index, act=abs) for index in range(ROWS))})
    things = deque(Thing(number=0, act=abs) for _ in range(ROWS))
    assert [thing.number for thing in stored.restore({"x": things})["x"]] == list(range(ROWS))
    assert things[5].number == 5
    with pytest.raises(rlstash.StateMismatch, match=r"(?s)'x/0': stored a Thing.*rlstash.register\(Thing\)"):
        stored.restore({"x": deque()})


def test_a_value_that_cannot_be_saved_is_named_by_its_path():
    rows = some_episodes()
    rows[7][0] = rows[7][0]._replace(done={"moves": iter([1])})
    with pytest.raises(rlstash.UnsupportedState, match="'x/7/0/done/moves'"):
        Stored({"x": rows})


def test_no_code_of_a_rows_class_runs():
    calls = []

    @rlstash.register
    class Spying:
        def __setattr__(self, name, value):
            calls.append(name)

        reward = property(calls.append, lambda _, value: calls.append(value))

    rows = [Spying() for _ in range(ROWS)]
    for index, row in enumerate(rows):
        vars(row).update(reward=index, action=-index)
    assert picture(by_columns({"x": rows}).restore({"x": None})["x"]) == picture(rows)
    assert not calls


def test_buffers_with_long_lists_keep_their_ring_hints():
    buffers = [{"obs": np.zeros((100, 200)), "count": 3, "infos": [None] * 100} for _ in range(8)]
    for buffer in buffers:
        rlstash.ring(buffer, "obs", added="count")
    assert [blob.ring for blob in Stored({"x": buffers}).blobs] == [(100, 3)] * 8


def test_replays_in_a_list_that_is_no_records_are_records_themselves():
    agents = [{"replay": list(replay(ROW_TYPES["dict"]))} for _ in range(8)]
    assert len(by_columns({"named": tuple(agents[:5]), "agents": agents}).blobs) < 300


def test_a_models_weights_keep_their_own_blobs():
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(300)))
    assert "columns" not in Stored({"model": model, "weights": model.state_dict()}).structure


# Any values at all


def random_value(rng, pool, depth):
    if pool and rng.random() < 0.15:
        return rng.choice(pool)

    def several(count=None):
        return [random_value(rng, pool, depth - 1) for _ in range(rng.randrange(4) if count is None else count)]

    leaves = [
        lambda: rng.choice([None, True, 3, -(1 << 40), 1 << 70, 0.5, "", "é", b"b", Move.LEFT, np.int8(3), 1j]),
        lambda: np.full(rng.choice([(), (0,), (2,), (3,), (2, 2)]), rng.randrange(99), rng.choice(["f4", "i8"])),
    ]
    branches = [
        several,
        lambda: tuple(several()),
        lambda: deque(several(), rng.choice([None, 5])),
        lambda: dict(zip(rng.sample(["a", "b", "c", 1, (2, "d")], 3), several(), strict=False)),
        lambda: rng.choice([Transition, Step, FrozenStep])(*several(5)),
    ]
    pool.append(rng.choice(leaves + branches if depth > 0 else leaves)())
    return pool[-1]


@pytest.mark.parametrize("seed", range(40))
def test_any_values_with_any_sharing_come_back_whatever_the_target_held(seed, monkeypatch):
    monkeypatch.setattr(_capture, "_FEWEST_RECORDS", 2)
    monkeypatch.setattr(choosing, "ENOUGH_ROWS", 2)

    def build(seed):
        rng = random.Random(seed)
        pool = []
        state = {name: [random_value(rng, pool, 2) for _ in range(rng.randrange(12))] for name in "abc"}
        return state | {"d": random_value(rng, pool, 1), "e": [(index,) for index in range(3)]}

    state = build(seed)
    stored = assert_comes_back(state)
    with warnings.catch_warnings(action="ignore", category=rlstash.InexactWarning):  # of what that target loses
        assert picture(stored.restore(build(seed + 1))) == picture(state)
    for name in "abc":
        assert picture(stored.restore([], name)) == picture(state[name])


def test_any_edit_of_the_columns_or_their_bytes_gives_data_or_an_rlstash_error(monkeypatch):
    monkeypatch.setattr(_capture, "_FEWEST_RECORDS", 2)
    monkeypatch.setattr(choosing, "ENOUGH_ROWS", 2)
    state = of_every_column()
    sound = by_columns(state)
    assert {column[0] for column in sound.structure["columns"]} == columns.TAGS
    rng = random.Random(0)
    refused = 0
    for _ in range(200):
        stored = copy.deepcopy(sound)
        places = [stored.structure["columns"], stored.structure["root"]]
        for place in places:
            places += [item for item in place if isinstance(item, list) and item]
        place = rng.choice(places)
        if rng.random() < 0.3:
            blob = rng.randrange(len(stored.bytes))
            stored.bytes[blob] = bytes(rng.choices([0, 1, 2, 127, 255], k=len(stored.bytes[blob])))
        else:
            place[rng.randrange(len(place))] = rng.choice([None, -1, 0, 1, 2, 3, 1 << 40, "dict", "<f8", [], True])
        for read in [
            stored.load,
            functools.partial(tree.outline, stored.structure, stored.fill),
            functools.partial(stored.restore, dict.fromkeys(state)),
            functools.partial(stored.restore, of_every_column()),
        ]:
            try:
                with warnings.catch_warnings(action="ignore"):
                    read()
            except rlstash.Error:
                refused += 1
    assert refused > 200
