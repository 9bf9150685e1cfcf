"""Reading a part of a stored box: straight into its destination if both are in one piece, else through scratch."""

import math
from collections import defaultdict

import numpy as np

from rlstash.tree import memory
from rlstash.tree.nodes import Fill
from rlstash.tree.records.streams import Request
from rlstash.tree.shards import boxes
from rlstash.tree.spans import Block

_WIDEST_GAP = 256 << 10  # unwanted bytes between two wanted runs, up to which one read takes both


class Copier:
    """Gathers reads, so that each rank's go to the store together. Every box here is one of bytes."""

    def __init__(self) -> None:
        self._requests: dict[Fill, list[Request]] = defaultdict(list)
        self._copies: list[tuple[np.ndarray, np.ndarray]] = []  # each destination, and its view of the scratch
        self._scratch_bytes = 0

    def add_request(self, fill: Fill, request: Request) -> None:
        self._requests[fill].append(request)

    def add(self, fill: Fill, blob: int, shape: tuple[int, ...], box: Block, out: np.ndarray) -> None:
        """Have `out` filled with a box of the blob, which holds an array of that shape."""
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        offset = sum(axis.start * stride for axis, stride in zip(box, strides, strict=True))
        extent = 1 + sum((length - 1) * stride for length, stride in zip(out.shape, strides, strict=True))
        if extent == out.size and out.flags.c_contiguous:
            self.add_request(fill, (blob, offset, out))
            return
        axis = next(axis for axis, length in enumerate(out.shape) if length > 1)
        gap = out.shape[axis] * strides[axis] - extent  # between its rows, and the widest of all
        if extent > memory.WINDOW or gap > _WIDEST_GAP:
            middle = (box[axis].start + box[axis].stop) // 2
            for start, stop in (box[axis].start, middle), (middle, box[axis].stop):
                half = boxes.with_axis(box, axis, start, stop)
                self.add(fill, blob, shape, half, out[boxes.within(half, box)])
            return
        if self._scratch_bytes + extent > memory.WINDOW:
            self.run()
        scratch = np.empty(extent, np.uint8)
        self._scratch_bytes += extent
        self.add_request(fill, (blob, offset, scratch))
        self._copies.append((out, np.ndarray(out.shape, np.uint8, scratch, 0, strides)))

    def run(self) -> None:
        for fill, requests in self._requests.items():
            fill(requests)
        for out, values in self._copies:
            out[...] = values
        self._requests.clear()
        self._copies.clear()
        self._scratch_bytes = 0
