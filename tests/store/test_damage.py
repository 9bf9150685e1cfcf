import errno
import os
import signal
import struct

import numpy as np
import pytest
from xxhash import xxh3_128_digest

import processes
import rlstash
from rlstash.storage import Folder
from rlstash.store.collection import gc
from rlstash.store.history import History
from rlstash.store.verify import verify
from runs import assert_is, blank, cut, files, flip, manifest_of, place_of, state_at, steps_of, write

KILLED_AT_EACH_OPERATION = """
    from runs import state_at
    def attempt(location, left):
        run = rlstash.Run(location, keep=rlstash.Keep(last=1))
        run.save(1, state_at(1))
        run.flush()
        def counted(call):
            def wrapper(*args, **options):
                if next(left) == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                return call(*args, **options)
            return wrapper
        for name in ("open", "writev", "fsync", "close", "link", "unlink", "stat", "scandir"):
            setattr(os, name, counted(getattr(os, name)))
        run.save(2, state_at(2))
        run.flush()
    import itertools
    for n in itertools.count():
        if not (child := os.fork()):
            attempt(f"{sys.argv[1]}/{n}", itertools.count(n, -1))
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(status)
        if status != -signal.SIGKILL:
            break
"""


def test_a_kill_at_each_file_operation_leaves_all_of_one_step(tmp_path):
    *kills, end = processes.run(KILLED_AT_EACH_OPERATION, tmp_path)
    assert (set(kills), end) == ({str(-signal.SIGKILL)}, "0")
    found = []
    for attempt in range(len(kills)):
        with rlstash.Run(tmp_path / str(attempt), keep=rlstash.Keep(last=1)) as run:
            state, start = run.resume(blank())
            assert_is(state, start - 1)
            found.append(start - 1)
            run.save(3, state_at(3))
        packs = {name for name in files(tmp_path / str(attempt)) if name.startswith("packs/")}
        assert packs == set(rlstash.open(run)._reader.stored.head.packs)
    assert found == sorted(found)
    assert set(found) == {1, 2}


@pytest.mark.parametrize("which", ["pack", "manifest"])
@pytest.mark.parametrize("harm", [cut, lambda path: flip(path, 100)])
def test_resume_falls_back_and_keeps_the_damaged_files(tmp_path, which, harm):
    write(tmp_path, [1, 2])
    path = place_of(tmp_path, 2, "weights")[0] if which == "pack" else manifest_of(tmp_path, 2)
    harm(path)
    assert [each.file for each in verify(History(Folder(tmp_path)))] == [str(path.relative_to(tmp_path))]
    with rlstash.Run(tmp_path, keep=rlstash.Keep(last=1)) as run:
        with pytest.warns(rlstash.DamageWarning, match="Resuming from step 1.*damaged"):
            state, start = run.resume(blank())
        assert_is(state, 1)
        run.save(start, state_at(2))
    assert_is(rlstash.open(tmp_path, 2).load(), 2)
    gc(Folder(tmp_path))
    assert path.exists()
    gc(Folder(tmp_path), set_aside=True)
    assert not path.exists()
    assert verify(History(Folder(tmp_path))) == []
    assert steps_of(tmp_path) == [2]


def test_a_flipped_bit_names_the_array_and_spares_the_others(tmp_path):
    write(tmp_path, [1])
    pack, offset = place_of(tmp_path, 1, "weights")
    flip(pack, offset + 5)
    checkpoint = rlstash.open(tmp_path)
    for read in (checkpoint.load, checkpoint.arrays, lambda: checkpoint.restore(blank())):
        with pytest.raises(rlstash.CorruptCheckpoint, match="@1: the array 'weights' is damaged"):
            read()
    np.testing.assert_array_equal(checkpoint.load("buffer"), state_at(1)["buffer"])


def test_with_everything_damaged_resume_raises_and_deletes_nothing(tmp_path):
    write(tmp_path, [1, 2])
    flip(*place_of(tmp_path, 2, "buffer"))  # both use it
    before = files(tmp_path)
    for _ in range(2):
        with pytest.raises(rlstash.CorruptCheckpoint, match=r"Every checkpoint .* is damaged"):
            rlstash.Run(tmp_path).resume(blank(), warm_start=lambda state: state)
    assert before.items() <= files(tmp_path).items()


@pytest.mark.parametrize("harm", [flip, lambda path, _: cut(path), lambda path, _: path.unlink()])
def test_the_next_save_rewrites_shared_bytes_that_went_bad(tmp_path, harm):
    run = rlstash.Run(tmp_path)
    for step in (1, 2, 3):
        run.save(step, state_at(step))
    run.flush()
    harm(*place_of(tmp_path, 3, "buffer"))
    run.save(4, state_at(4))
    with pytest.warns(rlstash.DamageWarning, match="written anew"):
        run.flush()
    assert_is(rlstash.open(run).load(), 4)


def test_rereading_works_its_way_through_a_large_buffer(tmp_path):
    state = {"buffer": np.random.default_rng(0).random(3_000_000)}
    run = rlstash.Run(tmp_path, keep=rlstash.Keep(last=1), global_rng=False)
    run.save(0, state)
    run.flush()
    flip(place_of(tmp_path, 0, "buffer")[0], 20_000_000)

    def save_a_round():
        for step in range(1, 9):
            run.save(step, state)
        run.close()

    with pytest.warns(rlstash.DamageWarning, match="written anew"):
        save_a_round()
    np.testing.assert_array_equal(rlstash.open(tmp_path).load("buffer"), state["buffer"])


def test_rereading_covers_each_stored_copy_of_a_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr("rlstash.store.staging.SLAB_BYTES", 2 << 20)  # so that the twins land in different packs
    monkeypatch.setattr("rlstash.store.inputs._SMALL_STATE", 0)
    monkeypatch.setattr("rlstash.store.last_save._PRESUMED_STEADY", 1)
    state = {name: np.random.default_rng(0).random(1 << 18) for name in ("model", "target")}
    run = rlstash.Run(tmp_path, global_rng=False)
    run.save(0, state)
    run.flush()
    assert place_of(tmp_path, 0, "model") != place_of(tmp_path, 0, "target")
    flip(*place_of(tmp_path, 0, "model"))
    run.save(1, state)
    with pytest.warns(rlstash.DamageWarning, match="written anew"):
        run.flush()
    np.testing.assert_equal(rlstash.open(run).load(), state)


def test_the_last_save_does_not_build_on_a_lost_pack(tmp_path):
    state = {"buffer": np.random.default_rng(0).random(3_000_000)}
    run = rlstash.Run(tmp_path)
    steps = run.steps(state, 2, every=1)
    next(steps), next(steps)
    run.flush()
    place_of(tmp_path, 0, "buffer")[0].unlink()
    with pytest.warns(rlstash.DamageWarning, match="written anew"):
        next(steps, None)
    np.testing.assert_equal(rlstash.open(run).load(), state)


def test_a_full_disk_costs_only_the_save_that_met_it(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = rlstash.Run(tmp_path, keep=rlstash.Keep(last=1))
    run.save(1, state_at(1))
    run.flush()
    before = files(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "writev", full)
        run.save(2, state_at(2))
        with pytest.raises(rlstash.StorageError, match=r"No space left.*Free some space"):
            run.save(3, state_at(3))
    assert files(tmp_path) == before
    assert_is(rlstash.open(tmp_path).load(), 1)
    run.save(2, state_at(2))
    run.close()
    assert steps_of(tmp_path) == [2]
    assert_is(rlstash.open(tmp_path).load(), 2)


@pytest.mark.parametrize("missing", [["link"], ["link", "rename"]])
def test_a_mount_without_links_or_renames(tmp_path, monkeypatch, missing):
    def unsupported(*args):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    for name in missing:
        monkeypatch.setattr(os, name, unsupported)
    write(tmp_path, [1, 2, 3], keep=rlstash.Keep(last=2))
    assert [each.load("step") for each in rlstash.checkpoints(tmp_path)] == [2, 3]
    assert not [name for name in files(tmp_path) if name.endswith(".tmp")]


def test_a_newer_format_is_refused_and_stops_collection(tmp_path):
    write(tmp_path, [1, 2, 3])
    path = manifest_of(tmp_path, 3)
    checked = struct.pack("<IQ", 3, 6) + b"future"
    path.write_bytes(b"RLSTASH\n" + xxh3_128_digest(checked) + checked)
    before = files(tmp_path)
    run = rlstash.Run(tmp_path, keep=rlstash.Keep(last=1))
    for act in (lambda: rlstash.open(tmp_path), lambda: run.resume(blank()), lambda: gc(Folder(tmp_path))):
        with pytest.raises(rlstash.UnsupportedFormat, match=r"version 3.*Upgrade"):
            act()
    assert before.items() <= files(tmp_path).items()


class Local:
    def __init__(self):
        self.function, self.number = os.system, 1


def test_nothing_is_pickled_and_reading_imports_nothing(tmp_path):
    code = """
        import pickle
        def refuse(*args, **options):
            raise AssertionError
        pickle.loads = pickle.load = pickle.Unpickler = refuse
        checkpoint, before = rlstash.open(sys.argv[1]), set(sys.modules)
        print(checkpoint.load("object/number"), [name for name in set(sys.modules) - before if "rlstash" not in name])
    """
    with rlstash.Run(tmp_path) as run:
        run.save(1, {"object": Local()})
    assert processes.run(code, tmp_path) == ["1 []"]


def test_a_damaged_checkpoint_that_was_set_aside_is_not_found(tmp_path):
    write(tmp_path, [1, 2])
    cut(manifest_of(tmp_path, 2))
    with rlstash.Run(tmp_path) as run, pytest.warns(rlstash.DamageWarning):
        run.resume(blank())
    with pytest.raises(rlstash.CheckpointNotFound, match="has no step 2"):
        rlstash.open(tmp_path, 2)
