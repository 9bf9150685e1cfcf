"""An earlier failure does not cost the last save, and a failure of that one shows in the exit code."""

import gc
import signal
import textwrap
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

import processes
import rlstash
from runs import steps_of

# The saves of the steps in `failing` fail in the background, in a run whose location ends in "bad".
DISK = """
from rlstash.storage import Folder

def create(self, name, *args, create=Folder.create, **options):
    if self.url.endswith("bad") and any(name.endswith(f".{step}.manifest") for step in failing):
        raise rlstash.StorageError("The disk is full.")
    create(self, name, *args, **options)

Folder.create = create
bad, good = sys.argv[1] + "/bad", sys.argv[1] + "/good"
"""


def run_failing(steps, code, folder, exit):
    """Return what the script prints, and its error output."""
    process = processes.start(f"failing = {steps}{DISK}{textwrap.dedent(code)}", folder)
    out, err = process.communicate(timeout=120)
    assert process.returncode == exit, err
    return out.splitlines(), err


@contextmanager
def failing_saves(run):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rlstash.store.packing.Save.write", lambda self: 1 / 0)
        yield
        rlstash.checkpoints(run)  # waits for the save in flight, and leaves its failure


def test_a_save_is_durable_before_it_raises_an_earlier_failure(tmp_path):
    with rlstash.Run(tmp_path) as run:
        with failing_saves(run):
            run.save(1, {})
        run.record({"return": 3})
        with pytest.raises(ZeroDivisionError, match=r"Step 1 was not saved.*\nStep 2 was saved"):
            run.save(2, {})
        assert [(each.step, each.metrics) for each in rlstash.checkpoints(tmp_path)] == [(2, {"return": 3})]


def test_the_failed_step_may_still_be_tried_again(tmp_path):
    with rlstash.Run(tmp_path) as run:
        with failing_saves(run):
            run.save(1, {})
        with pytest.raises(ZeroDivisionError):
            run.save(2, {})
        run.save(1, {})
        run.save(2, {})
        with pytest.raises(ValueError, match="at step 2"):
            run.save(1, {})
    assert steps_of(tmp_path) == [1, 2]


@pytest.mark.parametrize(("signal_at", "saved", "exit"), [(None, 4, 1), (2, 2, -signal.SIGTERM)])
def test_a_loop_makes_its_last_save_after_a_failure(tmp_path, signal_at, saved, exit):
    code = f"""
        run = rlstash.Run(bad)
        for step in run.steps({{}}, 5, every=10):
            rlstash.checkpoints(run)
            run.record({{"return": step}})
            if step == {signal_at}:
                signal.raise_signal(signal.SIGTERM)
    """
    _, err = run_failing([0], code, tmp_path, exit)
    assert "The disk is full" in err
    assert steps_of(tmp_path / "bad") == [saved]


@pytest.mark.parametrize("handler", ["lambda *_: sys.exit(0)", "lambda *_: None"])
@pytest.mark.parametrize("failing", [0, 2], ids=["an earlier save", "the last"])
def test_one_runs_failure_does_not_cost_another_its_save(tmp_path, failing, handler):
    code = f"""
        signal.signal(signal.SIGTERM, {handler})
        for step, _ in zip(rlstash.Run(bad).steps({{}}, 5, every=10), rlstash.Run(good).steps({{}}, 5)):
            if step == 2:
                signal.raise_signal(signal.SIGTERM)
    """
    _, err = run_failing([failing], code, tmp_path, exit=1)
    assert "The disk is full" in err
    assert (steps_of(tmp_path / "bad"), steps_of(tmp_path / "good")) == ([2 - failing], [2])


ENDINGS = {
    "the end of the script": "rlstash.Run(bad).save(1, {})",
    "sys.exit(0)": "rlstash.Run(bad).save(1, {}); sys.exit(0)",
    "another run's save": "rlstash.Run(bad).save(1, {}); rlstash.Run(good).save(1, {})",
    "stop_requested": "run = rlstash.Run(bad); run.stop_requested; run.save(1, {})",
    "an exit handler": "import atexit; atexit.register(rlstash.Run(bad).save, 1, {})",
    "break": """
        for step in rlstash.Run(bad).steps({}, 5, every=1):
            if step == 2:
                break
    """,
    "an exception that is caught": """
        try:
            for step in rlstash.Run(bad).steps({}, 5, every=1):
                assert step < 2
        except AssertionError:
            pass
    """,
    "a handler that exits, in steps": """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        for step in rlstash.Run(bad).steps({}, 5):
            if step == 1:
                signal.raise_signal(signal.SIGTERM)
    """,
    "a handler that exits, in close": """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        with rlstash.Run(bad) as run:
            while not run.stop_requested:
                signal.raise_signal(signal.SIGTERM)
            run.save(1, {})
    """,
    "a child of multiprocessing": """
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=lambda: rlstash.Run(bad).save(1, {}))
        child.start()
        child.join()
        sys.exit(child.exitcode)
    """,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_failed_last_save_fails_the_process(tmp_path, ending):
    _, err = run_failing([1], ENDINGS[ending], tmp_path, exit=1)
    assert "The disk is full" in err


def test_the_process_still_ends_in_good_order(tmp_path):
    code = """
        import atexit
        atexit.register(print, "an earlier exit handler")
        log = open(sys.argv[1] + "/log", "w")
        log.write("not flushed")
        rlstash.Run(bad).save(1, {})
    """
    printed, _ = run_failing([1], code, tmp_path, exit=1)
    assert printed == ["an earlier exit handler"]
    assert (tmp_path / "log").read_text() == "not flushed"


@pytest.mark.parametrize("remedy", ["with suppress(rlstash.StorageError): run.flush()", "rlstash.Run(bad).save(2, {})"])
def test_a_failure_that_was_caught_or_made_good_leaves_the_exit_code(tmp_path, remedy):
    code = f"""
        from contextlib import suppress
        run = rlstash.Run(bad)
        run.save(1, {{}})
        {remedy}
    """
    run_failing([1], code, tmp_path, exit=0)


@pytest.mark.parametrize("ending", ["the last step", "break", "finish", "close"])
def test_a_run_that_is_done_gives_its_staging_memory_back(tmp_path, ending):
    state, run = {"weights": np.ones(5_000_000)}, rlstash.Run(tmp_path)
    gc.disable()  # a collection may be long in coming
    tracemalloc.start()
    try:
        if ending in ("finish", "close"):
            run.save(0, state)
            getattr(run, ending)()
        else:
            for step in run.steps(state, 2, every=1):
                if step == 1 and ending == "break":
                    break
        processes.eventually(lambda: tracemalloc.get_traced_memory()[0] < 16 << 20)
    finally:
        tracemalloc.stop()
        gc.enable()
