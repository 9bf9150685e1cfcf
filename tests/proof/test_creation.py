"""Read a location while its run is being created: from every moment, with the writer going on at every look."""

import itertools
import os
from collections import deque
from pathlib import Path

import pytest

import rlstash
from proof.disk import Disk, mounted
from proof.model import emptied, state, whole


class Replay:
    """Makes `before` of a writer's changes at once, and `more` of them just ahead of the reader's call number `at`."""

    def __init__(self, changes, before, at, more):
        self.left, self.at, self.more, self.calls = deque(changes), at, more, 0
        self.apply(before)

    def __call__(self, call, path, do):
        if self.calls == self.at:
            self.apply(self.more)
        self.calls += 1
        return do()

    def apply(self, count):
        for _ in range(min(count, len(self.left))):
            match self.left.popleft():
                case "mkdir", path, _:
                    Path(path).mkdir(exist_ok=True)
                case "create" | "write", path, data:
                    with open(path, "ab") as file:
                        file.write(data or b"")
                case "link", path, source:
                    os.link(source, path)
                case "unlink", path, _:
                    os.unlink(path)


def listed(path):
    return [whole(each.load()) for each in rlstash.checkpoints(path)]


def opened(path):
    try:
        return [*range(1, whole(rlstash.open(path).load()) + 1)]
    except rlstash.CheckpointNotFound:
        return []


@pytest.mark.parametrize("logs", [False, True], ids=["in a new folder", "beside logs"])
@pytest.mark.parametrize("read", [listed, opened])
def test_a_reader_finds_nothing_yet_or_what_is_saved(read, logs, tmp_path, count):
    path, outcomes = tmp_path / "runs" / "run", set()
    with mounted(Disk()) as disk:
        with rlstash.Run(path, global_rng=False) as run:
            for step in 1, 2:
                run.save(step, state(step))
        changes = [change for change in disk.trace if change[0] != "fsync"]
        marked = next(index for index, change in enumerate(changes) if change[0] == "link") + 1
        for before, more in itertools.product(range(marked + 1), [*range(1, 24, 2), len(changes)]):
            for at in itertools.count():
                emptied(path.parent)
                if logs:
                    path.mkdir()
                    (path / "events.out.tfevents.1").write_bytes(b"\x18\0\0\0")
                disk.hook = replay = Replay(changes, before, at, more)
                found = read(path)
                assert found == [1, 2][: len(found)], (before, at, more)
                outcomes.add(len(found))
                count("looks at a run being created")
                if replay.calls <= at:
                    break
    assert outcomes >= {0, 2}
