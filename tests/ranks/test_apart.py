"""A Run that is given no `ranks` says so inside a job. The DDP test has it in a real one."""

import pytest

import rlstash
from regrouped_jobs import told_by
from rlstash.ranks import job


@pytest.fixture
def begin_job(monkeypatch):
    return lambda size: monkeypatch.setattr(job, "size", lambda: size)


def train(run, stop):
    with run:
        return list(run.steps({"x": 0}, stop, every=1))


def test_it_warns_once_when_it_is_made(tmp_path, begin_job):
    begin_job(2)
    with pytest.warns(rlstash.InexactWarning, match=r"one of 2 ranks.*ranks=True.*ranks=False"):
        run = rlstash.Run(tmp_path)
    assert train(run, 3) == [0, 1, 2]


def test_it_warns_at_the_first_write_if_the_job_begins_later(tmp_path, begin_job):
    run = rlstash.Run(tmp_path)
    begin_job(2)
    _, (message,) = told_by(lambda: train(run, 3))
    assert "one of 2 ranks" in message


def test_a_run_of_its_own_never_warns(tmp_path, begin_job):
    begin_job(2)
    train(rlstash.Run(tmp_path, ranks=False), 3)
    begin_job(1)
    assert train(rlstash.Run(tmp_path), 4) == [3]


@pytest.mark.parametrize(("ranks", "warnings"), [(None, 1), (True, 1), (False, 0)])
def test_one_ranks_run_warns_when_it_goes_on_without_the_others(tmp_path, begin_job, ranks, warnings):
    begin_job(2)
    told_by(lambda: train(rlstash.Run(tmp_path), 3))
    begin_job(1)
    steps, told = told_by(lambda: train(rlstash.Run(tmp_path, ranks=ranks), 4))
    assert (steps, len(told)) == ([3], warnings)
    assert all("saved by one of 2 ranks" in message for message in told)
    assert train(rlstash.Run(tmp_path), 5) == [4]


def test_a_conflict_over_one_location_gives_the_same_advice(tmp_path, begin_job):
    first, second = rlstash.Run(tmp_path), rlstash.Run(tmp_path)
    begin_job(2)
    told_by(lambda: (first.resume({}), second.resume({})))
    with pytest.raises(rlstash.WriterConflict, match=r"taken over.*ranks=True.*ranks=False"):
        first.save(0, {})


def test_check_resume_does_not_warn(begin_job):
    def count(run):
        state = {"x": 0}
        for _ in run.steps(state, 6, every=2):
            state["x"] += 1

    begin_job(2)
    rlstash.check_resume(count)
