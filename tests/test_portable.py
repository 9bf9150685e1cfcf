"""A run from its first save to an export, by means that macOS and Windows have too. The workflow runs this there."""

import subprocess
import sys

import numpy as np

import processes
import rlstash

TRAIN = """
    def train(location, stall_at):
        rng, policy = np.random.default_rng(0), {"w": np.zeros(50_000)}
        run = rlstash.Run(location, keep=rlstash.Keep(last=2, best=1, by="return"))
        for step in run.loop(range(50), every=10):
            if step == stall_at:
                run.flush()
                print("stalled")
                sys.stdin.readline()
            policy["w"] += rng.normal(size=50_000)
            run.record({"return": -abs(step - 15)})
            print(step, file=sys.stderr)

    train(sys.argv[1], int(sys.argv[2]))
"""


def test_a_killed_script_resumes_exactly_and_its_best_policy_is_exported(tmp_path):
    location = tmp_path / "run"
    with processes.start(TRAIN, location, 25) as killed:
        processes.expect(killed, "stalled")
        killed.kill()
    assert rlstash.open(location).step == 20

    with processes.start(TRAIN, location, -1) as resumed:
        _, said = resumed.communicate()
    assert resumed.returncode == 0, said
    assert [int(line) for line in said.splitlines() if line.isdigit()] == list(range(21, 50))

    unbroken = np.random.default_rng(0).normal(size=(50, 50_000)).cumsum(axis=0)
    assert np.array_equal(rlstash.open(location).load("policy/w"), unbroken[-1])
    assert [each.step for each in rlstash.checkpoints(location)] == [20, 40, 49]

    for command in (["verify", "run"], ["export", "run@best", "best.npz", "--part", "policy"]):
        subprocess.run([sys.executable, "-m", "rlstash", *command], cwd=tmp_path, check=True)
    with np.load(tmp_path / "best.npz") as exported:
        assert np.array_equal(exported["w"], unbroken[20])


def test_a_pool_keeps_its_members_and_results(tmp_path):
    with rlstash.Pool(tmp_path / "pool") as pool:
        pool.add({"w": np.ones(3)}, name="first")
        pool.record(("learner", "first"), (1, -1))
    with rlstash.Pool(tmp_path / "pool") as pool:
        assert pool.slot({"w": np.zeros(3)}).load(pool.sample())["w"].tolist() == [1, 1, 1]
        assert pool.ratings()["learner"] > pool.ratings()["first"]
