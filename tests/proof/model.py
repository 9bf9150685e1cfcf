"""What a user is owed after each call, and the checks that a folder honours it. The fault proofs share these."""

import os
import shutil
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import rlstash
from proof import published
from rlstash.checkpoint import checkpoint_of
from rlstash.commands.copying import copy
from rlstash.pool import upkeep
from rlstash.readers import RunReader
from rlstash.storage import Folder
from rlstash.store.collection import gc
from rlstash.store.history import History
from rlstash.store.stored import StoredCheckpoint
from rlstash.store.verify import verify

KEEP = rlstash.Keep(last=1, best=1, by="return")
_NOISE = np.random.default_rng(0).integers(0, 256, 1 << 16, np.uint8)
_ROW = 8 << 10


def state(serial):
    """The weights are new each time, and so is one row of four, so that checkpoints share some packs and not others."""
    rows = [_NOISE[4 * ((serial + row) // 4) + row :][:_ROW] for row in range(4)]
    return {"serial": serial, "weights": _NOISE[-1 - serial :: -1][:200].copy(), "replay": np.stack(rows)}


def whole(data):
    """Return which state this is, after checking all of it."""
    expected = state(data["serial"])
    assert data.keys() == expected.keys()
    assert all(np.array_equal(data[name], expected[name]) for name in expected)
    return data["serial"]


def serial_of(checkpoint):
    """Like `whole`, for a checkpoint that may say that it has lost a part."""
    lost = checkpoint._reader.stored.head.dropped
    if not lost:
        return whole(checkpoint.load())
    expected = state(checkpoint.load("serial"))
    return whole({name: value if name in lost else checkpoint.load(name) for name, value in expected.items()})


def reuses(head):
    """Say whether a checkpoint has a pack from before its writer's start."""
    return any(not pack.startswith(f"packs/{head.id[0]:06}") for pack in head.packs)


def open_run(path):
    return rlstash.Run(path, keep=KEEP, global_rng=False)


def resume(run):
    data, start = run.resume(state(0))
    return (whole(data) if start else None), start


class Owed:
    """The values that each fact may have. While a call is unanswered, both its old and its new value will do."""

    def __init__(self):
        self.facts = {"newest": {None}, "finished": {False}, "members": {()}, "games": {0}}

    @contextmanager
    def changing(self, **facts):
        self.facts = self.facts | {name: self.facts.get(name, {None}) | {value} for name, value in facts.items()}
        yield
        self.facts = self.facts | {name: {value} for name, value in facts.items()}


def _honours(found, facts):
    for name, value in found.items():
        assert value in facts.get(name, {value}), f"{name} is {value!r}, and should be one of {facts[name]}"


def check_stored(path, facts):
    """Every checkpoint is whole, and what was acknowledged is there. Returns the newest."""
    storage = Folder(str(path))
    history = History(storage)
    assert verify(history) == []
    stored = {
        id: checkpoint_of(RunReader(StoredCheckpoint(storage, manifest, history)))
        for id, manifest in history.manifests.items()
    }
    serials = {id: serial_of(checkpoint) for id, checkpoint in stored.items()}
    newest = serials[history.current[-1].id] if history.current else None
    scored = [serials[id] for id, checkpoint in stored.items() if "return" in checkpoint.metrics]
    tagged = [serials[each.id] for each in history.files["tag"] if each.id in stored]
    found = {
        "newest": newest,
        "finished": history.finished,
        "scored": max(scored, default=None),
        "tag": serial_of(rlstash.open(path, "tag")) if tagged else None,
        "first_tagged": min(tagged, default=None),
        "cursor": max((each.id for each in history.files["cursor"]), default=None),
    }
    _honours(found, facts)
    return newest


def check_run(path, facts):
    """As `check_stored`, and the next writer carries on and tidies up."""
    storage, newest = Folder(str(path)), check_stored(path, facts)
    with open_run(path) as run:
        serial, start = resume(run)
        assert serial == newest
        following = (newest or 0) + 1  # it has three of the same rows, so it reuses packs if it may
        run.save(start, state(following))
    assert whole(rlstash.open(path).load()) == following
    history = History(storage)
    needed = {pack for manifest in history.manifests.values() for pack in history.head(manifest).packs}
    assert {f"packs/{name}" for name in storage.list("packs")} == needed
    if _leftovers(storage):  # these may be a live reader's, so they go only by age
        grow_old(path)
        assert gc(storage).failures == []
        assert _leftovers(storage) == []


def check_published(path, facts):
    """Every publish is whole, an actor gets the newest, and the next publisher carries on and tidies up."""
    storage = Folder(str(path))
    history = History(storage)
    assert verify(history) == []
    readers = [RunReader(StoredCheckpoint(storage, manifest, history)) for manifest in history.current]
    newest = [None, *(published.serial_in(checkpoint_of(each).load()) for each in readers)][-1]
    _honours({"newest": newest}, facts)
    target = published.weights(0)
    grow_old(path)  # and so the holds of actors that are gone
    with rlstash.follow(path) as follower, open_run(path) as run:
        follower.update(target)
        assert published.serial_in(target) == (newest or 0)
        for serial in 20, 21:
            run.publish(serial, published.weights(serial))
            run.flush()
            follower.update(target)
            assert published.serial_in(target) == serial
    grow_old(path)
    assert gc(storage, set_aside=True).failures == []
    assert _leftovers(storage) == []
    (last,) = rlstash.checkpoints(path)
    assert {f"packs/{name}" for name in storage.list("packs")} == set(last._reader.stored.head.packs)
    return newest


def _leftovers(storage):
    return [name for name in storage.list() + storage.list("control") if name.endswith((".tmp", ".doom"))]


def check_pool(path, facts):
    with rlstash.Pool(path) as pool:
        assert upkeep.verify(pool) == []
        members, games = pool.members(), int(pool.payoffs().games.sum())
        assert [member.name for member in members] == [str(whole(rlstash.open(each).load())) for each in members]
        _honours({"members": tuple(member.name for member in members), "games": games}, facts)
        pool.add(state(99), name="99")
        pool.record(["99", "learner"], [1, -1])
    grow_old(path)
    pool = rlstash.Pool(path)
    upkeep.clear_orphans(pool)
    assert int(pool.payoffs().games.sum()) == games + 1
    assert upkeep.verify(pool) == []
    assert not list(Path(path).glob("*/*.tmp"))
    assert len(list(Path(path).glob("packs/*.policy"))) == len(members) + 1


def grow_old(path):
    for file in Path(path).rglob("*"):
        os.utime(file, (0, 0))


def emptied(path):
    shutil.rmtree(path, ignore_errors=True)
    os.mkdir(path)
    return path


class User:
    """The calls that scenarios are made of. Each notes what it is owed, and can be tried again after an error."""

    def __init__(self, path, source=None):
        self.path, self.source, self.owed = path, source, Owed()
        self.run = self.pool = self.follower = None
        self.actor, self.chains = published.weights(0), set()
        self.members, self.games = (), 0

    def start(self):
        self.run = open_run(self.path)
        self.resume()

    def resume(self):
        with self.owed.changing(finished=False):
            serial, _ = resume(self.run)
        _honours({"newest": serial}, self.owed.facts)
        self.owed.facts = self.owed.facts | {"newest": {serial}}

    def save(self, step, serial=None):
        with self.owed.changing(newest=serial or step, finished=False):
            self.run.save(step, state(serial or step))
            self.run.flush()

    def open_run(self):
        self.run = open_run(self.path)

    def open_brief_run(self):
        """It keeps only its last, so a publish that goes back replaces the later ones at one stroke."""
        self.run = rlstash.Run(self.path, keep=rlstash.Keep(last=1))

    def publish_back(self, step, serial, earlier):
        """On a run that keeps more, the later ones are first set aside, and `earlier` is the newest meanwhile."""
        self.owed.facts = self.owed.facts | {"newest": self.owed.facts["newest"] | {earlier}}
        self.publish(step, serial)

    def publish(self, step, serial=None):
        with self.owed.changing(newest=serial or step), published.merging_often():
            self.run.publish(step, published.weights(serial or step))
            self.run.flush()
        self.chains |= published.kinds_of_chain(self.path)

    def update(self):
        """After an error, too, the actor has all the weights of one publish."""
        self.follower = self.follower or rlstash.follow(self.path)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This follower cannot protect what it reads")
                self.follower.update(self.actor)
        finally:
            serial = published.serial_in(self.actor)
        _honours({"newest": serial}, self.owed.facts)

    def rewind(self, step):
        with self.owed.changing(newest=step, finished=False):
            self.run.rewind(step)

    def finish(self):
        with self.owed.changing(finished=True):
            self.run.finish()

    def score(self, step):
        with self.owed.changing(scored=step):
            rlstash.open(self.path, step).record({"return": step})

    def tag(self, step):
        with self.owed.changing(tag=step, first_tagged=step):
            rlstash.open(self.path, step).tag("tag")

    def gc(self):
        gc(Folder(str(self.path)), set_aside=True)

    def copy(self):
        """Copy a `source` that `write_source` made. Until that is done, any of its checkpoints may be the newest."""
        self.owed.facts = {"newest": {None, 1, 2, 3}}
        copy(self.source, self.path)
        finished = History(Folder(str(self.source))).finished
        self.owed.facts = {"newest": {3}, "tag": {1}, "scored": {2}, "finished": {finished}}

    def open_pool(self):
        self.pool = rlstash.Pool(self.path)

    def add(self, serial):
        with self.owed.changing(members=(*self.members, str(serial))):
            self.pool.add(state(serial), name=str(serial))
        self.members += (str(serial),)

    def play(self, match):
        with self.owed.changing(games=self.games + 1):
            self.pool.record(["1", "learner"], [1, -1], match_id=match)
            self.pool.flush()
        self.games += 1

    def close_pool(self):
        self.pool.close()

    def clear_pool(self):
        upkeep.clear_orphans(self.pool)

    def do(self, call):
        """Make one call of a script, such as "save 3"."""
        name, *numbers = call.split()
        getattr(self, name)(*map(int, numbers))


def write_source(path, finished=True):
    user = User(emptied(path))
    for call in ["start", "save 1", "tag 1", "save 2", "score 2", "save 3", *["finish"] * finished]:
        user.do(call)
    user.run.close()
    return user
