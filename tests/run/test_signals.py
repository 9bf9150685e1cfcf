"""A signal ends the process, and only after every run has saved."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

import processes
import rlstash
from runs import steps_of

# `loop(location)` yields steps. It saves after the one in which a signal came, and then has the signal delivered.
LOOPS = """
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def steps(location):
        return rlstash.Run(location).steps({}, 10)

    def unclosed(location, run=None):
        run = run or rlstash.Run(location)
        assert not run.stop_requested
        for step in range(10):
            yield step
            if run.stop_requested:
                run.save(step, {})
                return

    def closed(location):
        with rlstash.Run(location) as run:
            yield from unclosed(location, run)

    loop = globals()[sys.argv[2]]
"""


def run_as_first_process(code, *args):
    """Return the exit code and the lines printed of a script that has PID 1, as in a container."""
    unshare = ["unshare", *([] if os.getuid() == 0 else ["--user", "--map-root-user"]), "--pid", "--fork"]
    try:
        subprocess.run([*unshare, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("unshare is missing, or not permitted")
    process = processes.start("assert os.getpid() == 1\n" + textwrap.dedent(code), *args, through=unshare)
    out, _ = process.communicate(timeout=120)
    return process.returncode, out.splitlines()


@pytest.mark.skipif(sys.platform != "linux", reason="PID namespaces")
class TestAsFirstProcess:
    @pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
    @pytest.mark.parametrize("loop", ["steps", "closed", "unclosed"])
    def test_it_saves_and_exits_with_the_signals_code(self, tmp_path, loop, name):
        code = f"""{LOOPS}
    for step in loop(sys.argv[1]):
        if step == 3:
            signal.raise_signal(signal.{name})
    print("went on")
    """
        printed = ["went on"] if loop == "unclosed" else []
        assert run_as_first_process(code, tmp_path, loop) == (128 + getattr(signal, name), printed)
        assert steps_of(tmp_path) == [3]

    def test_a_handler_that_sends_the_signal_again_ends_it_too(self, tmp_path):
        code = """
            def handler(number, frame):
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

            signal.signal(signal.SIGTERM, handler)
            for step in rlstash.Run(sys.argv[1]).steps({}, 10):
                signal.raise_signal(signal.SIGTERM)
        """
        assert run_as_first_process(code, tmp_path) == (143, [])
        assert steps_of(tmp_path) == [0]

    def test_a_break_does_not_lose_the_signal(self, tmp_path):
        code = """
            for step in rlstash.Run(sys.argv[1]).steps({}, 10):
                signal.raise_signal(signal.SIGTERM)
                break
            print("went on")
        """
        assert run_as_first_process(code, tmp_path) == (143, [])


@pytest.mark.parametrize("set_at", [1, 3], ids=["earlier", "in the same step"])
@pytest.mark.parametrize("loop", ["steps", "closed", "unclosed"])
def test_a_handler_that_is_set_in_the_loop_runs_after_the_save(tmp_path, loop, set_at):
    code = f"""
    from signal import signal as set_handler
    {LOOPS}
    def handler(number, frame):
        print([each.step for each in rlstash.checkpoints(sys.argv[1])])
        sys.exit(number)

    for step in loop(sys.argv[1]):
        if step == {set_at}:
            set_handler(signal.SIGTERM, handler)
        if step == 3:
            signal.raise_signal(signal.SIGTERM)
    """
    assert processes.run(code, tmp_path, loop, exit=15) == ["[3]"]


@pytest.mark.parametrize(
    ("library", "printed"),
    [
        ("previous = signal.signal(TERM, lambda *args: (print('chained'), previous(*args)))", ["chained"]),
        ("signal.signal(TERM, signal.signal(TERM, lambda *_: print('gone')))", []),
        ("signal.signal(TERM, signal.signal(TERM, signal.SIG_IGN))", []),
        ("signal.signal(TERM, signal.SIG_DFL)", []),
    ],
)
def test_a_library_may_call_or_put_back_the_previous_handler(tmp_path, library, printed):
    code = f"""
        TERM = signal.SIGTERM
        for step in rlstash.Run(sys.argv[1]).steps({{}}, 10):
            if step == 3:
                {library}
                signal.raise_signal(TERM)
    """
    assert processes.run(code, tmp_path, exit=-signal.SIGTERM) == printed
    assert steps_of(tmp_path) == [3]


@pytest.mark.parametrize("loop", ["steps", "closed"])
def test_native_code_that_a_library_puts_in_front_of_its_handler_is_gone_by_the_next_step(tmp_path, loop):
    code = f"""{LOOPS}
    import ctypes
    for step in loop(sys.argv[1]):
        if step == 2:
            signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(number))
            ctypes.CDLL(None).signal(signal.SIGTERM, None)  # the default, behind Python's back
        if step == 3:
            signal.raise_signal(signal.SIGTERM)
    """
    processes.run(code, tmp_path, loop, exit=15)
    assert steps_of(tmp_path) == [3]


@pytest.mark.parametrize("handler", ["signal.SIG_DFL", "print"])
def test_a_held_signal_leaves_the_programs_own_alarm_alone(tmp_path, handler):
    code = f"""
        signal.signal(signal.SIGALRM, {handler})
        signal.alarm(1000)
        for step in rlstash.Run(sys.argv[1]).steps({{}}, 10):
            signal.raise_signal(signal.SIGTERM)
            print(signal.alarm(0) > 0)
    """
    assert processes.run(code, tmp_path, exit=-signal.SIGTERM) == ["True"]


def test_the_librarys_handler_stays_after_the_loop_and_in_a_forked_child(tmp_path):
    code = """
        for step in rlstash.Run(sys.argv[1]).steps({}, 1):
            signal.signal(signal.SIGTERM, print)
            if not (child := os.fork()):
                print(signal.getsignal(signal.SIGTERM) is print)
                os._exit(0)
            os.waitpid(child, 0)
        print(signal.signal(signal.SIGTERM, repr) is print, signal.getsignal(signal.SIGTERM) is repr)
    """
    assert processes.run(code, tmp_path) == ["True", "True True"]


@pytest.mark.parametrize("first", ["steps", "closed"])
@pytest.mark.parametrize("second", ["steps", "closed"])
def test_loops_side_by_side_both_save_the_same_step(tmp_path, first, second):
    code = f"""{LOOPS}
    from itertools import zip_longest

    for step, _ in zip_longest(loop(sys.argv[1] + "/a"), {second}(sys.argv[1] + "/b")):
        if step == 3:
            signal.raise_signal(signal.SIGTERM)
    """
    processes.run(code, tmp_path, first, exit=-signal.SIGTERM)
    assert (steps_of(tmp_path / "a"), steps_of(tmp_path / "b")) == ([3], [3])


def test_slow_steps_side_by_side_are_all_saved(tmp_path):
    code = """
        from rlstash.run import signals

        signals.PATIENCE_SECONDS = 0
        for step, *_ in zip(*(rlstash.Run(f"{sys.argv[1]}/{name}").steps({}, 10, every=1) for name in "abc")):
            if step == 1:
                signal.raise_signal(signal.SIGTERM)
                signal.raise_signal(signal.SIGTERM)
    """
    processes.run(code, tmp_path, exit=-signal.SIGTERM)
    assert [steps_of(tmp_path / name) for name in "abc"] == [[0, 1]] * 3


@pytest.mark.parametrize(
    ("patience", "every", "outer", "inner"),
    [(1000, 1, [0, 1], [3, 9]), (0, None, [1], [3, 4, 9]), (0, 1, [0], [3, 4])],
    ids=["the inner loop ends soon", "the outer has steps to lose", "the outer has none"],
)
def test_nested_loops_lose_no_completed_step(tmp_path, patience, every, outer, inner):
    code = f"""
        from rlstash.run import signals

        signals.PATIENCE_SECONDS = {patience}
        for outer in rlstash.Run(sys.argv[1] + "/outer").steps({{}}, 5, every={every}):
            for inner in rlstash.Run(f"{{sys.argv[1]}}/{{outer}}").steps({{}}, 10):
                if (outer, inner) == (1, 3):
                    signal.raise_signal(signal.SIGTERM)
    """
    processes.run(code, tmp_path, exit=-signal.SIGTERM)
    assert (steps_of(tmp_path / "outer"), steps_of(tmp_path / "1")) == (outer, inner)


@pytest.mark.parametrize("order", ["abc", "cba"])
def test_every_run_sees_the_request_and_the_last_to_close_delivers_it(tmp_path, order):
    seen = []
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append("delivered"))
    runs = {name: rlstash.Run(tmp_path / name) for name in "abc"}
    try:
        assert [runs[name].stop_requested for name in "ab"] == [False, False]
        signal.raise_signal(signal.SIGUSR1)
        seen += [run.stop_requested for run in runs.values()]
    finally:
        for name in order:
            seen.append(name)
            runs[name].close()
        signal.signal(signal.SIGUSR1, before)
    assert seen == [True, True, True, *order, "delivered"]


@pytest.mark.parametrize(("name", "ending"), [("earlier", "earlier.finish()"), ("run", "earlier.resume({})")])
def test_a_run_that_is_finished_or_taken_over_is_not_waited_for(tmp_path, name, ending):
    code = f"""
        earlier = rlstash.Run(sys.argv[1] + "/{name}")
        assert not earlier.stop_requested
        {ending}
        for step in rlstash.Run(sys.argv[1] + "/run").steps({{}}, 10):
            signal.raise_signal(signal.SIGTERM)
    """
    processes.run(code, tmp_path, exit=-signal.SIGTERM)
    assert steps_of(tmp_path / "run") == [0]


def test_a_run_in_another_thread_saves_before_the_main_thread_delivers(tmp_path):
    code = """
        import threading

        started, main_closed = threading.Event(), threading.Event()

        def train():
            for step in rlstash.Run(sys.argv[1] + "/thread").steps({}, 10):
                started.set()
                (threading.Event() if step else main_closed).wait()

        with rlstash.Run(sys.argv[1] + "/main") as run:
            assert not run.stop_requested
            threading.Thread(target=train).start()
            started.wait()
            signal.raise_signal(signal.SIGTERM)
        main_closed.set()
        while True:
            time.sleep(0.01)
    """
    processes.run(code, tmp_path, exit=-signal.SIGTERM)
    assert steps_of(tmp_path / "thread") == [0]


def test_a_signal_that_a_kept_iterator_holds_is_delivered_at_exit(tmp_path):
    code = """
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(number))
        steps = rlstash.Run(sys.argv[1]).steps({}, 10)
        next(steps)
        signal.raise_signal(signal.SIGTERM)
    """
    processes.run(code, tmp_path, exit=15)
