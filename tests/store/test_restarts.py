"""The first save after a resume reuses what the resumed checkpoint stored, wherever that is safe."""

import signal
import warnings
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest

import processes
import rlstash
from rlstash.compare import differences
from rlstash.storage import Folder, locate
from rlstash.store import changes
from rlstash.store.collection import gc
from rlstash.store.history import History
from rlstash.store.verify import verify
from runs import assert_is, blank, cut, disk, flip, manifest_of, place_of, state_at, steps_of, write

KEEP = rlstash.Keep(last=1)


class Replay:
    """Floats, which do not compress. It starts empty, and `fill` makes it full."""

    def __init__(self, rows=50_000, hint=True, axis=0):
        self.obs, self.added, self.axis = np.zeros((rows, 32) if axis == 0 else (4, rows, 8), np.float32), 0, axis
        if hint:
            rlstash.ring(self, "obs", added="added", axis=axis)

    def add(self, count=500):
        by_row = self.obs.swapaxes(0, self.axis)
        rows = np.arange(self.added, self.added + count) % len(by_row)
        by_row[rows] = np.random.default_rng(self.added).random((count, *by_row.shape[1:]))
        self.added += count

    def fill(self):
        self.add(self.obs.shape[self.axis] + 1234)
        return self


class Copying(Replay):
    """Its own methods stand between the checkpoint and its array."""

    def state_dict(self):
        return {"obs": self.obs, "added": self.added}

    def load_state_dict(self, state):
        self.obs[:], self.added = state["obs"], state["added"]


def new_bytes(location):
    return rlstash.open(location)._reader.stored.head.new_bytes


def assert_saved(location, replay):
    assert np.array_equal(rlstash.open(location).load("replay/obs"), replay.obs)


def assert_tidy(location):
    """Every checkpoint is whole, and every pack is in use."""
    history = History(locate(location))
    assert verify(history) == []
    needed = {pack for manifest in history.manifests.values() for pack in history.head(manifest).packs}
    assert {f"packs/{name}" for name in history.storage.list("packs")} == needed


@pytest.fixture
def hashed(monkeypatch):
    """The sizes of all that is compared in place."""
    sizes, digest = [], changes.xxh3_128_digest
    monkeypatch.setattr(changes, "xxh3_128_digest", lambda data: sizes.append(len(data)) or digest(data))
    return sizes


def grow(state, step):
    rng = np.random.default_rng(step)
    state["weights"] = rng.random(2000)
    if "replay" in state:
        state["replay"].add() if step else state["replay"].fill()
    if "frames" in state:
        state["frames"] = [*state["frames"][2:], *rng.random((2 if step else 100, 3000))]
    if "transitions" in state:
        state["transitions"].extend(
            (row, step, None) for row in map(np.array, rng.random((100 if step else 10_000, 16)))
        )
    if "frozen" in state and not step:
        state["frozen"] = [rng.random(size) for size in state["frozen"]]


KINDS = {
    "ring": lambda: {"replay": Replay()},
    "ring along axis 1": lambda: {"replay": Replay(axis=1)},
    "no hint": lambda: {"replay": Replay(hint=False)},
    "small buffer": lambda: {"replay": Replay(10_000, hint=False)},
    "frozen weights": lambda: {"frozen": [600_000, 100_000, 100, 5000]},
    "small leaves": lambda: {"frozen": [100] * 300},
    "records": lambda: {"transitions": deque(maxlen=10_000)},
    "paths that shift": lambda: {"frames": []},
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_restart_writes_about_as_much_as_an_unbroken_run(tmp_path, kind):
    written = {"unbroken": [], "resumed": []}
    with rlstash.Run(tmp_path / "unbroken", keep=KEEP) as run:
        expected = KINDS[kind]()
        for step in range(6):
            grow(expected, step)
            run.save(step, expected)
            run.flush()
            written["unbroken"].append(new_bytes(run))
    for step in range(6):
        with rlstash.Run(tmp_path / "resumed", keep=KEEP) as run:
            state, _ = run.resume(KINDS[kind]() | {"weights": None})
            grow(state, step)
            run.save(step, state)
        written["resumed"].append(new_bytes(run))
    assert max(written["resumed"][1:]) <= 1.2 * max(written["unbroken"][1:]) < written["resumed"][0] / 4
    assert list(differences(rlstash.open(run).load(), rlstash.open(tmp_path / "unbroken").load())) == []
    assert_tidy(tmp_path / "resumed")


def test_on_a_bucket(s3):
    for step in range(3):
        with rlstash.Run(s3, keep=KEEP) as run:
            state, _ = run.resume({"replay": Replay(), "weights": None})
            grow(state, step)
            run.save(step, state)
    assert new_bytes(s3) < 0.03 * state["replay"].obs.nbytes
    assert_saved(s3, state["replay"])
    assert_tidy(s3)


def test_after_kill_9(tmp_path):
    code = """
        replay = np.random.default_rng(0).random((1000, 1000))
        run = rlstash.Run(sys.argv[1], keep=rlstash.Keep(last=1))
        for step in run.loop(range(100), every=1):
            replay[step] = step
            if step % 3 == 2 and step > int(sys.argv[2]):  # while the save of the step before is in flight
                os.kill(os.getpid(), signal.SIGKILL)
    """
    for after in (0, 3):
        processes.run(code, tmp_path, after, exit=-signal.SIGKILL)
    with rlstash.Run(tmp_path, keep=KEEP) as run:
        state, start = run.resume({"replay": np.zeros((1000, 1000))})
        run.save(start, state)
    assert start in (4, 5)
    assert state["replay"][:start, 0].tolist() == list(range(start))
    assert new_bytes(tmp_path) < 100_000
    assert_tidy(tmp_path)


def test_the_disk_stays_bounded_over_many_restarts(tmp_path):
    """Rows are renewed at random, so that packs die slowly."""
    sizes = []
    for step in range(40):
        with rlstash.Run(tmp_path, keep=KEEP, global_rng=False) as run:
            rng = np.random.default_rng(step)
            state, _ = run.resume({"table": rng.random((64, 1024))})
            state["table"][rng.integers(64, size=6)] = rng.random((6, 1024))
            run.save(step, state)
        sizes.append(disk(tmp_path / "packs"))
    assert state["table"].nbytes < max(sizes) < 2 * state["table"].nbytes
    assert np.array_equal(rlstash.open(run).load("table"), state["table"])
    assert_tidy(tmp_path)


def test_starts_that_save_nothing_do_not_break_the_chain(tmp_path):
    write(tmp_path, [1], keep=KEEP)
    for _ in range(3):
        with rlstash.Run(tmp_path, keep=KEEP) as run:
            state, _ = run.resume(blank())
            run.finish()
        gc(Folder(str(tmp_path)))
    with rlstash.Run(tmp_path, keep=KEEP) as run:
        run.resume(blank())
        state, start = run.resume(blank())
        run.save(start, state)
    assert new_bytes(tmp_path) == 0


# Where it is not safe


def rewinds(run, location, monkeypatch):
    run.rewind(1)
    run.resume(blank())


def follows_a_rewind(run, location, monkeypatch):
    with rlstash.Run(location) as earlier:
        earlier.rewind(1)
    gc(Folder(str(location)), set_aside=True)
    run.resume(blank())


def falls_back(run, location, monkeypatch):
    flip(*place_of(location, 2, "weights"))
    with pytest.warns(rlstash.DamageWarning):
        run.resume(blank())


def does_not_resume(run, location, monkeypatch):
    pass


def loses_a_reply(run, location, monkeypatch):
    create = Folder.create

    def lose(self, name, *arguments, **options):
        create(self, name, *arguments, **options)
        if name.endswith(".manifest"):
            raise rlstash.StorageError("The reply was lost.")

    run.resume(blank())
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "create", lose)
        run.save(3, state_at(3))
        with pytest.raises(rlstash.StorageError):
            run.flush()


def sees_an_old_writers_manifest_land(run, location, monkeypatch):
    late, create = manifest_of(location, 2), Folder.create
    data = late.read_bytes()
    late.unlink()

    def land(self, name, *arguments, **options):
        if name.endswith(".base"):
            late.write_bytes(data)
        create(self, name, *arguments, **options)

    monkeypatch.setattr(Folder, "create", land)
    assert run.resume(blank())[1] == 2


def finds_a_delete_marker(run, location, monkeypatch):
    (location / "control" / "000001-00000002.0.doom").touch()
    run.resume(blank())


UNSAFE = [
    finds_a_delete_marker,
    rewinds,
    follows_a_rewind,
    falls_back,
    does_not_resume,
    loses_a_reply,
    sees_an_old_writers_manifest_land,
]


@pytest.mark.parametrize("before_saving", UNSAFE)
def test_nothing_is_reused_by_a_writer_that(tmp_path, monkeypatch, before_saving):
    write(tmp_path, [1, 2])
    with rlstash.Run(tmp_path) as run:
        before_saving(run, tmp_path, monkeypatch)
        run.save(4, state_at(4))
    head = rlstash.open(tmp_path)._reader.stored.head
    assert head.new_bytes >= head.total_bytes
    assert_is(rlstash.open(tmp_path).load(), 4)


@pytest.mark.parametrize("size", [20_000, 3_000_000])
@pytest.mark.parametrize("is_damaged", [False, True])
def test_what_the_resume_passed_over_is_checked_before_it_is_reused(tmp_path, size, is_damaged):
    def views():
        whole = np.random.default_rng(0).random(size)
        return {"whole": whole, "view": whole[1:]}

    with rlstash.Run(tmp_path) as run:
        state, _ = run.resume(views())
        run.save(0, state)
        run.save(1, state)
    if is_damaged:  # the view comes back with its base, so its own bytes are not read
        contents = rlstash.open(tmp_path)._reader.stored.body.contents
        chunk = contents.blobs[1].chunks[-2]
        flip(tmp_path / contents.pack_names()[chunk.pack], chunk.offset)
    with warnings.catch_warnings(record=True, action="always") as seen, rlstash.Run(tmp_path) as run:
        state, start = run.resume({"whole": None, "view": None})
        run.save(start, state)
    assert start == 2
    assert [each.category for each in seen] == [rlstash.DamageWarning] * is_damaged
    assert (new_bytes(tmp_path) > 0) == is_damaged
    np.testing.assert_equal(rlstash.open(tmp_path).load(), views())


@pytest.mark.parametrize("harm", [cut, lambda pack: pack.unlink(), lambda pack: flip(pack, 90_000)])
def test_a_pack_that_is_harmed_after_the_resume_is_written_anew(tmp_path, harm):
    write(tmp_path, [1], keep=KEEP)
    with rlstash.Run(tmp_path, keep=KEEP) as run:
        state, start = run.resume(blank())
        harm(place_of(tmp_path, 1, "buffer")[0])
        run.save(start, state)
        with pytest.warns(rlstash.DamageWarning, match="written anew"):
            run.flush()
    assert_is(rlstash.open(tmp_path).load(), 1)


def test_a_manifest_that_cannot_be_read_keeps_the_packs_of_earlier_restarts(tmp_path):
    write(tmp_path, [1], keep=KEEP)
    with rlstash.Run(tmp_path, keep=KEEP) as run:
        run.resume(blank())
        run.save(2, state_at(2))
    assert steps_of(tmp_path) == [2]
    manifest = manifest_of(tmp_path, 2)
    flip(manifest, 40)
    assert gc(Folder(str(tmp_path))).files == []
    flip(manifest, 40)
    assert_is(rlstash.open(tmp_path).load(), 2)


# Rings


def saved_ring(location, make=Replay):
    with rlstash.Run(location) as run:
        run.save(0, {"replay": make(200_000).fill()})
    return make(200_000)


@pytest.mark.parametrize("axis", [0, 1])
def test_neither_the_resume_nor_its_first_save_scans_a_ring(tmp_path, hashed, axis):
    replay = saved_ring(tmp_path, lambda rows: Replay(rows, axis=axis))
    with rlstash.Run(tmp_path) as run:
        run.resume({"replay": replay})
        replay.add()
        run.save(1, {"replay": replay})
    assert 0 < sum(hashed) < replay.obs.nbytes / 4
    assert_saved(tmp_path, replay)


@pytest.mark.parametrize("way", ["steps", "loop"])
def test_nor_does_that_of_a_loop(tmp_path, hashed, way):
    def by_steps(run, stop):
        state = {"replay": Replay(200_000)}
        for step in run.steps(state, 100, every=1):
            if step == stop:
                return state["replay"].obs
            state["replay"].add() if step else state["replay"].fill()

    def by_loop(run, stop):
        count = 0
        replay = rlstash.ring({"obs": np.zeros((200_000, 32), np.float32)}, "obs", added=lambda: count)
        for step in run.loop(range(100), every=1):
            if step == stop:
                break
            replay["obs"][count : count + 70_000] = np.random.default_rng(step).random((70_000, 32))
            count += 70_000
        return replay["obs"]

    train = by_steps if way == "steps" else by_loop
    for stop in (1, 2):
        with rlstash.Run(tmp_path) as run:
            obs = train(run, stop)
    assert 0 < sum(hashed) < obs.nbytes / 4
    assert np.array_equal(rlstash.open(tmp_path, 1).load("replay/obs"), obs)


def test_a_ring_that_its_own_methods_filled_is_compared_at_the_resume(tmp_path, hashed):
    replay = saved_ring(tmp_path, Copying)
    with rlstash.Run(tmp_path) as run:
        run.resume({"replay": replay})
        hashed.clear()
        replay.add()
        run.save(1, {"replay": replay})
    assert 0 < sum(hashed) < replay.obs.nbytes / 4
    assert_saved(tmp_path, replay)


@pytest.mark.parametrize("rebinds", [False, True])
def test_rows_that_a_load_changed_are_saved(tmp_path, rebinds):
    def load_and_edit(replay, state):
        if rebinds:
            replay.obs = state["obs"]
        replay.obs[:], replay.added = state["obs"], state["added"]
        replay.obs[150_000] = -1

    rlstash.register(Copying, get=Copying.state_dict, set=load_and_edit)
    replay = saved_ring(tmp_path, Copying)
    with rlstash.Run(tmp_path) as run:
        run.resume({"replay": replay})
        replay.add()
        run.save(1, {"replay": replay})
    assert replay.obs[150_000, 0] == -1
    assert_saved(tmp_path, replay)


def another_array(replay, location):
    replay.obs = replay.obs.copy()
    replay.add()


def added_fell(replay, location):
    replay.added -= 1


def newest_rows_changed(replay, location):
    replay.obs[1200] = -2
    replay.add()


def a_whole_lap(replay, location):
    replay.add(len(replay.obs))


@pytest.mark.parametrize("change", [another_array, added_fell, newest_rows_changed, a_whole_lap])
def test_what_a_hint_catches_between_saves_it_catches_after_a_resume(tmp_path, change):
    replay = saved_ring(tmp_path)
    with rlstash.Run(tmp_path) as run:
        run.resume({"replay": replay})
        change(replay, tmp_path)
        replay.obs[150_000] = -1
        run.save(1, {"replay": replay})
    assert_saved(tmp_path, replay)


@pytest.mark.parametrize(
    ("rows", "edited", "added"),
    [(200_000, 150_000, 0), (60_000, 55_000, 500), (200_000, slice(2000, None), 500)],
    ids=["with no new row", "in a small ring", "in many rows"],
)
def test_an_edit_after_a_resume_is_saved_and_costs_no_hint(tmp_path, hashed, rows, edited, added):
    replay = saved_ring(tmp_path, lambda _: Replay(rows))
    with rlstash.Run(tmp_path) as run:
        run.resume({"replay": replay})
        replay.obs[edited] = -1
        replay.add(added)
        run.save(1, {"replay": replay})
        assert_saved(run, replay)
        hashed.clear()
        replay.add()
        run.save(2, {"replay": replay})
    assert 0 < sum(hashed) < 6 << 20


def test_a_resume_after_the_writers_last_save_was_deleted_does_not_take_that_ones_rows(tmp_path):
    replay = saved_ring(tmp_path)
    with rlstash.Run(tmp_path) as run:
        run.resume({"replay": replay})
        for step, rows in (1, 150_000), (2, 5000):
            replay.add(rows)
            run.save(step, {"replay": replay})
        run.flush()
        manifest_of(tmp_path, 2).unlink()
        assert run.resume({"replay": replay})[1] == 2
        replay.add()
        run.save(3, {"replay": replay})
    assert_saved(tmp_path, replay)


def test_a_count_that_is_set_only_after_the_resume_is_not_trusted(tmp_path):
    """As in a notebook, it is still where the interrupted cell left it. The rows up to there are all zeros."""
    count = 100_000
    replay = rlstash.ring({"obs": np.zeros((200_000, 32), np.float32)}, "obs", added=lambda: count)
    with rlstash.Run(tmp_path) as run:
        replay["obs"][:10] = 1
        run.save(0, {"replay": replay, "count": count})
    count = 170_000
    with rlstash.Run(tmp_path) as run:
        state, _ = run.resume({"replay": replay, "count": 0})
        count = state["count"]
        replay["obs"][150_000] = 1
        count += 80_000
        run.save(1, {"replay": replay, "count": count})
    assert np.array_equal(rlstash.open(tmp_path).load("replay/obs"), replay["obs"])


def test_looking_for_the_rings_of_a_resumed_state_warns_of_nothing(tmp_path):
    @dataclass
    class Episode:
        reward: float

    for stop in 1, 2:
        state = rlstash.ring({"obs": np.zeros((4, 2)), "added": 0, "episodes": []}, "obs", added="added")
        with warnings.catch_warnings(record=True, action="always") as told:  # as an error, it would be swallowed
            for _ in rlstash.Run(tmp_path).steps(state, stop, every=1):
                state["episodes"].append(Episode(1.0))
        assert told == []
    assert len(state["episodes"]) == 2
