"""The fault sweep, the power cuts and the interleavings again, for a state that is more than staging holds.

It is staged in the caller's thread, and most of its packs are written before `save` returns.
"""

import itertools

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

import rlstash
from proof import test_faults as faults
from proof import test_interleaving as interleaving
from proof import test_power as power
from proof.disk import SOAK, Disk, directly, mounted
from proof.model import check_run, open_run, resume, state
from rlstash.store import inputs, saver, staging

pytestmark = [
    pytest.mark.timeout(1800),
    pytest.mark.filterwarnings("ignore:The follower 'eval' has missed"),
]
RUNS = [name for name in faults.SCENARIOS if name != "pool"]


class Late:
    """A write that a thread gets to only when somebody waits for it, so that it is in flight when another fails."""

    def __init__(self, task):
        self._task, self._error = task, None

    def exception(self):
        task, self._task = self._task, None
        if task is not None:
            try:
                task()
            except Exception as error:
                self._error = error
        return self._error

    def result(self):
        if self.exception() is not None:
            raise self._error


@pytest.fixture(autouse=True)
def tiny_staging(monkeypatch):
    """A slab holds one of the state's four rows, and there are two slabs."""
    monkeypatch.setattr(inputs, "_SMALL_STATE", 0)
    monkeypatch.setattr(staging, "_COPY_BYTES", 8 << 10)
    monkeypatch.setattr(staging, "SLAB_BYTES", 9 << 10)
    monkeypatch.setattr(staging, "MAX_SLABS", 2)
    monkeypatch.setattr(staging, "spawn", Late)


def test_each_save_writes_packs_while_its_caller_waits(tmp_path, monkeypatch):
    commits = []
    with mounted(Disk()), open_run(tmp_path) as run, monkeypatch.context() as patch:
        spawn = saver.spawn

        def commit(task):
            commits.append(len(list(tmp_path.glob(f"packs/*-*{len(commits) + 1}-*.pack"))))
            return spawn(task)

        patch.setattr(saver, "spawn", commit)
        for step in range(4):
            run.save(step, state(4 * step))
    assert len(commits) == 4
    assert all(commits)


def test_a_takeover_that_clears_a_half_written_pack_is_reported_as_a_takeover(tmp_path):
    def hook(call, path, do):
        if call == "link" and path.endswith(".pack"):
            disk.hook = directly
            with open_run(tmp_path) as successor:
                resume(successor)
        return do()

    with mounted(Disk()) as disk:
        old = open_run(tmp_path)
        old.save(1, state(1))
        disk.hook = hook
        with pytest.raises(rlstash.WriterConflict):
            old.save(2, state(2))
        check_run(tmp_path, {"newest": {1}})


def sample(*dimensions):
    """Every combination in the soak, and otherwise each value at least once."""
    if SOAK:
        return list(itertools.product(*dimensions))
    count = max(map(len, dimensions))
    return list(itertools.islice(zip(*map(itertools.cycle, dimensions), strict=False), count))


@pytest.mark.parametrize(("scenario", "fault", "lasting"), sample(RUNS, list(faults.FAULTS), [False, True]))
def test_every_outcome_is_whole_or_absent(scenario, fault, lasting, tmp_path, count):
    count("faults injected, overflowing", faults.sweep(faults.play(scenario, tmp_path / "place"), fault, lasting))


@pytest.mark.parametrize("scenario", RUNS if SOAK else ["save"])
def test_a_user_who_keeps_trying_gets_through_a_flaky_disk(scenario, tmp_path, count):
    faults.test_a_user_who_keeps_trying_gets_through_a_flaky_disk(
        scenario, tmp_path, lambda name, number: count(f"{name}, overflowing", number)
    )


def test_every_power_cut_leaves_what_was_acknowledged(tmp_path, count):
    (tmp_path / "recorded").mkdir()
    recording = power.Recording(tmp_path / "recorded", None, power.RUN, check_run)
    cuts = recording.cuts(draws=2) if SOAK else recording.cuts()[::9]
    for cut in cuts:
        recording.survives(cut, tmp_path / "disk")
        count("power cuts, overflowing")


def test_no_interleaving_breaks_a_promise(count):
    interleaving.seen.clear()
    options = settings(max_examples=300 if SOAK else 8, stateful_step_count=60, phases=[Phase.generate])
    run_state_machine_as_test(interleaving.Machine, settings=options)
    count("turns, interleaved and overflowing", interleaving.seen["turns"])


@pytest.mark.parametrize("other", [name for name in interleaving.RACERS if name not in ("save", "rewind")])
def test_a_save_may_be_stopped_at_any_call_while_another_task_runs(other, count):
    stride = 1 if SOAK else 23
    for stop in itertools.count(len(other) % stride, stride):
        if not interleaving.race("save", other, stop, caching=stop % 3 == 0):
            break
        count("races of two tasks, overflowing")
