"""v1/ holds a run and a pool in format version 1. Every release must open them whole. Never write them again.

`write` is the record of how they were made.
"""

import enum
import os
import random
import shutil
import subprocess
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, deque, namedtuple
from datetime import date
from pathlib import Path, PurePosixPath
from queue import Queue

import gymnasium
import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import rlstash
from rlstash.cli import main

# Today's libraries and processor need not be those of the checkpoint.
pytestmark = pytest.mark.filterwarnings("ignore:.*was saved under other conditions")
Pair = namedtuple("Pair", "left right")
Phase = enum.Enum("Phase", "EXPLORE EXPLOIT")


def data(step):
    shared = [step]
    return {
        "scalars": [None, True, -(2**70), float("inf"), 1 + 2j, "naïve \udc80", b"\0\xff", Phase.EXPLOIT],
        "containers": [(1, "a"), {3}, frozenset("x"), deque([1, 2], 5), Counter("aab"), OrderedDict(b=1, a=2)],
        "others": [{(0, 1): "key", None: 2}, Pair(1, 2.5), PurePosixPath("a/b"), Namespace(x=1), date(2000, 1, 2)],
        "shared": [shared, shared],
    }


def arrays(step):
    return {
        "raw": np.random.RandomState(step).bytes(20_000),
        "unchanged": np.random.RandomState(0).randint(256, size=20_000, dtype=np.uint8),
        "compressed": np.arange(300_000, dtype=np.uint8),
        "zeros": np.zeros(100_000),
        "fortran": np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3)),
        "structured": np.array([(1, 2.5)], [("a", "u1"), ("b", "<f8")]),
        "objects": np.array([None, "text"], object),
        "bfloat16": np.array([1.5, step], ml_dtypes.bfloat16),
        "scalar": np.float16(step),
    }


class Buffer:
    def __init__(self):
        self.rows, self.added = np.zeros((8, 2)), 0
        rlstash.ring(self, "rows", added="added")


def live():
    model = torch.nn.Linear(2, 1)
    optim = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    return {
        **{"model": model, "optim": optim, "buffer": Buffer(), "queue": Queue(), "env": gymnasium.make("CartPole-v1")},
        "generators": [random.Random(), np.random.RandomState(), np.random.default_rng(), torch.Generator()],
        "jax": [jax.numpy.zeros(2), jax.random.key(0)],
    }


def write(folder):
    state = live()
    state["model"].load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
    state["model"](torch.ones(2)).sum().backward()
    state["optim"].step()
    state["buffer"].rows[:3], state["buffer"].added = 7, 3
    state["queue"].put((1, "one"))
    state["env"].reset(seed=0)
    state["env"].unwrapped.state = np.array([0.5, 0, 0, 0])
    state["generators"] = random.Random(1), np.random.RandomState(2), np.random.default_rng(3), torch.Generator()
    state["generators"][3].manual_seed(4)
    state["jax"] = [jax.numpy.array([1.0, 2.0]), jax.random.key(5)]
    random.seed(6)
    keep = rlstash.Keep(last=3, best=1, by="return")
    with rlstash.Run(folder / "run", keep=keep, config={"lr": 0.5}) as run:
        for step in (1, 2, 3):
            run.save(step, {"data": data(step), "arrays": arrays(step), "live": state}, metrics={"return": step})
        rlstash.open(run, 1).record({"return": 9})
        rlstash.open(run, 2).tag("päper")
        run.rewind(2)
        run.save(4, {"data": data(4), "arrays": arrays(4), "live": state})
        run.finish()
    with rlstash.follow(folder / "run", name="eval") as follower:
        assert [follower.poll().step, follower.poll().step] == [1, 2]
    with rlstash.Pool(folder / "pool") as pool:
        pool.add({"w": np.arange(3.0)}, name="rock", meta={"step": 1})
        pool.add({"w": np.arange(3.0) + 1}, name="a/päper", parent="rock")
        pool.add({("state", 1): [0.25, 0.75]}, name="table", player=1)
        pool.record(("rock", "table"), (-0.5, 0.5), games=4, match_id="first")
        pool.record(("a/päper", "table"), (1, -1), games=2)
        pool.record(("learner", "rock"), (1, -1), symmetric=True)


@pytest.fixture
def frozen(tmp_path):
    return shutil.copytree(Path(__file__).with_name("v1"), tmp_path / "v1")


def test_every_byte_verifies(frozen):
    for name in ("run", "pool"):
        subprocess.run([sys.executable, "-m", "rlstash", "verify", frozen / name], check=True)


def test_the_history_is_whole(frozen):
    found = rlstash.checkpoints(frozen / "run")
    assert [(each.step, each.metrics) for each in found] == [(1, {"return": 9}), (2, {"return": 2}), (4, {})]
    assert [rlstash.open(frozen / "run", at).step for at in ("best", "päper")] == [1, 2]
    assert [each.step for each in rlstash.follow(frozen / "run", name="eval")] == [2, 4]
    assert list(found[-1]._reader.stored.metric_history()) == [1, 2, 4]
    for each in found:
        assert each.config == {"lr": 0.5}
        stored = each.restore(data(0), "data")
        assert repr(stored) == repr(data(each.step))
        assert stored["shared"][0] is stored["shared"][1]
        assert repr(each.load("arrays")) == repr(arrays(each.step))
        np.testing.assert_equal(each.load("arrays"), arrays(each.step))


def test_the_run_resumes_and_goes_on(frozen):
    with rlstash.Run(frozen / "run") as run:
        tree, start = run.resume({"data": data(0), "arrays": None, "live": live()})
        assert (start, random.random()) == (5, random.Random(6).random())
        run.save(5, tree)
    assert [each.step for each in rlstash.checkpoints(run)] == [1, 2, 4, 5]
    state = tree["live"]
    state["optim"].step()  # with the stored gradient and momentum
    assert state["model"].weight.tolist() == [[-0.25, 0.75]]
    assert (state["buffer"].added, state["buffer"].rows.sum(), state["queue"].get_nowait()) == (3, 42, (1, "one"))
    assert state["env"].step(0)[0][0] == 0.5
    python, legacy, modern, tensors = state["generators"]
    assert python.getstate() == random.Random(1).getstate()
    assert (legacy.rand(), modern.random()) == (np.random.RandomState(2).rand(), np.random.default_rng(3).random())
    assert tensors.initial_seed() == 4
    assert (state["jax"][0].tolist(), jax.random.key_data(state["jax"][1]).tolist()) == ([1, 2], [0, 5])


def test_the_run_reuses_its_packs_and_is_collected_in_place(frozen):
    before = {pack.name for pack in frozen.glob("run/packs/*")}
    with rlstash.Run(frozen / "run", keep=rlstash.Keep(last=1)) as run:
        tree, start = run.resume({"data": data(0), "arrays": None, "live": live()})
        run.save(start, tree)
    head = rlstash.open(run)._reader.stored.head
    assert "packs/000002-00000001-1.pack" in head.packs
    assert head.new_bytes < 1000
    for cursor in frozen.glob("run/control/*.cursor"):  # the follower's backlog lapses
        os.utime(cursor, (0, 0))
    for command in (["gc", "--set-aside"], ["verify"]):
        assert main([*command, str(frozen / "run")]) == 0
    assert [each.step for each in rlstash.checkpoints(run)] == [2, 5]  # 2 is tagged
    assert before - {pack.name for pack in frozen.glob("run/packs/*")} == {"000001-00000003-5.pack"}
    np.testing.assert_equal(rlstash.open(run).load("arrays"), arrays(4))


def test_the_pool_is_whole_and_goes_on(frozen):
    with rlstash.Pool(frozen / "pool") as pool:
        members = [(each.name, each.player, each.parent, each.meta) for each in pool.members()]
        assert members == [("rock", 0, None, {"step": 1}), ("a/päper", 0, "rock", {}), ("table", 1, None, {})]
        assert pool.slot({"w": np.zeros(3)}).load("a/päper")["w"].tolist() == [1, 2, 3]
        assert pool.slot({}).load("table") == {("state", 1): [0.25, 0.75]}
        pool.record(("rock", "table"), (1, -1), match_id="first")  # counted already
        pool.add({"w": np.zeros(3)}, name="new")
        table = pool.payoffs()
    played = {
        (table.names[0][i], table.names[1][j]): (table.games[i, j], table.mean[0][i, j])
        for i, j in np.argwhere(table.games)
    }
    assert played == {
        ("rock", "table"): (4, -0.5),
        ("a/päper", "table"): (2, 1),
        ("learner", "rock"): (1, 1),
        ("rock", "learner"): (1, -1),
    }
