"""Rings whose rows lie along another axis than the first."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rlstash
from rlstash import tree
from rlstash.store import changes
from rlstash.tree import strided
from tree_helpers import Stored


class Rollouts:
    """Arrays of [envs, rows, ...]. `make` gives an array of zeros for a shape."""

    def __init__(self, envs=64, rows=1000, make=lambda shape: np.zeros(shape, np.float32), axis=1):
        self.obs = make((envs, rows, 16))
        self.reward = make((envs, rows))
        self.added = 0
        if axis is not None:
            rlstash.ring(self, "obs", "reward", added="added", axis=axis)

    def add(self, count):
        rng = np.random.default_rng(self.added)
        for array in np.asarray(self.obs), np.asarray(self.reward):
            rows = np.arange(self.added, self.added + count) % array.shape[1]
            array[:, rows] = rng.random((len(array), count, *array.shape[2:]), np.float32)
        self.added += count


def assert_saved(run, buffer):
    stored = rlstash.open(run).load("buffer")
    assert np.array_equal(stored["obs"], buffer.obs)
    assert np.array_equal(stored["reward"], buffer.reward)


def share_written(run):
    head = rlstash.open(run)._reader.stored.head
    return head.new_bytes / head.total_bytes


@pytest.fixture
def hashed(monkeypatch):
    """The size of each piece that a save hashes while its caller waits."""
    sizes, digest = [], changes.xxh3_128_digest
    monkeypatch.setattr(changes, "xxh3_128_digest", lambda data: sizes.append(len(data)) or digest(data))
    return sizes


LAYOUTS = {
    "C": lambda shape: np.zeros(shape, np.float32),
    "Fortran": lambda shape: np.zeros(shape, np.float32, "F"),
    "rows first": lambda shape: np.zeros((shape[1], shape[0], *shape[2:]), np.float32).swapaxes(0, 1),
    "gaps": lambda shape: np.zeros((*shape, 2), np.float32)[..., 0],
    "reversed": lambda shape: np.zeros(shape, np.float32)[::-1, ::-1],
    "torch": torch.zeros,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_percent_new_rows_cost_little_and_come_back_in_place(tmp_path, layout):
    buffer = Rollouts(make=LAYOUTS[layout])
    buffer.add(985)
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"buffer": buffer})
        for step in 1, 2, 3:  # partly filled, across the end, and full
            buffer.add(10)
            run.save(step, {"buffer": buffer})
            assert share_written(run) < 0.03
            assert_saved(run, buffer)
    target = Rollouts(make=LAYOUTS[layout])
    obs = target.obs
    rlstash.open(tmp_path).restore({"buffer": target})
    assert target.obs is obs
    assert_saved(tmp_path, target)


def test_a_save_hashes_only_a_slice_of_old_rows(tmp_path, hashed):
    buffer = Rollouts(envs=512)
    buffer.add(1000)
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"buffer": buffer})
        buffer.add(10)
        run.save(1, {"buffer": buffer})
    assert 0 < sum(hashed) < buffer.obs.nbytes / 5


@settings(max_examples=60)
@given(st.data())
def test_any_axis_of_any_layout_comes_back_as_without_the_hint(data):
    shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 3, 5]), min_size=1, max_size=4))
    order = data.draw(st.permutations(range(len(shape))))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    convert = data.draw(st.sampled_from([np.asarray, torch.from_numpy, jnp.asarray]))
    array = convert(np.arange(np.prod(shape), dtype=np.int32).reshape(shape).transpose(order))
    plain = Stored({"x": array, "added": 1})
    hinted = Stored(rlstash.ring({"x": array, "added": 1}, "x", added="added", axis=axis))

    rows = [np.sort(row, None).tolist() for row in np.moveaxis(np.asarray(array), axis, 0)]
    if np.prod(shape):
        stored_rows = np.frombuffer(hinted.bytes[0], np.int32).reshape(len(rows), -1)
        assert np.sort(stored_rows).tolist() == rows
    for read in Stored.load, lambda stored: stored.restore({"x": None, "added": 0}):
        ours, theirs = np.asarray(read(hinted)["x"]), np.asarray(read(plain)["x"])
        assert np.array_equal(ours, array)
        assert ours.strides == theirs.strides


@pytest.mark.parametrize("dtype", ["u1", ">f8", "M8[s]", "U3", [("a", "u1"), ("b", "f4")], jnp.bfloat16])
@pytest.mark.parametrize("shape", [(300, 700), (70, 130, 3), (3, 50, 70, 2)])
def test_tiles_cover_a_transpose(shape, dtype, monkeypatch):
    monkeypatch.setattr(strided, "_TILE_ITEMS", 500)
    monkeypatch.setattr(strided, "_THREAD_BYTES", 1000)
    raw = np.random.default_rng(0).bytes(np.prod(shape) * np.dtype(dtype).itemsize)
    source = np.frombuffer(raw, dtype).reshape(shape).swapaxes(0, 1)
    target = np.zeros(source.shape, dtype)
    strided.copy(target, source)
    assert target.tobytes() == source.tobytes()


def test_views_and_left_out_parts_of_a_ring_come_back(tmp_path):
    class Buffer(Rollouts):
        def __init__(self):
            super().__init__(envs=4, rows=9)
            self.first_env = self.obs[0]

        def state_dict(self):
            return {"obs": self.obs[:], "added": self.added}

        def load_state_dict(self, state):
            self.obs[:], self.added = state["obs"], state["added"]

    old, new = Buffer(), Buffer()
    with rlstash.Run(tmp_path) as run:
        for _ in run.steps({"buffer": old}, 1):
            old.add(5)
    rlstash.Run(tmp_path).resume({"buffer": new})
    assert np.array_equal(new.obs, old.obs)
    assert np.array_equal(new.reward, old.reward)
    assert np.shares_memory(new.first_env, new.obs)


@pytest.mark.parametrize("layout", ["C", "torch"])
def test_views_of_a_ring_cost_only_their_new_rows_too(tmp_path, layout):
    def with_views():
        buffer = Rollouts(make=LAYOUTS[layout])
        buffer.position, buffer.next_obs = buffer.obs[..., :3], buffer.obs[:, 1:]
        return buffer

    old, new = with_views(), with_views()
    with rlstash.Run(tmp_path) as run:
        for step, count in enumerate([1000, 10]):
            old.add(count)
            run.save(step, {"buffer": old})
    assert share_written(tmp_path) < 0.03
    assert np.array_equal(rlstash.open(tmp_path).load("buffer/next_obs"), old.next_obs)
    rlstash.Run(tmp_path).resume({"buffer": new})
    assert_saved(tmp_path, new)
    assert np.shares_memory(new.position, new.obs)


def test_the_latest_hint_gives_the_axis():
    buffer = Rollouts(envs=3, rows=5, axis=0)
    buffer.add(5)
    rlstash.ring(buffer, "obs", added="added", axis=-2)
    stored = Stored(buffer)
    assert [blob.ring for blob in stored.blobs] == [(5, 5), (3, 5)]
    assert np.array_equal(stored.load("obs"), buffer.obs)


def test_a_changed_axis_has_all_rows_saved(tmp_path):
    state = {"x": np.zeros((2000, 2000), np.float32), "added": 1000}
    state["x"][1500, 1700] = 1
    with rlstash.Run(tmp_path) as run:
        for axis in 1, 0:
            state["x"] = jnp.asarray(state["x"])
            state["added"] += 1
            run.save(state["added"], rlstash.ring(state, "x", added="added", axis=axis))
    assert np.array_equal(rlstash.open(tmp_path).load("x"), state["x"])


@pytest.mark.parametrize(("before", "after"), [(None, 1), (1, None), (1, 1)])
def test_a_restart_may_add_or_remove_the_hint(tmp_path, hashed, before, after):
    old, new = Rollouts(envs=256, axis=before), Rollouts(envs=256, axis=after)
    old.add(1000)
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"buffer": old})
    with rlstash.Run(tmp_path) as run:
        run.resume({"buffer": new})
        for buffer in old, new:
            buffer.add(10)
        run.save(1, {"buffer": new})
    assert_saved(tmp_path, old)
    if before == after:
        assert share_written(tmp_path) < 0.03
        assert sum(hashed) < old.obs.nbytes / 2


def test_a_wrong_axis_is_caught_and_dropped(tmp_path):
    state = {"x": np.random.default_rng(0).random((1000, 64, 16)), "added": 1000}
    rlstash.ring(state, "x", added="added", axis=1)
    with rlstash.Run(tmp_path) as run:
        run.save(0, state)
        state["x"][:10] = 0
        state["added"] += 10
        with pytest.warns(rlstash.InexactWarning, match="'x' changed that its ring hint calls old.*`axis`"):
            run.save(1, state)
    assert np.array_equal(rlstash.open(tmp_path).load("x"), state["x"])


@pytest.mark.parametrize(
    ("axis", "error", "words"),
    [
        (2, ValueError, r"axis=2, but holds an array of shape \(64, 1000\)"),
        (-3, ValueError, "axis=-3, but"),
        (1.0, TypeError, "axis must be an integer"),
        (True, TypeError, "axis must be an integer"),
        ((0, 1), TypeError, "axis must be an integer"),
    ],
)
def test_a_bad_axis_is_refused(axis, error, words):
    with pytest.raises(error, match=words):
        Rollouts(axis=axis)


def test_an_array_that_comes_late_must_have_the_axis():
    buffer = Rollouts()
    buffer.reward = np.zeros(5)
    with pytest.raises(rlstash.UnsupportedState, match=r"'obs', 'reward' has axis=1, but holds .* \(5,\)"):
        tree.capture(buffer)


def test_only_a_ring_that_is_stored_in_another_order_needs_version_2():
    assert Stored(Rollouts(envs=1, rows=3)).structure["version"] == 1
    assert Stored(Rollouts(envs=2, rows=3, make=LAYOUTS["rows first"])).structure["version"] == 1
    assert Stored(Rollouts(envs=2, rows=3)).structure["version"] == 2


def test_a_malformed_layout_is_damage():
    stored = Stored(Rollouts(envs=2, rows=3))
    node = stored.structure["root"][2][2][0]
    node[4]["layout"] = [0, 0, 1]
    with pytest.raises(rlstash.CorruptCheckpoint, match="bad layout"):
        stored.load()


# JAX, where each update gives new arrays, in a new object.


class AsTuple(NamedTuple):
    rows: dict
    added: jax.Array


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class AsPytree:
    rows: dict
    added: jax.Array

    def tree_flatten(self):
        return tuple(vars(self).values()), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def filled(cls, seed=0, added=1000):
    obs = np.random.default_rng(seed).random((512, 1000, 16), np.float32)
    return cls({"obs": jnp.asarray(obs), "done": jnp.zeros(obs.shape, bool)}, jnp.int32(added))


def add(buffer):
    rows = (buffer.added + jnp.arange(10)) % 1000
    new = {name: array.at[:, rows].set(jnp.ones((), array.dtype)) for name, array in buffer.rows.items()}
    return type(buffer)(new, buffer.added + 10)


def marked(buffer):
    return rlstash.ring(buffer, "rows", added=lambda: buffer.added, axis=1)


def assert_jax_saved(run, buffer):
    target = jax.tree.map(jnp.zeros_like, buffer)
    restored = rlstash.open(run).restore({"buffer": target})["buffer"]
    assert jax.tree.all(jax.tree.map(np.array_equal, restored, buffer))


@pytest.mark.parametrize(("cls", "donated"), [(AsTuple, ()), (AsPytree, 0)])
def test_what_a_jax_update_returns_goes_on_from_the_last_save(tmp_path, hashed, cls, donated):
    first = marked(jax.jit(add)(filled(cls)))  # memory that JAX has borrowed from NumPy cannot be donated
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"buffer": first})
        run.flush()
        second = marked(jax.jit(add, donate_argnums=donated)(first))
        run.save(1, {"buffer": second})
    if donated != ():  # it has the memory of the first
        assert 0 < sum(hashed) < second.rows["obs"].nbytes / 5
    assert share_written(tmp_path) < 0.03
    assert_jax_saved(tmp_path, second)


def test_a_holder_of_a_jax_buffer_is_marked_once():
    class Agent:
        pass

    agent = Agent()
    agent.replay = AsTuple({"obs": jnp.zeros((2, 1000))}, jnp.int32(0))
    rlstash.ring(agent, "replay.rows", added="replay.added", axis=1)
    agent.replay = add(agent.replay)
    assert [blob.ring for blob in tree.capture(agent).blobs] == [(1000, 10), None]


def test_another_jax_buffer_is_not_taken_for_the_last_one(tmp_path):
    first, other = filled(AsTuple), filled(AsTuple, seed=1, added=1010)
    other.rows["done"] = other.rows["done"].at[0, 700].set(True)  # its newest rows are zeros, as the first's are
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"buffer": marked(first)})
        run.save(1, {"buffer": marked(other)})
    assert_jax_saved(tmp_path, other)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_new_jax_array_may_differ_in_old_rows_too(tmp_path, axis):
    first = jnp.asarray(np.random.default_rng(0).random((3000, 3000), np.float32))
    second = first.at[2500, 2500].set(-1)
    with rlstash.Run(tmp_path) as run:
        for added, array in (3010, first), (3020, second):
            run.save(added, rlstash.ring({"x": array, "added": added}, "x", added="added", axis=axis))
    assert np.array_equal(rlstash.open(tmp_path).load("x"), second)


def test_one_mark_keeps_the_saves_of_a_jax_buffer_small(tmp_path):
    obs = jnp.asarray(np.random.default_rng(0).random((63, 1000, 16), np.float32))
    state = rlstash.ring({"obs": obs, "added": 1000}, "obs", added="added", axis=1)
    del obs
    with rlstash.Run(tmp_path) as run:
        for step in range(3):
            state = {"obs": state["obs"].at[:, 10 * step : 10 * step + 10].set(step), "added": state["added"] + 10}
            run.save(step, state)
    assert share_written(tmp_path) < 0.03
    assert np.array_equal(rlstash.open(tmp_path).load("obs"), state["obs"])


# Upkeep


def pack_bytes(location):
    return sum(pack.stat().st_size for pack in (location / "packs").iterdir())


def test_no_save_of_a_lap_rewrites_old_rows_and_nor_does_a_restart(tmp_path):
    buffer = Rollouts()
    buffer.add(1300)
    for steps in range(9), range(9, 22):
        with rlstash.Run(tmp_path, keep=rlstash.Keep(last=2)) as run:
            run.resume({"buffer": buffer})
            for step in steps:
                buffer.add(50)
                run.save(step, {"buffer": buffer})
                run.flush()
                assert step == 0 or share_written(run) < 0.07
                assert pack_bytes(tmp_path) < 1.6 * buffer.obs.nbytes
    assert_saved(tmp_path, buffer)


def test_packs_that_a_ring_never_quite_overwrites_do_not_fill_the_disk(tmp_path):
    rng = np.random.default_rng(0)
    state = rlstash.ring({"x": rng.random((512, 1024)), "added": 0}, "x", added="added")
    with rlstash.Run(tmp_path, keep=rlstash.Keep(last=1)) as run:
        for step in range(24):
            rows = np.arange(state["added"], state["added"] + 128) % 512
            changing = rows[rows % 32 >= step // 4]  # in each lap, some more rows get the values that they had
            state["x"][changing] = rng.random((len(changing), 1024))
            state["added"] += 128
            run.save(step, state)
    assert pack_bytes(tmp_path) < 2 * state["x"].nbytes
