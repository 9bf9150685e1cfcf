import errno
import os
import signal
import subprocess
import sys

import pytest

from rlstash.errors import WriterConflict
from rlstash.storage import Folder, lock

fcntl = pytest.importorskip("fcntl")

HOLDER = """
import os, sys
from rlstash.storage import Folder, lock
lock._PATIENCE_SECONDS = 0
release = Folder(sys.argv[1]).lock()
print("locked", flush=True)
for line in sys.stdin:
    if line == "release\\n":
        release()
    elif os.fork():
        continue
    print(os.getpid(), flush=True)
"""


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(lock, "_PATIENCE_SECONDS", 0.1)


@pytest.fixture
def holder(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        assert process.stdout.readline() == "locked\n"
        yield process
        process.kill()


def tell(process, order):
    print(order, file=process.stdin)
    return int(process.stdout.readline())


def held(folder):
    """Whether another process is refused."""
    result = subprocess.run([sys.executable, "-c", HOLDER, folder], input="", capture_output=True, text=True)
    assert result.stdout == "locked\n" or "WriterConflict" in result.stderr, result.stderr
    return result.returncode != 0


def test_a_living_holder_refuses_others_until_it_lets_go(tmp_path, holder):
    with pytest.raises(WriterConflict, match="Another process on this host") as caught:
        Folder(str(tmp_path)).lock()
    assert str(tmp_path) in str(caught.value)
    tell(holder, "release")
    release = Folder(str(tmp_path)).lock()
    assert held(tmp_path)
    release()


def test_the_lock_dies_with_its_holder_even_if_a_forked_child_lives(tmp_path, holder):
    child = tell(holder, "fork")
    try:
        assert held(tmp_path)
        holder.kill()
        holder.wait()
        assert not held(tmp_path)
    finally:
        os.kill(child, signal.SIGKILL)


def test_one_process_holds_it_until_its_last_release(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "alias").symlink_to(tmp_path / "run")
    first, second = Folder(str(tmp_path / "run")).lock(), Folder(str(tmp_path / "alias")).lock()
    first()
    assert held(tmp_path / "run")
    second()
    assert not held(tmp_path / "run")


def test_another_hosts_lock_refuses_nobody(tmp_path, holder, monkeypatch):
    system, _, *rest = os.uname()
    monkeypatch.setattr(os, "uname", lambda: os.uname_result((system, "another-host", *rest)))
    Folder(str(tmp_path)).lock()()
    assert held(tmp_path)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_refuses_nobody(tmp_path, holder, monkeypatch, code):
    def lockf(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "lockf", lockf)
    Folder(str(tmp_path)).lock()()
    assert held(tmp_path)
