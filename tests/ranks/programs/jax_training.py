"""Training with sharded parameters, and an env and a NumPy generator on each rank. Each function is a job's script."""

import itertools
import os
import signal
import sys
import threading
import traceback
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import rlstash
from killed_programs import fingerprint

WIDTH = 12  # which 1, 2, 3, 4 and 6 devices can share
STEPS = 20

jax.config.update("jax_disable_most_optimizations", True)  # to compile sooner


class Env:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.position = np.zeros((WIDTH // jax.process_count(), WIDTH), np.float32)

    def step(self, push):
        self.position += push + self.rng.normal(size=self.position.shape) + np.random.normal()
        return self.position.copy()


def build():
    mesh = Mesh(np.array(jax.devices()), ("data",))
    rows, everywhere = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())

    def spread(values, sharding):
        return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])

    rng = np.random.default_rng(0)
    params = {"w": spread(rng.random((WIDTH, WIDTH), np.float32), rows), "b": spread(np.zeros(WIDTH, "f4"), everywhere)}
    keys = jax.random.wrap_key_data(spread(rng.integers(1 << 32, size=(WIDTH, 2), dtype=np.uint32), rows))
    adam = optax.adam(0.1)
    moments = jax.jit(adam.init)(params)  # they lie on one device until the first update
    np.random.seed(jax.process_index())
    return rows, TrainState(step=0, apply_fn=None, params=params, tx=adam, opt_state=moments), keys


def _update(learner, keys, obs):
    keys = jax.vmap(lambda key: jax.random.fold_in(key, 1))(keys)
    noise = jax.vmap(lambda key: jax.random.uniform(key, (WIDTH,)))(keys)

    def loss_of(params):
        return jnp.mean((jnp.tanh(obs @ params["w"] + params["b"]) - noise) ** 2)

    loss, grads = jax.value_and_grad(loss_of)(learner.params)
    return learner.apply_gradients(grads=grads), keys, loss


update = jax.jit(_update, donate_argnums=0)


def advance(rows, learner, keys, env, push):
    obs = jax.make_array_from_process_local_data(rows, env.step(push), (WIDTH, WIDTH))
    learner, keys, loss = update(learner, keys, obs)
    return learner, keys, float(loss)


def own_arrays(learner, keys):
    arrays = [*jax.tree.leaves(learner), jax.random.key_data(keys)]
    return [shard.data for array in arrays for shard in array.addressable_shards]


def report(label, learner, keys, env):
    specs = [tuple(leaf.sharding.spec) for leaf in jax.tree.leaves(learner)]
    print(f"{label}: {fingerprint(*own_arrays(learner, keys), env.position)} {specs}")


def with_loop(folder, every, fault):
    rows, learner, keys = build()
    env = Env(jax.process_index())
    push = 0.0
    for step in rlstash.Run(folder, ranks=True).loop(range(STEPS), every=every):
        learner, keys, push = advance(rows, learner, keys, env, push)
        report(f"step {step}", learner, keys, env)
        fault(step)
    report("end", learner, keys, env)


def with_steps(folder, every, fault):
    rows, learner, keys = build()
    state = {"learner": learner, "keys": keys, "env": Env(jax.process_index()), "push": 0.0}
    for step in rlstash.Run(folder, ranks=True).steps(state, STEPS, every=every):
        state["learner"], state["keys"], state["push"] = advance(rows, **state)
        report(f"step {step}", state["learner"], state["keys"], state["env"])
        fault(step)
    report("end", state["learner"], state["keys"], state["env"])


STYLES = {"loop": with_loop, "steps": with_steps}


def train(folder, style, every=1, victim=None, at_step=None, at_file_call=None, number=signal.SIGKILL, warns=None):
    """The rank `victim` sends itself a signal, in a step or just before a call on one of the run's files."""
    is_victim = jax.process_index() == victim
    calls = itertools.count()

    def in_step(step):
        if is_victim and step == at_step:
            os.kill(os.getpid(), number)

    def in_call(event, args):
        is_on_run = event.startswith(("open", "os.")) and args and str(args[0]).startswith(str(folder))
        if is_on_run and next(calls) == at_file_call and is_victim:
            os.kill(os.getpid(), number)

    sys.addaudithook(in_call)
    if warns:
        warnings.filterwarnings("always", f"(?s).*(?:{warns})", rlstash.StashWarning)
    try:
        STYLES[style](folder, every, in_step)
    except Exception:
        traceback.print_exc()
        os._exit(1)  # JAX's exit handler would wait for a killed rank's heartbeat
    return next(calls)


def lose_a_rank(folder, victim):
    """No rank is in a collective, so only rlstash can tell."""
    _, learner, _ = build()
    run = rlstash.Run(folder, ranks=True)
    run.save(1, {"learner": learner})
    run.flush()
    if jax.process_index() == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        run.save(2, {"learner": learner})
        run.flush()
    except rlstash.Error as error:
        print(error)
    os._exit(1)


def by_hand(folder, ending):
    """The last save is still being written as the script ends."""
    _, learner, keys = build()
    run = rlstash.Run(folder, ranks=True)
    may_write = threading.Event()

    def hold_back_packs(event, args):
        if event == "open" and "packs" in str(args[0]) and threading.current_thread() is not threading.main_thread():
            may_write.wait()

    def note_waiting(frame, event, arg):
        if event == "call" and frame.f_code is threading.Condition.wait.__code__:
            may_write.set()

    sys.addaudithook(hold_back_packs)
    run.stop_requested  # noqa: B018
    run.save(1, {"learner": learner, "keys": keys})
    sys.setprofile(note_waiting)  # so the save goes on only once somebody waits for it
    if ending != "exit":
        jax.distributed.shutdown()
    if ending == "shutdown, close":
        run.close()
    if ending == "shutdown, save":
        run.save(2, {})
