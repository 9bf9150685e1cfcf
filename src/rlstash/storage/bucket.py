"""Storage in an S3, Google Cloud Storage or Azure bucket, through obstore.

Requests are retried here, not by obstore, because only then is it known that a refused create may be our own.
obstore's and boto's messages can quote credentials, so errors from here chain to nothing.
"""

import errno
import os
import random
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any, TypeVar

from rlstash.errors import StorageError, import_extra
from rlstash.storage import atomic, bucket_clients
from rlstash.storage.base import Buffer, Stat, Storage, scatter
from rlstash.storage.bucket_clients import Clients
from rlstash.storage.bucket_failures import Cause, Failure, diagnose, is_failure
from rlstash.storage.bucket_stream import open_stream
from rlstash.storage.names import Range

T = TypeVar("T")

_ATTEMPTS = 10
_FEWEST_ATTEMPTS = 3
_PATIENCE_SECONDS = 180  # when attempts time out, fewer are made
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 5.0
_LARGE_UPLOAD = 1 << 20
_NAMES_AT_A_TIME = 100  # a tenth of a page, and enough to tell whether they come in order
_SIGNED_URL = re.compile(r"[?&](sig|X-\w+-Signature)=")
# What obstore says when a server, such as Azurite, answers a range at a file's very end with a body and not with 416.
_ODD_RANGE = re.compile("non-partial|CONTENT_RANGE|Wanted range starting at")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")

_jitter = random.SystemRandom()  # the global generator is part of a run's state
_first_pid: int | None = None  # of the process that started obstore's threads, which a fork leaves behind


class Bucket(Storage):
    streams = 8
    merge_gap = 1 << 20

    def __init__(self, url: str) -> None:
        self._scheme, _, rest = url.partition("://")
        self._bucket, *path = rest.split("/")
        path = [part for part in path if part not in ("", ".")]
        if not re.fullmatch(r"[\w.-]+", self._bucket, re.ASCII) or _SIGNED_URL.search(rest):
            raise ValueError(  # the URL is not repeated: it may hold a secret
                f"A bucket's URL is {self._scheme}://bucket/path. Credentials and endpoints come from the environment."
            )
        if ".." in path or _CONTROL_CHARACTER.search(rest):
            raise ValueError(f"A bucket's URL cannot hold '..' or control characters: {url!r}.")
        import_extra("obstore", "cloud")
        self._prefix = "/".join(path)
        self._clients: Clients | None = None
        self.url = "/".join([f"{self._scheme}://{self._bucket}", *path])

    def __reduce__(self) -> tuple[type["Bucket"], tuple[str]]:
        return Bucket, (self.url,)

    def create(self, name: str, parts: Sequence[Buffer], *, durable: bool = True) -> None:
        key = self._key(name)
        views = [memoryview(part).cast("B") for part in parts if len(part)]
        puts = 0

        def put(clients: Clients) -> bool:
            nonlocal puts
            puts += 1
            if _put_if_free(clients, key, views):
                return True
            if puts == 1:
                return False
            # An earlier put may have arrived, and only its reply been lost.
            return _is_joined(_get(clients, key, 0, None), views)

        is_ours = self._request("write", name, put)
        if not is_ours:
            raise FileExistsError(errno.EEXIST, "File exists", self._where(name))

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        return bytes(self._read(name, start, size))

    def read_into(self, name: str, start: int, targets: Sequence[memoryview]) -> int:
        size = sum(map(len, targets))
        return scatter(self._read(name, start, size), targets)  # one copy fewer than through `read`

    def _read(self, name: str, start: int, size: int | None) -> memoryview:
        key = self._key(name)
        if size == 0 or not key:  # neither can be asked for
            self.stat(name)
            return memoryview(b"")
        return self._request("read", name, lambda clients: _get(clients, key, start, size))

    def open(self, name: str) -> IO[bytes]:
        return open_stream(self, name)

    def list(self, folder: str = "") -> list[str]:
        key = self._key(folder)
        found = self._request("list", folder, lambda clients: clients.usual.list_with_delimiter(key))
        # Some tools mark a folder with an empty object of the same name.
        paths = [entry["path"] for entry in found["objects"] if entry["path"] != key]
        paths += [path + "/" for path in found["common_prefixes"] if path != key]
        return [path[len(key) :].lstrip("/") for path in paths]

    def list_within(self, folder: str, ranges: Sequence[Range]) -> set[str]:
        names: set[str] = set()
        for each in ranges:
            names |= self._request("list", folder, partial(_list_range, self._key(folder), each))
        return names

    def delete(self, name: str, *, durable: bool = False) -> None:
        with suppress(FileNotFoundError):
            self._request("delete", name, lambda clients: clients.usual.delete(self._key(name)))

    def stat(self, name: str) -> Stat:
        key = self._key(name)
        if not key:
            self.list()  # which raises if there is no such bucket
            raise FileNotFoundError(errno.ENOENT, "A bucket, not a file", self.url)
        meta = self._request("read", name, lambda clients: _describe(clients, key))
        return Stat(meta["size"], meta["last_modified"].timestamp())

    def prepare(self) -> None:
        probe = atomic.temporary_name("rlstash-probe")
        self.create(probe, [b"first"])
        try:
            self.create(probe, [b"second"])
        except FileExistsError:
            return
        finally:
            with suppress(StorageError):
                self.delete(probe)
        raise StorageError(
            f"Cannot write to {self.url!r}: the server ignores conditional writes, so two writers could overwrite "
            "each other. Upgrade it, or choose another location."
        )

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}".strip("/")

    def _where(self, name: str) -> str:
        return f"{self.url}/{name}".rstrip("/")

    def _request(self, action: str, name: str, call: Callable[[Clients], T]) -> T:
        """Return `call(clients)`, repeated while it fails in a way that may pass."""
        if _is_forked():
            raise StorageError(
                f"Cannot {action} {self._where(name)!r}: this process was forked from one that had used a bucket, and "
                "would hang. Start it with multiprocessing.get_context('spawn') or 'forkserver'."
            )
        deadline = time.monotonic() + _PATIENCE_SECONDS
        attempts = 0
        while True:
            attempts += 1
            try:
                return call(self._connected())
            except BaseException as error:
                if not is_failure(error):
                    raise
                failure = diagnose(error)
            if failure.cause is not Cause.TEMPORARY or _has_tried_enough(attempts, deadline):
                break
            _pause(attempts)
        if failure.cause is Cause.DENIED:  # the next request looks for credentials afresh
            self._clients = None
            bucket_clients.forget_all()
        raise self._error(action, name, failure, attempts)

    def _connected(self) -> Clients:
        clients = self._clients  # read once, since another thread may drop them
        if clients is None:
            clients = bucket_clients.connect(self._scheme, self._bucket)
            self._clients = clients
        return clients

    def _error(self, action: str, name: str, failure: Failure, attempts: int) -> Exception:
        if failure.cause is Cause.MISSING and action != "write":
            return FileNotFoundError(errno.ENOENT, "No such file", self._where(name))
        times = f", {attempts} times" if attempts > 1 else ""
        return StorageError(f"Cannot {action} {self._where(name)!r}: {failure.reason}{times}. {failure.remedy}")


def _is_forked() -> bool:
    """Say whether another process made the first request. If none has, note that this one does."""
    global _first_pid
    if _first_pid is None:
        _first_pid = os.getpid()
    return _first_pid != os.getpid()


def _has_tried_enough(attempts: int, deadline: float) -> bool:
    if attempts >= _ATTEMPTS:
        return True
    return attempts >= _FEWEST_ATTEMPTS and time.monotonic() > deadline


def _pause(attempts: int) -> None:
    longest = min(_FIRST_PAUSE * 2 ** (attempts - 1), _LONGEST_PAUSE)
    time.sleep(longest * _jitter.uniform(0.5, 1))


def _list_range(folder: str, wanted: Range, clients: Clients) -> set[str]:
    """Start at the range, and ask for no page after it. A bucket that does not list in order is read to its end."""
    start, stop = wanted
    prefix = f"{folder}/" if folder else ""
    names: list[str] = []
    for entries in clients.usual.list(folder, offset=prefix + start, chunk_size=_NAMES_AT_A_TIME):
        names += [entry["path"].removeprefix(prefix) for entry in entries]
        if names and names[-1] >= stop and names == sorted(names):
            break
    return {name for name in names if start < name < stop and "/" not in name}


def _put_if_free(clients: Clients, key: str, parts: Sequence[memoryview]) -> bool:
    is_large = sum(map(len, parts)) > _LARGE_UPLOAD
    client = clients.upload if is_large else clients.usual
    try:
        client.put(key, iter(parts) if parts else b"", mode="create")
    except Exception as error:
        if diagnose(error).cause is Cause.TAKEN:
            return False
        raise
    return True


def _is_joined(data: memoryview, parts: Sequence[memoryview]) -> bool:
    return len(data) == sum(map(len, parts)) and bytes(data) == b"".join(parts)


def _ask(clients: Clients, key: str, start: int, size: int | None) -> Any:
    """Return the reply to a ranged GET, which tells the whole file's size; None if the file ends before `start`."""
    wanted = {"offset": start} if size is None else (start, start + size)
    try:
        return clients.usual.get(key, options={"range": wanted})
    except Exception as error:
        if diagnose(error).cause is Cause.PAST_THE_END:
            return None
        if _ODD_RANGE.search(str(error)) and clients.usual.head(key)["size"] <= start:
            return None
        raise


def _get(clients: Clients, key: str, start: int, size: int | None) -> memoryview:
    reply = _ask(clients, key, start, size)
    if reply is None:
        return memoryview(b"")
    expected = reply.meta["size"] - start
    if size is not None:
        expected = min(size, expected)
    data = memoryview(reply.bytes())
    if len(data) != expected:
        raise ConnectionError
    return data


def _describe(clients: Clients, key: str) -> Any:
    """Ask for one byte: the reply to a HEAD has no body, so it cannot tell a missing file from a missing bucket."""
    reply = _ask(clients, key, 0, 1)
    if reply is None:  # the file is empty
        return clients.usual.head(key)
    meta = reply.meta
    reply.bytes()  # an unread body would cost the connection
    return meta
