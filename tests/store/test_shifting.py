"""Blobs that never change, but whose paths shift from save to save, as those of a queue of episodes do."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import rlstash
from rlstash.storage import Folder
from rlstash.store import inputs, last_save
from rlstash.store.saver import Notes
from rlstash.store.stored import StoredCheckpoint
from rlstash.store.writer import Writer
from runs import flip


class Blob(NamedTuple):
    path: str
    data: np.ndarray
    ring: None = None


class Tree(NamedTuple):
    structure: object
    blobs: list


class Queue:
    """Saves its items by position, beside weights that are new each time."""

    def __init__(self, path, capacity, weight_bytes=0):
        self.path, self.capacity, self.weight_bytes = path, capacity, weight_bytes
        self.rng, self.items, self.step = np.random.default_rng(0), [], 0
        storage = Folder(str(path))
        storage.prepare()
        self.writer = Writer(storage, rlstash.Keep(last=1))

    def noise(self, size):
        return np.frombuffer(self.rng.bytes(size), np.uint8)

    def save(self, sizes):
        """Add items of these sizes, and return how many more bytes were written than are new."""
        self.items = [*self.items, *map(self.noise, sizes)][-self.capacity :]
        blobs = [Blob(f"items/{index}", item) for index, item in enumerate(self.items)]
        blobs.append(Blob("weights", self.noise(self.weight_bytes)))
        self.step += 1
        self.writer.save(self.step, {"state": Tree(None, blobs)}, Notes({}, {}))
        self.writer.wait()
        padding = 32 * len(self.stored().head.packs)
        return max(0, self.stored().head.new_bytes - sum(sizes) - self.weight_bytes - padding)

    def stored(self):
        return StoredCheckpoint(self.writer.storage, self.writer.newest)

    def assert_saved(self):
        loaded = [np.empty_like(item) for item in self.items]
        self.stored().fill([(index, 0, array) for index, array in enumerate(loaded)])
        assert all(map(np.array_equal, loaded, self.items))

    def sizes(self, count, low=10_000, high=30_000):
        return self.rng.integers(low, high, count).tolist()


@pytest.fixture(autouse=True, params=["copied whole", "staged"])
def either_way(request, monkeypatch):
    if request.param == "staged":
        monkeypatch.setattr(inputs, "_SMALL_STATE", 0)


def test_an_item_is_cut_alike_at_any_path_and_however_the_queue_grows(tmp_path):
    queue = Queue(tmp_path, capacity=45)
    assert queue.save(queue.sizes(5, 100_000, 900_000)) == 0
    assert queue.save(queue.sizes(40, 300_000, 600_000)) == 0
    assert len({blob.chunk_size for blob in queue.stored().body.contents.blobs}) > 1
    queue.items.reverse()
    for _ in range(2):
        assert queue.save(queue.sizes(1)) == 0
    queue.assert_saved()


def test_a_queue_that_shifts_after_a_pause_is_not_taken_for_dead(tmp_path):
    queue = Queue(tmp_path, capacity=100)
    for count in 100, 0, 0, 1, 0, 0, 1:
        assert queue.save(queue.sizes(count)) == 0
    queue.assert_saved()


def test_items_are_moved_away_from_weights_once_and_the_disk_stays_bounded(tmp_path):
    queue = Queue(tmp_path, capacity=30, weight_bytes=100_000)
    queue.save(queue.sizes(30))
    rewritten = []
    for _ in range(45):
        rewritten.append(queue.save([20_000]))
        on_disk = sum(pack.stat().st_size for pack in Path(tmp_path, "packs").iterdir())
        assert on_disk < 2 * queue.stored().head.total_bytes
    assert max(rewritten[-10:]) <= 20_000  # the first save's pack is gone by then
    queue.assert_saved()


def test_rereading_goes_round_items_whose_paths_shift(tmp_path, monkeypatch):
    monkeypatch.setattr(last_save, "AUDIT_BYTES", 200_000)
    queue = Queue(tmp_path, capacity=50)
    queue.save(queue.sizes(50))
    contents = queue.stored().body.contents
    chunk = contents.blobs[45].chunks[0]
    flip(tmp_path / contents.pack_names()[chunk.pack], chunk.offset)
    with pytest.warns(rlstash.DamageWarning, match="written anew"):
        [queue.save(queue.sizes(1)) for _ in range(10)]
    queue.assert_saved()
