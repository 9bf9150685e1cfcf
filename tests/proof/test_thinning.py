"""The fault sweep, the power cuts and the interleavings, for runs whose checkpoints lose parts."""

import itertools
import os
from types import SimpleNamespace

import pytest
from hypothesis import Phase, seed, settings
from hypothesis.stateful import invariant, run_state_machine_as_test

import rlstash
from large_runs import kept_up_by
from proof import model, test_faults, test_interleaving, test_power
from proof.disk import SOAK, Disk, dead, directly, mounted
from proof.model import User, check_run, emptied, grow_old, open_run, serial_of, state
from rlstash import Keep
from rlstash.commands.listing import list_checkpoints
from rlstash.commands.upkeep import gc
from rlstash.storage import Folder
from rlstash.store.history import History
from rlstash.store.packing import Packer

# Without the replay, what is left moves into the thin manifest. Without the weights, it stays in shared packs.
RULES = {
    "milestones": Keep(every=1, best=1, by="return", drop="replay"),
    "shared packs": Keep(every=1, best=1, by="return", drop="weights"),
    "deleted later": Keep(best=1, by="return", unscored=2, drop="weights"),
}
BEFORE = "start, save 1, tag 1, save 2, score 2"
DURING = "save 3, tag 3, gc, save 4, save 5"


@pytest.fixture(params=RULES if SOAK else ["milestones"])
def rule(request, monkeypatch):
    monkeypatch.setattr(model, "KEEP", RULES[request.param])
    if request.param == "milestones":  # so that chunks have to move, as if the rule had come later
        monkeypatch.setattr(Packer, "may_be_dropped", lambda self, path: False)
    monkeypatch.setattr(User, "gc", lambda user: gc(str(user.path), set_aside=True))
    return request.param


def check_thinned(path, facts):
    """As `check_run`, and in the end each checkpoint has one manifest, which is whole only if it has to be."""
    check_run(path, facts)
    grow_old(path)
    assert gc(str(path)).failures == []
    for row in list_checkpoints(str(path)).rows:
        assert bool(row.dropped) == {"newest", "tagged"}.isdisjoint(row.kept)
    history = History(Folder(str(path)))
    assert not history.files["thinning"]
    assert all(
        len(history.pinned("manifest", each.id)) == 1 or history.pinned("tag", each.id) for each in history.current
    )
    if len(facts.get("tag", ())) == 1 and None not in facts["tag"]:  # each script tags the newest
        model.whole(rlstash.open(path, "tag").load())
    if model.KEEP.every:
        steps = [each.number for each in history.current]
        assert steps in ([0], list(range(1, len(steps) + 1)))  # a run that had none starts at 0


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "from there on"])
@pytest.mark.parametrize("fault", test_faults.FAULTS)
def test_no_fault_costs_a_checkpoint_more_than_its_dropped_parts(rule, fault, lasting, tmp_path, monkeypatch, count):
    monkeypatch.setitem(test_faults.SCENARIOS, "thinning", (BEFORE, DURING))
    monkeypatch.setattr(test_faults, "check_run", check_thinned)
    monkeypatch.setattr(test_faults, "STRIDE", 1 if SOAK else 37)
    count("faults while thinning", test_faults.sweep(test_faults.play("thinning", tmp_path / "run"), fault, lasting))


def is_thin(path):
    return path.endswith(".manifest") and ".0" in os.path.basename(path)


def save_beside_a_dying_gc(user, step):
    """It is killed when its thin manifest has a name, and no sync has followed. The writer goes on with that one."""

    def until_the_link(call, path, do):
        user.disk.hook = dead if call == "link" and is_thin(path) else until_the_link
        return do()

    def before_the_listing(call, path, do):
        if (call, os.path.basename(path)) == ("list", "control"):
            user.disk.hook = until_the_link
            with pytest.raises(rlstash.StorageError):
                user.gc()
            user.disk.hook = directly
        return do()

    user.disk.hook = before_the_listing
    user.save(step)


@pytest.fixture
def recording(rule, tmp_path, monkeypatch):
    monkeypatch.setattr(test_power.Unlucky, "save_beside_gc", save_beside_a_dying_gc, raising=False)
    script = "start, save 1, score 1, save 2, save_beside_gc 3, start, save 4"
    return test_power.Recording(emptied(tmp_path / "recorded"), None, script, check_thinned)


def test_no_power_cut_does(recording, tmp_path, count):
    cuts = recording.cuts() + recording.cuts(draws=2)
    for cut in list(dict.fromkeys(cuts))[:: 1 if SOAK else 9]:
        recording.survives(cut, tmp_path / "disk")
        count("power cuts while thinning")


class Machine(test_interleaving.Machine):
    """Adds what is owed under `drop`: pins that came in time keep a checkpoint whole, and a milestone stays."""

    def __init__(self):
        super().__init__()
        self.whole_when_read, self.whole_when_tagged, self.gone = set(), set(), set()

    def read(self, checkpoint):
        serial = serial_of(checkpoint)
        lost = checkpoint._reader.stored.head.dropped
        assert not lost or serial not in (self.backlog or set()) - self.excused
        self.whole_when_read -= {serial}
        self.whole_when_read |= set() if lost else {serial}
        return serial

    def pick(self, back):
        checkpoint, serial = super().pick(back)

        def tag(name):
            self.whole_when_tagged.clear()
            checkpoint.tag(name)
            if not checkpoint._reader.stored.head.dropped:  # so it gave no warning
                self.whole_when_tagged.add(serial)

        return SimpleNamespace(record=checkpoint.record, tag=tag), serial

    @invariant()
    def all_are_given_their_due(self):
        super().all_are_given_their_due()
        history = self.history
        stored = {self.ids[id] for id in history.manifests}
        thin = {self.ids[id] for id, manifest in history.manifests.items() if history.head(manifest).dropped}
        owed_whole = (
            self.whole_when_tagged | ({self.held} & self.whole_when_read) | (self.backlog or set()) - self.excused
        )
        assert not thin & owed_whole
        assert not stored & self.gone, "a deleted checkpoint came back"
        self.gone |= set(self.ids.values()) - stored
        if model.KEEP.every:
            assert self.gone <= self.excused
        for id, manifest in history.manifests.items():
            assert not self.scores.get(self.ids[id]) or "return" in history.metrics(manifest)
        test_interleaving.seen["turns with a thin checkpoint"] += bool(thin)


def interleave(monkeypatch):
    monkeypatch.setattr(test_interleaving, "Machine", Machine)
    monkeypatch.setattr(test_interleaving, "gc", lambda storage, set_aside: gc(storage.url, set_aside=set_aside))
    test_interleaving.seen.clear()


@pytest.fixture
def interleaved(rule, monkeypatch):
    interleave(monkeypatch)


@pytest.mark.timeout(1800)
@pytest.mark.filterwarnings("ignore:The follower 'eval' has missed", "ignore:.* is tagged 'tag', but it had")
@pytest.mark.parametrize("number", range(3 if SOAK else 1))
def test_no_interleaving_does(interleaved, number, count):
    options = settings(max_examples=60 if SOAK else 4, stateful_step_count=60, phases=[Phase.generate])
    with kept_up_by("ranges" if number % 2 else "full listings"):
        run_state_machine_as_test(seed(number)(lambda: Machine()), settings=options)
    assert test_interleaving.seen["turns with a thin checkpoint"]
    count("turns while thinning", test_interleaving.seen["turns"])


@pytest.mark.timeout(1800)
@pytest.mark.filterwarnings("ignore:The follower 'eval' has missed", "ignore:.* is tagged 'tag', but it had")
def test_no_race_with_a_collector_does(interleaved, count):
    stride = 1 if SOAK else 97
    pairs = [pair for pair in itertools.permutations(test_interleaving.RACERS, 2) if "gc" in pair or "save" in pair]
    for offset, (first, second) in enumerate(pairs):
        for stop in itertools.count(offset * 5 % stride, stride) if {first, second} != {"save", "rewind"} else ():
            try:
                if not test_interleaving.race(first, second, stop, caching=(stop + offset) % 2):
                    break
            except Exception as error:
                error.add_note(f"{first!r} was stopped at call {stop} while {second!r} ran.")
                raise
            count("races while thinning")


def test_a_listing_that_misses_both_manifests_costs_no_pack_and_no_score(tmp_path, monkeypatch):
    """It spans another collector's whole work: the thin one comes too late for it, and the whole one goes too early."""

    def hook(call, path, do):
        if (call, os.path.basename(path)) != ("list", "control"):
            return do()
        before, disk.hook = do(), directly
        assert gc(str(tmp_path)).thinned == [1, 2]
        return [entry for entry in before if os.path.exists(entry.path)]

    monkeypatch.setattr(model, "KEEP", RULES["shared packs"])
    with mounted(Disk()) as disk, open_run(tmp_path) as run:
        run.save(1, state(1))
        with rlstash.follow(tmp_path) as follower:
            follower.poll().record({"return": 1})
            run.save(2, state(2))
        disk.hook = hook
        run.save(3, state(3))
    assert serial_of(rlstash.open(tmp_path, "best")) == 1
    assert [serial_of(each) for each in rlstash.checkpoints(tmp_path)] == [1, 2, 3]


def test_nor_does_a_gc_that_has_yet_to_see_either(tmp_path, monkeypatch):
    """Step 2 is saved during its first listing, which shows step 3 all the same. It is thinned during the second."""

    def save(step):
        run.save(step, {"weights": state(step)["weights"], "replay": step})
        run.flush()

    def during_the_first():
        save(2)
        save(3)
        rlstash.open(tmp_path, 2).record({"return": 1})

    def hook(call, path, do):
        if (call, os.path.basename(path)) != ("list", "control") or not meanwhile:
            return do()
        disk.hook = directly
        meanwhile.pop(0)()
        disk.hook = hook
        return [entry for entry in do() if not entry.path.endswith((".2.manifest", ".02.manifest"))]

    meanwhile = [during_the_first, lambda: save(4)]
    monkeypatch.setattr(model, "KEEP", Keep(last=2, every=1, drop="replay"))
    with mounted(Disk()) as disk, open_run(tmp_path) as run:
        save(1)
        disk.hook = hook
        gc(str(tmp_path))
    milestone = rlstash.open(tmp_path, 2)
    assert milestone.load("weights").tolist() == state(2)["weights"].tolist()
    assert milestone.metrics == {"return": 1}


def test_a_thin_manifest_that_comes_late_brings_no_deleted_checkpoint_back(monkeypatch):
    monkeypatch.setattr(model, "KEEP", RULES["deleted later"])
    interleave(monkeypatch)
    for stop in itertools.count(0, 1 if SOAK else 2):
        if not test_interleaving.race("gc", "save", stop, caching=False):
            break


def test_nor_does_one_that_the_listings_miss(tmp_path, monkeypatch):
    def refusing_to_delete(call, path, do):
        return dead(call, path, do) if call == "unlink" and path.endswith(".manifest") else do()

    def blind(call, path, do):
        return [entry for entry in do() if not is_thin(entry.path)] if call == "list" else do()

    monkeypatch.setattr(model, "KEEP", Keep(best=1, by="return", drop="weights"))
    with mounted(Disk()) as disk, open_run(tmp_path) as run:
        run.save(1, state(1), metrics={"return": 1})
        disk.hook = refusing_to_delete
        run.save(2, state(2))
        rlstash.open(tmp_path).record({"return": 2})
        assert any(is_thin(name) for name in os.listdir(tmp_path / "control"))
        disk.hook = blind
        gc(str(tmp_path))
    assert [each.step for each in rlstash.checkpoints(tmp_path)] == [2]
