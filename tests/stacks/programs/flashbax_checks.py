"""Saves of flashbax's buffers, with and without `ring`. The argument is a folder to write in."""

import sys
import warnings
from pathlib import Path
from unittest import mock

import flashbax
import jax
import numpy as np

import rlstash
from rlstash.store import changes

warnings.simplefilter("error", rlstash.StashWarning)
ENVS, ROWS, STEPS = 512, 1000, 10
SETTINGS = {"add_batch_size": ENVS, "sample_batch_size": 2, "sample_sequence_length": 2, "period": 1}
SETTINGS |= {"max_length_time_axis": ROWS, "min_length_time_axis": 2}
ITEM = {"obs": np.zeros(16, np.float32), "reward": np.float32(0)}


def rollout(seed, steps=STEPS, shape=(ENVS,)):
    rng = np.random.default_rng(seed)
    return {name: rng.random((*shape, steps, *np.shape(item)), np.float32) for name, item in ITEM.items()}


def assert_cheap(folder):
    head = rlstash.open(folder)._reader.stored.head
    assert 0 < head.new_bytes < 0.03 * head.total_bytes


def assert_equal(one, other):
    assert jax.tree.all(jax.tree.map(np.array_equal, one, other))


def in_a_loop(folder, buffer, add, stop):
    replay = add(buffer.init(ITEM), rollout(99, 970))
    written = 970
    for update in rlstash.Run(folder).loop(range(stop), every=1):
        replay = add(replay, rollout(update))
        written += STEPS
        rlstash.ring(replay, "experience", added=lambda: written, axis=1)  # noqa: B023
    return replay


def in_steps(folder, buffer, add, stop):
    state = {"replay": add(buffer.init(ITEM), rollout(99, 970)), "written": 970}
    for update in rlstash.Run(folder).steps(state, stop, every=1):
        state["replay"] = add(state["replay"], rollout(update))
        state["written"] += STEPS
        rlstash.ring(state["replay"], "experience", added=lambda: state["written"], axis=1)
    return state["replay"]


def a_marked_state_is_cheap_and_resumes(folder, train, buffer, donated):
    add = jax.jit(buffer.add, donate_argnums=donated)
    with mock.patch.object(changes, "xxh3_128_digest", wraps=changes.xxh3_128_digest) as digest:
        unbroken = train(folder / "unbroken", buffer, add, 6)
    hashed = sum(len(call.args[0]) for call in digest.call_args_list)
    if donated != ():  # it keeps its memory, so only the last save looks at all rows
        assert hashed < 2.5 * unbroken.experience["obs"].nbytes
    assert_cheap(folder / "unbroken")
    train(folder / "broken", buffer, add, 3)
    assert_equal(train(folder / "broken", buffer, add, 6), unbroken)


def an_unmarked_state_is_cheap_in_bytes(folder, init, add, shape):
    replay = add(init(ITEM), rollout(99, 970, shape))
    with rlstash.Run(folder) as run:
        run.save(0, {"replay": replay})
        replay = add(replay, rollout(0, STEPS, shape))
        run.save(1, {"replay": replay})
    assert_cheap(folder)
    assert_equal(rlstash.open(folder).restore({"replay": init(ITEM)})["replay"], replay)


def a_hint_that_does_not_fit_the_cursor_is_not_used(folder, buffer):
    replay = buffer.add(buffer.init(ITEM), rollout(99, 500))
    with rlstash.Run(folder) as run, warnings.catch_warnings(record=True, action="always") as seen:
        for update in 1, 2:
            replay = buffer.add(replay, rollout(update))
            rlstash.ring(replay, "experience", added=lambda: update * STEPS, axis=1)  # noqa: B023 - it lacks the 500
            run.save(update, {"replay": replay})
    assert "does not fit the buffer's own cursor" in str(seen[0].message)
    assert_equal(rlstash.open(folder).load("replay/experience"), replay.experience)


root = Path(sys.argv[1])
plain = flashbax.make_trajectory_buffer(**SETTINGS)
queue = flashbax.make_trajectory_queue(ROWS, ENVS, STEPS, 2)
a_marked_state_is_cheap_and_resumes(root / "loop", in_a_loop, plain, donated=())
a_marked_state_is_cheap_and_resumes(root / "steps", in_steps, plain, donated=0)
a_hint_that_does_not_fit_the_cursor_is_not_used(root / "misfit", plain)
an_unmarked_state_is_cheap_in_bytes(root / "queue", queue.init, queue.add, (ENVS,))
an_unmarked_state_is_cheap_in_bytes(
    root / "vmap", lambda item: jax.vmap(lambda _: plain.init(item))(np.arange(2)), jax.vmap(plain.add), (2, ENVS)
)
