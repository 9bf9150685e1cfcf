import argparse
import dataclasses
import math
import os
import pickle
import random
import threading
import warnings

import ml_dtypes
import numpy as np
import pytest

import processes
import rlstash
from rlstash.storage import Folder
from rlstash.threads import spawn
from runs import assert_is, blank, files, state_at, steps_of, write


def test_a_new_run_starts_at_zero_and_an_old_one_after_its_newest(tmp_path):
    state = blank()
    assert rlstash.Run(tmp_path).resume(state) == (state, 0)
    write(tmp_path, [3, 8])
    resumed, start = rlstash.Run(tmp_path).resume(state)
    assert resumed is state
    assert start == 9
    assert_is(state, 8)


def test_the_caller_may_change_the_state_once_save_returns(tmp_path):
    state = state_at(1, 3_000_000)
    with rlstash.Run(tmp_path) as run:
        run.save(1, state)
        state["weights"][:] = state["buffer"][:] = 0
    assert_is(rlstash.open(tmp_path).load(), 1, 3_000_000)


@pytest.mark.parametrize("where", ["main", "multiprocessing child"])
def test_a_normal_exit_flushes(tmp_path, where):
    code = """
        import multiprocessing
        from runs import state_at
        def work():
            rlstash.Run(sys.argv[1]).save(1, state_at(1, 5_000_000))
        work() if sys.argv[2] == "main" else multiprocessing.get_context("fork").Process(target=work).start()
    """
    processes.run(code, tmp_path, where)
    assert_is(rlstash.open(tmp_path).load(), 1, 5_000_000)


def test_a_failure_that_nobody_asked_about_is_reported_at_exit(tmp_path):
    code = """
        import resource
        from runs import state_at
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        rlstash.Run(sys.argv[1]).save(1, state_at(1))
    """
    _, err = processes.start(code, tmp_path).communicate()
    assert "Step 1 was not saved" in err


def test_every_generator_goes_on_in_a_new_process(tmp_path):
    code = """
        import random, gymnasium, torch
        space, own = gymnasium.spaces.Box(0, 1), np.random.default_rng()
        def draw():
            return random.gauss(), np.random.normal(), torch.rand(1).item(), space.sample().item(), own.random()
        with rlstash.Run(sys.argv[1]) as run:
            state, start = run.resume({"space": space, "own": own})
            if not start:
                draw()
                run.save(0, state)
            print([draw() for _ in range(3)])
    """
    assert processes.run(code, tmp_path) == processes.run(code, tmp_path)


def test_only_a_resume_sets_the_global_generators(tmp_path):
    random.seed(1)
    write(tmp_path, [1])
    saved = random.getstate()
    random.seed(2)
    rlstash.open(tmp_path).restore(blank())
    rlstash.Run(tmp_path, global_rng=False).resume(blank())
    assert random.getstate() != saved
    rlstash.Run(tmp_path).resume(blank())
    assert random.getstate() == saved


def test_a_step_that_does_not_grow_is_refused_with_the_ways_on(tmp_path):
    write(tmp_path, [273_000])
    run = rlstash.Run(tmp_path)
    for step in (0, 273_000):
        with pytest.raises(ValueError, match=r"at step 273000.*resume.*rewind.*another location"):
            run.save(step, state_at(0))
    run.save(273_001, state_at(1))
    assert steps_of(run) == [273_000, 273_001]


def test_the_last_saved_or_resumed_step_may_be_replaced(tmp_path):
    with rlstash.Run(tmp_path) as run:
        run.save(1, state_at(1))
        run.save(1, state_at(2))
    with rlstash.Run(tmp_path) as run:
        assert_is(run.resume(blank())[0], 2)
        run.save(1, state_at(3))
    assert steps_of(tmp_path) == [1]
    assert_is(rlstash.open(tmp_path, 1).load(), 3)
    assert sum(name.endswith(".manifest") for name in files(tmp_path)) == 1


@pytest.mark.parametrize(
    ("step", "error"), [(-1, ValueError), (2**63, ValueError), (1.0, TypeError), ("1", TypeError), (True, TypeError)]
)
def test_bad_steps(tmp_path, step, error):
    with pytest.raises(error, match="step"):
        rlstash.Run(tmp_path).save(step, {})


def test_numpy_steps_and_metrics(tmp_path):
    with rlstash.Run(tmp_path) as run:
        run.save(np.int32(4), {}, metrics={"a": np.float32(0.5), "b": np.array(2), "c": math.inf})
    checkpoint = rlstash.open(tmp_path)
    assert (checkpoint.step, checkpoint.metrics) == (4, {"a": 0.5, "b": 2, "c": math.inf})


@pytest.mark.parametrize("metrics", [{"a": "1"}, {"a": None}, {"a": 1j}, {"a": np.ones(2)}, {1: 1.0}, 3.0])
def test_bad_metrics(tmp_path, metrics):
    with pytest.raises(TypeError, match=r"[Mm]etric"):
        rlstash.Run(tmp_path).record(metrics)


def test_bad_locations(tmp_path):
    for location in ("", "  "):
        with pytest.raises(ValueError, match="empty"):
            rlstash.Run(location)
    with pytest.raises(TypeError):
        rlstash.Run(None)
    (tmp_path / "file").write_text("mine")
    for location in (tmp_path / "file", tmp_path / "file" / "run", "/proc/rlstash"):
        with pytest.raises(rlstash.StorageError, match=str(location)):
            rlstash.Run(location)
    assert (tmp_path / "file").read_text() == "mine"


def test_state_that_cannot_be_captured_harms_nothing(tmp_path):
    with rlstash.Run(tmp_path) as run, open(os.devnull) as log:
        run.save(1, state_at(1))
        with pytest.raises(rlstash.UnsupportedState, match="agent/log"):
            run.save(2, {"agent": {"log": log}})
        run.save(2, state_at(2))
    assert steps_of(tmp_path) == [1, 2]


def test_a_state_with_a_buffer_that_the_checkpoint_lacks(tmp_path):
    write(tmp_path, [1])
    target = blank() | {"replay": np.ones(3)}
    with pytest.raises(rlstash.StateMismatch, match=r"(?s)@1.*replay"):
        rlstash.Run(tmp_path).resume(target)
    assert not target["weights"].any()
    assert steps_of(tmp_path) == [1]


def test_recorded_metrics_are_averaged_overridden_and_never_carried_on(tmp_path):
    with rlstash.Run(tmp_path) as run:
        run.record({"a": 1, "b": 5, "c": 0})
        run.record({"a": 2})
        run.save(1, {}, metrics={"b": 7, "c": 1})
        run.save(2, {})
    rlstash.open(tmp_path, 1).record({"c": 2})
    assert [each.metrics for each in rlstash.checkpoints(tmp_path)] == [{"a": 1.5, "b": 7, "c": 2}, {}]


@dataclasses.dataclass
class Args:
    lr: float = 0.1
    layers: tuple = (64, 64)


@pytest.mark.parametrize("config", [Args(), argparse.Namespace(**vars(Args())), vars(Args())])
def test_config_is_stored_and_a_change_warns(tmp_path, config):
    write(tmp_path, [1], config=config)
    stored = rlstash.open(tmp_path).config
    assert (stored.lr, stored["layers"]) == (0.1, (64, 64))
    assert pickle.loads(pickle.dumps(stored)) == stored
    with warnings.catch_warnings(action="error"):
        rlstash.Run(tmp_path, config=config).resume(blank())
    with pytest.warns(rlstash.StashWarning, match=r"'lr' was 0.1, is 0.2\. Restored values override the new config"):
        rlstash.Run(tmp_path, config=Args(lr=0.2)).resume(blank())


def test_an_unchanged_config_of_any_kind_does_not_warn(tmp_path):
    import gymnasium

    config = {"nan": math.nan, "array": np.ones(3), "f": len, "cls": Args, "space": gymnasium.spaces.Box(0, 1, (2,))}
    write(tmp_path, [1], config=config)
    with warnings.catch_warnings(action="error"):
        rlstash.Run(tmp_path, config=config).resume(blank())


def test_another_thread_count_or_version_warns(tmp_path, monkeypatch):
    import torch

    write(tmp_path, [1])
    monkeypatch.setattr(np, "__version__", "9.9")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    changes = r"bit for bit.*numpy was .*, is '9.9'.*torch threads was '\d+', is '64'"
    with pytest.warns(rlstash.InexactWarning, match=changes):
        rlstash.Run(tmp_path).resume(blank())


def test_a_fork_goes_on_from_its_parent_only_while_it_has_no_checkpoint(tmp_path):
    write(tmp_path / "parent", [5, 6])
    for expected in (5, 50):
        with rlstash.Run(tmp_path / "fork") as run:
            state, start = run.resume(blank(), warm_start=f"{tmp_path}/parent@5")
            assert start == expected + 1
            assert_is(state, expected)
            run.save(expected * 10, state_at(expected * 10))
    assert rlstash.open(tmp_path / "fork")._reader.stored.body.parent == f"{tmp_path}/parent@5"
    assert steps_of(tmp_path / "parent") == [5, 6]


def test_a_warm_start_function(tmp_path):
    run = rlstash.Run(tmp_path)
    with pytest.raises(TypeError, match="must return"):
        run.resume(blank(), warm_start=lambda state: None)
    with pytest.raises(rlstash.CheckpointNotFound):
        run.resume(blank(), warm_start=tmp_path / "nothing")
    state, start = run.resume(blank(), warm_start=lambda state: state_at(9))
    assert (state["step"], start) == (9, 0)
    run.save(0, state_at(0))
    assert_is(run.resume(blank(), warm_start=lambda state: 1 / 0)[0], 0)


@pytest.mark.parametrize("same_run", [True, False])
def test_rewind_sets_later_steps_aside(tmp_path, same_run):
    run = rlstash.Run(tmp_path)
    for step in (1, 2, 3):
        run.save(step, state_at(step))
    run.flush()
    before = files(tmp_path)
    run = run if same_run else rlstash.Run(tmp_path)
    with pytest.raises(rlstash.CheckpointNotFound, match="1, 2, 3"):
        run.rewind(7)
    run.rewind(1)
    assert steps_of(tmp_path) == [1]
    assert run.resume(blank())[1] == 2
    run.save(2, state_at(20))
    run.close()
    assert_is(rlstash.Run(tmp_path).resume(blank())[0], 20)
    assert before.keys() <= files(tmp_path).keys()


def test_a_closed_run_refuses(tmp_path):
    with rlstash.Run(tmp_path) as run:
        pass
    run.close()
    with pytest.raises(ValueError, match="closed"):
        run.save(1, {})


@pytest.mark.parametrize("padding", [0, 5 << 20], ids=["small", "large"])
def test_what_changes_before_the_background_starts_is_not_saved(tmp_path, monkeypatch, padding):
    go = threading.Event()
    monkeypatch.setattr("rlstash.store.saver.spawn", lambda task: spawn(lambda: go.wait() and task()))
    kinds = [np.uint8, np.float32, ml_dtypes.bfloat16, "datetime64[s]", [("a", "i1"), ("b", "f8")]]
    state = [np.ones(shape, kind) for kind in kinds for shape in ((), 0, 3, 9000)] + [np.ones(padding, np.uint8)]
    expected = [array.tobytes() for array in state]
    with rlstash.Run(tmp_path) as run:
        run.save(0, state)
        draws = random.random(), np.random.random()
        for array in state:
            array[...] = np.zeros((), array.dtype)
        go.set()
        run.resume(state)
    assert [array.tobytes() for array in state] == expected
    assert (random.random(), np.random.random()) == draws


@pytest.mark.parametrize(
    ("copier", "padding"), [("packing.copy_if_small", 0), ("staging.Staging.copy", 5 << 20)], ids=["small", "large"]
)
def test_an_interrupt_during_a_save_leaves_the_run_usable(tmp_path, monkeypatch, copier, padding):
    def interrupt(_):
        raise KeyboardInterrupt

    with rlstash.Run(tmp_path) as run:
        run.save(1, state_at(1))
        with monkeypatch.context() as patch:
            patch.setattr(f"rlstash.store.{copier}", interrupt)
            with pytest.raises(KeyboardInterrupt):
                run.save(2, state_at(2) | {"padding": np.ones(padding, np.uint8)})
        run.save(2, state_at(2))
    assert_is(rlstash.open(tmp_path).load(), 2)


def test_a_passing_read_error_is_not_damage_or_an_empty_run(tmp_path, monkeypatch):
    def fail(*args):
        raise rlstash.StorageError("Input/output error")

    write(tmp_path, [1, 2])
    for call in ("read_into", "read", "list"):
        run = rlstash.Run(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(Folder, call, fail)
            with pytest.raises(rlstash.StorageError):
                run.resume(blank())
        assert run.resume(blank())[1] == 3


class Normaliser:
    def __init__(self):
        self.mean, self.count = np.zeros(()), 0


def test_an_earlier_step_has_its_own_normaliser(tmp_path):
    state = {"normaliser": (normaliser := Normaliser())}
    with rlstash.Run(tmp_path) as run:
        for step, mean in (10, 1.0), (20, 5.0):
            normaliser.mean[...], normaliser.count = mean, 64 * step
            run.save(step, state)
    rlstash.open(tmp_path, 10).restore(state)
    assert (normaliser.mean, normaliser.count) == (1.0, 640)


def test_a_config_that_cannot_be_stored_is_named_as_the_config(tmp_path):
    with open(__file__) as log, pytest.raises(rlstash.UnsupportedState, match=r"config.*'log'"):
        rlstash.Run(tmp_path, config={"log": log})


def test_checkpoints_and_followers_in_a_state_are_references(tmp_path):
    write(tmp_path / "teacher", [1, 2])
    first, second = rlstash.checkpoints(tmp_path / "teacher")
    with rlstash.follow(tmp_path / "teacher") as follower, rlstash.Run(tmp_path / "pupil") as run:
        run.save(0, {"teacher": first, "news": follower})
        state, _ = run.resume({"teacher": second, "news": follower})
        assert state == {"teacher": second, "news": follower}
        assert second.load("step") == follower.poll().step == 2
    assert rlstash.open(run).load("teacher").endswith("teacher@1")


def test_a_config_that_contains_itself_is_refused(tmp_path):
    config = {}
    config["again"] = [config]
    with pytest.raises(rlstash.UnsupportedState, match="contains itself"):
        rlstash.Run(tmp_path, config=config)
