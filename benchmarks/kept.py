"""Saves and followers on a run that keeps 10,000 checkpoints, against one that keeps 1,000."""

import os
import shutil
import statistics
from contextlib import ExitStack, contextmanager

import msgspec
import numpy as np

import rlstash
from common import Row, milliseconds
from rlstash import Keep
from rlstash.storage import Folder
from rlstash.store.format import encode, encode_manifest, read_body
from rlstash.store.history import History, control_file, stem

FEW, MANY = 1000, 10_000
ROUNDS, CALLS = 3, 50  # a round's mean counts, so that work which is done only now and then counts too


def state_at(step):
    return {"weights": np.random.default_rng(step).random(2000)}


def write_run(path, count, **head_fields):
    """Steps 10, 20 and so on, each with a pack and a late score. They are copies of one save, which is far quicker."""
    with rlstash.Run(path, global_rng=False) as run:
        run.save(10, state_at(0))
    history = History(Folder(str(path)))
    [first] = history.current
    head, body = history.head(first), read_body(history.storage, first.name)
    head = msgspec.structs.replace(head, **head_fields)
    [pack] = body.contents.packs
    for number in range(1, count + 1):
        id = 1, number
        (path / control_file(id, "score", 1).name).write_bytes(encode({"return": float(number * 37 % 1009)}))
        if number > 1:
            name = f"packs/{stem(id)}-{pack.number}.pack"
            os.link(path / pack.name, path / name)
            body.contents.packs = [msgspec.structs.replace(pack, name=name)]
            head = msgspec.structs.replace(head, id=id, step=10 * number, previous=head.id, packs=[name])
            (path / control_file(id, "manifest", head.step).name).write_bytes(b"".join(encode_manifest(head, body)))


@contextmanager
def saving(path, count, keep):
    with rlstash.Run(path, keep=keep, global_rng=False) as run:
        steps = iter(range(10 * count + 1, 10**9))

        def save():
            step = next(steps)
            run.save(step, state_at(step))
            run.flush()
            return step

        yield save


def saves(keep, scored=False):
    @contextmanager
    def case(path, count):
        with saving(path, count, keep(count)) as save, ExitStack() as stack:
            follower = scored and stack.enter_context(rlstash.follow(path, name="eval", after=10 * count))

            def call():
                time = milliseconds(save)
                if follower:
                    checkpoint = follower.poll()
                    checkpoint.record({"return": checkpoint.step * 37 % 1009})
                return time

            yield call

    return case


def follows(name, at_the_tip, scoring):
    @contextmanager
    def case(path, count):
        after = 10 * count if at_the_tip else None
        with saving(path, count, None) as save, rlstash.follow(path, name=name, after=after) as follower:

            def take():
                checkpoint = next(follower)
                if scoring:
                    checkpoint.record({"return": 1})

            def call():
                if at_the_tip:
                    save()
                return milliseconds(take)

            yield call

    return case


@contextmanager
def polls(path, count):
    with rlstash.follow(path) as follower:
        yield lambda: milliseconds(follower.poll)


CASES = {
    "a save under `Keep(last=2, every=10)`": saves(lambda count: Keep(last=2, every=10)),
    "a save under a large `last`, which deletes": saves(lambda count: Keep(last=count)),
    "a save under a larger `last`, which does not": saves(lambda count: Keep(last=2 * count)),
    "a save under a large `best`, with late scores": saves(lambda count: Keep(best=count, by="return"), scored=True),
    "a named follower's next, in a backlog": follows("eval", at_the_tip=False, scoring=False),
    "a named follower's next and its score, in a backlog": follows("eval", at_the_tip=False, scoring=True),
    "a named follower's next, at the tip": follows("eval", at_the_tip=True, scoring=False),
    "a named follower's next and its score, at the tip": follows("eval", at_the_tip=True, scoring=True),
    "an unnamed follower's next": follows(None, at_the_tip=True, scoring=False),
    "a `poll` that finds nothing": polls,
}


def kept(folder, cases=CASES, **head_fields):
    for count in (FEW, MANY):
        write_run(folder / f"{count}", count, **head_fields)
    for figure, case in cases.items():
        times = {FEW: [], MANY: []}
        with ExitStack() as stack:
            calls = {}
            for count in times:
                copy = shutil.copytree(folder / f"{count}", folder / f"copy-{count}", copy_function=os.link)
                stack.callback(shutil.rmtree, copy)
                calls[count] = stack.enter_context(case(copy, count))
                for _ in range(3):  # the start reads the whole run, once
                    calls[count]()
            os.sync()
            for _ in range(ROUNDS):
                few, many = zip(*((calls[FEW](), calls[MANY]()) for _ in range(CALLS)), strict=True)
                times[FEW].append(statistics.mean(few))
                times[MANY].append(statistics.mean(many))
        yield Row(f"10,000 kept: {figure}", "ms", times[MANY], "itself with 1,000", times[FEW], 2)
