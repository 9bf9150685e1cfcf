"""`rlstash.ray.Executor` on two real nodes. Tasks are nested functions, because workers cannot import this file."""

import concurrent.futures
import os
import signal
import threading
import time
import traceback

import numpy as np
import pytest

import rlstash.ray
from rlstash.errors import CheckpointNotFound

pytestmark = pytest.mark.xdist_group("ray")


@pytest.fixture
def executor(cluster):
    executor = rlstash.ray.Executor()
    yield executor
    executor.shutdown(cancel_futures=True)


def wait_for(condition):
    while not condition():  # the suite's timeout ends it
        time.sleep(0.05)


def test_submit_and_map(executor):
    assert isinstance(executor, concurrent.futures.Executor)
    future = executor.submit(lambda a, function: (os.getpid(), a + function), 1, function=2)
    assert concurrent.futures.wait([future]).done == {future}
    assert future.result()[0] != os.getpid()
    assert future.result()[1] == 3
    assert list(executor.map(pow, range(8), [2] * 8)) == [n * n for n in range(8)]


def test_tasks_go_where_their_resources_are_and_large_arrays_travel_writable(cluster):
    import ray

    def double(array):
        array *= 2
        return ray.get_runtime_context().get_node_id(), array

    for resource in ("head", "spare"):
        with rlstash.ray.Executor(resources={resource: 0.1}) as executor:
            node, array = executor.submit(double, np.ones(1 << 18)).result()
        assert [resource in each["Resources"] for each in ray.nodes() if each["NodeID"] == node] == [True]
        array += 1
        assert (array == 3).all()


@pytest.mark.parametrize("error", [KeyError("key"), CheckpointNotFound("gone"), FileNotFoundError(2, "No file")])
def test_an_exception_keeps_its_type_and_is_not_retried(executor, tmp_path, error):
    def fail_remotely():
        (tmp_path / os.urandom(4).hex()).touch()
        raise error

    found = executor.submit(fail_remotely).exception()
    assert (type(found), found.args) == (type(error), error.args)
    assert "fail_remotely" in "".join(traceback.format_exception(found))
    assert len(list(tmp_path.iterdir())) == 1


def test_what_cannot_be_pickled_is_an_error_not_a_hang(executor):
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def fail():
        raise Odd("this", "that")

    with pytest.raises(TypeError, match="pickle"):
        executor.submit(print, threading.Lock())
    with pytest.raises(TypeError, match="pickle"):
        executor.submit(lambda: threading.Lock()).result()
    assert "this and that" in "".join(traceback.format_exception(executor.submit(fail).exception()))


def test_a_callback_may_wait_for_another_task(executor, tmp_path):
    def gated():
        while not (tmp_path / "go").exists():
            time.sleep(0.02)
        return -2

    second = concurrent.futures.Future()
    first = executor.submit(gated)
    first.add_done_callback(lambda done: second.set_result(executor.submit(abs, done.result()).result()))
    (tmp_path / "go").touch()
    assert second.result() == 2


def test_cancel_and_shutdown(cluster, tmp_path):
    def spin(name):
        (tmp_path / name).touch()
        while True:
            time.sleep(0.02)

    executor = rlstash.ray.Executor(resources={"head": 1})  # one at a time
    done = executor.submit(abs, -1)
    assert (done.result(), done.cancel()) == (1, False)
    running = executor.submit(spin, "running")
    wait_for((tmp_path / "running").exists)
    queued = executor.submit(spin, "queued")
    with pytest.raises(TimeoutError):
        running.result(timeout=0.01)
    assert queued.cancel()
    assert concurrent.futures.wait([queued]).done == {queued}
    executor.shutdown(cancel_futures=True)
    assert running.cancelled()
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)

    with rlstash.ray.Executor(resources={"head": 1}) as executor:
        slow = executor.submit(time.sleep, 0.3)  # runs only if the others have ended
    assert slow.result(timeout=0) is None
    assert not (tmp_path / "queued").exists()


def test_a_killed_worker_is_retried_as_often_as_asked(cluster, tmp_path):
    import ray

    def die_once(marker):
        if not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return "survived"

    with rlstash.ray.Executor() as patient, rlstash.ray.Executor(max_retries=0) as strict:
        retried, lost = patient.submit(die_once, tmp_path / "a"), strict.submit(die_once, tmp_path / "b")
    assert retried.result() == "survived"
    assert isinstance(lost.exception(), ray.exceptions.WorkerCrashedError)


def test_wrong_options_fail_at_once():
    with pytest.raises(ValueError, match="num_cpu"):
        rlstash.ray.Executor(num_cpu=1)
    with pytest.raises(TypeError, match="num_returns"):
        rlstash.ray.Executor(num_returns=2)
