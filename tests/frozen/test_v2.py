"""v2/ holds runs and a pool in format version 2. Every release must open them whole. Never write them again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import rlstash
from frozen import programs_v2 as programs
from jobs import torch_job
from publishing import assert_same_bits
from rlstash.cli import main
from rlstash.commands.diff import diff
from rlstash.storage import Folder
from rlstash.store.format import read_bodies
from rlstash.store.history import History
from runs import steps_of

# Today's libraries and processor need not be those of the checkpoint.
pytestmark = pytest.mark.filterwarnings("ignore:.*was saved under other conditions")
RUNS = "run", "loop", "job", "published"


@pytest.fixture
def frozen(tmp_path):
    return shutil.copytree(Path(__file__).with_name("v2"), tmp_path / "v2")


def words_in(value):
    if isinstance(value, dict):
        return words_in([*value, *value.values()])
    if isinstance(value, list):
        return set().union(*map(words_in, value))
    return {value} if isinstance(value, str) else set()


def test_it_has_all_that_the_version_adds(frozen):
    heads, bodies = [], []
    for name in RUNS:
        history = History(Folder(str(frozen / name)))
        heads += map(history.head, history.lineage)
        bodies += [body for each in history.lineage for body in read_bodies(history.storage, each.name)]
    words = words_in([{name: tree.structure} for body in bodies for name, tree in body.trees.items()])
    nodes = {"left out", "unsaved", "code", "records", "sharded", "elsewhere", "dropped"}
    columns = {"numbers", "strings", "arrays", "rows", "groups", "choice", "repeats"}
    others = {"layout", "placements", "partial", "spec", "holders", "ties", "settings", "(reducer)", "loop", "logs"}
    assert (nodes | columns | others) - words == set()
    assert any(head.base.reuses for head in heads)
    assert any(head.dropped and head.inside for head in heads)
    assert any(head.ranks == 2 for head in heads)
    chains = [chain for body in bodies for chain in body.contents.chains.values()]
    assert {(bool(chain.merged), bool(chain.first)) for chain in chains} == {(True, True), (False, True)}


@pytest.mark.parametrize("name", [*RUNS, "pool"])
def test_every_byte_verifies_also_after_a_collection(frozen, name):
    for command in "verify", "gc", "verify":
        assert main([command, str(frozen / name)]) == 0


@pytest.mark.filterwarnings("ignore:.*Only the rest is compared")
def test_the_run_goes_on_as_an_unbroken_one(frozen, tmp_path):
    assert steps_of(frozen / "run") == [0, 2, 3, 4]
    resumed = programs.one_process(frozen / "run", 5)
    unbroken = programs.one_process(tmp_path / "unbroken", 5)
    for state in resumed, unbroken:
        assert (state.policy(), state.act(), state.named.version, state.config["epsilon"]) == (2, 5, 4, 1 / 32)
        assert not hasattr(state.agent, "warming_up")
        assert state.transitions[1].next_obs is state.transitions[2].obs
    assert resumed.episodes == unbroken.episodes
    for location in frozen / "run", tmp_path / "unbroken":
        programs.one_process(location, 7)
    for step in 0, 2, 6:
        assert diff(f"{frozen}/run@{step}", f"{tmp_path}/unbroken@{step}").changes == []
    assert rlstash.open(frozen / "run", 0).load("deep") == programs.nested(250)
    with pytest.raises(rlstash.CheckpointNotFound, match="has lost 'replay'"):
        rlstash.open(frozen / "run", 2).load("replay")


def test_the_loop_goes_on(frozen):
    assert rlstash.open(frozen / "loop").load().keys() == {"total", "best"}
    with pytest.warns(rlstash.StashWarning, match="was logged in '/tmp/v2/logs' is no longer there"):
        assert programs.one_line(frozen / "loop", 4, frozen / "logs") == ([6, 6], 2)


def test_the_job_goes_on_as_an_unbroken_one(frozen, tmp_path):
    checkpoint = rlstash.open(frozen / "job", rank=1)
    assert checkpoint.load("own").tolist() == [4, 4]
    assert checkpoint.load("sharded/weight").tolist() == [[-0.125] * 2] * 3
    assert len(checkpoint.load("zero/state")) == 2
    resumed, unbroken = (
        torch_job(programs.on_each_rank, 2, str(each), 4) for each in (frozen / "job", tmp_path / "new")
    )
    assert resumed == unbroken


def test_the_published_weights_are_exact_and_an_actor_follows_them(frozen):
    location = frozen / "published"
    assert steps_of(location) == [0, 8, 10, 11]
    for checkpoint in rlstash.checkpoints(location):
        assert_same_bits(checkpoint.load(), programs.weights_at(checkpoint.step))
    follower, actor = rlstash.follow(location), programs.weights_at(0)
    assert follower.update(actor).step == 11
    programs.publish(location, [12])
    assert follower.update(actor).step == 12
    assert_same_bits(actor, programs.weights_at(12))


def test_the_pool_is_whole_and_goes_on(frozen):
    with rlstash.Pool(frozen / "pool") as pool:
        assert [(each.name, each.parent) for each in pool.members()] == [("deep", None), ("plain", "deep")]
        assert rlstash.open(pool["deep"]).load("deep") == programs.nested(250)
        assert pool.slot({"w": np.zeros(3)}).load("plain")["w"].tolist() == [0, 1, 2]
        pool.record(("deep", "plain"), (-1, 1), games=2, symmetric=True)
        table = pool.payoffs()
    assert (table.games[0, 1], table.mean[0][0, 1]) == (4, 0)
