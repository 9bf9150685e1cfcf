"""A seekable stream over a file that is read by ranges, each of which costs a request."""

import io
from typing import IO

from rlstash.storage.base import Storage

_LEAST_AHEAD = 64 << 10
_MOST_AHEAD = 4 << 20
_GROWTH = 4


def open_stream(storage: Storage, name: str) -> IO[bytes]:
    return io.BufferedReader(_ReadAhead(storage, name), _MOST_AHEAD)


class _ReadAhead(io.RawIOBase):
    """Fetches little after a seek, which may be for one header, and more as reading goes straight on."""

    def __init__(self, storage: Storage, name: str) -> None:
        self.storage = storage
        self.file = name
        self.size = storage.stat(name).size
        self.position = 0
        self.end_of_last_read = -1
        self.window = 0  # how much the last read was allowed to fetch

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("seek before the start of the file")
        self.position = position
        return position

    def readall(self) -> bytes:
        if self.position >= self.size:
            return b""
        data = self.storage.read(self.file, self.position)
        self.position += len(data)
        return data

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if self.position == self.end_of_last_read:
            self.window = min(_GROWTH * self.window, _MOST_AHEAD)
        else:
            self.window = _LEAST_AHEAD
        target = memoryview(buffer).cast("B")
        if len(target) <= _MOST_AHEAD:  # a larger one is not BufferedReader's own buffer, so all of it is wanted
            target = target[: self.window]
        left = max(0, self.size - self.position)
        target = target[:left]
        count = self.storage.read_into(self.file, self.position, [target]) if len(target) else 0
        self.position += count
        self.end_of_last_read = self.position
        return count
