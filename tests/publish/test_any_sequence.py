"""Whatever learners, actors and collectors do, in any order, an update gives the learner's exact bits."""

import os
from random import Random

import numpy as np
import pytest

import rlstash
from publishing import BFLOAT16, Learner, assert_same_bits
from rlstash.storage import Folder
from rlstash.store import publishing
from rlstash.store.collection import gc
from rlstash.store.history import History
from rlstash.store.verify import verify

SEEDS = 300 if os.environ.get("RLSTASH_SOAK") else 12
KEEPS = None, rlstash.Keep(last=1), rlstash.Keep(last=3, every=7)
SHAPES = {"wide": (100, 90), "narrow": (50, 40), "twin": (50, 40), "bias": (40,)}


class Actor:
    def __init__(self, location, learner, dtype, name):
        self.dtype = dtype
        self.name = name
        self.follower = rlstash.follow(location, name=name)
        self.target = learner.blank(dtype)
        self.serial = None  # of the publish that it has
        self.is_edited = False


class World:
    def __init__(self, location, seed):
        self.location = location
        self.random = Random(seed)
        self.learner = Learner(SHAPES, seed)
        self.run = self.new_run()
        self.actors = [self.new_actor(name) for name in (None, "named")]
        self.step = 0
        self.serial = 0
        self.published = {}  # by serial
        self.publish()

    def new_run(self):
        return rlstash.Run(self.location, keep=self.random.choice(KEEPS))

    def new_actor(self, name):
        dtype = self.random.choice([BFLOAT16, BFLOAT16, np.float32, np.float16])
        return Actor(self.location, self.learner, dtype, name)

    def publish(self):
        weights = self.learner.weights
        names = self.random.sample(list(weights), self.random.randint(1, len(weights)))
        self.learner.step(self.random.choice([0, 2e-5, 2e-5, 2e-5, 3e-4, 2e-3]), names)
        self.step += self.random.choice([1, 1, 1, 0, 5])
        self.serial += 1
        self.run.publish(self.step, weights, dtype="bfloat16", metrics={"serial": self.serial})
        self.published[self.serial] = self.learner.cast()

    def upset_weights(self):
        weights = self.learner.weights
        name = self.random.choice(list(weights))
        match self.random.randrange(4):
            case 0:
                weights[name][...] = 0
            case 1:
                self.learner.step(1, [name])
            case 2:
                weights["twin"][...] = weights["narrow"]
            case 3:
                weights[name][...] = self.random.choice(list(self.published.values()))[name]

    def restart_learner(self):
        self.run.close()
        self.run = self.new_run()
        self.step = max(0, self.step - self.random.randrange(4))
        self.publish()

    def restart_actor(self):
        old = self.actors.pop(0)
        old.follower.close()
        self.actors.append(self.new_actor(old.name))

    def edit_target(self):
        actor = self.random.choice(self.actors)
        name = self.random.choice(list(actor.target))
        actor.target[name].flat[self.random.randrange(40)] += 1
        actor.is_edited = True

    def collect(self):
        gc(Folder(str(self.location)))

    def update(self):
        self.run.flush()
        actor = self.random.choice(self.actors)
        checkpoint = actor.follower.update(actor.target)
        if actor.serial != self.serial:
            assert checkpoint.step == self.step
        elif not actor.is_edited:
            assert checkpoint is None
        actor.serial, actor.is_edited = self.serial, False
        expected = self.published[self.serial]
        assert_same_bits(actor.target, {name: value.astype(actor.dtype) for name, value in expected.items()})


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_actor_ends_with_the_learners_bits(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(publishing, "MAX_CHUNK", 8192)  # so that small arrays have several
    world = World(tmp_path, seed)
    odds = {
        world.publish: 50,
        world.update: 25,
        world.upset_weights: 4,
        world.edit_target: 6,
        world.collect: 5,
        world.restart_actor: 2,
        world.restart_learner: 2,
    }
    for act in world.random.choices(list(odds), list(odds.values()), k=120):
        act()
    world.run.close()
    for checkpoint in rlstash.checkpoints(tmp_path):
        assert_same_bits(checkpoint.load(), world.published[checkpoint.metrics["serial"]])
    assert verify(History(Folder(str(tmp_path)))) == []
