"""Flip or cut any byte of any file: each read gives the right data or an rlstash error, and `verify` says where."""

import copy
import shutil
import warnings
from functools import partial
from random import Random
from unittest import mock

import numpy as np
import pytest

import rlstash
from joint_runs import rows_of, write_jointly
from proof import published
from proof.disk import SOAK, Disk, mounted
from rlstash.members import roster
from rlstash.pool import upkeep
from rlstash.storage import Folder
from rlstash.store.format import encode, read_head
from rlstash.store.history import History
from rlstash.store.verify import verify
from rlstash.weights.updating import Updater

STRIDE = 1 if SOAK else 17


def state(step):
    """Bytes that are stored as they are, compressed, shared between checkpoints, and not at all."""
    noise = np.random.default_rng(step).random(3)
    return {"step": step, "raw": noise, "compressed": np.full(2000, step, "u1"), "shared": np.ones(2), "0": np.zeros(2)}


def plain(data):
    return {name: np.asarray(value).tolist() for name, value in data.items()}


def damage(root, stride):
    """Yield with each damaged file in turn. What the caller writes meanwhile is taken back."""
    files, random = {path: path.read_bytes() for path in sorted(root.rglob("*")) if path.is_file()}, Random(0)
    for path, data in files.items():
        for at in range(random.randrange(stride) % (len(data) or 1), len(data), stride):
            for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1 << random.randrange(8)]) + data[at + 1 :]):
                path.write_bytes(damaged)
                yield path
                now = {each for each in root.rglob("*") if each.is_file()}
                assert now >= files.keys(), "A file was deleted."
                for each in now - files.keys():
                    each.unlink()
        path.write_bytes(data)


def all_but_chunks(path):
    """Return a file's size, and its bytes that are no chunk's. A thin manifest has chunks behind its head."""
    data = path.read_bytes()
    if path.suffix == ".pack":
        return len(data), b""
    if path.suffix != ".manifest":
        return len(data), data
    try:
        head = read_head(Folder(str(path.parents[1])), f"control/{path.name}")
    except rlstash.CorruptCheckpoint:
        return len(data), data
    start = len(encode(head))
    return len(data), data[:start] + data[start + head.inside :]


def check_all(root, reads, findings, count, stride=STRIDE):
    expected = {name: read() for name, read in reads.items()}
    sound = {path: all_but_chunks(path) for path in root.rglob("*") if path.is_file()}
    assert findings() == []
    for path in damage(root, stride):
        refused = False
        for name, read in reads.items():
            try:
                assert read() == expected[name], f"{name} is wrong after damage to {path.name}"
            except rlstash.CorruptCheckpoint:
                refused = True
        # A chunk's zstd frame has a few bits that change nothing.
        changes_nothing = not refused and all_but_chunks(path) == sound[path]
        assert findings() or changes_nothing, f"verify misses damage to {path.name}"
        count("files flipped or cut")
        yield path


@pytest.mark.filterwarnings("ignore:The record of restart")
def test_a_run(tmp_path, count):
    def open_run():
        return rlstash.Run(tmp_path, keep=rlstash.Keep(last=5, best=1, by="return"), config={"a": 1}, global_rng=False)

    def read(at):
        checkpoint = rlstash.open(tmp_path, at)
        return checkpoint.step, plain(checkpoint.load()), checkpoint.metrics, checkpoint.config

    with mounted(Disk()):
        with open_run() as run:
            run.save(1, state(1), metrics={"return": 1})
            run.save(9, state(9), metrics={"return": 9})
            run.rewind(1)
            run.save(2, state(2), metrics={"return": 2})
        with open_run() as run:
            run.finish()
        rlstash.open(tmp_path, 1).record({"return": 3})
        rlstash.open(tmp_path, 2).tag("tag")

        reads = {at: lambda at=at: read(at) for at in ("latest", "best", "tag")}
        reads["steps"] = lambda: [each.step for each in rlstash.checkpoints(tmp_path)]
        for _ in check_all(tmp_path, reads, lambda: verify(History(Folder(str(tmp_path)))), count):
            with open_run() as run, warnings.catch_warnings(record=True, action="always") as caught:
                data, start = run.resume(state(0))
            assert plain(data) == plain(state(start - 1))
            assert start == (2 if any("Resuming from step 1" in str(each.message) for each in caught) else 3)


@pytest.mark.filterwarnings("ignore:The record of restart")
def test_a_run_of_three_ranks(tmp_path, count):
    """Step 1 is thin, and has chunks inside its manifest."""

    def held(step, rank, ranks):
        whole = np.random.default_rng(step).random((4, 2))
        return state(step) | {"own": np.full(2, rank + step / 2), "sharded": rows_of(whole, rank, ranks)}

    def read(step, rank):
        checkpoint = rlstash.open(tmp_path, step, rank=rank)
        return [checkpoint.load(part).tolist() for part in ("own", "sharded", "shared", "compressed")]

    with mock.patch("rlstash.run.versions.current", return_value={"python": "3"}):  # fewer bytes to go through
        write_jointly(tmp_path, [1], state=held, global_rng=False)
        keep = rlstash.Keep(every=1, drop=["raw"])
        write_jointly(tmp_path, [2], state=held, keep=keep, global_rng=False)
    assert rlstash.open(tmp_path, 1)._reader.stored.head.inside
    reads = {(step, rank): partial(read, step, rank) for step in (1, 2) for rank in range(3)}
    with mounted(Disk()):
        damaged = set(check_all(tmp_path, reads, lambda: verify(History(Folder(str(tmp_path)))), count))
    assert damaged >= set(tmp_path.glob("control/*.manifest"))


@pytest.mark.filterwarnings("ignore:The record of restart")
def test_published_weights(tmp_path, count):
    """One actor starts late. The other has the weights from before a merge and a fresh base, and needs the links."""

    def update(updater, step):
        target = published.weights(0)
        try:
            updater.update(target, rlstash.open(tmp_path, step)._reader, None)
        finally:
            serial = published.serial_in(target)
        return serial

    def catch_up():
        updater = Updater()
        updater._shadows = copy.deepcopy(shadows)
        return update(updater, None)

    with mounted(Disk()), published.merging_often():
        with rlstash.Run(tmp_path, keep=rlstash.Keep(last=1, best=1, by="return")) as run:
            for serial in range(1, 6):  # the first is kept, so that every stored byte is in use
                run.publish(serial, published.weights(serial), metrics={"return": -serial})
                if serial == 2:
                    update(early := Updater(), serial)
        shadows = early._shadows
        assert published.kinds_of_chain(tmp_path) == {"patched", "merged", "fresh base"}
        reads = {
            "load": lambda: published.serial_in(rlstash.open(tmp_path).load()),
            "late": lambda: update(Updater(), None),
            "early": catch_up,
        }
        assert [read() for read in reads.values()] == [5, 5, 5]
        stride = 1 if SOAK else 89  # most of its bytes are those of plain chunks
        damaged = set(check_all(tmp_path, reads, lambda: verify(History(Folder(str(tmp_path)))), count, stride))
    assert damaged >= set(tmp_path.glob("packs/*"))


@pytest.mark.filterwarnings("ignore:.*It is only a copy")
def test_a_pool(tmp_path, count, monkeypatch):
    def pool():
        return rlstash.Pool(tmp_path)

    monkeypatch.setattr(roster, "PAGE", 2)  # so that two members are in the catalogue, and one is not
    with mounted(Disk()):
        with pool() as writer:
            for step in (1, 2, 3):
                writer.add(state(step), name=str(step), meta={"step": step})
            writer.record(["1", "2"], [1, -1], games=3, match_id="a")
        reads = {
            "members": lambda: [(each.name, each.meta, plain(rlstash.open(each).load())) for each in pool()],
            "payoffs": lambda: [repr(each) for table in [pool().payoffs()] for each in (table.mean, table.games)],
        }
        assert len(set(check_all(tmp_path, reads, lambda: upkeep.verify(pool()), count))) >= 13


def test_a_run_that_has_lost_its_control_folder_is_not_started_afresh(tmp_path):
    with rlstash.Run(tmp_path) as run:
        run.save(1, state(1))
    shutil.rmtree(tmp_path / "control")
    for _ in range(2):
        with pytest.raises(rlstash.CorruptCheckpoint, match="lost its control folder"):
            rlstash.Run(tmp_path).resume(state(0))
    assert list(tmp_path.glob("packs/*.pack"))
