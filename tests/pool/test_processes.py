"""Real processes, some of them killed."""

import json
import signal
import time

import numpy as np
import pytest

import rlstash
from rlstash import Pool
from rlstash.pool import upkeep

KILLED = -signal.SIGKILL

SUMMARY = """
def summary(pool):
    rng, table = np.random.default_rng(7), pool.payoffs()
    draws = [pool.sample("pfsp", against="me", rng=rng).name for _ in range(5)]
    names = [member.name for member in pool.members()]
    return json.dumps([names, table.names, table.mean.tolist(), int(table.games.sum()), pool.ratings(), draws])
"""


def test_kill_and_reopen(run):
    program = """
pool = rlstash.Pool(LOCATION)
for name in "cab":
    pool.add({"w": np.ones(3)}, name=name)
for game in range(10):
    pool.record(("me", "abc"[game % 3]), (np.sin(game), -np.sin(game)))
    summary(pool)
pool.flush()
print(summary(pool), flush=True)
die()
"""
    before = run(SUMMARY + program, status=KILLED)
    assert run(SUMMARY + "print(summary(rlstash.Pool(LOCATION)))") == before
    assert (json.loads(before)[0], json.loads(before)[3]) == (list("cab"), 10)


def test_a_process_without_the_training_code(pool, run):
    import torch

    class Net(torch.nn.Linear):
        pass

    nets = {name: Net(2, 2) for name in ("weak", "strong")}
    for name, net in nets.items():
        pool.add(net, name=name)
    pool.fill(lambda members, games: np.array([1, -1]) * (len(members[0].name) - len(members[1].name)), games=1)
    output = run("""
        pool = rlstash.Pool(LOCATION)
        weight = rlstash.open(pool["strong"]).arrays()["weight"].tolist()
        print(json.dumps([[member.name for member in pool.members()], weight, pool.nash(), "torch" in sys.modules]))
    """)
    assert json.loads(output) == [list(nets), nets["strong"].weight.tolist(), [{"weak": 0, "strong": 1}] * 2, False]


def crowd(start, location, size, kills):
    """Writers add and record at once, and some are killed. Each result has a cell of its own."""
    program = """
        pool, me = rlstash.Pool(LOCATION), ARGS[0]
        print(flush=True)
        sys.stdin.readline()
        try:
            pool.add({"w": np.full(9, int(me))}, name="contested", meta={"by": int(me)})
        except ValueError:
            assert pool["contested"].meta["by"] != int(me)
        else:
            assert pool["contested"].meta["by"] == int(me)
        for turn in range(20 if ARGS[1] == "lives" else 10**6):
            if turn % 4 == 0:
                pool.add({"w": np.full(9, turn)}, name=f"{me}/{turn}")
            pool.record((f"by {me}", f"turn {turn}"), (1, -1))
            pool.record(("by all", f"turn {turn}"), (1, -1), match_id=turn)
            pool.flush()
            assert pool.payoffs().games.max() == 1
            print(json.dumps([member.name for member in pool.members()]), flush=True)
    """
    processes = [start(program, me, "dies" if me < kills else "lives", location=location) for me in range(size)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    pool, lines = Pool(location), [[] for _ in processes]
    for me, process in enumerate(processes[:kills]):
        lines[me] = [process.stdout.readline() for _ in range(3 + 2 * me)]
        process.kill()
        upkeep.clear_orphans(pool)
    for me, process in enumerate(processes):
        lines[me] += process.stdout.readlines()
        assert process.wait() == (KILLED if me < kills else 0)

    upkeep.clear_orphans(pool)
    order, table = [member.name for member in pool.members()], pool.payoffs()
    assert len(set(order)) == len(order)
    assert table.games.max() == 1
    for me, printed in enumerate(lines):
        flushed = [json.loads(line) for line in printed if line.endswith("\n")]
        assert all(seen == order[: len(seen)] for seen in flushed)
        for turn in range(len(flushed)):
            assert f"{me}/{turn - turn % 4}" in order
            for row in (f"by {me}", "by all"):
                assert table.games[table.names[0].index(row), table.names[1].index(f"turn {turn}")] == 1
    assert rlstash.open(pool["contested"]).load("w")[0] == pool["contested"].meta["by"]
    assert upkeep.verify(pool) == []
    assert upkeep.clear_orphans(pool, dry_run=True) == []


def test_eight_processes_some_killed(start, folder):
    crowd(start, folder, size=8, kills=3)


def test_a_bucket(start, s3):
    crowd(start, s3, size=3, kills=1)


@pytest.mark.parametrize("last", ["pack", "policy", "entry"])
@pytest.mark.parametrize("landed", [False, True])
def test_a_kill_during_add(pool, run, folder, last, landed):
    program = """
        pool, link, links = rlstash.Pool(LOCATION), os.link, iter(["pack", "policy", "entry"])
        def fatal(*args):
            now = next(links) == ARGS[0]
            if not now or ARGS[1] == "True":
                link(*args)
            if now:
                die()
        os.link = fatal
        pool.add({"w": np.ones(9)}, name="a")
    """
    run(program, last, landed, status=KILLED)
    whole = last == "entry" and landed
    assert len(pool.members()) == whole
    orphans = upkeep.clear_orphans(pool, dry_run=True)
    assert bool(orphans) != whole
    assert all((folder / name).stat().st_size == size for name, size in orphans)
    assert upkeep.clear_orphans(pool) == orphans
    assert len(list(folder.glob("packs/*"))) == 2 * whole
    assert rlstash.open(pool.add({"w": np.ones(9)}, name="a")).load("w").sum() == 9


def test_exit_flushes_and_a_forked_child_writes_only_its_own(run, folder):
    run("""
        import multiprocessing
        from rlstash.pool import outbox

        outbox.FLUSH_SECONDS = 1000
        pool = rlstash.Pool(LOCATION)
        pool.add({}, name="x")
        pool.record(("parent", "x"), (1, -1))
        for records in (False, True):
            if not os.fork():
                if records:
                    pool.record(("fork", pool.sample()), (1, -1))
                sys.exit()
            assert os.wait()[1] == 0
        worker = multiprocessing.get_context("fork").Process(target=pool.record, args=(("worker", "x"), (1, -1)))
        worker.start()
        worker.join()
        assert rlstash.Pool(LOCATION).payoffs().names[0] == ["x", "fork", "worker"]
        pool.record(("parent", "x"), (1, -1))
    """)
    table = Pool(folder).payoffs()
    assert dict(zip(table.names[0], table.games[:, 0], strict=True)) == {"x": 0, "fork": 1, "parent": 2, "worker": 1}


def test_sampling_notices_other_processes(pool, start):
    pool.add({}, name="old")
    pool.sample("pfsp", against="me")
    start("""
        pool = rlstash.Pool(LOCATION)
        pool.add({}, name="new")
        pool.record(("me", "old"), (1, -1))
        sys.stdin.read()
    """)
    deadline, rng = time.monotonic() + 60, np.random.default_rng(0)
    while {pool.sample("pfsp", against="me", rng=rng).name for _ in range(50)} != {"new"}:
        assert time.monotonic() < deadline
        time.sleep(0.05)


FILL = """
    calls = 0
    def play(members, games):
        global calls
        if (calls := calls + 1) == int(ARGS[0]):
            die()
        lead = rlstash.open(members[0]).load("w")[0] - rlstash.open(members[1]).load("w")[0]
        return lead, -lead
    pool = rlstash.Pool(LOCATION)
    print(flush=True)
    sys.stdin.readline()
    pool.fill(play, games=5)
    print(calls)
"""


def test_fill_is_killed_and_run_again_by_two_at_once(pool, start, run):
    for value in range(5):
        pool.add({"w": np.full(3, value)})
    run(FILL, 8, status=KILLED)
    assert pool.payoffs().games.sum() == 7 * 5
    both = [start(FILL, 0) for _ in range(2)]
    for process in both:
        process.stdout.readline()
    for process in both:
        print(file=process.stdin, flush=True)
    assert all(int(process.communicate()[0]) <= 25 - 7 for process in both)
    assert (pool.payoffs().games == 5).all()
    assert np.array_equal(pool.payoffs().mean[0], np.subtract.outer(range(5), range(5)))


def test_a_workers_tasks_share_one_cache(pool, run):
    for value in (1, 2, 3):
        pool.add({"w": np.full(100_000, value)})
    run("""
        import gc, multiprocessing, pickle, shutil
        from concurrent.futures import ProcessPoolExecutor

        def play(members, games):
            gc.collect()
            lead = rlstash.open(members[0]).load("w")[0] - rlstash.open(members[1]).load("w")[0]
            return lead, -lead

        def referee(pool):
            with pool:
                pool.record(("guest", pool.sample()), (1, -1))

        if __name__ == "__main__":
            pool = rlstash.Pool(LOCATION)
            assert len(pickle.dumps(pool.members()[0])) < 1000
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                pool.fill(play, games=1, executor=executor)
                executor.submit(referee, pool).result()
                shutil.rmtree(f"{LOCATION}/packs")
                pool.fill(play, games=2, executor=executor)
    """)
    table = pool.payoffs()
    assert table.games.sum(axis=1).tolist() == [6, 6, 6, 1]
    assert np.array_equal(table.mean[0][:3], np.subtract.outer(range(3), range(3)))


def test_a_workers_tasks_share_the_cache_of_an_opened_member(pool, run):
    pool.add({"w": np.full(100_000, 7)}, name="a")
    run("""
        import gc, multiprocessing, shutil
        from concurrent.futures import ProcessPoolExecutor

        def first_weight(checkpoint):
            gc.collect()
            return checkpoint.load("w")[0]

        if __name__ == "__main__":
            checkpoint = rlstash.open(rlstash.Pool(LOCATION)["a"])
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                assert executor.submit(first_weight, checkpoint).result() == 7
                shutil.rmtree(f"{LOCATION}/packs")
                assert executor.submit(first_weight, checkpoint).result() == 7
    """)


def test_a_result_between_a_flush_and_the_exit_is_kept(run, folder):
    run("""
        from rlstash.pool import outbox

        outbox.FLUSH_SECONDS = 1000
        pool = rlstash.Pool(LOCATION)
        pool.record(("a", "b"), (1, -1))
        pool.flush()
        pool.record(("a", "b"), (1, -1))
    """)
    assert rlstash.Pool(folder).payoffs().games.sum() == 2
