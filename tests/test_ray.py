"""`rlstash.ray.Executor` on two real nodes. Tasks are nested functions, because workers cannot import this file."""

import concurrent.futures
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import processes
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


def test_each_task_with_a_gpu_has_a_process_of_its_own(cluster):
    with rlstash.ray.Executor(num_gpus=0.5) as executor:
        assert executor.submit(os.getpid).result() != executor.submit(os.getpid).result()


@pytest.mark.parametrize(
    ("joins", "joined_at"), [("ray.init()", 1), ("rlstash.ray.Executor().submit(abs, -1)", 3)], ids=["init", "executor"]
)
def test_a_sigterm_waits_for_the_save_though_ray_is_joined_in_mid_loop(cluster, tmp_path, joins, joined_at):
    code = f"""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])  # so that Ray's stack trace may take any time
        import ray, rlstash.ray

        for step in rlstash.Run(sys.argv[1]).steps({{}}, 10):
            if step == {joined_at}:
                {joins}
            if step == 3:
                signal.raise_signal(signal.SIGTERM)
                print("seconds until an abort:", signal.getitimer(signal.ITIMER_REAL)[0] or None)
    """
    process = processes.start(code, tmp_path)
    out, err = process.communicate()
    assert "seconds until an abort: None" in out
    assert ("*** SIGTERM received" in err) == (joined_at == 3)  # Ray's native handler is in front only for one step
    assert (process.returncode, rlstash.open(tmp_path).step) == (15, 3)  # the code that Ray's own handler exits with


def test_wrong_options_fail_at_once():
    with pytest.raises(ValueError, match="num_cpu"):
        rlstash.ray.Executor(num_cpu=1)
    with pytest.raises(TypeError, match="num_returns"):
        rlstash.ray.Executor(num_returns=2)


def test_evaluate_scores_every_checkpoint_on_the_cluster(executor, s3):
    with rlstash.Run(s3) as run:
        for step in range(5):
            run.save(step, {"weights": np.full(1 << 16, step + 0.5)})
        run.finish()

    def score(checkpoint):
        return {"mean": checkpoint.load("weights").mean(), "pid": os.getpid()}

    rlstash.evaluate(s3, score, executor=executor)
    checkpoints = rlstash.checkpoints(s3)
    assert [each.metrics["mean"] for each in checkpoints] == [0.5, 1.5, 2.5, 3.5, 4.5]
    assert os.getpid() not in [each.metrics["pid"] for each in checkpoints]
    assert len(pickle.dumps(checkpoints[0])) < 2000


def test_each_worker_fetches_a_member_once(cluster, minio, s3):
    pool = rlstash.Pool(s3)
    member = pool.add({"weights": np.arange(1 << 16)}, name="a")
    assert len(pickle.dumps(member)) < 2000
    with rlstash.ray.Executor(resources={"head": 1}) as executor:

        def total():
            return os.getpid(), rlstash.open(member).load()["weights"].sum()

        first = executor.submit(total).result()
        for each in minio.list_objects_v2(Bucket="test", Prefix=s3.removeprefix("s3://test/") + "/packs/")["Contents"]:
            minio.delete_object(Bucket="test", Key=each["Key"])
        assert executor.submit(total).result() == first
    assert first[1] == sum(range(1 << 16))


def test_the_league_example_survives_a_kill(cluster, s3):
    example = Path(__file__).parents[1] / "examples" / "league_ray.py"
    command = [sys.executable, example, "--location", s3, "--generations", "3", "--games", "500"]
    before = processes.kill_at("generation 1", *command[1:], settled=True)
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "generation 0" not in output
    assert before in output  # it was not saved yet, and comes out the same
    assert "generation 2" in output

    table = rlstash.Pool(f"{s3}/pool").payoffs()
    assert table.names[0] == ["uniform", *(f"gen{generation}-{n}" for generation in range(3) for n in range(2))]
    assert (table.games[~np.eye(7, dtype=bool)] == 500).all()
    assert (table.mean[0][1:3, 0] > 0.15).all()  # the first challengers learned to beat the uniform policy
    assert rlstash.open(f"{s3}/challengers/gen2-1").step == 199


def test_a_table_is_complete_and_counted_once_though_a_node_is_lost(cluster, s3, tmp_path):
    import ray

    (node,) = cluster.worker_nodes
    strengths = [0.0, 0.125, 0.25, 0.5, 1.0]
    pool = rlstash.Pool(s3)
    for index, strength in enumerate(strengths):
        pool.add({"strength": np.array(strength)}, name=f"m{index}")

    def play(members, games):
        """The spare node plays two match-ups, and is lost during its third. The head waits for that after its own."""
        here = "spare" if ray.get_runtime_context().get_node_id() == doomed else "head"
        first, second = (float(rlstash.open(member).load()["strength"]) for member in members)
        (tmp_path / f"{here}.{members[0].name}{members[1].name}.{os.urandom(4).hex()}").touch()
        while len(list(tmp_path.glob(f"{here}.*"))) > 2 and not (here == "head" and (tmp_path / "removed").exists()):
            time.sleep(0.02)
        return first - second, second - first

    def remove():
        wait_for(lambda: len(list(tmp_path.glob("spare.*"))) > 2)
        cluster.remove_node(node, allow_graceful=False)
        (tmp_path / "removed").touch()

    doomed = node.node_id
    threading.Thread(target=remove, daemon=True).start()
    try:
        pool.fill(play, games=10, executor=rlstash.ray.Executor(scheduling_strategy="SPREAD"))
    finally:
        cluster.add_node(resources={"spare": 1}, num_gpus=1, node_ip_address="127.0.0.1", wait=False)

    plays = Counter(path.name.split(".")[1] for path in tmp_path.glob("*.*"))
    assert (len(plays), max(plays.values())) == (25, 2)
    table = rlstash.Pool(s3).payoffs()
    assert (table.games == 10).all()
    assert (table.mean[0] == np.subtract.outer(strengths, strengths)).all()
