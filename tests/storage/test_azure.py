"""The public interface on az://, against Azurite."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import processes
import rlstash
from rlstash.storage import locate

pytestmark = pytest.mark.azurite

TRAINING = """
    from rlstash.store import in_flight

    rng, weights = np.random.default_rng(0), np.zeros(50_000)
    for step in rlstash.Run(sys.argv[1], keep=rlstash.Keep(last=2)).loop(range(10), every=2):
        weights = 0.9 * weights + rng.normal(size=weights.shape)
        print(step, weights.sum().hex())
        if str(step) in sys.argv[2:]:
            in_flight.join_all()  # so that what survives is the same each time
            os.kill(os.getpid(), signal.SIGKILL)
"""


def state_at(step):
    return {"step": step, "weights": np.random.default_rng(step).random(500), "frozen": np.arange(5000)}


def test_a_killed_run_resumes_as_an_unbroken_one(az, tmp_path):
    unbroken = processes.run(TRAINING, tmp_path)
    assert processes.run(TRAINING, az, 5, exit=-signal.SIGKILL) == unbroken[:6]
    assert processes.run(TRAINING, az) == unbroken[5:]
    assert [each.step for each in rlstash.checkpoints(az)] == [8, 9]


def test_a_second_writer_takes_over(az):
    old, new = rlstash.Run(az), rlstash.Run(az)
    old.save(1, state_at(1))
    old.flush()
    with new:
        np.testing.assert_equal(new.resume(state_at(0)), (state_at(1), 2))
        new.save(2, state_at(2))
    with pytest.raises(rlstash.WriterConflict), old:
        old.save(3, state_at(3))
    np.testing.assert_equal(rlstash.open(az).load(), state_at(2))


def test_a_named_follower_gets_every_checkpoint_of_a_run_that_keeps_one(az):
    def write():
        for step in range(1, 4):
            run.save(step, state_at(step))
        run.finish()

    with rlstash.Run(az, keep=rlstash.Keep(last=1)) as run, ThreadPoolExecutor(1) as thread:
        run.save(0, state_at(0))
        run.flush()
        with rlstash.follow(az, name="actor") as follower:
            writing = thread.submit(write)
            for step, checkpoint in zip(range(4), follower, strict=True):
                np.testing.assert_equal(checkpoint.load(), state_at(step))
        writing.result()


def test_two_pools_share_members_and_results(az):
    with rlstash.Pool(az) as one, rlstash.Pool(az) as other:
        one.add({"w": np.zeros(3)}, name="rock")
        other.add({"w": np.ones(3)}, name="paper")
        one.record(["paper", "rock"], [1, -1], symmetric=True)
    pool = rlstash.Pool(az)
    assert pool.payoffs().games.tolist() == [[0, 1], [1, 0]]
    assert pool.slot({"w": np.zeros(3)}).load(pool["paper"])["w"].tolist() == [1, 1, 1]


def test_a_missing_container_is_not_an_empty_run(az):
    for use in (rlstash.Run, rlstash.Pool, rlstash.open, rlstash.checkpoints, rlstash.follow):
        with pytest.raises(rlstash.StorageError, match="the bucket does not exist"):
            use("az://absent/run")


def test_a_wrong_key(az, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "aHVudGVyMg==")
    with pytest.raises(rlstash.StorageError, match=r"403 .*Check the credentials"):
        rlstash.Run(az)


def test_plain_http_is_refused_with_azures_own_variable(az, monkeypatch):
    monkeypatch.delenv("AZURE_ALLOW_HTTP")
    with pytest.raises(rlstash.StorageError, match="set AZURE_ALLOW_HTTP=true"):
        locate(az).list()
