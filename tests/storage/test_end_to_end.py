"""The public interface on s3://, straight to MinIO and through a network that fails."""

import io
import itertools
import json
import random
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import rlstash
from rlstash.storage import bucket, locate
from servers import BUCKET, KEY, SECRET

FAULTS = ["busy", "late 503", "lost request", "lost reply", "cut", "short"]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(bucket, "_LONGEST_PAUSE", 0.001)


def state_at(step):
    return {"step": step, "weights": np.random.default_rng(step).random(500), "frozen": np.arange(5000)}


def assert_holds(checkpoint, step):
    assert checkpoint.step == step
    np.testing.assert_equal(checkpoint.load(), state_at(step))


def key_of(url):
    return url.removeprefix(f"s3://{BUCKET}/")


def keys(minio, url):
    return [each["Key"] for each in minio.list_objects_v2(Bucket=BUCKET, Prefix=key_of(url) + "/").get("Contents", [])]


def test_a_killed_dqn_resumes_to_the_digest_of_an_unbroken_one(proxy, s3, tmp_path, monkeypatch, capsys):
    example = str(Path(__file__).parents[2] / "examples" / "dqn_cartpole.py")
    budget = "--steps 500 --save-every 100 --learning-starts 50 --train-every 50 --updates 4 --buffer-size 150"

    def digest(location):
        monkeypatch.setattr(sys, "argv", [example, "--location", location, *budget.split()])
        runpy.run_path(example, run_name="__main__")
        (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("digest "))
        return line

    def kill_between_packs_and_manifest(request):
        if request.method == "PUT" and request.path.endswith(".300.manifest"):
            process.kill()
            return "lost request"
        return None

    proxy.fault = kill_between_packs_and_manifest
    with subprocess.Popen([sys.executable, example, "--location", s3, *budget.split()]) as process:
        unbroken = digest(str(tmp_path))
    proxy.fail()
    assert (process.returncode, rlstash.open(s3).step) == (-signal.SIGKILL, 200)
    proxy.requests.clear()
    assert digest(s3) == unbroken
    assert not any(request.method == "PUT" and ".200." in request.path for request in proxy.requests)  # no fresh start
    np.testing.assert_equal(rlstash.open(s3).arrays("replay"), rlstash.open(tmp_path).arrays("replay"))


def test_a_second_writer_takes_over_and_the_first_harms_nothing(s3):
    old, new = (rlstash.Run(s3, keep=rlstash.Keep(last=1)) for _ in range(2))
    old.save(1, state_at(1))
    old.flush()
    state, start = new.resume(state_at(0))
    assert (state["step"], start) == (1, 2)
    new.save(2, state_at(2))
    new.close()
    with pytest.raises(rlstash.WriterConflict), old:
        old.save(3, state_at(3))
    (only,) = rlstash.checkpoints(s3)
    assert_holds(only, 2)


def test_retention_leaves_no_growing_litter(minio, s3):
    counts = []
    with rlstash.Run(s3, keep=rlstash.Keep(last=2, best=1, by="return")) as run:
        for step in range(12):
            run.save(step, state_at(step), metrics={"return": -abs(step - 3)})
            run.flush()
            counts.append(len(keys(minio, s3)))
    assert [each.step for each in rlstash.checkpoints(s3)] == [3, 10, 11]
    assert_holds(rlstash.open(f"{s3}@best"), 3)
    assert counts[-1] == counts[6]


def test_a_stopped_run_is_copied_to_a_bucket_and_back_by_another_tool(minio, s3, tmp_path):
    with rlstash.Run(tmp_path / "there") as run:
        run.save(1, state_at(1))
    rlstash.open(tmp_path / "there").tag("first")
    for path in (tmp_path / "there").rglob("*"):
        if path.is_file():
            minio.upload_file(path, BUCKET, f"{key_of(s3)}/{path.relative_to(tmp_path / 'there').as_posix()}")
    with rlstash.Run(s3) as run:
        assert run.resume(state_at(0))[1] == 2
        run.save(2, state_at(2))
    for key in keys(minio, s3):
        path = tmp_path / "back" / key.removeprefix(key_of(s3) + "/")
        path.parent.mkdir(parents=True, exist_ok=True)
        minio.download_file(BUCKET, key, path)
        assert KEY.encode() not in path.read_bytes()
        assert SECRET.encode() not in path.read_bytes()
    assert_holds(rlstash.open(tmp_path / "back", "first"), 1)
    with rlstash.Run(tmp_path / "back") as run:
        np.testing.assert_equal(run.resume(state_at(0)), (state_at(2), 3))


def test_a_named_follower_gets_every_checkpoint_of_a_run_that_keeps_one(s3):
    def write():
        for step in range(1, 6):
            run.save(step, state_at(step))
        run.finish()

    with rlstash.Run(s3, keep=rlstash.Keep(last=1)) as run, ThreadPoolExecutor(1) as thread:
        run.save(0, state_at(0))
        run.flush()
        with rlstash.follow(s3, name="actor") as follower:
            writing = thread.submit(write)
            for step, checkpoint in zip(range(6), follower, strict=True):
                assert_holds(checkpoint, step)
        writing.result()


def test_two_pools_share_members_and_results(s3):
    with rlstash.Pool(s3) as one, rlstash.Pool(s3) as other:
        one.add({"w": np.zeros(3)}, name="rock")
        other.add({"w": np.ones(3)}, name="paper")
        one.record(["paper", "rock"], [1, -1], symmetric=True, match_id="final")
        other.record(["paper", "rock"], [1, -1], symmetric=True, match_id="final")
    pool = rlstash.Pool(s3)
    assert pool.payoffs().games.tolist() == [[0, 1], [1, 0]]
    assert pool.slot({"w": np.zeros(3)}).load(pool["paper"])["w"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", ["run", "model.safetensors", "my model@2 [é].npz"])
def test_a_partial_load_fetches_only_its_part(proxy, minio, s3, name):
    rng = np.random.default_rng(0)
    state = {"buffer": rng.random(2 << 20), "policy": rng.random(1 << 14), "target": rng.random(1 << 20)}
    if name == "run":
        with rlstash.Run(f"{s3}/run") as run:
            run.save(0, state)
    else:
        np.savez(file := io.BytesIO(), **state)
        body = file.getvalue() if name.endswith("npz") else safetensors.numpy.save(state)
        minio.put_object(Bucket=BUCKET, Key=f"{key_of(s3)}/{name}", Body=body)
    proxy.requests.clear()
    proxy.downloads.clear()
    np.testing.assert_equal(rlstash.open(f"{s3}/{name}").load("policy"), state["policy"])
    # Of 25 MB. A run's manifest comes too, and other tools' files are read a little ahead.
    assert sum(proxy.downloads) - state["policy"].nbytes < (40_000 if name == "run" else 800_000)
    assert {request.method for request in proxy.requests} <= {"GET", "HEAD"}
    np.testing.assert_equal(rlstash.open(f"{s3}/{name}").load(), state)


def test_neighbouring_arrays_are_fetched_together(proxy, s3):
    state = {f"layer{n}": np.random.default_rng(n).random(2000) for n in range(200)}
    with rlstash.Run(s3) as run:
        run.save(0, state)
    proxy.requests.clear()
    np.testing.assert_equal(rlstash.open(s3).load(), state)
    assert 1 <= sum("/packs/" in request.path for request in proxy.requests) <= 2


def test_a_missing_bucket_is_not_an_empty_run(s3):
    for use in (rlstash.Run, rlstash.Pool, rlstash.open, rlstash.checkpoints, rlstash.follow):
        with pytest.raises(rlstash.StorageError, match="the bucket does not exist"):
            use("s3://absent/run")
    assert rlstash.checkpoints(s3) == []
    with pytest.raises(rlstash.CheckpointNotFound):
        rlstash.open(s3)


def test_an_unusable_bucket_fails_when_the_run_is_made(proxy, s3):
    proxy.fault = lambda request: "unconditional"
    for use in (rlstash.Run, rlstash.Pool):
        with pytest.raises(rlstash.StorageError, match="ignores conditional writes"):
            use(s3)


def test_the_command_line(s3, tmp_path):
    def command(*words):
        return subprocess.run([sys.executable, "-m", "rlstash", *map(str, words)], capture_output=True, text=True)

    with rlstash.Run(tmp_path / "run") as run:
        run.save(7, state_at(7))
    assert command("cp", tmp_path / "run", s3).returncode == 0
    assert_holds(rlstash.open(s3), 7)
    assert "7" in json.dumps(json.loads(command("ls", s3, "--json").stdout))
    assert command("verify", s3).returncode == 0
    assert command("export", s3, f"{s3}-export/weights.safetensors").returncode == 0
    np.testing.assert_equal(rlstash.open(f"{s3}-export/weights.safetensors").load("weights"), state_at(7)["weights"])
    for pack in locate(s3).list("packs"):
        locate(s3).delete(f"packs/{pack}")
    assert command("verify", s3).returncode == 1
    missing = command("ls", "s3://absent/run")
    assert (missing.returncode, len(missing.stderr.splitlines())) == (1, 1)
    assert "the bucket does not exist" in missing.stderr


@pytest.mark.filterwarnings("error")  # a fault taken for damage would warn
def test_a_network_that_fails_one_request_in_three_goes_unnoticed(proxy, s3):
    chance, streaks = random.Random(0), {}

    def fault(request):
        streak = streaks[request.path] = streaks.get(request.path, 0) + 1
        # Two in a row get through before a create must give up: one whose reply was lost has to read its file back.
        if streak % 8 < 6 and chance.random() < 0.45:
            return chance.choice(FAULTS)
        return None

    proxy.fault = fault
    for first in (0, 4, 8):
        with rlstash.Run(f"{s3}/run", keep=rlstash.Keep(last=2)) as run:
            assert run.resume(state_at(0))[1] == first
            for step in range(first, first + 4):
                run.save(step, state_at(step))
                run.flush()
                assert_holds(rlstash.open(run), step)
    with rlstash.Pool(f"{s3}/pool") as pool:
        for name in "abc":
            pool.add(state_at(ord(name)), name=name)
        pool.fill(lambda members, games: (1, -1), games=3)
    assert set(proxy.faults) == set(FAULTS)
    proxy.fail()
    assert [each.step for each in rlstash.checkpoints(f"{s3}/run")] == [10, 11]
    assert rlstash.Pool(f"{s3}/pool").payoffs().games.tolist() == [[3] * 3] * 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fault", ["lost request", "lost reply"])
def test_an_outage_from_each_request_of_a_save_loses_no_commit_and_feigns_none(proxy, s3, monkeypatch, fault):
    monkeypatch.setattr(bucket, "_ATTEMPTS", 2)
    outcomes = set()
    for healthy in itertools.count():
        location, count = f"{s3}/{healthy}", itertools.count()
        with rlstash.Run(location, keep=rlstash.Keep(last=1)) as run:
            run.save(1, state_at(1))
            run.flush()
            proxy.faults.clear()
            proxy.fault = lambda request, count=count, healthy=healthy: fault if next(count) >= healthy else None
            confirmed = False
            with suppress(rlstash.StorageError):
                run.save(2, state_at(2))
                run.flush()
                confirmed = True
            proxy.fail()
            newest = rlstash.open(location)
            assert_holds(newest, 2 if confirmed else newest.step)
            outcomes.add((confirmed, newest.step))
            run.save(3, state_at(3))  # the same writer goes on when the network is back
        assert_holds(rlstash.open(location), 3)
        if not proxy.faults:
            break
    assert outcomes == {(False, 1), (False, 2), (True, 2)}


@pytest.mark.filterwarnings("error")
def test_an_outage_during_a_resume_is_neither_damage_nor_a_new_run(proxy, s3, monkeypatch):
    monkeypatch.setattr(bucket, "_ATTEMPTS", 2)
    with rlstash.Run(s3) as run:
        run.save(1, state_at(1))
        run.save(2, state_at(2))
    for healthy in itertools.count():
        run, count = rlstash.Run(s3), itertools.count()
        proxy.fault = lambda request, count=count, healthy=healthy: "cut" if next(count) >= healthy else None
        try:
            resumed = run.resume(state_at(0))
            break
        except rlstash.StorageError:
            proxy.fail()
    assert healthy > 3
    np.testing.assert_equal(resumed, (state_at(2), 3))
