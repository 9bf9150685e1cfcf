import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import processes
import rlstash
from rlstash.storage import Folder
from runs import disk


class Replay:
    def __init__(self, rows=100_000, width=32, hint=False):
        self.obs, self.reward, self.added = np.zeros((rows, width), np.float32), np.zeros(rows), 0
        if hint:
            rlstash.ring(self, "obs", "reward", added="added")

    def add(self, count):
        rng, rows = np.random.default_rng(self.added), np.arange(self.added, self.added + count) % len(self.obs)
        self.obs[rows], self.reward[rows] = rng.random((count, self.obs.shape[1])), rng.random(count)
        self.added += count


def assert_saved(run, replay):
    restored = rlstash.open(run).restore({"replay": Replay(*replay.obs.shape)})["replay"]
    assert restored.added == replay.added
    assert np.array_equal(restored.obs, replay.obs)
    assert np.array_equal(restored.reward, replay.reward)


@pytest.mark.parametrize("hint", [False, True])
def test_one_percent_new_rows_across_the_wrap_cost_about_one_percent(tmp_path, hint):
    replay = Replay(hint=hint)
    replay.add(199_500)
    with rlstash.Run(tmp_path, keep=rlstash.Keep(last=1)) as run:
        run.save(1, {"replay": replay})
        run.flush()
        full = disk(tmp_path)
        replay.add(1_000)
        run.save(2, {"replay": replay})
    assert [each.step for each in rlstash.checkpoints(run)] == [2]
    assert disk(tmp_path) - full < 0.016 * full
    assert_saved(run, replay)


def test_zeros_repeats_and_unchanged_arrays_cost_almost_nothing(tmp_path):
    state = {"zeros": np.zeros(10**7), "frames": np.arange(10**7, dtype=np.uint8), "w": np.random.rand(10**5)}
    with rlstash.Run(tmp_path, global_rng=False) as run:
        run.save(1, state)
        run.save(2, state)
    first, second = (each._reader.stored.head.new_bytes for each in rlstash.checkpoints(run))
    assert first < 900_000
    assert second == 0
    target = rlstash.open(run).restore({name: np.ones_like(array) for name, array in state.items()})
    assert all(np.array_equal(target[name], state[name]) for name in state)


def test_a_list_of_transitions_that_shifts_is_not_rewritten(tmp_path):
    rng = np.random.default_rng(0)
    frames = [rng.random(500) for _ in range(300)]
    with rlstash.Run(tmp_path, global_rng=False) as run:
        for step in range(3):
            frames = [*frames[3:], *rng.random((3, 500))]
            run.save(step, {"frames": frames})
    assert rlstash.open(run)._reader.stored.head.new_bytes <= 3 * 4000
    np.testing.assert_array_equal(rlstash.open(run).load("frames"), frames)


def test_loading_a_part_reads_only_that_part(tmp_path, monkeypatch):
    rng, read = np.random.default_rng(0), []
    state = {"policy": {"w": rng.random(125_000)}, "buffer": rng.random(12_000_000)}
    with rlstash.Run(tmp_path) as run:
        run.save(1, state)
    plain, vectored = Folder.read, Folder.read_into
    monkeypatch.setattr(Folder, "read", lambda *args: read.append(len(data := plain(*args))) or data)
    monkeypatch.setattr(Folder, "read_into", lambda *args: read.append(count := vectored(*args)) or count)
    np.testing.assert_array_equal(rlstash.open(tmp_path).load("policy")["w"], state["policy"]["w"])
    assert 1_000_000 <= sum(read) < 1_050_000


def test_a_hinted_save_hashes_only_a_slice_of_old_rows(tmp_path, monkeypatch):
    from rlstash.store import changes

    replay, hashed, digest = Replay(400_000, hint=True), [], changes.xxh3_128_digest
    replay.add(400_000)
    with rlstash.Run(tmp_path) as run:
        run.save(1, {"replay": replay})
        monkeypatch.setattr(changes, "xxh3_128_digest", lambda data: hashed.append(len(data)) or digest(data))
        replay.add(100)
        run.save(2, {"replay": replay})
    assert 0 < sum(hashed) < replay.obs.nbytes / 10


def test_a_wrong_hint_is_caught_in_time_and_dropped(tmp_path):
    replay = Replay(hint=True)
    replay.add(100_000)
    run = rlstash.Run(tmp_path, keep=rlstash.Keep(last=1))
    run.save(0, {"replay": replay})
    replay.obs[90_000] = -1
    with warnings.catch_warnings(record=True, action="always") as seen:
        for step in range(1, 15):
            run.save(step, {"replay": replay})
    assert len(seen) == 1
    assert "'replay/obs' changed that its ring hint calls old" in str(seen[0].message)
    replay.obs[50_000] = -2
    run.save(15, {"replay": replay})
    assert_saved(run, replay)


@pytest.mark.filterwarnings("ignore:Rows of")
@pytest.mark.parametrize("occasion", ["last", "signalled", "after a failure", "added fell", "another buffer"])
def test_saves_that_scan_everything(tmp_path, monkeypatch, occasion):
    state = {"replay": Replay(hint=True)}
    state["replay"].add(100_000)
    run = rlstash.Run(tmp_path)
    steps = run.steps(state, 2, every=1)
    next(steps), next(steps)
    old = state["replay"]
    if occasion == "after a failure":
        run.flush()
        with monkeypatch.context() as patch:
            patch.setattr("rlstash.store.packing.Save.write", lambda self: 1 / 0)
            run.save(1, state)
            with pytest.raises(ZeroDivisionError):
                run.flush()
    elif occasion == "added fell":
        old.added -= 1
    elif occasion == "another buffer":
        state["replay"] = Replay(hint=True)
        state["replay"].add(100_000)
    elif occasion == "signalled":
        run._manager.signals.pending.append(0)
    state["replay"].obs[70_000] = -1
    next(steps, None) if occasion == "last" else run.save(1, state)
    run._manager.signals.pending.clear()
    assert_saved(run, state["replay"])


@settings(max_examples=25)
@given(st.lists(st.sampled_from([0, 1, 63, 64, 65, 999, 1000, 1001, 2500]), max_size=6), st.booleans())
def test_any_pattern_of_adds_is_saved_exactly(tmp_path_factory, counts, hint):
    replay = Replay(1000, 33, hint)
    with warnings.catch_warnings(action="error"), rlstash.Run(tmp_path_factory.mktemp("run")) as run:
        for step, count in enumerate([0, *counts]):
            replay.add(count)
            run.save(step, {"replay": replay})
            assert_saved(run, replay)


@settings(max_examples=25)
@given(st.lists(st.sampled_from([0, 1, 1024, 1025, 3000, 4096, 50_000, 3_000_000]), min_size=2, max_size=6))
def test_arrays_may_grow_and_shrink(tmp_path_factory, sizes):
    data = np.random.default_rng(0).random(3_000_000)
    with rlstash.Run(tmp_path_factory.mktemp("run"), keep=rlstash.Keep(last=1)) as run:
        for step, size in enumerate(sizes):
            run.save(step, {"a": data[:size], "a/b": data[-size:][:9000], "c": {"a": {"b": data[:size:2]}}})
            loaded = rlstash.open(run).load()
            assert np.array_equal(loaded["a"], data[:size])
            assert np.array_equal(loaded["c"]["a"]["b"], data[:size:2])


@pytest.mark.parametrize("gibibytes", [0.8, pytest.param(4.1, marks=pytest.mark.large)])
def test_a_huge_array_round_trips_in_place_within_the_memory_limit(tmp_path, gibibytes):
    code = """
        import resource, shutil, xxhash
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        array = np.empty(int(float(sys.argv[2]) * 2**27))
        np.random.default_rng(0).random(out=array)
        digest, state, before = xxhash.xxh3_64_digest(array), {"array": array}, peak()
        with rlstash.Run(sys.argv[1]) as run:
            run.save(1, state)
            array[:] = 0
            run.resume(state)
        print(state["array"] is array, xxhash.xxh3_64_digest(array) == digest, peak() - before < 600e6)
        shutil.rmtree(sys.argv[1])
    """
    assert processes.run(code, tmp_path / "run", gibibytes) == ["True True True"]


@pytest.mark.filterwarnings("error")
def test_a_ring_that_was_rolled_back_in_place_and_refilled_is_saved_exactly(tmp_path):
    state = {"replay": (replay := Replay(400_000, hint=True))}
    with rlstash.Run(tmp_path) as run:
        for step, count in enumerate([300_000, 20_000]):
            replay.add(count)
            run.save(step, state)
        rlstash.open(run, 0).restore(state)
        replay.add(1)
        replay.add(21_000)  # other rows than before, and `added` has not fallen
        run.save(2, state)
    assert_saved(run, replay)


def test_one_wrong_hint_has_all_rings_scanned(tmp_path):
    replay = Replay(400_000, 1, hint=True)
    replay.add(400_000)
    with rlstash.Run(tmp_path) as run:
        run.save(0, {"replay": replay})
        replay.obs[:300_000] = replay.reward[350_000] = -1
        with pytest.warns(rlstash.InexactWarning, match="save is exact"):
            run.save(1, {"replay": replay})
    assert_saved(run, replay)


def test_identical_arrays_are_read_once(tmp_path, monkeypatch):
    rng, reads, read = np.random.default_rng(0), [], Folder.read_into
    noise, flat = rng.random(100), np.ones(500_000)
    state = {"copies": [noise.copy() for _ in range(200)], "flat": flat, "last": rng.random(100)}
    with rlstash.Run(tmp_path) as run:
        run.save(1, state)
    monkeypatch.setattr(Folder, "read_into", lambda *args: reads.append(args) or read(*args))
    np.testing.assert_equal(rlstash.open(tmp_path).load(), state)
    assert len(reads) == 1


def test_many_small_arrays_and_a_large_one_share_the_memory_limit(tmp_path):
    code = """
        import resource, shutil
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        rng = np.random.default_rng(0)
        state = {"frames": [rng.random(1000) for _ in range(50_000)], "weights": rng.random(50_000_000)}
        before = peak()
        with rlstash.Run(sys.argv[1]) as run:
            run.save(1, state)
        print(peak() - before < 600e6, all(map(np.array_equal, rlstash.open(run).load("frames"), state["frames"])))
        shutil.rmtree(sys.argv[1])
    """
    assert processes.run(code, tmp_path / "run") == ["True True"]
