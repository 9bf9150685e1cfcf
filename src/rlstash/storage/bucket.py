"""Storage in an S3, Google Cloud Storage or Azure bucket, through obstore.

Requests are retried here, not by obstore, because only then is it known that a refused create may be our own.
obstore's and boto's messages can quote credentials, so errors repeat a status and a code, and chain to nothing.
"""

import errno
import functools
import io
import itertools
import os
import random
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from rlstash.errors import StorageError, import_extra
from rlstash.storage.base import Buffer, Stat, Storage, _Ranges

T = TypeVar("T")

_ATTEMPTS = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_PATIENCE_SECONDS = 180  # when attempts time out, fewer are made
_LARGE_UPLOAD = 1 << 20
_LEAST_AHEAD, _MOST_AHEAD = 64 << 10, 4 << 20
_CLOUDS = {"s3": ("S3Store", "AWS_"), "gs": ("GCSStore", "GOOGLE_"), "az": ("AzureStore", "AZURE_")}
# obstore stops reading these from the environment once it is given any of them.
_CLIENT_OPTIONS = (
    *("allow_http", "allow_invalid_certificates", "connect_timeout", "read_timeout", "timeout"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes"),
)
_PASSING_CODES = ("ConditionalRequestConflict", "OperationAborted", "RequestTimeout", "IncompleteBody")

_jitter = random.SystemRandom()  # the global generator is part of a run's state
_first_user: list[int] = []  # the process that started obstore's threads, which a fork leaves behind


class Bucket(Storage):
    streams = 8
    merge_gap = 1 << 20

    def __init__(self, url: str) -> None:
        self._scheme, _, rest = url.partition("://")
        self._bucket, *path = rest.split("/")
        path = [part for part in path if part not in ("", ".")]
        if not re.fullmatch(r"[\w.-]+", self._bucket, re.ASCII) or re.search(r"[?&](sig|X-\w+-Signature)=", rest):
            raise ValueError(  # the URL is not repeated: it may hold a secret
                f"A bucket's URL is {self._scheme}://bucket/path. Credentials and endpoints come from the environment."
            )
        if ".." in path or re.search(r"[\x00-\x1f\x7f]", rest):
            raise ValueError(f"A bucket's URL cannot hold '..' or control characters: {url!r}.")
        import_extra("obstore", "cloud")
        self._prefix = "/".join(path)
        self._clients: _Clients | None = None
        self.url = "/".join([f"{self._scheme}://{self._bucket}", *path])

    def __reduce__(self) -> tuple[type["Bucket"], tuple[str]]:
        return Bucket, (self.url,)

    def create(self, name: str, parts: Sequence[Buffer], *, durable: bool = True) -> None:
        views = [memoryview(part).cast("B") for part in parts if len(part)]
        attempts = itertools.count()

        def put(clients: _Clients) -> bool:
            client = clients.upload if sum(map(len, views)) > _LARGE_UPLOAD else clients.usual
            first = next(attempts) == 0
            try:
                client.put(self._key(name), iter(views) if views else b"", mode="create")
            except Exception as error:
                if not _Failure.of(error).taken:
                    raise
                return not first and _is_joined(_get(clients, self._key(name), 0, None), views)
            return True

        if not self._request("write", name, put):
            raise FileExistsError(errno.EEXIST, "File exists", self._where(name))

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        return bytes(self._read(name, start, size))

    def _read(self, name: str, start: int, size: int | None) -> memoryview:
        if size == 0 or not self._key(name):  # neither can be asked for
            self.stat(name)
            return memoryview(b"")
        return self._request("read", name, lambda clients: _get(clients, self._key(name), start, size))

    def read_into(self, name: str, start: int, targets: Sequence[memoryview]) -> int:
        data = left = self._read(name, start, sum(map(len, targets)))  # one copy fewer than through `read`
        for target in targets:
            part, left = left[: len(target)], left[len(target) :]
            target[: len(part)] = part
        return len(data)

    def open(self, name: str) -> IO[bytes]:
        return io.BufferedReader(_ReadAhead(self, name), _MOST_AHEAD)

    def list(self, folder: str = "") -> list[str]:
        key = self._key(folder)
        found = self._request("list", folder, lambda clients: clients.usual.list_with_delimiter(key))
        # Some tools mark a folder with an empty object of the same name.
        paths = [entry["path"] for entry in found["objects"] if entry["path"] != key]
        paths += [path + "/" for path in found["common_prefixes"] if path != key]
        return [path[len(key) :].lstrip("/") for path in paths]

    def delete(self, name: str, *, durable: bool = False) -> None:
        with suppress(FileNotFoundError):
            self._request("delete", name, lambda clients: clients.usual.delete(self._key(name)))

    def stat(self, name: str) -> Stat:
        if not (key := self._key(name)):
            self.list()
            raise FileNotFoundError(errno.ENOENT, "A bucket, not a file", self.url)

        def describe(clients: _Clients) -> Any:
            # The reply to a HEAD has no body, so it cannot tell a missing file from a missing bucket.
            if (reply := _ask(clients, key, 0, 1)) is None:
                return clients.usual.head(key)
            meta, _ = reply.meta, reply.bytes()  # an unread body would cost the connection
            return meta

        meta = self._request("read", name, describe)
        return Stat(meta["size"], meta["last_modified"].timestamp())

    def prepare(self) -> None:
        probe = f"rlstash-probe.{os.urandom(6).hex()}.tmp"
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

    def _request(self, action: str, name: str, call: Callable[["_Clients"], T]) -> T:
        """Return `call(clients)`, repeated while it fails in a way that may pass."""
        _first_user[:] = _first_user or [os.getpid()]
        if _first_user != [os.getpid()]:
            raise StorageError(
                f"Cannot {action} {self._where(name)!r}: this process was forked from one that had used a bucket, and "
                "would hang. Start it with multiprocessing.get_context('spawn') or 'forkserver'."
            )
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                clients = self._clients = self._clients or _connect(self._scheme, self._bucket, _variables())
                return call(clients)
            except BaseException as error:
                if isinstance(error, ImportError) or not (isinstance(error, Exception) or _is_panic(error)):
                    raise
                failure = _Failure.of(error)
            if not failure.passing or attempt == _ATTEMPTS or (attempt > 2 and time.monotonic() > deadline):
                break
            time.sleep(min(_FIRST_PAUSE * 2 ** (attempt - 1), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1))
        if failure.missing and action != "write":
            raise FileNotFoundError(errno.ENOENT, "No such file", self._where(name))
        if failure.denied:  # the next request looks for credentials afresh
            self._clients = None
            _connect.cache_clear()
        tries = f", {attempt} times" if attempt > 1 else ""
        raise StorageError(f"Cannot {action} {self._where(name)!r}: {failure.reason}{tries}. {failure.remedy}")


class _ReadAhead(_Ranges):
    """Fetches little after a seek, which may be for one header, and more as reading goes straight on."""

    _end, _window = -1, 0

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._window = min(4 * self._window, _MOST_AHEAD) if self.position == self._end else _LEAST_AHEAD
        count = super().readinto(buffer if len(buffer) > _MOST_AHEAD else buffer[: self._window])
        self._end = self.position
        return count


def _ask(clients: "_Clients", key: str, start: int, size: int | None) -> Any:
    """Return the reply to a ranged GET, which tells the whole file's size; None if the file ends before `start`."""
    try:
        return clients.usual.get(key, options={"range": {"offset": start} if size is None else (start, start + size)})
    except Exception as error:
        # Some servers answer a range of an empty file with all of it.
        if _Failure.of(error).status == 416 or ("non-partial" in str(error) and not clients.usual.head(key)["size"]):
            return None
        raise


def _get(clients: "_Clients", key: str, start: int, size: int | None) -> memoryview:
    if (reply := _ask(clients, key, start, size)) is None:
        return memoryview(b"")
    left = reply.meta["size"] - start
    data = memoryview(reply.bytes())
    if len(data) != (left if size is None else min(size, left)):
        raise ConnectionError
    return data


def _is_joined(data: memoryview, parts: Sequence[memoryview]) -> bool:
    return len(data) == sum(map(len, parts)) and bytes(data) == b"".join(parts)


def _is_panic(error: BaseException) -> bool:
    return type(error).__name__ == "PanicException"  # Rust's, at a setting that cannot go into a request


class _Failure(NamedTuple):
    """What can safely be said of an exception."""

    reason: str
    remedy: str
    status: int = 0
    passing: bool = False
    missing: bool = False
    taken: bool = False
    denied: bool = False

    @staticmethod
    def of(error: BaseException) -> "_Failure":
        kind, text = type(error).__name__, str(error)
        status = int(_find(r"returned non-2xx status code: (\d+)", text) or 0)
        code = _find(r"<Code>(\w{1,64})</Code>", text)
        server = _find(r"Error performing [A-Z]+ https?://(?:[^/\s]*@)?([^/?\s]+)", text) or "the server"
        answer = f"{server} answered {status} {code}".strip()
        if isinstance(error, StorageError):
            return _Failure(*error.args)
        if code in ("NoSuchBucket", "ContainerNotFound"):
            return _Failure("the bucket does not exist", "Create it, or check its name and the endpoint.")
        # A 404 that names no cause may be a gateway's, while the server behind it restarts.
        if kind == "FileNotFoundError" and (code in ("NoSuchKey", "BlobNotFound", "PathNotFound") or not status):
            return _Failure("it was deleted meanwhile", "Try again.", missing=True)
        if code in _PASSING_CODES or status in (404, 408, 429) or (status >= 500 and status != 501):
            return _Failure(answer, "Check the endpoint and the service, then try again.", status, passing=True)
        if kind in ("AlreadyExistsError", "PreconditionError"):
            return _Failure(answer, "Try again.", status, taken=True)
        if status in (401, 403) or "Token" in code or kind == "UnauthenticatedError":
            reason = answer if status else "the credentials could not be renewed"
            return _Failure(reason, "Check the credentials and what they permit.", status, denied=True)
        if status == 501:
            return _Failure(answer, "The server must support conditional writes: upgrade it.", status)
        if status or "redirect" in text:
            reason = answer if status else "the bucket is in another region"
            return _Failure(reason, "Check the region (AWS_REGION) and the endpoint.", status)
        if "builder error" in text:
            return _Failure("the endpoint is not HTTPS", "To allow plain HTTP, set AWS_ALLOW_HTTP=true.")
        if kind == "InvalidPathError" or "Could not parse path" in text:
            return _Failure("a name holds '//', '..' or a control character", "Rename it.")
        if kind in ("GenericError", "ConnectionError"):
            reason = f"no whole reply came from {server}"
            return _Failure(reason, "Check the endpoint, its certificate and the network.", passing=True)
        return _Failure(f"the client failed with {kind}", "Check the cloud's environment variables.")


def _find(pattern: str, text: str) -> str:
    return match[1] if (match := re.search(pattern, text)) else ""


class _Clients(NamedTuple):
    usual: Any
    upload: Any  # the wait for a reply starts before the body is sent, so this one waits longer

    def __repr__(self) -> str:
        return "<clients>"


def _variables() -> int:
    prefixes = tuple(prefix for _, prefix in _CLOUDS.values())
    return hash(frozenset((name, os.environ[name]) for name in os.environ if name.startswith(prefixes)))


@functools.lru_cache(maxsize=32)
def _connect(scheme: str, bucket: str, variables: int) -> _Clients:
    """Shared while the environment stays the same, so that each unpickled handle costs no new connections."""
    kind, prefix = _CLOUDS[scheme]
    store = getattr(import_extra("obstore.store", "cloud"), kind)
    options = {name: value for name in _CLIENT_OPTIONS if (value := os.environ.get(prefix + name.upper()))}
    try:
        if scheme == "s3" and (bundle := os.environ.get("AWS_CA_BUNDLE")):
            options["root_certificate"] = Path(bundle).expanduser().read_text()
        settings = {"retry_config": {"max_retries": 0}} | (_aws_settings() if scheme == "s3" else {})
        # obstore's own limit of 30 s for a whole request would fail a pack on a slow link.
        waits = [{"timeout": "1day", "read_timeout": wait} for wait in ("30s", "15min")]
        return _Clients(*(store(bucket, client_options=wait | options, **settings) for wait in waits))
    except (ImportError, StorageError):
        raise
    except Exception as error:
        remedy = {"s3": " and the profile", "az": ", such as AZURE_STORAGE_ACCOUNT_NAME"}.get(scheme, "")
        reason = f"the settings are unusable ({type(error).__name__})"
        raise StorageError(reason, f"Check the {prefix}* variables{remedy}.") from None


def _aws_settings() -> dict[str, Any]:
    """What obstore would not find by itself: profiles, single sign-on and the rest of boto's search for keys."""
    get = os.environ.get
    settings: dict[str, Any] = {"disable_bulk_delete": True}  # not every S3 server has the bulk call
    endpoint = get("AWS_ENDPOINT_URL_S3") or get("AWS_ENDPOINT_URL") or get("AWS_ENDPOINT")
    needs_keys = not get("AWS_ACCESS_KEY_ID") and get("AWS_SKIP_SIGNATURE", "").lower() not in ("true", "1", "yes")
    if needs_keys or os.path.isfile(os.path.expanduser(get("AWS_CONFIG_FILE", "~/.aws/config"))):
        session = import_extra("botocore.session", "cloud").Session()
        profile = session.get_scoped_config()
        service = session.full_config.get("services", {}).get(profile.get("services"), {}).get("s3", {})
        endpoint = endpoint or service.get("endpoint_url") or profile.get("endpoint_url")
        if region := get("AWS_REGION") or session.get_config_variable("region"):
            settings["region"] = region
        if needs_keys:
            if session.get_credentials() is None:
                remedy = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, or AWS_SKIP_SIGNATURE=true."
                raise StorageError("no AWS credentials were found", remedy)
            provider = import_extra("obstore.auth.boto3", "cloud").Boto3CredentialProvider
            # boto renews keys that have under 10 minutes left, so these last at least as long.
            settings["credential_provider"] = provider(session, ttl=timedelta(minutes=10))
    if endpoint:
        if not re.fullmatch(r"https?://\S+", endpoint):
            raise StorageError("the endpoint is not a URL", "Write AWS_ENDPOINT_URL as https://host:port.")
        settings["endpoint"] = endpoint
    return settings
