"""Sharded arrays with no framework and no job: each rank is a snapshot in memory."""

import copy
import itertools
import tracemalloc

import numpy as np
import pytest

import rlstash
from rlstash import CorruptCheckpoint, StateMismatch, tree
from rlstash.tree import dropping, memory
from rlstash.tree.array_adapter import NUMPY
from rlstash.tree.sharded import Piece, Sharded
from tree_helpers import Stored


class Job:
    def __init__(self, states):
        self.ranks = [Stored(state) for state in states]
        self.opened = []

    def of_rank(self, rank):
        self.opened.append(rank)
        return self.ranks[rank].structure, self.ranks[rank].fill

    def encoded(self, rank=0):
        own = self.ranks[rank]
        return tree.joined(own.structure, own.fill, rank, len(self.ranks), self.of_rank)

    def bytes_read(self):
        return sum(out.nbytes for rank in self.ranks for batch in rank.batches for _, _, out in batch)


def cut(whole, boxes, group=""):
    pieces = [Piece(tuple(axis.start for axis in box), whole[*box, ...].copy(), NUMPY) for box in boxes]
    return Sharded(whole.dtype, whole.shape, pieces, group=group)


def rows(whole, rank, size, axis=0, **options):
    step = -(-whole.shape[axis] // size)
    box = [slice(0, length) for length in whole.shape]
    box[axis] = slice(min(rank * step, whole.shape[axis]), (rank + 1) * step)
    return cut(whole, [box], **options)


def assert_holds(sharded, whole):
    for piece in sharded.pieces:
        np.testing.assert_array_equal(piece.array, whole[*piece.block, ...], strict=True)


def random_layout(rng, shape, ranks):
    """Deal a random grid out to the ranks: some get no box, some several, and some boxes have replicas."""
    axes = []
    for length in shape:
        cuts = sorted([0, length, *rng.integers(0, length + 1, rng.integers(3)).tolist()])
        axes.append([slice(*pair) for pair in itertools.pairwise(cuts)])
    layout = [[] for _ in range(ranks)]
    for box in itertools.product(*axes):
        for rank in set(rng.integers(ranks, size=rng.integers(1, 3))):
            layout[rank].append(box)
    return layout


@pytest.mark.parametrize("window", [memory.WINDOW, 24])
def test_any_layout_goes_into_any_other(window, monkeypatch):
    monkeypatch.setattr(memory, "WINDOW", window)
    for seed in range(150):
        rng = np.random.default_rng(seed)
        shape = rng.integers(0 if seed % 10 == 0 else 1, 7, rng.integers(4)).tolist()
        whole = np.asarray(rng.integers(1, 250, shape)).astype(rng.choice(["u1", "f2", "f8", "U3"]))
        sharded = Job([{"w": cut(whole, boxes)} for boxes in random_layout(rng, shape, rng.integers(1, 5))])
        plain = Stored({"w": np.array(whole, order=rng.choice(["C", "F"]))})
        rank = int(rng.integers(len(sharded.ranks)))
        for encoded in sharded.encoded(rank), (plain.structure, plain.fill):
            for boxes in random_layout(rng, shape, 3):
                target = cut(np.zeros_like(whole), boxes)
                if seed % 2:
                    target.pieces = [piece._replace(array=np.array(piece.array, order="F")) for piece in target.pieces]
                assert tree.restore(*encoded, {"w": target})["w"] is target
                assert_holds(target, whole)
            for target in None, np.zeros_like(whole, order="F"):
                np.testing.assert_array_equal(tree.restore(*encoded, {"w": target})["w"], whole, strict=True)
            np.testing.assert_array_equal(tree.load(*encoded, "w"), whole, strict=True)


def test_any_range_of_bytes_of_the_whole_can_be_read():
    whole = np.arange(60, dtype=np.int32).reshape(3, 4, 5)
    structure, fill = Job([{"w": rows(whole, rank, 3, axis=1)} for rank in range(3)]).encoded()
    (entry,) = tree.outline(structure, fill)
    assert (entry.kind, entry.shape) == ("int32", whole.shape)
    for start, stop in (0, 240), (3, 6), (17, 203), (239, 240):
        out = np.empty(stop - start, np.uint8)
        fill([(entry.blob, start, out)])
        assert out.tobytes() == whole.tobytes()[start:stop]


def test_the_same_layout_opens_no_other_rank_and_reads_straight_into_the_piece(monkeypatch):
    monkeypatch.setattr("rlstash.tree.planner._UNCHECKED_BYTES", 0)
    whole = np.arange(40.0).reshape(5, 8)
    job = Job([{"w": rows(whole, rank, 4, axis=1)} for rank in range(4)])
    target = rows(np.zeros_like(whole), 2, 4, axis=1)
    tree.restore(*job.encoded(2), {"w": target})
    assert_holds(target, whole)
    assert job.opened == []
    ((_, _, out),) = itertools.chain(*job.ranks[2].batches)
    assert np.shares_memory(out, target.pieces[0].array)


@pytest.mark.parametrize("axis", [0, 1])
def test_another_layout_opens_only_the_ranks_that_it_needs(axis):
    whole = np.arange(64 * 64).reshape(64, 64)
    job = Job([{name: rows(whole, rank, 32, axis) for name in "ab"} for rank in range(32)])
    target = {name: rows(np.zeros_like(whole), 6, 8, axis) for name in "ab"}
    tree.restore(*job.encoded(6), target)
    assert_holds(target["b"], whole)
    assert job.opened == [24, 25, 26, 27]
    assert job.bytes_read() == 2 * whole.nbytes // 8


def test_a_cut_across_long_rows_reads_only_its_own_bytes():
    whole = np.random.default_rng(0).integers(0, 256, (4, 1 << 20), np.uint8)
    job = Job([{"w": rows(whole, rank, 2)} for rank in range(2)])
    target = rows(np.zeros_like(whole), 1, 4, axis=1)
    tree.restore(*job.encoded(), {"w": target})
    assert_holds(target, whole)
    assert job.bytes_read() == whole.nbytes // 4


def test_a_cut_across_short_rows_takes_bounded_memory(monkeypatch):
    monkeypatch.setattr(memory, "WINDOW", 1 << 18)
    whole = np.random.default_rng(0).integers(0, 256, (1 << 16, 64), np.uint8)
    job = Job([{"w": rows(whole, rank, 2)} for rank in range(2)])
    for rank in job.ranks:
        rank.batches = type("Forgetful", (), {"append": lambda *_: None})()
    target = rows(np.zeros_like(whole), 1, 4, axis=1)
    encoded = job.encoded()
    tracemalloc.start()
    tree.restore(*encoded, {"w": target})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_holds(target, whole)
    assert peak < whole.nbytes // 4


def test_a_rank_that_saved_alone_resumes_and_says_why_nobody_else_can(tmp_path):
    whole = np.arange(10.0)
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"first": np.ones(3), "w": rows(whole, 1, 2)})
    state = {"first": np.zeros(3), "w": rows(np.zeros(10), 0, 2)}
    with pytest.raises(StateMismatch, match=r"'w' is sharded, and its part \[0:5\].*ranks=True"):
        rlstash.open(tmp_path).restore(state)
    assert not state["first"].any()
    with pytest.raises(StateMismatch, match="ranks=True"):
        rlstash.open(tmp_path).load()
    state["w"] = rows(np.zeros(10), 1, 2)
    with rlstash.Run(tmp_path) as run:
        run.resume(state)
    assert_holds(state["w"], whole)


def test_arrays_of_other_groups_are_never_mixed_in():
    stages = np.arange(4.0), -np.arange(4.0)
    job = Job([{"w": rows(stages[rank // 2], rank % 2, 2, group=str(rank // 2))} for rank in range(4)])
    for rank in range(4):
        np.testing.assert_array_equal(tree.load(*job.encoded(rank), "w"), stages[rank // 2])


def test_two_arrays_that_spell_one_path_stay_apart_and_one_array_stays_one():
    def state(rank):
        one = rows(np.arange(4), rank, 2)
        return {"a/b": one, "a": {"b": rows(-np.arange(4), rank, 2)}, "again": one}

    data = tree.load(*Job([state(0), state(1)]).encoded())
    assert (data["a/b"].tolist(), data["a"]["b"].tolist()) == ([0, 1, 2, 3], [0, -1, -2, -3])
    assert data["again"] is data["a/b"]


def test_a_blob_has_its_box_in_its_path_and_its_twin():
    piece = Piece((2, 0), np.ones((1, 3)), NUMPY, twin=5)
    snapshot = tree.capture({"w": Sharded(np.dtype(float), (3, 3), [piece])})
    assert [(blob.path, blob.twin) for blob in snapshot.blobs] == [("w[2:3,0:3]", 5)]
    assert snapshot.structure["version"] == 2


def test_a_drop_frees_the_boxes_of_that_part_alone():
    job = Job([{name: rows(np.arange(4), rank, 2) for name in ("replay", "w")} for rank in range(2)])
    for rank in job.ranks:
        rank.structure, _, blobs = dropping.cut(rank.structure, ["replay"])
        assert blobs == {1}
    assert tree.load(*job.encoded(), "w").tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        (1, "O"),
        (2, [-4]),
        (2, [4, 1]),
        (3, {"axes": [0]}),
        (5, [[[3], [2], 0]]),
        (5, [[[-1], [5], 0]]),
        (5, [[[0], [4], -1]]),
        (5, [[[0], [4], 7]]),
        (5, [[[0], [4], 1 << 61]]),
        (5, [[[0], [4], 0]]),
        (5, [[0, 2, 0]]),
    ],
)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_malformed_node_is_damage(field, value, rank):
    job = Job([{"w": rows(np.arange(4), rank, 2)} for rank in range(2)])
    job.ranks[rank].structure["shared"][0][field] = value
    with pytest.raises(CorruptCheckpoint):
        tree.load(*job.encoded())


def test_a_node_that_the_table_does_not_name_is_damage():
    stored = Stored({"w": rows(np.arange(4), 0, 1)})
    inline = copy.deepcopy(stored.structure)
    inline["root"] = inline["shared"][0]
    for structure in inline, *(stored.structure | {"sharded": table} for table in ({}, {"w": 3}, {"w": "0"}, 4)):
        with pytest.raises(CorruptCheckpoint):
            tree.load(structure, stored.fill)
