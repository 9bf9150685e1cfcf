"""One process reads a run that several ranks wrote: `open(rank=)`, followers, pools and policies."""

import pickle
import sys

import numpy as np
import pytest

import processes
import rlstash
from joint_runs import assert_all_ranks_read, place_on, whole_at, write_jointly
from runs import flip, steps_of, write


@pytest.fixture
def run(tmp_path):
    write_jointly(tmp_path / "run", [2, 3, 4], keep=rlstash.Keep(last=3, best=1, by="return"), config={"rows": 5})
    return tmp_path / "run"


def test_each_rank_reads_as_it_was_with_sharded_arrays_whole(run):
    assert_all_ranks_read(run, 3)
    rlstash.open(run, 2).tag("paper")
    assert rlstash.open(run).load("rank") == 0
    for source, at, step in (run, None, 4), (f"{run}@best", None, 3), (run, "paper", 2), (f"{run}@2", None, 2):
        checkpoint = rlstash.open(source, at, rank=np.int64(2))
        assert (checkpoint.step, checkpoint.config, checkpoint.metrics) == (step, {"rows": 5}, {"return": step % 4})
        np.testing.assert_equal(checkpoint.restore(whole_at(0, 0)), whole_at(step, 2))


def test_it_takes_no_framework(run):
    code = """
        rlstash.open(sys.argv[1], rank=1).load()
        print(sorted({"torch", "jax"} & sys.modules.keys()))
    """
    assert processes.run(code, run) == ["[]"]


def test_a_ranks_view_is_a_checkpoint_like_any_other(run):
    first, second = rlstash.open(run), rlstash.open(run, rank=1)
    assert second == rlstash.open(first, rank=1) == rlstash.open(second) == pickle.loads(pickle.dumps(second))
    assert first == rlstash.open(second, rank=0) != second
    assert len({first, second, rlstash.open(run, rank=1)}) == 2
    assert pickle.loads(pickle.dumps(second)).load("rank") == 1
    assert repr(second) == f"<Checkpoint {run}@4 (rank 1)>"

    second.record({"return": 9})
    second.tag("paper")
    assert rlstash.open(run, "best") == rlstash.open(run, "paper") == first
    assert second.metrics == rlstash.open(run, rank=2).metrics == {"return": 9}


def test_errors_name_the_rank(run):
    with pytest.raises(rlstash.StateMismatch, match=r"run@4 \(rank 1\): there is no part 'x'"):
        rlstash.open(run, rank=1).load("x")
    flip(*place_on(run, 4, 2, "model/sharded"))
    with pytest.raises(rlstash.CorruptCheckpoint, match=r"run@4 \(rank 2\): the array 'model/sharded"):
        rlstash.open(run).load("model")
    np.testing.assert_equal(rlstash.open(run, rank=2).load("replay"), whole_at(4, 2)["replay"])


def test_bad_ranks(run, tmp_path):
    write(tmp_path / "alone", [1])
    np.savez(tmp_path / "w.npz", w=np.ones(2))
    member = rlstash.Pool(tmp_path / "pool").add({"w": np.ones(2)})
    for rank, error in (True, TypeError), (1.0, TypeError), ("1", TypeError), (-1, ValueError):
        with pytest.raises(error, match="rank must be"):
            rlstash.open(run, rank=rank)
    with pytest.raises(TypeError):
        rlstash.open(run, None, 0, 1)
    for source in run, rlstash.open(run, rank=1):
        with pytest.raises(rlstash.CheckpointNotFound, match="run@4 has no rank 3: it was saved by ranks 0 to 2"):
            rlstash.open(source, rank=3, retries=sys.maxsize)
    for source, why in (tmp_path / "alone", "one process alone"), (tmp_path / "w.npz", "only"), (member, "only"):
        assert rlstash.open(source, rank=0).arrays()
        with pytest.raises(rlstash.CheckpointNotFound, match=f"has no rank 1: .*{why}"):
            rlstash.open(source, rank=1)


def test_a_view_of_a_followers_checkpoint_keeps_it_held(tmp_path):
    write_jointly(tmp_path, [1], keep=rlstash.Keep(last=1))
    view = rlstash.open(rlstash.follow(tmp_path).poll(), rank=2)
    write_jointly(tmp_path, [2, 3], keep=rlstash.Keep(last=1))
    assert steps_of(tmp_path) == [1, 3]
    np.testing.assert_equal(view.load(), whole_at(1, 2))


def test_evaluate_passes_over_damage_to_another_rank(run):
    def score(checkpoint):
        return {"envs": rlstash.open(checkpoint, rank=1).load("envs")[0]}

    flip(*place_on(run, 3, 1, "envs"))
    with pytest.warns(rlstash.DamageWarning, match=r"Step 3 cannot be scored.*\(rank 1\)"):
        rlstash.evaluate(run, score, timeout=0)
    scores = [each.metrics.get("envs") for each in rlstash.checkpoints(run)]
    assert scores == [whole_at(2, 1)["envs"][0], None, whole_at(4, 1)["envs"][0]]


def test_pools_and_policies_get_whole_weights(run, tmp_path):
    expected = whole_at(4, 1)
    pool = rlstash.Pool(tmp_path / "pool")
    np.testing.assert_equal(rlstash.open(pool.add(run, part="model")).load(), expected["model"])
    member = pool.add(rlstash.open(run, rank=1), part="replay")
    np.testing.assert_equal(rlstash.open(member).load(), expected["replay"])

    def build(rows):
        assert rows == 5
        return whole_at(0, 0)["model"]

    np.testing.assert_equal(rlstash.load_policy(run, build, part="model"), expected["model"])
    loaded = rlstash.load_weights(whole_at(0, 0)["replay"], rlstash.open(run, rank=1))
    np.testing.assert_equal(loaded.target, expected["replay"])
