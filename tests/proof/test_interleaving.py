"""Writers, followers, scorers and `gc` on one run, interleaved at system calls, against a model of their dues."""

import itertools
import os
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from unittest import mock

import pytest
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import rlstash
from large_runs import kept_up_by
from proof import actors
from proof.disk import SOAK, Disk, directly, mounted
from proof.model import check_run, open_run, resume, reuses, state, whole
from rlstash.checkpoint import checkpoint_of
from rlstash.readers import RunReader
from rlstash.storage import Folder, inotify
from rlstash.store.collection import gc
from rlstash.store.history import History
from rlstash.store.stored import StoredCheckpoint
from rlstash.store.verify import verify

ACTORS = ("writer a", "writer b", "gc", "scorer", "tagger", "newest", "named")
seen = Counter()
STOPS = st.one_of(st.none(), st.integers(0, 4), st.integers(0, 24))  # how far a turn goes; None is to the task's end


@dataclass
class Change:
    """A call that sets the run's newest checkpoint, or its tag. It may have worked even if it was not answered."""

    serial: int | None
    run: rlstash.Run | None = None
    answered: bool = False
    only_reads: bool = False


def epoch_of(run):
    """One that has yet to claim will come after all others."""
    writer = run._manager.writer
    return 1 << 30 if writer is None else writer.epochs.epoch


class Machine(RuleBasedStateMachine):
    @initialize(caching=st.sets(st.sampled_from(ACTORS)), saves=st.integers(0, 2))
    def begin(self, caching, saves):
        self.stack = ExitStack()
        self.path = self.stack.enter_context(tempfile.TemporaryDirectory())
        self.stack.enter_context(mounted(Disk())).hook = actors.hook
        self.stack.enter_context(mock.patch.object(inotify, "is_local", actors.is_local))
        self.actors = {name: actors.Actor(name in caching) for name in ACTORS}
        self.history = History(Folder(self.path))
        self.serials, self.ids, self.known = itertools.count(1), {}, []
        self.runs, self.steps, self.followers = {}, {}, {}
        self.changes, self.tags, self.scores = [], [], {}
        self.held, self.backlog, self.delivered, self.given, self.excused = None, None, [], set(), set()
        self.latest, self.other = ACTORS[:2]
        for _ in range(saves + 1):
            self.write("save", None)

    def turn(self, name, task, stop):
        """Give an actor a turn: at the task that it is in the middle of, or else at this one."""
        actor = self.actors[name]
        if not actor.busy:
            actor.start(partial(self.tolerantly, name, task))
        actor.advance(stop)
        seen["turns"] += 1
        seen["turns that stopped in mid-call"] += actor.busy
        self.look()

    def tolerantly(self, name, task):
        with suppress(rlstash.CheckpointNotFound, rlstash.WriterConflict):
            try:
                task()
            except rlstash.StorageError:
                # A successor clears half-written packs, and a cache may hide its claim from their writer.
                actor, run = self.actors[name], self.runs.get(name)
                if not actor.killed and not (actor.caching and run and epoch_of(run) < self.history.epoch):
                    raise

    def look(self):
        self.history = history = self.history.again()
        for id, manifest in history.manifests.items():
            if id not in self.ids:
                self.ids[id] = int(history.head(manifest).metrics["serial"])
                seen["checkpoints that reuse packs"] += reuses(history.head(manifest))
                if manifest in history.lineage:  # what it replaces may be gone already
                    self.excused |= {self.ids[old.id] for old in self.known if old.number >= manifest.number}
                self.known.append(manifest)
        # What is set aside or replaced is owed to no follower, and wins no `best`.
        self.excused |= {self.ids[id] for id in history.manifests.keys() - {each.id for each in history.current}}

    # Writers

    @rule(task=st.sampled_from(["save", "save_again", "rewind", "rewind_far", "finish"]), stop=STOPS)
    def write(self, task, stop):
        self.turn(
            self.latest, partial(getattr(self, task if self.latest in self.steps else "start"), self.latest), stop
        )

    @rule(stop=STOPS)
    def train(self, stop):
        self.write("save", None)
        self.write("save", stop)

    @rule(stop=STOPS)
    def take_over(self, stop):
        self.latest, self.other = self.other, self.latest
        self.turn(self.latest, partial(self.start, self.latest), stop)

    @rule(task=st.sampled_from(["save", "rewind", "finish"]), stop=STOPS)
    def wake_old_writer(self, task, stop):
        if self.other in self.steps or self.actors[self.other].busy:
            self.turn(self.other, partial(getattr(self, task), self.other), stop)

    @contextmanager
    def changing(self, name, serial, **options):
        """A writer that fails here has to take the run over anew."""
        change, step = Change(serial, self.runs[name], **options), self.steps.pop(name, None)
        self.changes.append(change)
        yield change, step
        change.answered = True

    def start(self, name):
        self.steps.pop(name, None)
        self.runs[name] = open_run(self.path)
        self.resume(name)
        seen["takeovers"] += 1

    def resume(self, name):
        with self.changing(name, None, only_reads=True) as (change, _):
            change.serial, self.steps[name] = resume(self.runs[name])

    def save(self, name, again=False):
        serial, owed = next(self.serials), self.backlog is not None
        with self.changing(name, serial) as (_, step):
            step = max(0, step - again)
            self.runs[name].save(step, state(serial), metrics={"serial": serial})
            self.runs[name].flush()
        self.steps[name] = step + 1
        if owed and serial not in self.given:  # a follower may be quicker than the save's answer
            self.backlog.add(serial)
        seen["saves"] += 1

    def save_again(self, name):
        self.save(name, again=True)

    def rewind(self, name, back=1):
        # To a writer that has not yet noticed a takeover, a step that its successor saved again means its own.
        if own := [each for each in self.history.current if each.id[0] <= epoch_of(self.runs[name])]:
            target = own[max(0, len(own) - 1 - back)]
            with self.changing(name, self.ids[target.id]):
                self.runs[name].rewind(target.number)
            self.resume(name)
            seen["rewinds"] += 1

    def rewind_far(self, name):
        self.rewind(name, back=99)

    def finish(self, name):
        self.runs[name].finish()

    @rule(name=st.sampled_from(ACTORS[:5]))
    def kill(self, name):
        actor = self.actors[name]
        if actor.busy:
            actor.killed = True
            self.turn(name, None, None)
            actor.killed = False
            self.steps.pop(name, None)
            seen["kills"] += 1

    # Readers, and gc

    @rule(set_aside=st.booleans(), stop=STOPS)
    def collect(self, set_aside, stop):
        self.turn("gc", partial(gc, Folder(self.path), set_aside=set_aside), stop)

    def pick(self, back):
        """Readers come with a checkpoint that they got earlier, whatever they would list now."""
        manifests = list(self.history.manifests.values())
        manifest = manifests[-1 - back % len(manifests)]
        return checkpoint_of(RunReader(StoredCheckpoint(Folder(self.path), manifest))), self.ids[manifest.id]

    @rule(back=st.integers(0, 3), stop=STOPS)
    def score(self, back, stop):
        def task():
            checkpoint, serial = self.pick(back)
            self.scores.setdefault(serial, False)
            checkpoint.record({"return": value(serial)})
            self.scores[serial] = True
            seen["scores"] += 1

        if self.history.manifests or self.actors["scorer"].busy:
            self.turn("scorer", task, stop)

    @rule(back=st.integers(0, 3), name=st.sampled_from(["tagger", "scorer"]), stop=STOPS)
    def tag(self, back, name, stop):
        def task():
            checkpoint, serial = self.pick(back)
            self.tags.append(change := Change(serial))
            checkpoint.tag("tag")
            change.answered = True
            seen["tags"] += 1

        other = self.actors["scorer" if name == "tagger" else "tagger"]  # one name is given by one host at a time
        if (self.history.manifests or self.actors[name].busy) and not other.busy:
            self.turn(name, task, stop)

    def read(self, checkpoint):
        return whole(checkpoint.load())

    @rule(stop=STOPS)
    def follow_newest(self, stop):
        def task():
            if "newest" not in self.followers:
                self.followers["newest"] = self.stack.enter_context(rlstash.follow(self.path))
            self.held = None
            if checkpoint := self.followers["newest"].poll():
                self.held = self.read(checkpoint)
                seen["checkpoints followed"] += 1

        self.turn("newest", partial(strictly, task), stop)

    @rule(restart=st.booleans(), stop=STOPS)
    def follow_by_name(self, restart, stop):
        self.turn("named", partial(strictly, partial(self.poll_by_name, restart)), stop)

    def poll_by_name(self, restart=False):
        if restart or "named" not in self.followers:
            self.followers.pop("named", ExitStack()).close()
            self.followers["named"] = self.stack.enter_context(rlstash.follow(self.path, name="eval"))
            self.backlog, self.delivered = self.backlog or set(), []
        if checkpoint := self.followers["named"].poll():
            serial = self.read(checkpoint)
            assert serial not in self.delivered
            self.delivered.append(serial)
            assert not {each for each in self.backlog - self.excused if each < serial}, "it skipped one"
            self.given.add(serial)
            self.backlog.discard(serial)
            seen["checkpoints followed"] += 1
        return checkpoint

    @rule(name=st.sampled_from(ACTORS))
    def let_caches_expire(self, name):
        self.actors[name].cache.clear()

    # The model

    def possible_newest(self):
        """Play the writers' calls in the order of their epochs. Each resume must have seen what was possible then."""
        possible = {None}
        for change in sorted(self.changes, key=lambda each: epoch_of(each.run)):
            if change.only_reads and change.answered:
                assert change.serial in possible, f"a resume gave {change.serial}, not one of {possible}"
            if change.answered:
                possible = {change.serial}
            elif not change.only_reads:
                possible.add(change.serial)
        return possible

    def possible_tag(self):
        last = max((index for index, change in enumerate(self.tags) if change.answered), default=None)
        return None if last is None else {change.serial for change in self.tags[last:]}

    @invariant()
    def all_are_given_their_due(self):
        history, stored = self.history, {self.ids[id] for id in self.history.manifests}
        assert (self.ids[history.current[-1].id] if history.current else None) in self.possible_newest()

        answered = {change.serial for change in self.changes if change.answered}
        for id, manifest in history.manifests.items():
            if manifest in history.lineage or self.ids[id] in answered:
                assert all(os.path.exists(f"{self.path}/{pack}") for pack in history.head(manifest).packs)

        if tagged := self.possible_tag():
            assert [self.ids[each.id] in tagged for each in history.tags.values()] == [True]
        best = max(self.scores, key=value, default=None)
        assert not self.scores.get(best) or best in stored | self.excused
        assert self.held is None or self.held in stored
        assert (self.backlog or set()) <= stored | self.excused

    def teardown(self):
        with getattr(self, "stack", ExitStack()):
            for name in getattr(self, "actors", ()):
                if self.actors[name].busy:
                    self.turn(name, None, None)
                    self.all_are_given_their_due()
            if hasattr(self, "actors"):
                self.finally_all_is_well()
                seen["checkpoints collected"] += len(self.ids) - len(self.history.manifests)

    def finally_all_is_well(self):
        if self.backlog is not None:
            for _ in range(len(self.ids) + 1):
                with suppress(rlstash.CheckpointNotFound):
                    if not self.poll_by_name():
                        break
            assert self.backlog <= self.excused
        # A manifest that lands after a takeover is set aside at once, and its packs may have gone as litter already.
        answered = {change.serial for change in self.changes if change.answered}
        for manifest in {finding.manifest for finding in verify(self.history)}:
            assert manifest not in self.history.lineage
            assert self.ids[manifest.id] not in answered
            os.unlink(f"{self.path}/{manifest.name}")
            seen["refused saves that left a manifest without packs"] += 1
        check_run(self.path, {"newest": self.possible_newest()})


def value(serial):
    return serial * 37 % 101


def strictly(task):
    try:
        task()
    except rlstash.CheckpointNotFound as error:
        raise AssertionError("a held checkpoint was collected") from error


@pytest.mark.timeout(1800)
@pytest.mark.filterwarnings("ignore:The follower 'eval' has missed")  # the model says which gaps are allowed
@pytest.mark.parametrize("seeds", [range(first, first + 3) for first in range(0, 60 if SOAK else 3, 3)], ids=str)
def test_no_interleaving_breaks_a_promise(seeds, count):
    seen.clear()
    # Shrinking would take many minutes.
    options = settings(max_examples=60 if SOAK else 20, stateful_step_count=60, phases=[Phase.generate])
    for number, way in zip(seeds, ["full listings", "ranges", "reports"], strict=True):
        with kept_up_by(way, few=1):
            run_state_machine_as_test(seed(number)(lambda: Machine()), settings=options)
    assert all(seen[name] for name in ("takeovers", "rewinds", "kills", "tags", "scores", "checkpoints collected"))
    assert seen["checkpoints that reuse packs"]
    for name, number in seen.items():
        count(f"{name}, interleaved", number)


def _requeue(machine, stop):
    machine.take_over(stop)
    if stop is None:
        machine.write("save", None)


def _requeue_and_rewind(machine, stop):
    machine.take_over(None)
    machine.write("rewind", stop)


def _save_twice(machine, stop):
    if stop is None:
        machine.turn("writer a", partial(machine.save, "writer a"), None)
    if "writer a" in machine.steps:
        machine.turn("writer a", partial(machine.save, "writer a"), stop)


RACERS = {
    "save": _save_twice,
    "rewind": lambda machine, stop: machine.turn("writer a", partial(machine.rewind, "writer a"), stop),
    "takeover": _requeue,
    "takeover and rewind": _requeue_and_rewind,
    "gc": lambda machine, stop: machine.collect(True, stop),
    "score": lambda machine, stop: machine.score(1, stop),
    "tag": lambda machine, stop: machine.tag(1, "tagger", stop),
    "follow": lambda machine, stop: machine.follow_newest(stop),
    "follow by name": lambda machine, stop: machine.follow_by_name(False, stop),
}
_SAME_PROCESS = [{"save", "rewind"}, {"takeover", "takeover and rewind"}]


def race(first, second, stop, caching):
    """Stop `first` at one call, run all of `second`, and go on. Return whether `first` got as far as that call."""
    machine = Machine()
    try:
        machine.begin(ACTORS if caching else (), saves=1)
        with rlstash.follow(machine.path) as follower:  # leaves a checkpoint that the next collection will take
            follower.poll()
            machine.write("save", None)
        RACERS[first](machine, stop)
        if stopped := any(actor.busy for actor in machine.actors.values()):
            RACERS[second](machine, None)
            machine.all_are_given_their_due()
    finally:
        machine.teardown()
    return stopped


@pytest.mark.timeout(1800)
@pytest.mark.filterwarnings("ignore:The follower 'eval' has missed")
@pytest.mark.parametrize("way", ["full listings", "ranges", *["reports"] * SOAK])
@pytest.mark.parametrize("first", RACERS)
def test_any_task_may_be_stopped_at_any_call_while_another_runs(first, way, count):
    stride = 1 if SOAK else 13 if way == "full listings" else 37
    for offset, second in enumerate(RACERS):
        if not any({first, second} <= tasks for tasks in [*_SAME_PROCESS, {first}]):
            for stop in itertools.count(offset * 5 % stride, stride):
                try:
                    with kept_up_by(way, few=1):
                        if not race(first, second, stop, caching=(stop + offset) % 2):
                            break
                except Exception as error:
                    error.add_note(f"{first!r} was stopped at call {stop} while {second!r} ran.")
                    raise
                count("races of two tasks")


def test_an_old_writers_slow_listing_costs_its_successor_no_tag(tmp_path):
    """A listing in progress may show a new tag, and yet miss the claim and the manifest that came before it."""

    def hook(call, path, do):
        if (call, os.path.basename(path)) != ("list", "control"):
            return do()
        before, disk.hook = do(), directly
        with open_run(tmp_path) as successor:
            successor.save(2, state(2))
        rlstash.open(tmp_path).tag("tag")
        return before + [entry for entry in do() if entry.name.endswith(".tag")]

    with mounted(Disk()) as disk, open_run(tmp_path) as old:
        resume(old)
        disk.hook = hook
        old.save(1, state(1))
    assert rlstash.open(tmp_path, "tag").step == 2


def test_a_read_that_hangs_holds_up_no_other_checkpoint(tmp_path):
    with mounted(Disk()) as disk:
        with open_run(tmp_path) as run:
            run.save(1, state(1))
        disk.hook, readers = actors.hook, [actors.Actor(caching=False) for _ in range(2)]
        for reader, stop in zip(readers, (0, None), strict=True):
            reader.start(rlstash.open(tmp_path).load)
            reader.advance(stop)
        assert [reader.busy for reader in readers] == [True, False]
        readers[0].advance()


def test_a_tag_does_not_vanish_with_a_manifest_that_landed_after_a_takeover():
    machine = Machine()
    machine.begin(caching={"writer b"}, saves=0)
    machine.take_over(7)
    machine.tag(0, "tagger", None)
    machine.train(0)
    machine.train(3)
    machine.take_over(0)
    machine.train(4)
    machine.train(23)
    machine.follow_newest(None)
    machine.write("rewind_far", None)
    machine.write("rewind_far", 4)
    machine.wake_old_writer("rewind", 3)
    machine.wake_old_writer("rewind", 1)
    machine.tag(3, "scorer", 15)
    machine.take_over(4)
    machine.teardown()  # which checks the model
