"""A flashbax buffer whose envs are shared out among the processes of a job."""

import flashbax
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import rlstash

ENVS, ROWS, STEPS = 64, 1000, 10
MESH = Mesh(np.array(jax.devices()), ("envs",))
BY_ENV = NamedSharding(MESH, P("envs"))
SETTINGS = {"sample_batch_size": 2, "sample_sequence_length": 2, "period": 1, "min_length_time_axis": 2}


def rollout(seed, steps):
    return np.random.default_rng(seed).random((ENVS, steps, 16), np.float32)


def train(folder, stop, is_mapped):
    """With `is_mapped`, each env has a buffer of its own, so that the cursors are sharded too."""
    batch = 1 if is_mapped else ENVS
    buffer = flashbax.make_trajectory_buffer(add_batch_size=batch, max_length_time_axis=ROWS, **SETTINGS)
    if is_mapped:
        replay = jax.jit(lambda: jax.vmap(buffer.init)(np.zeros((ENVS, 16), np.float32)), out_shardings=BY_ENV)()
        add = jax.jit(jax.vmap(lambda replay, rows: buffer.add(replay, rows[None])), donate_argnums=0)
    else:
        replay = buffer.init(np.zeros(16, np.float32))  # the first `add` shards it
        add = jax.jit(buffer.add, donate_argnums=0)
    written = 0
    for update in rlstash.Run(folder, ranks=True).loop(range(stop), every=1):
        rows = rollout(update, STEPS if update else ROWS - 30)
        replay = add(replay, jax.make_array_from_callback(rows.shape, BY_ENV, rows.__getitem__))
        written += rows.shape[1]
        rlstash.ring(replay, "experience", added=lambda: written, axis=2 if is_mapped else 1)  # noqa: B023
    assert not replay.experience.is_fully_replicated


def check(folder):
    expected = np.concatenate([rollout(0, ROWS - 30), *(rollout(update, STEPS) for update in range(1, 6))], axis=1)
    expected[:, :20] = expected[:, ROWS:]
    for is_mapped in False, True:
        location = folder / str(is_mapped)
        for stop in 3, 6:
            train(location, stop, is_mapped)
        checkpoint = rlstash.open(location)
        assert np.array_equal(checkpoint.load("replay/experience").reshape(ENVS, ROWS, 16), expected[:, :ROWS])
        assert checkpoint._reader.stored.head.new_bytes < 0.1 * expected.nbytes
