"""What every storage must do, whatever lies beneath it."""

import errno
import io
import os
import pickle
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pytest

from rlstash.storage import locate

DIGITS = b"0123456789"
AZURITE = pytest.param("azurite", marks=pytest.mark.azurite)
ROOTS = {"minio": "s3", "azurite": "az"}  # the fixture of each bucket


def unsupported(*args, **kwargs):
    raise OSError(errno.ENOTSUP, "Operation not supported")


@pytest.fixture(params=["folder", "no links", "no renames", "minio", AZURITE])
def kind(request):
    return request.param


@pytest.fixture
def absent(kind, request, tmp_path, monkeypatch):
    if kind in ("no links", "no renames"):
        monkeypatch.setattr(os, "link", unsupported)
    if kind == "no renames":
        monkeypatch.setattr(os, "rename", unsupported)
    return locate(f"{request.getfixturevalue(ROOTS[kind]) if kind in ROOTS else tmp_path}/runs/a")


@pytest.fixture
def storage(absent):
    absent.prepare()
    return absent


def noise(size):
    return np.random.default_rng(size).bytes(size)


def test_an_absent_root_is_empty_and_reading_does_not_make_it(absent):
    assert absent.list() == absent.list("packs") == []
    for read in (absent.read, absent.stat, absent.open):
        with pytest.raises(FileNotFoundError):
            read("file")
    absent.delete("file", durable=True)
    assert locate(absent.url.removesuffix("a")).list() == []


def test_prepare_leaves_nothing_and_harms_nothing(storage):
    assert storage.list() == []
    storage.create("file", [DIGITS])
    storage.prepare()
    assert storage.list() == ["file"]
    assert storage.read("file") == DIGITS


@pytest.mark.parametrize("durable", [True, False])
def test_parts_of_any_buffer_type_are_joined(storage, durable):
    array = np.frombuffer(b"ghi", np.uint8)
    storage.create("a/b/file", [b"ab", b"", bytearray(b"cd"), memoryview(b"_ef")[1:], array.data], durable=durable)
    assert storage.read("a/b/file") == b"abcdefghi"
    assert type(storage.read("a/b/file")) is bytes
    assert storage.list("a/b") == ["file"]


def test_thousands_of_parts(storage):
    data = noise(3000 * 7)
    storage.create("file", [data[start : start + 7] for start in range(0, len(data), 7)])
    targets = [memoryview(bytearray(7)) for _ in range(3000)]
    assert storage.read_into("file", 0, targets) == len(data)
    assert b"".join(targets) == data


@pytest.mark.parametrize("cuts", [[1 << 20], range(999_999, 32 << 20, 999_999)])
def test_a_pack_of_the_largest_size(storage, cuts):
    data = noise(32 << 20)
    storage.create("pack", [memoryview(data)[start:stop] for start, stop in pairwise([0, *cuts, None])])
    assert storage.read("pack") == data
    storage.delete("pack")


@pytest.mark.parametrize("parts", [[], [b""]])
def test_an_empty_file(storage, parts):
    storage.create("file", parts)
    assert storage.read("file") == storage.read("file", 0, 5) == storage.open("file").read() == b""
    assert storage.stat("file").size == 0


@pytest.mark.parametrize("second", [b"other", DIGITS, b""])
def test_a_taken_name_is_refused(storage, second):
    storage.create("file", [DIGITS])
    with pytest.raises(FileExistsError):
        storage.create("file", [second])
    assert storage.read("file") == DIGITS
    assert storage.list() == ["file"]


def test_racing_creates_have_one_winner(storage):
    barrier = threading.Barrier(6)

    def race(name, token):
        barrier.wait()
        try:
            locate(storage.url).create(name, [token], durable=False)
        except FileExistsError:
            return None
        return token

    with ThreadPoolExecutor(6) as threads:
        for name in "abcde":
            winners = set(threads.map(race, name * 6, [bytes([n]) * 1000 for n in range(6)])) - {None}
            assert winners == {storage.read(name)}
    assert sorted(storage.list()) == list("abcde")


# Without renames it rests on the mount showing a file only once closed, which a patched local disk does not do.
@pytest.mark.parametrize("kind", ["folder", "no links", "minio", AZURITE])
def test_a_file_appears_whole(storage):
    data = noise(4 << 20)
    with ThreadPoolExecutor(1) as thread:
        writing, seen = thread.submit(storage.create, "file", [data]), None
        while seen is None and not (writing.done() and writing.exception()):
            with suppress(FileNotFoundError):
                seen = storage.read("file")
    assert seen == data


def test_ranges_are_cut_only_by_the_end_of_the_file(storage):
    storage.create("file", [DIGITS])
    for start in (0, 3, 9, 10, 11, 1 << 40):
        assert storage.read("file", start) == DIGITS[start:]
        for size in (0, 1, 7, 100, 1 << 40):
            assert storage.read("file", start, size) == DIGITS[start : start + size], (start, size)


def test_read_into_fills_in_order_and_leaves_the_rest(storage):
    storage.create("file", [DIGITS])
    targets = [bytearray(b"..."), bytearray(), bytearray(b"......"), bytearray(b"..")]
    assert storage.read_into("file", 10, list(map(memoryview, targets))) == storage.read_into("file", 0, []) == 0
    assert storage.read_into("file", 2, list(map(memoryview, targets))) == 8
    assert targets == [b"234", b"", b"56789.", b".."]


def test_a_missing_file(storage):
    storage.create("folder/file", [DIGITS])
    for call in (
        lambda: storage.read("none"),
        lambda: storage.read("none", 5, 0),
        lambda: storage.read("no/such/file", 5, 5),
        lambda: storage.read_into("none", 0, [memoryview(bytearray(1))]),
        lambda: storage.open("none"),
        lambda: storage.stat("none"),
        lambda: storage.stat("folder"),
        lambda: storage.stat(""),
    ):
        with pytest.raises(FileNotFoundError):
            call()


def test_a_listing_has_one_level(storage):
    for name in ("top", "packs/1", "packs/2", "packs/deep/3", "packs2/4"):
        storage.create(name, [b"x"])
    locate(storage.url + "2").create("neighbour", [b"x"])
    assert sorted(storage.list()) == ["packs/", "packs2/", "top"]
    assert sorted(storage.list("packs")) == sorted(storage.list("packs/")) == ["1", "2", "deep/"]
    assert storage.list("pack") == []


@pytest.mark.parametrize("name", ["a b", "é 学", "x[1]@best", "50%25", "a+b=c&d", "why?#", "~<'>"])
def test_names_are_kept_as_they_are(storage, name):
    inner = locate(f"{storage.url}/{name}")
    inner.create(name, [DIGITS])
    assert storage.list() == [name + "/"]
    assert storage.list(name) == inner.list() == [name]
    assert storage.read(f"{name}/{name}") == DIGITS
    inner.delete(name)
    assert inner.list() == []


@pytest.mark.parametrize("durable", [True, False])
def test_a_deleted_name_is_free(storage, durable):
    storage.create("file", [b"old"])
    storage.delete("file", durable=durable)
    storage.delete("file", durable=durable)
    assert storage.list() == []
    storage.create("file", [b"new"])
    assert storage.read("file") == b"new"


def test_stat_gives_the_size_and_seconds_since_the_epoch(storage):
    before = time.time()
    storage.create("file", [DIGITS])
    size, written = storage.stat("file")
    assert size == 10
    assert before - 2 <= written <= time.time() + 2  # the store shares this host's clock


def test_open_gives_a_seekable_file(storage):
    data, packed = noise(3 << 20), io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("big", data)
        archive.writestr("small", DIGITS)
    storage.create("file.zip", [packed.getvalue()])
    with storage.open("file.zip") as file:
        assert zipfile.ZipFile(file).read("small") == DIGITS
        assert zipfile.ZipFile(file).read("big") == data
        assert file.seek(-4, os.SEEK_END) == len(packed.getvalue()) - 4
        assert file.read(100) == packed.getvalue()[-4:]
        file.seek(1)
        assert file.read() == packed.getvalue()[1:]


def test_it_pickles_as_its_url(storage):
    storage.create("file", [DIGITS])
    assert len(pickle.dumps(storage)) < len(storage.url) + 80
    assert pickle.loads(pickle.dumps(storage)).read("file") == DIGITS
    assert storage.url in repr(storage)


def test_watching_wakes_for_a_new_file(storage):
    wait = storage.watch("commits")
    creator = threading.Timer(0.05, storage.create, ["commits/1", [b"x"]])
    creator.start()
    while "1" not in storage.list("commits"):
        wait(10_000)  # far beyond the suite's timeout
    creator.join()
    assert storage.list("commits") == ["1"]


def test_ranges_of_names(storage):
    names = [f"{number:03}.x" for number in range(120)]
    for name in [*(f"a/{name}" for name in names), "a0/005.x", "b"]:
        storage.create(name, [], durable=False)
    assert storage.list_within("a", [("005", "007"), ("118", ":")]) == {"005.x", "006.x", "118.x", "119.x"}
    assert storage.list_within("a", [("000.x", "119.x")]) == set(names[1:-1])
    assert storage.list_within("absent", [("0", ":")]) == set()
