import copy
import gc
import pickle
import shutil
import signal

import pytest

import processes
import rlstash
from runs import assert_is, blank, files, state_at, steps_of, write

WRITER = """
    from runs import state_at
    run = rlstash.Run(sys.argv[1])
    run.save(1, state_at(1))
    run.flush()
    print("saved")
    input()
    run.close()
    print("closed")
    input()
"""


@pytest.mark.parametrize("end", ["kill", "close"])
def test_a_second_writer_is_refused_while_the_first_lives(tmp_path, monkeypatch, end):
    monkeypatch.setattr("rlstash.storage.lock._PATIENCE_SECONDS", 0.3)
    with processes.start(WRITER, tmp_path) as first:
        processes.expect(first, "saved")
        second = rlstash.Run(tmp_path)
        assert_is(rlstash.open(second).load(), 1)
        with pytest.raises(rlstash.WriterConflict, match="Another process"):
            second.resume(blank())
        if end == "close":
            print(file=first.stdin, flush=True)
            processes.expect(first, "closed")
        else:
            first.kill()
            first.wait()
        assert second.resume(blank())[1] == 2
        first.kill()


def test_a_cell_run_again_takes_over_and_the_old_writer_harms_nothing(tmp_path):
    old = rlstash.Run(tmp_path, keep=rlstash.Keep(last=1))
    old.save(1, state_at(1))
    old.flush()
    new = rlstash.Run(tmp_path)
    assert new.resume(blank())[1] == 2
    before = files(tmp_path)
    for act in (lambda: old.save(2, state_at(9)), lambda: old.resume(blank()), lambda: old.rewind(1), old.finish):
        with pytest.raises(rlstash.WriterConflict, match="taken over"):
            act()
    assert files(tmp_path) == before
    new.save(2, state_at(2))
    assert [each.load("step") for each in rlstash.checkpoints(new)] == [1, 2]


def test_a_takeover_in_one_process_waits_for_the_save_in_flight(tmp_path):
    rlstash.Run(tmp_path).save(1, state_at(1, 5_000_000))
    assert rlstash.Run(tmp_path).resume(blank(5_000_000))[1] == 2


def test_making_a_run_or_reading_one_disturbs_no_writer(tmp_path):
    with rlstash.Run(tmp_path) as run:
        run.save(1, state_at(1))
        run.flush()
        before = files(tmp_path)
        rlstash.Run(tmp_path).close()
        rlstash.open(tmp_path).load()
        assert steps_of(tmp_path) == [1]
        assert files(tmp_path) == before
        run.save(2, state_at(2))


def test_a_copy_of_the_files_is_a_run(tmp_path):
    write(tmp_path / "a", [1, 2], keep=rlstash.Keep(last=1))
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "a")
    with rlstash.Run(tmp_path / "b") as run:
        assert_is(run.resume(blank())[0], 2)
        run.save(3, state_at(3))
    assert steps_of(tmp_path / "b") == [2, 3]


def test_a_forked_child_inherits_no_lock_handler_or_save(tmp_path):
    code = """
        from runs import state_at
        run, state = rlstash.Run(sys.argv[1]), state_at(0, 2_000_000)
        for step in run.steps(state, 5, every=1):
            if step == 1:
                if not (child := os.fork()):
                    try:
                        run.save(9, state)
                    except rlstash.WriterConflict:
                        print("refused", signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)
                    sys.exit()  # a normal exit, with the parent's save in flight
                os.waitpid(child, 0)
            if step == 2:
                run.flush()
                if not os.fork():
                    sys.stdin.read()
                    os._exit(0)
                os.kill(os.getpid(), signal.SIGKILL)
    """
    with processes.start(code, tmp_path) as parent:
        processes.expect(parent, "refused True")
        assert parent.wait() == -signal.SIGKILL
        assert rlstash.Run(tmp_path).resume(blank(2_000_000))[1] == 2  # while the second child lives
    assert steps_of(tmp_path) == [0, 1]


@pytest.mark.parametrize("duplicate", [lambda run: pickle.loads(pickle.dumps(run)), copy.copy, copy.deepcopy])
def test_a_pickled_or_copied_run_is_only_a_location(tmp_path, duplicate):
    with rlstash.Run(tmp_path) as run:
        run.save(1, {})
        run.flush()
        other = duplicate(run)
        assert steps_of(other) == [1]
        with pytest.raises(rlstash.WriterConflict):
            other.save(2, {})
        assert not other.stop_requested
        other.close()
        run.save(2, {})


def test_a_run_that_is_dropped_frees_its_folder_at_once(tmp_path):
    gc.disable()  # so that a reference cycle would keep the writer alive
    try:
        list(rlstash.Run(tmp_path).steps({}, 2))
        processes.run("rlstash.Run(sys.argv[1]).save(2, {})", tmp_path)
    finally:
        gc.enable()
    assert steps_of(tmp_path) == [1, 2]
