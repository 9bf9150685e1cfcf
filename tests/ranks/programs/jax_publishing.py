"""A learner and actors whose arrays lie on several processes. It is a job's script."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import rlstash
from publishing import Learner, assert_same_bits, pack_reads

MESH = Mesh(np.array(jax.devices()), ("d",))
LEARNERS = {"a": P("d"), "b": P(None, "d"), "c": P()}
ACTORS = {"a": P(None, "d"), "b": P(), "c": P("d")}


def spread(weights, specs):
    def one(values, spec):
        return jax.make_array_from_callback(values.shape, NamedSharding(MESH, spec), lambda index: values[index].copy())

    return {name: one(values, specs[name]) for name, values in weights.items()}


def publish_and_update(folder, steps):
    learner = Learner(dict.fromkeys(LEARNERS, (200, 120)))
    whole, sharded = learner.blank(), spread(learner.blank(), ACTORS)
    followers = [(rlstash.follow(folder / "run"), actor) for actor in (whole, sharded)]
    with rlstash.Run(folder / "run", ranks=True) as run:
        for step in steps:
            run.publish(step, spread(learner.step(), LEARNERS), dtype="bfloat16")
            run.flush()
            for follower, actor in followers:
                with pack_reads() as sizes:
                    assert follower.update(actor).step == step
                assert 0 < sum(sizes) <= (learner.nbytes / 30 if step else learner.nbytes)
            assert_same_bits(whole, learner.cast())
            for name, expected in learner.cast().items():
                assert sharded[name].sharding == NamedSharding(MESH, ACTORS[name])
                for shard in sharded[name].addressable_shards:
                    assert_same_bits({name: shard.data}, {name: expected[shard.index]})
    apart = rlstash.Run(folder / f"apart {jax.process_index()}", ranks=False)
    with pytest.raises(rlstash.UnsupportedState, match=r"cannot publish 'a'.*ranks=True"):
        apart.publish(0, spread(learner.weights, LEARNERS), dtype="bfloat16")
    return learner.cast()
