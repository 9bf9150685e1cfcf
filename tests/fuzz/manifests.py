"""Fuzz what rlstash reads of its own files: python tests/fuzz/manifests.py SECONDS [libFuzzer's options]

An input's first byte chooses a frame of a small run, a run of three ranks, a pool or a publish, or else a patch. The
rest is its new payload. The checksum is repaired, so that the payload reaches the parsers and the tree decoder. Reading
must then give data or an rlstash error, within the caps on time and memory, and import nothing. It needs atheris;
tests/proof/test_fuzz.py runs it blind, without.
"""

import contextlib
import copy
import datetime
import decimal
import enum
import multiprocessing
import random
import resource
import shutil
import sys
import tempfile
import uuid
import warnings
import zoneinfo
from collections import Counter, defaultdict, deque, namedtuple
from fractions import Fraction
from functools import partial
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import zstandard
from xxhash import xxh3_128_digest

with contextlib.ExitStack() as _stack:
    if __name__ == "__main__":
        import atheris

        sys.path.insert(0, str(Path(__file__).parents[1]))
        _stack.enter_context(atheris.instrument_imports(include=["rlstash"], enable_loader_override=False))
    import rlstash
    from joint_runs import rows_of, write_jointly
    from proof import published
    from rlstash.commands import copying, diff, listing, report
    from rlstash.pool import upkeep
    from rlstash.storage import Folder
    from rlstash.store import format, thin_manifest
    from rlstash.store.collection import gc
    from rlstash.store.history import History
    from rlstash.store.verify import verify
    from rlstash.tree import dropping
    from rlstash.weights.updating import Updater

MEMORY_MB, INPUT_SECONDS = 1024, 20
MAY_IMPORT = ("rlstash", "numpy", "ml_dtypes", "encodings", "tzdata")  # which rlstash names, and no file does
HEAD, FIRST_BODY, SIZES = range(3)  # a manifest's frames; the bodies of further ranks follow
PATCH, UNPACKED_PATCH = -1, -2  # in place of a frame: a patch that the manifest names, with or without its zstd
NUMBERS = [-(2**63), -1, 0, 1, 2, 255, 2**20 + 1, 2**31, 2**40, 2**63 - 1, 2**64 - 1, float("nan"), float("inf")]
OTHERS = [None, True, "", "\0", "../x", "this:s", "|O", "<U999999999", b"", b"\xff", [], {}, ["shared", 0]]

Step = namedtuple("Step", "obs reward")
Phase = enum.Enum("Phase", "WARM TRAIN")


class Buffer:
    def __init__(self):
        self.rows, self.owner = np.arange(3000), self
        self.recent = self.rows[10:20]


def records():
    batch = np.ones((2, 2))
    steps = [Step(batch[index], batch[index]) for index in range(2)]
    return [{"step": step, "more": [Phase.WARM, None, "é", 1j, {(1, 2): 0.5}]} for step in steps * 4]


def state():
    return {
        "arrays": [np.ones((2, 3), "f4").T, np.zeros(2, "i2,f8"), np.array([1, "a"], object), np.int8(3)],
        "buffer": Buffer(),
        "records": records(),
        "long": b"ab" * 10_000,
        "rng": (np.random.default_rng(0), random.Random(0)),
        "kinds": (Step(1, 2.0), Phase.WARM, {1j, 2**70}, deque([1], 4), Counter("a"), defaultdict(list), {(1, 2): 3}),
        "values": [Path("a"), range(3), Fraction(1, 3), decimal.Decimal(1), uuid.UUID(int=1), datetime.date.min],
        "more": [datetime.datetime(2020, 1, 1), bytearray(3), np.dtype("f2"), len],
    }


def joint_state(step, rank, ranks):
    """The last rank's piece of "model" is empty."""
    model, replay = np.arange(12.0).reshape(4, 3), np.arange(3000, dtype="i2").reshape(3, -1)
    return {"model": rows_of(model, rank, ranks), "replay": rows_of(replay, rank, ranks), "own": np.full(3, rank)}


class Target:
    """Three runs and a pool in `folder`, and the payloads of their files."""

    def __init__(self, folder):
        self.run, self.joint, self.pool = Path(folder, "run"), Path(folder, "joint"), Path(folder, "pool")
        self.weights = Path(folder, "weights")
        keep = rlstash.Keep(best=1, by="return", every=2, unscored=1)
        # The real entry lists whichever libraries are imported by now, and the same seed would then give other edits.
        versions = mock.patch("rlstash.run.versions.current", return_value={"python": "3"})
        few_records = mock.patch("rlstash.tree.records.choosing.ENOUGH_ROWS", 8)
        with versions, few_records, rlstash.Run(self.run, keep=keep, config={"rate": 0.1}, global_rng=False) as run:
            run.save(1, state(), metrics={"loss": 1.0})
        with versions:
            write_jointly(self.joint, [1], state=joint_state, keep=rlstash.Keep(drop=["replay"]), global_rng=False)
            self._publish()
        rlstash.open(self.run).record({"return": 1.0})
        rlstash.open(self.run).tag("tag")
        with rlstash.Pool(self.pool) as pool:
            pool.add({"w": np.ones(3)}, name="a", meta={"seed": np.arange(2)})
            pool.record(["a", "learner"], [1, -1], match_id=1)

        [manifest] = self.run.glob("control/*.manifest")
        self.places = [(manifest, FIRST_BODY)] * 8  # the body holds the most, so it is chosen the most
        for pattern in ("*/*.manifest", "*/*.base", "*/*.score", "*/*.tag"):
            self.places += [(file, 0) for file in self.run.glob(pattern)]
        for pattern in ("players", "members/*", "results/*", "packs/*.policy"):
            self.places += [(file, 0) for file in self.pool.glob(pattern)]
        [manifest] = self.joint.glob("control/*.manifest")
        self.places += [(manifest, frame) for frame in (HEAD, SIZES, *[FIRST_BODY, SIZES + 1, SIZES + 2] * 2)]
        [manifest] = self.weights.glob("control/*.manifest")
        self.places += [(manifest, frame) for frame in (HEAD, *[FIRST_BODY] * 4, PATCH, UNPACKED_PATCH)]
        self.seeds = [bytes([index]) + _payload(file, frame) for index, (file, frame) in enumerate(self.places)]
        self.target = state()
        with contextlib.suppress(KeyError):
            zoneinfo.ZoneInfo("nowhere")  # its first search imports parts of the standard library
        for seed in self.seeds:
            assert self.read(seed) == 0, "A sound file must raise nothing."

    def _publish(self):
        """The last has a merged patch and a fresh base. `self.behind` is the copy of an actor from before those."""
        keep = rlstash.Keep(last=1, drop=["frozen"])
        with published.merging_often(), rlstash.Run(self.weights, keep=keep) as run:
            for serial in range(1, 6):
                run.publish(serial, published.weights(serial))
                if serial == 2:
                    (updater := Updater()).update(published.weights(0), rlstash.open(run)._reader, None)
        self.behind = updater._shadows

    def read(self, data):
        """Read with one payload replaced, and return how many calls raised an rlstash error."""
        file, frame = self.places[data[0] % len(self.places)]
        original = file.read_bytes()
        file.write_bytes((_with_patch if frame in (PATCH, UNPACKED_PATCH) else _with_payload)(file, frame, data[1:]))
        calls = {self.run: self._run_calls, self.joint: self._joint_calls, self.pool: self._pool_calls}
        calls[self.weights] = partial(self._weights_calls, is_manifest_sound=frame in (PATCH, UNPACKED_PATCH))
        errors, modules = 0, set(sys.modules)
        try:
            for call in next(calls[folder] for folder in file.parents if folder in calls)():
                try:
                    with warnings.catch_warnings(action="ignore"):
                        call()
                except rlstash.Error:
                    errors += 1
        finally:
            file.write_bytes(original)
        imported = [name for name in sys.modules.keys() - modules if not name.startswith(MAY_IMPORT)]
        assert not imported, imported
        return errors

    def _run_calls(self):
        storage, [checkpoint] = Folder(str(self.run)), rlstash.checkpoints(self.run) or [None]
        yield lambda: (rlstash.open(self.run, "best").metrics, rlstash.open(self.run, "tag").config)
        yield lambda: (verify(History(storage)), gc(storage, dry_run=True))
        if checkpoint:
            yield checkpoint.arrays
            yield lambda: checkpoint.load("buffer/rows")
            yield checkpoint._reader.outline
            yield lambda: checkpoint.restore(copy.deepcopy(self.target))

    def _joint_calls(self):
        storage, source = Folder(str(self.joint)), str(self.joint)
        copy = self.joint.with_name("copy")
        shutil.rmtree(copy, ignore_errors=True)
        for rank in range(3):
            yield lambda rank=rank: rlstash.open(source, rank=rank).load()
            yield lambda rank=rank: listing.describe(source, rank=rank)
        yield lambda: rlstash.open(source, rank=1).restore(joint_state(1, 0, 2))
        yield lambda: verify(History(storage))
        yield lambda: (listing.list_checkpoints(source), report.newest_details(source))
        yield lambda: diff.diff(source, source)
        yield lambda: copying.copy(source, copy)
        yield lambda: thin_manifest.make(history := History(storage), history.current[0], dropping.cut)

    def _weights_calls(self, is_manifest_sound):
        """Only an edit of the manifest can make other weights of them."""
        storage, source = Folder(str(self.weights)), str(self.weights)
        duplicate = self.weights.with_name("copy")
        for folder in duplicate, self.weights / "rlstash-damaged":
            shutil.rmtree(folder, ignore_errors=True)

        def check(weights):
            assert not is_manifest_sound or published.serial_in(weights) == 5

        def update(is_behind):
            updater, target = Updater(), published.weights(0)
            if is_behind:
                updater._shadows = copy.deepcopy(self.behind)
            updater.update(target, rlstash.open(source)._reader, None)
            check(target)

        yield lambda: check(rlstash.open(source).load())
        yield lambda: update(is_behind=False)
        yield lambda: update(is_behind=True)
        yield lambda: (verify(History(storage)), gc(storage, dry_run=True))
        yield lambda: (listing.describe(source), report.newest_details(source), diff.diff(source, source))
        yield lambda: (copying.copy(source, duplicate), check(rlstash.open(duplicate).load()))
        yield lambda: thin_manifest.make(history := History(storage), history.current[0], dropping.cut)

    def _pool_calls(self):
        pool = rlstash.Pool(self.pool)
        yield lambda: upkeep.verify(pool)
        yield lambda: [(each.meta, rlstash.open(each).config) for each in pool]
        yield lambda: [rlstash.open(each).load() for each in pool]
        yield lambda: (pool.payoffs().mean, pool.sample("pfsp", against="learner", rng=0))


def _payloads(file):
    data, payloads = file.read_bytes(), []
    while data:
        size = format._frame_size(data)
        payload, data = format._payload(data[:size], ""), data[size:]
        if len(payloads) not in (HEAD, SIZES):
            dictionary = format._dictionary(payloads[FIRST_BODY]) if len(payloads) > SIZES else None
            payload = zstandard.ZstdDecompressor(dictionary).decompress(payload)
        payloads.append(payload)
    return payloads


def _last_patch(body):
    """Return the newest patch of the chain that has been merged, as the list that the decoded body has for it."""
    links = next(links for _, merged, links, _ in body["contents"]["chains"].values() if merged)
    return links[-1][1]


def _payload(file, frame):
    if frame not in (PATCH, UNPACKED_PATCH):
        return _payloads(file)[frame]
    body = msgspec.msgpack.decode(_payloads(file)[FIRST_BODY])
    _, number, offset, length = _last_patch(body)
    name = next(name for name, _, each in body["contents"]["packs"] if each == number)
    patch = (file.parents[1] / name).read_bytes()[offset : offset + length]
    return patch if frame == PATCH else patch[:2] + zstandard.decompress(patch[2:])


def _with_patch(file, frame, payload):
    """Write the patch as a pack of its own, and return the bytes of a manifest that names it."""
    patch = payload if frame == PATCH else payload[:2] + zstandard.compress(payload[2:])
    name, number = "packs/000001-00000005-99.pack", 99
    (file.parents[1] / name).write_bytes(patch)
    body = msgspec.msgpack.decode(_payloads(file)[FIRST_BODY])
    body["contents"]["packs"].append([name, len(patch), number])
    _last_patch(body)[:] = xxh3_128_digest(patch), number, 0, len(patch)
    return _with_payload(file, FIRST_BODY, msgspec.msgpack.encode(body))


def _with_payload(file, frame, payload):
    """Return the file's bytes with that frame's payload replaced, and all else made to fit."""
    payloads = _payloads(file)
    payloads[frame] = payload
    head, *first = payloads[:SIZES]
    frames = [format._frame(head), *(format._frame(zstandard.compress(body)) for body in first)]
    if further := payloads[SIZES + 1 :]:
        compressor = zstandard.ZstdCompressor(dict_data=format._dictionary(payloads[FIRST_BODY]))
        further = [format._frame(compressor.compress(body)) for body in further]
        frames += [format._frame(payload) if frame == SIZES else format.encode(list(map(len, further))), *further]
    return b"".join(frames)


def edit(data, rng):
    """Change one value of the payload, which stays valid MessagePack. In a patch, replace a few bytes."""
    try:
        places = [([msgspec.msgpack.decode(data[1:])], 0)]
    except msgspec.DecodeError:
        at = rng.randint(1, len(data))
        new = bytes(rng.choice([0, 1, 2, 4, 8, 255, rng.randrange(256)]) for _ in range(rng.choice([0, 1, 1, 1, 3])))
        return data[:at] + new + data[at + rng.choice([len(new), len(new), 1, len(data)]) :]
    for holder, key in places:
        if isinstance(value := holder[key], dict | list):
            places += [(value, inner) for inner in (value if isinstance(value, dict) else range(len(value)))]
    (holder, key), (other, place) = rng.choice(places), rng.choice(places)
    if rng.random() < 0.1 and holder is not places[0][0]:
        del holder[key]
    else:
        fitting = NUMBERS if isinstance(holder[key], int | float) else OTHERS
        holder[key] = copy.deepcopy(rng.choice([rng.choice(fitting), rng.choice(NUMBERS + OTHERS), other[place]]))
    return data[:1] + msgspec.msgpack.encode(places[0][0][0])


def fuzz(folder, seconds, *options):
    def mutate(data, limit, seed):
        with contextlib.suppress(msgspec.MsgspecError, ValueError, TypeError, RecursionError):
            if seed % 4:
                return edit(data, random.Random(seed))[:limit]
        return atheris.Mutate(data, limit)

    target, corpus = Target(folder), Path(folder, "corpus")
    corpus.mkdir()
    for index, seed in enumerate(target.seeds):
        (corpus / str(index)).write_bytes(seed)
    resource.setrlimit(resource.RLIMIT_DATA, (2 * MEMORY_MB << 20,) * 2)  # stops even memory that is never touched
    caps = [f"-max_total_time={int(seconds)}", f"-timeout={INPUT_SECONDS}", f"-rss_limit_mb={MEMORY_MB}"]
    output = ["-verbosity=0", "-print_final_stats=1", f"-artifact_prefix={tempfile.gettempdir()}/"]
    arguments = [sys.argv[0], str(corpus), "-seed=1", "-max_len=16384", *caps, *output, *options]
    atheris.Setup(arguments, lambda data: data and target.read(data), custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:  # libFuzzer ends its process with no cleanup, so it gets its own
        child = multiprocessing.get_context("fork").Process(target=fuzz, args=(scratch, *(sys.argv[1:] or [60])))
        child.start()
        child.join()
    sys.exit(child.exitcode)
