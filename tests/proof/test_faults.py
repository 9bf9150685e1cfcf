"""Fail system call N of a scenario, for every N: once, and from there on."""

import errno
import itertools
from random import Random

import pytest

import rlstash
from proof.disk import SOAK, WRITES, Disk, directly, mounted
from proof.model import User, check_pool, check_published, check_run, check_stored, emptied, reuses, state, write_source

STRIDE = 1 if SOAK else 11  # a prime, so that the sample does not fall in step with the five calls that make a file

# What happens without faults, and then what is swept.
SCENARIOS = {
    "save": ("", "start, save 1, save 2, save 2 3, finish"),
    "collection": ("start, save 1, tag 1, save 2", "score 2, tag 2, save 3, gc, save 4"),
    "takeover": ("start, save 1, save 2", "start, save 3"),
    "rewind": ("start, save 1, tag 1, save 2", "rewind 1, resume, save 2 3, gc"),
    "pool": ("", "open_pool, add 1, play 1, add 2, play 2, close_pool, clear_pool"),
    "publish": ("open_run, publish 1, update", "publish 2, update, publish 3, publish 4, update, publish 5, update"),
    "publish again": ("open_run, publish 1, publish 2, update", "open_run, publish 2 3, update, publish 3 4, update"),
}
CHECKS = {"pool": check_pool, "publish": check_published, "publish again": check_published}
if SOAK:
    SCENARIOS["restarts"] = ("start, save 1, save 2", "start, start, gc, save 3, start, save 4")
# Which calls can fail so, with what, and whether they take effect all the same.
FAULTS = {
    "full disk": (WRITES - {"unlink"}, errno.ENOSPC, False),
    "I/O error": (WRITES | {"read", "stat", "list"}, errno.EIO, False),
    "lost reply": (WRITES, errno.ETIMEDOUT, True),
}


class Fault:
    def __init__(self, name, at, lasting):
        self.calls, self.code, self.lands = FAULTS[name]
        self.at, self.lasting, self.count, self.first = at, lasting, 0, None

    def __call__(self, call, path, do):
        self.count += call in self.calls
        if call not in self.calls or self.count < self.at or (self.count > self.at and not self.lasting):
            return do()
        self.first = self.first or (call, path)
        if self.lands:
            do()
        raise OSError(self.code, "An injected fault")


def calls(script):
    return filter(None, script.split(", "))


def attempt(call, fault):
    """Make a call, and say whether it went through. Only StorageError may come, and a fault that is over stays over."""
    try:
        call()
    except rlstash.StorageError:
        if fault.lasting:
            return False
        call()
    return True


def sweep(case, name, lasting, links=True):
    """Call `case(disk, fault)` with the fault at one call after another, until it is no longer reached."""
    for done, at in enumerate(itertools.count(1 + (len(name) + 5 * lasting) % STRIDE, STRIDE)):
        fault = Fault(name, at, lasting)
        with mounted(Disk(links)) as disk:
            try:
                case(disk, fault)
            except Exception as error:
                error.add_note(f"The fault began at call {at}: {fault.first}")
                raise
        if fault.first is None:
            assert done > 0
            return done


def play(scenario, path):
    def case(disk, fault):
        user, (before, during) = User(emptied(path)), SCENARIOS[scenario]
        for call in calls(before):
            user.do(call)
        old, disk.hook = user.run, fault
        stuck = next((call for call in calls(during) if not attempt(lambda: user.do(call), fault)), None)  # noqa: B023
        disk.hook = directly
        if stuck and fault.at % 2:  # the fault passes, and the same objects go on; otherwise the process is gone
            user.do(stuck)
        if scenario == "takeover" and (not stuck or fault.at % 2):
            with pytest.raises(rlstash.WriterConflict):
                old.save(9, state(9)) or old.flush()
        if scenario in ("takeover", "restarts") and fault.first is None:
            assert reuses(rlstash.open(path)._reader.stored.head)
        if scenario == "publish" and fault.first is None:
            assert user.chains == {"patched", "merged", "fresh base"}
        CHECKS.get(scenario, check_run)(path, user.owed.facts)

    return case


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "from there on"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_outcome_is_whole_or_absent(scenario, fault, lasting, tmp_path, count):
    count("faults injected", sweep(play(scenario, tmp_path / "place"), fault, lasting))


@pytest.mark.parametrize("fault", ["I/O error", "lost reply"])
def test_a_folder_without_hard_links_does_as_well(fault, tmp_path, count):
    count("faults injected", sweep(play("takeover", tmp_path / "run"), fault, lasting=False, links=False))


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "from there on"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_copy_that_fails_is_whole_so_far_and_goes_on(fault, lasting, tmp_path, count):
    with mounted(Disk()):
        sources = [write_source(tmp_path / name, name == "finished") for name in ("finished", "live")]

    def case(disk, fault):
        for hold in tmp_path.glob("live/control/*.hold*"):  # its seeded name would come up again
            hold.unlink()
        user, disk.hook = User(emptied(tmp_path / "copy"), sources[fault.at % 2].path), fault
        copied = attempt(user.copy, fault)
        disk.hook = directly
        if not copied:
            check_stored(user.path, user.owed.facts)
            user.copy()
        check_run(user.path, user.owed.facts)

    count("faults injected", sweep(case, fault, lasting))
    for source in sources:
        check_stored(source.path, source.owed.facts)


class Flaky:
    """Any call may fail in any way, so faults also meet the recovery from earlier ones."""

    def __init__(self, seed):
        self.random, self.count = Random(seed), 0

    def __call__(self, call, path, do):
        calls, code, lands = self.random.choice(list(FAULTS.values()))
        if call not in calls or self.random.random() > 0.06:
            return do()
        self.count += 1
        if lands:
            do()
        raise OSError(code, "An injected fault")


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_user_who_keeps_trying_gets_through_a_flaky_disk(scenario, tmp_path, count):
    for seed in range(150 if SOAK else 8):
        with mounted(Disk()) as disk:
            user, (before, during) = User(emptied(tmp_path / "place")), SCENARIOS[scenario]
            for call in calls(before):
                user.do(call)
            disk.hook = flaky = Flaky(seed)
            for call in calls(during):
                assert any(succeeds(user, call) for _ in range(200)), f"{call} never works with seed {seed}"
            disk.hook = directly
            CHECKS.get(scenario, check_run)(user.path, user.owed.facts)
        count("faults injected at random", flaky.count)


def succeeds(user, call):
    try:
        user.do(call)
    except rlstash.StorageError:
        return False
    return True
