"""Cut the power after every system call of a script, and show that each fsync is needed to survive that."""

import sys
import traceback
from random import Random

import pytest

import rlstash
from proof import power
from proof.disk import SOAK, Disk, dead, directly, kind, mounted
from proof.model import User, check_pool, check_published, check_run, emptied, reuses, write_source


class Unlucky(User):
    """Adds what a power cut alone would not reach: a file that has its name, but whose folder was never synced."""

    def __init__(self, path, source, disk):
        super().__init__(path, source)
        self.disk = disk

    def _unsynced(self, what, call):
        def hook(name, path, do):
            self.disk.hook = dead if name == "link" and kind(path) == what else hook
            return do()

        self.disk.hook = hook
        with pytest.raises(rlstash.StorageError):
            call()
        self.disk.hook = directly

    def die_saving(self, step):
        self._unsynced("manifest", lambda: self.save(step))

    def fail_playing(self, match):
        self._unsynced("results", lambda: self.play(match))

    def check_reuse(self):
        assert reuses(rlstash.open(self.path)._reader.stored.head)

    def follow(self):
        with rlstash.follow(self.path, name="eval") as follower:
            place = follower.poll()._reader.stored.manifest.id
            follower.poll()
            self.owed.facts = self.owed.facts | {"cursor": {place}}


class Explained(Disk):
    """Notes what each fsync is for, as the call stack tells it."""

    def fsync(self, descriptor):
        frames = {frame.f_code.co_name: frame for frame, _ in traceback.walk_stack(sys._getframe())}
        if "_make" in frames:
            purpose = "a new run or pool" if "prepare" in frames else "a new folder"
        else:
            method = "create" if "create" in frames else "delete"
            what = "folder" if "sync_folder" in frames else "bytes"
            purpose = f"{method} {kind(frames[method].f_locals['name'])}: {what}"
        self._change("fsync", self._paths[descriptor], lambda: None, purpose)


RUN = """start, die_saving 1, start, tag 1, save 2, check_reuse, score 2, finish, resume, tag 2, save 3,
    die_saving 4, gc, start, save 5, rewind 2, resume, save 3 6, follow"""
RESTARTS = "start, save 1, start, save 2, check_reuse, start, start, gc, die_saving 3, start, save 4, check_reuse"
PUBLISH = """open_run, publish 1, publish 2, update, publish 3, publish 4,
    open_brief_run, publish 3 5, publish 4 6, open_run, publish_back 3 7 2"""
POOL = "open_pool, add 1, play 1, fail_playing 2, play 2, add 2, close_pool"
# One line syncs the folder of every new file. For these few, the very next write syncs that folder anyway.
SYNCED_AGAIN = {"run": ["rlstash-run"], "pool": ["rlstash-pool", "pack", "players"]}


class Recording:
    """A script's system calls, and what its user was owed after each."""

    def __init__(self, root, source, script, check):
        self.root, self.check, self.owed = root, check, []
        with mounted(Explained()) as disk:
            user = Unlucky(root / "runs" / "place", source, disk)
            disk.trace = self.trace = _Trace(lambda: self.owed.append(user.owed.facts))
            for call in script.split(","):
                user.do(call)
                disk.trace.append(("returned", call, None))

    def cuts(self, without=None, draws=0):
        """Return each distinct disk, with what is owed of it. `without` is a call to leave out, and its detail."""
        trace = [("skipped", "", None) if each[::2] == without else each for each in self.trace]
        found = power.cuts(trace, str(self.root), Random(0), draws)
        return list(dict.fromkeys((disk, _frozen(self.owed[position - 1])) for position, disk in found))

    def survives(self, cut, folder):
        power.write_out(cut[0], emptied(folder))
        with mounted(Disk(seed=1)):  # else its temporary names would meet those that the cut left
            self.check(folder / "runs" / "place", dict(cut[1]))


class _Trace(list):
    def __init__(self, listener):
        self.listener = listener

    def append(self, entry):
        super().append(entry)
        self.listener()


def _frozen(facts):
    return frozenset((name, frozenset(values)) for name, values in facts.items())


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    scripts = {"run": (RUN, check_run), "pool": (POOL, check_pool), "cp": ("copy", check_run)}
    scripts["publish"] = PUBLISH, check_published
    if SOAK:
        scripts["restarts"] = RESTARTS, check_run
    source = write_source(tmp_path_factory.mktemp("source")).path
    return {name: Recording(tmp_path_factory.mktemp(name), source, *each) for name, each in scripts.items()}


@pytest.mark.parametrize("script", ["run", "pool", "cp", "publish", *["restarts"] * SOAK])
def test_every_power_cut_leaves_what_was_acknowledged(script, recordings, tmp_path, count):
    recording = recordings[script]
    cuts = recording.cuts() + recording.cuts(draws=2)[:: 1 if SOAK else 40]
    for cut in dict.fromkeys(cuts):
        recording.survives(cut, tmp_path / "disk")
        count("power cuts")


@pytest.mark.parametrize("script", ["run", "pool"])
def test_it_fails_without_any_one_fsync(script, recordings, tmp_path, count):
    recording = recordings[script]
    harmless, needless = set(recording.cuts()), []
    for purpose in dict.fromkeys(detail for call, _, detail in recording.trace if call == "fsync"):
        for cut in recording.cuts(without=("fsync", purpose)):
            try:
                if cut not in harmless:
                    recording.survives(cut, tmp_path / "disk")
            except (AssertionError, rlstash.CorruptCheckpoint, rlstash.CheckpointNotFound):
                count("kinds of fsync shown to be needed")
                break
        else:
            needless.append(purpose)
    assert needless == [f"create {name}: folder" for name in SYNCED_AGAIN[script]]
