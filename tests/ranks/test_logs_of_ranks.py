"""Logs, the line that a start prints, and SB3's callback, under ranks."""

import os
import signal
import time
import warnings
from pathlib import Path

import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback
from torch.utils.tensorboard import SummaryWriter

import jobs
import rlstash
from logged_runs import points_in, runs_in
from rlstash.logs.files import EventFile
from rlstash.run.run import manager_of
from rlstash.sb3 import Resume

STEPS = 12
FOLDERS = {  # None is no writer
    "rank 0 alone": lambda rank, start: None if rank else f"tb/{start}",
    "a folder each": lambda rank, start: f"tb/{start}/rank{rank}",
    "one fixed folder": lambda rank, start: "tb/all",
    "one folder for each start": lambda rank, start: f"tb/{start}",
}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def die_together(run):
    run.flush()
    manager_of(run).ranks.gather("die", None)
    os.kill(os.getpid(), signal.SIGKILL)


def train(group, layout, start, kill_at):
    folder = FOLDERS[layout](group.rank, start)
    writer = folder and SummaryWriter(folder)
    if writer:
        writer.add_text(f"settings {group.rank}", "lr=1")
    run = rlstash.Run("run", ranks=group)
    for step in run.loop(range(STEPS), every=4):
        if writer:
            writer.add_scalar(f"loss {group.rank}", step / 2, step)
        if step == kill_at:
            if writer:
                writer.close()  # so that what must be cut has reached the disk
            die_together(run)
    if writer:
        writer.close()


def start_job(size, layout, kill_at=None):
    results = jobs.forked(train, size, layout, f"start{time.time_ns()}", kill_at, may_die=kill_at is not None)
    assert results == [None if kill_at is None else -signal.SIGKILL] * size


def all_points():
    points = [points_in(folder) for folder in runs_in("tb")]
    assert len({tag for each in points for tag in each}) == sum(map(len, points)), "a curve is split between runs"
    return {tag: values for each in points for tag, values in each.items()}


def unbroken_points(rank, steps=range(STEPS)):
    return {f"loss {rank}": [(step, step / 2) for step in steps], f"settings {rank}/text_summary": [0]}


@pytest.mark.parametrize("layout", FOLDERS)
def test_after_kills_each_writer_shows_the_points_of_an_unbroken_run(layout):
    for kill_at in 2, 6, 10, None:
        start_job(2, layout, kill_at)
    expected = [unbroken_points(rank) for rank in (0, 1) if FOLDERS[layout](rank, "")]
    assert all_points() == {tag: values for each in expected for tag, values in each.items()}


def test_a_new_rank_does_not_take_the_logs_of_the_first(monkeypatch):
    start_job(2, "a folder each", kill_at=6)
    strict = warnings.simplefilter
    monkeypatch.setattr(
        warnings, "simplefilter", lambda *args: (strict(*args), strict("ignore", rlstash.InexactWarning))
    )
    start_job(3, "a folder each")
    assert all_points() == unbroken_points(0) | unbroken_points(1) | unbroken_points(2, range(5, STEPS))


def test_files_that_ranks_began_in_the_same_microsecond_keep_apart():
    file = EventFile(Path("events.out.tfevents.1"), "1.000001", 40)
    assert len({file.in_folder(Path("tb"), rank).path for rank in range(3)}) == 3


def test_one_line_tells_of_a_start_with_the_remarks_of_all_ranks(capfd, monkeypatch):
    def work(group, rates):
        total, rate = 0, rates[group.rank]
        for _ in rlstash.Run("run", ranks=group).loop(range(3)):
            total += rate

    monkeypatch.delenv("RLSTASH_QUIET", raising=False)
    jobs.forked(work, 3, [1, 1, 1])
    jobs.forked(work, 3, [1, 2, 2])
    url = os.path.realpath("run")
    assert capfd.readouterr().err.splitlines() == [
        f"rlstash: {url!r} has no checkpoint, so it begins anew, on 3 ranks.",
        f"rlstash: resumed {url!r} from step 2, on 3 ranks. No turn of the loop is left. "
        "On ranks 1, 2, the script gives other values than before to 'rate'.",
    ]


class Rollouts(BaseCallback):
    count = 0

    def _on_rollout_end(self):
        self.count += 1

    def _on_step(self):
        return True


def learn(group, location, kill_at=None):
    """Only rank 1 has a second callback. The first call of `learn` is skipped after the kill."""
    run = rlstash.Run(location, ranks=group)

    class Strike(BaseCallback):
        def _on_step(self):
            if self.num_timesteps == kill_at:
                die_together(run)
            return True

    model = A2C("MlpPolicy", "CartPole-v1", seed=group.rank, policy_kwargs={"net_arch": [4]}, device="cpu")
    rollouts = Rollouts()
    callbacks = [Strike(), Resume(run, every=10), rollouts][: 2 + group.rank]
    weights = []
    for _ in range(2):
        model.learn(30, callbacks, reset_num_timesteps=False)
        weights.append(model.policy.action_net.weight.tolist())
    return weights, rollouts.count


def test_the_callback_of_sb3_gives_each_rank_its_own_model_and_callbacks():
    unbroken = jobs.forked(learn, 2, "unbroken")
    assert unbroken[0][0] != unbroken[1][0]
    assert jobs.forked(learn, 2, "killed", 43, may_die=True) == [-signal.SIGKILL] * 2
    at_the_kill = [rlstash.open("killed", rank=rank).arrays("policy")["action_net.weight"].tolist() for rank in (0, 1)]
    for rank, (weights, rollouts) in enumerate(jobs.forked(learn, 2, "killed")):
        assert weights == [at_the_kill[rank], unbroken[rank][0][1]]
        assert rollouts == unbroken[rank][1]
