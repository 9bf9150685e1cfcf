import os
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx, serialization, struct
from flax.core import freeze
from flax.training.train_state import TrainState

import rlstash
from rlstash import load_weights, tree
from rlstash.errors import StateMismatch, UnsupportedState
from tree_helpers import Stored, again


def numbers(pytree):
    return [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(pytree) if not callable(leaf)]


@pytest.mark.parametrize(
    "make",
    [lambda: jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3), lambda: jnp.asarray(1.5), lambda: jnp.asarray(3),
     lambda: jnp.full(3, 2.0), lambda: jnp.zeros((0, 2)), lambda: jnp.array(True), lambda: jax.random.PRNGKey(1)],
)  # fmt: skip
def test_arrays(make):
    array = make()
    back = again(array, 0)
    assert isinstance(back, jax.Array)
    assert (back.dtype, back.shape, back.weak_type, back.tolist()) == (
        array.dtype,
        array.shape,
        array.weak_type,
        array.tolist(),
    )
    assert type(tree.plain(array)) is np.ndarray


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_typed_keys(impl):
    keys = jax.random.split(jax.random.key(3, impl=impl), 2)
    for target in None, jax.random.key(0):
        back = again(keys, target)
        assert back.dtype == keys.dtype
        assert (back == keys).all()


def test_donation():
    array = jnp.ones(1000)
    stored = Stored(array)
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    step(array)
    assert step(stored.restore(None)).sum() == 2000
    array.delete()
    with pytest.raises(UnsupportedState, match=r"'params'.*donated"):
        tree.capture({"params": array})


def test_64_bits_are_never_narrowed():
    enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
    with enable_x64(True):
        stored = Stored(jnp.asarray([2**40]))
    with pytest.raises(UnsupportedState, match="x64"):
        stored.restore(None)


def test_train_state():
    def make(seed, features=2):
        model = linen.Dense(features)
        tx = optax.chain(optax.clip(1.0), optax.adam(optax.linear_schedule(0.1, 0.0, 10)))
        return TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(seed), jnp.ones(2)), tx=tx)

    def step(state):
        return state.apply_gradients(grads=jax.tree.map(jnp.sin, state.params))

    old, fresh = jax.jit(step)(make(0)), make(1)
    stored = Stored(old)
    new = stored.restore(fresh)
    assert (fresh.step, new.step, new.tx) == (0, 1, fresh.tx)
    assert jax.tree.structure(new) == jax.tree.structure(fresh)
    assert numbers(step(new)) == numbers(step(old))
    assert "params/params/kernel" in tree.arrays(stored.load())
    foreign = tree.restore_plain(tree.plain(serialization.to_state_dict(old)), fresh)
    assert jax.tree.structure(foreign) == jax.tree.structure(fresh)
    assert numbers(foreign) == numbers(old)
    with pytest.raises(StateMismatch, match=r"kernel': stored float32 \(2, 2\), but the target has float32 \(2, 3\)"):
        stored.restore(make(1, 3))


def test_params_that_start_as_one_object_part_ways():
    params = {"w": jnp.zeros(2)}
    target = {"online": params, "target": params, "opt": None}
    opt = optax.adam(0.1).init(params)
    Stored({"online": {"w": jnp.ones(2)}, "target": {"w": jnp.full(2, 2.0)}, "opt": opt}).restore(target)
    assert numbers([target["online"], target["target"]]) == [[1, 1], [2, 2]]
    assert jax.tree.structure(target["opt"]) == jax.tree.structure(opt)


class Net(nnx.Module):
    def __init__(self, seed, width=2):
        rngs = nnx.Rngs(seed)
        self.layers = getattr(nnx, "List", list)(
            [nnx.Linear(2, width, rngs=rngs), nnx.BatchNorm(width, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)]
        )
        self.calls = 0
        self.rngs = rngs

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def test_nnx():
    def make(seed, width=2):
        model = Net(seed, width)
        return {"model": model, "optim": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), "rngs": nnx.Rngs(seed)}

    @nnx.jit
    def step(model, optim, rngs):
        x = jax.random.normal(rngs(), (4, 2))
        grads = nnx.grad(lambda model: (model(x) ** 3).sum())(model)
        if hasattr(optim, "model"):  # before flax 0.11
            optim.update(grads)
        else:
            optim.update(model, grads)

    old, new = make(0), make(1)
    step(**old)
    old["model"].calls = 5
    old["model"].best = 1.5
    model = new["model"]
    stored = Stored(old)
    stored.restore(new)
    step(**old), step(**new)
    assert new["model"] is model
    assert (model.calls, model.best) == (5, 1.5)
    assert numbers(nnx.state(model, nnx.Not(nnx.RngKey))) == numbers(nnx.state(old["model"], nnx.Not(nnx.RngKey)))
    assert "model/layers/0/kernel" in tree.arrays(stored.load())
    with pytest.raises(StateMismatch, match="layers/0/kernel"):
        stored.restore(make(1, 3))
    split = again(nnx.split(old["model"]), nnx.split(Net(2)))
    assert numbers(nnx.state(nnx.merge(*split), nnx.Param)) == numbers(nnx.state(model, nnx.Param))


def test_load_weights_fills_an_abstract_nnx_model_and_its_keys():
    old = Net(0)
    new = load_weights(nnx.eval_shape(lambda: Net(1)), tree.arrays(Stored(old).load())).target
    x = jnp.arange(8.0).reshape(4, 2)
    assert new(x).tolist() == old(x).tolist()


@pytest.mark.filterwarnings("ignore:No mode")
def test_equinox():
    def make(seed):
        model = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(seed))
        norm = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch")
        return model, optax.adam(0.1).init(eqx.filter(model, eqx.is_array)), norm

    old = make(0)
    new = again(old, make(1))
    assert type(new[0]) is eqx.nn.MLP
    assert new[0](jnp.ones(2)) == old[0](jnp.ones(2))
    assert jax.tree.structure(new[:2]) == jax.tree.structure(old[:2])


@pytest.mark.parametrize("load", [again, lambda old, like: load_weights(like, Stored(old).load()).target])
def test_one_equinox_module_is_the_pattern_for_several(load):
    first, second, like = (eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(seed)) for seed in range(3))
    outputs = [model(jnp.ones(2)) for model in (first, second, like)]
    models = load(first, like), load(second, like), like
    assert [model(jnp.ones(2)) for model in models] == outputs


def test_steps_refuses_a_bare_equinox_module(tmp_path):
    model = eqx.nn.Linear(2, 3, key=jax.random.key(0))
    with rlstash.Run(tmp_path) as run, pytest.raises(TypeError, match="Put it in a dict"):
        next(iter(run.steps(model, 1, every=1)))


@jax.tree_util.register_pytree_node_class
class Pair:
    def __init__(self, a, b):
        self.a, self.b = a, b

    def tree_flatten(self):
        return (self.a, self.b), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def test_other_pytrees():
    @struct.dataclass
    class EnvState:
        time: int

    def make(value):
        return Pair(freeze({"a": {"w": jnp.full(2, value)}}), EnvState(jnp.asarray(value)))

    back = again(make(1), make(0))
    assert jax.tree.structure(back) == jax.tree.structure(make(1))
    assert numbers(back) == [[1, 1], 1]
    tree.register(EnvState)
    assert again(EnvState(4)) == EnvState(4)


def test_abstract_targets_and_plain_data():
    back = tree.restore_plain({"w": np.ones(2, np.float32)}, {"w": jax.ShapeDtypeStruct((2,), jnp.float32)})
    assert isinstance(back["w"], jax.Array)


def test_the_targets_sharding_is_kept():
    code = """
import jax, numpy as np
from tree_helpers import again
from rlstash.tree import memory
memory.WINDOW = 16
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.sharding.PartitionSpec("x"))
source, target = (jax.device_put(np.arange(24.0).reshape(8, 3) * k, sharding) for k in (1, 0))
back = again(source, target)
assert back.sharding == sharding and back.tolist() == source.tolist()
"""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=env, check=True)
