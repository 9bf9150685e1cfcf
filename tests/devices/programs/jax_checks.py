"""Saves and restores of arrays that lie on all of JAX's devices. The argument is a folder to write in."""

import contextlib
import sys
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import rlstash
from publishing import Learner, assert_same_bits, contents_of
from rlstash import tree
from rlstash.tree import memory
from rlstash.tree.adapters.jax import devices
from tree_helpers import Stored

warnings.simplefilter("error", rlstash.StashWarning)
try:
    MESH = Mesh(np.array(jax.devices()[:2]), ("x",))
except (RuntimeError, AssertionError):
    sys.exit(77)
rng = np.random.default_rng(0)
compiles = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: compiles.append(event) if "backend_compile" in event else None
)


def put(values, *axes):
    return jax.device_put(values, NamedSharding(MESH, PartitionSpec(*axes)))


def any_range_of_any_sharding_is_read_right(folder):
    values = rng.integers(1 << 15, size=(10, 6, 7)).astype(np.int16)
    raw = values.tobytes()
    with jax.set_mesh(MESH) if hasattr(jax, "set_mesh") else contextlib.nullcontext():
        for axes, tile_bytes in ((), 260), (("x",), 30), ((None, "x"), 10):
            _, (blob,) = tree.capture(put(values, *axes))
            with mock.patch.object(devices, "TILE_BYTES", tile_bytes):
                for start, stop in [(0, len(raw)), *np.sort(rng.integers(len(raw), size=(20, 2))).tolist()]:
                    assert blob.data.read(start, stop).tobytes() == raw[start:stop]


def what_pmap_returns_is_read_right(folder):
    values = rng.integers(1 << 15, size=(MESH.size, 6, 7)).astype(np.int16)
    for axis in 0, 1:
        double = jax.pmap(lambda each: 2 * each, out_axes=axis)
        state = {"double": double, "result": double(values)}
        raw = np.moveaxis(2 * values, 0, axis).tobytes()
        _, (blob,) = tree.capture(state)
        with mock.patch.object(devices, "TILE_BYTES", 30):
            for start, stop in (0, len(raw)), (10, 40):
                assert blob.data.read(start, stop).tobytes() == raw[start:stop]


def a_large_array_compiles_once_and_small_ones_never(folder):
    values = [rng.integers(255, size=(rows, 84, 84), dtype=np.uint8) for rows in [1500, *range(20)]]
    values += [np.float32(3), rng.random(5) < 0.5, rng.random(5).astype(jax.numpy.bfloat16)]
    arrays = list(map(put, values))
    compiles.clear()
    with mock.patch.object(memory, "WINDOW", 4 << 20), rlstash.Run(folder) as run, jax.transfer_guard("disallow"):
        run.save(0, {"all": arrays})
    assert len(compiles) == 1, compiles
    shards = [shard.data for array in arrays for shard in array.addressable_shards]
    assert all(array._npy_value is None for array in arrays + shards), "a copy stays cached on the host"

    back = rlstash.open(folder).restore({"all": [put(np.zeros_like(each)) for each in values]})["all"]
    assert all(map(np.array_equal, back, values))
    assert all(new.sharding == old.sharding for new, old in zip(back, arrays, strict=True))


def a_replaced_ring_is_saved_anew(folder):
    class Buffer:
        count = 4000

    values = rng.random((4000, 1000), np.float32)
    buffer = Buffer()
    buffer.obs = first = put(values.copy())
    rlstash.ring(buffer, "obs", added="count")
    with rlstash.Run(folder) as run:
        run.save(0, {"buffer": buffer})
        values[3000:3010] = 0
        buffer.obs = put(values)
        run.save(1, {"buffer": buffer})
    assert np.array_equal(rlstash.open(folder).load("buffer/obs"), values)
    assert not first.is_deleted()


def only_the_new_rows_of_a_ring_along_axis_1_cross(folder):
    values = rng.random((1024, 1000, 16), np.float32)
    obs = put(values, "x").copy()
    write = jax.jit(lambda array, rows, value: array.at[:, rows].set(value), donate_argnums=0)
    with rlstash.Run(folder) as run, mock.patch.object(devices, "_fetch", wraps=devices._fetch) as fetch:
        for added in 1995, 2005:
            fetch.reset_mock()
            rows = np.arange(added - 10, added) % 1000
            obs = write(obs, rows, np.float32(added))
            values[:, rows] = added
            run.save(added, rlstash.ring({"obs": obs, "added": added}, "obs", added="added", axis=1))
    assert sum(np.prod(call.args[0].shape) for call in fetch.call_args_list) < values.size / 3
    assert np.array_equal(rlstash.open(folder).load("obs"), values)


def the_old_array_is_freed_only_if_the_device_is_full(folder):
    stored = Stored([put(np.ones(4, np.float32), "x")])
    old = put(np.zeros(4, np.float32), "x")
    stored.restore([old])
    assert not old.is_deleted()

    def put_if_room(*args, device_put=jax.device_put):
        if not old.is_deleted():
            raise ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 16 bytes.")
        return device_put(*args)

    with mock.patch.object(jax, "device_put", put_if_room):
        (new,) = stored.restore([old])
    assert new.tolist() == [1] * 4
    assert new.sharding == old.sharding
    assert stored.restore([old])[0].tolist() == [1] * 4  # as when a resume goes on to an older checkpoint


def donated_training_resumes_exactly(folder):
    def learn(state):
        key, draw = jax.random.split(state["key"])
        return {"key": key, "w": 0.9 * state["w"] + jax.random.normal(draw, (4, 3))}

    learn = jax.jit(learn, donate_argnums=0)

    def train(name, stop):
        state = {"key": put(jax.random.key(0)), "w": put(np.zeros((4, 3), np.float32))}
        with rlstash.Run(folder / name) as run:
            for _ in run.steps(state, stop, every=1):
                state.update(learn(dict(state)))
        return np.asarray(state["w"])

    train("broken", 2)
    assert np.array_equal(train("broken", 4), train("unbroken", 4))


def published_weights_reach_any_sharding(folder):
    learner = Learner({"rows": (600, 1000), "columns": (300, 400), "everywhere": (300, 400), "small": (4, 6)})
    layouts = [("x",), (None, "x"), (), ("x",)]

    def spread(weights, layouts):
        return {name: put(each.copy(), *axes) for (name, each), axes in zip(weights.items(), layouts, strict=True)}

    actor, follower = spread(learner.blank(), layouts[::-1]), rlstash.follow(folder)
    shardings = [each.sharding for each in actor.values()]
    with rlstash.Run(folder) as run:
        for step in range(3):
            weights = spread(learner.step(), layouts)
            compiles.clear()
            with jax.transfer_guard("disallow"):
                run.publish(step, weights, dtype="bfloat16")
            run.flush()
            assert follower.update(actor).step == step
            assert step == 0 or compiles == []
            assert_same_bits(actor, learner.cast())
            assert [each.sharding for each in actor.values()] == shardings
    assert contents_of(folder).chains


for check in (
    any_range_of_any_sharding_is_read_right,
    what_pmap_returns_is_read_right,
    a_large_array_compiles_once_and_small_ones_never,
    a_replaced_ring_is_saved_anew,
    only_the_new_rows_of_a_ring_along_axis_1_cross,
    the_old_array_is_freed_only_if_the_device_is_full,
    donated_training_resumes_exactly,
    published_weights_reach_any_sharding,
):
    check(Path(sys.argv[1], check.__name__))
