import os
import pickle
import re
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from operator import methodcaller

import pytest

import processes
import rlstash
from rlstash import Keep
from rlstash.storage import Folder
from rlstash.store.collection import gc
from runs import assert_is, blank, files, state_at, steps_of, write


def drain(follower):
    return [checkpoint.step for checkpoint in iter(follower.poll, None)]


def age(location, kind, seconds):
    for path in (location / "control").glob(f"*.{kind}"):
        os.utime(path, (time.time() - seconds,) * 2)


HOLDER = """
    from runs import assert_is
    checkpoint = next(rlstash.follow(sys.argv[1]))
    print("holding", checkpoint.step)
    input()
    assert_is(checkpoint.load(), 1)
"""


def test_a_follower_of_a_folder_of_runs_warns_and_waits_for_a_run_there(tmp_path):
    write(tmp_path / "ppo" / "seed1", [1])
    with pytest.warns(rlstash.StashWarning, match="holds runs.*Name one, as in .*ppo/seed1"):
        follower = rlstash.follow(tmp_path)
    with follower:
        assert follower.poll() is None
        write(tmp_path, [2])
        assert drain(follower) == [2]
    with warnings.catch_warnings(action="error"):
        rlstash.follow(tmp_path).close()
        rlstash.follow(tmp_path / "not-yet").close()


def test_a_hold_protects_until_its_last_follower_leaves(tmp_path):
    write(tmp_path, [1])
    followers = [processes.start(HOLDER, tmp_path) for _ in range(2)]
    for follower in followers:
        processes.expect(follower, "holding 1")
    for follower, steps, kept in zip(followers, ([2, 3, 4, 5], [6]), ([1, 5], [6]), strict=True):
        print(file=follower.stdin, flush=True)
        processes.finish(follower)
        write(tmp_path, steps, keep=Keep(last=1))
        assert steps_of(tmp_path) == kept


def test_a_killed_followers_hold_lapses(tmp_path):
    write(tmp_path, [1])
    with processes.start(HOLDER, tmp_path) as follower:
        processes.expect(follower, "holding 1")
        follower.kill()
    write(tmp_path, [2], keep=Keep(last=1))
    assert steps_of(tmp_path) == [1, 2]
    age(tmp_path, "hold", 700)
    write(tmp_path, [3], keep=Keep(last=1))
    assert steps_of(tmp_path) == [3]
    assert not [name for name in files(tmp_path) if name.endswith(".hold")]


@pytest.mark.parametrize("name", [None, "eval"])
def test_a_living_follower_renews(tmp_path, monkeypatch, name):
    monkeypatch.setattr("rlstash.store.pins.RENEW_SECONDS", 0.01)
    write(tmp_path, [1])
    with rlstash.follow(tmp_path, name=name) as follower:
        follower.poll()
        old = {each for each in os.listdir(tmp_path / "control") if each.endswith(("hold", "cursor"))}
        while old & set(os.listdir(tmp_path / "control")):
            time.sleep(0.01)
        write(tmp_path, [2], keep=Keep(last=1))
        assert steps_of(tmp_path) == [1, 2]


def test_what_a_rewind_sets_aside_stays_while_a_named_follower_reads_it(tmp_path):
    write(tmp_path, [1, 2])
    follower = rlstash.follow(tmp_path, name="eval", after=1)
    checkpoint = follower.poll()
    with rlstash.Run(tmp_path) as run:
        run.rewind(1)
    assert not gc(Folder(str(tmp_path)), set_aside=True).manifests
    assert_is(checkpoint.load(), 2)
    assert follower.poll() is None
    assert [each.number for each in gc(Folder(str(tmp_path)), set_aside=True).manifests] == [2]


def miss_in_listings(monkeypatch, pattern):
    """The next listing misses the names that match. As on NFS, it is repeated until this host writes."""
    list_, create, state = Folder.list, Folder.create, {"listed": False, "stale": True}

    def listing(storage, folder=""):
        state["listed"] |= folder == "control"
        return [name for name in list_(storage, folder) if not (state["stale"] and re.search(pattern, name))]

    def creating(*args, **options):
        state["stale"] &= not state["listed"]
        return create(*args, **options)

    monkeypatch.setattr(Folder, "list", listing)
    monkeypatch.setattr(Folder, "create", creating)


@pytest.mark.parametrize("missed", [2, 3])
def test_a_cached_listing_makes_no_gap_and_no_early_end(tmp_path, monkeypatch, missed):
    with rlstash.Run(tmp_path) as run:
        run.save(1, {})
        run.flush()
        follower = rlstash.follow(tmp_path, name="eval")
        assert follower.poll().step == 1
        for step in range(2, 4):
            run.save(step, {})
        run.finish()
    if missed == 3:
        assert follower.poll().step == 2
    miss_in_listings(monkeypatch, rf"\.{missed}\.manifest")
    assert [each.step for each in follower] == list(range(missed, 4))


def test_polling_a_finished_run_writes_nothing_more(tmp_path):
    with rlstash.Run(tmp_path) as run:
        run.save(1, {})
        run.finish()
    follower = rlstash.follow(tmp_path, name="eval")
    assert drain(follower) == [1]
    before = files(tmp_path)
    assert (follower.poll(), files(tmp_path)) == (None, before)


@pytest.mark.parametrize("name", [None, "eval"])
def test_a_listing_that_misses_a_takeover_gives_nothing_that_it_set_aside(tmp_path, monkeypatch, name):
    write(tmp_path, [1])
    follower = rlstash.follow(tmp_path, name=name)
    assert follower.poll().step == 1
    write(tmp_path, [2])
    with rlstash.Run(tmp_path) as run:
        run.rewind(1)
        run.save(3, {})
    miss_in_listings(monkeypatch, "^00000[34]-")
    assert drain(follower) == [3]


def test_a_hold_stays_when_the_next_checkpoint_turns_out_to_be_set_aside(tmp_path, monkeypatch):
    write(tmp_path, [1])
    follower = rlstash.follow(tmp_path)
    held = follower.poll()
    write(tmp_path, [2])
    with rlstash.Run(tmp_path) as run:
        run.rewind(1)
    miss_in_listings(monkeypatch, "^00000[34]-")
    assert follower.poll() is None
    write(tmp_path, [3], keep=Keep(last=1))
    assert_is(held.load(), 1)
    assert [path.name[:15] for path in tmp_path.glob("control/*.hold")] == ["000001-00000001"]


def test_a_gap_before_a_killed_collectors_marker_is_passed(tmp_path):
    write(tmp_path, [1])
    follower = rlstash.follow(tmp_path, name="eval")
    assert drain(follower) == [1]
    write(tmp_path, [2, 3])
    (tmp_path / "control" / "000002-00000001.2.manifest").unlink()
    (tmp_path / "control" / "000002-00000002.00.doom").touch()
    with pytest.warns(rlstash.StashWarning, match="has missed") as warned:
        assert drain(follower) == [3]
    assert len(warned) == 1


def test_a_writer_paused_between_two_files_shows_nothing_and_then_the_step_once(tmp_path):
    code = """
        from runs import state_at
        def link(source, target, link=os.link):
            if target.endswith(".manifest"):
                print("paused")
                input()
            link(source, target)
        os.link = link
        with rlstash.Run(sys.argv[1]) as run:
            run.save(1, state_at(1))
            run.finish()
    """
    follower = rlstash.follow(tmp_path / "run")
    with processes.start(code, tmp_path / "run") as writer:
        processes.expect(writer, "paused")
        assert follower.poll() is None
        print(file=writer.stdin, flush=True)
        assert [each.load("step") for each in follower] == [1]


EVALUATOR = """
    def score(checkpoint):
        print(checkpoint.step)
        if checkpoint.step == int(sys.argv[2]):
            input()
        return {"eval": -abs(checkpoint.load("step") - 4)}
    rlstash.evaluate(sys.argv[1], score)
"""


def test_a_slow_evaluator_is_killed_and_still_scores_everything(tmp_path):
    run = rlstash.Run(tmp_path, keep=Keep(last=1, best=1, by="eval"))
    run.save(1, state_at(1))
    with processes.start(EVALUATOR, tmp_path, 3) as evaluator:
        processes.expect(evaluator, "1")
        for step in range(2, 6):
            run.save(step, state_at(step))
        processes.expect(evaluator, "2")
        processes.expect(evaluator, "3")
        evaluator.kill()
    for step in range(6, 9):
        run.save(step, state_at(step))
    run.finish()
    assert processes.run(EVALUATOR, tmp_path, -1) == ["3", "4", "5", "6", "7", "8"]
    run.save(9, state_at(9))
    assert steps_of(run) == [4, 9]
    assert_is(rlstash.open(run, "best").load(), 4)


def test_unnamed_skips_to_the_newest_and_named_gets_all(tmp_path):
    unnamed, named = rlstash.follow(tmp_path / "run"), rlstash.follow(tmp_path / "run", name="a/ü")
    write(tmp_path / "run", [1, 2, 3], keep=Keep(last=1))
    assert (drain(unnamed), drain(named)) == ([3], [1, 2, 3])
    assert drain(rlstash.follow(tmp_path / "run", name="a/ü")) == []
    assert drain(rlstash.follow(tmp_path / "run", name="A/ü", after=1)) == [2, 3]
    assert drain(rlstash.follow(tmp_path / "run", after=3)) == []


@pytest.mark.parametrize("name", [None, "eval"])
def test_across_a_restart_a_replacement_and_a_rewind(tmp_path, name):
    follower = rlstash.follow(tmp_path, name=name)
    with warnings.catch_warnings(action="error"):
        write(tmp_path, [1])
        assert drain(follower) == [1]
        with rlstash.Run(tmp_path) as run:
            run.resume(blank())
            assert drain(follower) == []
            for step, content in ((2, 2), (2, 20), (3, 3)):
                run.save(step, state_at(content))
                run.flush()
                assert follower.poll().load("step") == content
            run.rewind(1)
            assert drain(follower) == []
            run.save(2, state_at(200))
            run.finish()
        assert [each.load("step") for each in follower] == [200]


def test_a_backlog_lapses_after_an_hour_and_the_gap_warns(tmp_path):
    write(tmp_path, [1])
    assert drain(rlstash.follow(tmp_path, name="eval")) == [1]
    age(tmp_path, "cursor", 3000)
    write(tmp_path, [2, 3], keep=Keep(last=1))
    assert steps_of(tmp_path) == [2, 3]
    age(tmp_path, "cursor", 3700)
    write(tmp_path, [4], keep=Keep(last=1))
    with pytest.warns(rlstash.StashWarning, match="missed checkpoints .* before step 4"):
        assert drain(rlstash.follow(tmp_path, name="eval")) == [4]
    with warnings.catch_warnings(action="error"):
        assert drain(rlstash.follow(tmp_path, name="new")) == [4]


def test_it_waits_for_a_run_and_gives_up_after_the_timeout(tmp_path):
    assert list(rlstash.follow(tmp_path / "run", timeout=0.05)) == []
    assert not (tmp_path / "run").exists()
    threading.Timer(0.1, write, (tmp_path / "run", [1])).start()
    assert next(rlstash.follow(tmp_path / "run")).step == 1


@pytest.mark.parametrize("name", [None, "eval"])
def test_without_write_access_it_works_with_no_hold(tmp_path, monkeypatch, name):
    def refuse(*args, **options):
        raise rlstash.StorageError("Read-only file system")

    write(tmp_path, [1])
    monkeypatch.setattr(Folder, "create", refuse)
    with pytest.warns(rlstash.StashWarning, match="cannot protect"):
        assert [each.load("step") for each in rlstash.follow(tmp_path, name=name, timeout=0)] == [1]


def finished_run(location, steps):
    write(location, steps)
    rlstash.Run(location).finish()


def test_evaluate_in_other_processes(tmp_path):
    with rlstash.Run(tmp_path) as run:
        for step in range(4):
            run.save(step, {"scores": {"eval": step * 2}})
        run.finish()
    with ProcessPoolExecutor(2, get_context("spawn")) as executor:
        rlstash.evaluate(tmp_path, methodcaller("load", "scores"), executor=executor)
    assert [each.metrics["eval"] for each in rlstash.checkpoints(tmp_path)] == [0, 2, 4, 6]


@pytest.mark.parametrize("parallel", [False, True])
def test_a_failed_score_is_raised_and_retried(tmp_path, parallel):
    finished_run(tmp_path, [1, 2, 3])

    def score(each):
        if each.step == 2:  # else step 1 might be cut short
            processes.eventually(lambda: "eval" in rlstash.open(tmp_path, 1).metrics)
        return {"eval": 1 / (each.step - 2)}

    with ThreadPoolExecutor(3) as pool:
        executor = pool if parallel else None
        with pytest.raises(ZeroDivisionError):
            rlstash.evaluate(tmp_path, score, executor=executor)
        rlstash.evaluate(tmp_path, lambda each: {"again": 1}, executor=executor)
    assert ["again" in each.metrics for each in rlstash.checkpoints(tmp_path)][1:] == [True, True]
    assert rlstash.open(tmp_path, 1).metrics["eval"] == -1


def test_scores_run_at_the_same_time(tmp_path):
    finished_run(tmp_path, [1, 2, 3])
    barrier = threading.Barrier(3, timeout=60)
    with ThreadPoolExecutor(3) as executor:
        rlstash.evaluate(tmp_path, lambda each: {"eval": barrier.wait()}, executor=executor)
    assert sorted(each.metrics["eval"] for each in rlstash.checkpoints(tmp_path)) == [0, 1, 2]


def test_a_damaged_checkpoint_does_not_block_the_evaluator(tmp_path):
    from runs import flip, place_of

    finished_run(tmp_path, [1, 2, 3])
    flip(*place_of(tmp_path, 2, "weights"))
    with pytest.warns(rlstash.DamageWarning, match="Step 2 cannot be scored"):
        rlstash.evaluate(tmp_path, lambda each: {"eval": each.load()["step"]})
    assert [each.metrics.get("eval") for each in rlstash.checkpoints(tmp_path)] == [1, None, 3]


@pytest.mark.parametrize("name", [None, "eval"])
def test_a_trax_folder_never_yields_a_half_written_file(tmp_path, name):
    whole = pickle.dumps((([state_at(1)["weights"]], (), {}), (), 10))
    follower = rlstash.follow(tmp_path, name=name)
    for size in (0, 1, len(whole) // 2, len(whole) - 1):
        (tmp_path / "model-000001.pkl").write_bytes(whole[:size])
        assert follower.poll() is None
    (tmp_path / "model-000001.pkl").write_bytes(whole)
    assert drain(follower) == [1]
    (tmp_path / "model-000002.pkl").write_bytes(whole)
    assert drain(rlstash.follow(tmp_path, name=name)) == [2]


def test_a_dopamine_folder_waits_for_the_sentinel(tmp_path):
    follower = rlstash.follow(tmp_path)
    (tmp_path / "ckpt.0").write_bytes(pickle.dumps({"current_iteration": 0, "training_steps": 5}))
    assert follower.poll() is None
    (tmp_path / "sentinel_checkpoint_complete.0").write_text("done")
    assert drain(follower) == [0]


def test_a_named_follower_that_starts_first_leaves_the_location_empty_and_misses_nothing(tmp_path):
    follower = rlstash.follow(tmp_path, name="eval")
    assert follower.poll() is None
    assert rlstash.checkpoints(tmp_path) == []
    with pytest.raises(rlstash.CheckpointNotFound):
        rlstash.open(tmp_path)
    write(tmp_path, [1, 2, 3], keep=Keep(last=1))
    assert drain(follower) == [1, 2, 3]


def test_wrong_arguments(tmp_path):
    write(tmp_path / "run", [1])
    with pytest.raises(ValueError, match="after="):
        rlstash.follow(f"{tmp_path}/run@1")
    assert rlstash.follow(f"{tmp_path}/run@seed-2").poll() is None  # a run that is yet to start
    with pytest.raises(TypeError, match="executor"):
        rlstash.evaluate(tmp_path / "run", dict, executor=4)
    with pytest.raises(TypeError, match="dict of names"):
        rlstash.evaluate(tmp_path / "run", lambda checkpoint: 1.0)


def test_a_scorer_that_fails_on_another_checkpoint_is_not_skipped(tmp_path):
    write(tmp_path / "run", [1])
    write(tmp_path / "run@1 opponent", [1])  # its errors begin as those of "run@1" do
    opponent = rlstash.open(tmp_path / "run@1 opponent")
    for pack in (tmp_path / "run@1 opponent" / "packs").iterdir():
        pack.unlink()
    with pytest.raises(rlstash.CorruptCheckpoint, match="opponent"):
        rlstash.evaluate(tmp_path / "run", lambda checkpoint: opponent.load(), timeout=0)
