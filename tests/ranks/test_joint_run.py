"""`Run(ranks=)` in real processes with no framework: one commit, stored once, and errors on every rank."""

import itertools
import multiprocessing
import os
import random
import signal
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import rlstash
from jobs import Died, forked
from rlstash.ranks import joint_team, link
from rlstash.run import signals
from rlstash.storage import Folder, locate
from rlstash.store import staging
from rlstash.store.history import History, rank_of_pack
from rlstash.store.stored import StoredCheckpoint

MB = 1 << 20
FORK = multiprocessing.get_context("fork")


def noise(seed, size):
    return np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8)


def fresh(rank, size=MB):
    return {"weights": noise(99, size), "replay": noise(rank, size), "rng": np.random.default_rng(rank), "sum": 0.0}


def train(state, step):
    state["weights"] += 1
    state["replay"][step * 100 : step * 100 + 100] = state["rng"].integers(256, size=100)
    state["sum"] += random.random()


def summary(state):
    return int(state["weights"].sum()), int(state["replay"].sum()), state["rng"].random(), state["sum"]


def training(group, location, stop, at=None, size=MB, **options):
    """Return the first step, and how the state ends. `at(rank, step)` runs in each step."""
    random.seed(group.rank)
    state, steps = fresh(group.rank, size), []
    for step in rlstash.Run(location, ranks=group, **options).steps(state, stop, every=2):
        train(state, step)
        steps.append(step)
        if at:
            at(group.rank, step)
    return steps[0], summary(state)


def steps_of(location):
    return [each.step for each in rlstash.checkpoints(location)]


def stored(location, rank=0, index=-1):
    history = History(locate(location))
    return StoredCheckpoint(history.storage, history.current[index], history, rank)


def disk(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def error_of(work):
    try:
        work()
    except Exception as error:
        return error
    return None


@pytest.mark.parametrize("ranks", [2, 3])
def test_each_rank_goes_on_with_its_own_state(tmp_path, ranks):
    location = tmp_path / "run"
    unbroken = forked(training, ranks, tmp_path / "unbroken", 9)
    assert len({end for _, end in unbroken}) == ranks
    forked(training, ranks, location, 4)
    assert forked(training, ranks, location, 9) == [(4, end) for _, end in unbroken]


@pytest.mark.parametrize("size", [MB, 6 * MB], ids=["copied whole", "staged"])
def test_what_is_equal_is_stored_once_and_saves_stay_incremental(tmp_path, size):
    forked(training, 3, tmp_path, 7, None, size)
    forked(training, 3, tmp_path, 11, None, size)
    # The third frees the pack that rank 0's first weights share with its replay.
    first, second, _, *later = (stored(tmp_path, index=index).head.new_bytes for index in range(6))
    assert 4 * size <= first < 4.05 * size
    assert size < min(second, *later) <= max(second, *later) < 1.5 * size  # the first after the resume too
    assert {rank_of_pack(name) for name in stored(tmp_path).head.packs} == {0, 1, 2}


def test_a_state_larger_than_staging_is_stored_once(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "SLAB_BYTES", 2 * MB)
    monkeypatch.setattr(staging, "MAX_SLABS", 2)
    ends = forked(training, 2, tmp_path / "run", 1, None, 12 * MB)
    assert disk(tmp_path / "run") < 37 * MB
    assert forked(training, 2, tmp_path / "run", 3, None, 12 * MB) == [
        (1, end) for _, end in forked(training, 2, tmp_path / "unbroken", 3, None, 12 * MB)
    ]
    assert ends[0] != ends[1]


def test_a_lent_chunk_outlives_its_twins_copy(tmp_path):
    def work(group):
        state = {"table": noise(0, 20 * MB)}
        with rlstash.Run(tmp_path, ranks=group, keep=rlstash.Keep(last=1)) as run:
            for step in range(4):
                if step and group.rank == 0:
                    state["table"] += 1
                run.save(step, state)
        with rlstash.Run(tmp_path, ranks=group) as run:
            return np.array_equal(run.resume({"table": None})[0]["table"], state["table"])

    assert forked(work, 2) == [True, True]
    assert disk(tmp_path) < 41 * MB


def test_a_rank_writes_its_own_copy_of_what_its_twin_no_longer_has(tmp_path):
    def work(group):
        state = {"table": noise(0, 6 * MB)}
        with rlstash.Run(tmp_path, ranks=group, keep=rlstash.Keep(last=1)) as run:
            for step in range(5):
                if step >= 2 and group.rank == 0:
                    state["table"] = noise(step, 6 * MB)
                run.save(step, state)

    forked(work, 2)
    assert {rank_of_pack(pack.name) for pack in stored(tmp_path, 1).body.contents.packs} == {1}  # which it checks
    assert np.array_equal(rlstash.open(tmp_path, rank=1).load("table"), noise(0, 6 * MB))


def test_a_refused_save_does_not_end_the_sharing(tmp_path):
    def work(group):
        with rlstash.Run(tmp_path, ranks=group, keep=rlstash.Keep(last=1)) as run:
            for step in range(5):
                more = (each for each in "a") if (step, group.rank) == (2, 0) else None
                with suppress(rlstash.UnsupportedState):
                    run.save(step, {"frozen": noise(0, 20 * MB), "more": more})
                    run.flush()

    forked(work, 2)
    assert disk(tmp_path) < 21 * MB


def test_a_resume_reads_only_its_own_and_the_shared_bytes(tmp_path):
    def work(group):
        sizes = []
        read_into = Folder.read_into
        Folder.read_into = lambda *args: sizes.append(read_into(*args)) or sizes[-1]
        rlstash.Run(tmp_path, ranks=group).resume(fresh(group.rank))
        return sum(sizes)

    forked(training, 4, tmp_path, 1)
    assert all(2 * MB <= size < 2.1 * MB for size in forked(work, 4))


def test_a_save_does_not_wait_for_the_other_ranks(tmp_path):
    has_saved = [FORK.Event(), FORK.Event()]

    def work(group):
        with rlstash.Run(tmp_path, ranks=group) as run:
            for first in (0, 1):
                if group.rank != first:
                    assert has_saved[first].wait(100)
                    assert len(steps_of(tmp_path)) == first
                run.save(first, fresh(group.rank, 6 * MB))
                if group.rank == first:
                    has_saved[first].set()
                run.flush()

    forked(work, 2)
    assert steps_of(tmp_path) == [0, 1]


def test_metrics_are_means_over_all_ranks(tmp_path):
    def work(group):
        with rlstash.Run(tmp_path, ranks=group) as run:
            for value in [[1, 3], [8], []][group.rank]:
                run.record({"return": value})
            run.save(0, {}, metrics={"rate": 0.1, "loss": group.rank} | ({"own": 7} if group.rank == 2 else {}))

    forked(work, 3)
    assert rlstash.open(tmp_path).metrics == {"return": 4, "rate": 0.1, "loss": 1, "own": 7}


def test_a_step_that_is_saved_again_keeps_its_means(tmp_path):
    def work(group):
        run, left = rlstash.Run(tmp_path, ranks=group), [1]
        for _ in run.loop(lambda: bool(left), every=1):
            left.pop()
            for value in [[1, 1, 1], [9]][group.rank]:
                run.record({"return": value})

    forked(work, 2)
    assert rlstash.open(tmp_path).metrics == {"return": 3}


def test_a_rewind_takes_all_ranks_back(tmp_path):
    def work(group):
        with rlstash.Run(tmp_path, ranks=group) as run:
            for step in range(3):
                run.save(step, {"x": np.full(9000, 10 * step + group.rank)})
            with pytest.raises(rlstash.CheckpointNotFound, match="no step 7"):
                run.rewind(7 if group.rank else 1)
            with pytest.raises(rlstash.Error, match="rank 0 came to rewind to step 0, rank 1 came to rewind to step 1"):
                run.rewind(group.rank)
            run.rewind(1)
            state, start = run.resume({"x": None})
            run.save(start, state)
            return start, state["x"][0]

    assert forked(work, 2) == [(2, 10), (2, 11)]
    assert steps_of(tmp_path) == [0, 1, 2]
    assert rlstash.open(tmp_path).load("x")[0] == 10


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_damage_to_one_ranks_pack_takes_all_back(tmp_path, rank):
    def work(group):
        with pytest.warns(rlstash.DamageWarning, match="Resuming from step 2"):
            return training(group, tmp_path / "run", 9)

    forked(training, 3, tmp_path / "run", 5)
    replay = next(blob for blob in stored(tmp_path / "run", rank).body.contents.blobs if blob.path == "replay")
    chunk = replay.chunks[0]
    pack = tmp_path / "run" / stored(tmp_path / "run", rank).body.contents.pack_names()[chunk.pack]
    assert rank_of_pack(f"packs/{pack.name}") == rank
    pack.chmod(0o644)
    pack.write_bytes(pack.read_bytes()[: chunk.offset + 5])
    assert forked(work, 3) == [(3, end) for _, end in forked(training, 3, tmp_path / "unbroken", 9)]


def test_a_variable_that_first_changed_in_the_damaged_checkpoint_is_not_kept(tmp_path):
    def work(group, location, stop):
        table, history, total = np.zeros(5), [], 0
        own = noise(group.rank, MB)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", rlstash.DamageWarning)
            for step in rlstash.Run(location, ranks=group).loop(range(stop), every=2):
                own += 1
                total += table.sum() + len(history)
                if step == 4:
                    table += 1
                    history.append(step)
        return total, table.tolist(), history, int(own.sum())

    forked(work, 2, tmp_path / "run", 5)
    for name in stored(tmp_path / "run").head.packs:
        if "-00000003-" in name and rank_of_pack(name) == 1:
            (tmp_path / "run" / name).unlink()
    assert forked(work, 2, tmp_path / "run", 7) == forked(work, 2, tmp_path / "unbroken", 7)


def test_an_array_that_only_the_damaged_checkpoint_stores_is_named(tmp_path):
    def work(group, location, stop):
        table, own = np.ones(5), noise(group.rank, MB)
        warnings.simplefilter("ignore", rlstash.DamageWarning)
        for step in rlstash.Run(location, ranks=group).loop(range(stop), every=2):
            own += 1
            if step == 4:
                table[0] += 1
        return table.tolist(), int(own.sum())

    forked(work, 2, tmp_path / "run", 5)
    for pack in (tmp_path / "run/packs").glob("*-00000003-*-rank1.pack"):
        pack.unlink()
    first, _ = forked(lambda group: str(error_of(lambda: work(group, tmp_path / "run", 7))), 2)
    assert "A damaged checkpoint has left its values in 'table'. It is set aside now" in first
    assert forked(work, 2, tmp_path / "run", 7) == forked(work, 2, tmp_path / "unbroken", 7)


def test_a_mismatch_on_one_rank_is_not_taken_for_damage_on_another(tmp_path):
    def work(group):
        state = fresh(group.rank) | ({"more": np.random.default_rng()} if group.rank else {})
        return type(error_of(lambda: rlstash.Run(tmp_path, ranks=group).resume(state)))

    forked(training, 2, tmp_path, 3)
    body = stored(tmp_path).body
    replay = next(blob for blob in body.contents.blobs if blob.path == "replay")
    (tmp_path / body.contents.pack_names()[replay.chunks[0].pack]).unlink()
    assert all(issubclass(kind, rlstash.StateMismatch) for kind in forked(work, 2))
    assert steps_of(tmp_path) == [0, 2]


# When to save


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_rank_makes_all_save_one_step_and_end(tmp_path, rank, number):
    lockstep = FORK.Barrier(3)

    def at(own_rank, step):
        lockstep.wait(100)
        if (own_rank, step) == (rank, 3):
            os.kill(os.getpid(), number)

    assert forked(training, 3, tmp_path / "run", 9, at, may_die=True) == [Died(-number)] * 3
    start = steps_of(tmp_path / "run")[-1] + 1
    assert start in (4, 5)  # another rank may have begun the next step
    unbroken = forked(training, 3, tmp_path / "unbroken", 9)
    assert forked(training, 3, tmp_path / "run", 9) == [(start, end) for _, end in unbroken]


def test_a_signal_in_the_last_step_finishes_the_run_and_ends_all(tmp_path):
    def at(rank, step):
        if (rank, step) == (1, 3):
            os.kill(os.getpid(), signal.SIGTERM)

    assert forked(training, 2, tmp_path, 4, at, may_die=True) == [Died(-signal.SIGTERM)] * 2
    assert steps_of(tmp_path) == [0, 2, 3]
    assert History(locate(tmp_path)).finished


def test_a_signal_that_the_script_handles_is_saved_for_each_time(tmp_path):
    lockstep = FORK.Barrier(2)

    def work(group):
        handled = []
        signal.signal(signal.SIGUSR1, lambda *_: handled.append(step))
        for step in rlstash.Run(tmp_path, ranks=group).steps({}, 12):
            lockstep.wait(100)
            if (group.rank, step) in ((0, 2), (1, 7)):
                os.kill(os.getpid(), signal.SIGUSR1)
        return handled

    handled, also_handled = forked(work, 2)
    assert handled == also_handled
    assert [*handled, 11] == steps_of(tmp_path)
    assert len(handled) == 2


def test_a_signal_does_not_wait_for_the_end_of_an_inner_loop(tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "PATIENCE_SECONDS", 0.1)
    lockstep = FORK.Barrier(2)

    def work(group):
        for outer in rlstash.Run(tmp_path / "outer", ranks=group).steps({}, 3, every=1):
            for inner in rlstash.Run(tmp_path / f"inner{outer}", ranks=group).steps({}, 10**12):
                lockstep.wait(100)
                if (group.rank, outer, inner) == (1, 0, 20):
                    os.kill(os.getpid(), signal.SIGTERM)

    assert forked(work, 2, may_die=True) == [Died(-signal.SIGTERM)] * 2
    assert steps_of(tmp_path / "inner0")[-1] >= 20


def test_stop_requested_turns_true_at_one_step_on_ranks_that_are_not_in_lockstep(tmp_path):
    def work(group):
        with rlstash.Run(tmp_path, ranks=group) as run:
            for step in itertools.count():
                if run.stop_requested:
                    run.save(step, {"step": step})
                    return
                if (group.rank, step) == (1, 50):
                    os.kill(os.getpid(), signal.SIGTERM)

    assert forked(work, 3, may_die=True) == [Died(-signal.SIGTERM)] * 3
    (step,) = steps_of(tmp_path)
    assert step > 50


def test_the_clock_makes_all_ranks_save_the_same_steps(tmp_path):
    lockstep = FORK.Barrier(2)
    is_enough = FORK.Value("b", 0)

    def work(group):
        def goes_on():
            lockstep.wait(100)
            if group.rank == 0:
                is_enough.value = len(steps_of(tmp_path)) >= 3
            lockstep.wait(100)
            return not is_enough.value

        count = 0
        for _ in rlstash.Run(tmp_path, ranks=group).loop(goes_on, every_seconds=0.01, skip=["is_enough"]):
            count += 1
        return count

    first, second = forked(work, 2)
    assert first == second == steps_of(tmp_path)[-1] + 1


def test_steps_with_no_save_send_no_message(tmp_path):
    def work(group):
        keys = []
        put = group.mailbox.put
        for step in rlstash.Run(tmp_path, ranks=group).steps({}, 1000, every_seconds=3600):
            group.mailbox.put = put if step == 999 else lambda key, value: keys.append(key) or put(key, value)
        return keys

    assert forked(work, 2) == [[], []]


# Bad input, and failures


@pytest.mark.parametrize("size", [MB, 12 * MB], ids=["in the background", "larger than staging"])
def test_different_steps_are_an_error_on_every_rank(tmp_path, monkeypatch, size):
    monkeypatch.setattr(staging, "SLAB_BYTES", 2 * MB)
    monkeypatch.setattr(staging, "MAX_SLABS", 2)

    def work(group):
        with rlstash.Run(tmp_path, ranks=group) as run:
            run.save(0, fresh(group.rank, size))
            error = error_of(lambda: (run.save(5 + (group.rank == 1), fresh(group.rank + 5, size)), run.flush()))
            run.save(7, fresh(group.rank, size))
        return str(error)

    for text in forked(work, 3):
        assert "ranks 0, 2 came to save step 5, rank 1 came to save step 6" in text
    assert steps_of(tmp_path) == [0, 7]
    named = {*stored(tmp_path, index=0).head.packs, *stored(tmp_path).head.packs}
    assert {f"packs/{file.name}" for file in (tmp_path / "packs").iterdir()} == named


@pytest.mark.parametrize("saver", [0, 1])
def test_a_save_by_one_rank_alone_is_an_error_on_every_rank(tmp_path, saver):
    def work(group):
        run = rlstash.Run(tmp_path, ranks=group)
        return str(error_of(lambda: (group.rank == saver and run.save(1, fresh(0)), run.finish())))

    for text in forked(work, 2):
        assert f"rank {saver} came to save step 1" in text
        assert f"rank {1 - saver} came to finish the run" in text
    assert not History(locate(tmp_path)).finished


def test_different_locations_are_an_error_on_every_rank(tmp_path):
    errors = forked(lambda group: error_of(lambda: rlstash.Run(tmp_path / str(group.rank), ranks=group)), 2)
    for error in errors:
        assert isinstance(error, rlstash.Error)
        assert f"different locations, so they cannot see each other's files: rank 0 has '{tmp_path}/0'" in str(error)
    assert sorted(file.name for file in tmp_path.rglob("*") if file.is_file()) == ["rlstash-run"]


def test_two_names_for_one_folder_are_one_location(tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "1").symlink_to(tmp_path / "0")
    forked(lambda group: training(group, tmp_path / str(group.rank), 1), 2)
    assert stored(tmp_path / "0").ranks == 2


def test_a_folder_that_the_ranks_do_not_share_is_an_error_on_every_rank(tmp_path, monkeypatch):
    monkeypatch.setattr("rlstash.run.teams._STALE_SECONDS", 0)

    def work(group):
        if group.rank == 2:
            Folder.exists = lambda self, name: False
        return str(error_of(lambda: rlstash.Run(tmp_path, ranks=group)))

    for text in forked(work, 3):
        assert "cannot see each other's files" in text
        assert "rank 2" in text


def test_files_that_reach_only_one_way_fail_the_save_on_every_rank(tmp_path):
    def work(group):
        run = rlstash.Run(tmp_path, ranks=group)
        if group.rank:
            Folder.create = lambda *_, **__: None
        return str(error_of(lambda: (run.save(0, fresh(group.rank)), run.flush())))

    assert all("cannot see each other's files: rank 1 has written" in text for text in forked(work, 2))
    assert steps_of(tmp_path) == []


@pytest.mark.parametrize("rank", [0, 1])
def test_a_state_that_one_rank_cannot_save_fails_all_and_the_next_save_works(tmp_path, rank):
    def work(group):
        with rlstash.Run(tmp_path, ranks=group) as run, open(__file__) as file:
            run.save(0, fresh(group.rank))
            state = fresh(group.rank) | ({"file": (line for line in file)} if group.rank == rank else {})
            error = error_of(lambda: (run.save(1, state), run.flush()))
            run.save(2, fresh(group.rank))
        return error

    errors = forked(work, 2)
    assert all(isinstance(error, rlstash.UnsupportedState) for error in errors)
    assert str(errors[1 - rank]).startswith(f"Rank {rank} could not save step 1")
    assert steps_of(tmp_path) == [0, 2]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("end", [lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: 1 / 0], ids=["kill", "error"])
def test_a_rank_that_ends_makes_the_others_raise(tmp_path, rank, end):
    def work(group):
        run = rlstash.Run(tmp_path, ranks=group)
        run.save(0, fresh(group.rank))
        run.flush()
        if group.rank == rank:
            end()
        return str(error_of(lambda: (run.save(1, fresh(group.rank)), run.flush())))

    results = forked(work, 3, may_die=True, patience=10_000)
    assert isinstance(results.pop(rank), Died)
    assert all(f"Cannot save step 1: rank {rank} ended" in text for text in results)
    assert steps_of(tmp_path) == [0]


@pytest.mark.parametrize(("rank", "lost"), [(1, "report.1"), (0, "outcome")])
def test_a_lost_message_is_an_error_on_every_rank(tmp_path, rank, lost):
    def work(group):
        def fail_once(key, value):
            if group.rank == rank and key.endswith(lost):
                del group.mailbox.put
                raise RuntimeError("connection reset")
            put(key, value)

        run = rlstash.Run(tmp_path, ranks=group)
        put, group.mailbox.put = group.mailbox.put, fail_once
        error = error_of(lambda: [run.save(0, {}), run.save(1, {}), run.flush()])
        both_have_it.wait(100)
        return error

    both_have_it = FORK.Barrier(2)
    assert all(isinstance(error, rlstash.Error) for error in forked(work, 2))


def test_ranks_that_met_a_failure_at_different_calls_stay_together(tmp_path):
    def work(group):
        run = rlstash.Run(tmp_path, ranks=group)
        with suppress(rlstash.UnsupportedState):  # rank 1 hears of it only at its next call
            run.save(1, {"more": None if group.rank else (each for each in "a")})
        error = error_of(run.finish)
        run.save(2, {})
        run.finish()
        return type(error)

    assert forked(work, 2) == [rlstash.UnsupportedState] * 2
    assert steps_of(tmp_path) == [2]


def test_an_exit_handler_may_save_after_rlstashs_own_has_run(tmp_path):
    def work(group):
        run = rlstash.Run(tmp_path, ranks=group)
        joint_team._leave_all()
        if group.rank:
            has_looked.wait(100)
        else:
            check = link._Watch.check
            link._Watch.check = lambda *args: (check(*args), has_looked.set())
        run.save(5, {})
        run.finish()

    has_looked = FORK.Event()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(link, "_EXIT_SECONDS", 100)
        forked(work, 2)
    assert steps_of(tmp_path) == [5]


def test_a_rank_that_never_joins_in_is_an_error_after_the_jobs_timeout(tmp_path):
    has_given_up = FORK.Event()

    def work(group):
        run = rlstash.Run(tmp_path, ranks=group)
        if group.rank:
            return has_given_up.wait(100)
        run._manager.ranks._link._patience = 0.3
        error = error_of(lambda: (run.save(1, {}), run.flush()))
        has_given_up.set()
        return str(error)

    assert "rank 1 did not join in for 0.3 s" in forked(work, 2)[0]


def test_a_second_job_takes_the_run_over_from_all_ranks(tmp_path):
    lockstep = FORK.Barrier(2)

    def work(group):
        old = rlstash.Run(tmp_path, ranks=group)
        old.save(0, fresh(group.rank))
        old.flush()
        lockstep.wait(100)
        new = rlstash.Run(tmp_path, ranks=group)
        new.resume(fresh(group.rank))
        return type(error_of(lambda: (old.save(1, fresh(group.rank)), old.flush())))

    assert forked(work, 2) == [rlstash.WriterConflict] * 2
    assert steps_of(tmp_path) == [0]


def test_a_run_leaves_nothing_in_the_jobs_store_but_who_was_there(tmp_path):
    lockstep = FORK.Barrier(2)

    def work(group):
        training(group, tmp_path, 9)
        lockstep.wait(100)
        return sorted(file.name.split(".", 2)[2] for file in group.mailbox.folder.iterdir())

    assert forked(work, 2)[0] == ["presence.0", "presence.1"]


@pytest.mark.parametrize("ranks", [1, "world", [0, 1]])
def test_ranks_is_a_bool_or_a_group(tmp_path, ranks):
    with pytest.raises(TypeError, match="ranks must be True, False or a torch"):
        rlstash.Run(tmp_path, ranks=ranks)


def test_ranks_outside_a_job_is_one_process(tmp_path, monkeypatch):
    with rlstash.Run(tmp_path, ranks=True) as run:
        run.save(0, {})
    assert stored(tmp_path).ranks == 1
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=r"Make it after torch\.distributed\.init_process_group"):
        rlstash.Run(tmp_path, ranks=True)
