"""What NFS and Windows answer, played by a local folder."""

import errno
import ntpath
import os
import types

import numpy as np
import pytest

import rlstash
from rlstash.storage import Folder, folder

CALLS = {
    "fstat": lambda storage: storage.read("file"),
    "readv": lambda storage: storage.read_into("file", 0, [memoryview(bytearray(3))]),
    "stat": lambda storage: storage.stat("file").size,
    "scandir": lambda storage: storage.list(),
    "unlink": lambda storage: storage.delete("file"),
}


@pytest.fixture
def storage(tmp_path):
    (tmp_path / "file").write_bytes(b"abc")
    return Folder(str(tmp_path))


@pytest.fixture
def go_stale(monkeypatch):
    """Have the next calls of a function of `os` fail with ESTALE, in folder.py alone."""

    def go_stale(name, times=1, meanwhile=lambda: None):
        turns = [meanwhile] * times

        def stale(*args):
            if not turns:
                return getattr(os, name)(*args)
            turns.pop()()
            raise OSError(errno.ESTALE, "Stale file handle")

        monkeypatch.setattr(folder, "os", types.SimpleNamespace(**vars(os) | {name: stale}))
        return turns

    return go_stale


@pytest.mark.parametrize("name", ["fstat", "readv", "stat"])
def test_a_file_that_another_host_deletes_during_a_read_is_missing(storage, go_stale, tmp_path, name):
    go_stale(name, meanwhile=(tmp_path / "file").unlink)
    with pytest.raises(FileNotFoundError):
        CALLS[name](storage)


@pytest.mark.parametrize(
    ("name", "expected"), [("fstat", b"abc"), ("readv", 3), ("stat", 3), ("scandir", ["file"]), ("unlink", None)]
)
def test_a_stale_handle_of_a_file_that_is_still_there_goes_unnoticed(storage, go_stale, name, expected):
    turns = go_stale(name)
    assert (CALLS[name](storage), turns) == (expected, [])


@pytest.mark.parametrize("name", CALLS)
def test_a_mount_that_stays_stale_never_looks_empty(storage, go_stale, name):
    go_stale(name, times=2)
    with pytest.raises(rlstash.StorageError, match=r"Stale file handle.*mount the share again"):
        CALLS[name](storage)


def test_a_reader_is_told_that_the_keep_rule_deleted_its_checkpoint(tmp_path, go_stale):
    def save(step):
        run.save(step, {"weights": np.random.default_rng(step).random(1 << 16)})
        run.flush()

    with rlstash.Run(tmp_path, keep=rlstash.Keep(last=1)) as run:
        save(1)
        checkpoint = rlstash.open(tmp_path)
        go_stale("readv", meanwhile=lambda: save(2))
        with pytest.raises(rlstash.CheckpointNotFound, match="Keep rule"):
            checkpoint.load()


@pytest.mark.parametrize(("path", "drive"), [(r"Q:\runs\dqn", "Q:"), ("Q:\\", "Q:"), (r"\\lab\share\dqn", "share")])
def test_a_missing_windows_drive(monkeypatch, path, drive):
    paths = types.SimpleNamespace(**vars(ntpath) | {"isdir": lambda path: False})
    monkeypatch.setattr(folder, "os", types.SimpleNamespace(path=paths))
    for write in (Folder.prepare, lambda storage: storage.create("file", [b"x"])):
        with pytest.raises(rlstash.StorageError, match=f"no drive or share .*{drive}.*Connect it"):
            write(Folder(path))
