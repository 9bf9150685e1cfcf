"""Real processes and real signals, against a training that never met rlstash."""

import json
import signal

import pytest

import processes
import rlstash
import sb3_runs


@pytest.fixture(scope="module")
def train():
    with processes.start("import sb3_runs; sb3_runs.serve()", stderr=None) as server:

        def ask(setup, folder, **options):
            print(json.dumps({"setup": setup, "folder": str(folder), **options}), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield ask


def finished(answer):
    assert "error" not in answer, answer["error"]
    assert answer["code"] == 0
    return answer


def monitor_rows(folder):
    return [line.split(",")[:2] for line in (folder / "monitor" / "0.monitor.csv").read_text().splitlines()[1:]]


@pytest.mark.parametrize("setup", sb3_runs.SETUPS)
def test_a_run_killed_twice_ends_where_an_unbroken_one_does(train, setup, tmp_path):
    unbroken = finished(train(setup, tmp_path / "unbroken", resume=False))
    for share in 0.3, 0.7:
        assert train(setup, tmp_path, share=share) == {"code": -signal.SIGKILL}
    resumed = finished(train(setup, tmp_path))
    assert resumed["first"] > 0.5 * resumed["end"]
    assert resumed["digest"] == unbroken["digest"]
    assert rlstash.open(tmp_path / "run").step == unbroken["end"]
    if setup == "ppo":
        assert len(monitor_rows(tmp_path)) > 3
        assert monitor_rows(tmp_path) == monitor_rows(tmp_path / "unbroken")


def test_signals_to_the_whole_group_save_at_the_next_boundary_and_are_then_delivered(train, tmp_path):
    assert train("sac", tmp_path, share=0.05, signal="SIGTERM", group=True) == {"code": -signal.SIGTERM}
    assert [each.step for each in rlstash.checkpoints(tmp_path / "run")] == [8]  # before `learning_starts`
    assert train("sac", tmp_path, share=0.35, signal="SIGUSR1", group=True) == {"code": -signal.SIGUSR1}
    assert rlstash.open(tmp_path / "run").step == 44
    assert "KeyboardInterrupt" in train("sac", tmp_path, share=0.65, signal="SIGINT", group=True)["error"]
    assert rlstash.open(tmp_path / "run").step == 80
    assert finished(train("sac", tmp_path))["digest"] == finished(train("sac", tmp_path, resume=False))["digest"]
