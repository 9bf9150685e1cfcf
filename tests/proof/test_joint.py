"""The joint commit: fail, or kill, one rank at its call N, for every N and each rank; and cut the power after each."""

import errno
import itertools
import threading
from functools import partial
from random import Random

import pytest

import rlstash
import simulated
from proof import power
from proof.disk import SOAK, Disk, directly, mounted
from proof.model import KEEP, Owed, emptied, state, whole
from proof.test_faults import FAULTS, Fault, calls
from rlstash.ranks import link
from rlstash.storage import Folder
from rlstash.store.history import History
from rlstash.store.verify import verify

RANKS = 3 if SOAK else 2
STRIDE = 1 if SOAK else 7
SCENARIOS = {
    "save": ("", "resume, save 1, save 2, save 3, finish"),
    "restart": ("resume, save 1, save 2, restart", "resume, save 3, save 4"),
    "rewind": ("resume, save 1, tag 1, save 2", "rewind 1, resume, save 2 3"),
}


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(link, "_POLL_SECONDS", 0.001)


def state_of(rank, serial):
    return {"common": state(serial), "own": state(serial + 1000 * (rank + 1))}


def serial_of(rank, data):
    serial = whole(data["common"])
    assert whole(data["own"]) == serial + 1000 * (rank + 1)
    return serial


class Job:
    """The calls of a scenario, on all ranks. What any one of them has been told is done, is owed."""

    def __init__(self, path):
        self.path, self.owed, self.dead = path, Owed(), set()
        self.restart()

    def restart(self):
        self.groups = simulated.groups(RANKS)
        make = partial(rlstash.Run, self.path, keep=KEEP, global_rng=False)
        self.runs = simulated.without_errors(simulated.on_all(lambda rank: make(ranks=self.groups[rank]), range(RANKS)))
        return []

    def resume(self):
        def resume(rank, run):
            data, start = run.resume(state_of(rank, 0))
            assert (serial_of(rank, data) if start else None) in self.owed.facts["newest"]
            self.starts[rank] = start

        self.starts = {}
        errors = self._on_all(resume, finished=False)
        assert len(set(self.starts.values())) <= 1
        return errors

    def save(self, step, serial=None):
        def save(rank, run):
            run.save(step, state_of(rank, serial or step))
            run.flush()

        return self._on_all(save, newest=serial or step, finished=False)

    def rewind(self, step):
        return self._on_all(lambda _, run: run.rewind(step), newest=step, finished=False)

    def finish(self):
        return self._on_all(lambda _, run: run.finish(), finished=True)

    def tag(self, step):
        rlstash.open(self.path, step).tag("tag")
        return []

    def do(self, call):
        """Return the errors of the living ranks."""
        name, *numbers = call.split()
        return getattr(self, name)(*map(int, numbers))

    def _on_all(self, work, **facts):
        owed = self.owed

        def as_rank(rank):
            try:
                work(rank, self.runs[rank])
                if rank not in self.dead:
                    owed.facts = owed.facts | {name: {value} for name, value in facts.items()}
            finally:
                if rank in self.dead:  # as the others would see from its process
                    self.groups[rank].mailbox.hook = directly
                    team = self.runs[rank]._manager.ranks
                    team._link._break = None
                    team.leave()

        owed.facts = owed.facts | {name: owed.facts[name] | {value} for name, value in facts.items()}
        living = [rank for rank in range(RANKS) if rank not in self.dead]
        outcomes = zip(living, simulated.on_all(as_rank, living), strict=True)
        errors = [error for rank, error in outcomes if error is not None and rank not in self.dead]
        for error in errors:
            if not isinstance(error, rlstash.Error):
                raise error
        return errors


def check(path, facts):
    """Each checkpoint has every rank at one step, what was acknowledged is there, and the next job tidies up."""
    storage = Folder(str(path))
    history = History(storage)
    assert verify(history) == []
    newest = None
    for checkpoint in rlstash.checkpoints(path) if history.current else []:
        (newest,) = {serial_of(rank, rlstash.open(checkpoint, rank=rank).load()) for rank in range(RANKS)}
    assert newest in facts["newest"]
    assert history.finished in facts["finished"]

    job = Job(path)
    job.owed.facts["newest"] = {newest}
    assert job.resume() == job.save(job.starts[0], (newest or 0) + 1) == []
    history = History(storage)
    assert verify(history) == []
    needed = {pack for manifest in history.manifests.values() for pack in history.head(manifest).packs}
    assert {f"packs/{name}" for name in storage.list("packs")} == needed


def only_on(rank, hook):
    return lambda call, path, do: hook(call, path, do) if getattr(simulated.current, "rank", None) == rank else do()


def sweep(case, offset):
    for done, at in enumerate(itertools.count(1 + offset % STRIDE, STRIDE)):
        with mounted(Disk()) as disk:
            try:
                if not case(disk, at):
                    assert done > 0
                    return done
            except Exception as error:
                error.add_note(f"The fault began at call {at}.")
                raise


def prepared(scenario, path):
    job, (before, during) = Job(emptied(path)), SCENARIOS[scenario]
    for call in calls(before):
        assert job.do(call) == []
    return job, calls(during)


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "from there on"])
@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("rank", range(RANKS))
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_fault_on_one_rank_fails_all_or_none(scenario, rank, name, lasting, tmp_path, count):
    def case(disk, at):
        job, during = prepared(scenario, tmp_path / "run")
        fault = Fault(name, at, lasting)
        disk.hook = only_on(rank, fault)
        for call in during:
            if errors := job.do(call):
                assert [type(error) for error in errors] == [rlstash.StorageError] * RANKS
                disk.hook = directly
                if lasting and at % 2:  # the job is gone
                    break
                assert job.do(call) == []
        disk.hook = directly
        check(job.path, job.owed.facts)
        return fault.first is not None

    count("faults injected into joint runs", sweep(case, offset=len(name) + 5 * lasting))


@pytest.mark.parametrize("rank", range(RANKS))
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_rank_may_die_at_any_write_or_message(scenario, rank, tmp_path, count):
    def case(disk, at):
        job, during = prepared(scenario, tmp_path / "run")
        numbers = itertools.count(1)

        def dying(call, path, do):
            if call != "get" and next(numbers) == at:  # how often it looks for a message is up to chance
                job.dead.add(rank)
            if job.dead:
                raise OSError(errno.EIO, "This process was killed")
            return do()

        disk.hook = job.groups[rank].mailbox.hook = only_on(rank, dying)
        for call in during:
            job.do(call)
            if job.dead:
                assert len(job.finish()) == RANKS - 1
                break
        disk.hook = directly
        check(job.path, job.owed.facts)
        return bool(job.dead)

    count("ranks killed", sweep(case, offset=0))


def power_cuts(root, spoil=lambda trace: trace):
    """Return each distinct disk that a power cut could leave of a job, with what is owed of it."""
    owed = []
    turn = threading.Lock()

    def in_turn(call, path, do):
        with turn:
            try:
                return do()
            finally:
                owed.extend([job.owed.facts if job else Owed().facts] * (len(disk.trace) - len(owed)))

    job = None
    with mounted(Disk()) as disk:
        disk.hook = in_turn
        job = Job(root / "run")
        for call in calls("resume, save 1, save 2, restart, resume, save 3, finish"):
            assert job.do(call) == []
            in_turn("returned", call, partial(disk.trace.append, ("returned", call, None)))
    found = power.cuts(spoil(disk.trace), str(root), Random(0), 2 * SOAK)
    return {(cut, repr(owed[position - 1])): owed[position - 1] for position, cut in found}


def survives(cut, facts, folder):
    power.write_out(cut, emptied(folder))
    with mounted(Disk(seed=1)):
        check(folder / "run", facts)


def test_every_power_cut_leaves_what_was_acknowledged(tmp_path, count):
    for (cut, _), facts in power_cuts(emptied(tmp_path / "live")).items():
        survives(cut, facts, tmp_path / "disk")
        count("power cuts of joint runs")


def test_it_fails_if_another_ranks_packs_are_not_synced(tmp_path):
    def spoil(trace):
        return [("skipped", "", None) if each[0] == "fsync" and "-rank1" in each[1] else each for each in trace]

    def survives_all():
        for (cut, _), facts in power_cuts(emptied(tmp_path / "live"), spoil).items():
            survives(cut, facts, tmp_path / "disk")

    with pytest.raises(AssertionError):
        survives_all()
