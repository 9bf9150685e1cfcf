"""A checkpoint in memory: the structure goes through msgpack, and the blobs are copied as a store would."""

import msgspec
import numpy as np

from rlstash import CorruptCheckpoint, tree


class Stored:
    def __init__(self, state):
        structure, self.blobs = tree.checked_capture(state, tree.FreshState())
        self.structure = msgspec.msgpack.decode(msgspec.msgpack.encode(structure))
        self.bytes = [raw(blob.data) for blob in self.blobs]
        self.batches = []

    def fill(self, requests):
        self.batches.append(requests)
        for index, offset, out in requests:
            assert out.flags.c_contiguous
            if index >= len(self.bytes) or offset + out.nbytes > len(self.bytes[index]):
                raise CorruptCheckpoint("there are no such bytes")
            out.reshape(-1).view(np.uint8)[:] = np.frombuffer(self.bytes[index], np.uint8, out.nbytes, offset)

    def load(self, part=None):
        return tree.load(self.structure, self.fill, part)

    def restore(self, target, part=None):
        return tree.restore(self.structure, self.fill, target, part)


def raw(data, piece=100_003):
    if isinstance(data, np.ndarray):
        assert data.flags.c_contiguous
        return data.tobytes()
    return b"".join(data.read(at, min(at + piece, data.nbytes)).tobytes() for at in range(0, data.nbytes, piece))


def again(value, target=None):
    """`value` after a save and a restore, as an entry whose place in the target holds `target`."""
    return Stored({"x": value}).restore({"x": target})["x"]
