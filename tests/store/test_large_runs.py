"""A large run's history and retention are updated, and not rebuilt. They must agree with a fresh listing."""

import errno
import itertools
import linecache
import math
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import processes
import rlstash
from large_runs import kept_up_by
from proof.disk import SOAK, Disk, mounted
from rlstash import Keep
from rlstash.storage import Folder, inotify
from rlstash.storage.listing import Listing
from rlstash.store.format import Base, Head, encode
from rlstash.store.history import History, control_file
from rlstash.store.pack_use import PackUse
from rlstash.store.retention import Retention

SEEDS = range(200 if SOAK else 2)


def random_keep(rng):
    last, every, mode = rng.randrange(4), rng.choice([None, None, 3]), rng.choice(["max", "min"])
    return Keep(last, every, best=rng.randrange(3), by="return", mode=mode, unscored=rng.randrange(3))


def random_metrics(rng):
    return rng.choice([{}, {"return": math.nan}, {"return": float(rng.randrange(4))}, {"return": rng.random()}])


def add_random_file(path, rng, epoch):
    id = rng.choice([epoch, epoch, rng.randint(1, epoch)]), rng.randint(1, 12)
    kind = rng.choice(["manifest"] * 10 + ["score"] * 4 + ["tag", "hold", "cursor"])
    if kind == "manifest":
        step = id[1] + 10 * id[0] - hash(id) % 5 * (hash(id) % 3 == 0)  # some steps go back
        packs = [f"packs/{rng.randrange(20)}" for _ in range(2)]
        head = Head(id, step, 0.0, random_metrics(rng), None, Base([], None), packs, 0, 0)
        file, data = control_file(id, kind, step), encode(head)
    elif kind == "score":
        file, data = control_file(id, kind, rng.randrange(12)), encode(random_metrics(rng))
    else:
        fields = [rng.randrange(3)] * (kind != "hold") + [rng.randrange(10**9)]
        file, data = control_file(id, kind, *fields), b""
    if not (path / file.name).exists():
        (path / file.name).write_bytes(data[:-1] if rng.random() < 0.1 else data)


def without_replaced(manifests):
    return [
        one for one in manifests if not any(one.id < later.id and later.number <= one.number for later in manifests)
    ]


def plain_reasons(history, age):
    """What docs/runs.md says of `Keep`, worked out from nothing."""
    keep, why, metrics = history.base.keep, {id: set() for id in history.manifests}, {}
    for id, manifest in history.manifests.items():
        try:
            metrics[id] = history.head(manifest).metrics
            metrics[id] = history.metrics(manifest)
        except rlstash.CorruptCheckpoint:
            why[id].add("damaged")
    newest_first = without_replaced([each for each in history.lineage if each.id in metrics])[::-1]
    scores = {each: metrics[each.id].get("return") for each in newest_first}
    sign = -1 if keep.mode == "max" else 1
    ranked = sorted((sign * score, each) for each, score in scores.items() if score is not None and score == score)
    live = {each.key for each in history.files["cursor"] if age(each) < 3600}
    done = [max(each.id for each in history.files["cursor"] if each.key == key) for key in live]
    for reason, files in [
        ("set aside", [each for each in history.manifests.values() if each not in history.lineage]),
        ("newest", newest_first[:1]),
        ("last", newest_first[1 : keep.last]),
        ("every", [each for each in newest_first if keep.every and each.number % keep.every == 0]),
        ("best", [each for _, each in ranked[: keep.best]]),
        ("unscored", [each for each, score in scores.items() if score is None][: keep.unscored]),
        ("tagged", history.files["tag"]),
        ("held", [each for each in history.files["hold"] if age(each) < 600]),
        ("held", [each for each in history.manifests.values() if any(each.id > id for id in done)]),
    ]:
        for each in files:
            why.get(each.id, set()).add(reason)
    return why


@pytest.mark.parametrize("way", ["reports", "full listings"])
@pytest.mark.parametrize("seed", SEEDS)
def test_whatever_files_come_and_go_an_updated_history_is_a_fresh_one(tmp_path, seed, way):
    rng, epoch, control = random.Random(seed), 0, tmp_path / "control"
    control.mkdir()
    history = History(Folder(str(tmp_path)))
    retention, packs = Retention(history), PackUse(history)
    for turn in range(120):
        if turn % 40 == 0:
            epoch += 1
            base = Base([(earlier, rng.randrange(13)) for earlier in range(1, epoch)], random_keep(rng))
            (tmp_path / control_file((epoch, 0), "base").name).write_bytes(encode(base))
        for _ in range(rng.randrange(4)):
            add_random_file(tmp_path, rng, epoch)
        names = sorted(name for name in os.listdir(control) if not name.endswith(".base"))
        for name in rng.sample(names, min(len(names), rng.randrange(2))):
            (control / name).unlink()
        with kept_up_by(way):
            history.refresh()

        fresh = History(history.storage)
        assert all(history.files[kind] == fresh.files[kind] for kind in [*history.files, *fresh.files])
        assert list(history.manifests.items()) == sorted(fresh.manifests.items())
        assert (history.epoch, history.base, history.tags) == (epoch, base, fresh.tags)
        assert (history.lineage, history.current) == (fresh.lineage, without_replaced(fresh.lineage))

        def age(pin, turn=turn):
            return (int(pin.fields[-1]) + turn) % 5 * 1000

        expected = plain_reasons(fresh, age)
        assert retention.unwanted(age) == {id for id, why in expected.items() if not why}
        assert retention.unwanted(lambda pin: math.inf) == {id for id, why in expected.items() if why <= {"held"}}
        assert {id: set(why) for id, why in retention.reasons(history.manifests, age).items()} == expected

        packs.release_gone()
        heads = {each: fresh.head_or_none(each) for each in fresh.manifests.values()}
        assert packs.unreadable == {each for each, head in heads.items() if head is None}
        assert packs.users == Counter(name for head in heads.values() if head for name in head.packs)


@pytest.mark.parametrize("way", ["reports", "full listings"])
def test_ctrl_c_at_any_line_of_a_refresh_loses_no_file(tmp_path, way):
    def interrupt(frame, event, argument):
        # Unlike a signal, a tracer can strike between the end of a `with` block and the release of its lock.
        unlocks = "_lock:" in linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if event == "line" and not unlocks and not next(lines_left):
            raise KeyboardInterrupt
        return interrupt if frame.f_globals["__name__"].startswith("rlstash.") else None

    storage = Folder(str(tmp_path))
    storage.create(control_file((1, 0), "base").name, [encode(Base([], None))])
    (tmp_path / control_file((1, 1), "manifest", 1).name).touch()
    history = History(storage)
    with kept_up_by(way, few=0):
        for line in itertools.count(1):
            history.refresh()
            assert history.current == [control_file((1, line), "manifest", line)]
            assert history.files["manifest"] == history.current
            new = control_file((1, line + 1), "manifest", line + 1)
            (tmp_path / history.current[0].name).rename(tmp_path / new.name)
            lines_left = itertools.count(line, -1)
            with (
                ThreadPoolExecutor(1, initializer=sys.settrace, initargs=[interrupt]) as one,
                suppress(KeyboardInterrupt),
            ):
                one.submit(history.refresh).result()
                break
            history.refresh()
    assert line > 50


def state_at(step):
    """Half of it changes each time, so that checkpoints share packs."""
    return {str(name): np.random.default_rng([name, (step + name) // 2]).random(1500) for name in range(2)}


def what_users_see(path, seed):
    """Train, follow, score, tag and rewind at random. Yield what each follower is given, and what is stored."""
    rng = random.Random(seed)
    keep, step = replace(random_keep(rng), drop=["1"] * (seed % 2)), 0
    run = rlstash.Run(path, keep=keep, global_rng=False)
    followers = [rlstash.follow(path, name=name) for name in (None, "eval")]
    for action in ["save", *rng.choices(["save", "poll", "score", "tag", "restart"], [12, 12, 3, 1, 1], k=70)]:
        if action == "save":
            step += 1
            run.save(step, state_at(step), metrics=random_metrics(rng))
            if rng.random() < 0.2:
                run.save(step, state_at(step + 100))
            run.flush()
        elif action == "poll":
            checkpoint = rng.choice(followers).poll()
            if checkpoint and rng.random() < 0.5:
                checkpoint.record({"return": rng.random()})
            yield checkpoint and (checkpoint.step, repr(checkpoint.metrics))
        elif action == "restart":
            run.close()
            run = rlstash.Run(path, keep=keep, global_rng=False)
            step = rng.choice(rlstash.checkpoints(path)[-1 if keep.drop else -2 :]).step
            run.rewind(step)
        else:
            checkpoint = rng.choice(rlstash.checkpoints(path))
            checkpoint.tag("tag") if action == "tag" else checkpoint.record({"return": rng.random()})
        yield sorted(each.name for each in [*path.glob("control/*.manifest"), *path.glob("packs/*")])
    run.finish()
    yield [[each.step for each in follower] for follower in followers]


@pytest.mark.filterwarnings("ignore:The follower 'eval' has missed", "ignore:.* had already lost")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_large_run_keeps_deletes_and_gives_the_same_at_the_same_moments(tmp_path, seed):
    seen = {}
    for way in ("full listings", "reports", "ranges"):
        with mounted(Disk()), kept_up_by(way, few=0):
            seen[way] = list(what_users_see(tmp_path / way, seed))
    assert seen["reports"] == seen["full listings"]
    assert seen["ranges"] == seen["full listings"]


@contextmanager
def counting():
    """Count reads and full listings. A range is listed apart from the other names, as on a bucket."""
    calls, read, list_ = Counter(), Folder.read, Folder.list

    def counted(name, function):
        return lambda storage, path="", *rest: calls.update([name or path]) or function(storage, path, *rest)

    def list_within(storage, folder, ranges):
        return {name for name in list_(storage, folder) for start, stop in ranges if start < name < stop}

    with mock.patch.multiple(Folder, read=counted("read", read), list=counted(None, list_), list_within=list_within):
        yield calls


local = pytest.mark.skipif(not inotify.is_local(tempfile.gettempdir()), reason="needs a local file system on Linux")
WAYS = [pytest.param("reports", marks=local), "ranges"]


@contextmanager
def large_run(path, way, keep):
    """Yield a function that makes the next save of a run of 60 checkpoints, whose full listings are seldom due."""
    with mounted(Disk()), kept_up_by(way, few=0), rlstash.Run(path, keep=keep, global_rng=False) as run:
        steps = itertools.chain(range(0, 120, 2), itertools.count(120))

        def save():
            step = next(steps)
            run.save(step, state_at(step))
            run.flush()

        for _ in range(60):
            save()
        yield save


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("keep", "deleting"), [(Keep(last=1000), 0), (Keep(last=50), 10), (Keep(every=2), 4)])
def test_a_save_lists_a_large_run_at_most_once_and_only_to_delete(tmp_path, way, keep, deleting):
    with large_run(tmp_path, way, keep) as save, counting() as calls:
        for _ in range(10):
            save()
    assert (calls["control"], calls["packs"]) == (deleting if way == "ranges" else 0, 0)
    assert calls["read"] <= 20


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("name", "after"), [("eval", None), ("eval", 118), (None, 118)])
def test_a_follower_that_scores_never_lists_all_of_a_large_run(tmp_path, way, name, after):
    with large_run(tmp_path, way, None) as save, rlstash.follow(tmp_path, name=name, after=after) as follower:
        with counting() as calls:
            for _ in range(5):
                save()
                checkpoint = follower.poll()
                checkpoint.record({"return": 1})
                assert checkpoint.metrics == {"return": 1}
                rlstash.load_weights(state_at(0), checkpoint)
                follower.poll()
        assert not calls["control"]


@pytest.mark.parametrize("way", WAYS)
def test_a_large_runs_orphans_are_cleared_after_some_saves(tmp_path, way):
    with large_run(tmp_path, way, Keep(last=1000)) as save, kept_up_by(way, few=20):
        names = ["packs/000001-00000003-999.pack", "control/000001-00000003.ab.hold"]
        for name in names:
            (tmp_path / name).touch()
            os.utime(tmp_path / name, (0, 0))
        for _ in range(8):
            save()
        assert [name for name in names if (tmp_path / name).exists()] == []


def _overflow(folder):
    with open("/proc/sys/fs/inotify/max_queued_events") as file:
        limit = int(file.read())
    if limit > 1 << 16:
        pytest.skip("the kernel queues too many reports")
    for _ in range(limit // 4 + 1):
        os.rename(f"{folder}/a", f"{folder}/z")
        os.rename(f"{folder}/z", f"{folder}/a")


def _replace_the_parent(folder):
    folder.parent.rename(folder.parent.with_name("old"))
    folder.mkdir(parents=True)


def _make_anew(folder):
    shutil.rmtree(folder)
    folder.mkdir()


@local
@pytest.mark.parametrize("upset", [_overflow, _replace_the_parent, _make_anew, lambda folder: (folder / "c").mkdir()])
def test_a_mirror_stays_true(tmp_path, upset):
    folder, storage = tmp_path / "run" / "names", Folder(str(tmp_path / "run"))
    storage.create("names/a", [])
    names = {"a"}
    with kept_up_by("reports", few=0):
        kept = Listing(storage, "names", names)
        assert kept.refresh() == {}
        upset(folder)
        (folder / "b").touch()
        assert storage.list_within("names", [("a", "c")]) == {"b"}
        assert names ^ kept.refresh([]).keys() == set(storage.list("names"))


@local
def test_a_forked_child_takes_no_reports_from_its_parent(tmp_path):
    code = """
        from rlstash.storage import Folder
        storage = Folder(sys.argv[1])
        mirror = storage.mirror("")
        mirror.within([])
        storage.create("new", [])
        if not os.fork():
            print(*storage.list_within("", [("a", "z")]), *storage.mirror("").within([("a", "z")]), flush=True)
            os._exit(0)
        os.wait()
        print(*mirror.within([("a", "z")]))
    """
    assert processes.run(code, tmp_path) == ["new new", "new"]


def test_without_reports_the_folder_is_listed(tmp_path, monkeypatch):
    def refuse(path):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(inotify, "Reports", refuse)
    with large_run(tmp_path, "reports", Keep(last=5)), rlstash.follow(tmp_path, name="eval") as follower:
        follower.poll().record({"return": 1})
        assert [each.step for each in iter(follower.poll, None)] == [112, 114, 116, 118]
