"""All ranks of a new run take one warm start, or all raise."""

import numpy as np
import pytest

import rlstash
from regrouped_jobs import Agent, job, named, stepped, train_agent, with_agent

build = with_agent(Agent)


def started(folder, size, warm_start_of, state_of=build):
    """Return what each rank's resume gives, or raises."""

    def work(group, rank, size):
        try:
            return rlstash.Run(folder, ranks=group).resume(state_of(rank, size), warm_start=warm_start_of(rank))
        except Exception as error:
            return error

    return job(size, work)


def test_a_fork_by_as_many_ranks_is_exact(tmp_path):
    unbroken = stepped(tmp_path / "old", 2, 8, build, train_agent, every=1)
    forks = stepped(tmp_path / "new", 2, 8, build, train_agent, warm_start=f"{tmp_path}/old@4")
    for one, fork in zip(unbroken, forks, strict=True):
        assert (fork.steps, fork.told, fork.draws) == ([5, 6, 7], [], one.draws)
        assert fork.state["agent"].kept.seen.tolist() == one.state["agent"].kept.seen.tolist()


@pytest.mark.parametrize(("before", "now"), [(1, 2), (2, 3), (3, 2), (3, 1)])
def test_a_fork_by_another_number(tmp_path, before, now):
    stepped(tmp_path / "old", before, 5, build, train_agent)
    forks = stepped(tmp_path / "new", now, 7, build, train_agent, warm_start=tmp_path / "old")
    for rank, fork in enumerate(forks):
        agent = fork.state["agent"]
        assert (fork.steps, agent.updates, agent.simulator.clock) == ([5, 6], 7, 7 if rank < before else 2)
        (message,) = fork.told
        assert "agent/simulator" in named(message, "afresh" if now > before else "dropped")
    assert [each.told for each in stepped(tmp_path / "new", now, 8, build, train_agent)] == [[]] * now


def test_the_users_own_checkpoint_is_left_as_it_was(tmp_path):
    stepped(tmp_path / "old", 2, 5, build, train_agent)
    checkpoint = rlstash.open(tmp_path / "old")
    with pytest.warns(rlstash.InexactWarning, match="'agent/world_size'"):
        rlstash.Run(tmp_path / "new").resume(build(0, 1), warm_start=checkpoint)
    assert checkpoint.load("agent/world_size") == 2


def test_one_process_may_fork_from_a_rank_that_it_names(tmp_path):
    saved = stepped(tmp_path / "old", 2, 5, build, train_agent)
    state, _ = rlstash.Run(tmp_path / "new").resume(build(0, 2), warm_start=rlstash.open(tmp_path / "old", rank=1))
    assert state["agent"].last.tolist() == saved[1].state["agent"].last.tolist()


def test_a_job_does_not_pass_over_a_choice_of_another_rank(tmp_path):
    stepped(tmp_path / "old", 2, 1, build, train_agent)
    errors = started(tmp_path / "new", 2, lambda _: rlstash.open(tmp_path / "old", rank=1))
    assert all("in a job each rank takes its own part" in str(error) for error in errors)


def test_all_take_rank_0s_checkpoint_of_a_run_that_moves(tmp_path):
    stepped(tmp_path / "old", 2, 5, build, train_agent, every=1)
    seen = rlstash.checkpoints(tmp_path / "old")[2:4]
    results = started(tmp_path / "new", 2, lambda rank: seen[rank])
    assert [(state["agent"].updates, start) for state, start in results] == [(3, 3), (3, 3)]


def test_another_tools_file(tmp_path):
    np.savez(tmp_path / "old.npz", w=np.arange(3.0))
    results = started(tmp_path / "new", 2, lambda _: tmp_path / "old.npz", lambda *_: {"w": np.zeros(3)})
    assert [(state["w"].tolist(), start) for state, start in results] == [([0, 1, 2], 0)] * 2


def test_a_file_that_is_written_anew_between_two_ranks_reads(tmp_path):
    versions = []
    for value in 1.0, 2.0:
        np.savez(tmp_path / "old.npz", w=np.full(3, value))
        versions.append(rlstash.open(tmp_path / "old.npz"))  # a small file is read at once
    for error in started(tmp_path / "new", 2, lambda rank: versions[rank], lambda *_: {"w": np.zeros(3)}):
        assert "is not the same on all ranks" in str(error)


def test_a_function_runs_on_each_rank(tmp_path):
    results = started(tmp_path, 2, lambda rank: lambda state: state | {"frames": rank + 1})
    assert [(state["frames"], start) for state, start in results] == [(1, 0), (2, 0)]


def test_all_raise_if_one_ranks_function_does(tmp_path):
    errors = started(tmp_path, 2, lambda rank: lambda state: state | {"frames": 1 / (1 - rank)})
    assert [type(error).__name__ for error in errors] == ["RankError", "ZeroDivisionError"]
    assert "Rank 1 could not call the warm_start function" in str(errors[0])


def test_all_raise_if_the_source_does_not_fit_one(tmp_path):
    stepped(tmp_path / "old", 2, 1, build, train_agent)
    errors = started(tmp_path / "new", 2, lambda _: tmp_path / "old", lambda rank, size: {} if rank else build(0, 2))
    assert all(isinstance(error, rlstash.StateMismatch) for error in errors)


def test_all_raise_if_there_is_no_such_source(tmp_path):
    errors = started(tmp_path / "new", 2, lambda _: tmp_path / "old")
    assert [type(error) for error in errors] == [rlstash.CheckpointNotFound] * 2


@pytest.mark.parametrize("second", ["other", "old@0", None])
def test_ranks_that_give_different_ones_are_refused(tmp_path, second):
    for name in "old", "other":
        stepped(tmp_path / name, 1, 2, build, train_agent, every=1)
    given = [f"{tmp_path}/old", second and f"{tmp_path}/{second}"]
    for error in started(tmp_path / "new", 2, lambda rank: given[rank]):
        assert isinstance(error, ValueError)
        assert "The ranks differ in their warm_start" in str(error)
