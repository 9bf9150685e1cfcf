"""Saves and restores of arrays that lie on several processes. Each function is a job's script."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax._src import distributed
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import rlstash
from regrouped_jobs import told_by
from rlstash.store import in_flight

RANK = jax.process_index()
LINE = Mesh(np.array(jax.devices()), ("d",))
GRID = Mesh(np.array(jax.devices()).reshape(jax.process_count(), -1), ("hosts", "local"))
BACKWARDS = Mesh(np.array(jax.devices()[::-1]), ("d",))
OWN = Mesh(np.array(jax.local_devices()), ("d",))
LAYOUTS = {
    "everywhere": (LINE, P()),
    "rows": (LINE, P("d")),
    "columns": (LINE, P(None, "d")),
    "backwards": (BACKWARDS, P("d")),
    "tiles": (GRID, P("hosts", "local")),
    "by_host": (GRID, P(None, "hosts")),
    "by_device": (GRID, P("local")),
    "both": (GRID, P(("local", "hosts"))),
}


def whole_values(seed):
    rng = np.random.default_rng(seed)
    values = {name: rng.random((12, 24), np.float32) for name in LAYOUTS}
    return values | {"rows": values["rows"].astype(jnp.bfloat16), "both": values["both"] < 0.5}


def whole_keys(seed):
    return np.random.default_rng(seed).integers(1 << 32, size=(12, 2), dtype=np.uint32)


def spread(values, mesh, spec):
    return jax.make_array_from_callback(values.shape, NamedSharding(mesh, spec), lambda index: values[index])


def global_state(seed):
    state = {name: spread(values, *LAYOUTS[name]) for name, values in whole_values(seed).items()}
    state["keys"] = jax.random.wrap_key_data(spread(whole_keys(seed), LINE, P("d")))
    state["key"] = jax.random.wrap_key_data(spread(whole_keys(seed)[0], LINE, P()))
    state["empty"] = spread(np.zeros((12, 0), np.float32), LINE, P("d"))
    shardings = NamedSharding(LINE, P("d")), NamedSharding(LINE, P())
    weak = jax.jit(lambda: (jnp.full(12, seed + 0.5), jnp.asarray(seed)), out_shardings=shardings)
    state["weak"], state["weak_scalar"] = weak()
    return state


def own_state(seed):
    values = np.random.default_rng([seed, RANK]).random((jax.local_device_count(), 6), np.float32)
    return {
        "plain": jnp.asarray(values),
        "key": jax.random.key(seed + RANK),
        "on_own_mesh": spread(values, OWN, P("d")),
        "mapped": jax.pmap(lambda row: 2 * row)(values),
    }


def is_key(array):
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, one), other in zip(jax.tree_util.tree_leaves_with_path(found), jax.tree.leaves(expected), strict=True):
        assert (one.dtype, one.shape, one.sharding) == (other.dtype, other.shape, other.sharding), path
        if is_key(one):
            one, other = jax.random.key_data(one), jax.random.key_data(other)
        assert one.weak_type == other.weak_type, path
        for shard, twin in zip(one.addressable_shards, other.addressable_shards, strict=True):
            assert np.asarray(shard.data).tobytes() == np.asarray(twin.data).tobytes(), path


def save(location, state, fresh=None, ranks=True):
    with rlstash.Run(location, ranks=ranks) as run:
        if fresh is not None:
            run.resume(fresh)
        run.save(1, state)


def resumed(location, state, ranks=True):
    with rlstash.Run(location, ranks=ranks) as run:
        run.resume(state)
    return state


def every_layout_comes_back(folder):
    settings = {"mesh": GRID, "sharding": NamedSharding(LINE, P("d")), "spec": P("d"), "devices": jax.devices()}
    save(folder, {"global": global_state(1), "own": own_state(1), **settings})
    back = resumed(folder, {"global": global_state(0), "own": own_state(0), **settings})
    assert_same([back["global"], back["own"]], [global_state(1), own_state(1)])
    assert back["mesh"] is GRID

    def outline(array):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)

    for target in jax.tree.map(outline, global_state(0)), dict.fromkeys(global_state(0)):
        assert_same(rlstash.open(folder, rank=RANK).restore(target, part="global"), global_state(1))


def no_rank_needs_another(folder):
    """They take turns, so any collective would hang."""
    state, fresh = global_state(1), global_state(0)
    for rank in range(jax.process_count()):
        if rank == RANK:
            save(folder / str(RANK), state, ranks=False)
            resumed(folder / str(RANK), fresh, ranks=False)
        if jax.process_count() > 1:
            distributed.global_state.client.wait_at_barrier(f"turn {rank}", 200_000)
    assert_same(fresh, state)


def replicas_that_differ_stay_so(folder):
    def state(seed):
        return {"x": spread(np.full(3, seed * RANK, np.float32), LINE, P())}

    save(folder, state(1))
    assert_same(resumed(folder, state(0)), state(1))


def each_box_is_stored_once(folder):
    values = np.random.default_rng(0).integers(256, size=(480, 480), dtype=np.uint8)
    for name, layout in LAYOUTS.items():
        save(folder / name, {"x": spread(values, *layout)})
        stored = sum(pack.stat().st_size for pack in (folder / name / "packs").iterdir())
        assert values.nbytes <= stored < 1.1 * values.nbytes, (name, stored)


def arrays_go_where_training_put_them(folder):
    def fresh():
        zeros = np.zeros((12, 24), np.float32)
        on_mesh = {name: spread(zeros, LINE, P("d")) for name in ("recut", "local", "grown")}
        return {"unplaced": jnp.asarray(zeros), "absent": None, **on_mesh}

    values = whole_values(1)["tiles"]
    trained = {name: spread(values + 1, *LAYOUTS["tiles"]) for name in ("unplaced", "absent", "recut")}
    trained |= {"local": jnp.asarray(values + RANK), "grown": spread(np.tile(values, 2), LINE, P("d"))}
    save(folder, trained, fresh())
    assert_same(resumed(folder, fresh()), trained)


def an_edited_sharding_wins(folder):
    def state(values, spec, moment=None):
        return {"w": spread(values, LINE, spec), "moment": jnp.zeros((12, 24)) if moment is None else moment}

    values = whole_values(1)["tiles"]
    moment = spread(2 * values, LINE, P("d"))
    save(folder, state(values, P("d"), moment), state(0 * values, P("d")))
    assert_same(resumed(folder, state(0 * values, P(None, "d"))), state(values, P(None, "d"), moment))


def buffers_may_be_donated(folder):
    names = "everywhere", "tiles", "by_host"
    add = jax.jit(lambda state: jax.tree.map(lambda array: array + 1, state), donate_argnums=0)

    def state(seed):
        return {name: spread(whole_values(seed)[name].repeat(100, axis=0), *LAYOUTS[name]) for name in names}

    def addresses(state):
        return [shard.data.unsafe_buffer_pointer() for array in state.values() for shard in array.addressable_shards]

    with rlstash.Run(folder, ranks=True) as run:
        saved = add(state(1))
        before = addresses(saved)
        run.save(1, saved)
        assert addresses(add(saved)) == before, "the save holds on to a buffer"
        with pytest.raises(rlstash.UnsupportedState, match="donated"):
            run.save(2, saved)
    assert_same(add(resumed(folder, saved)), add(add(state(1))))


def refs_are_saved_as_they_now_are(folder):
    def state(seed):
        return {name: jax.new_ref(spread(whole_values(seed)["tiles"], *LAYOUTS[name])) for name in names}

    @jax.jit
    def double(refs):
        for ref in refs.values():
            ref[...] *= 2

    if not hasattr(jax, "new_ref"):
        return
    names = "everywhere", "tiles"
    saved = state(1)
    with rlstash.Run(folder, ranks=True) as run:
        for step in 1, 2:
            double(saved)
            run.save(step, saved)
    back = resumed(folder, state(0))
    assert_same(*([ref[...] for ref in each.values()] for each in (back, saved)))


def a_bare_shape_is_refused(folder):
    with pytest.raises(rlstash.UnsupportedState, match=r"'spec'.*a shape with no values"):
        save(folder, {"spec": jax.ShapeDtypeStruct((3,), np.float32)})


def nnx_goes_on_exactly(folder):
    def build():
        model = nnx.Linear(12, 24, rngs=nnx.Rngs(0))
        model.kernel.value = spread(whole_values(0)["tiles"], *LAYOUTS["tiles"])
        options = {"wrt": nnx.Param} if hasattr(nnx, "ModelAndOptimizer") else {}
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), **options), "rngs": nnx.Rngs(1)}

    @nnx.jit
    def update(model, optimizer, rngs):
        obs = jax.random.normal(rngs(), (4, 12))
        grads = nnx.grad(lambda model: jnp.sum(model(obs) ** 2))(model)
        optimizer.update(*([model] if hasattr(nnx, "ModelAndOptimizer") else []), grads)

    state = build()
    with rlstash.Run(folder, ranks=True) as run:
        run.resume(state)
        update(**state)
        run.save(1, state)
    back = resumed(folder, build())
    for each in state, back:
        update(**each)
    assert_same(*([nnx.state(part) for part in each.values()] for each in (back, state)))


def under_a_mesh_context(folder):
    mesh = jax.make_mesh((jax.device_count(),), ("d",)) if hasattr(jax, "set_mesh") else LINE
    own = [own_state(0), own_state(1)]
    with jax.set_mesh(mesh) if hasattr(jax, "set_mesh") else mesh:
        values = whole_values(1)["tiles"]
        keys = jax.random.wrap_key_data(spread(whole_keys(1), mesh, P("d")))
        weak = jax.jit(lambda: jnp.full(12, 0.5), out_shardings=NamedSharding(mesh, P("d")))()
        trained = {"w": spread(values, mesh, P("d", None)), "keys": keys, "weak": weak, "own": own[1]}
        save(folder, trained, {"w": jnp.zeros((12, 24)), "keys": None, "weak": None, "own": own[0]})
        back = resumed(folder, {"w": jnp.zeros((12, 24)), "keys": None, "weak": None, "own": own[0]})
    assert_same(back, trained)


def a_key_on_a_mesh_of_one_device(folder):
    mesh = Mesh(np.array(jax.local_devices()[:1]), ("d",))

    def state(seed):
        with jax.set_mesh(mesh) if hasattr(jax, "set_mesh") else mesh:
            return {"key": jax.random.key(seed)}

    save(folder, state(1))
    assert_same(resumed(folder, state(0)), state(1))


def a_loop_watches_global_arrays(folder):
    def script(stop_at, seed=1):
        mesh, sharding, devices = LINE, NamedSharding(LINE, P("d")), np.array(jax.devices())
        table = spread(whole_values(seed)["tiles"], mesh, P("d"))
        holder = {"total": spread(np.zeros((12, 24), np.float32), mesh, P("d"))}
        losses = []
        for step in rlstash.Run(folder, ranks=True).loop(range(4), every=1):
            if step == stop_at:
                break
            assert (sharding.mesh, devices.size) == (mesh, mesh.size)
            holder.update(total=holder["total"] + table)
            loss = jnp.sum(holder["total"]).block_until_ready()
            losses += [loss + number for number in range(300)]
        return holder["total"], [float(loss) for loss in losses], table

    script(stop_at=2)
    assert set(rlstash.open(folder).load()) == {"holder", "losses"}
    with pytest.warns(rlstash.InexactWarning, match="table"):
        script(stop_at=2, seed=2)


def a_ring_writes_only_new_rows(folder):
    class Replay:
        def __init__(self, axis):
            self.obs = spread(np.zeros((600, 600), np.float32), LINE, P("d"))
            self.added = 0
            rlstash.ring(self, "obs", added="added", axis=axis)

    rng = np.random.default_rng(0)
    for axis in 0, 1:
        write = jax.jit(jax.lax.dynamic_update_slice_in_dim, static_argnums=3, donate_argnums=0)
        replay = Replay(axis)
        whole = np.zeros((600, 600), np.float32)
        with rlstash.Run(folder / str(axis), ranks=True) as run:
            for step, count in enumerate([600, 20, 20]):
                rows = np.moveaxis(rng.random((count, 600), np.float32), 0, axis)
                replay.obs = write(replay.obs, rows, replay.added % 600, axis)
                whole.swapaxes(0, axis)[replay.added % 600 :][:count] = rows.swapaxes(0, axis)
                replay.added += count
                before = set((folder / str(axis)).glob("packs/*"))
                run.save(step, {"replay": replay})
                in_flight.join_all()
            written = sum(pack.stat().st_size for pack in set((folder / str(axis)).glob("packs/*")) - before)
        assert_same(resumed(folder / str(axis), {"replay": Replay(axis)})["replay"].obs, replay.obs)
        assert np.array_equal(rlstash.open(folder / str(axis)).load("replay/obs"), whole)
        assert written < replay.obs.nbytes / 5, (axis, written)


def weights_load_into_a_sharded_tree(folder):
    save(folder, {"params": {name: global_state(1)[name] for name in LAYOUTS}})
    turned = dict(zip(LAYOUTS, [*LAYOUTS.values()][::-1], strict=True))

    def params(seed):
        return {name: spread(values, *turned[name]) for name, values in whole_values(seed).items()}

    assert_same(rlstash.load_weights(params(0), folder, part="params").target, params(1))


def regroup(folder, saves):
    """Go on from what another number of processes saved, with moments that the script puts nowhere."""
    moment = spread(whole_values(2)["tiles"], LINE, P("d"))
    trained = global_state(1) | {"moment": moment}
    state = global_state(0) | {"moment": jnp.zeros((12, 24))}
    with rlstash.Run(folder, ranks=True) as run, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(ranks|jax devices)", rlstash.InexactWarning)
        run.resume(state)
        if saves > 1:
            assert_same(state, trained)
        run.save(saves, trained)
    return whole_values(1) | {"keys": whole_keys(1), "key": whole_keys(1)[0]}


def regroup_replicas(folder, saves):
    """Replicated arrays lie among each rank's own values. Return what the resume has said."""

    def build(seed):
        def everywhere(*shape):
            return spread(np.full(shape, seed, np.float32), LINE, P())

        model = nnx.Linear(12, 24, rngs=nnx.Rngs(0))
        model.kernel.value = spread(whole_values(seed)["tiles"], LINE, P("d"))
        model.bias.value = everywhere(24)
        return {
            "model": model,
            "obs": everywhere(12, 4),
            "stats": {"loss": everywhere() if seed else jnp.zeros(()), "returns": [RANK] * seed},
            "env_state": {"x": spread(whole_values(seed)["tiles"], LINE, P("d")), "time": everywhere()},
            "simulator": {"x": everywhere(3), "rng": np.random.default_rng([seed, RANK])},
            "league": [(spread(whole_values(seed)["tiles"], LINE, P("d")), RANK)] * seed,
            "keys": jax.random.wrap_key_data(spread(whole_keys(seed)[: 2 * LINE.size], LINE, P("d"))),
        }

    def shared(state):
        (member, score), *_ = state["league"]
        assert score in (0, RANK)
        return nnx.state(state["model"]), state["obs"], state["env_state"], state["simulator"]["x"], member

    state = build(0)
    with rlstash.Run(folder, ranks=True) as run:
        _, told = told_by(lambda: run.resume(state))
        if saves > 1:
            assert_same([shared(state), state["keys"]], [shared(build(1)), build(0)["keys"]])
            assert state["stats"]["loss"] == 1
            assert state["stats"]["returns"] == ([] if saves - 1 == RANK else [RANK])
        run.save(saves, build(1))
    return told


def regroup_pmap(folder):
    """Return the weights that it goes on with, and what the resume has said."""

    def build(value):
        return {"net": jax.pmap(lambda row: row + value)(np.zeros((jax.local_device_count(), 3), np.float32))}

    state = build(0)
    with rlstash.Run(folder, ranks=True) as run:
        (_, start), told = told_by(lambda: run.resume(state))
        run.save(start, build(1))
    return np.asarray(state["net"]), told


def check(folder, names):
    for name in names:
        globals()[name](folder / name)
        print(name)
