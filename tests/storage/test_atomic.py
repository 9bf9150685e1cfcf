import errno
import os
from pathlib import Path

import pytest

from rlstash.storage import atomic


def replace(path, data):
    with atomic.replacing(str(path)) as temporary:
        Path(temporary).write_bytes(data)


def failing(*arguments):
    raise OSError(errno.EIO, "Input/output error")


@pytest.mark.parametrize("name", ["ckpt.1", "w" * 255, "w" + "é" * 127], ids=["short", "longest", "two-byte letters"])
def test_the_temporary_is_hidden_and_known_as_an_orphan_of_that_file_alone(tmp_path, name):
    with atomic.replacing(str(tmp_path / name)):
        (temporary,) = os.listdir(tmp_path)
    assert temporary.startswith(".")
    assert atomic.is_orphan_of(name, temporary)
    assert not atomic.is_orphan_of("ckpt", temporary)
    assert not atomic.is_orphan_of(name, name)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("call", ["rlstash.storage.atomic.sync_file", "os.replace"])
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, call):
    replace(tmp_path / "file", b"old")
    monkeypatch.setattr(call, failing)
    with pytest.raises(OSError, match="Input/output"):
        replace(tmp_path / "file", b"new")
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {"file": b"old"}


def test_a_file_system_without_modes(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "chmod", failing)
    replace(tmp_path / "file", b"old")
    replace(tmp_path / "file", b"new")
    assert (tmp_path / "file").read_bytes() == b"new"


def test_a_folder_that_may_be_written_but_not_read(tmp_path):
    tmp_path.chmod(0o300)
    try:
        replace(tmp_path / "file", b"new")
    finally:
        tmp_path.chmod(0o700)
    assert (tmp_path / "file").read_bytes() == b"new"
