"""No collection deletes a pack that a successor reuses, however late it is, and whatever its listings miss.

The old side is a real process, of today's code or of release 0.1's. It is stopped at one call after another, while
successors resume, save, and delete the checkpoints that they resumed.
"""

import itertools

import numpy as np
import pytest

import rlstash
from old_release import process_of, todays_source
from proof.disk import SOAK, Disk, mounted
from proof.slow_collector import KEEP, state
from rlstash.storage import Folder
from rlstash.store.history import History
from rlstash.store.verify import verify
from runs import flip, manifest_of

# What the successors do at the old side's first pause. At each later one, they save twice more.
SUCCESSORS = {
    "takeover": "start, save, save",
    "a start that saves nothing": "start, start, save, save",
    "only a start at first": "start",
    "rewind": "start, rewind, resume, save, save",
    "a start after a rewind": "start, rewind, start, save, save",
    "fallback": "fall_back, save, save",
}
# The others are left to the soak.
USUAL = {"takeover": ["resume", "save_unresumed", "gc"], "a start after a rewind": ["finish"], "fallback": ["finish"]}
TASKS = ["save", "resume", "save_unresumed", "rewind", "finish", "gc"]


@pytest.fixture(scope="module", params=["today", "0.1"])
def old(request):
    source = todays_source() if request.param == "today" else request.getfixturevalue("released_source")
    with process_of(source) as process:
        assert process.run("from proof.slow_collector import Delays, Old, collect; delays = Delays(pause)") is None
        yield process


class Successor:
    """It changes only the step, so it goes on using every pack of the checkpoint that it resumed."""

    def __init__(self, path, script):
        self.path, self.script = path, script
        self.pauses = 0

    def start(self):
        self.run = rlstash.Run(self.path, keep=KEEP, global_rng=False)
        self.resume()

    def resume(self):
        self.state, self.step = self.run.resume(state(0))

    def rewind(self):
        self.run.rewind(rlstash.checkpoints(self.path)[-2].step)

    def fall_back(self):
        """Damage the newest checkpoint's body. Its head, which is all that a collection reads, stays whole."""
        flip(manifest_of(self.path, None), -1)
        with pytest.warns(rlstash.DamageWarning):
            self.start()

    def save(self):
        self.run.save(self.step, self.state | {"step": self.step})
        self.run.flush()
        self.step += 1

    def take_a_turn(self):
        self.pauses += 1
        try:
            for call in (self.script if self.pauses == 1 else "save, save").split(", "):
                getattr(self, call)()
        except rlstash.WriterConflict:  # the old side had not yet made its claim
            self.start()
        except rlstash.CheckpointNotFound:  # it had marked the checkpoint to rewind to
            self.resume()

    def check(self):
        """Return whether the newest checkpoint reuses an earlier epoch's packs."""
        history = History(Folder(str(self.path)))
        assert verify(history, history.lineage) == []
        self.start()
        replay = self.state["replay"].copy()
        self.save()
        assert np.array_equal(rlstash.open(self.path).load("replay"), replay)
        newest = history.lineage[-1]
        return any(not pack.startswith(f"packs/{newest.epoch:06}") for pack in history.head(newest).packs)


def cases(old, folder, task, script):
    """Yield for each call at which the task can be stopped whether packs were reused."""
    for restarted in (False, True) if SOAK else (True,):
        for stop in itertools.count():
            path = folder / f"{task} {restarted} {stop}"
            successor = Successor(path, script)
            code = """
                delays.count_down(None, True)
                side = Old(path, restarted)
                delays.count_down(stop, listings_only)
                side.attempt(task)
            """
            values = {"path": path, "restarted": restarted, "stop": stop, "listings_only": not SOAK, "task": task}
            try:
                assert old.run(code, successor.take_a_turn, **values) is None
                if not successor.pauses:
                    break
                yield successor.check()
            except Exception as error:
                error.add_note(f"The old side's {task} was stopped at call {stop}.")
                raise


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("successors", SUCCESSORS if SOAK else USUAL)
def test_a_slow_collection_spares_what_successors_reuse(old, successors, tmp_path, count):
    tasks = TASKS if SOAK else USUAL[successors]
    with mounted(Disk()):
        reused = [each for task in tasks for each in cases(old, tmp_path, task, SUCCESSORS[successors])]
    assert any(reused) or "rewind" in successors or successors == "fallback"
    count("handovers", len(reused))
    count("handovers that reused packs", sum(reused))


@pytest.mark.parametrize("drop", [[], ["replay"]])
@pytest.mark.parametrize("saves_at_first", [0, 3])
def test_a_gc_whose_listings_miss_the_newest_checkpoints_spares_their_packs(old, saves_at_first, drop, tmp_path):
    """It sees only milestones: one from before the restart, and perhaps a later one, which `drop` may have thinned."""

    def save():
        step = next(steps)
        run.save(step, state(8 if step else 0) | {"step": step})
        run.flush()

    steps = itertools.chain([0, 1], [2, 10, 11][:saves_at_first], itertools.count(21, 2))
    with mounted(Disk()):
        with rlstash.Run(tmp_path, keep=rlstash.Keep(every=10), global_rng=False) as run:
            save()
            save()
        with rlstash.Run(tmp_path, keep=rlstash.Keep(every=10, drop=drop), global_rng=False) as run:
            run.resume(state(0))
            for _ in range(saves_at_first):
                save()
            code = "delays.count_down(0, True); collect(path); delays.count_down(None, True)"
            assert old.run(code, save, path=tmp_path) is None
    assert rlstash.open(tmp_path).step > 20
    assert verify(History(Folder(str(tmp_path)))) == []
