"""`rlstash check`, on real scripts in real processes."""

import math
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import rlstash
from rlstash.commands import check_starts, check_states
from rlstash.ranks.team import Team
from rlstash.run import check_schedule
from rlstash.run.comparison import Comparison

PRELUDE = """\
import datetime, os, subprocess, sys, time, warnings
from types import SimpleNamespace
import numpy as np
import rlstash
with open("starts", "a") as file:
    print(os.getpid(), os.environ["PYTHONHASHSEED"], file=file)
rng = np.random.default_rng(0)
"""
EXACT = """
state = SimpleNamespace(w=np.zeros(3), rng=rng)
for step in rlstash.Run("runs/a").steps(state, 10_000_000):
    state.w += rng.normal(size=3)
"""


@pytest.fixture
def check(cli, tmp_path, monkeypatch):
    """Check a script, and return the output. Whatever the verdict, no scratch folder and no process is left."""
    scratch = tmp_path / "tmp"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(check_starts, "_PATIENCE_SECONDS", math.inf)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")

    def run(code, verdict, *options, steps=4, command=(sys.executable, "train.py")):
        write_script(code)
        limit = () if steps is None else ("--steps", steps)
        out = cli("check", *limit, *options, "--", *command, exit=0 if verdict == "exact" else 1).out
        assert f"Verdict: {verdict}.\n" in out
        assert str(scratch) not in out
        assert not list(scratch.iterdir())
        assert not any(is_alive(pid) for pid, _ in starts())
        return out

    return run


def write_script(code):
    Path("train.py").write_text(PRELUDE + textwrap.dedent(code))


def starts():
    return [line.split() for line in Path("starts").read_text().splitlines()]


def is_alive(pid):
    """One that is dying has given up its memory before its files."""
    memory = subprocess.run(["ps", "-o", "vsz=", "-p", str(pid)], capture_output=True, text=True).stdout
    return int(memory or 0) > 0


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_an_exact_script_is_stopped_killed_and_resumed_through_a_shell(check):
    code = """
        helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
        print(helper.pid, file=open("helpers", "a"), flush=True)
        if sys.platform == "linux":  # a daemon, whose parent is gone
            subprocess.run("sleep 600 >/dev/null 2>&1 & echo $! >>helpers", shell=True, start_new_session=True)
        run = rlstash.Run("runs/a", keep=rlstash.Keep(last=1))
        state = SimpleNamespace(w=np.zeros(3), rng=rng, idle=np.zeros(2), agent={"n": 0, "net": np.ones(100)})
        try:
            for step in run.steps(state, 10_000_000, every_seconds=3600):
                state.w += rng.normal(size=3)
                state.agent["n"] += 1
                print(step, file=open(f"steps-{os.getpid()}", "a"), flush=True)
        finally:
            open("unwound", "w")
    """
    Path("train.sh").write_text(f"until {shlex.quote(sys.executable)} -m train; do :; done\n")
    out = check(code, "exact", steps=100, command=["bash", "train.sh"])
    assert "'runs/a' agrees with an unbroken run at 19 save(s), from step 0 to 99" in out
    assert "with a kill -9 after step 0, 46, 94." in out
    assert "\nUntested, since they had not changed by then: 'idle', 'agent/net'." in out
    trained = [Path(f"steps-{pid}").read_text().split() for pid, _ in starts()]
    spans = [(int(steps[0]), int(steps[-1])) for steps in trained]
    assert spans == [(0, 99), (0, 99), (0, 1), (1, 47), (47, 95), (95, 99)]  # a kill loses one step
    assert len({seed for _, seed in starts()}) == 6
    assert not any(map(is_alive, Path("helpers").read_text().split()))
    assert "such as another phase or seed, is not checked" in out
    assert "neither every=" not in out
    assert not Path("unwound").exists()
    assert not Path("runs").exists()


def test_a_late_slip_is_found_at_its_very_step_and_the_variable_is_named(check):
    code = """
        state = SimpleNamespace(w=np.zeros(3), n=0)
        for step in rlstash.Run("runs/a").steps(state, 10_000_000):
            state.n += 1
            if step >= 5000 and step % 10 == 0:
                state.w += rng.normal(size=3)
    """
    out = check(code, "not saved", steps=20_000)
    assert "Killed after step 6142 and resumed, 'runs/a' differs from an unbroken run first at step 6150, in 'w'" in out
    assert "a forgotten generator: 'rng'" in out


def test_a_hand_written_loop_that_leaves_a_variable_out(check):
    code = """
        run = rlstash.Run("runs/a")
        total = 0.0
        state, start = run.resume({"w": np.zeros(())})
        for step in range(start, 10_000_000):
            total += 1
            state["w"] += total
            if step % 50 == 0:
                run.save(step, state)
    """
    out = check(code, "not saved")
    assert "Killed after step 0 and resumed, 'runs/a' differs from an unbroken run first at step 50 " in out
    assert "in 'w': 1326.0 against 1276.0.\n" in out
    assert "left out of the state: 'total'" in out


def test_a_hand_written_loop_is_killed_late_and_compared_at_its_last_save(check):
    code = """
        run = rlstash.Run("runs/a")
        state, start = run.resume({"w": 0.0})
        lr = 1.0
        for step in range(start, 21):
            if step == 13:
                lr = 0.1
            state["w"] += lr if step == 20 else 1
            run.save(step, state)
    """
    out = check(code, "not saved", steps=100)
    assert "Killed after step 17 and resumed, 'runs/a' differs from an unbroken run first at step 20" in out


def test_a_loop_that_breaks_is_killed_late(check):
    code = EXACT + "    if step == 21: break"
    assert "with a kill -9 after step 0, 10, 17." in check(code, "exact", steps=100)


@pytest.mark.parametrize(("best", "verdict"), [("state", "exact"), ("outside", "not saved")])
def test_a_side_run_gets_no_checkpoint_that_an_unbroken_run_lacks(check, best, verdict):
    code = f"""
        run, best_run = rlstash.Run("runs/a"), rlstash.Run("runs/best")
        state, start = run.resume(dict(n=0, best=-99))
        outside = dict(best=-99)
        for step in range(start, 1000):
            state["n"] += 1
            if -step > {best}["best"]:
                {best}["best"] = -step
                best_run.save(step, state["n"])
            run.save(step, state)
    """
    out = check(code, verdict)
    if verdict == "exact":
        assert "'runs/best' agrees with an unbroken run at 1 save(s), from step 0 to 0. It is never resumed" in out
    else:
        assert "'runs/best' differs from an unbroken run first at step 1, which only one of them saves" in out
        assert "such as the best score so far" in out


@pytest.mark.parametrize(
    ("total", "generator", "verdict", "says"),
    [
        (100, "state['rng']", "exact", "at 1 save(s), from step 99 to 99, with a kill -9 after step 3"),
        (100, "rng", "not saved", "first at step 99"),
        (10**7, "state['rng']", "not proved", "If it saves by the clock, make it save by the step"),
    ],
)
def test_a_loop_that_saves_at_other_steps_in_each_start_as_by_the_clock(check, total, generator, verdict, says):
    code = f"""
        run = rlstash.Run("runs/a")
        state, start = run.resume(dict(w=0.0, rng=np.random.default_rng(0)))
        for step in range(start, {total}):
            state["w"] += {generator}.normal()
            if step % 20 == int(os.environ["PYTHONHASHSEED"]):
                run.save(step, state)
        run.save(step, state)
    """
    assert says in check(code, verdict, steps=200)


def test_a_metric_counts_unless_it_is_a_timing_or_a_mean_over_another_stretch(check):
    code = """
        run = rlstash.Run("runs/a")
        state, start = run.resume({"n": 0})
        total = 0
        for step in range(start, 3):
            state["n"] += 1
            total += 1
            run.record({"return": total, "loss": step})
            run.save(step, state, metrics={"sps": total, "load": os.getpid()})
            run.record({"loss": 100})
    """
    assert "first at step 1, in 'metrics/return': 2.0 against 1.0" in check(code, "not saved")
    check(code, "exact", "--ignore", "metrics/return")


@pytest.mark.parametrize("shell", ["{} 2>&1 | tee log", "until {}; do sleep 1; done"])
def test_a_crash_that_the_shell_hides(check, shell):
    command = ["sh", "-c", shell.format(f"{shlex.quote(sys.executable)} train.py")]
    out = check(EXACT + "    1 / (step - 2)", "the command fails", command=command)
    assert "It raised ZeroDivisionError." in out


@pytest.mark.parametrize("from_start", [1, 2])
def test_a_run_in_a_slower_process_is_neither_taken_for_a_renamed_one_nor_passed(check, from_start):
    code = f"""
        if sys.argv[1:]:
            rlstash.Run("runs/slow").resume(dict(n=0))
            print(flush=True)
            time.sleep(600)
        run = rlstash.Run("runs/a")
        if int(os.environ["PYTHONHASHSEED"]) >= {from_start}:
            slow = subprocess.Popen([sys.executable, "train.py", "slow"], stdout=subprocess.PIPE)
            slow.stdout.readline()
        state, start = run.resume(dict(n=0))
        for step in range(start, 100):
            state["n"] += 1
            run.save(step, state)
    """
    assert "stopped before 'runs/slow' had been through a resume" in check(code, "not proved")


def test_a_script_with_one_line_changed_and_one_that_skips_too_much(check):
    code = """
        def main(skip):
            w, momentum = np.zeros(3), np.zeros(3)
            for step in rlstash.Run("runs/a").loop(range(5, 10_000_000), every=1000, skip=skip):
                gradient = rng.normal(size=3)
                momentum = 0.9 * momentum + gradient
                w = w + momentum
                if step == 6:
                    found = step  # the checkpoints gain a part
            print(w, found)
        main(sys.argv[1:])
    """
    assert "from step 5 to 8, with a kill -9 after step 5, 6, 7." in check(code, "exact")
    out = check(code, "not saved", command=[sys.executable, "train.py", "momentum"])
    assert "first at step 6, in 'w'" in out
    assert "A resume does not bring back 'momentum'. If training depends on one, take it out of skip=" in out


def test_a_large_array_is_compared_without_being_loaded(tmp_path):
    frames = np.zeros(40 << 20, np.uint8)
    with rlstash.Run(tmp_path) as run:
        for step in range(3):
            frames[-1] = step == 2
            run.save(step, {"replay": {"frames": frames}})
    tracemalloc.start()
    try:
        same, also_same, other = map(check_states.flat_state, rlstash.checkpoints(tmp_path))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert same == also_same != other
    assert held < frames.nbytes


def test_a_global_generator_that_is_seeded_after_the_resume(check):
    code = """
        run = rlstash.Run("runs/a")
        state, start = run.resume({"w": 0.0})
        np.random.seed(0)
        for step in range(start, 100):
            state["w"] += np.random.normal()
            run.save(step, state)
    """
    assert "is seeded after the resume" in check(code, "not saved")


def test_an_unseeded_script_is_not_deterministic_unless_the_path_is_ignored(check):
    code = """
        state = {"n": 0, "log": {"x": 0.0}}
        for step in rlstash.Run("runs/a").steps(state, 100):
            state["n"] += 1
            if step >= 2:
                state["log"]["x"] = np.random.normal()
    """
    assert "first at step 2, in 'log/x'" in check(code, "not deterministic")
    assert len(starts()) == 2
    check(code, "exact", "--ignore", "lo*")


def test_the_order_of_a_set_differs_unless_the_user_has_fixed_it(check, monkeypatch):
    code = EXACT + '    state.order = list(set("abcdefghijkl"))'
    code = code.replace("rng=rng", "rng=rng, order=[]")
    assert "sort it, or set PYTHONHASHSEED" in check(code, "not deterministic")
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    check(code, "exact")


def test_clock_readings_are_named_and_fail_nothing(check):
    code = """
        state = SimpleNamespace(n=0, began=time.time(), sps=0, step_times=[], log=[])
        state.log_folder = f'tb/{time.time_ns()}'
        for step in rlstash.Run("runs/a").steps(state, 4):
            state.n += 1
            state.sps = int(1e9 / (time.time() - state.began))
            state.step_times.append(time.time() - state.began)
            state.log.append({"step": step, "seconds": time.time() - state.began, "at": datetime.datetime.now()})
    """
    out = check(code, "exact", steps=None)
    paths = "'began', 'log/*/at', 'log/*/seconds', 'log_folder', 'sps', 'step_times'"
    assert f"Taken for clock readings, and not compared: {paths}." in out
    assert "raise --steps" not in out  # it has run to its end
    assert "neither every= nor every_seconds=" in out


TIMINGS = ["update_time", "timers", "charts/SPS", "evalSeconds", "Env stepping time (ms)", "tot_time", "collect_speed"]


@pytest.mark.parametrize("name", ["survival_time", "eta", "dt", "mean_speed", *TIMINGS])
def test_only_what_is_named_as_a_timing_is_excused(name, tmp_path):
    with rlstash.Run(tmp_path / "run") as run:
        run.save(0, {name: -1.0})
        run.save(1, {name: -2.0})
    one, other = rlstash.checkpoints(run)
    found = Comparison([]).first_in_common({0: one}, {0: other}, finds_timings=True)
    assert (found is not None) == (name not in TIMINGS)


@pytest.mark.parametrize("name", ["{int(time.time())}", "{time.strftime('%Y-%m-%d')}", "{os.urandom(4).hex()}"])
def test_a_name_that_the_next_start_does_not_find(check, monkeypatch, name):
    monkeypatch.setattr(check_starts, "_SPARE_SECONDS", 0)
    out = check(EXACT.replace('"runs/a"', f'f"runs/a-{name}"'), "the next start does not find the run")
    assert "One start wrote to 'runs/a-" in out


def test_real_runs_and_pools_are_read_where_they_are_input_and_never_written(check):
    for location in "runs/teacher", "runs/a":
        with rlstash.Run(location) as run:
            run.save(1000, {"w": np.full(2, 7.0)})
    for location in "runs/opponents", "runs/league":
        with rlstash.Pool(location) as pool:
            pool.add({"w": np.ones(2)}, name="gen-0")
    before = files_in("runs")
    code = """
        earlier = rlstash.checkpoints("runs/a")  # before its Run is made
        run = rlstash.Run("runs/a")
        assert all(checkpoint.step < 1000 for checkpoint in earlier)
        follower = rlstash.follow("runs/a", name="evaluator")
        opponents, league = rlstash.Pool("runs/opponents"), rlstash.Pool("runs/league")
        state = {"w": np.zeros(2)}
        for step in run.steps(state, 100, warm_start=lambda state: rlstash.open("runs/teacher").restore(state)):
            assert state["w"][0] == 7 + step
            state["w"] += 1
            league.add(state, name=f"gen-{step}")
            opponents.record(("learner", opponents.sample()), (1, -1))
            if step:
                assert rlstash.open(f"runs/a@{step - 1}").step == step - 1
                assert follower.poll().step < 1000
    """
    check(code, "exact")
    assert files_in("runs") == before


@pytest.fixture
def bucket_that_nobody_asks(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "none")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "none")
        yield
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_several_runs_side_by_side_and_one_after_another_and_in_a_bucket(check, bucket_that_nobody_asks):
    code = """
        first = {"n": 0}
        for step in rlstash.Run("runs/first").steps(first, 2):
            first["n"] += 1
        actor, critic = rlstash.Run("s3://lab/actor"), rlstash.Run("runs/critic")
        a, start = actor.resume({"w": first["n"]})
        c, _ = critic.resume({"w": 1})
        for step in range(start, 1000):
            a["w"], c["w"] = a["w"] + c["w"], c["w"] + 1
            actor.save(step, a)
            critic.save(step, c)
            assert rlstash.open("s3://lab/actor@latest").step == step
    """
    out = check(code, "exact")
    assert (
        "'runs/first' agrees with an unbroken run at 2 save(s), from step 0 to 1, with a kill -9 after step 0." in out
    )
    assert "'s3://lab/actor' agrees with an unbroken run at 4 save(s), from step 0 to 3, with a kill -9 after" in out
    assert "'runs/critic' agrees" in out


@pytest.mark.parametrize(
    ("code", "verdict", "says"),
    [
        ("print('\\x1b[2J[red]hi'); 1 / 0", "the command fails", ["code 1", r"| \x1b[2J[red]hi", "ZeroDivisionError"]),
        ("os.kill(os.getpid(), 9)", "the command fails", ["signal 9"]),
        ("print('1%\\r2%\\rdone')", "the command never makes a Run", ["  | done\n"]),
        ("print(rlstash.Run('runs/a'))", "the command never saves", ["| Run('runs/a')", "no checkpoint in 'runs/a'"]),
        (
            "run = rlstash.Run('runs/a')\nfor step in range(10**7): run.save(step, {'n': step})",
            "the command never resumes",
            ["run.resume", "without asking whether the folder exists"],
        ),
        (EXACT.replace("10_000_000", "1"), "the command saves too seldom", ["nowhere to kill it"]),
        (
            "run = rlstash.Run('runs/a')\nrun.resume({'n': 0})\nfor n in range(99): run.save(n, {'n': n})",
            "the command fails after a kill",
            ["Started again after step", "Cannot save step 0: the run 'runs/a'"],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("the ") else "",
)
def test_what_cannot_be_checked_says_why(check, code, verdict, says):
    out = check(code, verdict)
    assert [words for words in says if words not in out] == []


def test_a_command_that_does_not_exist_and_none_at_all(cli):
    assert "no-such-program" in cli.error("check", "--", "no-such-program")
    assert "Missing argument" in cli("check", exit=2).err


def test_a_state_that_never_changes_proves_nothing(check):
    assert "Nothing in its state had changed" in check(
        EXACT.replace("state.w += rng.normal(size=3)", "pass"), "not proved"
    )


@pytest.mark.parametrize(("silenced", "verdict"), [("Warning", "not proved"), ("rlstash.InexactWarning", "exact")])
def test_an_inexact_warning_leaves_the_script_unproved_unless_it_is_silenced_by_name(check, silenced, verdict):
    code = f"warnings.simplefilter('ignore', {silenced})" + EXACT.replace("10_000_000", "2")
    out = check(code + "    warnings.warn('lost \\x1b[2J', rlstash.InexactWarning)", verdict)
    assert out.count(r"InexactWarning: lost \x1b[2J") == (verdict == "not proved")


def test_a_long_wait_for_saves_is_explained(cli, monkeypatch):
    monkeypatch.setattr(check_starts, "_PATIENCE_SECONDS", 0)
    err = cli("check", "--", "true", exit=1).err
    assert err.count("the check waits for more") == 1
    assert "has made no rlstash.Run" in err


def test_a_resumed_start_that_hangs_is_explained(check, monkeypatch):
    def release_it(notice):
        if "may hang" in notice:
            Path("released").touch()

    def from_when_it_hangs(starter, *arguments):
        return why_it_waits(starter, *arguments) if Path("hangs").exists() else ""

    why_it_waits = check_starts.Starter._why_it_waits
    monkeypatch.setattr(check_starts.Starter, "_why_it_waits", from_when_it_hangs)
    monkeypatch.setattr(check_starts, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(check_starts, "warn", release_it)
    code = """
        run = rlstash.Run("runs/a")
        state, start = run.resume({"n": 0})
        if start:
            open("hangs", "w")
            deadline = time.monotonic() + 120
            while not os.path.exists("released"):
                assert time.monotonic() < deadline
                time.sleep(0.05)
        for step in range(start, 2):
            state["n"] += 1
            run.save(step, state)
    """
    check(code, "exact")
    assert Path("released").exists()


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_check_leaves_nothing(tmp_path, monkeypatch, request, number, code):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # under `pytest &`, a child would ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    monkeypatch.chdir(tmp_path)
    os.mkdir("tmp")
    os.mkfifo("ready")
    write_script("""
        rlstash.Run("runs/a")
        print(subprocess.Popen(["sleep", "600"]).pid, file=open("ready", "w"), flush=True)
        time.sleep(600)
    """)
    command = [sys.executable, "-m", "rlstash", "check", "--", sys.executable, "train.py"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path / "tmp")}) as process:
        with open("ready") as pipe:
            helper = int(pipe.readline())
        assert is_alive(helper)
        process.send_signal(number)
    assert process.returncode == code
    assert not is_alive(helper)
    assert not is_alive(starts()[0][0])
    assert os.listdir("tmp") == []


@pytest.mark.parametrize(("seconds_a_turn", "turns"), [(0, 40_000), (2**-10, 5123), (0.5, 13), (60, 4)])
def test_by_default_it_goes_as_far_as_a_few_seconds_take_it(monkeypatch, seconds_a_turn, turns):
    schedule = check_schedule.FirstSchedule(check_schedule.Span(None))
    saved, turn = [], 0
    with monkeypatch.context() as patch:
        patch.setattr(check_schedule.time, "monotonic", lambda: turn * seconds_a_turn)
        while not schedule.is_at_end:
            turn += 1
            if schedule.is_due(turn, step=turn, ranks=Team()):
                saved.append(turn)
    assert saved[-1] == turns
    assert len(saved) <= 35
    assert any(each + 1 in saved for each in saved if each >= 0.75 * turns)  # for a late kill


def test_the_callback_of_sb3_and_its_logs(check):
    code = """
        from stable_baselines3 import A2C
        import rlstash.sb3
        model = A2C("MlpPolicy", "CartPole-v1", seed=0, device="cpu", tensorboard_log="tb")
        model.learn(10, log_interval=1, callback=rlstash.sb3.Resume(rlstash.Run("runs/a"), every=1_000_000))
    """
    assert "at 2 save(s), from step 5 to 10, with a kill -9 after step 5." in check(code, "exact")
    assert files_in("tb") == {}
